"""`disttrain export CHECKPOINT OUT.safetensors`."""

import argparse
from pathlib import Path

from disttrain.checkpoint import export_weights
from disttrain.checkpoint.folder import Folder
from disttrain.errors import CheckpointError, ConfigurationError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", type=Path, help="a checkpoint, or a folder of them for its newest")
    parser.add_argument("out", type=Path, metavar="OUT.safetensors")
    parser.add_argument("--best", action="store_true", help="take the folder's checkpoint with the highest score")
    parser.add_argument("--ema", action="store_true", help="take the weights that EMAHandler averaged")
    parser.add_argument("--ema-name", metavar="NAME", help="the same, for an EMAHandler attached under this name")


def run(arguments: argparse.Namespace) -> int:
    source = arguments.checkpoint
    if arguments.out.suffix != ".safetensors":
        raise ConfigurationError(f"The output's name must end in .safetensors, but is {arguments.out}.")
    if arguments.best:
        if not (scored := Folder(source).best()):
            raise CheckpointError(f"{source} holds no checkpoint with a score. Give Checkpoint a score_function.")
        source = scored[0]
    export_weights(source, arguments.out, ema=arguments.ema_name or arguments.ema)
    return 0
