"""Misspelt keys in a config. Accelerate's launcher ignores those within a section, and so loses their setting."""

import dataclasses
import difflib
from collections.abc import Collection, Iterator
from typing import Any

from accelerate.commands.config.config_args import ClusterConfig
from accelerate.commands.launch import launch_command_parser

from disttrain.doctor.findings import Diagnosis

# Each section, and the prefix that the launcher gives a key which lacks it.
_SECTIONS = {"deepspeed_config": "", "fsdp_config": "fsdp_", "parallelism_config": "", "dynamo_config": "dynamo_"}
# The launcher still translates these.
_OLD_KEYS = ("fp16", "dynamo_backend")


def check_keys(config: dict[str, Any]) -> Iterator[Diagnosis]:
    fields = [*(field.name for field in dataclasses.fields(ClusterConfig)), *_OLD_KEYS]
    for key in config:
        if key not in fields:
            yield Diagnosis("FAIL", "config", f"The launcher refuses the key {key}.", _fix(_nearest(str(key), fields)))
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
                yield Diagnosis("FAIL" if meant else "note", "config", text, _fix(meant))


def _nearest(key: str, known: Collection[str]) -> str | None:
    return next(iter(difflib.get_close_matches(key, known, n=1, cutoff=0.85)), None)


def _fix(meant: str | None) -> str:
    return f"Write {meant}, or remove the key." if meant else "Remove it. `accelerate launch --help` lists the names."
