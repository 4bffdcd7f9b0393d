"""Which samples an update saw, in a form that does not depend on how they were dealt into batches."""

import numbers

from disttrain import nested
from disttrain.data import MicroBatch
from disttrain.runtime import comm
from disttrain.verify.loading import Loaded
from disttrain.verify.record import Batch
from disttrain.verify.structure import tensors


def describe_batch(micro: MicroBatch, loaded: Loaded | None, sizes: list[int], shared_data: bool) -> Batch:
    """Call it before the forward pass, which may write to its input. The loss is filled in later."""
    checksum = nested.fingerprint((micro.x, micro.y))
    found = [tensor for tensor in tensors((micro.x, micro.y)) if tensor.ndim]
    if len({len(tensor) for tensor in found}) == 1:
        rows = [nested.fingerprint([tensor[row] for tensor in found]) for row in range(len(found[0]))]
        shapes = str([tuple(tensor.shape[1:]) for tensor in found])
    else:
        # Without rows, the checksums depend on the batch as those of padded rows do. The position says so.
        rows, shapes = [checksum], str(micro.position)
    indexed = shared_data and isinstance(micro.indices, list)
    indexed = indexed and all(isinstance(index, numbers.Integral) for index in micro.indices)
    return Batch(
        rank=comm.world.rank,
        position=micro.position,
        indices=[int(index) for index in micro.indices] if indexed else None,
        checksum=checksum,
        sample_checksums=None if loaded is None else [nested.fingerprint(sample) for sample in loaded.samples()],
        row_checksums=rows,
        shapes=shapes,
        sizes=sizes,
        samples=micro.samples,
        count=micro.count,
        loss=float("nan"),
    )


def sample_difference(first: list[Batch], second: list[Batch]) -> str | None:
    """Say how two windows' samples differ. "" if they do not; None if padding hides whether they do."""

    def collect(field: str) -> list[list[int]]:
        return [sorted(n for batch in window for n in getattr(batch, field)) for window in (first, second)]

    rows = collect("row_checksums")
    if rows[0] == rows[1]:
        return ""
    padded = len({batch.shapes for batch in first + second}) > 1
    indexed = all(batch.indices is not None for batch in first + second)
    loaded = all(batch.sample_checksums is not None for batch in first + second)
    if indexed or loaded:
        field = "indices" if indexed else "sample_checksums"
        samples = collect(field)
        if len(samples[0]) != len(samples[1]):
            return f"{len(samples[0])} samples against {len(samples[1])}"
        if samples[0] != samples[1]:
            return "other dataset indices" if indexed else "other values"
        values_differ = loaded and len(set(map(tuple, collect("sample_checksums")))) > 1
        cut_alike = [getattr(batch, field) for batch in first] == [getattr(batch, field) for batch in second]
        if padded and not cut_alike and not values_differ:
            return ""
        return "the same dataset indices hold other values" if indexed else "the same samples give other batches"
    if padded:
        return None
    if len(rows[0]) != len(rows[1]):
        return f"{len(rows[0])} samples against {len(rows[1])}"
    return "other values"


def paired(first: list[Batch], second: list[Batch]) -> list[tuple[Batch, Batch]]:
    """The batches that both windows hold."""
    by_content = {batch.checksum: batch for batch in second}
    return [(batch, by_content[batch.checksum]) for batch in first if batch.checksum in by_content]
