"""The logger itself: who writes, what a resume keeps, what it costs, and what it refuses."""

import errno
import itertools
import os
import re
import sys
import tracemalloc
from contextlib import ExitStack, suppress

import pytest
import torch
from tensorboard.backend.event_processing import plugin_event_accumulator
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.plugins.custom_scalar import layout_pb2, metadata
from torch import nn

from disttrain import (
    ConfigurationError,
    DisttrainWarning,
    Engine,
    Events,
    RankMismatchError,
    create_supervised_evaluator,
    create_supervised_trainer,
)
from disttrain.handlers import (
    Checkpoint,
    GradsHistHandler,
    GradsScalarHandler,
    NoiseScaleHandler,
    OutputHandler,
    TensorboardLogger,
    UpdateRatioHandler,
    WeightsHistHandler,
    WeightsScalarHandler,
)
from disttrain.logs.logger import Logger
from disttrain.logs.sinks.base import Sink
from disttrain.logs.sinks.event_file import DiskEvents
from disttrain.metrics import Accuracy
from disttrain.runtime import verifying
from tests.checkpoint.test_checkpoint_folder import files_limited_to
from tests.event_logs import Log, read_log
from tests.launching import environment, run
from tests.layouts import CPU, DDP, FSDP, MAIN, SHIPPED
from tests.ranks import on_ranks
from tests.supervised.test_update_costs import OurReads, our_collectives
from tests.support import Net, Toy, loader_of, ragged_data, sgd, toy_batches, toy_trainer


@on_ranks(MAIN)
def test_rank_0_alone_writes_and_evaluations_are_drawn_against_the_trainers_iteration(ranks):
    model, loader, seen = Net(), loader_of(*ragged_data(12)), []
    trainer = create_supervised_trainer(model, sgd(model), nn.CrossEntropyLoss(), global_batch_size=4)
    evaluator = create_supervised_evaluator(model, {"accuracy": Accuracy()})
    evaluator.add_event_handler(Events.COMPLETED, lambda: seen.append(evaluator.state.metrics["accuracy"]))
    trainer.add_event_handler(Events.EPOCH_COMPLETED(once=1), lambda: evaluator.run(loader))
    with TensorboardLogger(ranks.tmp / str(ranks.rank)) as logger:
        logger.attach_output_handler(evaluator, Events.EPOCH_COMPLETED, tag="validation", metric_names=["accuracy"])
        logger.attach(trainer, lambda e, log, event: log.writer.add_scalar(event.value, 7, 1), Events.STARTED)
        evaluator.run(loader)
        trainer.run(loader, max_epochs=2)
        evaluator.run(loader)
    log = read_log(ranks, ranks.tmp / "0")
    assert log.scalars["validation/accuracy"] == pytest.approx(dict(zip((0, 3, 6), seen, strict=True)))
    assert log.scalars["started"] == {1: 7}
    assert [path.parent.name for path in ranks.tmp.glob("*/*")] == os.listdir(ranks.tmp) == ["0"]


@on_ranks([CPU])
def test_outputs_state_and_optimizer_settings_have_ignites_tags(ranks):
    model = Toy()
    optimizer = torch.optim.Adam(model.parameters(), betas=(0.5, 0.75))
    trainer = create_supervised_trainer(model, optimizer, lambda y_pred, y: y_pred.mean() + 2)
    trainer.on(Events.STARTED)(lambda: trainer.state.metrics.update(row=torch.arange(2), by={"a": 3}, text="x"))
    with TensorboardLogger(ranks.tmp) as logger:
        event = Events.ITERATION_COMPLETED
        logger.attach_output_handler(trainer, event, "a", "all", lambda loss: loss, state_attributes=["grad_norm"])
        logger.attach_output_handler(trainer, event, "b", ["late"], lambda loss: {"l": loss}, lambda engine, event: 40)
        logger.attach_opt_params_handler(trainer, event, optimizer=optimizer, param_name="betas")
        with pytest.warns(DisttrainWarning) as warnings:
            trainer.run(toy_batches([5]))
    assert ["a/text" in str(warnings[0].message), "'late'" in str(warnings[1].message)] == [True, True]
    expected = {"a/row/0": 0, "a/row/1": 1, "a/by/a": 3, "a/output": 2, "a/grad_norm": 5}
    expected |= {"betas/group_0/0": 0.5, "betas/group_0/1": 0.75}
    assert read_log(ranks).scalars == {tag: {1: value} for tag, value in expected.items()} | {"b/l": {40: 2}}


