"""Statistics of the modules' outputs over an update's global batch."""

import functools
import math
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from disttrain import nested
from disttrain.backends.model_info import plain_name
from disttrain.errors import ConfigurationError
from disttrain.events import Events
from disttrain.logs import tags
from disttrain.logs.probes.base import Probe
from disttrain.logs.probes.selection import Whitelist, choose, path_in, require_module
from disttrain.logs.record import Record
from disttrain.logs.tags import logged_names, tag_for
from disttrain.runtime import comm, eager
from disttrain.runtime.devices import read_together
from disttrain.shards import whole_shard
from disttrain.shards.moments import Moments, Scanner, merge_moments
from disttrain.shards.norms import stored_values
from disttrain.supervised import Trainer


class ActivationStatsHandler(Probe):
    """Logs `activations_<stat>/<module>` for the stats mean, std, max_abs, zero_share and, if any, nonfinite.

    It looks at each module's first floating-point output, in the updates that it logs and no others. A compiled
    model runs uncompiled in those.

    Args:
        model: The trainer's model, or one of its modules.
        tag: Goes in front of every tag.
        whitelist: Substrings of module names, or `(name, module) -> bool`. By default, every module that has
            no children or has parameters of its own.

    Example:
        logger.attach(trainer, ActivationStatsHandler(model, whitelist=["attn"]), Events.ITERATION_COMPLETED(every=50))
    """

    begins_at = Events.ITERATION_STARTED

    def __init__(self, model: nn.Module, tag: str | None = None, whitelist: Whitelist = None) -> None:
        self.tag, self._model = tag, require_module(model)
        # Of a module and the wrappers around it, the innermost comes last.
        modules = {plain_name(name): module for name, module in model.named_modules()}
        logged = logged_names(modules)
        if whitelist is None:
            modules = {name: module for name, module in modules.items() if _is_layer(module)}
        self._modules = {logged[name]: modules[name] for name in choose(whitelist, modules, "module")}
        self._scanner = Scanner()
        self._moments: dict[str, Moments] = {}
        self._zeros: dict[str, Tensor] = {}

    def bind(self, trainer: Trainer) -> None:
        if path_in(trainer.backend, self._model) is None:
            raise ConfigurationError(
                "ActivationStatsHandler was given a model that this trainer does not train. Pass the trainer's "
                "model, or one of its modules."
            )

    def begin(self, trainer: Trainer, cleanup: ExitStack) -> None:
        self._moments = {name: Moments() for name in self._modules}
        self._zeros = dict.fromkeys(self._modules, torch.tensor(0, device="cpu"))
        cleanup.enter_context(eager.forced())
        for name, module in self._modules.items():
            cleanup.enter_context(module.register_forward_hook(functools.partial(self._observe, trainer, name)))

    def _observe(self, trainer: Trainer, name: str, module: nn.Module, args: Any, output: Any) -> None:
        micro = trainer.state.micro_batch
        # Once there is a prediction, a forward pass is activation checkpointing's replay, or an evaluation.
        if micro is None or micro.is_filler or micro.y_pred is not None or micro.loss is not None:
            return
        if trainer.step.is_repeating:
            return
        tensor = next((found for found in nested.tensors(output) if found.is_floating_point()), None)
        if tensor is None:
            return
        tensor = tensor.detach()
        for part in tensor.unbind() if tensor.is_nested else (tensor,):
            self._scanner.scan([whole_shard(part)], into=self._moments[name])
            self._zeros[name] = self._zeros[name] + (part.numel() - stored_values(part).count_nonzero())

    def measure(self, trainer: Trainer) -> Record:
        self._scanner.finish()
        merged = merge_moments(list(self._moments.values()))
        all_zeros = comm.reduce_(torch.tensor(read_together(list(self._zeros.values())))).tolist()
        record = Record()
        for name, moments, zeros in zip(self._modules, merged, all_zeros, strict=True):
            stats: dict[str, float] = {tags.NONFINITE: moments.nonfinite} if moments.nonfinite else {}
            if moments.count:
                stats["mean"], stats["std"] = moments.mean, math.sqrt(moments.variance(correction=0))
                stats["max_abs"] = max(-moments.minimum, moments.maximum)
                stats["zero_share"] = zeros / (moments.count + moments.nonfinite)
            record.scalars |= {
                tag_for(self.tag, tags.family(tags.ACTIVATIONS, stat), name): value for stat, value in stats.items()
            }
        return record


def _is_layer(module: nn.Module) -> bool:
    """Whether the module is more than a container of others."""
    return bool(list(module.parameters(recurse=False))) or not list(module.children())
