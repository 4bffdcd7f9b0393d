"""Our own collectives on seven real ranks, where their tree has two levels."""

import math
import os
import signal
import time
from datetime import timedelta

import pytest
import torch
from torch import nn

from benchmarks.traffic import counting_traffic
from disttrain import (
    CheckpointError,
    DisttrainError,
    Events,
    RankMismatchError,
    create_accelerator,
    create_supervised_trainer,
)
from disttrain.checkpoint.folder import CheckpointId, folder_at
from disttrain.checkpoint.reading import Stored
from disttrain.checkpoint.saving import PendingSave, Saver
from disttrain.runtime import comm
from disttrain.shards import Shard, ShardSpec
from tests.checkpoint.test_checkpoint_folder import files_limited_to
from tests.forking import Forked
from tests.layouts import DDP
from tests.ranks import on_ranks
from tests.support import Net, loader_of, ragged_data, record, reference_run, sgd, windows_of

RANKS = 7


@pytest.mark.parametrize("size", [*range(1, 30), 64, 1000, 1024])
def test_the_tree_holds_each_rank_once_in_order_and_is_shallow(size):
    def walk(rank, parent, depth):
        found, children = comm._place_in_tree(rank, size)
        assert found == parent and len(children) <= 4 and depth <= math.ceil(math.log(size, 4))
        return [rank, *(below for child in children for below in walk(child, rank, depth + 1))]

    assert walk(0, None, 0) == list(range(size))


def numbers_merge_by_their_rules(rank):
    values = [rank, rank, rank, 5, rank == 6, 2**52 + 1, math.nan if rank == 4 else 0]
    merged = comm.merge("test", values, [sum, max, min, comm.common, comm.common, comm.common, sum])
    assert str(merged) == str([21.0, 6.0, 0.0, 5.0, math.nan, float(2**52 + 1), math.nan])
    for length in (31, 32, 100):
        assert comm.merge("test", [rank * n for n in range(length)], [sum] * length) == [21 * n for n in range(length)]
    rounded = comm.merge("test", [0.1 * 3**rank], [sum])
    assert comm.gather_objects("test", [rank, *rounded]) == [[other, *rounded] for other in range(RANKS)]


def objects_keep_the_order_of_the_ranks(rank):
    texts = [str(other) * other for other in range(RANKS)]
    assert comm.merge_objects("test", texts[rank], "".join) == "".join(texts)
    assert comm.gather_objects("test", texts[rank]) == texts
    assert comm.gather_objects("test", rank == 4) == [other == 4 for other in range(RANKS)]
    assert comm.gather_on_first("test", texts[rank]) == ([] if rank else texts)
    assert comm.broadcast_object("test", texts[rank], source=4) == "4444"
    with counting_traffic() as traffic:
        assert comm.gather_objects("test", bytes(10**5)) == [bytes(10**5)] * RANKS
    assert 0 < traffic.bytes < 2000


def a_fault_on_any_rank_raises_on_all(rank):
    for odd in range(RANKS):
        with pytest.raises(RankMismatchError, match=f"rank {odd}: save"):
            comm.gather_on_first("save", 1) if rank == odd else comm.merge("step", [1] * 40, [sum] * 40)
        with pytest.raises(RankMismatchError, match=f"rank {odd}: log"):
            # fsum raises on infinities of both signs.
            comm.merge("log", [-math.inf], [max]) if rank == odd else comm.merge("step", [math.inf], [math.fsum])
        with pytest.raises(DisttrainError, match="Could not add: TypeError"):
            comm.merge_objects("add", "text" if rank == odd else 1, sum)


def the_logged_numbers_are_those_of_one_batch(rank):
    # The second window has batches for three ranks only.
    model, (x, y) = Net(), ragged_data(19)
    options = {"max_grad_norm": 0.1, "norm_type": 3}
    expected = reference_run(model, sgd, nn.CrossEntropyLoss(), windows_of(x, y, 14), **options)
    trainer = create_supervised_trainer(model, sgd(model), nn.CrossEntropyLoss(), **options)
    seen = record(trainer, "samples", "loss", "grad_norm")
    trainer.run(loader_of(x, y))
    assert comm.gather_objects("test", seen) == [seen] * RANKS
    for found, samples, update in zip(seen, (14, 5), expected, strict=True):
        assert found == pytest.approx((samples, update.loss, update.grad_norm), rel=1e-5)