class Curves(Sink):
    def __init__(self):
        self.scalars, self.histograms = {}, set()

    def write(self, record, step):
        self.histograms |= record.histograms.keys()
        for tag, value in record.scalars.items():
            self.scalars.setdefault(tag, {})[step] = value


@on_ranks([CPU, FSDP])
def test_watch_feeds_any_sink_on_rank_0_only(ranks):
    trainer, curves = toy_trainer(), Curves()
    with TensorboardLogger(ranks.tmp) as usual, Logger([curves]) as other:
        usual.watch(trainer, norms_every=1)
        other.watch(trainer, norms_every=1)
        trainer.run(toy_batches([1], [2], [3], [4]))
    log = read_log(ranks)
    if ranks.rank:
        assert not curves.scalars and not curves.histograms
        return
    assert curves.scalars.keys() == log.scalars.keys() and curves.histograms == log.histograms.keys()
    for tag in ("train/loss", "grads_norm/w", "update_ratio/w"):
        assert curves.scalars[tag] == pytest.approx(log.scalars[tag])


class Crash(Exception):
    pass


def attempt(folder, save_at, crash_at=None):
    """Four epochs of five updates, with an evaluation before the run and after each epoch."""
    model, loader = Net(), loader_of(*ragged_data(20))
    loader.dataset.tensors[1].clamp_(max=1)
    trainer = create_supervised_trainer(model, sgd(model), nn.CrossEntropyLoss(), global_batch_size=4, max_grad_norm=1)
    evaluator = create_supervised_evaluator(model, {"accuracy": Accuracy()})
    Checkpoint(folder / "checkpoints").attach(trainer, save_at)
    trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: evaluator.run(loader_of(*ragged_data(4))))

    @trainer.on(Events.ITERATION_STARTED)
    def crash():
        if trainer.state.iteration == crash_at:
            raise Crash

    with TensorboardLogger(folder) as logger:
        logger.watch(trainer, norms_every=4, histograms_every=10, whitelist=["gate"])
        logger.attach(trainer, GradsHistHandler(model, "epoch", ["gate"]), Events.EPOCH_COMPLETED)
        logger.attach(trainer, NoiseScaleHandler(), Events.ITERATION_COMPLETED(every=3))
        logger.attach_output_handler(evaluator, Events.COMPLETED, "validation")
        evaluator.run(loader_of(*ragged_data(4)))
        trainer.run(loader, max_epochs=4)


@on_ranks(MAIN, saved=["at_the_update", "at_the_epoch"])
def test_logged_to_15_resumed_from_10_and_run_to_20_gives_each_step_once(ranks, saved):
    save_at = Events.ITERATION_COMPLETED(once=10) if saved == "at_the_update" else Events.EPOCH_COMPLETED(once=2)
    unbroken, broken = ranks.tmp / "unbroken", ranks.tmp / "broken"
    attempt(unbroken, save_at)
    # The first attempt dies before any checkpoint; the third resumes from the same one as the last.
    for crash_at in (3, 16, 12) if ranks.size == 1 else (16,):
        with pytest.raises(Crash):
            attempt(broken, save_at, crash_at)
    attempt(broken, save_at)
    expected, found = read_log(ranks, unbroken), read_log(ranks, broken)
    assert "resumed from" in ranks.gather(ranks.stdout.getvalue())[0]
    assert list(found.scalars["train/loss"]) == list(range(1, 21))
    assert list(found.scalars["validation/accuracy"]) == [0, 5, 10, 15, 20]
    assert found.histograms == expected.histograms and list(found.histograms["epoch/grads/gate/bias"]) == [
        5,
        10,
        15,
        20,
    ]
    assert found.scalars.keys() == expected.scalars.keys() >= {"train/noise_scale", "train/clipped_share"}
    newer_reader = plugin_event_accumulator.EventAccumulator(str(broken), tensor_size_guidance={}).Reload()
    for tag, values in expected.scalars.items():
        assert [event.step for event in newer_reader.Tensors(tag)] == list(values), tag
        assert tag.startswith(("speed", "memory")) or found.scalars[tag] == values, tag


