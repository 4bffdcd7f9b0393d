"""Start the backend that the launcher's config asks for, or say why it cannot start."""

import functools
import importlib.util
import os
import weakref
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
from accelerate import Accelerator, PartialState
from accelerate.state import is_initialized
from accelerate.utils import DistributedType, InitProcessGroupKwargs, parse_flag_from_env

from disttrain.backends.config import FileSettings, fit_mesh, refuse_unsupported, require_a_mesh
from disttrain.backends.zero import compat as zero_compat
from disttrain.backends.zero import config as zero_config
from disttrain.compat import torch_versions
from disttrain.errors import ConfigurationError, require_count
from disttrain.runtime import comm, devices, preflight, private_names, process_group, shutdown, stalls, watchdog

_LAUNCHED_SIZES = ("WORLD_SIZE", "PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE")
# Accelerate keeps one accumulation setting per process, and each new Accelerator resets it.
_settings: "weakref.WeakKeyDictionary[Accelerator, FileSettings]" = weakref.WeakKeyDictionary()
# For the user, once this process knows whether it is rank 0.
_notes: list[str] = []


@private_names.explained()
def create_accelerator(**kwargs: Any) -> Accelerator:
    """Build an `Accelerator` that really runs the configured backend, also on ranks without a GPU.

    Trainers call this themselves. Call it to pass arguments, or to learn the rank early.

    Args:
        kwargs: For `Accelerator`, such as `log_with` or `kwargs_handlers`.

    Example:
        accelerator = create_accelerator()
        trainer = create_supervised_trainer(model, optimizer, loss_fn, accelerator=accelerator)
    """
    _check_torch()
    if parse_flag_from_env("ACCELERATE_USE_DEEPSPEED") and importlib.util.find_spec("deepspeed") is None:
        raise ConfigurationError("The config asks for DeepSpeed, which is missing. Install the extra `deepspeed`.")
    if not is_initialized():
        _start(kwargs)
    return join(Accelerator(**kwargs))


def join(accelerator: Accelerator | None) -> Accelerator:
    """Check an accelerator against the launcher's config, and connect disttrain's own collectives."""
    if accelerator is None:
        return create_accelerator()
    if accelerator not in _settings:
        _check_torch()
        _refuse_fallback(accelerator)
        refuse_unsupported(accelerator)
        _connect(accelerator)
        _check_precision(accelerator)
        _settings[accelerator] = _read_settings(accelerator)
        if accelerator.distributed_type == DistributedType.DEEPSPEED:
            zero_config.honour_init_flag(accelerator.deepspeed_plugin)
        while _notes:
            comm.announce(_notes.pop(0))
    return accelerator


def settings_of(accelerator: Accelerator) -> FileSettings:
    return _settings[accelerator]


@functools.cache
def _check_torch() -> None:
    torch_versions.require_supported()
    if notice := torch_versions.untested_notice():
        _notes.append(notice)


def _launched_size() -> int:
    return next((int(os.environ[name]) for name in _LAUNCHED_SIZES if name in os.environ), 0)


def _start(kwargs: dict[str, Any]) -> None:
    """Do what must come before Accelerate starts the default process group."""
    ranks, device = _launched_size(), _device_to_come(kwargs)
    handler = next((h for h in kwargs.get("kwargs_handlers") or () if isinstance(h, InitProcessGroupKwargs)), None)
    timeout = _asked_timeout(handler, _asks_for_deepspeed(kwargs))

    def check_machine() -> None:
        if ranks and not _asks_for_cpu(kwargs):
            preflight.refuse_missing_gpus()
        if str(kwargs.get("mixed_precision") or os.environ.get("ACCELERATE_MIXED_PRECISION")) == "bf16":
            preflight.refuse_missing_bf16(device)

    # Without LOCAL_RANK, Accelerate joins no GPU ranks, and _refuse_fallback says so.
    if not ranks or (device.type != "cpu" and "LOCAL_RANK" not in os.environ):
        check_machine()
        return
    backend = handler.to_kwargs().get("backend") if handler else None
    _run_preflight(device, check_machine, backend, timeout)
    if note := fit_mesh(kwargs.get("parallelism_config"), ranks):
        _notes.append(note)
    if handler is None and device.type != "cpu":
        # NCCL's own time-out is 10 minutes, and would end a stalled job before the watchdog has named the cause.
        timeout = timeout or comm.TIMEOUT
        kwargs["kwargs_handlers"] = [*(kwargs.get("kwargs_handlers") or ()), InitProcessGroupKwargs(timeout=timeout)]
    restart = process_group.restart_arguments(timeout)
    if device.type == "cpu" and (ranks > 1 or not torch.accelerator.is_available()):
        _start_cpu_ranks(kwargs, timeout or comm.TIMEOUT, restart)
    elif restart and _asks_for_deepspeed(kwargs):
        # DeepSpeed takes no store, but joins a group that has started.
        backend = backend or torch.distributed.get_default_backend_for_device(device)
        torch.distributed.init_process_group(backend, timeout=timeout, **restart)
    elif restart:
        # Accelerate picks the backend as it did the first time: under FSDP's offload, with gloo for the host's part.
        PartialState(cpu=_asks_for_cpu(kwargs), backend=backend, timeout=timeout, **restart)


