"""A causal language model's loss, computed without ever holding all of its logits."""

import functools
from collections.abc import Mapping
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import FunctionCtx
from torch.utils.checkpoint import checkpoint

from disttrain.compat.torch_internals import forward_hooks, uncompiled
from disttrain.errors import ConfigurationError, require_count
from disttrain.models.pretrained import generating_part, predicts_the_next_token

Model = TypeVar("Model", bound=nn.Module)

_IGNORED = -100
# The made-up logits have this many positions, and values so large that a cap on them shows.
_POSITIONS, _LARGEST = 3, 64
_LEAVE_IT_OUT = "Leave chunked_loss out for this model."


def chunked_loss(model: Model, *, max_logits: int = 2**23) -> Model:
    """Have a causal language model apply its head only where there is a label, and to a few positions at a time.

    The loss and its gradient stay the same, and the logits' memory no longer grows with the tokens. A call with
    `labels` then returns no logits. Any other call, such as those of `generate`, is unchanged. A model that scales or
    caps its logits, or adds another term to its loss, is refused at its first pass.

    Args:
        model: One of Transformers or peft, after any resizing and adapters and before the trainer. It is returned.
        max_logits: How many logits exist at a time.

    Example:
        from transformers import GPT2Config, GPT2LMHeadModel

        gpt = disttrain.chunked_loss(GPT2LMHeadModel(GPT2Config(n_embd=8, n_layer=1, n_head=1)))
        tuner = create_supervised_trainer(gpt, torch.optim.AdamW(gpt.parameters()))
    """
    require_count("max_logits", max_logits)
    if not predicts_the_next_token(model):
        raise ConfigurationError(
            f"chunked_loss takes a causal language model of Transformers or peft, but got a {type(model).__name__}."
        )
    if has_chunked_loss(model):
        return model
    head = generating_part(model).get_output_embeddings()
    # peft's `modules_to_save` holds the head beside its copies, and calls one of them.
    layers = [] if head is None else [module for module in head.modules() if type(module) is nn.Linear]
    if not layers or any(hasattr(module, "get_base_layer") for module in head.modules()):
        raise ConfigurationError(
            "chunked_loss needs a head that is a plain nn.Linear. Name the head in modules_to_save, and not among an "
            "adapter's targets or its trainable tokens."
        )
    hooks = _Hooks(max_logits)
    uncompiled(model).register_forward_pre_hook(hooks.take_labels, with_kwargs=True)
    uncompiled(model).register_forward_hook(hooks.give_loss, always_call=True)
    for layer in layers:
        layer.register_forward_pre_hook(hooks.take_hidden_states)
        layer.register_forward_hook(hooks.compute_loss, prepend=True)
    return model


def has_chunked_loss(model: object) -> bool:
    hooks = forward_hooks(uncompiled(model)).values() if isinstance(model, nn.Module) else ()
    return any(isinstance(getattr(hook, "__self__", None), _Hooks) for hook in hooks)


