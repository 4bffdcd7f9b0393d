"""A window through plain PyTorch, with one loss over all its samples: no weighting, no accumulation, no backend.

If the model treats each sample by itself, the window runs as one large batch. If not, each batch runs as the loader
made it, and the outputs are joined.

Nothing here may rely on the trainer's counts of samples or targets, nor on its batch size. They are what is checked.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from typing import Any

import psutil
import torch
from torch import Tensor, nn

from disttrain import graphs, nested
from disttrain.data import MicroBatch
from disttrain.data.batches import call_model
from disttrain.data.sizes import may_be_padding_free
from disttrain.models.batch_norm import BATCH_NORMS
from disttrain.models.pretrained import configs_in, without_cache
from disttrain.models.snapshot import Holder, Snapshot, holders_in_loss, holders_in_model
from disttrain.models.stateful_layers import PowerIteration
from disttrain.runtime import rng
from disttrain.runtime.placement import MovingOperands
from disttrain.supervised.dry_run import dry_run, in_eval_mode
from disttrain.supervised.trainer import Trainer
from disttrain.verify.batches import SampleAxes, Samples, copied, pair_of, possible_axes
from disttrain.verify.determinism import fixed_draws, widened
from disttrain.verify.measure import TOLERANCES
from disttrain.verify.record import DEPENDS_ON_THE_BATCH, RANDOM, Gradient, Request, Sketches
from disttrain.verify.sketch import sketch_all

_TOO_LARGE = "the window does not fit in memory as one batch"

Pair = tuple[Any, Any]


class _Impossible(Exception):
    """The plain check cannot be made on this window. The message says why."""


def plain_gradient(
    trainer: Trainer, batches: list[MicroBatch], loaded: list[Samples | None], precision: str, request: Request
) -> Gradient | str:
    """Return the loss and gradients, or why there are none. Call it before the window's first forward pass.

    `loaded` has each batch's samples, where they are known.
    """
    try:
        with _dry_run(trainer) as buffers:
            return _Plain(trainer, buffers, batches, precision, request.isolates).gradient(
                loaded, request.joins_windows
            )
    except _Impossible as reason:
        return str(reason)
    except (torch.OutOfMemoryError, MemoryError):
        return _TOO_LARGE
    except Exception as error:  # The script's code need not work at another batch size.
        return f"the large batch raised {type(error).__name__}: {str(error).partition(chr(10))[0]}"
    finally:
        trainer.step.parameters.clear_gradients()


def as_one_batch(
    trainer: Trainer, batches: list[MicroBatch], loaded: list[Samples | None], precision: str
) -> Pair | None:
    """Return the input and target of the window as one batch, unless the script's code fails on that."""
    with suppress(Exception), _dry_run(trainer) as buffers:
        return _Plain(trainer, buffers, batches, precision).one_batch(loaded)[0]
    return None


@contextmanager
def _dry_run(trainer: Trainer) -> Iterator[Snapshot]:
    """Run with gradients and leave no trace. It yields a snapshot of the buffers, to restore after each pass.

    Counters and generators go on from pass to pass, so that a model which changes with every call shows that.
    """
    model, loss_fn = trainer.model, trainer.step.objective.loss_fn
    holders = [*holders_in_model(trainer.backend.own_modules().items()), *holders_in_loss(loss_fn, model)]
    buffers = [holder for holder in holders if holder.is_buffer and isinstance(holder.value, dict)]
    for module in (model, loss_fn) if isinstance(loss_fn, nn.Module) else (model,):
        buffers += [Holder(buffer, name) for name, buffer in module.named_buffers() if buffer.layout == torch.strided]
    # A handler may have left the model in eval mode, which the trainer is about to undo.
    trainer.backend.modes.train()
    with dry_run(trainer.backend, holders), torch.enable_grad():
        yield Snapshot(buffers)


