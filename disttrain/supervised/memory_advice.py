"""The settings that would help a trainer that has run out of memory, the likeliest first."""

from disttrain import nested
from disttrain.backends import DistributedModel
from disttrain.data import BatchIterator, MicroBatch, Window
from disttrain.runtime import progress
from disttrain.runtime.devices import shapes_in
from disttrain.wording import counted

FOR_CREATING = (
    "Build the model under disttrain.empty_weights() and pass weights=, with a config that shards it over more ranks."
)


def for_training(
    backend: DistributedModel,
    syncs_each_batch: bool,
    joins: bool,
    micro: MicroBatch | None,
    window: Window | None,
    iterator: BatchIterator | None,
) -> str:
    """`micro` is the batch whose passes were running, if any."""
    phase = progress.now.phase
    if phase == progress.READING:
        return (
            "An update's batches all wait in the host's memory, and so do those that workers load ahead. Use a smaller "
            "global batch, more ranks or fewer workers, or keep the samples in a smaller type until model_fn."
        )
    for_the_model = backend.ways_to_save_memory(syncs_each_batch)
    if window is None or iterator is None:
        return _listed(for_the_model)
    which = "The micro-batch" if micro is not None else "The update's largest micro-batch"
    micro = micro or max(window.local_batches, key=lambda found: sum(t.numel() for t in nested.tensors(found.x)))
    described = f"{which} has {counted(micro.samples, 'sample')}, and its input holds {shapes_in(micro.x)}."
    if phase == progress.STEPPING:
        return f"{described} The optimizer's state does not depend on that. {_listed(for_the_model)}"
    ways = _for_activations(backend, micro, window, iterator) + for_the_model
    if phase == progress.LOSS and joins:
        ways.insert(0, f"lower global_batch_size, since global_loss sees all {window.global_samples} samples at once")
    return f"{described} {_listed(ways)}"


def _for_activations(
    backend: DistributedModel, micro: MicroBatch, window: Window, iterator: BatchIterator
) -> list[str]:
    ways = []
    if micro.lengths and micro.samples > 1:
        ways.append(f"give balanced a max_tokens below this one's {len(micro.lengths) * micro.lengths[0]:g}")
    elif micro.samples > 1:
        ways.append("halve the loader's batch_size, which with global_batch_size and no BatchNorm keeps the update")
        if iterator.source.dataset is not None and len({shapes_in(found.x) for found in window.local_batches}) > 1:
            ways.append("bound the size of ragged batches with disttrain.balanced(loader, lengths, max_tokens=...)")
    else:
        ways.append("shorten or shrink the samples")
    ways.append("turn on activation checkpointing")
    if backend.precision == "fp32":
        ways.append("launch with --mixed_precision bf16")
    return ways


def _listed(ways: list[str]) -> str:
    return f"What would help: {'; '.join(ways)}."
