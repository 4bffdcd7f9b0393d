"""What a torch function does with a tensor, judged by its name."""

import functools
from collections.abc import Callable
from typing import Any

import torch

# These attributes are tensors that share the values. All others describe the tensor.
_VIEWS = {"data", "T", "mT", "H", "mH", "real", "imag"}
_SIZES = {"shape", "ndim", "size", "dim", "ndimension", "numel", "nelement", "__len__"}
_DESCRIPTIONS = _SIZES | {
    "__dir__", "__format__", "__hash__", "__repr__", "data_ptr", "element_size", "get_device", "is_complex",
    "is_contiguous", "is_floating_point", "is_inference", "is_pinned", "is_shared", "requires_grad_", "retain_grad",
    "storage_offset", "stride", "untyped_storage", "_has_compatible_shallow_copy_type", "_is_view",
}  # fmt: skip
# Torch does not tag these as pointwise.
_ELEMENTWISE = {"clip", "constant", "copy", "fill", "masked_fill", "truediv", "where", "zero", "and", "or", "invert"}
_NOT_IN_PLACE = {"__index__", "__int__", "__invert__", "__iter__"}


def name_of(function: Callable[..., Any]) -> tuple[str, bool]:
    """The name, and whether it is that of an attribute. Setting `x` is called "x="."""
    name = getattr(function, "__name__", "")
    if name in ("__get__", "__set__", "__delete__"):
        descriptor = function.__self__  # type: ignore[attr-defined]
        return getattr(descriptor, "fget", descriptor).__name__ + ("" if name == "__get__" else "="), True
    return name, False


def needs_no_values(name: str, is_attribute: bool) -> bool:
    if is_attribute:
        return name.rstrip("=") not in _VIEWS
    return name in _DESCRIPTIONS or name.startswith("new")


def asks_for_size(name: str) -> bool:
    return name in _SIZES


def is_in_place(name: str) -> bool:
    if name.startswith("__"):
        return name == "__setitem__" or (name.startswith("__i") and name not in _NOT_IN_PLACE)
    return name.endswith("_")


@functools.cache
def is_elementwise(name: str) -> bool:
    stem = name.removeprefix("_foreach_").strip("_")
    # An operator may be in place or reflected, as in __iadd__ and __rsub__.
    stems = [stem, stem[1:]] if name.startswith(("__i", "__r")) else [stem]
    return any(stem in _ELEMENTWISE or _has_pointwise_tag(stem) for stem in stems)


def _has_pointwise_tag(name: str) -> bool:
    # With one argument, max and min reduce.
    if name in ("max", "min") or not hasattr(torch.ops.aten, name):
        return False
    packet = getattr(torch.ops.aten, name)
    return any(
        torch.Tag.pointwise in getattr(packet, overload).tags for overload in getattr(packet, "overloads", list)()
    )
