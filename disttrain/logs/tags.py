"""Every tag that disttrain logs under, and how a parameter's or module's name becomes a part of one.

Dots in a name become the slashes by which TensorBoard groups, so `a.b` and `a/b` would share a tag.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterator

TRAIN = "train"
LOSS = f"{TRAIN}/loss"
GRAD_NORM = f"{TRAIN}/grad_norm"
GRAD_NORM_CLIPPED = f"{GRAD_NORM}_clipped"
CLIPPED_SHARE = f"{TRAIN}/clipped_share"
SKIPPED_UPDATES = f"{TRAIN}/skipped_updates"
ROLLBACKS = f"{TRAIN}/rollbacks"
LOSS_SCALE = f"{TRAIN}/loss_scale"
NOISE_SCALE = f"{TRAIN}/noise_scale"
LEARNING_RATE = "lr"
SPEED = "speed"
SAMPLES_PER_SECOND = f"{SPEED}/samples_per_second"
TARGETS_PER_SECOND = f"{SPEED}/targets_per_second"
TOKENS_PER_SECOND = f"{SPEED}/tokens_per_second"
TFLOPS_PER_DEVICE = f"{SPEED}/tflops_per_device"
FLOPS_UTILISATION = f"{SPEED}/mfu"
DATA_WAIT_SECONDS = f"{SPEED}/data_wait_seconds"
UPDATE_SECONDS = f"{SPEED}/update_seconds"
RANK_WAIT_SECONDS = f"{SPEED}/rank_wait_seconds"
SLOWEST_RANK = f"{SPEED}/slowest_rank"
PADDING_SHARE = f"{SPEED}/padding_share"
MEMORY = "memory"
PEAK_MEMORY = f"{MEMORY}/peak_mb"
# A text, with the run's settings as JSON.
SETTINGS = "disttrain/settings"
# The prefixes of the settings that do not change the update, and of those of each module.
LAYOUT, MODULES = "layout.", "module."

# These have one curve per parameter or module, and `family` adds the statistic.
GRADS = "grads"
WEIGHTS = "weights"
ACTIVATIONS = "activations"
UPDATE_RATIO = "update_ratio"
NONFINITE = "nonfinite"


def family(kind: str, statistic: str) -> str:
    return f"{kind}_{statistic}"


def total_of(family: str) -> str:
    return f"{family}_total"


def group(index: int) -> str:
    """An optimizer's parameter group."""
    return f"group_{index}"


GRADS_NORM = family(GRADS, "norm")
WEIGHTS_NORM = family(WEIGHTS, "norm")

# A percent sign is escaped only where it would read as an escape, so that ordinary names keep their tags.
_PERCENT = re.compile(r"%(?=2F|25)")
_ESCAPE = re.compile(r"%(2F|25)")


def tag_for(prefix: str | None, kind: str, name: str = "") -> str:
    tag = f"{prefix}/{kind}" if prefix else kind
    return f"{tag}/{name.replace('.', '/')}" if name else tag


def logged_names(names: Collection[str]) -> dict[str, str]:
    """Map a model's names to the logged ones. A slash becomes %2F only if another name would look the same."""
    paths = {path for name in names for path in _paths_to(name)}
    lookalikes = Counter(path.replace("/", ".") for path in paths)
    logged = {}
    for name in names:
        logged[name] = _PERCENT.sub("%25", name)
        if any(lookalikes[path.replace("/", ".")] > 1 for path in _paths_to(name) if "/" in path):
            logged[name] = logged[name].replace("/", "%2F")
    return logged


def _paths_to(name: str) -> Iterator[str]:
    while name:
        yield name
        name = name.rpartition(".")[0]


def tag_to_name(tag: str) -> str:
    return _ESCAPE.sub(lambda found: chr(int(found[1], 16)), tag.replace("/", "."))
