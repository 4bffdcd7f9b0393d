"""The report's findings on where the time goes, from real runs."""

import time

import pytest
import torch
from torch.utils.data import DataLoader

from disttrain import Events, frozen, sharded
from disttrain.handlers import TensorboardLogger
from tests import ragged_text as text
from tests.event_logs import read_log
from tests.layouts import DDP, FSDP, FSDP1, MAIN_DEVICES, SHIPPED, THREE_RANKS, ZERO3
from tests.ranks import on_ranks
from tests.reporting import report_json
from tests.resuming import assert_same_tensors
from tests.support import weights_of

KINDS = {"data_wait", "slow_rank", "uneven_ranks", "padding"}
PAUSE = 0.4


def logged(folder, trainer, data, updates=4):
    with TensorboardLogger(folder) as logger:
        logger.watch(trainer, norms_every=1, histograms_every=None)
        trainer.run(data, max_iters=updates)


def lost_time(folder):
    return {f["kind"]: f"{f['message']} {f['advice']}" for f in report_json(folder)["findings"] if f["kind"] in KINDS}


def even_batches():
    return [(torch.ones(2, 3, dtype=torch.long), torch.ones(2, 3, dtype=torch.long))] * 24


class Slow(list):
    def __getitem__(self, index):
        time.sleep(0.02)
        return super().__getitem__(index)


@pytest.mark.parametrize(("workers", "advice"), [(0, "Give the loader num_workers"), (1, "num_workers from 1")])
@pytest.mark.parametrize("wrap", [lambda data: data, sharded], ids=["plain", "sharded"])
def test_a_run_that_waits_for_data(tmp_path, wrap, workers, advice):
    data = DataLoader(Slow(zip(*torch.ones(2, 32, 3, dtype=torch.long), strict=True)), 4, num_workers=workers)
    logged(tmp_path, text.trainer_of(text.Tagger(), global_batch_size=8), wrap(data))
    ((kind, found),) = lost_time(tmp_path).items()
    assert kind == "data_wait" and advice in found


def test_heavy_padding_until_balanced_removes_it(tmp_path):
    for name, make in {"plain": text.loader_of, "balanced": text.balanced_loader}.items():
        logged(
            tmp_path / name,
            text.trainer_of(text.Tagger(), global_batch_size=128),
            make(text.sequences(512), batch_size=8),
        )
    assert "disttrain.balanced(loader, lengths)" in lost_time(tmp_path / "plain")["padding"]
    assert "padding" not in lost_time(tmp_path / "balanced")


def in_the_forward_pass(trainer, pause):
    trainer.model.embed.register_forward_hook(lambda *_: pause())


def in_the_loss(trainer, pause):
    trainer.loss_fn.register_forward_hook(lambda *_: pause())


def in_a_handler(trainer, pause):
    trainer.add_event_handler(Events.ITERATION_COMPLETED(priority=-300), pause)


@pytest.mark.slow
@on_ranks([*SHIPPED[1:], THREE_RANKS[0]], where=[in_the_forward_pass, in_the_loss, in_a_handler])
def test_a_slow_rank_is_named(ranks, where):
    trainer = text.trainer_of(text.Tagger(), global_batch_size=2 * ranks.size)
    where(trainer, lambda: time.sleep(PAUSE * (ranks.rank == 1)))
    logged(ranks.tmp, trainer, even_batches())
    waits = read_log(ranks).scalars["speed/rank_wait_seconds"]
    assert list(waits) == [2, 3, 4] and sorted(waits.values())[1] == pytest.approx(PAUSE, rel=0.5)
    ((kind, found),) = lost_time(ranks.tmp).items()
    assert kind == "slow_rank" and "Rank 1 was the slowest in 3 of 3 logs" in found


@pytest.mark.slow
@on_ranks([FSDP, ZERO3], is_called=[True, False])
def test_a_slow_rank_is_named_beside_a_sharded_teacher(ranks, is_called):
    teacher = frozen(text.Tagger())
    model_fn = (lambda model, x: model(x) + teacher(x)) if is_called else None
    trainer = text.trainer_of(text.Tagger(), global_batch_size=4, model_fn=model_fn)
    trainer.model.head.register_forward_hook(lambda *_: time.sleep(PAUSE * ranks.rank))
    logged(ranks.tmp, trainer, even_batches())
    scalars = read_log(ranks).scalars
    assert sorted(scalars["speed/rank_wait_seconds"].values())[1] == pytest.approx(PAUSE, rel=0.5)
    assert set(scalars["speed/slowest_rank"].values()) == {1}


@on_ranks([DDP, FSDP])
def test_ranks_that_take_turns_at_being_slow(ranks):
    trainer = text.trainer_of(text.Tagger(), global_batch_size=4)
    in_the_forward_pass(trainer, lambda: time.sleep(PAUSE * (ranks.rank == trainer.state.iteration % 2)))
    logged(ranks.tmp, trainer, even_batches())
    ranks.barrier()
    assert list(lost_time(ranks.tmp)) == ["uneven_ranks"]


@on_ranks([FSDP, FSDP1, *MAIN_DEVICES])
def test_timing_changes_no_number_and_leaves_no_hook(ranks):
    timed, plain = (text.trainer_of(text.Tagger(dropout=0.2)) for _ in range(2))
    logged(ranks.tmp, timed, text.loader_of(), updates=3)
    plain.run(text.loader_of())
    assert_same_tensors(weights_of(timed), weights_of(plain))
    hooks = [
        [(len(m._forward_pre_hooks), len(m._forward_hooks)) for m in t.backend.module.modules()] for t in (timed, plain)
    ]
    assert hooks[0] == hooks[1]
    assert ("speed/rank_wait_seconds" in read_log(ranks).scalars) == (ranks.size > 1)
