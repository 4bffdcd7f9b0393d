"""The files of one checkpoint, and the manifest that vouches for them."""

import json
import os
import re
import zlib
from pathlib import Path
from typing import Any

from disttrain.errors import CheckpointError

FORMAT = "disttrain checkpoint"
# Version 2 only adds kinds of entries, which a reader of version 1 would pass over without a word.
VERSION = 2
MANIFEST = "manifest.json"
STATE = "state.json"
OUR_FILES = re.compile(r"manifest\.json|state\.json|\.metadata(\.tmp)?|__\d+_\d+\.distcp")


class Damaged(CheckpointError):
    """Files are missing or changed, so an older checkpoint is the next best thing."""


def describe_file(path: Path) -> dict[str, int]:
    size = checksum = 0
    with path.open("rb") as file:
        while block := file.read(2**20):
            size, checksum = size + len(block), zlib.crc32(block, checksum)
    return {"bytes": size, "crc32": checksum}


def write_json(path: Path, value: Any, indent: int | None = None) -> None:
    with path.open("w", encoding="utf-8") as file:
        file.write(json.dumps(value, indent=indent) + "\n")
        file.flush()
        os.fsync(file.fileno())


def write_manifest(folder: Path, summary: dict[str, Any], files: dict[str, dict[str, int]]) -> None:
    write_json(folder / MANIFEST, {"format": FORMAT, "format_version": VERSION, **summary, "files": files}, indent=2)


def read_manifest(folder: Path) -> dict[str, Any]:
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
    except FileNotFoundError:
        raise Damaged(f"{MANIFEST} is missing") from None
    except ValueError:
        raise Damaged(f"{MANIFEST} is not valid JSON") from None
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise Damaged(f"{MANIFEST} is not disttrain's")
    if (version := manifest.get("format_version")) not in range(1, VERSION + 1):
        raise CheckpointError(
            f"{folder} has format version {version}, but this disttrain reads up to version {VERSION}. "
            "Upgrade disttrain."
        )
    files = manifest.get("files")
    if not isinstance(files, dict) or STATE not in files or not all(map(OUR_FILES.fullmatch, files)):
        raise Damaged(f"{MANIFEST} does not list a checkpoint's files")
    if not all(isinstance(entry, dict) and entry.keys() >= {"bytes", "crc32"} for entry in files.values()):
        raise Damaged(f"{MANIFEST} lacks a size or a checksum")
    return manifest


def check_file(path: Path, expected: dict[str, int]) -> None:
    try:
        size = path.stat().st_size
    except FileNotFoundError:
        raise Damaged(f"{path.name} is missing") from None
    if size != expected["bytes"]:
        raise Damaged(f"{path.name} has {size} bytes instead of {expected['bytes']}")
    if describe_file(path)["crc32"] != expected["crc32"]:
        raise Damaged(f"{path.name} fails its checksum")