def only_rank_0_gets_the_plans_of_a_save(rank, path):
    keys, saver = [f"tensor {number}" for number in range(50)], Saver(folder_at(path))

    def save(iteration, background):
        shards = {key: Shard(ShardSpec(key, (RANKS,), rank, 1, True), torch.tensor([rank])) for key in keys}
        snapshot = PendingSave(CheckpointId(iteration, 1, False), shards, {}, {})
        saver.save_in_background(snapshot, lambda: None) if background else saver.save(snapshot)
        saver.wait()
        return path / snapshot.position.name

    for iteration, background in enumerate((False, True), 1):
        with counting_traffic() as traffic:
            saved = save(iteration, background)
        first, *others = comm.gather_objects("test", traffic.bytes)
        # A plan takes about 4 kB.
        assert first > 15_000 and max(others) < 10_000, (first, others)
        stored = Stored(saved, torch.device("cpu")).tensors.read_whole(keys)
        assert [tensor.tolist() for tensor in stored.values()] == [list(range(RANKS))] * len(keys)
        with files_limited_to(3000 if rank == 4 else 10**9), pytest.raises(CheckpointError, match="on rank 4"):
            save(9, background)
        assert not any("00000009" in name for name in os.listdir(path))


def a_rank_that_never_comes_times_out(rank):
    ranks = comm.world_for_a_thread("test")
    ranks.timeout = timedelta(seconds=0.5)
    ranks.group.set_timeout(ranks.timeout)
    if rank != 4:
        began = time.monotonic()
        with pytest.raises(RuntimeError):
            comm.meet("test", ranks)
        assert time.monotonic() - began < 30
    comm.meet("test")


def be_a_rank(path):
    rank = create_accelerator().process_index
    assert comm.world.size == RANKS and torch.distributed.get_backend(comm.world.group) == "gloo"
    numbers_merge_by_their_rules(rank)
    objects_keep_the_order_of_the_ranks(rank)
    a_fault_on_any_rank_raises_on_all(rank)
    the_logged_numbers_are_those_of_one_batch(rank)
    only_rank_0_gets_the_plans_of_a_save(rank, path)
    a_rank_that_never_comes_times_out(rank)


def test_on_seven_ranks(tmp_path):
    Forked(be_a_rank, tmp_path, config="ddp", ranks=RANKS).succeed()


def train_until_a_rank_is_killed(victim):
    model = Net()
    trainer = create_supervised_trainer(model, sgd(model), nn.CrossEntropyLoss())
    if comm.world.rank == victim:
        # Between two updates, so that the others notice in a collective of ours.
        trainer.add_event_handler(Events.ITERATION_COMPLETED(once=3), lambda: os.kill(os.getpid(), signal.SIGKILL))
    trainer.run(loader_of(*ragged_data(20 * comm.world.size)))


# Of six ranks, rank 0 hears of rank 2 only through rank 1.
@pytest.mark.parametrize(
    ("ranks", "victim"), [(6, 2), *(pytest.param(*case, marks=pytest.mark.slow) for case in [(6, 0), (6, 1), (3, 2)])]
)
def test_all_ranks_end_when_one_is_killed(ranks, victim):
    statuses = Forked(train_until_a_rank_is_killed, victim, config="ddp", ranks=ranks).wait()
    assert statuses == [-signal.SIGKILL if rank == victim else 1 for rank in range(ranks)]


@on_ranks([DDP])
def test_a_slice_of_a_table_travels_without_the_table(ranks):
    table = torch.arange(30_000.0).view(-1, 3)
    own = {"x": table[ranks.rank :: 5000, 1:]}
    (first, second), lent = comm.gather_objects("test", own), comm.broadcast_object("test", own, source=1)
    assert torch.equal(first["x"], table[::5000, 1:]) and torch.equal(lent["x"], table[1::5000, 1:])
    received = [second, lent] if ranks.rank == 0 else [first]
    assert all(found["x"].untyped_storage().nbytes() == 16 for found in received)