class _Plain:
    def __init__(
        self, trainer: Trainer, buffers: Snapshot, batches: list[MicroBatch], precision: str, isolates: bool = False
    ) -> None:
        self._trainer, self._buffers, self._batches, self._isolates = trainer, buffers, batches, isolates
        self._pairs = [(micro.x, micro.y) for micro in batches]
        self._tolerance = TOLERANCES[precision].loss

    def one_batch(self, loaded: list[Samples | None]) -> tuple[Pair, list[tuple[int, ...]]]:
        """Return the window as one batch, and `Gradient.sizes`."""
        if not self._pairs:
            raise _Impossible("the window has no samples")
        if len(self._pairs) == 1:
            return (self._collated(loaded) if self._batches[0].places else None) or self._pairs[0], []
        collated = self._collated(loaded)
        return self._joined() if collated is None else (collated, [])

    def gradient(self, loaded: list[Samples | None], is_one_batch: bool) -> Gradient:
        """Run the window. With `is_one_batch`, the model is meant to see it whole, as under `sync_batchnorm`."""
        pair, sizes = self.one_batch(loaded)
        loss, sketches = self._backward(lambda: self._forward(pair)[1])
        if not math.isfinite(loss):
            raise _Impossible("its loss is not finite")
        self._require_no_draws(pair, loss)
        gradient = Gradient(loss, sketches, sizes)
        # `balanced` promises the update of the plain loader's batches, which it has cut anew.
        if len(self._pairs) > 1 and not is_one_batch and not self._batches[0].places:
            self._follow_the_batches(gradient, pair)
        return gradient

    def _follow_the_batches(self, gradient: Gradient, pair: Pair) -> None:
        """If a sample's output depends on its batch, replace `gradient` with that of the loader's own batches."""
        with self._buffers_kept():
            whole = self._predict(pair)[1]
            large, whole = _differentiable(whole), nested.map_all_tensors(Tensor.detach, whole)
        with self._buffers_kept():
            parts = [_differentiable(y_pred) for y_pred in self._predict_each()]
        if self._isolates and len({self._draws_after(found) for found in (pair, self._pairs[0])}) > 1:
            gradient.doubt = RANDOM
        is_ragged = sum(map(Tensor.numel, large)) != sum(tensor.numel() for part in parts for tensor in part)
        if is_ragged:
            norms = (module for module in self._trainer.model.modules() if isinstance(module, BATCH_NORMS))
            gradient.depends_on_the_batch = any(norm.training for norm in norms) or self._sees_its_padding(pair)
        else:
            gradient.depends_on_the_batch = not _holds(large, tuple(parts), self._tolerance)
        if gradient.depends_on_the_batch:
            try:
                gradient.loss, gradient.sketches = self._backward(lambda: self._loss_of_joined(whole, pair))
            except _Impossible:
                gradient.doubt = DEPENDS_ON_THE_BATCH

    def _predict_each(self) -> Iterator[Any]:
        """Run the batches in turn. Buffers carry over between them, but `spectral_norm` advances once per update."""
        power_iteration = PowerIteration(self._trainer.backend.info.modules)
        power_iteration.begin_window()
        for pair in self._pairs:
            yield self._predict(pair)[1]
            power_iteration.rewind()

    def _loss_of_joined(self, whole: Any, pair: Pair) -> Tensor:
        """Return the loss of the batches' joined outputs, which must have the shapes of the large batch's `whole`."""
        parts = [nested.all_tensors(y_pred) for y_pred in self._predict_each()]
        if any(len(part) != len(nested.all_tensors(whole)) for part in parts):
            raise _Impossible
        columns, samples = zip(*parts, strict=True), [micro.samples for micro in self._batches]
        y_pred = nested.map_all_tensors(lambda like: _joined_like(like, next(columns), samples), whole)
        return self._loss(y_pred, pair)

    def _sees_its_padding(self, pair: Pair) -> bool:
        """Whether the narrowest batch has another loss when it is padded as in the large one."""
        samples = [micro.samples for micro in self._batches]
        sizes = [
            sum(map(Tensor.numel, nested.tensors(found))) / max(n, 1)
            for found, n in zip(self._pairs, samples, strict=True)
        ]
        narrowest = sizes.index(min(sizes))
        rows = slice(sum(samples[:narrowest]), sum(samples[: narrowest + 1]))
        if any(tensor.shape[:1] != (sum(samples),) for tensor in nested.tensors(pair)):
            return False
        with suppress(Exception):  # The script's code need not work on a part of a batch.
            padded = nested.map_all_tensors(lambda tensor: tensor[rows], pair)
            losses = [self._outputs(found)[1] for found in (padded, self._pairs[narrowest])]
            return all(map(math.isfinite, losses)) and not math.isclose(*losses, rel_tol=self._tolerance)
        return False

    def _draws_after(self, pair: Pair) -> bytes:
        self._outputs(pair)
        return rng.host_states()

    def _require_no_draws(self, pair: Pair, loss: float) -> None:
        with self._buffers_kept():
            again = self._forward(pair, seed=0 if self._isolates else 1)[1].item()
        if math.isfinite(loss) and not math.isclose(loss, again, rel_tol=1e-6):
            raise _Impossible(RANDOM)

    def _backward(self, compute: Callable[[], Tensor]) -> tuple[float, Sketches]:
        parameters, scale = self._trainer.step.parameters, self._trainer.backend.loss_scale.value()
        parameters.clear_gradients()
        with self._buffers_kept():
            loss = compute()
            with _gradients_kept(loss):
                with self._computing():
                    (loss * scale).backward()
                sketches = {name: row / scale for name, row in sketch_all(parameters.gradients()).items()}
        return loss.item(), sketches

    def _computing(self) -> AbstractContextManager[Any]:
        return fixed_draws() if self._isolates else nullcontext()

    def _on_the_device(self, value: Any) -> Any:
        """Return a copy, since the model and the loss may write to it."""
        value = nested.to_device(copied(value), self._trainer.backend.device)
        return widened(value) if self._isolates else value

    def _forward(self, pair: Pair, seed: int = 0) -> tuple[Any, Tensor]:
        """Return the model's output, and the loss."""
        output, y_pred = self._predict(pair, seed)
        return output, self._loss(y_pred, pair)

    def _predict(self, pair: Pair, seed: int = 0) -> tuple[Any, Any]:
        trainer = self._trainer
        adapter, device, dtype = trainer.step.objective.adapter, trainer.backend.device, trainer.backend.low_dtype
        x = self._on_the_device(pair[0])
        rng.seed_all(seed, device)
        is_padding_free = may_be_padding_free(x) or may_be_padding_free(self._batches[0].batch)
        with _memory_limit(device), without_cache(configs_in(trainer.model) if is_padding_free else ()):
            with torch.autocast(device.type, dtype) if dtype else nullcontext(), self._computing():
                output = (adapter.model_fn or call_model)(trainer.model, x)
            if dtype:
                output = nested.map_tensors(lambda tensor: tensor.float() if tensor.dtype == dtype else tensor, output)
            return output, adapter.model_transform(output) if adapter.model_transform else output

    def _loss(self, y_pred: Any, pair: Pair) -> Tensor:
        backend, y = self._trainer.backend, self._on_the_device(pair[1])
        with ExitStack() as stack:
            stack.enter_context(_memory_limit(backend.device))
            stack.enter_context(self._computing())
            if backend.device.type != "cpu":
                stack.enter_context(MovingOperands())
            if backend.has_masters:
                stack.enter_context(torch.autocast(backend.device.type, backend.low_dtype))
            loss = self._trainer.loss_fn(y_pred, y)
        return self._total(loss, pair[1]).reshape(())

    def _total(self, loss: Any, y: Any) -> Tensor:
        if not isinstance(loss, Mapping) or "loss" in loss:
            return loss["loss"] if isinstance(loss, Mapping) else loss
        # A term without items is the mean of nothing. The counts are trusted no further than that.
        counter = self._trainer.step.objective.counter
        counts: Any = counter(y, 1) if counter.is_by_term else {}
        terms = {name: torch.as_tensor(term) for name, term in loss.items()}
        return torch.as_tensor(sum(t for name, t in terms.items() if not (counts.get(name) == 0 and t.isnan())))

    @contextmanager
    def _buffers_kept(self) -> Iterator[None]:
        try:
            yield
        finally:
            self._buffers.restore()

    def _collated(self, loaded: list[Samples | None]) -> Pair | None:
        """Return what the loader would give at a larger batch size, unless that is not the window's data."""
        known = [batch for batch in loaded if batch is not None]
        if len(known) < len(loaded):
            return None

        def load(batches: list[Samples], places: list[int] | None = None) -> Pair:
            samples = [sample for batch in batches for sample in batch.copy()]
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
        """Join the batches along the axis of their samples. Also return the numbers of samples that they may have."""
        batches: list[Any] = self._pairs
        prepare: Callable[[Any], Pair] = tuple
        if not possible_axes(batches) and (raw := self._unprepared()):
            batches, prepare = raw, lambda batch: pair_of(self._trainer, copied(batch))
        candidates = possible_axes(batches)
        if not candidates:
            raise _Impossible("the batches cannot be collated again, and their parts have no axis in common")
        model = self._trainer.model
        with in_eval_mode(model, but={module for module in model.modules() if not isinstance(module, BATCH_NORMS)}):
            confirmed = self._confirmed(candidates, batches, prepare)
        for axes in confirmed:
            with suppress(RuntimeError, ValueError):
                return prepare(axes.join(batches)), [axes.sizes for axes in confirmed]
        raise _Impossible("the batches differ in shape, and cannot be collated again as one")

    def _confirmed(
        self, candidates: list[SampleAxes], batches: list[Any], prepare: Callable[[Any], Pair]
    ) -> list[SampleAxes]:
        """Return the candidates along which the model gives each batch's output unchanged. Shapes cannot tell."""
        # Two batches are enough, and a whole window along a wrong axis might fill the memory.
        two = batches[:2]
        if len({axes.sizes for axes in candidates}) > 1:
            # Cut to one shape, so that an axis is not ruled out only because the batches are padded differently.
            for axes in candidates:
                two = [axes.first(batch, min(axes.sizes[:2])) for batch in two]
        outputs, losses = zip(*(self._outputs(prepare(batch)) for batch in two), strict=True)
        self._require_no_draws(prepare(two[0]), losses[0])
        confirmed, joined_losses = [], []
        for axes in candidates:
            with suppress(Exception):  # The script's code may raise anything along a wrong axis.
                output, loss = self._outputs(prepare(axes.join(two)))
                if _holds(output, outputs, self._tolerance):
                    confirmed.append(axes)
                    joined_losses.append(loss)
        # A model that treats each token alone passes on two axes. Then the loss must not care either.
        if not confirmed or max(joined_losses) - min(joined_losses) > self._tolerance * abs(joined_losses[0]):
            raise _Impossible(
                "the batches cannot be collated again, and differ in shape or leave the axis of their samples in doubt"
            )
        return confirmed

    def _unprepared(self) -> list[Any]:
        """Return the batches before `prepare_batch`, if that can be repeated. Only these join a graph's targets."""
        raw = [micro.batch for micro in self._batches]
        try:
            with _without_draws():
                again = [pair_of(self._trainer, copied(batch)) for batch in raw]
        except Exception:  # It draws random numbers, or has taken the batch apart.
            return []
        return raw if nested.fingerprint(again) == nested.fingerprint(self._pairs) else []

    def _outputs(self, pair: Pair) -> tuple[list[Tensor], float]:
        with self._buffers_kept():
            output, loss = self._forward(pair)
        return _differentiable(output), loss.item()


