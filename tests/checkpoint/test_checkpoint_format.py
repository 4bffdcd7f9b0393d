"""Shards and plain data survive the trip, and a checkpoint cannot run code."""

import io
import json
import math
import os
import pickle
import random
import shutil
import tempfile
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given
from hypothesis import strategies as st

from disttrain import CheckpointError
from disttrain.checkpoint import dcp_format, load_weights, serialization
from disttrain.checkpoint.manifest import describe_file
from disttrain.shards import Shard, ShardSpec, whole_shard
from tests.checkpoint.test_resume_layouts import FIXTURE, Tiny


def cut(tensor, points):
    edges = [0, *sorted(points), tensor.numel()]
    flat = tensor.view(-1)
    return [Shard(ShardSpec("t", tuple(tensor.shape), a, b - a, True), flat[a:b]) for a, b in pairwise(edges)]


def write(folder, shards):
    dcp_format.write_index(folder, [dcp_format.write_shards(folder, rank, {"t": s}) for rank, s in enumerate(shards)])
    return dcp_format.DcpReader(folder, os.listdir(folder))


@given(st.lists(st.integers(0, 4), max_size=4), st.data())
def test_any_flat_cut_reads_back_under_any_other(shape, data):
    original = torch.arange(1.0, math.prod(shape) + 1).view(shape)
    points = st.lists(st.integers(0, original.numel()), max_size=3)
    with tempfile.TemporaryDirectory() as folder:
        reader, copy = write(Path(folder), cut(original, data.draw(points))), torch.zeros(shape)
        for shard in cut(copy, data.draw(points)):
            reader.read_into({"t": shard})
    assert torch.equal(copy, original)


def test_a_shard_is_stored_without_the_buffer_that_it_lies_in(tmp_path):
    write(tmp_path, [whole_shard(torch.zeros(10**6)[:10], "t")])
    assert (tmp_path / "__0_0.distcp").stat().st_size < 10**4


def test_shards_that_do_not_cover_a_tensor_are_not_committed(tmp_path):
    with pytest.raises(CheckpointError, match="hold 4 of the 6 elements of t"):
        write(tmp_path, cut(torch.ones(2, 3), [4])[:1])


def round_trip(value):
    arrays = {}
    text = json.dumps(serialization.encode(value, "state", arrays))
    return serialization.decode(json.loads(text), arrays, torch.device("cpu"))


LEAVES = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary() | st.just("$type")


@given(
    st.recursive(
        LEAVES, lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(LEAVES, inner), max_leaves=12
    )
)
def test_serialized_data_comes_back_the_same(value):
    assert repr(round_trip(value)) == repr(value)


@pytest.mark.parametrize(
    "value",
    [
        {"$type": "tuple", "items": []},
        Counter([1, 1, 5]),
        OrderedDict(b=1, a={2}),
        defaultdict(list, a=[1]),
        deque([0.1, math.inf], maxlen=3),
        torch.Size([2, 3]),
        torch.tensor(0.1),
        torch.tensor(2**60 + 1),
        torch.tensor([[1.5, 2]], dtype=torch.bfloat16),
        np.float64(0.1),
        np.bool_(True),
        np.arange(6, dtype=np.uint32).reshape(2, 3).T,
        np.array(["cat", "dog"]),
        np.zeros((0, 2)),
        np.random.default_rng(0).bit_generator.state,
        random.Random(0).getstate(),
    ],
    ids=lambda value: type(value).__name__,
)
def test_types_are_kept(value):
    assert repr(round_trip(value)) == repr(value)


@pytest.mark.parametrize("value", [print, Path(), np.array([None]), namedtuple("Pair", "a")(1), defaultdict(print)])
def test_anything_else_is_refused(value):
    with pytest.raises(CheckpointError, match=r"state\['x'\] is a .*holds only data"):
        round_trip({"x": value})


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.fixture
def checkpoint(tmp_path):
    return shutil.copytree(FIXTURE, tmp_path / "checkpoint")


def replace(checkpoint, name, data):
    """With a matching checksum, which guards against accidents only."""
    (checkpoint / name).write_bytes(data)
    manifest = json.loads((checkpoint / "manifest.json").read_text())
    manifest["files"][name] = describe_file(checkpoint / name)
    (checkpoint / "manifest.json").write_text(json.dumps(manifest))


def test_the_pickled_metadata_cannot_run_code(checkpoint, tmp_path):
    replace(checkpoint, ".metadata", pickle.dumps(MakesAFolder(tmp_path / "ran")))
    with pytest.raises(CheckpointError, match=r"refers to \w+\.mkdir, and a checkpoint may hold only data"):
        load_weights(Tiny(), checkpoint)
    assert not (tmp_path / "ran").exists()


def test_a_shard_cannot_run_code(checkpoint, tmp_path):
    metadata, payload = dcp.FileSystemReader(checkpoint).read_metadata(), io.BytesIO()
    torch.save(MakesAFolder(tmp_path / "ran"), payload)
    for entry in metadata.storage_data.values():
        entry.relative_path, entry.offset, entry.length = "__0_0.distcp", 0, payload.tell()
    replace(checkpoint, "__0_0.distcp", payload.getvalue())
    replace(checkpoint, ".metadata", pickle.dumps(metadata))
    with pytest.raises(CheckpointError, match="UnpicklingError"):
        load_weights(Tiny(), checkpoint)
    assert not (tmp_path / "ran").exists()


def test_a_checkpoint_cannot_point_outside_itself(checkpoint):
    metadata = dcp.FileSystemReader(checkpoint).read_metadata()
    next(iter(metadata.storage_data.values())).relative_path = "../other"
    replace(checkpoint, ".metadata", pickle.dumps(metadata))
    with pytest.raises(CheckpointError, match="other is no file of this checkpoint"):
        load_weights(Tiny(), checkpoint)
    replace(checkpoint, "../other", b"")
    with pytest.raises(CheckpointError, match="does not list a checkpoint's files"):
        load_weights(Tiny(), checkpoint)
