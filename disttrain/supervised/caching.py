"""The passes for `global_loss`, by gradient caching (Gao et al., 2021).

Each batch first runs forward without a graph. The real passes follow: the first of them computes the loss on all
ranks' outputs, and its backward pass leaves the gradient of each later batch's outputs. Those batches then start
their own backward passes from that. A rank with one batch needs no first pass.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from disttrain import graphs, nested
from disttrain.backends.precision import computes_in_16_bits
from disttrain.data import MicroBatch, Window
from disttrain.engine import Loop
from disttrain.errors import ConfigurationError
from disttrain.events import Events
from disttrain.losses import global_checks
from disttrain.losses.joining import Joiner
from disttrain.losses.terms import TOTAL
from disttrain.runtime import comm, rng
from disttrain.runtime.devices import read_together
from disttrain.runtime.gathering import gather_nested
from disttrain.supervised.passes import Passes, PassObserver

# Without a graph, torch takes other kernels for some layers, which round differently.
_TOLERANCE, _TOLERANCE_IN_16_BITS = 1e-4, 3e-2
_NOT_REPEATED = (
    "global_loss runs each batch forward twice, but the outputs of the two passes differ, so the update would be "
    "wrong. The model draws from a generator of its own, or keeps state outside its buffers, or a handler edits "
    "y_pred. Draw from torch's global generator, and keep state in buffers; or use no accumulation. To go on "
    'regardless, pass skip_checks=["second_pass"].'
)
_NOT_ONE_VALUE = (
    "global_loss passes {path} once, since it has no dimension, but it differs between the batches. Return one value "
    "per sample instead, and take their mean in the loss."
)


class _Batch(NamedTuple):
    position: int
    samples: int
    y_pred: Any
    y: Any
    places: list[int] | None


class CachingPasses(Passes):
    """Every batch's loss has the value of the global one, and the gradient that its weight makes right."""

    def run(self, loop: Loop, window: Window, observer: PassObserver) -> None:
        self._seed = loop.seeds.of_event(loop.state, Events.LOSS_COMPUTED)
        # By index in the window, this rank's real batches after the first pass.
        self._batches: dict[int, _Batch] = {}
        # Errors on the device, each with the message that it deserves if it is too large.
        self._errors: list[tuple[Tensor, str]] = []
        self._is_used: list[bool] = []
        self._looks = self._is_first_update and window.global_batches > 1 and self._checks.wants("loss")
        self._warning: str | None = None
        if len(window.local_batches) > 1:
            self._first_pass(loop, window)
        try:
            super().run(loop, window, observer)
        finally:
            self._batches = {}

    def _first_pass(self, loop: Loop, window: Window) -> None:
        backend = self.backend
        with torch.no_grad():
            for index, waiting in enumerate(window.local_batches):
                loop.seeds.seed_batch(loop.state, waiting, window)
                # The model may write to its input, and off a device it is given the window's own.
                x = nested.map_all_tensors(Tensor.clone, waiting.x) if backend.device.type == "cpu" else waiting.x
                with self.running(waiting):
                    micro = self._objective.forward(backend, dataclasses.replace(waiting, x=x))
                    self._power_iteration.rewind()
                if not micro.is_filler:
                    # A view, such as a sequence's first token, would keep all of its tensor in memory.
                    y_pred = nested.map_all_tensors(_as_leaf, micro.y_pred)
                    self._batches[index] = _Batch(micro.position, micro.samples, y_pred, micro.y, micro.places)
        backend.inventory.restore_buffers(self._buffers_before)
        backend.reshard()

    def _terms(self, index: int, micro: MicroBatch) -> dict[str, Tensor]:
        outputs = _tensors_of(micro.y_pred)
        cached = _tensors_of(self._batches[index].y_pred) if index in self._batches else None
        if cached is not None and self._checks.wants("second_pass"):
            self._errors.append((_distance(outputs, cached), _NOT_REPEATED))
        if index == 0:
            return self._of_all_batches(micro)
        gradients: list[Tensor | None]
        if cached is None:
            gradients = self._zeros_for(outputs)
        else:
            # The first backward pass was scaled by the backend and by its weight.
            gradients = [None if leaf.grad is None else leaf.grad / (self._scale * micro.weight) for leaf in cached]
            del self._batches[index]
        return self._values | {TOTAL: _with_gradients(self._values[TOTAL], outputs, gradients)}

    def _of_all_batches(self, micro: MicroBatch) -> dict[str, Tensor]:
        own = [batch for index, batch in self._batches.items() if index]
        if not micro.is_filler:
            own.insert(0, _Batch(micro.position, micro.samples, micro.y_pred, micro.y, micro.places))
        everyone = gather_nested("join the global batch", [tuple(batch) for batch in own], self.backend.device)
        # Each rank with a batch adds an equal share of the gradient of what the loss reads beside the outputs.
        sharers = sum(1 for batches in everyone if batches)
        if own:
            steeper = nested.map_all_tensors(lambda tensor: _scaled_gradient(tensor, sharers), micro.y_pred)
            own[0] = own[0]._replace(y_pred=steeper)
        others = [
            _Batch(*batch) for rank, batches in enumerate(everyone) if rank != comm.world.rank for batch in batches
        ]
        if not own:
            # A filler's passes must reach the parameters that real ones reach, which only a graph can tell.
            others[0] = others[0]._replace(y_pred=nested.map_all_tensors(_as_leaf, others[0].y_pred))
        first_of_loss = graphs.next_operation_number()
        terms = self._loss_of(sorted(own + others, key=lambda batch: batch.position), micro)
        loss = terms[TOTAL]
        if self._looks and own and not self._warning:
            outputs = _tensors_of(own[0].y_pred)
            self._warning = global_checks.stray_activation(loss, outputs, micro.samples, first_of_loss)
        self._values = {name: term.detach() for name, term in terms.items()}
        if len(own) < self._length:
            self._is_used = _are_behind(loss, _tensors_of((own or others)[0].y_pred))
        if not own:
            outputs = _tensors_of(micro.y_pred)
            return terms | {TOTAL: loss + _with_gradients(torch.zeros_like(loss), outputs, self._zeros_for(outputs))}
        if loss.requires_grad:
            loss.register_hook(self._note_scale)
        return terms | {TOTAL: _scaled_gradient(loss, 1 / (micro.weight * sharers))}

    def _loss_of(self, batches: list[_Batch], micro: MicroBatch) -> dict[str, Tensor]:
        joiner = Joiner([batch.samples for batch in batches], _places_in(batches))
        y_pred = joiner.join([batch.y_pred for batch in batches], "y_pred")
        if self._looks:
            self._warning = global_checks.shared_rows(joiner.rows)
        y = joiner.join([batch.y for batch in batches], "y")
        for path, values in joiner.single_values:
            stacked = torch.stack([value.to(self.backend.device) for value in values])
            self._errors.append(
                (_distance([stacked], [stacked[:1].expand_as(stacked)]), _NOT_ONE_VALUE.format(path=path))
            )
        # The loss may draw, for example negatives, and must draw the same on every rank and layout.
        rng.seed_all(self._seed, self.backend.device)
        with self.norms.apart():
            return self._objective.terms(self.backend, dataclasses.replace(micro, y_pred=y_pred, y=y))

    def _note_scale(self, gradient: Tensor) -> None:
        self._scale = gradient.detach()

    def _zeros_for(self, outputs: list[Tensor]) -> list[Tensor | None]:
        is_used = self._is_used if len(self._is_used) == len(outputs) else [True] * len(outputs)
        return [torch.zeros_like(output) if used else None for output, used in zip(outputs, is_used, strict=True)]

    def begin(self, window: Window) -> None:
        super().begin(window)
        self._length = len(window.local_batches)

    def end(self) -> None:
        super().end()
        errors, self._errors = self._errors, []
        is_coarse = computes_in_16_bits(self.backend.model, self.backend.low_dtype)
        found = zip(read_together([error for error, _ in errors]), (message for _, message in errors), strict=True)
        # NaN is no difference. It is left to the guard, which names its cause.
        limit = _TOLERANCE_IN_16_BITS if is_coarse else _TOLERANCE
        complaint = next((message for error, message in found if error > limit), None)
        complaints, warnings = zip(
            *comm.gather_objects("compare the two passes", (complaint, self._warning)), strict=True
        )
        if complaint := next(filter(None, complaints), None):
            self.discard(overflow=False)
            raise ConfigurationError(complaint)
        if warning := next(filter(None, warnings), None):
            self._checks.tell("loss", warning)


