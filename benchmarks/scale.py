"""What one rank of 8, 64 and 1,024 spends in CPU time, memory and bytes. The other ranks are simulated."""

import dataclasses
import itertools
import multiprocessing
import statistics
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset
from torchmetrics.text import Perplexity

from benchmarks.fake_ranks import Cost, become_a_rank, cpu_seconds, measuring
from benchmarks.models import mlp
from benchmarks.timing import print_table
from disttrain import Events, Priority, create_supervised_evaluator, create_supervised_trainer, handlers
from disttrain.metrics import Accuracy, Loss
from disttrain.runtime import comm

SIZES = (8, 64, 1024)
BATCH, UPDATES_PER_ROUND, EVALUATED_BATCHES, VOCABULARY = 32, 20, 20, 1000


class Repeated(Dataset):
    """One sample, for `batches` batches on each rank."""

    def __init__(self, sample: tuple[Tensor, Tensor], batches: int, batch_size: int) -> None:
        self._sample, self._length = sample, batches * batch_size * comm.world.size

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        return self._sample


class Sharded(nn.Module):
    """By default 9.4M parameters in 144 tensors, each of which has an equal part for every rank."""

    def __init__(self, tensors: int = 144) -> None:
        super().__init__()
        self.weights = nn.ParameterList(torch.randn(max(SIZES), 64) for _ in range(tensors))

    def forward(self, x: Tensor) -> Tensor:
        return sum((weight @ x[0]).square().mean() for weight in self.weights)


def summarise(costs: list[Cost]) -> Cost:
    """The first warmed up, and the last was traced."""
    return dataclasses.replace(costs[-1], seconds=statistics.median(cost.seconds for cost in costs[1:-1]))


def repeat(work: Callable[[], object], rounds: int) -> Cost:
    costs = []
    for trace in [False] * (1 + rounds) + [True]:
        with measuring(trace) as cost:
            work()
        costs.append(cost)
    return summarise(costs)


