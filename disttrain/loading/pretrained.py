"""How Transformers and peft name a model's tensors in their files. Neither is imported unless the model uses it."""

import copy
import json
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from disttrain.backends.model_info import plain_name
from disttrain.compat import transformers_internals
from disttrain.models.pretrained import is_pretrained

# peft keeps a layer that it adapts, or that it trains a copy of, under these attributes.
_PEFT_WRAPPER = re.compile(r"(?<=\.)(?:base_layer|token_adapter|original_module|modules_to_save\.[^.]+)\.")


def without_peft(name: str) -> str:
    return _PEFT_WRAPPER.sub("", f".{name}")[1:]


def adapter_prefixes(model: nn.Module) -> tuple[str, ...]:
    """Where the adapters' own parameters are."""
    return tuple(
        f"{plain_name(path)}.{name}.".lstrip(".")
        for path, module in model.named_modules()
        for name in (*getattr(module, "adapter_layer_names", ()), *getattr(module, "other_param_names", ()))
    )


@dataclass
class Conversion:
    """Tensors that Transformers joins or splits as it loads them, such as a layer's experts."""

    model: Any
    converter: Any
    first_name: str
    # Each key in the file, with the converter's pattern that it matched.
    keys: list[tuple[str, str]] = field(default_factory=list)

    def run(self, read: Callable[[str], Tensor]) -> dict[str, Tensor]:
        converter = copy.deepcopy(self.converter)
        for key, pattern in self.keys:
            converter.add_tensor(self.first_name, key, pattern, lambda key=key: read(key))
        results = converter.convert(self.first_name, model=self.model, config=self.model.config)
        return {name: result[0] if isinstance(result, list) else result for name, result in results.items()}


def translate(model: Any, keys: Collection[str], names: Mapping[str, Any]) -> tuple[dict[str, str], list[Conversion]]:
    """The model's name for each key that is only renamed, and the conversions that the others take part in."""
    renamings, converters = transformers_internals.loading_rules(model)
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    renamed, conversions, known = {}, {}, dict(names)
    # In this order, expert 10 comes after expert 9.
    for key in sorted(keys, key=transformers_internals.loading_order):
        name, pattern = transformers_internals.renamed(key, renamings, converters, model.base_model_prefix, known)
        if name not in names and key in names:
            name, pattern = key, None
        if pattern is None or name not in names:
            renamed[key] = name
            continue
        if name not in conversions:
            conversions[name] = Conversion(model, by_pattern[pattern], name)
        conversions[name].keys.append((key, pattern))
    return renamed, list(conversions.values())


def may_be_missing(model: nn.Module, name: str) -> bool:
    return any(re.search(pattern, name) for pattern in transformers_internals.may_be_missing(model))


def may_be_extra(model: nn.Module, name: str) -> bool:
    patterns = transformers_internals.may_be_extra(model)
    if is_pretrained(model):
        # Older releases saved these buffers.
        patterns += [r"rotary_emb\.inv_freq$", r"\bposition_ids$", r"\.(attn|attention)\.(masked_)?bias$"]
    return any(re.search(pattern, name) for pattern in patterns)


def generation_config_for(model: Any, text: str) -> Any:
    """The settings in a generation_config.json, as from_pretrained would take them, under the script's own changes."""
    kind = type(model.generation_config)
    defaults, own = kind.from_model_config(model.config).to_dict(), model.generation_config.to_dict()
    config = kind.from_dict(json.loads(text))
    for name, value in own.items():
        if value != defaults.get(name) and not name.startswith("_"):
            setattr(config, name, getattr(model.generation_config, name))
    return config
