"""The time and the memory of `chunked_loss`, beside the model's own loss."""

import contextlib
from collections.abc import Callable

import torch
import transformers

import disttrain
from benchmarks.caching import peak_bytes
from benchmarks.timing import DEVICE, interleave, milliseconds, print_table, ratio, timed

ROWS, LENGTH = 4, 256


def one_update(is_chunked: bool) -> Callable[[], object]:
    """distilgpt2's shapes, with labels on the last quarter of each row."""
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=6, use_cache=False))
    model = disttrain.chunked_loss(model) if is_chunked else model
    tokens = torch.randint(model.config.vocab_size, (ROWS, LENGTH))
    batch = {"input_ids": tokens, "labels": tokens.masked_fill(torch.arange(LENGTH) < LENGTH * 3 // 4, -100)}
    trainer = disttrain.create_supervised_trainer(model.to(DEVICE), torch.optim.SGD(model.parameters(), 1e-4))
    return lambda: trainer.run([batch])


def main() -> None:
    with contextlib.redirect_stdout(None):
        peak, plain_peak = (
            peak_bytes(lambda is_chunked=is_chunked: one_update(is_chunked)()) for is_chunked in (True, False)
        )
        contenders = {str(is_chunked): timed(one_update(is_chunked)) for is_chunked in (True, False)}
    chunked, plain = interleave(contenders, 5).values()
    row = milliseconds(chunked), ratio(plain, chunked), f"{peak / 2**20:.0f}", f"{peak / plain_peak:.2f}"
    print_table("An update with chunked_loss", ("ms", "Times as fast", "Peak MiB", "Share of the model's own"), [row])


if __name__ == "__main__":
    main()
