"""Recognises the models of Transformers and peft, without importing either."""

import sys
from typing import Any

from torch import nn


def is_pretrained(module: nn.Module) -> bool:
    modeling = sys.modules.get("transformers.modeling_utils")
    return modeling is not None and isinstance(module, modeling.PreTrainedModel)


def is_peft(module: nn.Module) -> bool:
    return (peft := sys.modules.get("peft")) is not None and isinstance(module, peft.PeftModel)


def predicts_the_next_token(model: object) -> bool:
    """Whether the first label of each row has no prediction."""
    found = model.modules() if isinstance(model, nn.Module) else ()
    first: Any = next(filter(is_pretrained, found), None)
    return first is not None and first.can_generate() and not first.config.is_encoder_decoder
