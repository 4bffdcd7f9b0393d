"""What differs between releases of torch, and what happens on one that we do not know."""

import signal
import sys
import warnings

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

from disttrain import ConfigurationError, DisttrainError, Events, create_supervised_trainer
from disttrain.backends import startup
from disttrain.compat import torch_versions
from disttrain.doctor import machine
from disttrain.handlers import Checkpoint, Profiler
from tests.forking import wait_for
from tests.launching import ROOT, Job, environment, free_port, run
from tests.layouts import FSDP
from tests.ranks import on_ranks
from tests.support import Net, loader_of, ragged_data, record, sgd, toy_batches, toy_trainer

pytestmark = pytest.mark.contract


@pytest.fixture
def pretend(monkeypatch):
    startup._check_torch.cache_clear()
    yield lambda version: monkeypatch.setattr(torch, "__version__", torch.torch_version.TorchVersion(version))
    startup._check_torch.cache_clear()


def test_the_declared_range_is_the_tested_one():
    assert '"torch>={}.{}"'.format(*torch_versions.OLDEST) in (ROOT / "pyproject.toml").read_text()
    assert torch_versions.tested_releases() in (ROOT / "README.md").read_text()


def test_an_older_torch_is_refused(pretend):
    pretend("2.8.0+cu128")
    with pytest.raises(ConfigurationError, match=r"torch 2\.8\.0\+cu128 is too old.*torch 2\.9 to"):
        toy_trainer()


@pytest.mark.parametrize(("version", "lines"), [("2.14.9", 0), ("2.15.0a0+git1a2b", 1), ("3.0.0", 1)])
def test_a_newer_torch_gets_one_line_that_points_to_the_doctor(pretend, capsys, version, lines):
    pretend(version)
    toy_trainer(), toy_trainer()
    assert capsys.readouterr().out.count(f"this is {version}. Check it with `disttrain doctor`") == lines
    assert machine.versions().status == ("note" if lines else "ok")


def test_a_private_function_that_is_gone_gives_our_error(monkeypatch):
    monkeypatch.delattr(torch, "_foreach_norm")
    with pytest.raises(DisttrainError, match=r"a part of torch that torch 2\..*_foreach_norm.*Upgrade disttrain"):
        toy_trainer().run(toy_batches([1]))


def test_a_private_attribute_that_is_gone_gives_our_error():
    model = nn.BatchNorm1d(2)
    del model._non_persistent_buffers_set
    with pytest.raises(DisttrainError, match=r"a part of torch .*_non_persistent_buffers_set"):
        create_supervised_trainer(model, sgd(model), nn.MSELoss()).run([(torch.randn(4, 2),) * 2])


@on_ranks([FSDP])
def test_a_private_part_of_fsdp_that_is_gone_gives_our_error_on_every_rank(ranks):
    from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState

    model = Net()
    trainer = create_supervised_trainer(model, sgd(model), nn.CrossEntropyLoss())
    with pytest.MonkeyPatch.context() as patch, pytest.raises(DisttrainError, match=r"a part of torch .*_lazy_init"):
        patch.delattr(FSDPState, "_lazy_init")
        trainer.run(loader_of(*ragged_data(4)))


@pytest.mark.slow
def test_a_private_import_that_is_gone_gives_our_error():
    script = "import accelerate, torch.utils._pytree as tree; del tree.tree_map_only; from disttrain import Engine"
    script = f"import torch.distributed.checkpoint, torch._dynamo, torch.utils.flop_counter; {script}"
    output = run([sys.executable, "-c", script], check=False).output
    assert "DisttrainError: disttrain relies on a part of torch" in output and "tree_map_only" in output, output


@pytest.mark.parametrize("mistake", [lambda: torch._no_such_name, lambda: nn.Linear(1, 1)._no_such_name])
def test_the_scripts_own_mistake_stays_its_own(mistake):
    trainer = toy_trainer()
    trainer.add_event_handler(Events.STARTED, mistake)
    with pytest.raises(AttributeError, match="_no_such_name"):
        trainer.run(toy_batches([1]))


