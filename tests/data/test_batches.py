"""Any object is a batch, and its true size is known, or the run stops."""

import copy
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss
from torch.nn.utils.rnn import pack_sequence, pad_sequence
from torch.utils.data import DataLoader, IterableDataset, default_collate

from disttrain import (
    ConfigurationError,
    Engine,
    Events,
    RankMismatchError,
    create_supervised_evaluator,
    create_supervised_trainer,
    nested,
)
from disttrain.metrics import Average, Loss
from tests.layouts import CPU, DDP, FSDP, FSDP1, MAIN, ZERO3
from tests.ranks import on_ranks
from tests.support import record, sgd, stops, toy_batches, toy_trainer, update_error, warns, weights_of

SAMPLES, BATCH, WINDOW = 27, 4, 16
_draw = torch.Generator().manual_seed(0)
# Seven steps of five features. Lengths of 4 coincide with the batch size.
STEPS = torch.randn(SAMPLES, 7, 5, generator=_draw)
LENGTHS = torch.randint(1, 8, (SAMPLES,), generator=_draw).tolist()
LABELS = torch.randint(3, (SAMPLES,), generator=_draw)


class Pooled(nn.Module):
    """`pool` turns a batch's input into one row of five features per sample."""

    def __init__(self, pool):
        super().__init__()
        torch.manual_seed(0)
        self.pool, self.net = pool, nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 3))

    def forward(self, x):
        return self.net(self.pool(x).to(self.net[0].weight.dtype))


@dataclass
class Kind:
    """The target is never a bare tensor, so that each batch weighs as much as its number of samples."""

    sample: Callable
    pool: Callable
    collate: Callable = default_collate
    labels: Callable = lambda y: y["label"]
    prepare_batch: Callable | None = None
    # How many samples a batch of these indices holds.
    size: Callable = len

    def loss(self, y_pred, y):
        return cross_entropy(y_pred, self.labels(y))


def whole(index):
    return STEPS[index], {"label": LABELS[index]}


def ragged(index):
    return STEPS[index, : LENGTHS[index]], {"label": LABELS[index]}


def collating_inputs(join):
    return lambda samples: (join([x for x, _ in samples]), default_collate([y for _, y in samples]))


def means_of(rows):
    return torch.stack([steps.mean(0) for steps in rows])


@dataclass
class Record:
    steps: torch.Tensor
    note: str = "text"


class Own:
    __slots__ = ("moves", "steps")

    def __init__(self, steps):
        self.steps, self.moves = steps, 0

    def to(self, device):
        self.steps, self.moves = self.steps.to(device), self.moves + 1
        return self


def moved_once(x):
    assert x.moves == 1 or torch.get_default_dtype() == torch.float64
    return x.steps.mean(1)


def graphs():
    from torch_geometric.data import Batch, Data
    from torch_geometric.nn import global_mean_pool

    def sample(index):
        return Data(x=ragged(index)[0], edge_index=torch.zeros(2, 3, dtype=torch.long), y=LABELS[index : index + 1])

    return Kind(sample, lambda x: global_mean_pool(x.x, x.batch), Batch.from_data_list, lambda y: y.y, lambda b: (b, b))


def encodings():
    from transformers import BatchEncoding

    def collate(samples):
        x, y = collating_inputs(lambda rows: pad_sequence(rows, batch_first=True))(samples)
        return BatchEncoding({"inputs_embeds": x, "labels": y["label"]})

    return Kind(ragged, lambda x: x.inputs_embeds.sum(1), collate, lambda y: y.labels, lambda b: (b, b))


def unpacked(x):
    return nn.utils.rnn.pad_packed_sequence(x)[0].sum(0)


def readable(samples):
    return [(x, y) for x, y in samples if y["label"] != 1] or samples[:1]


def kept(indices):
    return sum(LABELS[index] != 1 for index in indices) or 1


def as_tuples(samples):
    return tuple(zip(*samples, strict=True))


def listed_labels(y):
    return torch.stack([item["label"] for item in y])


