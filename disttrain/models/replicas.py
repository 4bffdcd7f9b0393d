"""Checks that the tensors which every rank holds whole are still equal on all of them."""

import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from disttrain.runtime import comm
from disttrain.runtime.checks import Checks
from disttrain.runtime.devices import read_together

# The optimizers of all trainers. They may step shards, which differ between ranks by design.
trainers_optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()

_CHUNK = 2**20


def is_due(update: int) -> bool:
    """Early, and then rarely. `update` counts the applied updates of a run from 1."""
    return update in (1, 2, 16, 128) or update % 1024 == 0


@torch.no_grad()
def fingerprint(tensor: Tensor) -> Tensor:
    """An integer sum over the bits, which no order of addition changes."""
    if tensor.layout != torch.strided:
        tensor = tensor.to_sparse().coalesce().values()
    total = torch.zeros((), dtype=torch.int64, device=tensor.device)
    if not tensor.numel():
        return total
    for chunk in tensor.detach().resolve_conj().reshape(-1).split(_CHUNK):
        chunk = chunk.clone(memory_format=torch.contiguous_format)
        words = chunk.view(torch.int16 if chunk.element_size() > 1 else torch.int8).long()
        # Each word is weighted by its position, so that the same change in another row counts as different.
        total = total * 31 + words.mul_(torch.arange(1, len(words) + 1, device=tensor.device)).sum()
    return total


def first_difference(purpose: str, tensors: Mapping[str, Tensor]) -> str | None:
    """The name of a tensor that differs between ranks. All ranks call this, and get the same answer."""
    mine = dict(zip(tensors, read_together([fingerprint(tensor) for tensor in tensors.values()]), strict=True))
    # In the usual case, one number per rank is enough.
    if len({row[0] for row in comm.exchange(purpose, [hash(tuple(mine.values())) % 2**52])}) == 1:
        return None
    everyone = comm.gather_objects(purpose, mine)
    shared = (name for name in everyone[0] if all(name in found for found in everyone))
    return next((name for name in shared if len({found[name] for found in everyone}) > 1), None)


class ReplicaCheck:
    def __init__(self) -> None:
        self._other_optimizers: weakref.WeakKeyDictionary[Optimizer, None] = weakref.WeakKeyDictionary()

    @contextmanager
    def noting_optimizers(self, in_a_pass: Callable[[], bool]) -> Iterator[None]:
        """Note the script's other optimizers. One that steps inside a pass works on that rank's own batch."""

        def note(optimizer: Optimizer, *_: Any) -> None:
            if optimizer not in trainers_optimizers and not in_a_pass():
                self._other_optimizers[optimizer] = None

        self._other_optimizers.clear()
        with register_optimizer_step_post_hook(note):
            yield

    def compare_weights(self, checks: Checks, whole: Mapping[str, Tensor], model: nn.Module) -> None:
        if not checks.wants("replicas"):
            return
        name = first_difference("compare the replicas", {**whole, **self._outside(model)})
        if name in whole:
            checks.tell(
                "replicas",
                f"The ranks hold different values of {name}, so they no longer train one model. Something edits it "
                "on some ranks only, by the rank's own batch, or with the rank's own random numbers. Make the same "
                "edit on every rank, in a handler on Events.STEP_COMPLETED.",
            )
        elif name is not None:
            checks.tell(
                "replicas",
                f"The ranks hold different values of {name}: it is no part of the model, so its gradient is not "
                "reduced. Move it into the model, or into a loss_fn that is a torch.nn.Module.",
            )

    def compare_gradients(self, checks: Checks, parameters: Mapping[str, Tensor]) -> None:
        if not checks.wants("gradients"):
            return
        gradients = {name: p.grad for name, p in parameters.items() if p.grad is not None}
        if name := first_difference("compare the gradients", gradients):
            checks.tell(
                "gradients",
                f"The gradient of {name} differs between the ranks at the step, so a part of it was not reduced. A "
                "handler that calls backward() or edits gradients by the rank's own batch does this. Add the term "
                "to loss_fn instead.",
            )

    def _outside(self, model: nn.Module) -> dict[str, Tensor]:
        inside = set(map(id, model.parameters()))
        found = {}
        for number, optimizer in enumerate(self._other_optimizers, 2):
            held = (parameter for group in optimizer.param_groups for parameter in group["params"])
            for index, p in enumerate(held):
                if id(p) not in inside and type(p) in (nn.Parameter, Tensor) and not p.is_meta:
                    found[f"parameter {index} of optimizer {number} ({type(optimizer).__name__})"] = p
        return found