def _places_in(batches: list[_Batch]) -> list[int] | None:
    """Under `balanced`, where each row stands in the data's order."""
    if batches[0].places is None:
        return None
    if any(len(batch.places or ()) != batch.samples for batch in batches):
        raise ConfigurationError(
            "global_loss gets the samples in the data's order, which cannot be restored under balanced if the collate "
            "function drops or multiplies samples. Do that in the data set, or leave balanced out."
        )
    return [place for batch in batches for place in batch.places or ()]


def _tensors_of(value: Any) -> list[Tensor]:
    """In the order of `map_all_tensors`."""
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    nested.map_all_tensors(note, value)
    return found


def _can_have_gradient(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _as_leaf(tensor: Tensor) -> Tensor:
    return tensor.detach().clone().requires_grad_(_can_have_gradient(tensor))


def _are_behind(loss: Tensor, tensors: list[Tensor]) -> list[bool]:
    behind = graphs.readers(loss)
    return [tensor.requires_grad and get_gradient_edge(tensor).node in behind for tensor in tensors]


@torch.no_grad()
def _distance(found: list[Tensor], expected: list[Tensor]) -> Tensor:
    """The largest relative one between two lists of tensors. Equal infinities, as of a mask, count as zeros."""
    if [tensor.shape for tensor in found] != [tensor.shape for tensor in expected]:
        return torch.tensor(math.inf)
    errors = []
    for first, second in zip(found, expected, strict=True):
        first, second = (
            t.to(torch.promote_types(t.dtype, torch.float32)).nan_to_num(math.nan, 0, 0) for t in (first, second)
        )
        errors.append(((first - second).norm() / second.norm().clamp(min=1e-30)).float())
    return torch.stack([error.to(errors[0].device) for error in errors]).max() if errors else torch.tensor(0.0)


class _ScaledGradient(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: Tensor, factor: float) -> Tensor:
        context.factor = factor
        return tensor.clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient * context.factor, None


def _scaled_gradient(tensor: Tensor, factor: float) -> Tensor:
    return _ScaledGradient.apply(tensor, factor) if tensor.requires_grad else tensor


class _GivenGradients(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, value: Tensor, gradients: list[Tensor], *outputs: Tensor) -> Tensor:
        context.gradients = gradients
        return value.clone()

    @staticmethod
    def backward(context: Any, factor: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *(gradient * factor for gradient in context.gradients)


def _with_gradients(value: Tensor, outputs: list[Tensor], gradients: list[Tensor | None]) -> Tensor:
    """`value`, as if it had these gradients. If the outputs are not those of the first pass, the guard will raise."""
    if len(outputs) != len(gradients):
        gradients = [torch.zeros_like(output) for output in outputs]
    pairs = [
        (output, gradient if gradient.shape == output.shape else torch.zeros_like(output))
        for output, gradient in zip(outputs, gradients, strict=True)
        if gradient is not None and output.requires_grad
    ]
    return _GivenGradients.apply(value, [gradient for _, gradient in pairs], *(output for output, _ in pairs))