def _differentiable(output: Any) -> list[Tensor]:
    return [tensor.detach() for tensor in nested.tensors(output) if tensor.ndim and tensor.requires_grad]


def _joined_like(like: Tensor, parts: tuple[Tensor, ...], samples: list[int]) -> Tensor:
    for axis in range(min(part.ndim for part in parts)):
        if all(
            part.shape == (*like.shape[:axis], n, *like.shape[axis + 1 :])
            for part, n in zip(parts, samples, strict=True)
        ):
            return torch.cat(parts, axis)
    # An output such as a learnt scale is the same for every batch.
    if all(map(like.equal, parts)):
        return parts[0]
    raise _Impossible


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
def _gradients_kept(loss: Tensor) -> Iterator[None]:
    """Restore the gradients of all that `loss` depends on, since the script may step parameters of its own."""
    before = [(node.variable, node.variable.grad) for node in graphs.readers(loss) if hasattr(node, "variable")]
    for leaf, _ in before:
        leaf.grad = None
    try:
        yield
    finally:
        for leaf, gradient in before:
            leaf.grad = gradient


@contextmanager
def _without_draws() -> Iterator[None]:
    """Raise if the block draws random numbers, since the large batch would then get other values."""
    before = rng.host_states()
    yield
    if rng.host_states() != before:
        raise _Impossible("the batches are made with random numbers")


def _memory_limit(device: torch.device) -> AbstractContextManager[Any]:
    """Give up before the host's memory is full. A GPU would raise, but a host kills the process."""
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
