"""Kinds of batch, and of collate function."""

from collections import namedtuple
from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain

import torch
from torch.nn.functional import pad
from torch.nn.utils.rnn import pack_sequence, pad_packed_sequence
from torch.utils.data import default_collate

from tests.generated.samples import STEPS


def _pair(sample, y):
    return sample.rows, y


def _unpadded(sample, y):
    return sample.rows[: sample.length], y


def _padded(sequences):
    return torch.stack([pad(rows, (0, 0, 0, STEPS - len(rows))) for rows in sequences])


@dataclass(frozen=True)
class Batch:
    # (sample, y) -> what the data set returns.
    item: Callable = _pair
    collate: Callable = default_collate
    # batch -> (x, y), if it is no pair.
    split: Callable | None = None
    # x -> the padded rows, [samples, STEPS, columns].
    read: Callable = lambda x: x
    # y -> the stacked targets, if it is not those. The script then wraps its loss in a function.
    read_target: Callable | None = None
    # Whether only a sampler's indices or a size_fn can settle its size.
    hides_size: bool = False


def _with_x(make_x):
    def collate(items):
        inputs, targets = zip(*items, strict=True)
        return make_x(list(inputs)), torch.stack(targets)

    return collate


Named = namedtuple("Named", ["rows", "target"])


@dataclass
class Record:
    rows: torch.Tensor
    target: torch.Tensor


class Own:
    def __init__(self, items):
        self.rows, self.target = default_collate(items)

    def to(self, device, non_blocking=False):
        self.rows, self.target = self.rows.to(device), self.target.to(device)
        return self


def _all_time_first(items):
    x, y = default_collate(items)
    return x.transpose(0, 1), y.movedim(0, -1)


def _graph(sample, y):
    from torch_geometric.data import Data

    nodes = torch.arange(sample.length)
    return Data(x=sample.rows[: sample.length], edge_index=torch.stack([nodes[:-1], nodes[1:]]), y=y[None])


def _join_graphs(items):
    from torch_geometric.data import Batch

    return Batch.from_data_list(items)


def _encoding(items):
    from transformers import BatchEncoding

    return BatchEncoding(default_collate(items))


BATCHES = {
    "pair": Batch(),
    "triple": Batch(item=lambda s, y: (s.rows, y, s.id), split=lambda batch: batch[:2]),
    "nested": Batch(
        item=lambda s, y: ((s.rows[:, :3], s.rows[:, 3:]), (y, s.length)),
        read=lambda x: torch.cat(list(x), 2),
        read_target=lambda y: y[0],
    ),
    "namedtuple": Batch(item=lambda s, y: Named(s.rows, y)),
    "dict": Batch(
        item=lambda s, y: {"name": f"sample {s.id}", "rows": s.rows, "target": y},
        split=lambda batch: (batch, batch["target"]),
        read=lambda x: x["rows"],
    ),
    "dict_target": Batch(item=lambda s, y: (s.rows, {"target": y, "id": s.id}), read_target=lambda y: y["target"]),
    "shared_tensor_first": Batch(
        collate=_with_x(lambda rows: {"positions": torch.arange(STEPS), "rows": torch.stack(rows)}),
        read=lambda x: x["rows"],
        hides_size=True,
    ),
    "dataclass": Batch(
        collate=lambda items: Record(*default_collate(items)),
        split=lambda batch: (batch, batch.target),
        read=lambda x: x.rows,
    ),
    "time_first": Batch(
        collate=_with_x(lambda rows: torch.stack(rows, 1)), read=lambda x: x.transpose(0, 1), hides_size=True
    ),
    "time_first_target_too": Batch(
        collate=_all_time_first,
        read=lambda x: x.transpose(0, 1),
        read_target=lambda y: y.movedim(-1, 0),
        hides_size=True,
    ),
    "packed": Batch(
        item=_unpadded,
        collate=_with_x(lambda rows: pack_sequence(rows, enforce_sorted=False)),
        read=lambda x: pad_packed_sequence(x, batch_first=True, total_length=STEPS)[0],
    ),
    "concatenated": Batch(
        item=_unpadded,
        collate=_with_x(lambda rows: (torch.cat(rows), torch.tensor([len(r) for r in rows]))),
        read=lambda x: _padded(x[0].split(x[1].tolist())),
        hides_size=True,
    ),
    "graphs": Batch(
        item=_graph,
        collate=_join_graphs,
        split=lambda batch: (batch, batch.y),
        read=lambda x: _padded(x.x.split(x.ptr.diff().tolist())),
    ),
    "encoding": Batch(
        item=lambda s, y: {"input_values": s.rows, "attention_mask": s.mask.long(), "labels": y},
        collate=_encoding,
        split=lambda batch: (batch, batch["labels"]),
        read=lambda x: x.input_values,
    ),
    "own_class": Batch(collate=Own, split=lambda batch: (batch, batch.target), read=lambda x: x.rows),
    "list_of_tensors": Batch(item=_unpadded, collate=_with_x(list), read=_padded),
    # As torchvision's detection models take them.
    "zipped": Batch(
        item=lambda s, y: (s.rows[: s.length], {"target": y}),
        collate=lambda items: tuple(zip(*items, strict=True)),
        read=_padded,
        read_target=lambda y: torch.stack([one["target"] for one in y]),
        hides_size=True,
    ),
}


@dataclass(frozen=True)
class Collate:
    """The data set returns `copies(id)` items for an index, and the collate function joins those of a batch."""

    copies: Callable | None = None

    def kept(self, ids):
        return [id for id in ids for _ in range(self.copies(id) if self.copies else 1)]

    def item(self, id, item):
        return item if self.copies is None else [item] * self.copies(id)

    def around(self, collate):
        if self.copies is None:
            return collate

        def join(groups):
            items = list(chain.from_iterable(groups))
            return collate(items) if items else None

        return join


COLLATES = {
    "plain": Collate(),
    "doubles": Collate(lambda id: 2),
    "multiplies_unevenly": Collate(lambda id: 1 + id % 3),
    "drops_some": Collate(lambda id: int(id % 5 != 1)),
    # So many in a row that whole batches are None.
    "drops_batches": Collate(lambda id: int(not 3 <= id < 8)),
}