def warm_up_and(kind, **settings):
    def build(optimizer, _):
        parts = [lr_scheduler.LinearLR(optimizer, total_iters=3), kind(optimizer, **settings)]
        return lr_scheduler.SequentialLR(optimizer, parts, [3])

    return build


SCHEDULES = {
    "sequential lambda": warm_up_and(lr_scheduler.LambdaLR, lr_lambda=lambda k: 0.8**k),
    "sequential cosine": warm_up_and(lr_scheduler.CosineAnnealingLR, T_max=5),
    "chained": lambda o, _: lr_scheduler.ChainedScheduler([lr_scheduler.LinearLR(o), lr_scheduler.StepLR(o, 2)]),
    "lambda": lambda o, _: lr_scheduler.LambdaLR(o, lambda k: 0.5 * 0.8**k),
    "one cycle": lambda o, n: lr_scheduler.OneCycleLR(o, 0.1, n, cycle_momentum=False),
    "cyclic": lambda o, _: lr_scheduler.CyclicLR(o, 0.01, 0.1, 3, cycle_momentum=False),
    "restarts": lambda o, _: lr_scheduler.CosineAnnealingWarmRestarts(o, 3),
}


@pytest.mark.parametrize("given_as", ["function", "scheduler", "handler"])
@pytest.mark.parametrize("name", SCHEDULES)
def test_a_tensor_rate_follows_a_floats_schedule_through_a_resume_or_is_refused(tmp_path, name, given_as):
    def rates(rate, folder=None, stop=None):
        model = nn.Linear(1, 1)
        optimizer = sgd(model, rate)
        schedule = SCHEDULES[name] if given_as == "function" else SCHEDULES[name](optimizer, 8)
        options = {} if given_as == "handler" else {"lr_scheduler": schedule}
        trainer = create_supervised_trainer(model, optimizer, lambda y_pred, y: y_pred.mean(), **options)
        if given_as == "handler":
            trainer.stateful["schedule"] = schedule
            trainer.add_event_handler(Events.STEP_COMPLETED, lambda: schedule.step())
        seen = record(trainer, "learning_rates")
        if folder:
            Checkpoint(folder).attach(trainer, Events.ITERATION_COMPLETED)
        if stop:
            trainer.add_event_handler(Events.ITERATION_COMPLETED(once=stop), trainer.terminate)
        trainer.run(toy_batches(*[[1]] * 8))
        return [float(rate) for (rate,) in seen]

    if name.startswith("sequential") and torch_versions.release() == (2, 9):
        with pytest.raises(ConfigurationError, match=r"lr and initial_lr are one tensor.*a float"):
            rates(torch.tensor(0.1))
        return
    found = rates(torch.tensor(0.1), tmp_path, stop=4) + rates(torch.tensor(0.1), tmp_path)
    assert found == pytest.approx(rates(0.1), rel=1e-5, abs=1e-8)


def test_a_scheduler_that_a_handler_builds_never_runs_on_a_shared_rate():
    trainer, built = toy_trainer(lr=torch.tensor(0.1)), []
    build, seen = SCHEDULES["sequential cosine"], record(trainer, "learning_rates")
    trainer.add_event_handler(Events.ITERATION_COMPLETED(once=1), lambda: built.append(build(trainer.optimizer, 8)))
    trainer.add_event_handler(Events.STEP_COMPLETED, lambda: [scheduler.step() for scheduler in built])
    if torch_versions.release() == (2, 9):
        with pytest.raises(ConfigurationError, match="one tensor"):
            trainer.run(toy_batches(*[[1]] * 5))
        assert len(seen) == 1
    else:
        trainer.run(toy_batches(*[[1]] * 5))
        assert [rate for (rate,) in seen] == pytest.approx([0.1, 0.1 / 3, 0.5 / 9, 0.7 / 9, 0.1])


