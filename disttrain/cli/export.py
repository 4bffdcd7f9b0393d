"""`disttrain export CHECKPOINT OUT.safetensors`."""

import argparse

from disttrain.checkpoint import export_weights
from disttrain.checkpoint.folder import Folder
from disttrain.errors import CheckpointError, ConfigurationError
from disttrain.paths import typed_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", help="a checkpoint, or a folder of them for its newest")
    parser.add_argument("out", metavar="OUT.safetensors")
    parser.add_argument("--best", action="store_true", help="take the folder's checkpoint with the highest score")
    parser.add_argument("--ema", action="store_true", help="take the weights that EMAHandler averaged")
    parser.add_argument("--ema-name", metavar="NAME", help="the same, for an EMAHandler attached under this name")


def run(arguments: argparse.Namespace) -> int:
    source, out = typed_path("The checkpoint", arguments.checkpoint), typed_path("The output", arguments.out)
    if out.suffix != ".safetensors":
        raise ConfigurationError(f"The output's name must end in .safetensors, but is {out}.")
    if arguments.best:
        if not (scored := Folder(source).best()):
            raise CheckpointError(f"{source} holds no checkpoint with a score. Give Checkpoint a score_function.")
        source = scored[0]
    export_weights(source, out, ema=arguments.ema_name or arguments.ema)
    return 0
