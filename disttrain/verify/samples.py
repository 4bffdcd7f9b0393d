"""Which samples an update saw, in a form that does not depend on how they were dealt into batches."""

import numbers

from torch import Tensor

from disttrain import comm, nested
from disttrain.data import MicroBatch
from disttrain.verify.record import Batch


def describe_batch(micro: MicroBatch, shared_data: bool) -> Batch:
    """Call it before the forward pass, which may write to its input. The loss is filled in later."""
    tensors = list(nested.tensors((micro.x, micro.y)))
    by_sample = [tensor for tensor in tensors if _has_rows(tensor, micro.samples)]
    if by_sample:
        checksums = [nested.fingerprint([tensor[row] for tensor in by_sample]) for row in range(micro.samples)]
    else:
        checksums = [nested.fingerprint((micro.x, micro.y))] * micro.samples
    # Without rows, the checksums depend on the batch as those of padded rows do. The position says so.
    shapes = str([tuple(tensor.shape[1:]) for tensor in by_sample] or micro.position)
    indexed = shared_data and isinstance(micro.indices, list)
    indexed = indexed and all(isinstance(index, numbers.Integral) for index in micro.indices)
    indices = [int(index) for index in micro.indices] if indexed else None
    return Batch(comm.world.rank, micro.position, indices, checksums, shapes, micro.count, float("nan"))


def sample_difference(first: list[Batch], second: list[Batch]) -> str | None:
    """Say how two windows' samples differ. "" if they do not; None if padding hides whether they do."""
    checksums = [sorted(checksum for batch in window for checksum in batch.checksums) for window in (first, second)]
    if checksums[0] == checksums[1]:
        return ""
    padded = len({batch.shapes for batch in first + second}) > 1
    if all(batch.indices is not None for batch in first + second):
        indices = [sorted(index for batch in window for index in batch.indices or ()) for window in (first, second)]
        if len(indices[0]) != len(indices[1]):
            return f"{len(indices[0])} samples against {len(indices[1])}"
        if indices[0] != indices[1]:
            return "other dataset indices"
        if padded and [batch.indices for batch in first] != [batch.indices for batch in second]:
            return ""
        return "the same dataset indices hold other values"
    if padded:
        return None
    if len(checksums[0]) != len(checksums[1]):
        return f"{len(checksums[0])} samples against {len(checksums[1])}"
    return "other values"


def paired(first: list[Batch], second: list[Batch]) -> list[tuple[Batch, Batch]]:
    """The batches that both windows hold."""
    by_content = {tuple(batch.checksums): batch for batch in second}
    return [(batch, by_content[key]) for batch in first if (key := tuple(batch.checksums)) in by_content]


def _has_rows(tensor: Tensor, samples: int) -> bool:
    return tensor.ndim > 0 and len(tensor) == samples
