"""Opens what `weights=` names: a checkpoint, or safetensors files on a disk, in a store or on the Hugging Face Hub."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import nn

from disttrain.checkpoint import frozen_checksums
from disttrain.checkpoint.export import PICKLES
from disttrain.checkpoint.folder import folder_at
from disttrain.checkpoint.manifest import MANIFEST
from disttrain.checkpoint.pretrained import GENERATION_CONFIG
from disttrain.checkpoint.reading import find, open_checkpoint
from disttrain.checkpoint.safetensors_format import SafetensorsReader
from disttrain.checkpoint.source import TensorSource
from disttrain.checkpoint.weights import SavedWeights
from disttrain.compat import transformers_internals
from disttrain.errors import CheckpointError
from disttrain.models.pretrained import generating_part, is_pretrained
from disttrain.paths import location
from disttrain.runtime import comm
from disttrain.stores import Location
from disttrain.wording import masked, some

_SINGLE_FILE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*(@\S+)?")


def open_source(weights: Any, model: nn.Module) -> TensorSource:
    """All ranks call this."""
    path = location("weights", weights)
    with comm.failing_together("read the weights", CheckpointError):
        is_ours = path.is_dir() and ((path / MANIFEST).exists() or bool(folder_at(path).checkpoints()))
    if comm.broadcast_object("find the weights", is_ours):
        saved = SavedWeights(open_checkpoint(find(path), torch.device("cpu")), with_aliases=True)
        advice = "Pass the pretrained weights here, and then this checkpoint to load_weights."
        frozen_checksums.require_all_weights(saved.name, saved.described, advice)
        saved.generation_config = saved.described.get("pretrained", {}).get("files", {}).get(GENERATION_CONFIG)
        return saved
    with comm.failing_together("read the weights", CheckpointError):
        files = _files_of(weights, path, model)
        source = SafetensorsReader(str(weights), files)
        if not path.is_file() and (settings := files[0].parent / GENERATION_CONFIG).exists():
            source.generation_config = settings.read_bytes().decode("utf-8-sig")
    return source


def _files_of(weights: Any, path: Location, model: nn.Module) -> list[Location]:
    if not path.exists():
        if not isinstance(weights, str) or not _HUB_NAME.fullmatch(weights) or path.suffix == ".safetensors":
            raise CheckpointError(f"weights names {path}, which does not exist.")
        path = _download(weights, model)
    if path.is_file():
        if path.suffix in PICKLES:
            raise CheckpointError(f"{weights} is a pickle, which cannot be read in parts. Convert it to safetensors.")
        return _files_in_index(path) if path.suffix == ".json" else [path]
    # As in from_pretrained, a single file comes before an index.
    if (path / _SINGLE_FILE).exists():
        return [path / _SINGLE_FILE]
    if (path / _INDEX).exists():
        return _files_in_index(path / _INDEX)
    if (path / "adapter_config.json").exists():
        raise CheckpointError(f"{weights} holds only adapters. Pass the base model's weights.")
    found: list[Any] = sorted(path.glob("*.safetensors"))
    if len(found) == 1:
        return found
    if found:
        raise CheckpointError(f"{weights} holds {len(found)} safetensors files, but no {_INDEX}. Name one of them.")
    raise CheckpointError(
        f"{weights} holds neither a checkpoint nor {_SINGLE_FILE}. Convert a pytorch_model.bin once, with "
        "from_pretrained and save_pretrained."
    )


def _files_in_index(index: Location) -> list[Location]:
    try:
        return [index.parent / name for name in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))]
    except (ValueError, RecursionError, KeyError, TypeError, AttributeError) as error:
        raise CheckpointError(
            f'{index} is no index of weights, which is JSON with a "weight_map" from keys to file names. Download or '
            "write it again, or name the model's folder."
        ) from error


def _download(weights: str, model: nn.Module) -> Path:
    """Fetch "org/name@revision", by default at the revision of the model's config. Returns the file or the index."""
    name, _, revision = weights.partition("@")
    try:
        from huggingface_hub import hf_hub_download
        from huggingface_hub.errors import EntryNotFoundError

        chosen = revision or _revision_of_the_config(name, model)
        if generating_part(model) is not None:
            with suppress(EntryNotFoundError):
                hf_hub_download(name, GENERATION_CONFIG, revision=chosen)
        with suppress(EntryNotFoundError):
            return Path(hf_hub_download(name, _SINGLE_FILE, revision=chosen))
        index = Path(hf_hub_download(name, _INDEX, revision=chosen))
        for file in _files_in_index(index):
            # The index lies in a folder that is named after its commit.
            hf_hub_download(name, file.name, revision=index.parent.name)
        return index
    except CheckpointError:
        raise
    except Exception as error:  # The Hub's client passes on the errors of several libraries.
        reason = masked(" ".join(str(error).split()))
        raise CheckpointError(
            f"weights={weights!r} is no file or folder, and its safetensors could not be fetched from the Hub: "
            f"{type(error).__name__}: {reason:.300}"
        ) from error


def _revision_of_the_config(name: str, model: nn.Module) -> str | None:
    configs: list[Any] = [module.config for module in model.modules() if is_pretrained(module)]
    if (config := next((found for found in configs if found.name_or_path == name), None)) is None:
        return None
    if commit := transformers_internals.commit_of(config):
        return str(commit)
    from huggingface_hub.constants import HF_HUB_CACHE

    snapshots = Path(HF_HUB_CACHE) / "--".join(["models", *name.split("/")]) / "snapshots"
    commits = sorted(path.parent.name for path in snapshots.glob("*/config.json"))
    if len(commits) < 2:
        return commits[0] if commits else None
    # Most commits change only the model card.
    by_weights = {_checksum_of_weights(name, snapshots / commit): commit for commit in commits}
    if len(by_weights) > 1:
        raise CheckpointError(
            f"The model's config may be that of {name} at any of the revisions {some(commits)}, whose weights differ. "
            f'Name the one that you mean, as in weights="{name}@main".'
        )
    return commits[0]


def _checksum_of_weights(name: str, snapshot: Path) -> str | None:
    """Return the checksum of the first file of weights, by which the cache also names its blob."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url
    from huggingface_hub.errors import EntryNotFoundError

    first = _SINGLE_FILE
    if not (snapshot / first).exists():
        with suppress(EntryNotFoundError):
            first = _files_in_index(Path(hf_hub_download(name, _INDEX, revision=snapshot.name)))[0].name
    if (snapshot / first).is_symlink():
        return (snapshot / first).readlink().name
    try:
        return get_hf_file_metadata(hf_hub_url(name, first, revision=snapshot.name)).etag
    except (EntryNotFoundError, OSError):
        return snapshot.name
