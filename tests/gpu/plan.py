"""What runs on a machine with so many GPUs, the most telling first."""

from dataclasses import replace

from tests.gpu.runs import Benchmark, Tests
from tests.layouts import CPU, DDP, FSDP, FSDP1, HSDP, OFFLOAD2, ZERO2, ZERO3
from tests.selection import ESSENTIAL

_LOW_PRECISION = [
    "test_precision.test_low_precision_takes_effect_and_stays_close",
    "test_logged_tensors.test_a_gradient_of_3_4_logs_5_before_clipping_and_1_after_under_any_loss_scale",
]
_TESTS = {
    "no": [*ESSENTIAL, "test_device.test_the_optimizer_kernels_of_a_gpu", "test_device.test_clipping_large_tensors"],
    "bf16": [*_LOW_PRECISION, "test_guards.test_a_nan_batch_leaves_no_trace"],
    "fp16": [
        *_LOW_PRECISION,
        "test_precision.test_an_overflow_on_one_rank_skips_optimizer_and_scheduler_on_all",
        "test_resume.test_the_loss_scale_resumes",
    ],
}
# The doctor's trial fits any number of ranks. The other tests' windows divide among four at most.
_TRIAL = "gpu.trial.test_the_doctors_trial"


def runs_for(gpus, simulated=False):
    # A single rank is not wrapped in DDP.
    ranks, replicas = (2, "DDP") if gpus > 1 else (1, "NCCL")

    def tests(name, layout, trial_only=False, **changes):
        layout = replace(layout, gpu=not simulated, sim=simulated, **{"ranks": ranks} | changes)
        return Tests(name, layout, [_TRIAL] + ([] if trial_only else _TESTS[layout.precision]))

    runs = [
        tests("one process", CPU, ranks=1),
        tests("NCCL", DDP, ranks=1),
        *([tests("DDP", DDP)] if gpus > 1 else []),
        tests("FSDP2", FSDP),
        tests("FSDP2 bf16", FSDP, precision="bf16"),
        tests(f"{replicas} fp16", DDP, precision="fp16"),
        tests("ZeRO-2 fp16", ZERO2, precision="fp16"),
        tests("ZeRO-3 bf16", ZERO3, precision="bf16"),
        tests("FSDP1 offload", FSDP1, offload=True),
        tests("ZeRO-2 offload", OFFLOAD2),
        tests("DDP shared", DDP, ranks=2, shared=True),
    ]
    if gpus == 1:
        runs += [tests("FSDP2 shared", FSDP, ranks=2, shared=True), tests("ZeRO-2 shared", ZERO2, ranks=2, shared=True)]
    if gpus > 2:
        runs.append(tests("FSDP2 all", FSDP, trial_only=True, ranks=gpus))
    if gpus >= HSDP.ranks:
        runs.append(tests("HSDP", HSDP, ranks=HSDP.ranks))
    if not simulated:
        backends = {replicas: DDP, "FSDP2": FSDP, "ZeRO-2": ZERO2}
        runs += [Benchmark(f"benchmark {name}", "distributed", x.config, gpus) for name, x in backends.items()]
        runs.append(Benchmark("benchmark logging", "monitoring"))
    return runs
