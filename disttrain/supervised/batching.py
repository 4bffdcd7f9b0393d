"""Sets how many batches make an update, and when their gradients are reduced."""

from disttrain.backends import DistributedModel
from disttrain.data import BatchIterator
from disttrain.data.iterator import GlobalBatch
from disttrain.runtime import comm, verifying
from disttrain.supervised.options import Options
from disttrain.wording import counted


def size_windows(options: Options, iterator: BatchIterator) -> None:
    batch_size = iterator.source.batch_size
    forced = verifying.observer.accumulation_steps(batch_size) if verifying.observer else None
    iterator.batches_per_rank = forced or options.accumulation_for(batch_size)
    iterator.drops_last_window = options.drop_last_window


def take_global_batch(options: Options, wanted: GlobalBatch, iterator: BatchIterator) -> bool:
    """Change the options to a checkpoint's global batch, if these ranks can make it."""
    by_samples = wanted.samples is not None and iterator.global_batch().samples is not None
    turn = comm.world.size * ((iterator.source.batch_size or 1) if by_samples else 1)
    steps, rest = divmod((wanted.samples or 0) if by_samples else wanted.batches, turn)
    if rest:
        return False
    options.global_batch_size = wanted.samples if by_samples else None
    options.gradient_accumulation_steps = None if by_samples else steps
    size_windows(options, iterator)
    return True


def syncs_each_batch(backend: DistributedModel, options: Options, iterator: BatchIterator) -> bool:
    if options.sync_each_batch is not False or (iterator.batches_per_rank == 1 and not iterator.source.regroups):
        return options.sync_each_batch is True
    if reason := backend.must_reduce_each_batch():
        comm.announce(
            f"{reason}, so gradients are reduced after every batch. The update is the same, with more traffic; "
            'sync_each_batch="never" forbids this'
        )
    return reason is not None


def announce_layout(backend: DistributedModel, iterator: BatchIterator) -> None:
    ranks, steps, batch_size = comm.world.size, iterator.batches_per_rank, iterator.source.batch_size
    if batch_size:
        size = f"{ranks * steps * batch_size} = {ranks} x {steps} x {batch_size} (ranks x accumulation x batch size)"
    else:
        size = f"of {ranks} x {steps} batches (ranks x accumulation)"
    layout = f"{backend.name}, {counted(ranks, 'rank')}, {backend.placement}, {backend.precision}"
    comm.announce(f"{layout}, global batch {size}")
