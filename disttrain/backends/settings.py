"""What a config asks of the trainer."""

from dataclasses import dataclass


@dataclass
class FileSettings:
    """What the launcher, a config file or the user's `Accelerator` asks for. None means not said."""

    accumulation_steps: int | None = None
    global_batch_size: int | None = None
    batch_size: int | None = None
    max_grad_norm: float | None = None
    sync_each_batch: bool = False
