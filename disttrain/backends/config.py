"""What Accelerate's config asks of the trainer, and which of its settings are not supported."""

import os
from dataclasses import dataclass

from accelerate import Accelerator, ParallelismConfig
from accelerate.utils import DistributedType, parse_flag_from_env

from disttrain.errors import ConfigurationError


@dataclass
class FileSettings:
    """What the launcher, a config file or the user's `Accelerator` asks for. None means not said."""

    accumulation_steps: int | None = None
    global_batch_size: int | None = None
    batch_size: int | None = None
    max_grad_norm: float | None = None
    sync_each_batch: bool = False


def refuse_unsupported(accelerator: Accelerator) -> None:
    if accelerator.distributed_type in (DistributedType.XLA, DistributedType.MEGATRON_LM):
        raise ConfigurationError(f"{accelerator.distributed_type.value} is not supported. Use DDP, FSDP or DeepSpeed.")
    if accelerator.mixed_precision not in ("no", "bf16", "fp16"):
        raise ConfigurationError(f"mixed_precision {accelerator.mixed_precision} is not supported. Use bf16 or fp16.")
    if accelerator.split_batches:
        raise ConfigurationError(
            "split_batches=True is not supported: each rank gets whole batches of the loader. Pass global_batch_size "
            "to the trainer, which is the same on any number of ranks."
        )
    _require_data_parallelism(accelerator.parallelism_config)


def _require_data_parallelism(config: ParallelismConfig | None) -> None:
    for size in ("tp_size", "cp_size", "sp_size"):
        if getattr(config, size, 1) > 1:
            raise ConfigurationError(f"Only data parallelism is supported. Set {size} to 1 in the config.")


def fit_mesh(from_script: ParallelismConfig | None, ranks: int) -> str | None:
    """Give a config file as many replicas as the ranks hold, and return a note if that changed it.

    The number of shards stays, since it decides whether the model fits a GPU.
    """
    if from_script is None and not parse_flag_from_env("ACCELERATE_USE_PARALLELISM_CONFIG"):
        return None
    config = from_script or ParallelismConfig()
    _require_data_parallelism(config)
    if config.total_size in (1, ranks):
        return None
    shards = config.dp_shard_size or 1
    asked = f"{config.dp_replicate_size} replicas x {shards} shards"
    if from_script is not None or shards == 1 or ranks % shards:
        prefix = "parallelism_config_" if from_script is None else ""
        more_ranks = f"start a multiple of {shards} ranks, " if from_script is None and shards > 1 else ""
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
