"""The layouts that tests run on."""

from dataclasses import dataclass

from tests.launching import ROOT


@dataclass(frozen=True)
class Layout:
    config: str
    ranks: int
    precision: str = "no"
    gpu: bool = False
    # A DeepSpeed JSON file in tests/configs, in place of the shipped config's own settings.
    deepspeed_file: str | None = None

    @property
    def id(self):
        parts = [self.deepspeed_file or self.config, self.ranks, self.precision, self.gpu and "gpu"]
        return "-".join(str(part) for part in parts if part not in ("no", False))

    @property
    def is_zero(self):
        return self.config.startswith("deepspeed")

    @property
    def is_sharded(self):
        return self.config not in ("cpu", "ddp")

    def launch_arguments(self):
        """The config and the launcher's flags."""
        flags = [] if self.precision == "no" else ["--mixed_precision", self.precision]
        if self.deepspeed_file is None:
            return self.config, flags
        folder = ROOT / "tests" / "configs"
        return folder / "deepspeed_file.yaml", [
            *flags,
            "--deepspeed_config_file",
            folder / f"{self.deepspeed_file}.json",
        ]


CPU = Layout("cpu", 1)
DDP = Layout("ddp", 2)
FSDP = Layout("fsdp", 2)
FSDP1 = Layout("fsdp1", 2)
HSDP = Layout("hsdp", 4)
ZERO1, ZERO2, ZERO3 = (Layout(f"deepspeed_zero{stage}", 2) for stage in (1, 2, 3))
# By default ZeRO-3 keeps a tiny model gathered, which hides mistakes.
ZERO3_TIGHT = Layout("deepspeed_zero3", 3, deepspeed_file="zero3_tight")
OFFLOAD2 = Layout("deepspeed_zero2", 2, deepspeed_file="zero2_offload")
OFFLOAD3 = Layout("deepspeed_zero3", 2, deepspeed_file="zero3_offload")

MAIN = [CPU, DDP, FSDP, ZERO2]
SHIPPED = [CPU, DDP, FSDP, FSDP1, HSDP, ZERO1, ZERO2, ZERO3]
THREE_RANKS = [Layout(c, 3) for c in ("ddp", "fsdp", "fsdp1", "deepspeed_zero1", "deepspeed_zero2")] + [ZERO3_TIGHT]
EVERY = [*SHIPPED, *THREE_RANKS, OFFLOAD2, OFFLOAD3]

_KINDS = [CPU, DDP, FSDP, FSDP1, ZERO1, ZERO2, ZERO3]
BF16 = [Layout(layout.config, layout.ranks, "bf16") for layout in _KINDS]
FP16 = [Layout(layout.config, layout.ranks, "fp16") for layout in _KINDS]
GPU = [Layout(layout.config, layout.ranks, gpu=True) for layout in SHIPPED[1:]]
GPU_LOW_PRECISION = [Layout(low.config, low.ranks, low.precision, gpu=True) for low in BF16[1:] + FP16[1:]]

# What `make test` launches. The cases of the other CPU layouts are marked slow.
QUICK = [*SHIPPED, Layout("ddp", 2, "fp16"), Layout("fsdp", 2, "bf16")]
QUICK += [Layout("deepspeed_zero2", 2, "fp16")]
# These test code that few backends differ in, or cost much per backend. `make test` runs them on these layouts only.
_QUICK_ONLY_ON = {
    "tests.test_batches": [CPU, FSDP],
    "tests.test_changing_data": [CPU, FSDP],
    "tests.test_schedules": [CPU, ZERO2],
    "tests.test_loss_checks": [CPU, DDP, ZERO3],
    "tests.test_own_terms": [CPU, FSDP],
    "tests.test_real_models": [CPU, FSDP, ZERO2],
    "tests.test_resumed_state": [CPU, FSDP, ZERO2],
    "tests.test_fsdp_passes": [FSDP, FSDP1, ZERO3],
    "tests.test_fsdp_weights": [FSDP, FSDP1],
    "tests.test_unusual_models": [CPU, DDP, FSDP, ZERO2, ZERO3],
    "tests.test_verify_batches": [DDP],
    "tests.test_verify_faults": [DDP, FSDP],
    "tests.test_causal_lm": [CPU, FSDP, ZERO2],
    "tests.test_verify": [layout for layout in QUICK if layout not in (ZERO3, HSDP)],
}


def is_quick(layout, module):
    return layout in _QUICK_ONLY_ON.get(module, QUICK)
