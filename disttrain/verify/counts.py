"""The true number of samples in an update, against `state.samples` and `global_batch_size`."""

from disttrain.verify.record import Batch, RunRecord, Update


def true_samples(update: Update) -> int | None:
    """None where only the trainer has an opinion."""
    if not all(batch.sizes for batch in update.batches):
        return None
    # Where several numbers are defensible, the trainer may choose among them.
    return sum(batch.samples if batch.samples in batch.sizes else batch.sizes[0] for batch in update.batches)


def miscount(update: Update) -> str | None:
    true = true_samples(update)
    if true is None:
        return None
    if true != update.samples:
        return f"state.samples is {update.samples}, but the update had {true} samples"
    for batch in update.batches:
        if batch.samples not in batch.sizes:
            return f"a batch of {batch.sizes[0]} samples was taken for one of {batch.samples}"
    return None


def wrong_global_batch(record: RunRecord, number: int) -> str | None:
    asked, (update, *later) = record.global_batch_size, record.updates[number - 1 :]
    true = true_samples(update)
    if asked is None or true is None or update.added:
        return None
    fewest, most = (sum(limit(_numbers(batch)) for batch in update.batches) for limit in (min, max))
    # Too few are right at the end of the data, or after a batch that came out smaller than the rest.
    following = [b for u in later[:1] if not u.added and u.data_pass == update.data_pass for b in u.batches[:1]]
    even = len({max(_numbers(batch)) for batch in update.batches + following if batch.sizes}) == 1
    steady = bool(following) and even and len(update.batches) == record.global_batches
    if fewest > asked or (steady and most < asked):
        return f"the update had {true} samples, but global_batch_size is {asked}"
    return None


def _numbers(batch: Batch) -> list[int]:
    """A loader's batch size counts the samples before its collate function drops or multiplies any."""
    return batch.sizes + ([] if batch.sample_checksums is None else [len(batch.sample_checksums)])
