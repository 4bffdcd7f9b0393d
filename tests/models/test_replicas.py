"""The checksums by which ranks compare their tensors depend on every bit and its place, and on nothing else."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from disttrain.models.checksums import checksums

FLOATS = [torch.float64, torch.float32, torch.bfloat16, torch.float16, torch.complex64, torch.complex128]
# Less than a row of the grid, whole rows, and rows with a rest.
lengths = st.sampled_from([1, 2, 1020, 1021, 1022, 2042, 4096, 10_000])


def checksum(tensor):
    return checksums({"only": tensor})["only"]


def drawn(*shape, dtype=torch.float32):
    return torch.randn(*shape, dtype=dtype, generator=torch.Generator().manual_seed(0))


@given(lengths, st.sampled_from([*FLOATS, torch.int64, torch.uint8, torch.float8_e4m3fn]), st.data())
def test_any_bit_counts(length, dtype, data):
    tensor = drawn(length).abs().to(dtype)
    changed = tensor.clone()
    octets = changed.view(torch.uint8)
    octets[data.draw(st.integers(0, len(octets) - 1))] ^= 1 << data.draw(st.integers(0, 7))
    assert checksum(changed) != checksum(tensor)


@given(st.lists(st.integers(0, 4999), min_size=2, max_size=2, unique=True), st.sampled_from([None, 1, 1020, 1021]))
def test_a_swap_and_two_signs_count(places, distance):
    first, second = places if distance is None else (places[0], (places[0] + distance) % 5000)
    tensor = torch.arange(1.0, 5001)
    swapped, negated = tensor.clone(), tensor.clone()
    swapped[[first, second]] = tensor[[second, first]]
    negated[[first, second]] *= -1
    assert checksum(tensor) not in (checksum(swapped), checksum(negated))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("shape", [(64, 64), (1024, 1024), (1021, 1021), (2042, 1021)])
def test_edits_of_a_whole_tensor_count(dtype, shape):
    tensor = drawn(*shape, dtype=dtype)
    edits = [tensor, -tensor, tensor * 2, tensor.flip(0), tensor.roll(1, 1), tensor.T, torch.zeros_like(tensor)]
    assert len(set(map(checksum, edits))) == len(edits)


@pytest.mark.parametrize(
    "view",
    [
        drawn(60, 70).T,
        drawn(5000)[1::2],
        drawn(3, dtype=torch.float64)[1::2],
        drawn(1).expand(3000),
        drawn(4, 8, 9, 9).to(memory_format=torch.channels_last),
        drawn(3000, dtype=torch.complex64).conj(),
        drawn(3000, dtype=torch.complex64).conj().imag,
        drawn(3000) > 0,
        drawn(()).requires_grad_(),
        drawn(0, 3),
    ],
)
def test_the_way_in_which_values_are_stored_does_not_count(view):
    assert checksum(view) == checksum(torch.tensor(view.tolist(), dtype=view.dtype))


def test_each_name_gets_the_checksum_of_its_own_tensor():
    tensors = {"b": drawn(3000), "empty": drawn(0), "a": drawn(7).half(), "sparse": drawn(4, 4).relu().to_sparse()}
    assert list(checksums(tensors).items()) == [(name, checksum(tensor)) for name, tensor in tensors.items()]
    assert checksums({}) == {}
