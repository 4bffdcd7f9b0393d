"""Weights out of a trainer or a checkpoint, as a safetensors file or a Hugging Face folder. No rank holds them all."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor

from disttrain.backends import DistributedModel, state_dicts
from disttrain.checkpoint import frozen_checksums, model_state, pretrained
from disttrain.checkpoint.pieces import AsPublished, LiveTensors, StoredTensors, Tensors, WholeTensors
from disttrain.checkpoint.reading import Stored, find, open_checkpoint
from disttrain.checkpoint.staging import Staging
from disttrain.checkpoint.streaming import write_tensors
from disttrain.checkpoint.weights import average_named, kind_of_weights
from disttrain.errors import CheckpointError, ConfigurationError, require_count, require_flag
from disttrain.models.buffers import is_sparse
from disttrain.paths import GIVEN, location
from disttrain.runtime import comm, private_names, verifying
from disttrain.wording import shown

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
PICKLES = (".bin", ".pt", ".pth", ".ckpt")
_MODEL_FILE = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")


class _Trained(Protocol):
    """What an export needs of a trainer."""

    state: Any
    stateful: dict[str, Any]
    backend: DistributedModel

    def full_state_dict(self) -> dict[str, Tensor]: ...


@private_names.explained()
def export_weights(
    source: _Trained | str | os.PathLike[str],
    file: str | os.PathLike[str],
    *,
    ema: bool | str = False,
    dtype: torch.dtype | str | None = None,
    overwrite: bool = False,
) -> None:
    """Write a safetensors file that the plain model loads strictly. All ranks call this, and rank 0 writes.

    Args:
        source: A trainer, a checkpoint, or a folder of checkpoints, for its newest.
        file: The file to write.
        ema: As for `load_weights`.
        dtype: The type of the floating-point tensors: float32, bfloat16 or float16. Default: the type that the
            model stored each in, before any master weights were made.
        overwrite: Also replace files that are no earlier export of disttrain.

    Example:
        export_weights(trainer, "model.safetensors")
    """
    _check_source("export_weights", source)
    path, dtype, overwrite = location("file", file), _parse_dtype(dtype), require_flag("overwrite", overwrite)
    if verifying.observer is not None:
        return
    comm.expect_all("export_weights")
    staging = Staging(path.parent, [path.name], {})
    with _opened(source, ema) as (found, origin), staging.published(overwrite):
        tensors, keys = _state_dict_of(found, average_named(ema), staging)
        stored = _stored_types(found)
        outlines = {key: _cast(tensors.outlines[name], dtype or stored.get(name)) for key, name in keys.items()}
        write_tensors(staging, path.name, outlines, lambda key: tensors.pieces(keys[key]))
    comm.announce(f"wrote the {kind_of_weights(ema)} of {origin} to {file}")


@private_names.explained()
def export_pretrained(
    source: _Trained | str | os.PathLike[str],
    folder: str | os.PathLike[str],
    *,
    ema: bool | str = False,
    dtype: torch.dtype | str | None = None,
    max_file_bytes: int = 5 * 10**9,
    overwrite: bool = False,
) -> None:
    """Write a folder for `from_pretrained`, or only the adapter of a peft model. All ranks call this; rank 0 writes.

    Args:
        source, ema, dtype, overwrite: As for `export_weights`.
        folder: The folder to write to. An earlier export in it is replaced; other files, such as a tokenizer's, stay.
        max_file_bytes: A larger model is split into several files, with an index.

    Example:
        from transformers import GPT2Config, GPT2LMHeadModel

        gpt = GPT2LMHeadModel(GPT2Config(n_embd=8, n_layer=1, n_head=1))
        tuner = create_supervised_trainer(gpt, torch.optim.AdamW(gpt.parameters()))
        export_pretrained(tuner, "tuned", dtype=torch.bfloat16)
    """
    _check_source("export_pretrained", source)
    path, dtype, overwrite = location("folder", folder), _parse_dtype(dtype), require_flag("overwrite", overwrite)
    require_count("max_file_bytes", max_file_bytes)
    if verifying.observer is not None:
        return
    comm.expect_all("export_pretrained")
    with _opened(source, ema) as (found, origin):
        tensors = StoredTensors(found, average_named(ema)) if isinstance(found, Stored) else LiveTensors(found.backend)
        with comm.failing_together(f"export {origin}", CheckpointError):
            files, keys = _folder_of(found, tensors, origin)
            if dtype is None:
                stored = _stored_types(found)
                tensors.outlines = {
                    name: _cast(outline, stored.get(name)) for name, outline in tensors.outlines.items()
                }
            published = AsPublished(tensors, keys, files.get(pretrained.CONFIG))
            is_adapter = pretrained.ADAPTER_CONFIG in files
            if not is_adapter and (path / pretrained.ADAPTER_CONFIG).exists():
                raise CheckpointError(
                    f"{folder} holds an adapter, which from_pretrained would add. Choose another folder."
                )
        outlines = {key: _cast(outline, dtype) for key, outline in published.outlines.items()}
        shards = {"adapter_model.safetensors": outlines} if is_adapter else _split(outlines, max_file_bytes)
        if not is_adapter:
            largest = max((found for found in outlines.values() if found.is_floating_point()), key=Tensor.numel)
            files[pretrained.CONFIG] = pretrained.with_dtype(files[pretrained.CONFIG], largest.dtype)
        if len(shards) > 1:
            files["model.safetensors.index.json"] = _index_of(shards)
        staging = Staging(path, list(shards), files, lambda name: not is_adapter and _MODEL_FILE.fullmatch(name))
        with staging.published(overwrite):
            for name, members in shards.items():
                write_tensors(staging, name, members, published.pieces)
    comm.announce(f"wrote the {kind_of_weights(ema)} of {origin} to {folder}")


def _check_source(function: str, source: Any) -> None:
    if not isinstance(source, GIVEN) and not hasattr(source, "full_state_dict"):
        raise ConfigurationError(f"{function} takes a trainer or a path, but got a {type(source).__name__}.")


def _parse_dtype(dtype: Any) -> torch.dtype | None:
    names = DTYPES | {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
    if dtype is not None and (name := str(dtype).removeprefix("torch.")) not in names:
        raise ConfigurationError(f"dtype must be one of {', '.join(DTYPES)}, but is {shown(dtype)}.")
    return None if dtype is None else names[name]


def _stored_types(source: Stored | _Trained) -> dict[str, torch.dtype]:
    if isinstance(source, Stored):
        described = source.state.get("model", {})
        types = {name: getattr(torch, kind) for name, kind in described.get("types", {}).items()}
        return _with_aliases(types, described.get("aliases", {}))
    info = source.backend.info
    return _with_aliases(info.stored_types, info.aliases)


def _with_aliases(types: dict[str, torch.dtype], aliases: Mapping[str, str]) -> dict[str, torch.dtype]:
    return types | {alias: types[name] for alias, name in aliases.items() if name in types}


def _cast(outline: Tensor, dtype: torch.dtype | None) -> Tensor:
    return outline.to(dtype) if dtype is not None and outline.is_floating_point() else outline


@contextmanager
def _opened(source: _Trained | str | os.PathLike[str], ema: bool | str) -> Iterator[tuple[Stored | _Trained, str]]:
    """The checkpoint, or the trainer with the chosen weights in its model; and its name for messages."""
    if isinstance(source, GIVEN):
        stored = open_checkpoint(find(location("source", source)), torch.device("cpu"))
        yield stored, str(stored.path)
        return
    with ExitStack() as stack:
        if (average := average_named(ema)) is not None:
            if not hasattr(source.stateful.get(average), "applied"):
                raise ConfigurationError(f"The trainer has no average named {average!r}. Attach an EMAHandler.")
            stack.enter_context(source.stateful[average].applied())
        yield source, f"update {source.state.iteration}"


def _state_dict_of(source: Stored | _Trained, ema: str | None, staging: Staging) -> tuple[Tensors, dict[str, str]]:
    """The tensors, and the name of the one behind each key of the plain model's state dict."""
    tensors: Tensors
    if isinstance(source, Stored):
        frozen_checksums.require_whole(
            source, "Export it as an adapter, with export_pretrained, or export from the trainer."
        )
        tensors, described = StoredTensors(source, ema), source.state["model"]
        if "custom" in described or described["extra"]:
            return _in_memory(staging.on_first_rank(model_state.state_dict_of, source, ema) or {})
        keys, aliases = described["keys"], described["aliases"]
        # An older checkpoint lists the keys that a hook added, but does not hold them.
        present = {*tensors.outlines, *described.get("sparse", {})}
        keys = [key for key in keys if aliases.get(key, key) in present]
    elif state_dicts.saves_in_its_own_way(info := source.backend.info) or info.extra_state():
        # Such a state dict is more than the weights, and a hook may read any of them.
        return _in_memory(source.full_state_dict())
    else:
        tensors, keys, aliases = LiveTensors(source.backend), info.state_keys, info.aliases
    # Strict loading wants a tied weight under each of its names.
    names = {key: aliases.get(key, key) for key in keys}
    for key in [key for key, name in names.items() if name not in tensors.outlines]:
        _announce_left_out(key, is_tensor=True)
        del names[key]
    return tensors, names