def _asks_for_deepspeed(kwargs: dict[str, Any]) -> bool:
    return parse_flag_from_env("ACCELERATE_USE_DEEPSPEED") or kwargs.get("deepspeed_plugin") is not None


def _asks_for_cpu(kwargs: dict[str, Any]) -> bool:
    by_variable = parse_flag_from_env("ACCELERATE_USE_CPU") or os.environ.get("ACCELERATE_TORCH_DEVICE") == "cpu"
    return bool(kwargs.get("cpu")) or by_variable


def _asked_timeout(handler: InitProcessGroupKwargs | None, deepspeed: bool) -> timedelta | None:
    if handler is not None:
        return handler.timeout
    if deepspeed and "DEEPSPEED_TIMEOUT" in os.environ:
        return timedelta(minutes=int(os.environ["DEEPSPEED_TIMEOUT"]))
    return stalls.group_timeout()


def _device_to_come(kwargs: dict[str, Any]) -> torch.device:
    """Where this rank will compute."""
    kind = None if _asks_for_cpu(kwargs) else torch.accelerator.current_accelerator(check_available=True)
    if kind is None or (_launched_size() > 1 and not devices.has_collectives(kind)):
        return torch.device("cpu")
    if named := os.environ.get("ACCELERATE_TORCH_DEVICE"):
        return torch.device(named)
    if int(os.environ.get("LOCAL_RANK", "-1")) < 0:
        return kind
    return torch.device(kind.type, int(os.environ["LOCAL_RANK"]) % torch.accelerator.device_count())


def _run_preflight(
    device: torch.device, check_machine: Callable[[], None], backend: str | None, timeout: timedelta | None
) -> None:
    if preflight.device_infos:
        return
    if process_group.is_started():
        backend = process_group.backend_for(device)
    # NCCL refuses two ranks on one GPU. Whoever chooses gloo for GPUs means to share one.
    preflight.run(device, check_machine, may_share=backend == "gloo", timeout=timeout)
    if note := preflight.idle_gpus(preflight.device_infos):
        _notes.append(note)


def _start_cpu_ranks(kwargs: dict[str, Any], timeout: timedelta, restart: dict[str, Any]) -> None:
    """Without this, Accelerate runs the ranks as unrelated processes or swaps the backend for DDP."""
    os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"  # FSDP1 refuses "cpu:0".
    kwargs.pop("cpu", None)  # With this argument, Accelerate would leave DeepSpeed out.
    if _asks_for_deepspeed(kwargs):
        # DeepSpeed reads this on import, and would otherwise take any accelerator that it finds.
        os.environ["DS_ACCELERATOR"] = "cpu"
        zero_compat.skip_shared_memory_op()
        os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
        if restart:
            torch.distributed.init_process_group("gloo", timeout=timeout, **restart)
        PartialState(backend="gloo", timeout=timeout)
        return
    state = PartialState(cpu=True, timeout=timeout, **restart)
    plugin = kwargs.get("fsdp_plugin")
    if parse_flag_from_env("ACCELERATE_USE_FSDP") or plugin is not None:
        # Both need a GPU. The backend copies rank 0's weights to the others itself.
        os.environ["FSDP_SYNC_MODULE_STATES"] = os.environ["FSDP_CPU_RAM_EFFICIENT_LOADING"] = "false"
        # No public switch exists: Accelerate turns only a multi-GPU state into FSDP.
        state.distributed_type = DistributedType.MULTI_GPU
        version = os.environ.get("FSDP_VERSION") if plugin is None else str(plugin.fsdp_version)
        if version == "2" and torch.accelerator.is_available():
            require_a_mesh(state.num_processes)


def _connect(accelerator: Accelerator) -> None:
    if process_group.is_started() and comm.world.group is None:
        deepspeed = accelerator.distributed_type == DistributedType.DEEPSPEED
        timeout = _asked_timeout(accelerator.init_handler, deepspeed) or process_group.chosen_timeout(deepspeed)
        # The preflight has not run yet if the script built the Accelerator itself.
        _run_preflight(accelerator.device, lambda: None, None, timeout)
        comm.connect(timeout)
    watchdog.start()
    shutdown.register()


def _check_precision(accelerator: Accelerator) -> None:
    """Only now is the precision of a DeepSpeed file known."""
    if accelerator.mixed_precision == "bf16":
        preflight.refuse_missing_bf16(accelerator.device)
        preflight.warn_of_emulated_bf16(accelerator.device)
    is_deepspeed = accelerator.distributed_type == DistributedType.DEEPSPEED
    if accelerator.mixed_precision == "fp16" and is_deepspeed and not zero_compat.runs_fp16():
        raise ConfigurationError(
            f"The config asks for fp16, which DeepSpeed does not run on this machine's {accelerator.device.type}. "
            "Use bf16 or full precision: change mixed_precision, or fp16.enabled in the deepspeed_config_file."
        )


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
