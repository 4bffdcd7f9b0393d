"""What runs on a machine with so many GPUs, in parts, the most telling first."""

from dataclasses import dataclass, replace

from tests.gpu.runs import Benchmark, Tests
from tests.layouts import CPU, DDP, FSDP, FSDP1, HSDP, OFFLOAD2, OFFLOAD3, ZERO1, ZERO2, ZERO3

# The doctor's trial fits any number of ranks. The other tests' windows divide among four at most.
_TRIAL = "gpu.trial.test_the_doctors_trial"
_CLOSE = "test_precision.test_low_precision_takes_effect_and_stays_close"
_UPDATES = {
    "no": [
        "test_device.test_every_micro_batch_reaches_the_update",
        "test_exact_updates.test_adamw_with_groups_and_a_scheduler",
        "test_device.test_the_optimizer_kernels_of_a_gpu",
        "test_device.test_clipping_large_tensors",
    ],
    "bf16": [_CLOSE],
    "fp16": [_CLOSE, "test_precision.test_an_overflow_on_one_rank_skips_optimizer_and_scheduler_on_all"],
}
_UNSCALED = "test_logged_tensors.test_a_gradient_of_3_4_logs_5_before_clipping_and_1_after_under_any_loss_scale"
_GUARD, _RESUME = "test_guards.test_a_nan_batch_leaves_no_trace", "test_resume.test_a_resumed_run_ends_on_the_same_bits"
_LOGS = {
    "no": [
        _TRIAL,
        "test_logged_tensors.test_per_parameter_and_total_norms_equal_numpys_for_any_p",
        "test_logged_tensors.test_histograms_count_each_element_once_and_nan_and_inf_apart",
        "test_throughput.test_flops_of_linear_layers_on_any_layout",
        "test_metrics.test_evaluation_counts_each_sample_once",
        _GUARD,
        _RESUME,
    ],
    "bf16": [_TRIAL, _UNSCALED, _GUARD, _RESUME],
    "fp16": [_TRIAL, _UNSCALED, "test_resume.test_the_loss_scale_resumes"],
}
_OUT_OF_MEMORY = "test_out_of_memory.test_a_batch_too_large_for_the_device_is_explained_and_a_smaller_one_trains"
_COMPILED = "test_exact_models.test_the_default_compiler_gives_the_same_update"


@dataclass
class Part:
    name: str
    runs: list
    # Whether its runs would disturb each other.
    needs_the_whole_device: bool = False


def parts_for(gpus, simulated=False):
    # A single rank is not wrapped in DDP.
    ranks, replicas = (2, "DDP") if gpus > 1 else (1, "NCCL")

    def placed(layout, **changes):
        own = {"ranks": 1 if layout is CPU else ranks, "gpu": not simulated, "sim": simulated}
        return replace(layout, **own | changes)

    def runs(layouts, *tables):
        return [
            Tests(f"{name} {'fp32' if x.precision == 'no' else x.precision}", x, tests)
            for name, x in layouts
            if (tests := [test for table in tables for test in table[x.precision]])
        ]

    named = {"one process": CPU, replicas: DDP, "FSDP2": FSDP, "FSDP1": FSDP1}
    named |= {"ZeRO-1": ZERO1, "ZeRO-2": ZERO2, "ZeRO-3": ZERO3}

    def on(*names, precision="no"):
        return [(name, placed(named[name], precision=precision)) for name in names]

    # On one GPU, only ranks that share it really shard and reduce.
    sharing = {"DDP": DDP} | ({"FSDP2": FSDP, "ZeRO-2": ZERO2} if gpus == 1 else {})
    several = [(f"{name} shared", placed(layout, ranks=2, shared=True)) for name, layout in sharing.items()]
    several += [("HSDP", placed(HSDP, ranks=HSDP.ranks))] if gpus >= HSDP.ranks else []
    each_backend = [*on(*named), *several, *on(*named, precision="bf16"), *on(*named, precision="fp16")]
    offloads = [(f"{name} offload", placed(named[name], offload=True)) for name in ("FSDP2", "FSDP1")]
    offloads += [("ZeRO-2 offload", placed(OFFLOAD2)), ("ZeRO-3 offload", placed(OFFLOAD3))]
    logging = [*on("one process", "FSDP2", "ZeRO-3"), *several]
    logging += [*on("FSDP2", "ZeRO-3", precision="bf16"), *on(replicas, "ZeRO-2", precision="fp16")]
    largest = [Tests("FSDP2 all fp32", placed(FSDP, ranks=gpus), [_TRIAL])] if gpus > 2 else []
    # The simulated device has no compiler and no speed of its own, so CPU ranks stand in for it.
    compiling = [(name, replace(layout, sim=False)) for name, layout in on("one process", "FSDP2", "ZeRO-2")]
    briefly = ("--rehearse",) if simulated else ()
    benchmarks = [
        Benchmark(f"benchmark {name}", "distributed", named[name].config, gpus, not simulated, briefly)
        for name in (replicas, "FSDP2", "ZeRO-2")
    ]
    return [
        Part("updates", runs(each_backend, _UPDATES)),
        Part("offload", runs(offloads, _UPDATES, _LOGS)),
        Part("logs", runs(logging, _LOGS) + largest),
        Part("memory", runs(on("one process", "FSDP2", "ZeRO-2"), {"no": [_OUT_OF_MEMORY]}), True),
        Part("compile", runs(compiling, {"no": [_COMPILED]})),
        Part("llama", [Benchmark("benchmark Llama", "llama", gpu=not simulated)], True),
        Part("benchmarks", [*benchmarks, Benchmark("benchmark logging", "monitoring", gpu=not simulated)], True),
    ]
