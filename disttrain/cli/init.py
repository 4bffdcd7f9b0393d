"""`disttrain init`: write the shipped configs and a starter script, fitted to the GPUs."""

import argparse
import math
import re
import shlex
from pathlib import Path

import yaml

from disttrain.doctor.machine import devices, gpu_count
from disttrain.errors import ConfigurationError, require_count
from disttrain.paths import typed_path
from disttrain.wording import counted

_PACKAGE = Path(__file__).parent.parent
# That of the starter's loader.
_BATCH_SIZE = 16


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", nargs="?", default=".", help="where to write (default: here)")
    parser.add_argument("--force", action="store_true", help="overwrite files that differ from the new ones")
    parser.add_argument("--gpus", type=int, metavar="N", help="per machine that will train (default: those found here)")


def run(arguments: argparse.Namespace) -> int:
    folder = typed_path("The folder", arguments.folder)
    gpus = gpu_count() if arguments.gpus is None else require_count("--gpus", arguments.gpus, 0)
    texts = {folder / "configs" / path.name: _fit_config(path.read_text(), gpus) for path in _shipped_configs()}
    texts[folder / "train.py"] = _fit_starter((_PACKAGE / "cli" / "starter.py.txt").read_text(), gpus)
    files = {path: text.encode() for path, text in texts.items()}
    # All are checked before any is written, so that a refusal leaves the folder as it was.
    for path in files:
        if blocker := next((parent for parent in path.parents if parent.exists() and not parent.is_dir()), None):
            raise ConfigurationError(f"{blocker} is a file, but must be a folder. Name another folder.")
        if path.is_dir():
            raise ConfigurationError(f"{path} is a folder, but must be a file. Name another folder.")
    changed = [str(path) for path, content in files.items() if path.exists() and path.read_bytes() != content]
    if changed and not arguments.force:
        raise ConfigurationError(f"This would overwrite {', '.join(changed)}. Name another folder, or pass --force.")
    for path, content in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    if arguments.gpus is None and (found := devices()).status != "ok":
        print(f"{found.text} {found.fix}".rstrip())
    target = counted(gpus, "GPU") if gpus else "CPU ranks"
    print(f"Wrote {folder / 'train.py'} and {len(files) - 1} configs for {target} in {folder / 'configs'}. Try:\n")
    if folder != Path():
        print(f"  cd {shlex.quote(str(folder))}")
    print("  disttrain doctor --config_file configs/fsdp.yaml")
    print("  accelerate launch --config_file configs/ddp.yaml train.py")
    print("  disttrain verify --config_file configs/fsdp.yaml train.py")
    return 0


def _fit_config(text: str, gpus: int) -> str:
    """Give each GPU a rank, by editing the text so that its comments stay. Without a GPU, nothing changes."""
    config = yaml.safe_load(text)
    if not gpus or config["distributed_type"] == "NO":
        return text
    text = _with_number(text, "num_processes: ", gpus * config["num_machines"])
    if "parallelism_config" not in config:
        return text
    # The fewest replicas, since that saves the most memory. Accelerate refuses a shard size of 1.
    replicas = next((count for count in range(2, gpus) if gpus % count == 0), 1)
    if replicas == 1:
        remark = f"# No two sizes above 1 multiply to {gpus}, so this file does the same as fsdp.yaml.\n"
        return text[: text.index("parallelism_config:")] + remark
    text = _with_number(text, "dp_replicate_size: ", replicas)
    return _with_number(text, "dp_shard_size: ", gpus // replicas)


def _fit_starter(text: str, gpus: int) -> str:
    """Round the global batch up, so that each rank gets whole batches."""
    turn = _BATCH_SIZE * max(gpus, 1)
    return re.sub(r"(?<=global_batch_size=)\d+", lambda size: str(math.ceil(int(size[0]) / turn) * turn), text)


def _with_number(text: str, key: str, number: int) -> str:
    return re.sub(rf"(?<={key})\d+", str(number), text)


def _shipped_configs() -> list[Path]:
    # A wheel holds them inside the package; a checkout has them beside it.
    for folder in (_PACKAGE / "configs", _PACKAGE.parent / "configs"):
        if found := sorted(path for path in folder.glob("*.yaml") if path.is_file()):
            return found
    raise ConfigurationError("This installation lacks the shipped configs. Install disttrain again.")
