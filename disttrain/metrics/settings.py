"""Describes a metric or a loss by its class and its arguments, so that a resume can tell it from another."""

import functools
import inspect
from typing import Any

from torch import nn

from disttrain.checkpoint.serialization import TEXT
from disttrain.wording import is_keyword

_MAX_DEPTH = 4


def settings_of(metric: Any) -> dict[str, Any]:
    """Return plain data, with the class first. Call it before the metric has seen data."""
    settings: dict[str, Any] = _describe(metric, 0)
    return settings


def _describe(value: Any, depth: int) -> Any:
    if value is None or type(value) in (bool, int, float):
        return value
    if type(value) is str:
        return value if is_keyword(value) else TEXT
    if type(value) is tuple:
        return [_describe(item, depth + 1) for item in value]
    if isinstance(value, functools.partial):
        keywords = {key: _describe(item, depth + 1) for key, item in value.keywords.items()}
        return {"function": _describe(value.func, depth + 1)} | keywords
    if inspect.isroutine(value) or inspect.isclass(value):
        return str(getattr(value, "__name__", ""))
    packages = {kind.__module__.partition(".")[0] for kind in type(value).__mro__}
    # Asked of the class, since Ignite's metrics answer to every attribute.
    is_ours = hasattr(type(value), "compute_over_ranks")
    if depth >= _MAX_DEPTH or not (is_ours or isinstance(value, nn.Module) or "ignite" in packages):
        return type(value).__name__
    # Another library's private attributes may change while it is used.
    left_out = {"name", "training", *getattr(type(value), "summed", ())}
    left_out.update(name for kind in type(value).__mro__ for name in vars(kind).get("_not_settings", ()))
    members = {key: item for key, item in vars(value).items() if key not in left_out and (is_ours or key[:1] != "_")}
    if isinstance(value, nn.Module):
        # The members count as one value, since a collection of metrics with a further member is another metric.
        members |= dict(value.named_children()) | {"members": " ".join(name for name, _ in value.named_children())}
    return {"class": type(value).__name__} | {key: _describe(item, depth + 1) for key, item in members.items()}