@on_ranks([CPU])
def test_a_resume_survives_a_torn_or_missing_event_file(ranks):
    save_at = Events.ITERATION_COMPLETED(once=10)
    for name in ("torn", "missing"):
        with pytest.raises(Crash):
            attempt(ranks.tmp / name, save_at, crash_at=12)
        (path,) = (ranks.tmp / name).glob("events*")
        os.truncate(path, path.stat().st_size - 9) if name == "torn" else path.unlink()
        attempt(ranks.tmp / name, save_at)
        assert list(Log(ranks.tmp / name).scalars["train/loss"]) == list(range(1 if name == "torn" else 11, 21))


@on_ranks([CPU])
def test_a_logger_that_only_the_evaluator_writes_to_gives_each_step_once(ranks):
    def crash():
        raise Crash

    for crashes in (True, False):
        trainer = toy_trainer()
        evaluator = create_supervised_evaluator(trainer.model)
        Checkpoint(ranks.tmp / "checkpoints").attach(trainer, Events.ITERATION_COMPLETED(once=1))
        trainer.add_event_handler(
            Events.ITERATION_COMPLETED, lambda engine, inner: inner.run(toy_batches([1])), evaluator
        )
        if crashes:
            trainer.add_event_handler(Events.ITERATION_STARTED(once=4), crash)
        with TensorboardLogger(ranks.tmp) as logger, suppress(Crash):
            logger.attach_output_handler(evaluator, Events.COMPLETED, "w", output_transform=lambda pair: pair[0][0])
            trainer.run(toy_batches([1]), max_epochs=4)
    assert read_log(ranks).scalars["w/output"] == {1: -1, 2: -2, 3: -3, 4: -4}


def test_a_new_event_file_sorts_after_one_from_a_faster_clock(tmp_path):
    (tmp_path / "events.out.tfevents.9000000000.host.1.0").touch()
    files, names = DiskEvents(tmp_path), []
    for _ in range(3):
        names.append(files.append(Event())[0])
        files.close()
    assert sorted(os.listdir(tmp_path))[1:] == names


@on_ranks([CPU])
def test_a_full_disk_costs_the_log_but_not_the_run(ranks):
    trainer = toy_trainer()
    with ExitStack() as full, TensorboardLogger(ranks.tmp) as logger:
        trainer.add_event_handler(Events.ITERATION_STARTED(once=2), lambda: full.enter_context(files_limited_to(0)))
        trainer.add_event_handler(Events.ITERATION_STARTED(once=4), full.close)
        logger.watch(trainer)
        trainer.run(toy_batches([1], [1], [1], [1]))
    assert list(read_log(ranks).scalars["train/loss"]) == [1, 4]
    assert ranks.stdout.getvalue().count(os.strerror(errno.EFBIG)) == 1 and len(os.listdir(ranks.tmp)) == 2


@on_ranks([CPU])
def test_removing_a_handle_or_closing_detaches_and_verify_writes_nothing(ranks):
    trainer = toy_trainer()
    stateful = dict(trainer.stateful)
    with TensorboardLogger(ranks.tmp / "a") as logger:
        logger.watch(trainer, norms_every=None, histograms_every=None)
        handle = logger.attach(trainer, GradsScalarHandler(trainer.model), Events.ITERATION_COMPLETED)
        trainer.add_event_handler(Events.EPOCH_COMPLETED, handle.remove)
        trainer.run(toy_batches([1]), max_epochs=2)
    trainer.run(toy_batches([1]), max_epochs=3)
    log = Log(ranks.tmp / "a")
    assert (list(log.scalars["train/loss"]), list(log.scalars["grads_norm/w"]), log.histograms) == ([1, 2], [1], {})
    assert trainer.stateful == stateful

    class Observer:
        def accumulation_steps(self, batch_size):
            return None

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(verifying, "observer", Observer())
        with TensorboardLogger(ranks.tmp / "b") as logger:
            logger.watch(trainer)
            logger.writer.add_text("note", "text")
            trainer.run(toy_batches([1]))
    assert os.listdir(ranks.tmp) == ["a"]


