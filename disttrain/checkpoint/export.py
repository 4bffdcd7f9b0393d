"""Writes the weights of a trainer or a checkpoint as a safetensors file or a Hugging Face folder, a chunk at a time."""

import functools
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from disttrain.backends import DistributedModel
from disttrain.checkpoint import frozen_checksums, model_state, pretrained
from disttrain.checkpoint.reading import find, open_checkpoint
from disttrain.checkpoint.source import CHUNK, TensorSource
from disttrain.checkpoint.staging import Staging
from disttrain.checkpoint.weights import SavedWeights, average_named, kind_of_weights
from disttrain.errors import CheckpointError, ConfigurationError, require_count, require_flag
from disttrain.models.buffers import is_sparse
from disttrain.paths import PATH_TYPES, location
from disttrain.runtime import comm, private_names, verifying
from disttrain.shards import Shard, ShardSpec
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


@dataclass
class _Model:
    """What is exported. It looks the same whether it comes from a trainer or from a checkpoint."""

    # For messages.
    origin: str
    # As from `model_state.describe`.
    described: dict[str, Any]
    # The dense weights and buffers by name, on the meta device.
    meta: dict[str, Tensor]
    # Gives rank 0 the values of one of them, flat and in order. All ranks call this.
    chunks: Callable[[str], Iterator[Tensor]]

    def stored_type(self, name: str) -> torch.dtype | None:
        """The type that the script kept a tensor in, if that differs from the one in `meta`."""
        found = self.described.get("types", {}).get(self.described["aliases"].get(name, name))
        return None if found is None else getattr(torch, found)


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
    with _opened(source, ema) as model, staging.published(overwrite):
        advice = "Export it as an adapter, with export_pretrained, or export from the trainer."
        frozen_checksums.require_all_weights(model.origin, model.described, advice)
        if ema and isinstance(source, PATH_TYPES) and model.described.get("custom", {}).get("from_weights"):
            raise CheckpointError(
                f"The model in {model.origin} computes entries of its state dict from the weights, and they were not "
                "computed for the average. Use load_weights(model, ..., ema=True), and save model.state_dict()."
            )
        _write_state_dict(staging, path.name, model, dtype)
    comm.announce(f"wrote the {kind_of_weights(ema)} of {model.origin} to {file}")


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
    with _opened(source, ema) as model:
        with comm.failing_together(f"export {model.origin}", CheckpointError):
            files, keys = _folder_of(model)
            meta = {
                name: _cast(tensor, None if dtype else model.stored_type(name)) for name, tensor in model.meta.items()
            }
            published = pretrained.PublishedTensors(meta, model.chunks, keys, files.get(pretrained.CONFIG))
            is_adapter = pretrained.ADAPTER_CONFIG in files
            if not is_adapter and (path / pretrained.ADAPTER_CONFIG).exists():
                raise CheckpointError(
                    f"{folder} holds an adapter, which from_pretrained would add. Choose another folder."
                )
        tensors = {key: _cast(tensor, dtype) for key, tensor in published.meta.items()}
        shards = {"adapter_model.safetensors": tensors} if is_adapter else _split(tensors, max_file_bytes)
        if not is_adapter:
            largest = max((found for found in tensors.values() if found.is_floating_point()), key=Tensor.numel)
            files[pretrained.CONFIG] = pretrained.with_dtype(files[pretrained.CONFIG], largest.dtype)
        if len(shards) > 1:
            files["model.safetensors.index.json"] = _index_of(shards)
        staging = Staging(path, list(shards), files, lambda name: not is_adapter and _MODEL_FILE.fullmatch(name))
        with staging.published(overwrite):
            for name, members in shards.items():
                staging.write_weights(name, members, published.chunks)
    comm.announce(f"wrote the {kind_of_weights(ema)} of {model.origin} to {folder}")


def _check_source(function: str, source: Any) -> None:
    if not isinstance(source, PATH_TYPES) and not hasattr(source, "full_state_dict"):
        raise ConfigurationError(f"{function} takes a trainer or a path, but got a {type(source).__name__}.")


