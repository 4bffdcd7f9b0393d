"""Finding a sound checkpoint, and opening it. Under a launcher, all ranks call these."""

import json
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch

from disttrain.checkpoint import serialization
from disttrain.checkpoint.dcp_format import INDEX, DcpReader
from disttrain.checkpoint.folder import CheckpointId, Folder, folder_at
from disttrain.checkpoint.manifest import MANIFEST, STATE, Damaged, check_file, read_manifest
from disttrain.checkpoint.source import TensorSource
from disttrain.errors import CheckpointError
from disttrain.runtime import comm
from disttrain.stores import Location


class Stored:
    """An open checkpoint, whose files were checked. Opening and reading it need no other rank."""

    # Whether the script's settings win over the stored ones where they differ. None if the script does not say.
    prefer_script: bool | None = None
    # Whether the running job goes back to a state that it has saved itself.
    is_rollback = False

    def __init__(self, path: Location, device: torch.device) -> None:
        self.path, self.device = path, device
        self.manifest = read_manifest(path)
        self.tensors: TensorSource = DcpReader(path, self.manifest["files"])
        arrays = self.tensors.read_whole([key for key in self.tensors.shapes if key.startswith("state/")])
        self.state: dict[str, Any] = serialization.decode(json.loads((path / STATE).read_bytes()), arrays, device)

    def loading(self) -> AbstractContextManager[None]:
        """For a block without collectives, whose failure on one rank raises on all."""
        return comm.failing_together(f"load {self.path}", CheckpointError)


def damage_of(path: Location) -> str | None:
    """Check every file against the manifest, each on one rank, and say what is wrong."""
    damage = None
    with comm.failing_together(f"read {path}", CheckpointError):
        try:
            files = read_manifest(path)["files"]
            if INDEX not in files:
                raise Damaged(f"{MANIFEST} does not list {INDEX}")
            for name in list(files)[comm.world.rank :: comm.world.size]:
                check_file(path / name, files[name])
        except Damaged as error:
            damage = str(error)
    return next(filter(None, comm.gather_objects("check a checkpoint", damage)), None)


def list_checkpoints(folder: Folder) -> list[Location]:
    """List the checkpoints that rank 0 sees, oldest first."""
    names: list[str] = []
    with comm.failing_together(f"list {folder.path}", CheckpointError):
        if comm.world.rank == 0:
            names = [path.name for path in folder.checkpoints()]
    return [folder.path / name for name in comm.broadcast_object("list the checkpoints", names)]


def newest_sound(checkpoints: Sequence[Location]) -> Location:
    damages: list[str] = []
    for path in reversed(checkpoints):
        if (damage := damage_of(path)) is None:
            for skipped in damages:
                comm.announce(f"{skipped}; falling back to {path.name}")
            return path
        damages.append(f"{path.name} is damaged: {damage}")
    raise CheckpointError(
        f"No checkpoint in {checkpoints[0].parent} can be loaded. {'. '.join(damages)}. Restore the files, or "
        "move them away to start afresh."
    )


def find(path: Location) -> Location:
    """Return `path` if it is a sound checkpoint, or the newest sound one if it is a folder of them."""
    with comm.failing_together(f"read {path}", CheckpointError):
        is_one = (path / MANIFEST).exists() or (path.is_dir() and CheckpointId.parse(path.name) is not None)
    if comm.broadcast_object("find a checkpoint", is_one):
        if damage := damage_of(path):
            raise CheckpointError(f"{path} is damaged: {damage}. Choose another checkpoint.")
        return path
    if checkpoints := list_checkpoints(folder_at(path)):
        return newest_sound(checkpoints)
    raise CheckpointError(f"{path} is neither a checkpoint nor a folder that holds one.")


def open_checkpoint(path: Location, device: torch.device) -> Stored:
    with comm.failing_together(f"read {path}", CheckpointError):
        stored = Stored(path, device)
    return stored
