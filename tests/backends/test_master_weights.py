"""A model that is stored in 16 bits takes its steps in float32 on every backend, and is exported as it was stored."""

import copy
import shutil

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from disttrain import CheckpointError, ConfigurationError, Events, create_supervised_trainer, empty_weights, predict
from disttrain.checkpoint import export_pretrained, export_weights
from disttrain.handlers import Checkpoint, EMAHandler
from disttrain.runtime import devices
from tests.architectures import ARCHITECTURES
from tests.launching import ROOT
from tests.layouts import BF16, CPU, DDP, FSDP, FSDP1, MAIN_DEVICES, SHIPPED, ZERO2, ZERO3
from tests.ranks import on_ranks
from tests.released import in_bf16
from tests.resuming import assert_same_tensors
from tests.support import (
    TOKENS,
    Net,
    Toy,
    loader_of,
    ragged_data,
    reference_run,
    sgd,
    toy_batches,
    update_error,
    weights_of,
    windows_of,
)

pytestmark = pytest.mark.per_backend

LOSS = nn.CrossEntropyLoss()


def adamw(model):
    return torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 2e-4)


def narrow_data():
    x, y = ragged_data(48)
    return x.bfloat16(), y


@pytest.mark.contract
@on_ranks([*SHIPPED, *BF16, *MAIN_DEVICES])
def test_small_steps_are_kept_and_the_model_computes_in_bf16(ranks):
    model, (x, y), types = Net().bfloat16(), narrow_data(), set()
    start = {name: parameter.detach().clone() for name, parameter in model.named_parameters()}
    expected = reference_run(model, adamw, LOSS, windows_of(x, y, 24, epochs=4))[-1].weights
    model.head.register_forward_hook(lambda module, inputs, output: types.add(output.dtype))
    trainer = create_supervised_trainer(model, adamw(model), LOSS, global_batch_size=24)
    trainer.run(loader_of(x, y), max_epochs=4)
    assert update_error(start, weights_of(trainer), expected) < 0.1 and types == {torch.bfloat16}


def partly_frozen():
    model = nn.Sequential(nn.BatchNorm1d(TOKENS), nn.Linear(6, 6), nn.LayerNorm(6), Net()).bfloat16()
    model[2].requires_grad_(False)
    model[3].embed.requires_grad_(False)
    return model


@on_ranks([CPU, DDP, FSDP, FSDP1, ZERO2, ZERO3])
def test_a_resume_an_average_predictions_and_exports(ranks):
    def train(folder, epochs):
        model = partly_frozen()
        torch.manual_seed(0)
        nn.init.eye_(model[1].weight), nn.init.zeros_(model[1].bias)
        loss_fn = nn.CrossEntropyLoss(weight=torch.arange(1.0, 6).bfloat16())
        trainer = create_supervised_trainer(model, adamw(model), loss_fn, global_batch_size=24, seed=0)
        teacher = EMAHandler(model, 0.5).attach(trainer).teacher()
        Checkpoint(ranks.tmp / folder).attach(trainer)
        trainer.run(loader_of(*narrow_data()), max_epochs=epochs)
        for either in (model, teacher):
            assert len(predict(either, loader_of(*narrow_data()))) in (0, 48)
        return trainer

    train("broken", 1)
    assert_same_tensors(weights_of(trainer := train("broken", 2)), weights_of(train("unbroken", 2)))
    types = {name: value.dtype for name, value in partly_frozen().state_dict().items()}
    for source in (trainer, ranks.tmp / "broken"):
        export_weights(source, file := ranks.tmp / "model.safetensors")
        assert {name: value.dtype for name, value in load_file(file).items()} == types
        ranks.barrier()
    export_weights(trainer, file, dtype="float32")
    assert torch.equal(load_file(file)["1.weight"], weights_of(trainer)["1.weight"])


@on_ranks([CPU, FSDP, ZERO3])
def test_a_pretrained_model_is_loaded_into_masters_and_exported_in_bf16(ranks):
    from transformers import AutoModelForCausalLM

    architecture = ARCHITECTURES["qwen3"]
    if ranks.rank == 0:
        architecture.build().bfloat16().save_pretrained(ranks.tmp / "base")
    ranks.barrier()
    with empty_weights():
        model = architecture.build().bfloat16()
    trainer = create_supervised_trainer(model, adamw(model), weights=ranks.tmp / "base")
    trainer.run(architecture.loader(count=6))
    export_pretrained(trainer, ranks.tmp / "tuned")
    tuned = AutoModelForCausalLM.from_pretrained(ranks.tmp / "tuned")
    assert_same_tensors(dict(tuned.named_parameters()), {n: w.bfloat16() for n, w in weights_of(trainer).items()})
    assert tuned.dtype == torch.bfloat16


