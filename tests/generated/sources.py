"""Kinds of data source. Each also says, without reading it, which samples its batches hold."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import cycle

from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset

import disttrain


class Items(Dataset):
    def __init__(self, script):
        self.script, self.size = script, script.samples_in(0)

    def __len__(self):
        return self.size

    def __getitem__(self, id):
        return self.script.item(id)


class Growth:
    """Lets a checkpoint hold how far the data set has grown."""

    def __init__(self, items):
        self.items = items

    def state_dict(self):
        return {"size": self.items.size}

    def load_state_dict(self, state):
        self.items.size = state["size"]


class ItemStream(IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return (self.items[id] for id in range(len(self.items)))


class BatchStream:
    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        yield from self.batches


def _even(ids, batch_size):
    return [ids[first : first + batch_size] for first in range(0, len(ids), batch_size)]


def _full(ids, batch_size):
    return [batch for batch in _even(ids, batch_size) if len(batch) == batch_size]


def _uneven(ids, batch_size):
    batches, sizes = [], cycle([batch_size, batch_size + 2, 1])
    while ids:
        size = next(sizes)
        batches.append(ids[:size])
        ids = ids[size:]
    return batches


@dataclass(frozen=True)
class Source:
    # (script, items, rank) -> what the script passes to `run`.
    make: Callable
    # (ids, batch_size) -> the ids of each batch of an epoch, before shuffling and collating.
    cut: Callable = _even
    # Whether a sampler hands out each batch's indices.
    has_indices: bool = True
    # Whether a script may state its window as global_batch_size.
    has_batch_size: bool = True
    shuffled: bool = False
    # The event at which a handler enlarges the data set.
    grows_at: str | None = None


def _loader(**settings):
    return lambda script, items, rank: DataLoader(items, script.batch_size, collate_fn=script.collate_fn, **settings)


def _distributed(script, items, rank):
    sampler = DistributedSampler(items, script.layout.ranks, rank, shuffle=False)
    return DataLoader(items, script.batch_size, sampler=sampler, collate_fn=script.collate_fn)


def _batch_sampler(script, items, rank):
    return DataLoader(items, batch_sampler=script.index_batches(0), collate_fn=script.collate_fn)


def _list(script, items, rank):
    return [script.collate_fn([items[id] for id in ids]) for ids in script.index_batches(0)]


def _item_stream(script, items, rank):
    return DataLoader(ItemStream(items), script.batch_size, collate_fn=script.collate_fn)


def _batch_stream(script, items, rank):
    return BatchStream(_list(script, items, rank))


def _own_share(script, items, rank):
    return disttrain.sharded(_list(script, items, rank)[rank :: script.layout.ranks])


def _pre_batched(script, items, rank):
    return DataLoader(_list(script, items, rank), batch_size=None, collate_fn=lambda batch: batch)


def _pre_batched_in_ones(script, items, rank):
    return DataLoader(_list(script, items, rank), batch_size=1, collate_fn=lambda batches: batches[0])


SOURCES = {
    "loader": Source(_loader()),
    "shuffled": Source(_loader(shuffle=True), shuffled=True),
    "drop_last": Source(_loader(drop_last=True), _full),
    "distributed_sampler": Source(_distributed),
    "batch_sampler": Source(_batch_sampler, _uneven, has_batch_size=False),
    "grows_after_epoch": Source(_loader(), grows_at="EPOCH_COMPLETED"),
    "grows_before_epoch": Source(_loader(shuffle=True), shuffled=True, grows_at="EPOCH_STARTED"),
    "list": Source(_list, has_indices=False),
    "uneven_list": Source(_list, _uneven, has_indices=False, has_batch_size=False),
    "item_stream": Source(_item_stream, has_indices=False),
    "growing_stream": Source(_item_stream, has_indices=False, grows_at="EPOCH_COMPLETED"),
    "batch_stream": Source(_batch_stream, _uneven, has_indices=False, has_batch_size=False),
    "own_share": Source(_own_share, has_indices=False, has_batch_size=False),
    "pre_batched": Source(_pre_batched, _uneven, has_indices=False, has_batch_size=False),
    "pre_batched_in_ones": Source(_pre_batched_in_ones, has_indices=False, has_batch_size=False),
}
