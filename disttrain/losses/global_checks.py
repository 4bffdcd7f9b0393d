"""Two ways in which a global loss would not see what it would in one large batch."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from disttrain import graphs
from disttrain.compat import torch_internals

_VIEWS = ("View", "Split", "ToCopy", "Alias", "AsStrided", "TBackward", "Narrow", "Slice")
_ACTIVATION = (
    "The global loss uses a value from the model's forward pass that is not in y_pred, such as one that a module or a "
    "hook has kept. That is the value of one batch only. Return it from the model, with a row per sample."
)
_SHARED = (
    "global_loss joins {path} along the samples, since it has as many rows as a batch, but it is the same in every "
    "batch. If it is no value per sample, as prototypes are not, keep it in the loss module, or read it from the model "
    "there."
)


def stray_activation(loss: Tensor, outputs: Sequence[Tensor], samples: int, first_of_loss: int) -> str | None:
    """`outputs` are what the loss got of a batch of `samples`. `first_of_loss` numbers its first operation."""
    entries = {output.grad_fn for output in outputs}
    of_samples = set(graphs.nodes_behind(output for output in outputs if output.ndim))
    for node in graphs.nodes_behind([loss], entries):
        if torch_internals.number_of(node) >= first_of_loss or _shows_a_weight(node):
            continue
        # What comes from the weights alone, such as a penalty, is the same in every batch.
        if node in of_samples or any(shape[:1] == [samples] for shape in torch_internals.result_shapes(node)):
            return _ACTIVATION
    return None


def _shows_a_weight(node: Any) -> bool:
    """Sharded backends make their weights as views and casts, which may have as many rows as a batch."""
    while node.next_functions and any(kind in node.name() for kind in _VIEWS):
        node = node.next_functions[0][0]
    return not node.next_functions


def shared_rows(joined: Sequence[tuple[str, Sequence[Tensor]]]) -> str | None:
    """`joined` has, for each tensor of y_pred, where it lies and what each batch has there. This reads the device."""
    repeated = [(path, found[0]) for path, found in joined if all(torch.equal(found[0], other) for other in found[1:])]
    if len(repeated) == len(joined):
        return None  # The batches themselves are equal.
    # Equal rows are what a layer gives that starts at zero.
    paths = [path for path, rows in repeated if rows.is_floating_point() and not (rows == rows[:1]).all()]
    return _SHARED.format(path=paths[0]) if paths else None
