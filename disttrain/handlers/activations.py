"""Statistics of the modules' outputs over an update's global batch."""

import functools
import math
import sys
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from disttrain import comm, nested
from disttrain.backends.inventory import plain_name
from disttrain.errors import ConfigurationError
from disttrain.events import Events
from disttrain.handlers.capture import Probe
from disttrain.handlers.selection import Whitelist, choose, path_in, require_module, tag_for
from disttrain.loggers.record import Record
from disttrain.stats.moments import pieces
from disttrain.stats.norms import stored_values
from disttrain.supervised import Trainer

_COLUMNS = ("size", "finite", "zeros", "total", "squares", "largest")


class ActivationStatsHandler(Probe):
    """Logs `activations_<stat>/<module>` for the stats mean, std, max_abs, zero_share and, if any, nonfinite.

        logger.attach(trainer, ActivationStatsHandler(model, whitelist=["attn"]), Events.ITERATION_COMPLETED(every=50))

    It looks at each module's first floating-point output, in the updates that it logs and no others. A compiled
    model runs uncompiled in those.

    Args:
        whitelist: Substrings of module names, or `(name, module) -> bool`. By default, every module that has
            no children or has parameters of its own.
    """

    begins_at = Events.ITERATION_STARTED

    def __init__(self, model: nn.Module, tag: str | None = None, whitelist: Whitelist = None) -> None:
        self.tag, self._model = tag, require_module(model)
        # Of a module and the wrappers around it, the innermost comes last.
        modules = {plain_name(name): module for name, module in model.named_modules()}
        if whitelist is None:
            modules = {name: module for name, module in modules.items() if _does_its_own_work(module)}
        self._modules = {name: modules[name] for name in choose(whitelist, modules, "module")}
        self._rows: dict[str, Tensor] = {}

    def bind(self, trainer: Trainer) -> None:
        if path_in(trainer.backend, self._model) is None:
            raise ConfigurationError(
                "ActivationStatsHandler was given a model that this trainer does not train. Pass the trainer's "
                "model, or one of its modules."
            )

    def begin(self, trainer: Trainer, cleanup: ExitStack) -> None:
        rows: dict[str, Tensor] = {}
        self._rows = rows
        if "torch._dynamo" in sys.modules:
            cleanup.enter_context(torch.compiler.set_stance("force_eager"))  # Compiled code would skip new hooks.
        for name, module in self._modules.items():
            cleanup.enter_context(module.register_forward_hook(functools.partial(_observe, trainer, rows, name)))

    def measure(self, trainer: Trainer) -> Record:
        table = torch.zeros(len(self._modules), len(_COLUMNS), dtype=torch.float64)
        seen = {index: self._rows[name] for index, name in enumerate(self._modules) if name in self._rows}
        if seen:
            table[list(seen)] = torch.stack(list(seen.values())).cpu()
        comm.meet(f"merge the activations of {len(table)} modules")
        sums = comm.reduce_(table[:, :-1].contiguous()).tolist()
        maxima = comm.reduce_(table[:, -1].contiguous(), "MAX").tolist()
        record = Record()
        for name, (size, finite, zeros, total, squares), largest in zip(self._modules, sums, maxima, strict=True):
            stats = {"nonfinite": size - finite} if size > finite else {}
            if finite:
                mean = total / finite
                std = math.sqrt(max(0.0, squares / finite - mean * mean))
                stats |= {"mean": mean, "std": std, "max_abs": largest, "zero_share": zeros / size}
            record.scalars |= {tag_for(self.tag, f"activations_{stat}", name): value for stat, value in stats.items()}
        return record


def _does_its_own_work(module: nn.Module) -> bool:
    return bool(list(module.parameters(recurse=False))) or not list(module.children())


@torch.no_grad()
def _observe(trainer: Trainer, rows: dict[str, Tensor], name: str, module: nn.Module, args: Any, output: Any) -> None:
    micro = trainer.state.micro_batch
    # Once there is a prediction, a forward pass is activation checkpointing's replay, or an evaluation.
    if micro is None or micro.is_filler or micro.y_pred is not None:
        return
    tensor = next((found for found in nested.tensors(output) if found.is_floating_point()), None)
    for piece in () if tensor is None else pieces(stored_values(tensor.detach())):
        finite = piece.isfinite()
        values = (piece.cpu() if piece.is_mps else piece).double().nan_to_num(0.0, 0.0, 0.0)
        counts = (torch.full_like(values[0], piece.numel()), finite.sum(), (piece == 0).sum())
        row = torch.stack([*(n.to(values.device) for n in counts), values.sum(), values @ values, values.abs().max()])
        if name in rows:
            row[:-1] += rows[name][:-1]
            row[-1] = row[-1].maximum(rows[name][-1])
        rows[name] = row