KINDS = {
    "nested_pairs": lambda: Kind(
        lambda i: ((STEPS[i, 0], STEPS[i, 1, :4]), (LABELS[i], STEPS[i, 2])), lambda x: x[0], labels=lambda y: y[0]
    ),
    "time_first": lambda: Kind(whole, lambda x: x.mean(0), collating_inputs(lambda rows: torch.stack(rows, 1))),
    "packed": lambda: Kind(ragged, unpacked, collating_inputs(lambda rows: pack_sequence(rows, False))),
    "lists": lambda: Kind(ragged, means_of, lambda samples: [list(p) for p in as_tuples(samples)], listed_labels),
    "tuples": lambda: Kind(ragged, means_of, as_tuples, listed_labels),
    "dataclass": lambda: Kind(whole, lambda x: x.steps.mean(1), collating_inputs(lambda r: Record(torch.stack(r)))),
    "own_class": lambda: Kind(whole, moved_once, collating_inputs(lambda rows: Own(torch.stack(rows)))),
    "graphs": graphs,
    "encodings": encodings,
    "concatenated": lambda: Kind(
        ragged, lambda x: means_of(x[0].split(x[1].tolist())),
        collating_inputs(lambda rows: (torch.cat(rows), torch.tensor([len(steps) for steps in rows]))),
    ),
    "shared_array_first": lambda: Kind(
        whole, lambda x: x[1].mean(1), collating_inputs(lambda rows: (torch.arange(7), torch.stack(rows)))
    ),
}  # fmt: skip
# Only the samples' origin shows how many there are.
NEED_A_LOADER = {
    "time_first_targets": lambda: Kind(
        lambda i: (STEPS[i], LABELS[i].repeat(7)),
        lambda x: x.mean(0),
        lambda samples: [torch.stack(part, 1) for part in as_tuples(samples)],
        lambda y: y[0],
    ),
    "transposed_later": lambda: Kind(
        whole, lambda x: x.mean(0), labels=lambda y: y[0][0],
        prepare_batch=lambda b: (b[0].transpose(0, 1), (b[1]["label"].expand(7, -1),)),
    ),
    "dropping": lambda: Kind(
        lambda i: (STEPS[i, :BATCH], {"label": LABELS[i]}), lambda x: x.mean(1),
        lambda samples: default_collate(readable(samples)), size=kept,
    ),
    "dropping_lists": lambda: Kind(ragged, means_of, lambda s: as_tuples(readable(s)), listed_labels, size=kept),
    "multiplying": lambda: Kind(
        whole, lambda x: x.mean(1), lambda samples: default_collate(samples * 2), size=lambda indices: 2 * len(indices)
    ),
}  # fmt: skip


class Stream(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples)


SOURCES = {
    "loader": lambda samples, collate: DataLoader(samples, BATCH, collate_fn=collate),
    "stream": lambda samples, collate: DataLoader(Stream(samples), BATCH, collate_fn=collate),
    "list": lambda samples, collate: list(DataLoader(samples, BATCH, collate_fn=collate)),
    "generator": lambda samples, collate: iter(list(DataLoader(samples, BATCH, collate_fn=collate))),
}


def check(kind, source):
    """The reference takes each batch's loss by itself, and weighs it by the size that the kind states."""
    samples, model = [kind.sample(index) for index in range(SAMPLES)], Pooled(kind.pool)
    reference, sizes = copy.deepcopy(model).double(), []
    start, optimizer = copy.deepcopy(model.state_dict()), sgd(reference)
    torch.set_default_dtype(torch.float64)
    try:
        for window in torch.arange(SAMPLES).split(WINDOW):
            batches = [indices.tolist() for indices in window.split(BATCH)]
            sizes.append(sum(map(kind.size, batches)))
            optimizer.zero_grad()
            for indices in batches:
                x, y = (kind.prepare_batch or tuple)(kind.collate([samples[index] for index in indices]))
                (kind.loss(reference(x), y) * kind.size(indices) / sizes[-1]).backward()
            optimizer.step()
    finally:
        torch.set_default_dtype(torch.float32)
    with warns():
        trainer = create_supervised_trainer(
            model, sgd(model), kind.loss, global_batch_size=WINDOW, prepare_batch=kind.prepare_batch
        )
        seen = record(trainer, "samples")
        trainer.run(SOURCES[source](samples, kind.collate))
    assert seen == sizes
    assert update_error(start, weights_of(trainer), reference.state_dict()) < 1e-5


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("name", KINDS)
def test_kinds_of_batch_from_any_source(name, source):
    check(KINDS[name](), source)


