"""Recognises the models of Transformers and peft, without importing either."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn


def is_pretrained(module: nn.Module) -> bool:
    modeling = sys.modules.get("transformers.modeling_utils")
    return modeling is not None and isinstance(module, modeling.PreTrainedModel)


def is_peft(module: nn.Module) -> bool:
    return (peft := sys.modules.get("peft")) is not None and isinstance(module, peft.PeftModel)


def predicts_the_next_token(model: object) -> bool:
    """Whether the first label of each row has no prediction."""
    part = generating_part(model) if isinstance(model, nn.Module) else None
    return part is not None and not part.config.is_encoder_decoder


@contextmanager
def without_cache(configs: Iterable[Any]) -> Iterator[None]:
    """Switch off the cache of keys and values. With one, the documents of a padding-free batch attend to each other."""
    caching = [config for config in configs if getattr(config, "use_cache", False)]
    for config in caching:
        config.use_cache = False
    try:
        yield
    finally:
        for config in caching:
            config.use_cache = True


def configs_in(model: nn.Module) -> list[Any]:
    return list({id(module.config): module.config for module in model.modules() if is_pretrained(module)}.values())


def generating_part(model: nn.Module) -> Any:
    """The outermost Transformers model in `model`, if it can generate."""
    first: Any = next(filter(is_pretrained, model.modules()), None)
    return first if first is not None and first.can_generate() else None
