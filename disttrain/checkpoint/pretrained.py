"""What a Hugging Face folder holds beside the values: its configs, and the keys of its tensors."""

import copy
import functools
import json
import re
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from disttrain.backends import plain_model
from disttrain.backends.model_info import ModelInfo
from disttrain.checkpoint.weights import names_behind
from disttrain.compat import transformers_internals
from disttrain.compat.torch_internals import uncompiled
from disttrain.errors import CheckpointError
from disttrain.models.pretrained import generating_part, is_peft, is_pretrained
from disttrain.runtime import comm
from disttrain.wording import some

CONFIG, ADAPTER_CONFIG, GENERATION_CONFIG = "config.json", "adapter_config.json", "generation_config.json"
_UP_TO_THE_LAYER = re.compile(r".*?\.\d+\.")


def has_config(info: ModelInfo) -> bool:
    return is_pretrained(uncompiled(info.model)) or is_peft(uncompiled(info.model))


def describe(info: ModelInfo, weights: Mapping[str, Tensor]) -> dict[str, Any]:
    """Return the text of the folder's "files", and the tensor's name for each of its "keys". All ranks call this."""
    model = uncompiled(info.model)
    is_resized = is_peft(model) and comm.broadcast_object("compare the vocabulary", _may_be_resized(model))
    tensors = {name: torch.empty_like(found, device="meta") for name, found in {**weights, **info.buffers()}.items()}
    with plain_model.holding(info, tensors):
        state = model.state_dict()
        files, saved = _of_adapters(model, state, is_resized) if is_peft(model) else _of_model(model, state)
    if (settings := getattr(generating_part(model), "generation_config", None)) is not None:
        files[GENERATION_CONFIG] = settings.to_json_string()
    keys = names_behind(saved, tensors)
    if computed := [key for key in saved if key not in keys]:
        raise CheckpointError(
            f"The model computes {computed[0]} as it is saved. Use model.save_pretrained(folder, "
            "state_dict=trainer.full_state_dict())."
        )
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
    # from_pretrained ties these again. A tie of the script's own is written under both names.
    tied = {
        copied
        for copied, source in model.all_tied_weights_keys.items()
        if copied in state and source in state and state[copied].untyped_storage() is state[source].untyped_storage()
    }
    # from_pretrained computes some tensors again, which is wrong if they train.
    trainable = {name for name, parameter in model.named_parameters() if parameter.requires_grad}
    computed = transformers_internals.keys_not_saved(model) - trainable
    return files, {key: value for key, value in state.items() if key not in tied | computed}


def _may_be_resized(model: Any) -> bool:
    """Whether the vocabulary is not known to be that of the base model's files. The Hub is not asked."""
    config: Any = getattr(model.get_base_model(), "config", None)
    if not getattr(config, "name_or_path", None):
        return False
    revision = transformers_internals.commit_of(config)
    try:
        original, _ = config.get_config_dict(config.name_or_path, revision=revision, local_files_only=True)
        original = type(config).from_dict(original) if original else None
    except (OSError, ValueError, TypeError):
        return True
    return original is None or _vocabulary_of(original) != _vocabulary_of(config)


def _vocabulary_of(config: Any) -> int | None:
    return getattr(config.get_text_config(), "vocab_size", None)


def _of_adapters(model: Any, state: dict[str, Tensor], is_resized: bool) -> tuple[dict[str, str], dict[str, Tensor]]:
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
    # New rows are in no file of the base model. Left on "auto", peft would ask the Hub whether there are any.
    return {ADAPTER_CONFIG: text}, get_peft_model_state_dict(model, state, name, save_embedding_layers=is_resized)


def with_dtype(config: str, dtype: torch.dtype) -> str:
    """Name `dtype` in the config, since from_pretrained loads in that type."""

    def mark(section: dict[str, Any]) -> dict[str, Any]:
        return section | {"dtype": name} if "dtype" in section else section

    name = str(dtype).removeprefix("torch.")
    return json.dumps(json.loads(config, object_hook=mark) | {"dtype": name}, indent=2, sort_keys=True) + "\n"


class PublishedTensors:
    """The tensors under the keys and in the shapes of published files, as other programs expect them.

    Transformers renames some as it loads them, and joins others, such as a layer's experts. Those are split again one
    layer at a time. `meta` and `chunks` give the model's tensors by name, and `keys` is from `describe`.
    """

    def __init__(
        self,
        meta: Mapping[str, Tensor],
        chunks: Callable[[str], Iterator[Tensor]],
        keys: Mapping[str, str],
        config: str | None,
    ) -> None:
        self._meta, self._chunks, self._keys = meta, chunks, keys
        self._model = None if config is None else _empty_model(config)
        ours = {key: meta[name].detach() for key, name in keys.items()}
        self.meta = self._revert(ours)
        key_of = {id(tensor): key for key, tensor in ours.items()}
        self._renamed = {key: key_of[id(found)] for key, found in self.meta.items() if id(found) in key_of}
        layers: dict[str, list[str]] = defaultdict(list)
        for key in sorted(ours.keys() - self._renamed.values()):
            layers[found[0] if (found := _UP_TO_THE_LAYER.match(key)) else ""].append(key)
        # For each key that is computed, the model's keys that it is computed with.
        self._made_from = {
            published: tuple(members)
            for members in layers.values()
            for published in self._revert({key: ours[key] for key in members})
        }
        self._compute = functools.lru_cache(1)(self._compute_layer)

    def _revert(self, state: dict[str, Tensor]) -> dict[str, Tensor]:
        if self._model is None:
            return state
        return transformers_internals.as_saved(self._model, state)

    def _compute_layer(self, keys: tuple[str, ...]) -> dict[str, Tensor]:
        return self._revert({key: self._whole(self._keys[key]) for key in keys})

    def _whole(self, name: str) -> Tensor:
        """Join a tensor's chunks on rank 0's CPU. The other ranks get a meta tensor."""
        meta, done = self._meta[name], 0
        whole = torch.empty(meta.shape, dtype=meta.dtype, device="meta" if comm.world.rank else "cpu")
        for chunk in self._chunks(name):
            whole.view(-1)[done : done + len(chunk)].copy_(chunk)
            done += len(chunk)
        return whole

    def chunks(self, name: str) -> Iterator[Tensor]:
        if name in self._renamed:
            yield from self._chunks(self._keys[self._renamed[name]])
        else:
            yield self._compute(self._made_from[name])[name].reshape(-1)


def _empty_model(config: str) -> Any:
    """Build the model on the meta device. None for a class of the user's own, whose keys stay as they are."""
    import transformers

    settings = json.loads(config)
    kind = getattr(transformers, settings["architectures"][0], None)
    if kind is None or "auto_map" in settings:
        return None
    with torch.device("meta"):
        return kind(kind.config_class.from_dict(settings))
