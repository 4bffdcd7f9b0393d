"""Transformers' private names, none of which has a public equivalent. It is imported only for a model of its own."""

from typing import Any

from torch import nn


def block_classes(model: nn.Module) -> Any:
    """The names of the classes that the model calls its blocks, if any."""
    return getattr(model, "_no_split_modules", None)


def keys_not_saved(model: Any) -> set[str]:
    """What `from_pretrained` computes again, such as sinusoidal positions."""
    return set(model._keys_to_ignore_on_save or ())


def may_be_missing(model: nn.Module) -> list[str]:
    """Patterns of the keys whose absence `from_pretrained` does not report."""
    return list(getattr(model, "_keys_to_ignore_on_load_missing", None) or ())


def may_be_extra(model: nn.Module) -> list[str]:
    """Patterns of the keys whose presence `from_pretrained` does not report."""
    return list(getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ())


def commit_of(config: Any) -> str | None:
    """Where earlier releases of Transformers 5 note the revision. Later ones leave only the file in the cache."""
    return getattr(config, "_commit_hash", None)


# The tables by which files name and cut a model's tensors. `from_pretrained` has no public way to load a part of one.


def loading_rules(model: Any) -> tuple[list[Any], list[Any]]:
    """The rules that only rename a file's keys, and those that convert its tensors."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, WeightRenaming

    rules = get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    return renamings, [rule for rule in rules if isinstance(rule, WeightConverter)]


def loading_order(key: str) -> Any:
    """A sort key for the order in which the rules expect a file's keys."""
    from transformers.core_model_loading import dot_natural_key

    return dot_natural_key(key)


def renamed(key: str, *args: Any, **kwargs: Any) -> Any:
    """The model's name for a file's key, and the pattern of the converter that takes it."""
    from transformers.core_model_loading import rename_source_key

    return rename_source_key(key, *args, **kwargs)


def as_saved(model: Any, state: dict[str, Any]) -> dict[str, Any]:
    """The step of `save_pretrained` that turns the model's tensors into those of its files."""
    from transformers.core_model_loading import revert_weight_conversion

    return dict(revert_weight_conversion(model, state))
