"""The cases on ranks that `make test` runs. The others are marked slow."""

from dataclasses import replace

from tests.layouts import CPU, DDP, FSDP, FSDP1, HSDP, MAIN, OFFLOAD2, ONE_SIM, SHIPPED, ZERO2, ZERO3, Layout

QUICK = [*SHIPPED, Layout("ddp", 2, "fp16"), Layout("fsdp", 2, "bf16"), Layout("deepspeed_zero2", 2, "fp16")]
# These test code that few backends differ in, or cost much per backend. `make test` runs them on these layouts only.
_QUICK_ONLY_ON = {
    "test_batches": [CPU, FSDP],
    "test_changing_data": [CPU, FSDP],
    "test_data": MAIN,
    "test_events": MAIN,
    "test_tensorboard_logger": [*MAIN, ZERO3],
    "test_schedules": [CPU, ZERO2],
    "test_loss_checks": [CPU, DDP, ZERO3],
    "test_own_loss": [CPU],
    "test_verify_own_loss": [],
    "test_architectures": [],
    "test_own_terms": [CPU, FSDP],
    "test_real_models": [CPU, FSDP, ZERO2],
    "test_resumed_state": [CPU, FSDP, ZERO2],
    "test_fsdp_passes": [FSDP, FSDP1, ZERO3],
    "test_fsdp_weights": [FSDP, FSDP1],
    "test_unusual_models": [CPU, DDP, FSDP, ZERO3],
    "test_generated": [*MAIN, ZERO3],
    "test_verify_batches": [DDP],
    "test_verify_faults": [DDP, FSDP],
    "test_causal_lm": [CPU, FSDP],
    "test_verify": [layout for layout in QUICK if layout not in (ZERO3, HSDP)],
    "test_device": [CPU, FSDP, FSDP1, ZERO2],
    "test_weights_argument": [CPU, FSDP, ZERO3],
    "test_derived_weights": [CPU, FSDP],
    "test_export_pretrained": [CPU, FSDP],
    "test_frozen": [CPU, FSDP],
    "test_predict": [CPU, FSDP, ZERO3],
    "test_throughput": [CPU, FSDP],
}

# Exactness, logging, guards, checkpoints and evaluation: what a device is asked first, also by `make test-gpu`.
ESSENTIAL = [
    "test_device.test_every_micro_batch_reaches_the_update",
    "test_exact_updates.test_adamw_with_groups_and_a_scheduler",
    "test_logged_tensors.test_per_parameter_and_total_norms_equal_numpys_for_any_p",
    "test_logged_tensors.test_histograms_count_each_element_once_and_nan_and_inf_apart",
    "test_guards.test_a_nan_batch_leaves_no_trace",
    "test_resume.test_a_resumed_run_ends_on_the_same_bits",
    "test_metrics.test_evaluation_counts_each_sample_once",
]
_QUICK_SIM = [replace(layout, sim=True) for layout in (FSDP, replace(FSDP1, offload=True), OFFLOAD2)]
_ON_QUICK_SIM = [
    *ESSENTIAL,
    "test_device.test_clipping_a_second_model_on_one_accelerator",
    "test_device.test_a_model_that_only_the_first_rank_has_loaded",
    "test_device_waits.test_the_waits_of_logging_12_tensors",
    "test_device_waits.test_what_the_backend_adds",
    "test_device_saves.test_a_save_pins_nothing_and_its_thread_leaves_the_device_alone",
]
_WHOLE_ON_ONE_SIM = ["test_device", "test_device_waits", "test_simdevice"]
# These cases also run on further layouts than the rest of their module.
_ALSO_ON = {
    "test_architectures.test_tied_weights_and_embeddings": [CPU, FSDP],
    "test_own_loss.test_a_rule_that_a_later_batch_refutes": [DDP, ZERO3],
}


def is_quick(layout, module, name):
    module = module.rpartition(".")[2]
    if layout in _ALSO_ON.get(f"{module}.{name}", ()):
        return True
    if layout == ONE_SIM and module in _WHOLE_ON_ONE_SIM:
        return True
    if layout.sim:
        return layout in [ONE_SIM, *_QUICK_SIM] and f"{module}.{name}" in _ON_QUICK_SIM
    return layout in _QUICK_ONLY_ON.get(module, QUICK)