class _Hooks:
    """The loss is computed inside the head's own call, while any backend has gathered its weight.

    The model goes on with made-up logits and labels. What it makes of those shows in every pass whether its own loss is
    the plain cross-entropy. The real loss's gradient passes through the same logits, as the backends expect.
    """

    def __init__(self, max_logits: int) -> None:
        self._max_logits = max_logits
        self._forget()

    def _forget(self) -> None:
        self._labels: Tensor | None = None
        self._hidden: Tensor | None = None
        self._made_up: Tensor | None = None
        self._sum: Tensor | None = None

    @torch.compiler.disable
    def take_labels(self, model: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        self._labels = kwargs.get("labels")
        if self._labels is None:
            return None
        if kwargs.get("shift_labels") is not None:
            raise ConfigurationError("chunked_loss shifts the labels itself. Leave shift_labels out of the batch.")
        return args, kwargs | {"labels": torch.arange(_POSITIONS, device=self._labels.device)[None]}

    @torch.compiler.disable
    def take_hidden_states(self, head: nn.Module, args: tuple[Tensor]) -> tuple[Tensor] | None:
        if self._labels is None:
            return None
        if args[0].shape[:-1] != self._labels.shape or self._labels.ndim != 2:
            raise ConfigurationError(f"The model's head does not get one position for each label. {_LEAVE_IT_OUT}")
        self._hidden = args[0]
        return (args[0][:1, :0],)

    @torch.compiler.disable
    def compute_loss(self, head: nn.Linear, args: Any, output: Tensor) -> Tensor | None:
        if self._labels is None or self._hidden is None:
            return None
        labels = self._labels[:, 1:].to(output.device)
        rows, columns = (labels != _IGNORED).nonzero(as_tuple=True)
        # The output has the type that autocast has chosen.
        hidden, weight = self._hidden[rows, columns].to(output.dtype), head.weight.to(output.dtype)
        bias = None if head.bias is None else head.bias.to(output.dtype)
        with torch.autocast(output.device.type, enabled=False):
            total = _summed_loss(hidden, weight, bias, labels[rows, columns], max(1, self._max_logits // len(weight)))
        self._hidden, self._sum, self._count = None, total.detach(), len(rows)
        self._made_up = _made_up_logits(len(weight), output.device)
        # A NaN in the sum must not be taken for a change that the model has made.
        return self._made_up + _Zero.apply(total)

    @torch.compiler.disable
    def give_loss(self, model: nn.Module, args: Any, output: Any) -> Any:
        labels, made_up, total = self._labels, self._made_up, self._sum
        self._forget()
        if labels is None or output is None:
            return None
        if made_up is None or total is None or not isinstance(output, Mapping):
            raise ConfigurationError(f"The model does not call its head, or returns no dict. {_LEAVE_IT_OUT}")
        logits = output["logits"]
        if logits.shape != made_up.shape or not torch.equal(logits.float(), made_up):
            raise ConfigurationError(f"The model scales or caps its logits after its head. {_LEAVE_IT_OUT}")
        expected = F.cross_entropy(made_up[0, :-1], torch.arange(1, _POSITIONS, device=made_up.device))
        if not torch.isclose(output["loss"].float(), expected, rtol=1e-5, atol=0):
            raise ConfigurationError(
                f"The model's own loss is more than the cross-entropy of the next token. {_LEAVE_IT_OUT}"
            )
        loss = (total + (logits[0, 0, 0] - made_up[0, 0, 0]).float()) / self._count
        return type(output)(**{name: value for name, value in output.items() if name != "logits"} | {"loss": loss})


class _Zero(torch.autograd.Function):
    """Zero, with the gradient of the identity."""

    @staticmethod
    def forward(context: Any, value: Tensor) -> Tensor:
        return torch.zeros_like(value)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return gradient


@functools.lru_cache(4)
def _made_up_logits(classes: int, device: torch.device) -> Tensor:
    """Whole numbers, which 16 bits hold exactly. The labels' are the largest, so that an added term shows."""
    logits = -(torch.arange(_POSITIONS * classes, device=device) % _LARGEST).view(_POSITIONS, classes).float()
    logits[:, :_POSITIONS] = 0
    return logits[None]


def _summed_loss(hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, rows: int) -> Tensor:
    def of_chunk(states: Tensor, targets: Tensor) -> Tensor:
        logits = F.linear(states, weight, bias)
        return F.cross_entropy(logits.to(torch.promote_types(logits.dtype, torch.float32)), targets, reduction="sum")

    if len(labels) <= rows:
        return of_chunk(hidden, labels)
    # torch's own function needs no second product, but rounds its result to the inputs' type.
    if hasattr(F, "linear_cross_entropy") and hidden.itemsize >= 4:
        options = nn.LinearCrossEntropyOptions(batch_chunk_size=rows, chunking_method=None, acc_policy="compact")
        total = F.linear_cross_entropy(hidden, weight, labels, linear_bias=bias, reduction="sum", options=options)
        if isinstance(total.grad_fn, FunctionCtx):
            # The head's gradient is a hidden output, for which autograd would make as many zeros at the peak.
            total.grad_fn.set_materialize_grads(False)
        return total
    chunks = zip(hidden.split(rows), labels.split(rows), strict=True)
    return torch.stack([checkpoint(of_chunk, *chunk, use_reentrant=False) for chunk in chunks]).sum()