def test_the_script_can_still_call_and_copy_the_model():
    model, (x, y) = partly_frozen(), narrow_data()
    create_supervised_trainer(model, adamw(model), LOSS).run(loader_of(x, y))
    assert torch.equal(copy.deepcopy(model).eval()(x), model.eval()(x))


def ones(dtype=torch.bfloat16):
    model = Toy().to(dtype)
    nn.init.ones_(model.w)
    return model


def after_small_steps(model, **options):
    trainer = create_supervised_trainer(model, sgd(model, 1e-4), lambda y_pred, y: y_pred.mean(), **options)
    trainer.run(toy_batches([1]), max_epochs=20)
    return 1 - trainer.weights.full("w").item()


@on_ranks([CPU, DDP, FSDP, FSDP1, ZERO2, BF16[2]])
def test_declining_is_followed_or_refused(ranks):
    if ranks.layout.is_zero or ranks.layout.precision == "bf16":
        with pytest.raises(ConfigurationError, match="master_weights is False"):
            after_small_steps(ones(), master_weights=False)
    else:
        assert after_small_steps(ones(), master_weights=False) == 0


@on_ranks([CPU, DDP, FSDP, FSDP1])
def test_fp16_gets_a_loss_scale_that_no_other_trainer_sees(ranks):
    assert 5e-4 < after_small_steps(ones(torch.float16)) < 2.1e-3
    assert after_small_steps(ones(torch.float32)) == pytest.approx(2e-3, rel=1e-2)


@on_ranks([CPU, FSDP, ZERO2])
def test_masters_that_cannot_fit_stop_the_start(ranks):
    model = Net().bfloat16()
    with pytest.MonkeyPatch.context() as patch, pytest.raises(ConfigurationError, match="master_weights=False"):
        patch.setattr(devices, "memory_of", lambda device: 1000)
        create_supervised_trainer(model, adamw(model), LOSS)
    assert model.head.weight.dtype == torch.bfloat16


@on_ranks([CPU, DDP, FSDP])
def test_a_weight_that_is_unfrozen_later_gets_one_too(ranks):
    model = Net().bfloat16()
    optimizer = adamw(model)
    model.embed.requires_grad_(False)
    start = model.embed.weight.detach().clone()
    trainer = create_supervised_trainer(model, optimizer, LOSS, global_batch_size=24)
    trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: model.requires_grad_(True))
    if ranks.layout.is_sharded:
        with pytest.raises(ConfigurationError, match=r"embed.weight was frozen in 16 bits"):
            trainer.run(loader_of(*narrow_data()), max_epochs=2)
    else:
        trainer.run(loader_of(*narrow_data()), max_epochs=2)
        assert (trainer.weights.full("embed.weight") != start).all()


@on_ranks([CPU, DDP, FSDP])
def test_a_stored_run_in_bf16_goes_on_as_it_was(ranks):
    """The fixture is `in_bf16.py FOLDER 2` of version 0.2.0, in one process."""
    if ranks.rank == 0:
        shutil.copytree(ROOT / "tests" / "fixtures" / "run_v2" / "in_bf16", ranks.tmp / "old")
    ranks.barrier()
    options = {}
    if ranks.layout.is_sharded:
        with pytest.raises(CheckpointError, match="To go on as before, pass master_weights=False"):
            in_bf16.train(ranks.tmp / "old", 4)
        options = {"master_weights": False}
    resumed = weights_of(in_bf16.train(ranks.tmp / "old", 4, **options))["weight"]
    unbroken = weights_of(in_bf16.train(ranks.tmp / "new", 4, master_weights=False))["weight"]
    assert resumed.dtype == torch.bfloat16
    torch.testing.assert_close(resumed, unbroken, rtol=0 if ranks.size == 1 else 1e-2, atol=0)


@on_ranks([FSDP, FSDP1, ZERO3])
def test_one_rank_s_shards_cannot_be_saved_or_loaded_as_the_model(ranks):
    model = Net(width=400)
    create_supervised_trainer(model, sgd(model), LOSS).run(loader_of(*ragged_data(4)))
    with pytest.raises(ConfigurationError, match=r"only this rank's shards.*full_state_dict"):
        torch.save(model.state_dict(), ranks.tmp / f"refused-{ranks.rank}.pt")
    if ranks.layout == FSDP:
        if ranks.rank == 0:
            torch.save({name: value.clone() for name, value in model.state_dict().items()}, ranks.tmp / "old.pt")
        ranks.barrier()
        with pytest.raises(ConfigurationError, match="one rank's shards"):
            model.load_state_dict(torch.load(ranks.tmp / "old.pt"))
        model.load_state_dict(copy.deepcopy(model.state_dict()))
