"""The files of one checkpoint, and the manifest that lists their sizes and checksums."""

import json
import os
import re
import zlib
from pathlib import Path
from typing import Any

from disttrain.errors import CheckpointError
from disttrain.runtime import progress
from disttrain.stores import Location, size_of

FORMAT = "disttrain checkpoint"
# Each version only adds kinds of entries, which a reader of the one before would pass over without a word.
VERSION = 3
MANIFEST = "manifest.json"
STATE = "state.json"
OUR_FILES = re.compile(r"manifest\.json|state\.json|\.metadata(\.tmp)?|__\d+_\d+\.distcp")
_KNOWN_VERSIONS = range(1, VERSION + 1)
# What a run's manifest without a checksum has, beside its format and files.
_SUMMARY = {"iteration", "epoch", "score", "backend", "ranks", "global_batch_size"}
_BLOCK_BYTES = 2**23


class Damaged(CheckpointError):
    """Files are missing or changed, so an older checkpoint is the next best thing."""


def describe_file(path: Location) -> dict[str, int]:
    size = checksum = 0
    with path.open("rb") as file:
        while block := file.read(2**20 if isinstance(path, Path) else _BLOCK_BYTES):
            size, checksum = size + len(block), zlib.crc32(block, checksum)
            progress.beat()
    return {"bytes": size, "crc32": checksum}


def write_json(path: Location, value: Any, indent: int | None = None) -> dict[str, int]:
    """Write and sync a file, and return what `describe_file` would."""
    data = (json.dumps(value, indent=indent) + "\n").encode()
    if isinstance(path, Path):
        with path.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
    else:
        path.write_bytes(data)
    return {"bytes": len(data), "crc32": zlib.crc32(data)}


def write_manifest(folder: Location, summary: dict[str, Any], files: dict[str, dict[str, int]]) -> None:
    manifest = {"format": FORMAT, "format_version": VERSION, **summary, "files": files}
    write_json(folder / MANIFEST, manifest | {"checksum": _checksum(manifest)}, indent=2)


def _checksum(manifest: dict[str, Any]) -> int:
    """Sum up the manifest, except for the files' sizes and checksums, which the files themselves confirm."""
    covered = {key: value for key, value in manifest.items() if key != "checksum"}
    if isinstance(covered.get("files"), dict):
        covered["files"] = sorted(covered["files"])
    try:
        return zlib.crc32(json.dumps(covered, sort_keys=True).encode())
    except RecursionError:
        raise Damaged(f"{MANIFEST} is nested too deeply") from None


def read_manifest(folder: Location) -> dict[str, Any]:
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes(), object_pairs_hook=_each_key_once)
    except FileNotFoundError:
        raise Damaged(f"{MANIFEST} is missing") from None
    except (ValueError, RecursionError):
        raise Damaged(f"{MANIFEST} is not valid JSON") from None
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise Damaged(f"{MANIFEST} is not disttrain's")
    if (version := manifest.get("format_version")) not in _KNOWN_VERSIONS:
        if not isinstance(version, int) or version < 1 or _had_a_known_version(manifest):
            raise Damaged(f"{MANIFEST} has a format version that it was not written with")
        raise CheckpointError(
            f"{folder} has format version {version}, but this disttrain reads up to version {VERSION}. "
            "Upgrade disttrain."
        )
    if "checksum" in manifest and manifest["checksum"] != _checksum(manifest):
        raise Damaged(f"{MANIFEST} fails its checksum")
    if "checksum" not in manifest and not _has_a_sound_summary(manifest):
        raise Damaged(f"{MANIFEST} does not describe a run")
    files = manifest.get("files")
    if not isinstance(files, dict) or STATE not in files or not all(map(OUR_FILES.fullmatch, files)):
        raise Damaged(f"{MANIFEST} does not list a checkpoint's files")
    if not all(isinstance(entry, dict) and entry.keys() >= {"bytes", "crc32"} for entry in files.values()):
        raise Damaged(f"{MANIFEST} lacks a size or a checksum")
    return manifest


def _each_key_once(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Refuse a repeated key. One flipped bit gives a rank's file the name of another's."""
    if len(found := dict(pairs)) < len(pairs):
        raise Damaged(f"{MANIFEST} has an entry twice")
    return found


def _had_a_known_version(manifest: dict[str, Any]) -> bool:
    """Whether only the version number was damaged. Every later version is written with a checksum."""
    if "checksum" not in manifest:
        return manifest.keys() == {"format", "format_version", "files", *_SUMMARY}
    return any(manifest["checksum"] == _checksum(manifest | {"format_version": known}) for known in _KNOWN_VERSIONS)


def _has_a_sound_summary(manifest: dict[str, Any]) -> bool:
    return manifest.keys() >= _SUMMARY and isinstance(manifest["score"], (int, float, type(None)))


def check_file(path: Location, expected: dict[str, int]) -> None:
    try:
        size = size_of(path)
    except FileNotFoundError:
        raise Damaged(f"{path.name} is missing") from None
    if size != expected["bytes"]:
        raise Damaged(f"{path.name} has {size} bytes instead of {expected['bytes']}")
    if describe_file(path)["crc32"] != expected["crc32"]:
        raise Damaged(f"{path.name} fails its checksum")