@pytest.mark.parametrize("source", ["loader", "stream"])
@pytest.mark.parametrize("name", NEED_A_LOADER)
def test_batches_whose_shapes_mislead(name, source):
    check(NEED_A_LOADER[name](), source)


@on_ranks([DDP, FSDP, FSDP1, MAIN[3], ZERO3], name=[*KINDS, *NEED_A_LOADER])
def test_kinds_of_batch_on_each_backend(ranks, name):
    check((KINDS | NEED_A_LOADER)[name](), "loader")


def sizes_seen(data, **options):
    engine = Engine(lambda engine, batch: None, **options)
    seen = record(engine, "samples")
    engine.run(data)
    return seen


@given(st.lists(st.integers(1, 4), min_size=1, max_size=9), st.integers(1, 4), st.integers(1, 4), st.data())
def test_the_size_is_right_whatever_coincides(lengths, batch_size, features, data):
    samples = [(torch.zeros(length, features), torch.zeros(length)) for length in lengths]
    collate = data.draw(
        st.sampled_from(
            [
                lambda found: [pad_sequence(part, batch_first=True) for part in as_tuples(found)],
                lambda found: [pad_sequence(part) for part in as_tuples(found)],
                lambda found: {"x": pad_sequence(as_tuples(found)[0]), "lengths": torch.ones(len(found))},
                lambda found: SimpleNamespace(x=pack_sequence(as_tuples(found)[0], False)),
                as_tuples,
            ]
        )
    )
    expected = [len(part) for part in torch.arange(len(lengths)).split(batch_size)]
    assert sizes_seen(DataLoader(samples, batch_size, collate_fn=collate)) == expected


@pytest.mark.parametrize("batch_size", [None, 1])
def test_a_data_set_of_finished_batches(batch_size):
    batches = [(torch.zeros(size, 1), torch.zeros(size, 1)) for size in (5, 1, 3)]
    loader = DataLoader(batches, batch_size, collate_fn=batch_size and (lambda samples: samples[0]))
    assert sizes_seen(loader) == [5, 1, 3]


def test_finished_batches_that_exceed_the_global_batch_stop():
    trainer = toy_trainer(global_batch_size=2, prepare_batch=lambda batch: (batch[0][0], batch[1][0]))
    with pytest.raises(ConfigurationError, match="global_batch_size is 2, but an update has 6 samples"):
        trainer.run(DataLoader(toy_batches([1, 2, 3], [4, 5, 6]), batch_size=1))


def test_workers_report_the_origin_too():
    kind = NEED_A_LOADER["time_first_targets"]()
    samples = [kind.sample(index) for index in range(7)]
    for dataset in (samples, Stream(samples)):
        assert sizes_seen(DataLoader(dataset, 4, collate_fn=kind.collate, num_workers=1)) == [4, 3]


@on_ranks([CPU, DDP])
def test_a_list_of_a_loader_s_batches(ranks):
    trainer = toy_trainer(global_batch_size=64)
    seen = record(trainer, "samples")
    with warns():
        trainer.run(list(DataLoader([(torch.ones(1), 0)] * 140, 32)))
    assert seen == [64, 64, 12]


@on_ranks([CPU, DDP])
def test_metrics_weigh_batches_by_their_true_size(ranks):
    values = torch.arange(11.0).square().view(-1, 1)
    loader = DataLoader(list(zip(values, values + 1, strict=True)), 4)
    for data in (loader, list(loader)):
        engine = Engine(lambda engine, batch: batch[0].mean())
        Average().attach(engine, "mean")
        with warns():
            assert engine.run(data).metrics["mean"] == pytest.approx(35)

    def two_heads(y_pred, y):
        return mse_loss(y_pred[0], y[0]) + mse_loss(y_pred[1], y[1])

    evaluator = create_supervised_evaluator(
        nn.Identity(), {"loss": Loss(two_heads)}, output_transform=lambda x, y, y_pred: ([x, x], [0 * y, y])
    )
    with warns():
        assert evaluator.run(loader).metrics["loss"] == pytest.approx(values.square().mean().item() + 1)