def plain_update(rounds: int = 25) -> dict[str, Cost]:
    """The time is what an update takes beyond a bare DDP loop's, whose rounds run between ours."""
    data = Repeated((torch.randn(64), torch.tensor(0)), (rounds + 3) * UPDATES_PER_ROUND, BATCH)
    loss_fn, bare, model = nn.CrossEntropyLoss(), nn.parallel.DistributedDataParallel(mlp()), mlp()
    optimizer = torch.optim.SGD(bare.parameters(), 0.01)
    batches = iter(DataLoader(data, BATCH, sampler=range(comm.world.rank, len(data), comm.world.size)))
    trainer = create_supervised_trainer(model, torch.optim.SGD(model.parameters(), 0.01), loss_fn, max_grad_norm=0.5)
    costs: list[Cost] = []
    bare_seconds: list[float] = []

    def bare_round() -> float:
        began = cpu_seconds()
        for x, y in itertools.islice(batches, UPDATES_PER_ROUND):
            optimizer.zero_grad()
            loss_fn(bare(x), y).backward()
            nn.utils.clip_grad_norm_(bare.parameters(), 0.5)
            optimizer.step()
        return cpu_seconds() - began

    def next_round() -> None:
        current.close()
        bare_seconds.append(bare_round())
        if len(costs) < rounds + 2:
            costs.append(current.enter_context(measuring(trace=len(costs) == rounds + 1)))

    trainer.add_event_handler(Events.ITERATION_COMPLETED(every=UPDATES_PER_ROUND), next_round)
    with ExitStack() as current:
        trainer.run(DataLoader(data, BATCH, shuffle=True))
    assert trainer.backend.name == "DDP" and not trainer.state.skipped_updates
    for cost, seconds in zip(costs, bare_seconds, strict=False):
        cost.seconds -= seconds
    total, updates = summarise(costs), UPDATES_PER_ROUND
    of_the_bare_loop = Cost(statistics.median(bare_seconds) / updates)
    ours = Cost(total.seconds / updates, total.memory, total.calls // updates, total.bytes // updates)
    return {"A plain update, beyond the bare loop": ours, "A plain update, the bare loop": of_the_bare_loop}


def evaluation(rounds: int = 5) -> dict[str, Cost]:
    def classes_first(output: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        return output[0].transpose(1, 2), output[1]

    metrics = {
        "loss": Loss(nn.CrossEntropyLoss(), classes_first),
        "accuracy": Accuracy(classes_first),
        "perplexity": Perplexity(),
    }
    evaluator, tokens = create_supervised_evaluator(nn.Embedding(VOCABULARY, VOCABULARY), metrics), torch.arange(16)
    loader = DataLoader(Repeated((tokens, tokens), EVALUATED_BATCHES, 4), 4)
    return {"An evaluation": repeat(lambda: evaluator.run(loader), rounds)}


def logging_and_saving(rounds: int = 5, tensors: int = 144) -> dict[str, Cost]:
    """Each is the whole cost of its event. Updates log norms and histograms in turn."""
    model = Sharded(tensors)
    trainer = create_supervised_trainer(model, torch.optim.AdamW(model.parameters()), lambda y_pred, y: y_pred)
    costs: dict[str, list[Cost]] = defaultdict(list)
    current, updates = ExitStack(), range(1, 2 * (rounds + 2) + 1)

    @contextmanager
    def measured(name: str, kind: Events, when: range) -> Iterator[Any]:
        event = kind(once=list(when))

        def start() -> None:
            costs[name].append(current.enter_context(measuring(trace=trainer.state.iteration == when[-1])))

        trainer.add_event_handler(event, start)
        yield event
        trainer.add_event_handler(event.at(Priority.LAST), current.close)

    with tempfile.TemporaryDirectory() as folder, handlers.TensorboardLogger(folder) as logger:
        with measured("Logging norms", Events.GRADIENTS_COMPUTED, updates[::2]) as event:
            logger.attach(trainer, handlers.GradsScalarHandler(model), event)
            logger.attach(trainer, handlers.WeightsScalarHandler(model), event)
        with measured("Logging histograms", Events.GRADIENTS_COMPUTED, updates[1::2]) as event:
            logger.attach(trainer, handlers.GradsHistHandler(model), event)
            logger.attach(trainer, handlers.WeightsHistHandler(model), event)
        # One timed save, since rank 0 of 1,024 takes long over it.
        with measured("A save", Events.ITERATION_COMPLETED, updates[-3:]) as event:
            handlers.Checkpoint(f"{folder}/checkpoints").attach(trainer, event)
        trainer.run(DataLoader(Repeated((torch.randn(64), torch.tensor(0)), len(updates), 1)))
    assert trainer.backend.name == "FSDP2" and not trainer.state.skipped_updates
    return {name: summarise(found) for name, found in costs.items()}


def on_a_rank(measure: Callable[..., dict[str, Cost]], rank: int, size: int, *arguments: Any) -> dict[str, Cost]:
    sys.stdout = None
    become_a_rank(rank, size, fsdp=measure is logging_and_saving)
    return measure(*arguments)


def describe(cost: Cost) -> str:
    time = f"{1000 * cost.seconds:,.{2 if cost.seconds < 0.005 else 0}f} ms"
    if not cost.calls:
        return time
    return f"{time}, {cost.memory / 1e6:,.1f} MB, {cost.bytes / 1e3:,.1f} kB in {cost.calls}"


if __name__ == "__main__":
    if sys.platform != "linux":
        print("\nThe benchmark of scale is left out, since it reads Linux's counters of memory.")
        sys.exit()
    rows: dict[tuple[str, int], list[str]] = {}
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["benchmarks.fake_ranks", "torchmetrics", "disttrain.backends.fsdp.model", "deepspeed"]
    )
    with context.Pool(1, maxtasksperchild=1) as fresh:
        # Rank 1 has as many children in the tree as any, and does nothing that only rank 0 does.
        for measure, rank, size in itertools.product((plain_update, evaluation, logging_and_saving), (0, 1), SIZES):
            for name, cost in fresh.apply(on_a_rank, (measure, rank, size)).items():
                rows.setdefault((name, rank), []).append(describe(cost))
    header = ("Step", "Rank", *(f"{size:,} ranks" for size in SIZES))
    print_table("Simulated: CPU time, memory, and bytes in calls", header, [(*key, *rows[key]) for key in sorted(rows)])
