"""A window as one large batch, through plain PyTorch: no weighting, no accumulation, no backend.

Nothing here may rely on the trainer's counts of samples or targets, nor on its batch size. They are what is checked.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any

import psutil
import torch
from torch import Tensor, nn

from disttrain import nested
from disttrain.data import MicroBatch
from disttrain.data.keywords import call_model
from disttrain.runtime import rng
from disttrain.runtime.placement import MovingOperands
from disttrain.supervised.trainer import Trainer
from disttrain.verify import axes, untouched
from disttrain.verify.loading import Loaded, pair_of
from disttrain.verify.measure import TOLERANCES
from disttrain.verify.record import RANDOM, Gradient, Sketches
from disttrain.verify.sketch import sketch_all
from disttrain.verify.structure import copied, tensors

BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_TOO_LARGE = "the window does not fit in memory as one batch"

Pair = tuple[Any, Any]


class _Impossible(Exception):
    pass


def plain_gradient(
    trainer: Trainer, batches: list[MicroBatch], loaded: list[Loaded | None], precision: str, in_parts: bool
) -> Gradient | str:
    """Return the loss and gradients, or why there are none. Call it before the window's first forward pass.

    `loaded` has each batch's samples, where they are known. `in_parts` also takes each batch's own gradient.
    """
    try:
        with _no_trace(trainer):
            return _Plain(trainer, batches, precision).gradient(loaded, in_parts)
    except _Impossible as reason:
        return str(reason)
    except (torch.OutOfMemoryError, MemoryError):
        return _TOO_LARGE
    except Exception as error:  # The script's code need not work at another batch size.
        return f"the large batch raised {type(error).__name__}: {str(error).partition(chr(10))[0]}"
    finally:
        trainer.step.parameters.clear_gradients()


def as_one_batch(
    trainer: Trainer, batches: list[MicroBatch], loaded: list[Loaded | None], precision: str
) -> Pair | None:
    """The input and target of the window as one batch, if it can be made one."""
    with suppress(Exception), _no_trace(trainer):
        return _Plain(trainer, batches, precision).one_batch(loaded)[0]
    return None


@contextmanager
def _no_trace(trainer: Trainer) -> Iterator[None]:
    with (
        rng.preserved(trainer.backend.device),
        untouched.attributes_kept(trainer.model, trainer.step.objective.loss_fn),
    ):
        # A handler may have left the model in eval mode, which the trainer is about to undo.
        trainer.backend.modes.train()
        yield


class _Plain:
    def __init__(self, trainer: Trainer, batches: list[MicroBatch], precision: str) -> None:
        self._trainer, self._batches = trainer, batches
        self._pairs = [(micro.x, micro.y) for micro in batches]
        self._tolerance = TOLERANCES[precision].loss

    def one_batch(self, loaded: list[Loaded | None]) -> tuple[Pair, list[tuple[int, ...]]]:
        if not self._pairs:
            raise _Impossible("the window has no samples")
        if len(self._pairs) == 1:
            return (self._collated(loaded) if self._batches[0].places else None) or self._pairs[0], []
        collated = self._collated(loaded)
        return self._joined() if collated is None else (collated, [])

    def gradient(self, loaded: list[Loaded | None], in_parts: bool) -> Gradient:
        pair, sizes = self.one_batch(loaded)
        loss, sketches, changed = self._backward(pair)
        if not math.isfinite(loss):
            raise _Impossible("its loss is not finite")
        self._require_no_draws(pair, loss)
        parts = [self._backward(part)[1] for part in self._pairs] if in_parts else []
        return Gradient(loss, sketches, sizes, changed if changed and self._remembers(pair, loss) else [], parts)

    def _remembers(self, pair: Pair, loss: float) -> bool:
        """Whether what one forward pass does to the buffers changes the loss of the next."""
        with self._buffers_kept():
            self._forward(pair)
            return not math.isclose(loss, self._forward(pair)[1].item(), rel_tol=1e-6)

    def _require_no_draws(self, pair: Pair, loss: float) -> None:
        with self._buffers_kept():
            again = self._forward(pair, seed=1)[1].item()
        if math.isfinite(loss) and not math.isclose(loss, again, rel_tol=1e-6):
            raise _Impossible(RANDOM)

    def _backward(self, pair: Pair) -> tuple[float, Sketches, list[str]]:
        parameters, scale = self._trainer.step.parameters, self._trainer.backend.loss_scale.value()
        parameters.clear_gradients()
        with self._buffers_kept() as changed:
            _, loss = self._forward(pair)
            with untouched.gradients_kept(loss):
                (loss * scale).backward()
                sketches = {name: row / scale for name, row in sketch_all(parameters.gradients()).items()}
        return loss.item(), sketches, changed

    def _forward(self, pair: Pair, seed: int = 0) -> tuple[Any, Tensor]:
        """The model's output, and the loss."""
        trainer = self._trainer
        recipe, device, dtype = trainer.step.objective.recipe, trainer.backend.device, trainer.backend.low_dtype
        # The model gets copies, since it may write to its input.
        x, y = nested.to_device(copied(pair), device)
        rng.seed_all(seed, device)
        with _memory_limit(device):
            with torch.autocast(device.type, dtype) if dtype else nullcontext():
                output = (recipe.model_fn or call_model)(trainer.model, x)
            if dtype:
                output = nested.map_tensors(lambda tensor: tensor.float() if tensor.dtype == dtype else tensor, output)
            y_pred = recipe.model_transform(output) if recipe.model_transform else output
            with nullcontext() if device.type == "cpu" else MovingOperands():
                loss = trainer.loss_fn(y_pred, y)
        return output, self._total(loss, pair[1]).reshape(())

    def _total(self, loss: Any, y: Any) -> Tensor:
        if not isinstance(loss, Mapping) or "loss" in loss:
            return loss["loss"] if isinstance(loss, Mapping) else loss
        # A term without items is the mean of nothing. The counts are trusted no further than that.
        counter = self._trainer.step.objective.counter
        counts: Any = counter(y, 1) if counter.is_by_term else {}
        terms = {name: torch.as_tensor(term) for name, term in loss.items()}
        return torch.as_tensor(sum(t for name, t in terms.items() if not (counts.get(name) == 0 and t.isnan())))

    def _buffers_kept(self) -> AbstractContextManager[list[str]]:
        return untouched.buffers_kept(self._trainer.model, self._trainer.step.objective.loss_fn)

    def _collated(self, loaded: list[Loaded | None]) -> Pair | None:
        """What the loader would give at a larger batch size; None if that would not be the window's data."""
        known = [batch for batch in loaded if batch is not None]
        if len(known) < len(loaded):
            return None

        def load(batches: list[Loaded], places: list[int] | None = None) -> Pair:
            samples = [sample for batch in batches for sample in batch.samples()]
            if places is not None:  # `balanced` has sorted them.
                samples = [samples[n] for n in sorted(range(len(samples)), key=places.__getitem__)]
            with _without_draws():
                return pair_of(self._trainer, batches[0].collate(samples))

        try:
            if nested.fingerprint([load([batch]) for batch in known]) != nested.fingerprint(self._pairs):
                return None
            whole = load(known)
            # A collate function with a budget of its own leaves out what is too much.
            parts = filter(None, (known[1:], known[:-1]))
            if nested.fingerprint(whole) in (nested.fingerprint(load(part)) for part in parts):
                return None
            if places := [place for micro in self._batches for place in micro.places or ()]:
                whole = load(known, places)
        except Exception:  # It draws random numbers, or takes only samples that fit together.
            return None
        return whole

    def _joined(self) -> tuple[Pair, list[tuple[int, ...]]]:
        """The batches, joined along the axis of their samples; and the numbers of samples that they may have."""
        batches: list[Any] = self._pairs
        prepare: Callable[[Any], Pair] = tuple
        if not axes.readings(batches) and (raw := self._unprepared()):
            batches, prepare = raw, lambda batch: pair_of(self._trainer, copied(batch))
        readings = axes.readings(batches)
        if not readings:
            raise _Impossible("the batches cannot be collated again, and their parts have no axis in common")
        with untouched.attributes_kept(self._trainer.model):
            for module in self._trainer.model.modules():
                if isinstance(module, BATCH_NORMS):
                    module.eval()
            confirmed = self._confirmed(readings, batches, prepare)
        for reading in confirmed:
            with suppress(RuntimeError, ValueError):
                return prepare(reading.join(batches)), [reading.sizes for reading in confirmed]
        raise _Impossible("the batches differ in shape, and cannot be collated again as one")

    def _confirmed(
        self, readings: list[axes.Reading], batches: list[Any], prepare: Callable[[Any], Pair]
    ) -> list[axes.Reading]:
        """Shapes alone cannot tell the axis. Along the right one, the model gives each batch's output unchanged."""
        # Two batches are enough, and a whole window along a wrong axis might fill the memory.
        two = batches[:2]
        if len({reading.sizes for reading in readings}) > 1:
            # Cut to one shape, so that a reading is not ruled out only because the batches are padded differently.
            for reading in readings:
                two = [reading.first(batch, min(reading.sizes[:2])) for batch in two]
        outputs, losses = zip(*(self._outputs(prepare(batch)) for batch in two), strict=True)
        self._require_no_draws(prepare(two[0]), losses[0])
        confirmed, joined_losses = [], []
        for reading in readings:
            with suppress(Exception):
                output, loss = self._outputs(prepare(reading.join(two)))
                if _holds(output, outputs, self._tolerance):
                    confirmed.append(reading)
                    joined_losses.append(loss)
        # A model that treats each token alone passes on two axes. Then the loss must not care either.
        if not confirmed or max(joined_losses) - min(joined_losses) > self._tolerance * abs(joined_losses[0]):
            raise _Impossible(
                "the batches cannot be collated again, and differ in shape or leave the axis of their samples in doubt"
            )
        return confirmed

    def _unprepared(self) -> list[Any]:
        """The batches before `prepare_batch`, if it can be repeated. A graph's targets can be joined only there."""
        raw = [micro.batch for micro in self._batches]
        try:
            with _without_draws():
                again = [pair_of(self._trainer, copied(batch)) for batch in raw]
        except Exception:
            return []
        return raw if nested.fingerprint(again) == nested.fingerprint(self._pairs) else []

    def _outputs(self, pair: Pair) -> tuple[list[Tensor], float]:
        with self._buffers_kept():
            output, loss = self._forward(pair)
        return [tensor.detach() for tensor in tensors(output) if tensor.ndim and tensor.requires_grad], loss.item()


