"""A Llama of 1.2B parameters in bf16 on one GPU, beside a hand-written loop and Transformers' Trainer.

Each trains in a process of its own, with fp32 weights and fused AdamW, on the same batches and from the same weights.
Without a GPU the model is tiny, which only shows that the benchmark runs.
"""

import itertools
import json
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch.utils.data import DataLoader

from benchmarks.timing import DEVICE, clock, print_table
from disttrain import Events, create_accelerator, create_supervised_trainer
from disttrain.handlers import TensorboardLogger
from disttrain.logs.probes.speed import peak_memory

ON_GPU = DEVICE.type == "cuda"
VOCABULARY, WIDTH, LAYERS, HEADS, LENGTH = (128_256, 2048, 16, 32, 1024) if ON_GPU else (512, 64, 2, 4, 16)
BATCH, ACCUMULATION, CLIP = 4, 4, 1.0
WARM_UP, UPDATES = 3, 15
# Told of each update's loss once the update is over.
Note = Callable[[float], None]


def llama() -> Any:
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=WIDTH,
        intermediate_size=4 * WIDTH,
        num_hidden_layers=LAYERS,
        num_attention_heads=HEADS,
        num_key_value_heads=HEADS // 4,
        tie_word_embeddings=True,
        use_cache=False,
    )
    torch.manual_seed(0)
    with DEVICE:
        return transformers.LlamaForCausalLM(config)


def samples() -> Any:
    # Few of the tokens occur, so that the loss falls and shows whether all three learn alike.
    shape = (UPDATES * ACCUMULATION * BATCH, LENGTH)
    rows = torch.randint(64, shape, generator=torch.Generator().manual_seed(0))
    return [{"input_ids": row, "labels": row} for row in rows]


def by_hand(model: Any, optimizer: Any, note: Note) -> None:
    total = torch.zeros((), device=DEVICE)
    for number, batch in enumerate(DataLoader(samples(), BATCH), 1):
        with torch.autocast(DEVICE.type, torch.bfloat16):
            loss = model(**{name: value.to(DEVICE) for name, value in batch.items()}).loss / ACCUMULATION
        loss.backward()
        total += loss.detach()
        if number % ACCUMULATION == 0:
            torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP)
            optimizer.step()
            optimizer.zero_grad()
            note(total.item())
            total.zero_()


def with_their_trainer(model: Any, optimizer: Any, note: Note) -> None:
    class Noting(transformers.TrainerCallback):
        def on_log(self, *_: Any, logs: dict[str, Any], **__: Any) -> None:
            if "loss" in logs:
                note(float(logs["loss"]))

    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            num_train_epochs=1,
            per_device_train_batch_size=BATCH,
            gradient_accumulation_steps=ACCUMULATION,
            max_grad_norm=CLIP,
            bf16=True,
            lr_scheduler_type="constant",
            train_sampling_strategy="sequential",
            logging_steps=1,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
            use_cpu=not ON_GPU,
        )
        arguments._n_gpu = min(arguments.n_gpu, 1)  # Private: it would otherwise spread over all GPUs.
        settings = {"train_dataset": samples(), "optimizers": (optimizer, None), "callbacks": [Noting()]}
        transformers.Trainer(model, arguments, **settings).train()


def ours(model: Any, optimizer: Any, note: Note, watches: bool = False) -> None:
    trainer = create_supervised_trainer(
        model,
        optimizer,
        gradient_accumulation_steps=ACCUMULATION,
        max_grad_norm=CLIP,
        accelerator=create_accelerator(mixed_precision="bf16"),
    )
    trainer.add_event_handler(Events.ITERATION_COMPLETED, lambda: note(trainer.state.loss))
    with tempfile.TemporaryDirectory() as folder, TensorboardLogger(folder) as logger:
        if watches:
            logger.watch(trainer)
        trainer.run(DataLoader(samples(), BATCH))


CONTENDERS: dict[str, Callable[[Any, Any, Note], None]] = {
    "Hand-written loop": by_hand,
    "Transformers' Trainer": with_their_trainer,
    "disttrain": ours,
    "disttrain with watch": lambda *arguments: ours(*arguments, watches=True),
}


def measure(name: str) -> dict[str, float]:
    model, moments, losses = llama(), [], []
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)

    def note(loss: float) -> None:
        moments.append(clock())
        losses.append(loss)

    began = clock()
    CONTENDERS[name](model, optimizer, note)
    assert len(losses) == UPDATES
    steady = [end - start for start, end in itertools.pairwise(moments[WARM_UP - 1 :])]
    times = {"update": statistics.median(steady), "whole": moments[-1] - began}
    return times | {"memory": peak_memory(DEVICE), "loss": losses[-1]}


def main() -> None:
    found, failed = {}, []
    for name in CONTENDERS:
        # One that fails must not cost the others' figures.
        finished = subprocess.run([sys.executable, "-m", "benchmarks.llama", name], stdout=subprocess.PIPE, text=True)
        if finished.returncode:
            failed.append(name)
        else:
            found[name] = json.loads(finished.stdout.splitlines()[-1])
    rows = [
        (name, f"{1000 * x['update']:.1f}", f"{x['whole']:.1f}", f"{x['memory'] / 2**30:.2f}", f"{x['loss']:.4f}")
        for name, x in found.items()
    ]
    print_table("Llama", ("Trainer", "ms per update", "Seconds in all", "Peak GiB", "Last loss"), rows)
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        print(json.dumps(measure(sys.argv[1])))
    else:
        main()
