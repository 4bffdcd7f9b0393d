"""Has every unit gathered wherever a pass needs its weights, and reduced afterwards.

FSDP sees only the tensors that go into a unit's `forward` and come out of it. A script may also hide them in an object,
leave one on a module, edit one in place, call another method, or read a weight from outside. So a unit whose weights
are read from outside is held, which keeps it gathered until the backward pass is over. And the backward pass starts
a unit at whichever of its operations the gradient reaches first.
"""

import bisect
import functools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from disttrain import graphs, nested
from disttrain.backends.fsdp.compat import Unit, is_freed, start_gradient
from disttrain.backends.fsdp.weights import RUN_ON_SHARDS, Finding, Role, Weight, protect_loops_over, weight_behind
from disttrain.backends.usage import Usage
from disttrain.compat import torch_internals
from disttrain.errors import ConfigurationError
from disttrain.models.stateful_layers import has_max_norm


@dataclass
class _Call:
    """One call of a unit, and the numbers of the operations that it recorded."""

    unit: Unit
    start: int
    end: float = math.inf


class FsdpGathering:
    """Gathers and frees the units around the forward pass, the loss and the backward pass."""

    def __init__(self, root: Unit, units: list[Unit], usage: Usage, report: Callable[[str, str], None]) -> None:
        self.report = report
        # Called before a unit gathers its weights to run.
        self.on_call: Callable[[Unit], None] = lambda unit: None
        self.weights: dict[Unit, list[Weight]] = {unit: [] for unit in units}
        self.in_pass = False
        self.in_window = False
        # Whether to compare the gathered weights with the shards. That reads from the device.
        self.looks_for_edits = False
        # What this rank has found. The backend has all ranks stop for it.
        self.findings: set[Finding] = set()
        self._root, self._usage = root, usage
        self._awaits_backward = False
        self._unwatched = False
        # Dicts as ordered sets: all ranks must gather in one order.
        self._held: dict[Unit, None] = {}
        self._read_by_loss: dict[Unit, None] = {}
        self._in_loss = False
        self._calls: list[_Call] = []
        self._running: list[_Call] = []
        self._reached: set[Unit] = set()

    def install(self, model: nn.Module) -> None:
        for unit in self.weights:
            hooks = (self._before_call, self._entered, self._leaving, self._after_call)
            unit.hook(*(torch.compiler.disable(functools.partial(hook, unit)) for hook in hooks))
            self._watch(unit)
        for module in model.modules():
            if isinstance(module, nn.TransformerEncoder):
                module.register_forward_pre_hook(torch.compiler.disable(self._allow_fast_path))

    def _allow_fast_path(self, encoder: Any, _: Any) -> None:
        """Show the encoder plain tensors in its first layer, or it would leave its fast path, which zeroes padding."""
        if not encoder.training and (weight := weight_behind(next(encoder.layers.parameters(), None), Role.SHARD)):
            self._unwatch(weight.unit)

    def _watch(self, unit: Unit, gathered_too: bool = False) -> None:
        if not self._unwatched:
            for weight in self.weights[unit]:
                weight.watch()
                if gathered_too:
                    weight.watch_gathered()

    def _unwatch(self, unit: Unit) -> None:
        if not self._unwatched:
            for weight in self.weights[unit]:
                weight.unwatch()

    @contextmanager
    def unwatched(self) -> Iterator[None]:
        """Give the parameters their plain classes, which FSDP and an optimizer's fused kernels expect."""
        for unit in self.weights:
            self._unwatch(unit)
        before, self._unwatched = self._unwatched, True
        try:
            yield
        finally:
            self._unwatched = before
            for unit in self.weights:
                self._watch(unit)

    # Holding

    def hold(self, unit: Unit) -> None:
        self._held[unit] = None
        if self._in_loss:
            self._read_by_loss[unit] = None
        self._unwatch(unit)
        unit.keep_through_backward(True)
        # The first read may be one without a gradient.
        with torch.set_grad_enabled(self._awaits_backward):
            unit.open()
            self._hook_gradients(unit)
        self._watch(unit)

    def _release(self, but: Unit | None = None) -> None:
        for unit in [unit for unit in self._held if unit is not but]:
            del self._held[unit]
            unit.keep_through_backward(False)
            self._free(unit)

    def _free(self, unit: Unit) -> None:
        self._unwatch(unit)
        unit.free()
        self._watch(unit)

    def reshard(self) -> None:
        if not self._awaits_backward:
            self._release()
        with self.unwatched():
            for unit in self.weights:
                unit.free()

    @contextmanager
    def keeping(self) -> Iterator[None]:
        """Gather each unit only once in the block. Frozen weights stay in memory for the next such block."""
        self.reshard()
        for unit in self.weights:
            unit.keeps = True
        try:
            yield
        finally:
            with self.unwatched():
                for unit in self.weights:
                    unit.stop_keeping()

    def drop_kept(self) -> None:
        self.reshard()
        with self.unwatched():
            for unit in self.weights:
                unit.drop_kept()

    def reset(self) -> None:
        """Start from the shards, whatever a handler or an exception left gathered."""
        self._awaits_backward = self.in_window = False
        self._running.clear()
        for unit in self.weights:
            unit.anchor = None
        self.reshard()

    def shard_changed(self, unit: Unit) -> None:
        unit.note_edit()
        # In a window, handlers skip the ranks that have a filler, and only the others would gather again.
        if not (self.in_window or unit.shards_are_whole()):
            protect_loops_over(self.weights[unit])
            self._free(unit)
            if unit.keeps:
                unit.drop_kept()

    # The forward pass and the loss

    def forward(self, work: Callable[[], Any]) -> Any:
        if torch.is_grad_enabled():
            self._awaits_backward = True
            self._calls.clear()
        with self._pass():
            if not self._awaits_backward:
                self._release(but=self._root)
            self._root.begin_pass()
            # Up front, since ranks may take different branches through the root's own weights.
            self.hold(self._root)
            output = work()
        if not self._awaits_backward:
            # A metric may compute the same loss. It cannot gather, since it skips the ranks that have a filler.
            for unit in self._read_by_loss:
                self.hold(unit)
                self._watch(unit, gathered_too=True)
        return output

    def loss(self, work: Callable[[], Any]) -> Any:
        self._in_loss = True
        try:
            with self._pass():
                return work()
        finally:
            self._in_loss = False
            if not self._awaits_backward:
                self._release()

    @contextmanager
    def _pass(self) -> Iterator[None]:
        outer, self.in_pass = self.in_pass, True
        for unit in self._held:  # Compiled code must see plain, gathered weights.
            self._unwatch(unit)
            self._watch(unit)
        try:
            with _explained():
                yield
            for unit in self._held:
                self._look_for_edits(unit)
        finally:
            self.in_pass = outer
            self._root.end_pass()
            for unit in self._held:
                self._unwatch(unit)
                unit.close()
            for unit in self.weights:
                self._watch(unit, gathered_too=True)

    def _before_call(self, unit: Unit, module: nn.Module, inputs: tuple[Any, ...]) -> None:
        # peft's `generate` passes the root by, so that the root's layers have computed with their shards.
        if not self.in_pass and any(isinstance(item, DTensor) for item in inputs):
            raise ConfigurationError(RUN_ON_SHARDS)
        self.on_call(unit)
        self._unwatch(unit)
        unit.close()
        self._running.append(_Call(unit, torch_internals.next_operation_number()))

    def _entered(self, unit: Unit, *_: Any) -> None:
        self._hook_gradients(unit)
        self._watch(unit)

    def _leaving(self, unit: Unit, *_: Any) -> None:
        self._unwatch(unit)
        self._look_for_edits(unit)

    def _after_call(self, unit: Unit, module: nn.Module, inputs: Any, output: Any) -> None:
        call = self._running.pop() if self._running else None
        if unit.has_failed():
            self._unwatch(unit)
            unit.end_call()
        self._watch(unit, gathered_too=not self.in_pass)
        if not self.in_pass:
            if unit is self._root and not (torch.is_grad_enabled() or self._awaits_backward):
                self.reshard()  # The script's own call. What follows may edit the weights.
            return
        outputs = list(nested.tensors(output))
        if unit is not self._root and (unit in self._held or any(map(is_freed, outputs))):
            self.hold(unit)
        if call is not None and torch.is_grad_enabled():
            call.end = torch_internals.next_operation_number()
            self._calls.append(call)
            for tensor in outputs:
                if tensor.grad_fn is not None:
                    tensor.register_hook(functools.partial(self._notice_double_backward, unit))

    def _notice_double_backward(self, unit: Unit, _: Tensor) -> None:
        # Inside a backward pass, gradients are enabled only by create_graph.
        if not (self._awaits_backward and torch.is_grad_enabled()):
            return
        if not unit.allows_double_backward:
            raise ConfigurationError(
                "FSDP1 cannot differentiate a gradient, as create_graph=True and a gradient penalty ask. "
                "Set fsdp_version: 2, or use DDP."
            )
        # The new graph uses the whole weights at places that no unit's hooks cover.
        self._held[unit] = None
        unit.keep_through_backward(True)
        unit.start_backward()

    def _look_for_edits(self, unit: Unit) -> None:
        if not (self.looks_for_edits and self.in_pass):
            return
        for weight in self.weights[unit]:
            if not has_max_norm(weight.owners[0][0]) and weight.differs_from_gathered():
                message = (
                    f"The model or the loss changes {weight.name} while it runs. Under FSDP that changes only a "
                    "gathered copy, and is lost. Make the change in a handler of STEP_COMPLETED."
                )
                self.findings.add(Finding("weight_edits", message))
                return

    # The backward pass

    def _hook_gradients(self, unit: Unit) -> None:
        """Hook the gathered copies that FSDP computes with, which exist only inside their unit."""
        if not torch.is_grad_enabled():
            return
        for weight in self.weights[unit]:
            gathered = weight.current()
            if "_disttrain_watched" not in vars(gathered) and gathered is not weight.shard and gathered.requires_grad:
                gathered._disttrain_watched = True  # type: ignore[attr-defined]
                gathered.register_hook(functools.partial(self._on_gradient, weight))

    def _on_gradient(self, weight: Weight, gradient: Tensor | None) -> Tensor | None:
        self._reached.add(weight.unit)
        if gradient is not None and weight.gradient_hooks:
            edited = gradient.to(weight.shard.dtype)
            for hook in list(weight.gradient_hooks.values()):
                if (result := hook(edited)) is not None:
                    edited = result
            gradient = edited.to(gradient.dtype)
        self._usage.note(weight.name, gradient)
        return gradient

    @contextmanager
    def backward(self, loss: Tensor) -> Iterator[Tensor]:
        """Yield the loss to run the backward pass from, and afterwards reduce what FSDP left behind."""
        if isinstance(loss, DTensor):
            raise ConfigurationError(
                "The loss is computed from FSDP's shards. Read the weights in the model or in loss_fn, where they "
                "are whole, and not in a handler or in model_transform."
            )
        for unit in self._held:
            if unit.anchor is not None:
                loss, unit.anchor = loss + unit.anchor, None
        self._start_units_in_time(loss)
        self._awaits_backward = False
        self._reached.clear()
        with self.unwatched():
            for unit in self._held:
                unit.close()
            with _explained():
                yield loss
            for unit in self.weights:
                unit.finish_backward(self._root, unit in self._reached)
            for unit in self._held:
                unit.keep_through_backward(False)
            self._held.clear()
        self._calls.clear()

    def _start_units_in_time(self, loss: Tensor) -> None:
        for unit in self._held:  # The root comes first.
            loss.register_hook(unit.start_backward)
        readers = graphs.readers(loss)
        numbers = {node: torch_internals.number_of(node) for node in readers}
        ordered = sorted(readers, key=numbers.__getitem__)
        for call in sorted(self._calls, key=lambda call: call.start):
            if call.unit not in self._held:
                first, last = (bisect.bisect_left(ordered, n, key=numbers.__getitem__) for n in (call.start, call.end))
                for node in ordered[first:last]:
                    if all(numbers[reader] >= call.end for reader in readers[node]):
                        node.register_prehook(call.unit.start_backward)
        # Autograd gives the highest number to the nodes that stand for leaves.
        for node in reversed(ordered):
            if not hasattr(node, "variable"):
                break
            if weight := weight_behind(node.variable, Role.SHARD, Role.REPLACED):
                message = (
                    f"The loss depends on this rank's shard of {weight.name}, and FSDP does not reduce that gradient. "
                    "Read weights in the model or in loss_fn, and pass them to no autograd.Function outside their unit."
                )
                self.findings.add(Finding("gradients", message))
                if not isinstance(weight.shard, DTensor):  # It would corrupt the gradient that FSDP1 keeps there.
                    node.register_prehook(lambda _: (None,))
                elif node.variable is weight.shard:
                    node.register_prehook(functools.partial(start_gradient, weight.shard))

    def look_for_unreduced(self) -> None:
        for unit, weights in self.weights.items():
            if unit.is_unreduced():
                name = next((weight.name for weight in weights if weight.name in self._usage.used), weights[0].name)
                message = (
                    f"The gradient of {name} was not reduced across the ranks, so this update lacks it. Add the "
                    "term to the loss, and leave the backward pass to the trainer."
                )
                self.findings.add(Finding("gradients", message))


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except AssertionError as error:
        if "already has an attribute named" not in str(error):
            raise
        raise ConfigurationError(
            "The model registers a parametrization while it runs, as peft's target_parameters do. FSDP1 then shows it "
            "views in place of parameters. Set fsdp_version: 2."
        ) from error
    except RuntimeError as error:
        if not any(sign in str(error) for sign in ("and DTensor", "storage of size 0", "data is not allocated")):
            raise
        raise ConfigurationError(
            "A weight was used where FSDP had not gathered it: through a view that outlived its unit's `forward`, or "
            "by code that torch cannot intercept. Keep a clone() of it, or choose an fsdp_auto_wrap_policy that puts "
            "the weight and its use in one unit."
        ) from error
