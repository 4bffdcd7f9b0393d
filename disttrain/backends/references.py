"""What an optimizer knows of single parameters beside its groups: their attributes, and tables by parameter or id."""

import copy
from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

_DEEPEST = 3


def attributes_of(parameter: Tensor) -> dict[str, Any]:
    """Those that a script may have set, such as `lr_scale`, and not those of a backend."""
    found = vars(parameter).items()
    return {key: value for key, value in found if not key.startswith(("_", "ds_")) and not callable(value)}


def settings_of(optimizer: Optimizer, parameter: Tensor) -> dict[str, Any]:
    """The choices that an optimizer has noted in a parameter's state, such as `use_muon`."""
    return {key: value for key, value in optimizer.state.get(parameter, {}).items() if isinstance(value, (bool, str))}


def tells_parameters_apart(optimizer: Optimizer) -> bool:
    """Whether it may treat one parameter unlike another of the same group."""
    held = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    if any(attributes_of(parameter) or settings_of(optimizer, parameter) for parameter in held):
        return True
    stand_ins = {id(parameter): Tensor() for parameter in held}
    return any(_redirected(table[key], stand_ins) is not table[key] for table, key in _entries(optimizer))


def redirect(optimizer: Optimizer, replacements: Mapping[int, Tensor]) -> None:
    """Make its tables name other tensors, which are given by the ids of those that they replace."""
    for table, key in _entries(optimizer):
        table[key] = _redirected(table[key], replacements)


def _entries(optimizer: Optimizer) -> list[tuple[dict[str, Any], str]]:
    tables = [vars(optimizer), *optimizer.param_groups]
    return [(table, key) for table in tables for key in table if key not in ("param_groups", "state", "params")]


def _redirected(value: Any, replacements: Mapping[int, Tensor], depth: int = 0) -> Any:
    """`value` itself, if it names none of them."""
    if isinstance(value, Tensor):
        return replacements.get(id(value), value)
    if type(value) is int:
        return id(replacements[value]) if value in replacements else value
    if depth == _DEEPEST or not (isinstance(value, dict) or type(value) in (list, tuple, set, frozenset)):
        return value
    before = [part for pair in value.items() for part in pair] if isinstance(value, dict) else list(value)
    after = [_redirected(part, replacements, depth + 1) for part in before]
    if all(new is old for new, old in zip(after, before, strict=True)):
        return value
    if not isinstance(value, dict):
        return type(value)(after)
    table = copy.copy(value)
    table.clear()
    table.update(zip(after[::2], after[1::2], strict=True))
    return table
