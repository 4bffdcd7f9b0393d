"""Reading a DeepSpeed config, and rewriting it so that the trainer decides when to clip and step."""

import copy
import os
from typing import Any

from accelerate.utils.deepspeed import HfDeepSpeedConfig

from disttrain.backends.config import FileSettings
from disttrain.errors import ConfigurationError, require_count, require_positive
from disttrain.runtime import comm

# Each setting that would change the update or hide the gradients, with the fix.
_REFUSED = {
    "zero_optimization.round_robin_gradients": "It misplaces the gradients that we read; set it to false.",
    "zero_optimization.zenflow": "It delays part of each update; remove it.",
    "zero_optimization.zero_quantized_gradients": "It changes the gradients; set it to false.",
    "zero_optimization.zero_quantized_weights": "It changes the weights; set it to false.",
    "torch_autocast.enabled": "Use the bf16 or fp16 section instead.",
    "amp.enabled": "Use the bf16 or fp16 section instead.",
    "compile.deepcompile": "Use torch.compile instead.",
}
# The script's own objects take the place of these sections, each with the fix if it holds values that would be lost.
_REPLACED_SECTIONS = {
    "optimizer": "The script's optimizer is used on every backend",
    "scheduler": "Pass lr_scheduler= to the trainer instead",
}
# Accelerate's templates set these beside "auto". They choose among DeepSpeed's implementations of Adam.
_KERNEL_SWITCHES = ("torch_adam", "adam_w_mode")
_NEED_HIDDEN_SIZE = ("reduce_bucket_size", "stage3_prefetch_bucket_size", "stage3_param_persistence_threshold")


def read_settings(plugin: Any) -> FileSettings:
    """The settings as first seen. A script's own `accelerator.prepare` later adds to them, such as a clip limit."""
    _refuse_unsupported(plugin.deepspeed_config)
    if not hasattr(plugin, "_disttrain_settings"):
        plugin._disttrain_settings = _settings_in(plugin.deepspeed_config)
        _announce_left_out(plugin.deepspeed_config)
    return copy.copy(plugin._disttrain_settings)


def _announce_left_out(config: dict[str, Any]) -> None:
    if sections := [_section_name(config, key) for key in _REPLACED_SECTIONS if _given(config, key)]:
        comm.announce(
            f'the DeepSpeed config leaves its {" and ".join(sections)} on "auto", so the script decides: training '
            "uses its optimizer, and no schedule but the trainer's lr_scheduler="
        )


def _section_name(config: dict[str, Any], key: str) -> str:
    kind = _given(config, f"{key}.type")
    return f'"{key}" ({kind})' if kind else f'"{key}"'


def _settings_in(config: dict[str, Any]) -> FileSettings:
    steps = _given(config, "gradient_accumulation_steps")
    # Accelerate writes a 1 where the user said nothing, so a 1 counts only if it stands in their file.
    path = os.environ.get("ACCELERATE_DEEPSPEED_CONFIG_FILE", "none")
    if steps == 1 and (path == "none" or _given(HfDeepSpeedConfig(path).config, "gradient_accumulation_steps") is None):
        steps = None
    limit = _number(_given(config, "gradient_clipping"))
    return FileSettings(
        accumulation_steps=_count("gradient_accumulation_steps", steps),
        global_batch_size=_count("train_batch_size", _given(config, "train_batch_size")),
        batch_size=_count("train_micro_batch_size_per_gpu", _given(config, "train_micro_batch_size_per_gpu")),
        max_grad_norm=require_positive('"gradient_clipping" in the DeepSpeed config', limit) if limit else None,
    )


def honour_init_flag(plugin: Any) -> None:
    """Apply `zero3_init_flag: false`. Accelerate ignores it, which makes each later `from_pretrained` a collective."""
    if not plugin.zero3_init_flag:
        from transformers.integrations.deepspeed import unset_hf_deepspeed_config

        unset_hf_deepspeed_config()


