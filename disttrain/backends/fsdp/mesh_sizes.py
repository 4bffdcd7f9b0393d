"""The sizes of a `parallelism_config`, which must multiply to the number of ranks."""

import os

from accelerate import ParallelismConfig
from accelerate.utils import parse_flag_from_env

from disttrain.errors import ConfigurationError


def refuse_unsupported(config: ParallelismConfig | None) -> None:
    for size in ("tp_size", "cp_size", "sp_size"):
        if getattr(config, size, 1) > 1:
            raise ConfigurationError(f"Only data parallelism is supported. Set {size} to 1 in the config.")


def fit(script_s: ParallelismConfig | None, ranks: int) -> str | None:
    """Give a config file as many replicas as the ranks hold, and return a note if that changed it.

    The number of shards stays, since it decides whether the model fits a GPU.
    """
    if script_s is None and not parse_flag_from_env("ACCELERATE_USE_PARALLELISM_CONFIG"):
        return None
    config = script_s or ParallelismConfig()
    refuse_unsupported(config)
    if config.total_size in (1, ranks):
        return None
    shards = config.dp_shard_size or 1
    asked = f"{config.dp_replicate_size} replicas x {shards} shards"
    if script_s is not None or shards == 1 or ranks % shards:
        prefix = "parallelism_config_" if script_s is None else ""
        more_ranks = f"start a multiple of {shards} ranks, " if script_s is None and shards > 1 else ""
        raise ConfigurationError(
            f"The parallelism config asks for {asked}, but the number of ranks is {ranks}. Make "
            f"{prefix}dp_replicate_size and {prefix}dp_shard_size multiply to it, {more_ranks}or use "
            "configs/fsdp.yaml, which shards over any number."
        )
    os.environ["PARALLELISM_CONFIG_DP_REPLICATE_SIZE"] = str(ranks // shards)
    return f"the config asks for {asked}; on {ranks} ranks that becomes {ranks // shards} x {shards}"


def require_a_mesh(ranks: int) -> None:
    """Make Accelerate build FSDP2's mesh, on the ranks' device. torch would build one on the machine's accelerator."""
    if not parse_flag_from_env("ACCELERATE_USE_PARALLELISM_CONFIG"):
        os.environ["ACCELERATE_USE_PARALLELISM_CONFIG"] = "true"
        os.environ["PARALLELISM_CONFIG_DP_SHARD_SIZE"] = str(ranks)
