"""What a Hugging Face folder holds beside the values: its configs, and the keys of its tensors."""

import copy
import json
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from disttrain.backends import state_dicts
from disttrain.backends.model_info import ModelInfo, uncompiled
from disttrain.errors import CheckpointError
from disttrain.models.pretrained import is_peft, is_pretrained
from disttrain.wording import some

CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"


def describe(info: ModelInfo, outlines: Mapping[str, Tensor]) -> dict[str, Any] | None:
    """Plain data: the text of the "files", and the plain name behind each of the "keys". None for any other model."""
    model = uncompiled(info.model)
    if not is_pretrained(model) and not is_peft(model):
        return None
    tensors = {name: torch.empty_like(found, device="meta") for name, found in {**outlines, **info.buffers()}.items()}
    with state_dicts.holding(info, tensors):
        state = model.state_dict()
        files, saved = _of_adapters(model, state) if is_peft(model) else _of_model(model, state)
    # The storages are held, so that their identities last.
    storages = {name: tensor.untyped_storage() for name, tensor in tensors.items()}
    names = {id(storage): name for name, storage in storages.items()}
    keys = {}
    for key, value in saved.items():
        name = names.get(id(value.untyped_storage())) if isinstance(value, Tensor) else None
        if name is None or value.shape != tensors[name].shape:
            raise CheckpointError(
                f"The model computes {key} as it is saved. Use model.save_pretrained(folder, "
                "state_dict=trainer.full_state_dict())."
            )
        keys[key] = name
    trainable = [name for name, parameter in info.parameters().items() if parameter.requires_grad]
    if is_peft(model) and (lost := [name for name in trainable if name not in keys.values()]):
        raise CheckpointError(
            f"peft's files would not hold {some(lost)}, though they train. Name their modules in modules_to_save, or "
            "use export_weights."
        )
    return {"files": files, "keys": keys}


def _of_model(model: Any, state: dict[str, Tensor]) -> tuple[dict[str, str], dict[str, Tensor]]:
    config = copy.deepcopy(model.config)
    # FSDP2 gives the model a class of its own.
    kinds = (kind for kind in type(model).__mro__ if not kind.__module__.startswith("torch."))
    config.architectures = [next(kinds).__name__]
    files = {CONFIG: config.to_json_string()}
    if model.can_generate() and model.generation_config is not None:
        files["generation_config.json"] = model.generation_config.to_json_string()
    # from_pretrained ties these again. A tie of the script's own is written under both names.
    tied = {
        copied
        for copied, source in model.all_tied_weights_keys.items()
        if copied in state and source in state and state[copied].untyped_storage() is state[source].untyped_storage()
    }
    # Private: what from_pretrained computes again, such as sinusoidal positions. That is wrong if they train.
    trainable = {name for name, parameter in model.named_parameters() if parameter.requires_grad}
    computed = set(model._keys_to_ignore_on_save or ()) - trainable
    return files, {key: value for key, value in state.items() if key not in tied | computed}


def _of_adapters(model: Any, state: dict[str, Tensor]) -> tuple[dict[str, str], dict[str, Tensor]]:
    from peft import get_peft_model_state_dict

    name, *others = model.active_adapters
    config = copy.deepcopy(model.peft_config[name])
    if others:
        raise CheckpointError("Several adapters are active, but a folder holds one. Choose it with set_adapter.")
    if config.is_prompt_learning:
        raise CheckpointError(
            "peft runs the model to save a learnt prompt, so this export cannot write one. Use export_weights, load "
            "that file into a plain copy of the model, and call its save_pretrained."
        )
    config.inference_mode = True
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        text = (Path(folder) / ADAPTER_CONFIG).read_text(encoding="utf-8")
    # Left on "auto", peft would ask the Hub whether the vocabulary has grown.
    return {ADAPTER_CONFIG: text}, get_peft_model_state_dict(model, state, name, save_embedding_layers=False)


def with_dtype(config: str, dtype: torch.dtype) -> str:
    """from_pretrained loads in the type that the config names."""

    def mark(section: dict[str, Any]) -> dict[str, Any]:
        return section | {"dtype": name} if "dtype" in section else section

    name = str(dtype).removeprefix("torch.")
    return json.dumps(json.loads(config, object_hook=mark) | {"dtype": name}, indent=2, sort_keys=True) + "\n"
