"""Checks that no state of the model follows its batches, since each rank sees only some of them."""

from typing import Any

from disttrain import nested
from disttrain.compat.torch_internals import power_iteration_vectors
from disttrain.data import MicroBatch, Window
from disttrain.models import checksums
from disttrain.models.buffers import Buffers
from disttrain.models.running_statistics import keeps_statistics
from disttrain.models.snapshot import Snapshot, holders_in_model
from disttrain.models.stateful_layers import PowerIteration
from disttrain.runtime import comm, eager, rng
from disttrain.supervised.dry_run import with_copies
from disttrain.supervised.examiner import Examiner, shared

_CARRIED = (
    "The model carries state from one batch to the next, in {}, but each rank sees only some of the batches. Run in "
    "one process, or give each rank a stream of its own with disttrain.sharded(data)."
)
_BUFFER = (
    "The buffer {} follows the batches, but each rank sees only some of them. Update it from all ranks' batches with a "
    "collective, or in a handler of ITERATION_COMPLETED. Register a cache or a counter with persistent=False."
)


class CarriedState:
    """All ranks create it before a window's passes, and ask for its `fault` after them."""

    def __init__(self, examiner: Examiner) -> None:
        self._examiner, self._backend = examiner, examiner.backend
        modules = self._backend.own_modules()
        # The ranks merge these, or advance them alike.
        self._modules = {n: m for n, m in modules.items() if not (keeps_statistics(m) or power_iteration_vectors(m))}
        self._snapshot = Snapshot(holders_in_model(self._modules.items()))
        self._buffers = Buffers(self._modules.items())
        self._shapes = {name: buffer.shape for name, buffer in self._buffers.current().items()}

    def fault(self, window: Window, data_is_shared: bool, communicates: bool) -> str | None:
        changed = [holder.name for holder in self._snapshot.changed()]
        if not (names := max(comm.gather_objects("look for the model's state", changed), key=len)):
            return None
        slots, buffers = self._buffers.slots, self._buffers.current()
        grown = [name for name, buffer in buffers.items() if self._shapes.get(name) != buffer.shape]
        # A cache that grows gives the same outputs at any size, and may note that size beside it.
        caches = {slots[name][0] for found in comm.gather_objects("look for caches", grown) for name in found}
        steady = {name: buffer for name, buffer in buffers.items() if slots[name][0] not in caches}
        if name := checksums.first_difference("compare the buffers", steady):
            return _BUFFER.format(name)
        if communicates:
            return None
        first = window.local_batches[0]
        found = shared([first], lambda _: not comm.world.rank)
        return comm.broadcast_object("judge the model's state", self._twice(found, list(steady), names, data_is_shared))

    def _twice(self, batches: list[MicroBatch], buffers: list[str], names: list[str], is_shared: bool) -> str | None:
        """Whether a batch gives the same output twice, and leaves the buffers as they were the second time."""
        backend, results = self._backend, []
        power_iteration = PowerIteration(backend.own_modules())
        with self._examiner.dry_run(self._examiner.holders()[0]), eager.forced():
            power_iteration.begin_window()
            for micro in batches * 2:
                rng.seed_all(0, backend.device)
                y_pred = self._examiner.predict(with_copies(micro, backend.device), None).y_pred
                power_iteration.rewind()
                now = self._buffers.current()
                results.append((_norms_of(y_pred), checksums.checksums({n: now[n] for n in buffers if n in now})))
        if not results:
            return None
        (first, before), (second, after) = results
        if name := next((name for name in before if before[name] != after.get(name)), None):
            return _BUFFER.format(name)
        differs = len(first) != len(second) or any(
            abs(a - b) > 1e-6 * abs(a) for a, b in zip(first, second, strict=False)
        )
        return _CARRIED.format(names[0]) if differs and is_shared else None


def _norms_of(value: Any) -> list[float]:
    found = (tensor for tensor in nested.tensors(value) if tensor.is_floating_point() and not tensor.is_nested)
    return [float(tensor.float().norm()) for tensor in found]