def _parse_dtype(dtype: Any) -> torch.dtype | None:
    names = DTYPES | {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
    if dtype is not None and (name := str(dtype).removeprefix("torch.")) not in names:
        raise ConfigurationError(f"dtype must be one of {', '.join(DTYPES)}, but is {shown(dtype)}.")
    return None if dtype is None else names[name]


def _cast(tensor: Tensor, dtype: torch.dtype | None) -> Tensor:
    return tensor.to(dtype) if dtype is not None and tensor.is_floating_point() else tensor


@contextmanager
def _opened(source: _Trained | str | os.PathLike[str], ema: bool | str) -> Iterator[_Model]:
    if isinstance(source, PATH_TYPES):
        saved = SavedWeights(open_checkpoint(find(location("source", source)), torch.device("cpu")), ema)
        yield _Model(saved.name, saved.described, saved.meta, functools.partial(_read_chunks, saved))
        return
    with ExitStack() as stack:
        if (average := average_named(ema)) is not None:
            if not hasattr(source.stateful.get(average), "applied"):
                raise ConfigurationError(f"The trainer has no average named {average!r}. Attach an EMAHandler.")
            stack.enter_context(source.stateful[average].applied())
        backend = source.backend
        described, buffers = model_state.describe(backend), model_state.dense_buffers(backend)
        meta = model_state.meta_weights(backend)
        meta |= {name: torch.empty_like(buffer, device="meta") for name, buffer in buffers.items()}
        chunks = functools.partial(_gather_chunks, backend, buffers)
        update = source.state.iteration if backend.loaded_update is None else backend.loaded_update
        yield _Model(f"update {update}", described, meta, chunks)


def _read_chunks(source: TensorSource, name: str) -> Iterator[Tensor]:
    with comm.failing_together(f"read {name}", CheckpointError):
        whole = source.read(name) if comm.world.rank == 0 else source.meta[name]
    yield from whole.view(-1).split(CHUNK)


def _gather_chunks(backend: DistributedModel, buffers: Mapping[str, Tensor], name: str) -> Iterator[Tensor]:
    if name in buffers:
        yield buffers[name].detach().reshape(-1)
        return
    (shard,) = backend.weights([name])
    assert shard.data is not None
    spec, flat = shard.spec, shard.data.reshape(-1)
    if not backend.sharded:
        yield from flat.split(CHUNK)
        return
    for start in range(0, spec.numel, CHUNK):
        length = min(CHUNK, spec.numel - start)
        first, stop = (min(max(index - start, 0), length) for index in (spec.start, spec.start + spec.length))
        own = flat[start + first - spec.start :][: stop - first] if first < stop else flat[:0]
        yield backend.gather(Shard(ShardSpec(name, (length,), first, stop - first, spec.owned), own))


def _write_state_dict(staging: Staging, file_name: str, model: _Model, dtype: torch.dtype | None) -> None:
    """Write the dense tensors of the plain model's state dict."""
    names: dict[str, str] = {}
    values: dict[str, Any] = {}
    types = {}
    if comm.world.rank == 0:
        keys, names, values = _entries_of(model.described)
        for key in keys:
            value = values[key] if key in values else model.meta.get(names[key])
            if isinstance(value, Tensor) and not is_sparse(value):
                types[key] = tuple(value.shape), value.dtype
            # An older checkpoint also lists the keys that a hook added, but does not hold them.
            elif key in values or names[key] in model.described.get("sparse", {}):
                kind = "dense tensor" if key in names or isinstance(value, Tensor) else "tensor"
                comm.announce(f"{key} is no {kind}, so safetensors cannot hold it; load the file with strict=False")
        for key in model.described.get("custom", {}).get("omitted", ()):
            comm.announce(f"{key} is no dense tensor, so safetensors cannot hold it; load the file with strict=False")
    names, types = comm.broadcast_object("list the tensors to write", (names, types))
    meta = {
        key: _cast(torch.empty(shape, dtype=own, device="meta"), dtype or model.stored_type(names.get(key, key)))
        for key, (shape, own) in types.items()
    }

    def chunks(key: str) -> Iterator[Tensor]:
        if key in names:
            return model.chunks(names[key])
        return iter(values.get(key, meta[key]).detach().reshape(-1).split(CHUNK))

    staging.write_weights(file_name, meta, chunks)


def _entries_of(described: dict[str, Any]) -> tuple[list[str], dict[str, str], dict[str, Any]]:
    """Return the state dict's keys, the name of the weight or buffer behind each, and the values of the others."""
    if custom := described.get("custom"):
        return custom["keys"], custom["sources"], custom["values"]
    keys, aliases, extra = described["keys"], described["aliases"], described["extra"]
    # Strict loading wants a tied weight under each of its names.
    return keys, {key: aliases.get(key, key) for key in keys if key not in extra}, extra


def _folder_of(model: _Model) -> tuple[dict[str, str], dict[str, str]]:
    """Return the text files of a Hugging Face folder, and the name of the tensor behind each of its keys."""
    if (folder := model.described.get("pretrained")) is None:
        raise CheckpointError(
            f"The model of {model.origin} has no config of Transformers or peft. Export a .safetensors file."
        )
    if "problem" in folder:
        raise CheckpointError(folder["problem"])
    if not model.meta.keys() >= set(folder["keys"].values()):
        frozen_checksums.require_all_weights(model.origin, model.described, "Export from the trainer.")
    return dict(folder["files"]), folder["keys"]


def _split(tensors: Mapping[str, Tensor], limit: int) -> dict[str, dict[str, Tensor]]:
    files: list[dict[str, Tensor]] = [{}]
    size = 0
    for key, tensor in tensors.items():
        if files[-1] and size + tensor.nbytes > limit:
            files.append({})
            size = 0
        files[-1][key], size = tensor, size + tensor.nbytes
    if len(files) == 1:
        return {"model.safetensors": files[0]}
    return {f"model-{number:05d}-of-{len(files):05d}.safetensors": file for number, file in enumerate(files, 1)}


def _index_of(files: Mapping[str, Mapping[str, Tensor]]) -> str:
    size = sum(tensor.nbytes for members in files.values() for tensor in members.values())
    weight_map = {key: name for name, members in files.items() for key in members}
    return json.dumps({"metadata": {"total_size": size}, "weight_map": weight_map}, indent=2) + "\n"