@on_ranks([CPU])
def test_watch_lays_out_charts_that_match_its_tags_and_the_writer_shares_its_file(ranks):
    trainer = toy_trainer()
    with TensorboardLogger(ranks.tmp) as logger:
        logger.watch(trainer)
        logger.writer.add_text("note", "text")
        trainer.run(toy_batches([1], [2]))
    assert len(os.listdir(ranks.tmp)) == 1
    reader = plugin_event_accumulator.EventAccumulator(str(ranks.tmp)).Reload()
    assert reader.Tensors("note/text_summary")[0].tensor_proto.string_val == [b"text"]
    layout = layout_pb2.Layout.FromString(reader.Tensors(metadata.CONFIG_SUMMARY_TAG)[0].tensor_proto.string_val[0])
    charts, tags = [chart for category in layout.category for chart in category.chart], Log(ranks.tmp).scalars
    empty = [c.title for c in charts if not any(re.match(pattern, tag) for pattern in c.multiline.tag for tag in tags)]
    assert len(charts) == 11 and empty == ["Share of updates clipped", "Loss scale (fp16)"]


@pytest.mark.slow
def test_scalars_reach_mlflow_through_accelerate(tmp_path):
    script = """
import mlflow
from disttrain import create_accelerator
from disttrain.handlers import TensorboardLogger
from tests.support import toy_batches, toy_trainer

accelerator = create_accelerator(log_with="mlflow")
accelerator.init_trackers("toy")
run_id = mlflow.active_run().info.run_id
trainer = toy_trainer(accelerator=accelerator)
with TensorboardLogger("a") as logger, TensorboardLogger("b", trackers=False) as silent:
    logger.watch(trainer)
    silent.watch(trainer)
    trainer.run(toy_batches([3], [4]))
accelerator.end_training()
for tag in ("train/grad_norm", "grads_norm/w"):
    print(tag, [(found.step, found.value) for found in mlflow.MlflowClient().get_metric_history(run_id, tag)])
"""
    settings = {"MLFLOW_TRACKING_URI": (tmp_path / "mlruns").as_uri()}
    output = run([sys.executable, "-c", script], environment(**settings), tmp_path).output
    assert "train/grad_norm [(1, 3.0), (2, 4.0)]" in output and "grads_norm/w [(1, 3.0), (2, 4.0)]" in output