def _in_memory(state: Mapping[str, Any]) -> tuple[Tensors, dict[str, str]]:
    dense = {key: value for key, value in state.items() if isinstance(value, Tensor) and not is_sparse(value)}
    for key in [key for key in state if key not in dense]:
        _announce_left_out(key, isinstance(state[key], Tensor))
    tensors = WholeTensors(dense)
    return tensors, {key: key for key in tensors.outlines}


def _announce_left_out(key: str, is_tensor: bool) -> None:
    kind = "dense tensor" if is_tensor else "tensor"
    comm.announce(f"{key} is no {kind}, so safetensors cannot hold it; load the file with strict=False")


def _folder_of(source: Stored | _Trained, tensors: Tensors, origin: str) -> tuple[dict[str, str], dict[str, str]]:
    if isinstance(source, Stored):
        described = source.state["model"].get("pretrained")
    else:
        described = pretrained.describe(source.backend.info, model_state.outlines_of(source.backend))
    if described is None:
        raise CheckpointError(
            f"The model of {origin} has no config of Transformers or peft. Export a .safetensors file."
        )
    if "problem" in described:
        raise CheckpointError(described["problem"])
    if isinstance(source, Stored) and not tensors.outlines.keys() >= set(described["keys"].values()):
        frozen_checksums.require_whole(source, "Export from the trainer.")
    return dict(described["files"]), described["keys"]


def _split(outlines: Mapping[str, Tensor], limit: int) -> dict[str, dict[str, Tensor]]:
    files: list[dict[str, Tensor]] = [{}]
    size = 0
    for key, outline in outlines.items():
        if files[-1] and size + outline.nbytes > limit:
            files.append({})
            size = 0
        files[-1][key], size = outline, size + outline.nbytes
    if len(files) == 1:
        return {"model.safetensors": files[0]}
    return {f"model-{number:05d}-of-{len(files):05d}.safetensors": file for number, file in enumerate(files, 1)}


def _index_of(files: Mapping[str, Mapping[str, Tensor]]) -> str:
    size = sum(outline.nbytes for members in files.values() for outline in members.values())
    places = {key: name for name, members in files.items() for key in members}
    return json.dumps({"metadata": {"total_size": size}, "weight_map": places}, indent=2) + "\n"