def opaque(rows):
    """A batch that keeps its values where nobody can see them."""
    return lambda: torch.tensor(rows).float().view(-1, 1)


@on_ranks([CPU, DDP])
def test_a_size_that_matters_and_cannot_be_known_is_asked_for(ranks):
    def train(**options):
        steps = 2 // ranks.size
        trainer = toy_trainer(gradient_accumulation_steps=steps, model_fn=lambda model, x: model(x()), **options)
        state = trainer.run([(opaque([1, 1, 1]), opaque([0])), (opaque([5]), opaque([0]))])
        return state.samples, trainer.weights.full("w").item()

    if ranks.size == 1:
        assert train()[1] == -2
        assert train(size_fn=lambda batch: len(batch[0]())) == (4, -2)
    else:
        with stops("cannot be pickled.*count_fn"):
            train()
    with stops("do not show how many samples.*size_fn"):
        toy_trainer(global_batch_size=4, model_fn=lambda model, x: model(x())).run([(opaque([1, 1]), opaque([0]))] * 2)
    engine = Engine(lambda engine, batch: batch().mean())
    Average().attach(engine, "mean")
    with stops("'mean' weighs each batch by its size.*size_fn"):
        engine.run([opaque([1, 1]), opaque([4])])
    assert sizes_seen([opaque([1, 1]), opaque([4])], size_fn=lambda b: len(b())) == [[2, 1], [3]][ranks.size - 1]


@pytest.mark.parametrize("result", [-1, 1.5, None, "3"])
def test_a_bad_size_is_refused(result):
    with pytest.raises(ConfigurationError, match="size_fn's result"):
        sizes_seen([1], size_fn=lambda batch: result)


@on_ranks([CPU, DDP], sizes=[(3, 5, 4, 6, 4, 4, 4, 4), (3, 2, 2, 1, 3, 3, 3, 3)])
def test_batches_by_a_token_budget_do_not_make_a_global_batch(ranks, sizes):
    batches = toy_batches(*([1] * size for size in sizes))
    pattern = f"global_batch_size is 12, but an update has {sum(sizes[:4])} samples.*gradient_accumulation_steps"
    with warns(pattern) if sum(sizes[:4]) < 12 else pytest.raises(ConfigurationError, match=pattern):
        toy_trainer(global_batch_size=12).run(iter(batches))
    with warns():
        toy_trainer(gradient_accumulation_steps=2).run(iter(batches))
        toy_trainer(global_batch_size=12).run(iter(toy_batches(*[[1] * 3] * 7, [1])))


@on_ranks([DDP])
def test_batches_of_the_user_s_class_are_told_apart(ranks):
    batches = [(Own(torch.full((2, 1), float(ranks.rank))), None)] * 2
    trainer = toy_trainer(model_fn=lambda model, x: model(x.steps))
    with pytest.raises(RankMismatchError, match="different data"):
        trainer.run(batches)
    with pytest.raises(RankMismatchError, match="gives each rank other batches"):
        trainer.run(iter(batches))


def test_objects_are_moved_as_copies():
    from torch_geometric.data import Batch, Data
    from transformers import BatchEncoding

    @dataclass
    class KeepsLengths:
        steps: torch.Tensor
        lengths: torch.Tensor

        def to(self, device):
            self.steps = self.steps.to(device)

    one, looped = torch.ones(1, 1), SimpleNamespace()
    looped.itself, looped.steps = looped, one
    batch = [Own(one), Batch.from_data_list([Data(x=one)]), BatchEncoding({"x": one}), looped, KeepsLengths(one, one)]
    moved = nested.to_device(batch, torch.device("meta"))
    assert [type(item) for item in moved] == [type(item) for item in batch]
    assert all(tensor.is_meta for tensor in (moved[0].steps, moved[1].x, moved[2].x, moved[3].steps, moved[4].steps))
    assert moved[4].lengths.is_cpu and all(tensor.is_cpu for tensor in nested.tensors(batch))


