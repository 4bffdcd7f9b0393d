"""The shipped configs and the starter script, rewritten for a number of GPUs. Comments stay, so this edits text."""

import math
import re

import yaml

# The starter's loader.
_BATCH_SIZE = 16


def fit_config(text: str, gpus: int) -> str:
    """One rank per GPU. Without a GPU, the shipped numbers stay, and start CPU ranks."""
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


def fit_starter(text: str, gpus: int) -> str:
    """Round the global batch up, so that each rank gets whole batches."""
    turn = _BATCH_SIZE * max(gpus, 1)
    return re.sub(r"(?<=global_batch_size=)\d+", lambda size: str(math.ceil(int(size[0]) / turn) * turn), text)


def _with_number(text: str, key: str, number: int) -> str:
    return re.sub(rf"(?<={key})\d+", str(number), text)
