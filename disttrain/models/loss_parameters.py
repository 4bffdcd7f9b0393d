"""The parameters that a loss module owns, such as class centres or a temperature."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from disttrain.errors import RankMismatchError
from disttrain.models.tensors import copy_from_first_rank, sum_gradients
from disttrain.runtime import comm


def move_loss(loss_fn: nn.Module, model: nn.Module | None, device: torch.device) -> None:
    """Move what a loss module owns. It may also hold the model or some of its weights, which the backend places."""
    of_the_model = set() if model is None else {id(part) for part in (*model.modules(), *model.parameters())}

    def move(module: nn.Module) -> None:
        if all(tensor.device == device for tensor in (*module.parameters(), *module.buffers())):
            return
        if of_the_model.isdisjoint(map(id, (*module.modules(), *module.parameters()))):
            module.to(device)
        elif id(module) not in of_the_model:
            for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
                if id(tensor) not in of_the_model and tensor.device != device:
                    tensor.data = tensor.data.to(device)
            for child in module.children():
                move(child)

    move(loss_fn)


class LossParameters:
    """Adds each window's reduced, unscaled gradient to their `.grad`, as a large batch's backward pass would.

    Those that the trainer's optimizers do not hold are left to the script to step and to clear.
    """

    def __init__(self, parameters: Iterable[nn.Parameter] = ()) -> None:
        self.parameters = list(parameters)
        # What `.grad` held before the window; None between updates.
        self._earlier: list[Tensor | None] | None = None

    def start_from_first_rank(self, device: torch.device) -> None:
        shapes = comm.gather_objects("compare the losses", [list(p.shape) for p in self.parameters])
        if any(found != shapes[0] for found in shapes):
            raise RankMismatchError(
                f"The ranks built loss modules with different parameters ({comm.describe_ranks(shapes)}). Build the "
                "same loss on every rank."
            )
        copy_from_first_rank(list(self.parameters), device)

    def begin_window(self) -> None:
        self.discard()
        self._earlier = [parameter.grad for parameter in self.parameters]
        for parameter in self.parameters:
            parameter.grad = None

    @torch.no_grad()
    def end_window(self, loss_scale: float, device: torch.device) -> None:
        assert self._earlier is not None
        trainable = [parameter for parameter in self.parameters if parameter.requires_grad]
        if trainable and comm.world.size > 1:
            sum_gradients(trainable, device)
        for parameter, earlier in zip(self.parameters, self._earlier, strict=True):
            if parameter.grad is None:
                parameter.grad = earlier
                continue
            # Each loss was multiplied by the ranks, since the backends average.
            gradient = parameter.grad / (loss_scale * comm.world.size)
            parameter.grad = gradient if earlier is None else earlier + gradient

    def keep(self) -> None:
        self._earlier = None

    def discard(self) -> None:
        if self._earlier is not None:
            for parameter, earlier in zip(self.parameters, self._earlier, strict=True):
                parameter.grad = earlier
        self._earlier = None