def cost_of_update_3(ranks, meter, tensors, **intervals):
    """The first that is steady: the checks look at updates 1 and 2."""
    model = nn.Sequential(*[nn.Linear(2, 2) for _ in range(tensors // 2)])
    model._no_split_modules = ("Sequential",)
    trainer, found = create_supervised_trainer(model, sgd(model, 0.01), nn.MSELoss(), max_grad_norm=1.0), []
    with TensorboardLogger(ranks.tmp) as logger:
        if intervals:
            logger.watch(trainer, **intervals)
        trainer.add_event_handler(Events.ITERATION_COMPLETED(once=2), lambda: found.append(meter.__enter__()))
        trainer.add_event_handler(Events.ITERATION_COMPLETED(once=3), lambda: meter.__exit__(None, None, None))
        trainer.run([(torch.ones(1, 2), torch.zeros(1, 2))] * 4 * ranks.size)
    return found[0]


@on_ranks(SHIPPED[1:])
def test_a_logging_step_has_as_many_collectives_for_200_parameters_as_for_2(ranks):
    few, many = (cost_of_update_3(ranks, our_collectives(), n, norms_every=3, histograms_every=3) for n in (2, 200))
    # The update's 2; 3 for each of two norms; 6 for the update ratio; 4 for each of two histograms; 2 for the speed.
    assert len(few) == len(many) == 24


@on_ranks(MAIN)
def test_watch_adds_no_collective_and_no_device_read_to_a_plain_update(ranks):
    assert cost_of_update_3(ranks, our_collectives(), 2, norms_every=25) == cost_of_update_3(
        ranks, our_collectives(), 2
    )
    assert cost_of_update_3(ranks, OurReads(), 2, norms_every=25).reads == ["tolist"]


@on_ranks([CPU])
def test_histograms_copy_no_large_tensor(ranks):
    trainer = toy_trainer(size=10_000_000)
    trainer.weights.apply_(torch.Tensor.normal_)
    with TensorboardLogger(ranks.tmp) as logger, torch.profiler.profile(profile_memory=True) as profile:
        tracemalloc.start()
        WeightsHistHandler(trainer.model)(trainer, logger)
        _, numpy_peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    # Each of these records is one allocation or one release.
    changes = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    held = itertools.accumulate((event.nbytes() for event in sorted(changes, key=lambda e: e.start_ns())), initial=0)
    assert changes and numpy_peak + max(held) < 8e6
    assert read_log(ranks).histograms["weights/w"][0].num == 10_000_000


@on_ranks([DDP], kind=[GradsScalarHandler, WeightsHistHandler])
def test_a_handler_that_is_attached_on_rank_0_only_is_named_at_the_start(ranks, kind):
    trainer = toy_trainer()
    with TensorboardLogger(ranks.tmp) as logger:
        if ranks.rank == 0:
            logger.attach(trainer, kind(trainer.model), Events.ITERATION_COMPLETED)
        with pytest.raises(RankMismatchError, match=kind.__name__):
            trainer.run(toy_batches([1], [2]))


@on_ranks([CPU])
def test_mistakes_are_refused_early(ranks):
    trainer, logger = toy_trainer(), TensorboardLogger(ranks.tmp / "log")
    model, done = trainer.model, Events.ITERATION_COMPLETED
    (ranks.tmp / "file").touch()
    mistakes = {
        "nothing to log at ITERATION_STARTED": lambda: logger.attach(
            trainer, GradsScalarHandler(model), done | Events.ITERATION_STARTED
        ),
        "nothing to log at BACKWARD": lambda: logger.attach(
            trainer, GradsHistHandler(model), Events.BACKWARD_COMPLETED
        ),
        "Attach it to STEP_COMPLETED": lambda: logger.attach(
            trainer, UpdateRatioHandler(model), Events.GRADIENTS_COMPUTED
        ),
        "needs all ranks": lambda: logger.attach(trainer, WeightsHistHandler(model), done | Events.LOSS_COMPUTED),
        "not to an Engine": lambda: logger.attach(Engine(lambda *_: 0), GradsScalarHandler(model), done),
        "cannot be called": lambda: GradsScalarHandler(model)(trainer, logger, done),
        "watch needs": lambda: logger.watch(model),
        "norms_every must be": lambda: logger.watch(trainer, norms_every=0),
        "depth must be": lambda: logger.watch(trainer, depth=0),
        "must be a torch.nn.Module": lambda: WeightsScalarHandler(model.w),
        "whitelist must be": lambda: WeightsScalarHandler(model, whitelist=[1]),
        "cannot read a parameter's values": lambda: WeightsHistHandler(model, whitelist=lambda n, p: p.sum() > 0),
        "matches no parameter": lambda: WeightsHistHandler(Net(), whitelist=lambda n, p: p.ndim > 2),
        "reduction must be": lambda: WeightsScalarHandler(model, "mean"),
        "must return one number": lambda: WeightsScalarHandler(model, torch.abs),
        "either reduction or norm_type": lambda: WeightsScalarHandler(model, torch.mean, norm_type=1),
        "depth works with": lambda: WeightsScalarHandler(model, torch.median, depth=1),
        "metric_names must be": lambda: OutputHandler("tag", "accuracy"),
        "no setting 'rate'": lambda: logger.attach_opt_params_handler(trainer, done, trainer.optimizer, "rate"),
        "local or mounted": lambda: TensorboardLogger("s3:/bucket/run"),
        "Cannot write logs": lambda: TensorboardLogger(ranks.tmp / "file").watch(trainer),
    }
    for message, mistake in mistakes.items():
        with pytest.raises(ConfigurationError, match=message):
            mistake()
    with pytest.warns(DisttrainWarning, match="'typo' is in no parameter's name"):
        WeightsHistHandler(model, whitelist=["w", "typo"])
    # A refused attachment leaves nothing behind.
    trainer.run(toy_batches([1]))
    logger.close()
    log = Log(ranks.tmp / "log")
    assert not log.scalars and not log.histograms
