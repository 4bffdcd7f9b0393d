"""Right scripts for `disttrain verify`, one for each kind of batch."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss
from torch.nn.utils.rnn import pack_sequence, pad_sequence
from torch.utils.data import DataLoader, IterableDataset, default_collate

from disttrain import create_supervised_trainer
from disttrain.runtime import comm
from tests.support import sgd

SAMPLES, BATCH_SIZE, BATCHES = 48, 4, 4


@dataclass
class Kind:
    sample: Callable
    collate: Callable
    # Of a `Parts` and the input.
    forward: Callable
    loss_fn: Callable = mse_loss
    options: dict = field(default_factory=dict)
    # In the first update.
    true_samples: int = BATCH_SIZE * BATCHES
    # What the trainer needs to be told, if it gets the batches ready-made.
    size_fn: Callable | None = None


class Parts(nn.Module):
    def __init__(self, forward):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.rnn, self.head = nn.Linear(5, 5), nn.GRU(5, 5), nn.Linear(5, 3)
        self.compute = forward

    def forward(self, x):
        return self.compute(self, x)

    def rows(self, x):
        return self.head(torch.tanh(self.embed(x)))

    def last_state(self, x):
        return self.head(self.rnn(x)[1][0])


def row(i):
    return torch.randn(5), torch.randn(3)


def sequence(i):
    return torch.randn(2 + i % 5, 5), torch.randn(3)


def sequences_as(make):
    return lambda samples: (make([x for x, _ in samples]), torch.stack([y for _, y in samples]))


class Rows:
    def __init__(self, values, names):
        self.values, self.names = values, names

    def to(self, *args, **kwargs):
        return Rows(self.values.to(*args, **kwargs), self.names)


def as_rows(samples):
    x, y = default_collate(samples)
    return Rows(x, [f"{row[0]:.3f}" for row in x]), y


def graph(i, per_node=False):
    from torch_geometric.data import Data

    nodes = 3 + i % 4
    edges = torch.stack([torch.arange(nodes), torch.arange(nodes).roll(1)])
    return Data(x=torch.randn(nodes, 5), edge_index=edges, y=torch.randn(nodes if per_node else 1, 3))


def as_graphs(samples):
    from torch_geometric.data import Batch

    return Batch.from_data_list(samples)


def of_nodes(model, graphs):
    sources, targets = graphs.edge_index
    return model.rows(graphs.x.index_add(0, targets, graphs.x[sources]))


def of_graphs(model, graphs):
    return torch.zeros(graphs.num_graphs, 3).index_add(0, graphs.batch, of_nodes(model, graphs))


def tokens(i):
    ids = torch.randint(5, (2 + i % 5,))
    return {"input_ids": ids, "labels": ids % 3}


def as_encoding(samples):
    """Takes the labels out of its samples, as collators for Transformers do."""
    from transformers import BatchEncoding

    def padded(rows, value):
        return pad_sequence([*rows, torch.zeros(7, dtype=torch.long)], batch_first=True, padding_value=value)[:-1]

    labels = padded([sample.pop("labels") for sample in samples], -100)
    return BatchEncoding({"input_ids": padded([sample["input_ids"] for sample in samples], 0), "labels": labels})


def of_tokens(model, encoding):
    return model.rows(nn.functional.one_hot(encoding["input_ids"], 5).float().cumsum(1)).transpose(1, 2)


def readable_only(samples):
    readable = [sample for sample in samples if sample is not None]
    return default_collate(readable) if readable else None


def two_views(samples):
    x, y = default_collate(samples)
    return torch.cat([x, -x]), torch.cat([y, y])


_WITH_TARGETS = {"prepare_batch": lambda graphs: (graphs, graphs.y)}

KINDS = {
    "nested pairs": Kind(
        lambda i: ((torch.randn(5), torch.randn(5)), (torch.randn(3), torch.randn(3))),
        default_collate,
        lambda model, x: (model.rows(x[0]), model.rows(x[0] * x[1])),
        lambda y_pred, y: mse_loss(y_pred[0], y[0]) + mse_loss(y_pred[1], y[1]),
        size_fn=lambda batch: len(batch[0][0]),
    ),
    "time first": Kind(
        lambda i: (torch.randn(7, 5), torch.randn(7, 3)),
        lambda samples: [part.transpose(0, 1) for part in default_collate(samples)],
        lambda model, x: model.head(model.rnn(x)[0]),
        size_fn=lambda batch: batch[0].shape[1],
    ),
    "packed": Kind(sequence, sequences_as(lambda x: pack_sequence(x, enforce_sorted=False)), Parts.last_state),
    "list of tensors": Kind(
        sequence, sequences_as(list), lambda model, x: torch.stack([model.rows(one).mean(0) for one in x])
    ),
    "own class": Kind(row, as_rows, lambda model, x: model.rows(x.values)),
    "graphs": Kind(graph, as_graphs, of_graphs, options=_WITH_TARGETS),
    "nodes": Kind(lambda i: graph(i, per_node=True), as_graphs, of_nodes, options=_WITH_TARGETS),
    "encoding": Kind(
        tokens, as_encoding, of_tokens, cross_entropy, {"prepare_batch": lambda batch: (batch, batch["labels"])}
    ),
    "drops samples": Kind(lambda i: None if i % 7 == 1 else row(i), readable_only, Parts.rows, true_samples=13),
    "returns None": Kind(lambda i: None if i // 4 == 1 else row(i), readable_only, Parts.rows, true_samples=12),
    "multiplies": Kind(row, two_views, Parts.rows, true_samples=32),
}


class Samples(IterableDataset):
    """Gives a new copy of each sample every time, as reading from a file would."""

    def __init__(self, kind):
        self.kind = kind

    def sample(self, index):
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(index)
            return self.kind.sample(index)

    def __iter__(self):
        return map(self.sample, range(SAMPLES))


class Indexed:
    def __init__(self, kind):
        self.samples = Samples(kind)

    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        return self.samples.sample(index)


def loader(kind):
    return DataLoader(Indexed(kind), BATCH_SIZE, collate_fn=kind.collate)


def collated(kind):
    """Batches whose samples verify never sees."""
    samples = list(Samples(kind))
    return [kind.collate(samples[first : first + BATCH_SIZE]) for first in range(0, SAMPLES, BATCH_SIZE)]


SOURCES = {
    "loader": loader,
    "collated": collated,
    "list(loader)": lambda kind: list(loader(kind)),
    "stream": lambda kind: DataLoader(Samples(kind), BATCH_SIZE, collate_fn=kind.collate),
    "stream in a worker": lambda kind: DataLoader(Samples(kind), BATCH_SIZE, collate_fn=kind.collate, num_workers=1),
    "data set of batches": lambda kind: DataLoader(collated(kind), 1, collate_fn=lambda batches: batches[0]),
}


def script_of(name, source="loader", **options):
    def script():
        kind = KINDS[name]
        model = Parts(kind.forward)
        size = {} if "global_batch_size" in options else {"gradient_accumulation_steps": BATCHES // comm.world.size}
        if source in ("collated", "list(loader)", "data set of batches"):
            size["size_fn"] = kind.size_fn
        trainer = create_supervised_trainer(model, sgd(model, 0.1), kind.loss_fn, **kind.options | size | options)
        trainer.run(SOURCES[source](kind))

    script.__name__ = f"{name}, {source}".replace(" ", "_").replace(",", "")
    return script