def for_engine(config: dict[str, Any], model: Any, padded_size: int, precision: str) -> dict[str, Any]:
    config = copy.deepcopy(config)
    if precision != "fp32":
        # The config need not say so, if that is the type in which the model is stored.
        config[precision] = config.get(precision, {}) | {"enabled": True}
    zero = config["zero_optimization"]
    if zero.get("stage", 0) == 0:
        comm.warn("ZeRO stage 0 runs as stage 1: the update is the same, and the optimizer state is sharded.")
        zero["stage"] = 1
    sized = hasattr(getattr(model, "config", None), "hidden_size")
    _drop_auto(config, keep=_NEED_HIDDEN_SIZE if sized else ())
    # DeepSpeed would reserve its default of 2 GB for any model.
    zero.setdefault("reduce_bucket_size", min(padded_size, 500_000_000))
    for key in ("train_batch_size", *_REPLACED_SECTIONS):
        config.pop(key, None)
    # This timer is on by default, and makes the host wait for the device on each micro-batch.
    config.setdefault("timers", {}).setdefault("throughput", {"enabled": False})
    return config | {
        # The trainer marks each window's end and weights each loss, so these two only pick code paths:
        # with 1 step, an offloaded optimizer would not accumulate.
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 2,
        # Accelerate would set 1.0 unasked. The trainer clips, by any norm.
        "gradient_clipping": 0.0,
        # Accelerate would swap in another optimizer, which the user's scheduler does not hold.
        "zero_force_ds_cpu_optimizer": False,
    }


def _refuse_unsupported(config: dict[str, Any]) -> None:
    for key, fix in _REFUSED.items():
        if _given(config, key):
            raise ConfigurationError(f'The DeepSpeed config sets "{key}", which is not supported. {fix}')
    for key, fix in _REPLACED_SECTIONS.items():
        if _given(config, key) and (values := _own_values(_given(config, f"{key}.params"))):
            raise ConfigurationError(
                f"The DeepSpeed config sets {_section_name(config, key)} with {values}, which is not supported. "
                f'{fix}; remove the section, or set its params to "auto".'
            )
    for part in ("offload_optimizer", "offload_param"):
        if _given(config, f"zero_optimization.{part}.device") == "nvme":
            raise ConfigurationError(f'The DeepSpeed config sets "{part}" to nvme, which is not supported. Use cpu.')
    if (_given(config, "tensor_parallel.autotp_size") or 0) > 1:
        raise ConfigurationError('Only data parallelism is supported. Remove "tensor_parallel" from the config.')
    wide = _given(config, "bf16.enabled") and _given(config, "data_types.grad_accum_dtype") == "fp32"
    if wide and (_given(config, "zero_optimization.stage") or 0) < 2:
        raise ConfigurationError('"grad_accum_dtype": "fp32" with bf16 is not supported below ZeRO stage 2.')


def _own_values(params: Any) -> str:
    """What a section's `params` decide by themselves, in words. Empty if they leave all to the script."""
    params = params if isinstance(params, dict) else {}
    numbers = {key: value for key, value in params.items() if key not in _KERNEL_SWITCHES}
    if not numbers:
        return "DeepSpeed's default values"
    return ", ".join(f"{key}={value}" for key, value in numbers.items() if value != "auto")


def _given(config: Any, path: str) -> Any:
    for key in path.split("."):
        config = config.get(key) if isinstance(config, dict) else None
    return None if config == "auto" else config


def _count(key: str, value: Any) -> int | None:
    return None if value is None else require_count(f'"{key}" in the DeepSpeed config', _number(value))


def _number(value: Any) -> Any:
    """Read "1e-3" and 1e2 as people mean them. Anything else is left for the caller to refuse."""
    if not isinstance(value, (str, float)):
        return value
    try:
        return int(float(value)) if float(value).is_integer() else float(value)
    except ValueError:
        return value


def without_auto(config: dict[str, Any]) -> dict[str, Any]:
    config = copy.deepcopy(config)
    _drop_auto(config, keep=())
    return config


def _drop_auto(section: dict[str, Any], keep: tuple[str, ...]) -> None:
    """Leave to DeepSpeed's defaults each "auto" that Accelerate cannot fill."""
    for key, value in list(section.items()):
        if isinstance(value, dict):
            _drop_auto(value, keep)
        elif value == "auto" and key not in keep:
            del section[key]