def _holds(whole: list[Tensor], parts: tuple[list[Tensor], ...], tolerance: float) -> bool:
    """Whether the output of joined batches is made of the outputs of each."""

    def close(first: Tensor, second: Tensor, tolerance: float) -> bool:
        first, second = (tensor.cpu().nan_to_num(0, 0, 0).double() for tensor in (first, second))
        return first.shape == second.shape and bool((first - second).norm() <= tolerance * second.norm())

    def holds(joined: Tensor, pieces: tuple[Tensor, ...]) -> bool:
        if joined.numel() != sum(piece.numel() for piece in pieces):
            return False
        for axis in range(joined.ndim):
            fits = len({piece.shape[:axis] + piece.shape[axis + 1 :] for piece in pieces}) == 1
            if fits and close(joined, torch.cat(pieces, axis), tolerance):
                return True
        # Packed or flattened outputs interleave their samples.
        values = torch.cat([piece.flatten() for piece in pieces])
        return close(joined.flatten().sort().values, values.sort().values, tolerance / 10)

    if not whole:
        return not any(parts)
    if len(whole) == sum(map(len, parts)):
        # There is one tensor per sample.
        return all(close(a, b, tolerance) for a, b in zip(whole, [t for part in parts for t in part], strict=True))
    if any(len(part) != len(whole) for part in parts):
        return False
    # An output such as a learnt scale is the same for every batch.
    varying = [(joined, p) for joined, *p in zip(whole, *parts, strict=True) if not all(map(joined.equal, p))]
    return bool(varying) and all(holds(joined, tuple(pieces)) for joined, pieces in varying)


@contextmanager
def _without_draws() -> Iterator[None]:
    """Collating or preparing that draws random numbers would give the large batch other values."""
    before = rng.host_states()
    yield
    if rng.host_states() != before:
        raise _Impossible("the batches are made with random numbers")


def _memory_limit(device: torch.device) -> AbstractContextManager[Any]:
    """A GPU that runs out of memory raises, but a host kills the process. So give up before that."""
    if device.type != "cpu":
        return nullcontext()
    left, seen = psutil.virtual_memory().available / 3, set()

    def count(tensor: Tensor) -> Tensor:
        nonlocal left
        if tensor.layout == torch.strided and (storage := tensor.untyped_storage()).data_ptr() not in seen:
            seen.add(storage.data_ptr())
            left -= storage.nbytes()
            if left < 0:
                raise _Impossible(_TOO_LARGE)
        return tensor.detach()

    return torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor)
