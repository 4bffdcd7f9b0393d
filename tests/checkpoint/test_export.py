"""Only the weights: exported for the plain model, or loaded into a new run."""

import pytest
import torch
from safetensors.torch import load_file

from disttrain import CheckpointError, ConfigurationError, Events, create_supervised_trainer
from disttrain.checkpoint import export_weights, load_weights
from disttrain.cli import main
from disttrain.handlers import Checkpoint
from tests.checkpoint.test_resume import Normalized
from tests.checkpoint.test_resume_layouts import FIXTURE, in_plain_torch
from tests.layouts import BF16, MAIN, MAIN_DEVICES, SHIPPED, ZERO3_TIGHT
from tests.ranks import on_ranks
from tests.resuming import Run, Tied, assert_identical, assert_same_tensors
from tests.support import Net, sgd, toy_batches, toy_trainer, weights_of

pytestmark = pytest.mark.per_backend


@on_ranks([*SHIPPED, ZERO3_TIGHT, *BF16, *MAIN_DEVICES])
def test_the_plain_model_loads_an_export_strictly(ranks):
    run = Run(ranks.tmp / "run", Events.COMPLETED)
    outcome = run.finish()
    for source in (ranks.tmp / "run", run.trainer):
        for ema, expected in ((False, outcome.weights), (True, outcome.averages)):
            export_weights(source, ranks.tmp / "model.safetensors", ema=ema)
            model = Tied(seed=1)
            model.load_state_dict(load_file(ranks.tmp / "model.safetensors"), strict=True)
            assert_same_tensors(dict(model.named_parameters()), expected)
            assert torch.equal(model.offset, run.model.offset.float().cpu())


@on_ranks([*MAIN, ZERO3_TIGHT, *MAIN_DEVICES])
def test_only_the_weights_load_into_a_plain_or_a_distributed_model(ranks):
    trained = Run(ranks.tmp, Events.COMPLETED).finish()
    plain = Tied(0.2, seed=1)
    load_weights(plain, ranks.tmp, ema=True)
    assert_same_tensors(dict(plain.named_parameters()), trained.averages)

    distributed = Run(model=Tied(0.2, seed=2))
    load_weights(distributed.model, ranks.tmp, ema=True)
    assert_same_tensors(weights_of(distributed.trainer), trained.averages)
    assert_identical(distributed.finish(), Run(model=plain).finish())
    assert distributed.updates[0] == 1


def test_the_command_exports_the_fixture(tmp_path, capsys):
    assert main(["export", str(FIXTURE), str(tmp_path / "new" / "model.safetensors")]) == 0
    assert f"wrote the weights of {FIXTURE}" in capsys.readouterr().out
    found = load_file(tmp_path / "new" / "model.safetensors")
    for name, weight in in_plain_torch(4)[0][-1].weights.items():
        torch.testing.assert_close(found[name], weight.float())
    assert [path.name for path in (tmp_path / "new").iterdir()] == ["model.safetensors"]


@pytest.fixture
def scored(tmp_path):
    """The weight is -1, -2, -3 after the updates, and the second scores best."""
    trainer = toy_trainer()
    checkpoint = Checkpoint(tmp_path / "run", score_function=lambda _: trainer.state.iteration == 2)
    checkpoint.attach(trainer, Events.ITERATION_COMPLETED)
    trainer.run(toy_batches([1], [1], [1]))
    return checkpoint


@pytest.mark.parametrize(("flags", "weight"), [([], -3), (["--best"], -2)])
def test_the_command_picks_from_a_folder(tmp_path, scored, flags, weight):
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "model.safetensors"), *flags]) == 0
    assert load_file(tmp_path / "model.safetensors")["w"].item() == weight


def test_the_command_names_each_mistake(tmp_path, scored, capsys):
    out, damaged = tmp_path / "model.safetensors", scored.last_checkpoint
    (damaged / "__0_0.distcp").unlink()
    for arguments, message in [
        ([tmp_path / "typo", out], "neither a checkpoint nor a folder that holds one"),
        ([damaged, out], "is damaged: __0_0.distcp is missing"),
        ([tmp_path / "run", out, "--ema"], "holds no average named 'ema'"),
        ([FIXTURE.parent, out, "--best"], "holds no checkpoint with a score"),
        ([tmp_path / "run", tmp_path / "model.pt"], "must end in .safetensors"),
    ]:
        assert main(["export", *map(str, arguments)]) == 2
        assert message in capsys.readouterr().err and not out.exists()


def test_the_functions_name_each_mistake(tmp_path):
    with pytest.raises(CheckpointError, match="another model's checkpoint"):
        load_weights(Net(), FIXTURE)
    with pytest.raises(ConfigurationError, match="takes the model first"):
        load_weights(FIXTURE, Net())
    with pytest.raises(ConfigurationError, match="takes a trainer or a path"):
        export_weights(Net(), tmp_path / "model.safetensors")
    with pytest.raises(ConfigurationError, match="no average named 'ema'"):
        export_weights(toy_trainer(), tmp_path / "model.safetensors", ema=True)


def test_extra_state_that_safetensors_cannot_hold_is_announced(tmp_path, capsys):
    run = Run(tmp_path / "run", Events.COMPLETED, model=Normalized(0, torch.channels_last))
    run.finish()
    export_weights(tmp_path / "run", tmp_path / "model.safetensors")
    assert "_extra_state is no tensor" in capsys.readouterr().out
    expected = {key: value for key, value in run.model.state_dict().items() if key != "_extra_state"}
    assert_same_tensors(load_file(tmp_path / "model.safetensors"), expected)


def test_transformers_loads_an_export_with_tied_weights(tmp_path):
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(vocab_size=11, n_positions=4, n_embd=8, n_layer=1, n_head=1))
    trainer = create_supervised_trainer(
        model, sgd(model), torch.nn.CrossEntropyLoss(), model_transform=lambda output: output.logits.mT
    )
    Checkpoint(tmp_path / "run").attach(trainer)
    tokens = torch.arange(8).view(2, 4)
    trainer.run([(tokens, tokens + 1)])
    export_weights(tmp_path / "run", tmp_path / "hub" / "model.safetensors")
    model.config.save_pretrained(tmp_path / "hub")
    loaded, report = GPT2LMHeadModel.from_pretrained(tmp_path / "hub", output_loading_info=True)
    assert not any(report.values()) and loaded.lm_head.weight is loaded.transformer.wte.weight
    assert_same_tensors(loaded.state_dict(), model.state_dict())


def test_an_export_names_a_hook_s_entry_that_it_cannot_hold(tmp_path, capsys):
    model = Net()
    model.register_state_dict_post_hook(lambda module, state, *_: state.update(mask=torch.eye(2).to_sparse()))
    export_weights(
        create_supervised_trainer(model, sgd(model), torch.nn.CrossEntropyLoss()), tmp_path / "w.safetensors"
    )
    assert "mask is no dense tensor" in capsys.readouterr().out
