"""Checkpoints that leave a frozen backbone out."""

from itertools import pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from disttrain import CheckpointError, Events, create_supervised_trainer
from disttrain.checkpoint import export_weights, frozen_checksums, load_weights
from disttrain.checkpoint.reading import Stored
from disttrain.handlers import Checkpoint, EMAHandler
from disttrain.shards import Shard, ShardSpec, whole_shard
from tests.layouts import BF16, CPU, DDP, EVERY, FSDP, ONE_SIM, SIM, ZERO3
from tests.ranks import on_ranks
from tests.support import Net, loader_of, ragged_data, weights_of

pytestmark = pytest.mark.per_backend

BACKBONE = ("embed", "blocks")


def with_frozen_backbone(edit=None):
    model = Net()
    for name in BACKBONE:
        model.get_submodule(name).requires_grad_(False)
    if edit:
        edit(model)
    return model


def run(folder, updates, model=None, handler=None):
    model = model or with_frozen_backbone()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 0.1)
    trainer = create_supervised_trainer(model, optimizer, nn.CrossEntropyLoss(), seed=0)
    EMAHandler(model, momentum=0.5).attach(trainer)
    trainer.checkpoint = Checkpoint(folder, only_trainable=True).attach(trainer)
    if handler:
        trainer.add_event_handler(Events.ITERATION_COMPLETED(once=1), handler)
    trainer.run(loader_of(*ragged_data(), shuffle=True), max_iters=updates)
    return trainer


def stored_weights(trainer):
    keys = Stored(trainer.checkpoint.last_checkpoint, torch.device("cpu")).tensors.shapes
    return {key.removeprefix("model/") for key in keys if key.startswith("model/")}


def swap_two_elements(model):
    row = model.blocks[1].fc.weight[6]
    row[:2] = row[:2].flip(0)


@on_ranks([*EVERY, *BF16, ONE_SIM, *SIM])
def test_a_resume_ends_on_the_same_bits_and_notices_another_backbone(ranks):
    expected = weights_of(run(ranks.tmp / "unbroken", 4))
    assert stored_weights(run(ranks.tmp / "run", 2)) == {name for name in expected if not name.startswith(BACKBONE)}
    with pytest.raises(CheckpointError, match=r"other frozen weights: blocks\.1\.fc\.weight\. Start from"):
        run(ranks.tmp / "run", 4, with_frozen_backbone(swap_two_elements))
    resumed = run(ranks.tmp / "run", 4)
    torch.testing.assert_close(weights_of(resumed), expected, rtol=0, atol=0)
    # A plain model has the backbone whole, and under ZeRO in another type.
    plain = with_frozen_backbone()
    load_weights(plain, ranks.tmp / "run")
    assert torch.equal(plain.head.weight, expected["head.weight"])
    with pytest.raises(CheckpointError, match="other frozen weights"):
        load_weights(with_frozen_backbone(swap_two_elements), ranks.tmp / "run")


@on_ranks([CPU, DDP, FSDP, ZERO3])
def test_a_frozen_weight_that_the_run_edits_is_saved(ranks):
    def edit(trainer):
        trainer.weights.apply_(lambda values: values * 2, "embed.weight")

    assert "embed.weight" in stored_weights(run(ranks.tmp, 2, handler=edit))
    resumed = run(ranks.tmp, 3, handler=edit)
    assert torch.equal(weights_of(resumed)["embed.weight"], Net().embed.weight * 2)
    assert "embed.weight" in stored_weights(resumed) and "embed.bias" not in stored_weights(resumed)


def test_whatever_needs_the_whole_model_says_so(tmp_path):
    run(tmp_path / "run", 1)
    with pytest.raises(CheckpointError, match=r"holds only what trains, and not embed\.weight"):
        export_weights(tmp_path / "run", tmp_path / "out.safetensors")
    model = Net()
    with pytest.raises(CheckpointError, match="Pass the pretrained weights here"):
        create_supervised_trainer(model, torch.optim.SGD(model.parameters()), weights=tmp_path / "run")


@given(st.lists(st.integers(0, 40), max_size=4), st.sampled_from([torch.float32, torch.bfloat16, torch.int64]))
def test_the_checksums_of_any_shards_add_up_to_the_wholes(cuts, dtype):
    whole = (torch.arange(40) * 1.7 - 9).to(dtype)
    edges = sorted([0, *cuts, 40])
    shards = [Shard(ShardSpec("", (40,), a, b - a, True), whole[a:b]) for a, b in pairwise(edges)]
    total = sum(frozen_checksums._checksum(shard, dtype).item() for shard in shards)
    assert total % 2**48 == frozen_checksums.checksums_of([whole_shard(whole)])[""][str(dtype)]


def test_the_checksum_that_stored_checkpoints_rely_on():
    def in_python(bits):
        def signed(value):
            return (value + 2**63) % 2**64 - 2**63

        mixed = [signed((index * 0x5851F42D4C957F2D + value) * 0x2545F4914F6CDD1D) for index, value in enumerate(bits)]
        return sum((value ^ (value >> 32)) * 0x5851F42D4C957F2D for value in mixed) % 2**48

    found = frozen_checksums.checksums_of([whole_shard(torch.tensor([1.0, 2.0]))])[""]
    assert found == {
        "torch.float32": in_python([0x3F800000, 0x40000000]),
        "torch.bfloat16": in_python([0x3F80, 0x4000]),
        "torch.float16": in_python([0x3C00, 0x4000]),
    }
