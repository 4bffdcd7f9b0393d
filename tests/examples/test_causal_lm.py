"""examples/causal_lm.py, with a tiny GPT-2 that is built here."""

import codecs
import math
import random
import shutil
import tempfile
import warnings
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import save_file

from disttrain import DisttrainWarning
from tests.layouts import CPU, DDP, FSDP, FSDP1, ZERO2, ZERO3
from tests.ranks import on_ranks
from tests.verifying import verified_on

WORDS = "the cat dog bird sees hears a small old naïve café".split()  # noqa: SIM905


def example():
    # Not at the top: transformers would add seconds to every collection of the suite.
    from examples import causal_lm

    return causal_lm


def lines():
    chance = random.Random(0)
    starts = [chance.randrange(len(WORDS)) for _ in range(60)]
    return [" ".join((WORDS * 3)[start : start + chance.randint(1, 14)]) for start in starts]


def prepare(folder):
    """Write a model, and text as Windows saves it. Returns the example's arguments."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import GPT2Config, GPT2Model, PreTrainedTokenizerFast

    folder.mkdir(exist_ok=True)
    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate(["<end>", "<other>", *WORDS])}, "<other>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>").save_pretrained(folder / "base")
    torch.manual_seed(0)
    sizes = {"n_positions": 16, "n_embd": 16, "n_layer": 2, "n_head": 2, "initializer_range": 0.2}
    config = GPT2Config(vocab_size=len(WORDS) + 2, bos_token_id=0, eos_token_id=0, **sizes)
    # Not save_pretrained, which writes on rank 0 only.
    config.to_json_file(folder / "base" / "config.json")
    save_file(GPT2Model(config).state_dict(), folder / "base" / "model.safetensors", {"format": "pt"})
    (folder / "text.txt").write_bytes(codecs.BOM_UTF8 + "\r\n\r\n".join(lines()).encode())
    return ["--text", str(folder / "text.txt"), "--model", str(folder / "base"), "--max-length", "10", "--lr", "0.02"]


def perplexity_by_hand(folder):
    """One line at a time, without padding, from the exported model."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    assert model.lm_head.weight is model.transformer.wte.weight
    losses = []
    for line in lines()[::10]:
        tokens = torch.tensor([*tokenizer.encode(line), 0])
        for inputs, targets in zip(tokens[:-1].split(9), tokens[1:].split(9), strict=True):
            losses += torch.nn.functional.cross_entropy(
                model(inputs[None]).logits[0], targets, reduction="none"
            ).tolist()
    return math.exp(sum(losses) / len(losses))


@on_ranks([CPU, DDP, FSDP, FSDP1, ZERO2, ZERO3], variant=["whole", "lora"])
def test_it_learns_resumes_and_exports(ranks, variant):
    warnings.simplefilter("error", DisttrainWarning)
    out = ranks.tmp / "run"
    arguments = ranks.gather(prepare(ranks.tmp) if ranks.rank == 0 else None)[0]
    arguments += ["--out", str(out), "--epochs", "2", "--save-every", "7"] + ["--lora", "4"] * (variant == "lora")
    perplexity = example().main(arguments)
    ranks.barrier()
    if ranks.rank == 0:
        assert perplexity < 0.8 * perplexity_by_hand(ranks.tmp / "base")
        assert perplexity == pytest.approx(perplexity_by_hand(out / "model"), rel=1e-4)
        assert (out / "model" / "adapter_model.safetensors").exists() == (variant == "lora")
        shutil.rmtree(max(path for path in (out / "checkpoints").iterdir() if path.is_dir()))
    ranks.barrier()
    assert example().main(arguments) == pytest.approx(perplexity, rel=1e-6)
    assert ranks.rank or "(update 7, epoch 2)" in ranks.stdout.getvalue()


def fine_tuning(*extra):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        try:
            example().main([*prepare(folder), "--out", str(folder / "run"), "--epochs", "3", *extra])
        finally:
            assert not (folder / "run").exists()


def lora():
    fine_tuning("--lora", "4")


@pytest.mark.slow
@verified_on([FSDP, ZERO3], [fine_tuning, lora])
def test_verify_passes(verdict, script, layout):
    assert verdict.difference is None and verdict.plain_check is not None, verdict
    assert len(verdict.updates) == 4 and all(row.same_samples for row in verdict.updates)


@on_ranks([FSDP], variant=["whole", "lora"])
def test_the_shipped_fsdp_config_wraps_each_block(ranks, variant):
    from torch.distributed.fsdp import FSDPModule

    class Created(Exception):
        pass

    def stop(_, trainer):
        raise Created(trainer.model)

    arguments = prepare(ranks.tmp / str(ranks.rank)) + ["--lora", "4"] * (variant == "lora")
    with patch.object(example().ProgressBar, "attach", stop), pytest.raises(Created) as created:
        example().main(arguments)
    (model,) = created.value.args
    units = [name for name, module in model.named_modules() if isinstance(module, FSDPModule)]
    assert [name.rpartition("transformer.")[2] for name in units if ".h." in name] == ["h.0", "h.1"]
    assert model.lm_head.weight is model.transformer.wte.weight
    assert model.lm_head.weight.requires_grad == (variant == "whole")


TEXT = "naïve café\nsecond line\n"


@pytest.mark.parametrize(
    "content",
    [
        TEXT.encode(),
        TEXT.encode("utf-8-sig"),
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.replace("\n", "\r").encode(),
        ("\n \t\n" + TEXT.replace("\n", " \n\n")).encode(),
        TEXT.rstrip().encode(),
        TEXT.replace("é", "e\u0301").replace(" ", "\xa0").encode(),
        b"".join(line.encode("utf-8-sig") for line in TEXT.splitlines(keepends=True)),
    ],
)
def test_text_as_people_save_it(tmp_path, content):
    (tmp_path / "text").write_bytes(content)
    assert example().read_lines(tmp_path / "text") == ["naïve café", "second line"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "Cannot read"),
        ("one\ncafé\n".encode("cp1252"), "Line 2 of .* is not UTF-8"),
        (TEXT.encode("utf-16"), "Line 1 of .* is not UTF-8"),
        (TEXT.encode("utf-32"), "Line 1 of .* is not UTF-8"),
        ("one\ntwo\n".encode("utf-16-le"), "null bytes"),
        (b"\n only one\n\n", "at least two lines"),
    ],
)
def test_unusable_text_is_refused(tmp_path, content, message):
    if content is not None:
        (tmp_path / "text").write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        example().main(["--text", str(tmp_path / "text")])