def test_a_shared_rate_that_is_replaced_and_never_overwritten_still_trains(pretend):
    """timm's schedulers start on the tensor that is also the first rate, and then put a new one in its place."""
    pretend("2.13.0")
    trainer = toy_trainer(lr=torch.tensor(0.5))
    (group,) = trainer.optimizer.param_groups
    group["initial_lr"] = group["lr"]
    trainer.add_event_handler(Events.STEP_COMPLETED, lambda: group.update(lr=group["initial_lr"] / 2))
    trainer.run(toy_batches([1], [1]))
    assert trainer.weights.full("w").tolist() == [-0.75]


@pytest.mark.parametrize("background", [False, True])
def test_saving_and_profiling_give_no_warning_of_torch(tmp_path, background):
    torch.storage._reset_warn_typed_storage_removal()
    trainer = toy_trainer(4)
    Checkpoint(tmp_path, background=background).attach(trainer, Events.COMPLETED)
    Profiler(tmp_path / "trace", skip=0, updates=1).attach(trainer)
    with warnings.catch_warnings(record=True, action="always") as caught:
        trainer.run(toy_batches([[1, 2, 3, 4]]))
    assert [str(warning.message) for warning in caught] == [] and list(tmp_path.glob("*/manifest.json"))


def test_a_silenced_warning_is_shown_again_afterwards(pretend):
    pretend("2.9.1")
    with warnings.catch_warnings(record=True, action="always") as caught:
        with torch_versions.silencing_profiler():
            warnings.warn("Warning: Profiler clears events, inside", stacklevel=1)
        warnings.warn("Warning: Profiler clears events, after", stacklevel=1)
    assert [str(warning.message).split()[-1] for warning in caught] == ["after"]


def test_a_shutdown_time_that_the_launcher_would_ignore_is_refused(monkeypatch):
    from torch.distributed.launcher import LaunchConfig

    monkeypatch.delattr(LaunchConfig, "shutdown_timeout", raising=False)
    monkeypatch.setenv(torch_versions.SHUTDOWN_VARIABLE, "280")
    torch_versions.require_supported()  # Without a launcher, nobody kills the process.
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    with pytest.raises(ConfigurationError, match=r"ignores TORCH_ELASTIC_SHUTDOWN_TIMEOUT.*-m disttrain\.launch"):
        torch_versions.require_supported()


@pytest.mark.parametrize("text", ["60.5", "2m", "-1"])
def test_a_shutdown_time_that_is_no_whole_number_is_refused(monkeypatch, text):
    monkeypatch.setenv(torch_versions.SHUTDOWN_VARIABLE, text)
    with pytest.raises(ConfigurationError, match=f"whole number of seconds, but is '{text}'"):
        torch_versions.make_launcher_wait()


SLOW_TO_SAVE = """
import signal, time

def save(*_):
    time.sleep(33)
    print("saved", flush=True)
    raise SystemExit(143)

signal.signal(signal.SIGTERM, save)
print("training", flush=True)
time.sleep(300)
"""


@pytest.mark.slow
def test_the_launcher_gives_its_ranks_more_than_30_seconds_if_asked(tmp_path):
    (tmp_path / "train.py").write_text(SLOW_TO_SAVE)
    flags = ["--main_process_ip", "127.0.0.1", "--main_process_port", free_port()]
    command = ["launch/run.sh", "configs/ddp.yaml", *flags, tmp_path / "train.py"]
    job = Job(command, environment(TORCH_ELASTIC_SHUTDOWN_TIMEOUT=90))
    try:
        wait_for("trainingtraining", lambda: job.output().replace("\n", ""))
        job.process.send_signal(signal.SIGTERM)
        assert job.wait(100).output.count("saved") == 2, job.output()
    finally:
        job.kill()