def test_objects_that_only_travel_with_a_batch_change_nothing():
    atoms = [SimpleNamespace(name=str(number)) for number in range(300)]
    for atom in atoms:
        atom.bonds = atoms
    extras = {"molecule": atoms[0], "settings": SimpleNamespace(batch_size=32), "lock": threading.Lock()}
    batch = ({"x": torch.ones(3, 1), "path": Path("a"), **extras}, torch.ones(3))
    before = nested.fingerprint(batch)
    hash(batch[0]["path"])
    assert nested.fingerprint(batch) == before and sizes_seen([batch]) == [3]
    moved = nested.to_device(batch, torch.device("meta"))[0]
    assert moved["x"].is_meta and all(moved[name] is extra for name, extra in extras.items())


@on_ranks([*MAIN, FSDP1, ZERO3], nothing=[None, (None, None)])
def test_unreadable_batches_leave_the_update_of_the_others(ranks, nothing):
    def collate(samples):
        return nothing if samples[0][0] < 0 else default_collate(samples)

    # The first batch is unreadable, and so is the whole second window.
    values = [-1, -1, 2, 4, 6, 8, -1, -1] + [-1] * 8 + [-1, -1, 3]
    trainer = toy_trainer(global_batch_size=8)
    seen = record(trainer, "samples")
    with warns():
        trainer.run(DataLoader([(torch.tensor([float(v)]), 0) for v in values], 2, collate_fn=collate))
    assert seen == [4, 1] and trainer.weights.full("w").item() == pytest.approx(-8)
    evaluator = create_supervised_evaluator(nn.Identity(), {"x": Average(lambda pair: pair[0])})
    state = evaluator.run(DataLoader([(torch.tensor(float(v)), 0) for v in values], 2, collate_fn=collate))
    assert state.metrics["x"] == pytest.approx(23 / 5)


def test_a_collate_function_that_returns_nothing_is_named():
    with pytest.raises(ConfigurationError, match="collate function returns its batch"):
        toy_trainer().run(DataLoader(range(4), 2, collate_fn=lambda samples: None))
    with pytest.raises(ConfigurationError, match="collate function returns its batch"):
        toy_trainer().run(DataLoader(Stream(iter(int, 1)), 2, collate_fn=lambda samples: None), max_iters=1)


@on_ranks([CPU, DDP])
def test_a_handler_may_replace_the_batch_as_in_ignite(ranks):
    def double(engine):
        engine.state.batch = [2 * part for part in engine.state.batch]

    data = toy_batches([1, 2], [3], [6])
    engine = Engine(lambda engine, batch: batch[0].mean())
    Average().attach(engine, "x")
    evaluator = create_supervised_evaluator(nn.Identity(), {"x": Average(lambda pair: pair[0])})
    trainer = toy_trainer()
    for each in (engine, evaluator, trainer):
        each.add_event_handler(Events.ITERATION_STARTED, double)
    assert engine.run(data).metrics["x"] == evaluator.run(data).metrics["x"] == 6
    with stops("assigned state.batch.*prepare_batch"):
        trainer.run(data)


@pytest.mark.parametrize("source", [list, iter, lambda batches: DataLoader(batches, None)])
def test_none_among_batches_never_reaches_prepare_batch(source):
    first, second = ({"x": x, "y": y} for x, y in toy_batches([1, 3], [8]))
    trainer = toy_trainer(gradient_accumulation_steps=3, prepare_batch=lambda batch: (batch["x"], batch["y"]))
    trainer.run(source([None, first, second]))
    assert (trainer.state.samples, trainer.model.w.item()) == (3, pytest.approx(-4))


def test_prepare_batch_may_name_its_arguments_as_it_likes():
    seen = []
    trainer = toy_trainer(prepare_batch=lambda b, d, n: seen.append((d.type, n)) or b)
    trainer.run(toy_batches([2]))
    assert seen == [("cpu", False)]


def test_joined_samples_that_are_as_long_as_the_batch_was_meant_to_be():
    def collate(samples):
        rows = [steps for steps in samples if len(steps)]
        return (torch.cat(rows), torch.tensor([len(steps) for steps in rows])), torch.zeros(len(rows))

    trainer = toy_trainer(model_fn=lambda model, x: model(x[0]))
    trainer.run(DataLoader([torch.ones(length, 1) for length in (2, 0, 1, 1)], 4, collate_fn=collate))
    assert trainer.state.samples == 3
