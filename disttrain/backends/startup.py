"""Start the backend that the launcher's config asks for, or say why it cannot start."""

import importlib.util
import os
import weakref
from typing import Any

import torch
from accelerate import Accelerator, PartialState
from accelerate.state import is_initialized
from accelerate.utils import DistributedType, InitProcessGroupKwargs, parse_flag_from_env

from disttrain import comm
from disttrain.backends import shutdown, watchdog, zero_config
from disttrain.backends.base import FileSettings
from disttrain.errors import ConfigurationError, require_count

_LAUNCHED_SIZES = ("WORLD_SIZE", "PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE")
# Accelerate keeps one accumulation setting per process, and each new Accelerator resets it.
_settings: "weakref.WeakKeyDictionary[Accelerator, FileSettings]" = weakref.WeakKeyDictionary()


def create_accelerator(**kwargs: Any) -> Accelerator:
    """Build an `Accelerator` that really runs the configured backend, also on ranks without a GPU.

    Trainers call this themselves. Call it to pass `Accelerator` arguments, or to learn the rank early:

        accelerator = create_accelerator(log_with="mlflow")
        trainer = create_supervised_trainer(model, optimizer, loss_fn, accelerator=accelerator)
    """
    if parse_flag_from_env("ACCELERATE_USE_DEEPSPEED") and importlib.util.find_spec("deepspeed") is None:
        raise ConfigurationError("The config asks for DeepSpeed, which is missing. Install the extra `deepspeed`.")
    if not is_initialized():
        _separate_restarts()
        if _launched_size() and not torch.accelerator.is_available():
            _start_cpu_ranks(kwargs)
    return join(Accelerator(**kwargs))


def join(accelerator: Accelerator | None) -> Accelerator:
    """Check an accelerator against the launcher's config, and connect disttrain's own collectives."""
    if accelerator is None:
        return create_accelerator()
    if accelerator not in _settings:
        _refuse_fallback(accelerator)
        _refuse_unsupported(accelerator)
        _settings[accelerator] = _read_settings(accelerator)
        if accelerator.distributed_type == DistributedType.DEEPSPEED:
            zero_config.honour_init_flag(accelerator.deepspeed_plugin)
        comm.connect()
        watchdog.start()
        shutdown.register()
    return accelerator


def settings_of(accelerator: Accelerator) -> FileSettings:
    return _settings[accelerator]


def _launched_size() -> int:
    return next((int(os.environ[name]) for name in _LAUNCHED_SIZES if name in os.environ), 0)


def _separate_restarts() -> None:
    """Keep restarted ranks from reading the addresses that the dead ones left in the launcher's store."""
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    if attempt == "0" or torch.distributed.is_initialized():
        return
    store, rank, size = next(torch.distributed.rendezvous("env://"))
    store = torch.distributed.PrefixStore(f"attempt-{attempt}", store)
    device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    backend = torch.distributed.get_default_backend_for_device(device)
    torch.distributed.init_process_group(backend, store=store, rank=rank, world_size=size)


def _start_cpu_ranks(kwargs: dict[str, Any]) -> None:
    """Without this, Accelerate runs the ranks as unrelated processes or swaps the backend for DDP."""
    os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"  # Not "cpu:0", which FSDP1 refuses.
    if parse_flag_from_env("ACCELERATE_USE_DEEPSPEED") or kwargs.get("deepspeed_plugin") is not None:
        import deepspeed.ops

        # Private: spares 40 s of compiling a shared-memory op that only inference uses.
        deepspeed.ops.__compatible_ops__.pop("deepspeed_shm_comm", None)
        os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
        handlers = list(kwargs.get("kwargs_handlers") or [])
        own = next((h for h in handlers if isinstance(h, InitProcessGroupKwargs)), None)
        gloo = InitProcessGroupKwargs(backend="gloo", timeout=own.timeout if own else None)
        kwargs["kwargs_handlers"] = [h for h in handlers if h is not own] + [gloo]
        PartialState(**gloo.to_kwargs() | {"backend": "gloo"})
        return
    state = PartialState(cpu=True)
    if parse_flag_from_env("ACCELERATE_USE_FSDP") or kwargs.get("fsdp_plugin") is not None:
        # Both need a GPU. The backend copies rank 0's weights to the others itself.
        os.environ["FSDP_SYNC_MODULE_STATES"] = os.environ["FSDP_CPU_RAM_EFFICIENT_LOADING"] = "false"
        # No public switch exists: Accelerate turns only a multi-GPU state into FSDP.
        state.distributed_type = DistributedType.MULTI_GPU


def _refuse_fallback(accelerator: Accelerator) -> None:
    fix = "Start the script with `accelerate launch`, and build any Accelerator with disttrain.create_accelerator()."
    started = accelerator.distributed_type
    for kind in (DistributedType.FSDP, DistributedType.DEEPSPEED):
        if parse_flag_from_env(f"ACCELERATE_USE_{kind.value}") and started != kind:
            raise ConfigurationError(f"The config asks for {kind.value}, but Accelerate started {started.value}. {fix}")
    if _launched_size() > accelerator.num_processes:
        raise ConfigurationError(
            f"{_launched_size()} ranks were launched, but Accelerate joined {accelerator.num_processes}. {fix}"
        )
    # Accelerate's one-process launcher sets these three only when it was asked for more processes.
    if not _launched_size() and {"ACCELERATE_USE_CPU", "MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
        raise ConfigurationError(
            "Several processes were asked for, but the launcher started one (MULTI_CPU needs MPI). Use "
            "configs/ddp.yaml, which also runs without a GPU. If one process is meant, unset MASTER_ADDR."
        )


def _refuse_unsupported(accelerator: Accelerator) -> None:
    if accelerator.distributed_type in (DistributedType.XLA, DistributedType.MEGATRON_LM):
        raise ConfigurationError(f"{accelerator.distributed_type.value} is not supported. Use DDP, FSDP or DeepSpeed.")
    if accelerator.mixed_precision not in ("no", "bf16", "fp16"):
        raise ConfigurationError(f"mixed_precision {accelerator.mixed_precision} is not supported. Use bf16 or fp16.")
    for size in ("tp_size", "cp_size", "sp_size"):
        if getattr(accelerator.parallelism_config, size, 1) > 1:
            raise ConfigurationError(f"Only data parallelism is supported. Set {size} to 1 in the config.")


def _read_settings(accelerator: Accelerator) -> FileSettings:
    plugin = accelerator.gradient_state.plugin_kwargs
    deepspeed = accelerator.distributed_type == DistributedType.DEEPSPEED
    settings = zero_config.read_settings(accelerator.deepspeed_plugin) if deepspeed else FileSettings()
    steps = accelerator.gradient_accumulation_steps
    if steps != 1 or "ACCELERATE_GRADIENT_ACCUMULATION_STEPS" in os.environ:
        if settings.accumulation_steps not in (None, steps):
            raise ConfigurationError(
                f"gradient_accumulation_steps is {steps} for Accelerate, but {settings.accumulation_steps} in "
                "the DeepSpeed config. Remove one of them."
            )
        settings.accumulation_steps = require_count("The launcher's gradient_accumulation_steps", steps)
    settings.sync_each_batch = bool(plugin.get("sync_each_batch"))
    return settings
