"""Checks that hooks on weights are linear, since each sees one micro-batch's gradient at a time."""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor

from disttrain.compat import torch_internals
from disttrain.runtime import comm, rng
from disttrain.runtime.checks import Checks
from disttrain.supervised import Trainer

Hook = Callable[[Tensor], Tensor | None]

_FACTOR = 2.0**20


def check(trainer: Trainer) -> None:
    """Watch the backward pass that is starting, unless it gives the whole gradient, unscaled."""
    backend, step = trainer.backend, trainer.step
    is_whole = len(trainer.window.local_batches) == 1 and comm.world.size == 1 and backend.precision != "fp16"
    if step.checks.is_on("gradients") and not is_whole:
        step.phase.enter_context(_checking_linearity(step.checks, backend.parameters))


@contextmanager
def _checking_linearity(checks: Checks, parameters: Mapping[str, Tensor]) -> Iterator[None]:
    """Around one backward pass. A hook that only looks at the gradient gets no extra call."""
    nonlinear: set[str] = set()

    def watched(name: str, hook: Hook, gradient: Tensor | None) -> Tensor | None:
        if gradient is None:
            return hook(gradient)  # type: ignore[arg-type]
        version = torch_internals.version_of(gradient)
        result = hook(gradient)
        edits = (result is not None and result is not gradient) or torch_internals.version_of(gradient) != version
        if edits and not gradient.is_sparse and not _is_linear(hook, gradient):
            nonlinear.add(name)
        return result

    with ExitStack() as undo:
        for name, parameter in parameters.items():
            hooks = torch_internals.gradient_hooks(parameter) or {}
            for key, hook in list(hooks.items()):
                if not str(getattr(getattr(hook, "func", hook), "__module__", "")).startswith("disttrain."):
                    hooks[key] = functools.partial(watched, name, hook)
                    undo.callback(_put_back, hooks, key, hook)
        yield
    if nonlinear:
        checks.stop_alone(
            "gradients",
            f"A hook on {min(nonlinear)} changes its gradient in a way that is not linear. It sees each micro-batch's "
            "scaled share, not the sum, so the update depends on the layout. Use max_grad_value, or edit "
            "trainer.gradients in a handler on Events.GRADIENTS_COMPUTED.",
        )


def _put_back(hooks: dict[int, Hook], key: int, hook: Hook) -> None:
    if key in hooks:  # A hook may remove itself.
        hooks[key] = hook


def _is_linear(hook: Hook, like: Tensor) -> bool:
    # Made-up values, so that all ranks come to the same verdict, also one with a filler.
    small = torch.linspace(-1, 2, like.numel(), device=like.device).view(like.shape) / 1024
    results = []
    try:
        with rng.preserved(like.device):
            for probe in (small.clone(), small * _FACTOR):
                result = hook(probe)
                results.append(probe if result is None else result)
        return torch.allclose(results[0] * _FACTOR, results[1], rtol=1e-3, atol=1e-3, equal_nan=True)
    except Exception:
        return True
