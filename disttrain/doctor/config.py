"""What can be told from a config file before anything is launched."""

import dataclasses
import difflib
import importlib.util
import json
import socket
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import yaml
from accelerate.commands.config.config_args import ClusterConfig
from accelerate.commands.launch import launch_command_parser

from disttrain.doctor.findings import Diagnosis, failures
from disttrain.wording import counted

_DEFAULT_PORT = 29500
_FIT = "`disttrain init` writes configs that fit this machine."
# Each section, and the prefix that the launcher gives a key which lacks it.
_SECTIONS = {"deepspeed_config": "", "fsdp_config": "fsdp_", "parallelism_config": "", "dynamo_config": "dynamo_"}
# The launcher still translates these.
_OLD_KEYS = ("fp16", "dynamo_backend")


def check_config(config: dict[str, Any], num_processes: int | None, gpus: int) -> Iterator[Diagnosis]:
    """Yield notes and failures. `num_processes` is the command's option, which wins over the file."""
    if misspelt := list(check_keys(config)):
        yield from misspelt
        if failures(misspelt):
            return
    several_machines = str(config.get("num_machines", 1)) != "1"
    yield from _check_port(config, several_machines)
    if config["distributed_type"] == "DEEPSPEED":
        yield from _check_deepspeed(config.get("deepspeed_config"))
    if several_machines and num_processes is None:
        yield Diagnosis(
            "FAIL",
            "config",
            "The config is for several machines, and this command starts ranks on one.",
            "On each machine, run `accelerate launch --config_file FILE --machine_rank N -m disttrain doctor "
            "--folder SHARED`. To try this machine alone, pass --num_processes.",
        )
        return
    ranks = ranks_of(config, num_processes)
    if isinstance(ranks, bool) or not isinstance(ranks, int) or ranks < 1:
        yield Diagnosis("FAIL", "config", f"num_processes is {ranks!r}.", "Set it to the number of ranks, 1 or more.")
        return
    if gpus and not means_the_cpu(config):
        yield from _check_gpus(config.get("gpu_ids"), ranks, gpus)


def check_keys(config: dict[str, Any]) -> Iterator[Diagnosis]:
    """Find misspelt keys. Accelerate's launcher ignores those within a section, and so loses their setting."""
    fields = [*(field.name for field in dataclasses.fields(ClusterConfig)), *_OLD_KEYS]
    for key in config:
        if key not in fields:
            yield Diagnosis(
                "FAIL", "config", f"The launcher refuses the key {key}.", _fix_key(_nearest(str(key), fields))
            )
    # The launcher reads the last one, though it has no flag for it.
    flags = [*vars(launch_command_parser().parse_args(["script"])), "fsdp_ignored_modules"]
    for name, prefix in _SECTIONS.items():
        section = config.get(name)
        if not isinstance(section, dict):
            continue
        for key in section:
            if (flag := prefix + str(key).removeprefix(prefix)) not in flags:
                meant = _nearest(flag, flags) or _nearest(f"{name}_{key}", flags)
                text = f"The launcher ignores {key} in {name}."
                yield Diagnosis("FAIL" if meant else "note", "config", text, _fix_key(meant))


def _nearest(key: str, known: Collection[str]) -> str | None:
    return next(iter(difflib.get_close_matches(key, known, n=1, cutoff=0.85)), None)


def _fix_key(meant: str | None) -> str:
    return f"Write {meant}, or remove the key." if meant else "Remove it. `accelerate launch --help` lists the names."


def check_quotes(path: Path) -> Iterator[Diagnosis]:
    """Find an unquoted `no`. The trial would not, since it runs under a mended copy of the file."""
    if yaml.safe_load(path.read_bytes()).get("mixed_precision") is False:
        text = "YAML reads an unquoted `mixed_precision: no` as false, on which `accelerate launch` crashes."
        yield Diagnosis("FAIL", "config", text, 'Write mixed_precision: "no".')


def ranks_of(config: dict[str, Any], num_processes: int | None) -> Any:
    return num_processes or config.get("num_processes", 1 if config["distributed_type"] == "NO" else None)


def means_the_cpu(config: dict[str, Any]) -> bool:
    return bool(config.get("use_cpu")) or config["distributed_type"] == "MULTI_CPU"


def _check_gpus(gpu_ids: Any, ranks: int, gpus: int) -> Iterator[Diagnosis]:
    if gpu_ids not in (None, "all"):
        # The launcher puts these in place of CUDA_VISIBLE_DEVICES.
        chosen = len(str(gpu_ids).split(","))
        if ranks > chosen:
            text = f"The config starts {ranks} ranks, but gpu_ids names {counted(chosen, 'GPU')}."
            yield Diagnosis("FAIL", "config", text, f"Set num_processes: {chosen}, or name more GPUs.")
        return
    text = f"The config starts {counted(ranks, 'rank')}, and this machine has {counted(gpus, 'GPU')}."
    if ranks != gpus:
        yield Diagnosis("FAIL" if ranks > gpus else "note", "config", text, f"Set num_processes: {gpus}. {_FIT}")


def _check_deepspeed(section: Any) -> Iterator[Diagnosis]:
    # Accelerate imports transformers whenever it starts DeepSpeed.
    if missing := [name for name in ("deepspeed", "transformers") if importlib.util.find_spec(name) is None]:
        text = f"The config asks for DeepSpeed, but this Python lacks {' and '.join(missing)}."
        yield Diagnosis("FAIL", "config", text, 'Install the extra: pip install ".[deepspeed]" in disttrain\'s folder.')
    name = section.get("deepspeed_config_file") if isinstance(section, dict) else None
    if name in (None, "none"):
        return
    try:
        json.loads(Path(str(name)).read_bytes())
    except OSError as error:
        fix = f"Correct the path. A relative one starts from the current folder, {Path.cwd()}."
        yield Diagnosis("FAIL", "config", f"Cannot read deepspeed_config_file: {error}", fix)
    except (ValueError, RecursionError) as error:
        yield Diagnosis("FAIL", "config", f"{name} is not valid JSON: {error}", "Correct the file at that place.")


def _check_port(config: dict[str, Any], several_machines: bool) -> Iterator[Diagnosis]:
    """Check that the config's port can be used. The trial would not, since it takes a free port."""
    port = config.get("main_process_port")
    if port is None and several_machines:
        port = _DEFAULT_PORT
    if not port or config.get("machine_rank", 0) != 0 or config["distributed_type"] == "NO":
        return
    fix = "End the program that holds it, or set another main_process_port."
    if not isinstance(port, int) or not 0 < port < 2**16:
        yield Diagnosis("FAIL", "port", f"main_process_port is {port!r}.", "Set it to a number from 1024 to 65535.")
    elif problem := _why_not_bound(port):
        if several_machines:
            yield Diagnosis("FAIL", "port", f"Port {port} cannot be used: {problem}.", fix)
        else:
            yield Diagnosis(
                "note", "port", f"Port {port} cannot be used: {problem}. The launcher will try another.", fix
            )


def _why_not_bound(port: int) -> str | None:
    with socket.socket() as probe:
        # torch's store sets this too, so that the closed connections of an earlier run do not count.
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind(("127.0.0.1", port))
        except OSError as error:
            return error.strerror
    return None
