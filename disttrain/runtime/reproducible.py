"""The settings of torch under which a GPU keeps the promised bounds, and repeats a run bit for bit."""

import os
import warnings
from typing import Any

import torch
from accelerate.state import is_initialized

from disttrain.errors import DisttrainWarning


def make_reproducible(*, warn_only: bool = False) -> None:
    """Switch off TF32 and nondeterministic kernels in this process. Both are faster, so nothing else does this.

    Args:
        warn_only: Let an operation that has no deterministic kernel warn, instead of raise.

    Example:
        make_reproducible()
        trainer.run(train_loader)
    """
    if _accelerate_will_allow_tf32():
        warnings.warn(
            "The config sets dynamo_backend, for which Accelerate switches TF32 on when it starts. "
            "Call make_reproducible() after the trainer is created.",
            DisttrainWarning,
            stacklevel=2,
        )
    use_full_float32()
    torch.use_deterministic_algorithms(True, warn_only=warn_only)
    # That would also write NaN into every torch.empty, which costs a kernel each and changes no right result.
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    # Timing picks among deterministic convolutions too, and each of them rounds in its own way.
    torch.backends.cudnn.benchmark = False


def use_full_float32() -> None:
    """Compute float32 products in float32: neither in TF32 on a GPU, nor in bf16 on a CPU."""
    # torch has old and new flags for this, and reading an old one raises unless the new ones agree. So set both,
    # the old first: they reset some of the new to "none", which inherits whatever a script chose for all of torch.
    torch.set_float32_matmul_precision("highest")
    torch.backends.cudnn.allow_tf32 = False
    backends: Any = torch.backends  # These modules gain their flags at run time.
    cudnn, onednn = backends.cudnn, backends.mkldnn
    for flags in (backends, cudnn, cudnn.conv, cudnn.rnn, onednn, onednn.conv, onednn.rnn):
        flags.fp32_precision = "ieee"


def _accelerate_will_allow_tf32() -> bool:
    compiles = os.environ.get("ACCELERATE_DYNAMO_BACKEND", "no").lower() != "no"
    in_float32 = os.environ.get("ACCELERATE_MIXED_PRECISION", "no") == "no"
    return compiles and in_float32 and not is_initialized() and torch.cuda.is_available()
