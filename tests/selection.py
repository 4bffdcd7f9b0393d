"""The cases that `make test` runs. The others are marked slow."""

from dataclasses import replace

from tests.layouts import CPU, DDP, FSDP, FSDP1, HSDP, OFFLOAD2, ONE_SIM, SHIPPED, ZERO1, ZERO2, ZERO3, Layout

_FSDP_BF16, _ZERO2_FP16 = Layout("fsdp", 2, "bf16"), Layout("deepspeed_zero2", 2, "fp16")
_LOW_PRECISION = [_FSDP_BF16, _ZERO2_FP16]
QUICK = [*SHIPPED, *_LOW_PRECISION]
# These test code that few backends differ in, or cost much per backend. `make test` runs them on these layouts only.
_QUICK_ONLY_ON = {
    "test_batches": [CPU, FSDP],
    "test_changing_data": [CPU, FSDP],
    "test_data": [CPU, FSDP],
    "test_events": [CPU, DDP],
    "test_tensorboard_logger": [CPU, DDP],
    "test_schedules": [CPU, ZERO2],
    "test_loss_checks": [CPU, DDP],
    "test_own_loss": [CPU],
    "test_verify_own_loss": [],
    "test_architectures": [],
    "test_own_terms": [CPU, FSDP],
    "test_real_models": [CPU, FSDP, ZERO2],
    "test_resumed_state": [CPU, ZERO2],
    "test_fsdp_passes": [FSDP],
    "test_fsdp_weights": [FSDP1],
    "test_unusual_models": [CPU, FSDP],
    "test_exact_models": [CPU, DDP],
    "test_generated": [CPU, DDP, ZERO3],
    "test_verify_batches": [DDP],
    "test_verify_faults": [DDP, FSDP],
    "test_causal_lm": [CPU],
    "test_verify": [CPU, DDP, ZERO2],
    "test_device": [CPU, FSDP, FSDP1, ZERO2],
    "test_weights_argument": [CPU, FSDP],
    "test_derived_weights": [CPU, FSDP],
    "test_export_pretrained": [CPU, FSDP],
    "test_frozen": [CPU],
    "test_predict": [CPU, DDP],
    "test_throughput": [CPU, FSDP],
    "test_resume": [CPU, *_LOW_PRECISION],
    "test_checkpoint_folder": [CPU, DDP],
    "test_features": [CPU],
    "test_verify_features": [],
    "test_terms": [CPU],
    "test_global_loss": [CPU, DDP],
    "test_batch_norm": [CPU, DDP],
    "test_optimizers": [CPU],
    "test_timing": [CPU],
    "test_find_lr": [CPU],
    "test_teacher": [CPU],
    "test_control": [CPU, DDP],
    "test_long_runs": [CPU],
    "test_roll_back": [CPU],
    "test_balanced": [CPU],
    "test_verify_balanced": [DDP],
    "test_ahead": [CPU],
    "test_lost_time": [],
}
# These layouts differ little from another. They run the essential cases, and these modules.
_ONLY_THESE_MODULES_ON = {
    HSDP: ["test_empty_weights", "test_resume_layouts"],
    ZERO1: ["test_weight_edits", "test_resume_layouts", "test_private_apis"],
    FSDP1: ["test_fsdp_weights", "test_device", "test_empty_weights", "test_resume_layouts"],
    ZERO2: [
        *("test_exact_updates", "test_verify", "test_weight_edits", "test_logged_tensors", "test_update_costs"),
        *("test_resumed_state", "test_resume_layouts", "test_format_2", "test_private_apis", "test_released"),
    ],
    ZERO3: [
        *("test_weight_edits", "test_private_apis", "test_empty_weights", "test_resume_layouts", "test_generated"),
        "test_released",
    ],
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
_QUICK_SIM = [replace(layout, sim=True) for layout in (replace(FSDP1, offload=True), OFFLOAD2)]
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
    "test_balanced.test_the_update_is_that_of_one_large_batch": [DDP, FSDP, ZERO2],
    "test_lost_time.test_a_slow_rank_is_named": [FSDP],
    "test_ahead.test_a_pinned_batch_is_copied_before_the_one_ahead_of_it_runs": [ONE_SIM],
    "test_architectures.test_tied_weights_and_embeddings": [CPU, FSDP],
    "test_own_loss.test_a_rule_that_a_later_batch_refutes": [DDP, ZERO3],
    "test_features.test_the_update_is_that_of_one_large_batch": [DDP, FSDP, ZERO2],
    "test_features.test_an_overflow_in_fp16_skips_everything_together": [_ZERO2_FP16],
    "test_roll_back.test_it_ends_as_a_plain_loop_without_the_bad_data_whichever_checkpoints_there_are": [FSDP],
    "test_global_loss.test_dropout_and_ragged_batches_with_fillers": [FSDP, ZERO2, ZERO3],
}
# Tests that take many seconds each, most of them for launches of their own.
SLOW_LAUNCHES = (
    "test_max_restarts_recovers_from_a_killed_rank",
    "test_a_signal_to_the_launcher_saves_and_ends_all",
    "test_a_signal_to_one_rank_saves_and_ends_all[deepspeed",
    "test_an_exception_on_one_rank_ends_all_without_a_launcher[deepspeed",
    "test_digits_reaches_95_percent_and_logs_the_one_process_curves",
    "test_files_as_accelerate_config_writes_them",
    "test_the_script_s_objects_win_over_sections_on_auto[stage3",
    "test_plain_torchrun",
    "test_a_fault_between_two_layouts_as_json",
    "test_a_stop_signal_ends_the_ranks",
    "test_killed_at_seeded_moments[False",
    "test_a_restart_keeps_the_time_out[deepspeed",
    "test_killed_before_each_file_operation_of_a_save",
    "test_one_of_two_ranks_is_killed_inside_a_save[fsdp-0",
    "test_another_layout_resumes",
    "test_a_right_script_under_a_config_that_clips_and_accumulates",
    "test_the_error_of_the_rank_that_failed_first_is_shown",
    "test_a_clip_limit_and_batch_sizes_in_a_deepspeed_file_are_honoured",
    "test_an_unquoted_no_means_full_precision_under_the_launch_scripts",
    "test_training_is_exact_and_the_main_machine_holds_the_logs",
    "test_the_slurm_script_lets_real_ranks_save_and_requeues",
    "test_an_exception_on_one_rank_ends_a_launch",
    "test_any_flipped_bit_in_a_manifest_is_damage_or_changes_nothing_that_a_resume_needs[1",
    "test_scalars_reach_mlflow_through_accelerate",
)


def is_quick(layout, module, name):
    module = module.rpartition(".")[2]
    if layout in _ALSO_ON.get(f"{module}.{name}", ()):
        return True
    if layout == ONE_SIM and module in _WHOLE_ON_ONE_SIM:
        return True
    if layout.sim:
        return layout in [ONE_SIM, *_QUICK_SIM] and f"{module}.{name}" in _ON_QUICK_SIM
    if layout in SHIPPED and f"{module}.{name}" in ESSENTIAL:
        return True
    if module not in _ONLY_THESE_MODULES_ON.get(layout, [module]):
        return False
    return layout in _QUICK_ONLY_ON.get(module, QUICK)
