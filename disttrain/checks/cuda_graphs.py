"""Checks for CUDA graphs, which write each backward pass's gradients to the same memory and so cannot accumulate."""

from typing import Any

from torch import nn

from disttrain.compat import torch_internals
from disttrain.supervised import Trainer

_MODES = ("reduce-overhead", "max-autotune")


def check(trainer: Trainer) -> None:
    if len(trainer.window.local_batches) == 1 or trainer.backend.device.type == "cpu":
        return
    plugin = trainer.accelerator.state.dynamo_plugin
    by_the_config = plugin.backend == "CUDAGRAPHS" or (
        plugin.backend == "INDUCTOR" and (plugin.mode in _MODES or _turns_them_on(plugin.options))
    )
    if by_the_config or any(map(_is_captured, trainer.model.modules())):
        trainer.step.checks.stop(
            "gradients",
            "The model is compiled with CUDA graphs, which overwrite a micro-batch's gradients with the next one's, so "
            'torch fails on accumulating them. Compile with the default mode or "max-autotune-no-cudagraphs", or give '
            "each rank one batch per update.",
        )


def _is_captured(module: nn.Module) -> bool:
    compiled = torch_internals.compiled_call(module) or module
    if (settings := vars(compiled).get("get_compiler_config")) is None:
        return False
    return _turns_them_on(settings()) or torch_internals.compiler_of(module) == "cudagraphs"


def _turns_them_on(options: Any) -> bool:
    return bool(options and options.get("triton.cudagraphs"))
