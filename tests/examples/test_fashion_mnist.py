"""examples/fashion_mnist.py, on small IDX files of its own."""

import gzip
import struct
import warnings
from pathlib import Path

import pytest
import torch

from disttrain import DisttrainWarning
from examples import fashion_mnist
from tests.layouts import MAIN, ZERO3
from tests.ranks import on_ranks

DEBIAN = Path("/usr/share/datasets/fashion-mnist")


def idx(values):
    return struct.pack(f">{1 + values.ndim}I", 0x800 + values.ndim, *values.shape) + values.numpy().tobytes()


def write_data(folder):
    """Noise, with a bright band whose place is the class. The training files are gzipped."""
    generator = torch.Generator().manual_seed(0)
    for split, count in (("train", 300), ("t10k", 51)):
        labels = torch.randint(10, (count,), generator=generator, dtype=torch.uint8)
        images = torch.randint(100, (count, 28, 28), generator=generator, dtype=torch.uint8)
        images[torch.arange(28) // 2 == labels[:, None] + 2] = 255
        for name, values in ((f"{split}-images-idx3-ubyte", images), (f"{split}-labels-idx1-ubyte", labels)):
            zipped = split == "train"
            (folder / (name + ".gz" * zipped)).write_bytes(
                gzip.compress(idx(values), 1, mtime=0) if zipped else idx(values)
            )


@on_ranks([*MAIN, ZERO3])
def test_it_learns(ranks):
    warnings.simplefilter("error", DisttrainWarning)
    if ranks.rank == 0:
        write_data(ranks.tmp)
    ranks.barrier()
    accuracy = fashion_mnist.main(["--data", str(ranks.tmp), "--epochs", "5"])
    assert accuracy > 0.9
    assert ranks.stdout.getvalue().count("validation after update") == (5 if ranks.rank == 0 else 0)


VALUES = torch.arange(24, dtype=torch.uint8).view(2, 3, 4)


@pytest.mark.parametrize("name", ["data", "data.gz"])
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_the_content_decides_whether_a_file_is_gzipped(tmp_path, name, pack):
    (tmp_path / name).write_bytes(pack(idx(VALUES)))
    assert torch.equal(fashion_mnist.read_idx(tmp_path / "data", 3), VALUES)


@pytest.mark.parametrize(
    "content",
    [None, b"", idx(VALUES)[:-1], gzip.compress(idx(VALUES), mtime=0)[:-9], idx(VALUES.flatten()), b"<html>" * 9],
)
def test_a_missing_or_damaged_file_is_named(tmp_path, content):
    if content is not None:
        (tmp_path / "images").write_bytes(content)
    with pytest.raises(SystemExit, match="images"):
        fashion_mnist.read_idx(tmp_path / "images", 3)


@pytest.mark.slow
@pytest.mark.skipif(not DEBIAN.exists(), reason="needs Debian's dataset-fashion-mnist")
def test_it_reaches_the_published_accuracy():
    assert fashion_mnist.main(["--data", str(DEBIAN)]) >= 0.916
