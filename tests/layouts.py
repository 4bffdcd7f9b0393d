"""The layouts that tests run on."""

from dataclasses import dataclass, replace

from tests.launching import ROOT


@dataclass(frozen=True)
class Layout:
    config: str
    ranks: int
    precision: str = "no"
    gpu: bool = False
    # A DeepSpeed JSON file in tests/configs, in place of the shipped config's own settings.
    deepspeed_file: str | None = None
    # On the simulated device of tests/simdevice.
    sim: bool = False
    # FSDP keeps its shards on the host. DeepSpeed's offload is set in its file.
    offload: bool = False
    # The simulated device has no float64, as Apple's GPUs have none.
    no_float64: bool = False
    # All ranks compute on the first device, and talk over gloo.
    shared: bool = False

    @property
    def id(self):
        parts = [self.deepspeed_file or self.config, self.ranks, self.precision]
        parts += [name for name in ("offload", "no_float64", "shared", "gpu", "sim") if getattr(self, name)]
        return "-".join(str(part) for part in parts if part != "no")

    @property
    def device(self):
        return "cuda" if self.gpu else "sim" if self.sim else "cpu"

    @property
    def offloads(self):
        return self.offload or "offload" in (self.deepspeed_file or "")

    @property
    def is_zero(self):
        return self.config.startswith("deepspeed")

    @property
    def is_sharded(self):
        return self.config not in ("cpu", "ddp")

    def launch_arguments(self):
        """The config and the launcher's flags."""
        flags = [] if self.precision == "no" else ["--mixed_precision", self.precision]
        flags += ["--fsdp_offload_params", "true"] if self.offload else []
        folder = ROOT / "tests" / "configs"
        if self.config == "cpu" and self.device != "cpu":
            return folder / "one_device.yaml", flags
        if self.deepspeed_file is None:
            return self.config, flags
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

OFFLOAD1 = Layout("deepspeed_zero1", 2, deepspeed_file="zero1_offload")
_OFFLOADS = [replace(FSDP, offload=True), replace(FSDP1, offload=True), OFFLOAD1, OFFLOAD2, OFFLOAD3]
# With one rank, FSDP1 does not shard, and takes other paths.
_ONE_RANK_OFFLOAD = Layout("fsdp1", 1, offload=True)
_LOW_PRECISION_OFFLOADS = [replace(_OFFLOADS[0], precision="fp16"), replace(OFFLOAD2, precision="bf16")]

GPU = [replace(layout, gpu=True) for layout in [*SHIPPED[1:], *_OFFLOADS]]
GPU_LOW_PRECISION = [replace(layout, gpu=True) for layout in BF16[1:] + FP16[1:]]
ONE_SIM = replace(CPU, sim=True)
SIM = [replace(layout, sim=True) for layout in [*SHIPPED, *_OFFLOADS, _ONE_RANK_OFFLOAD]]
SIM_LOW_PRECISION = [replace(layout, sim=True) for layout in BF16 + FP16 + _LOW_PRECISION_OFFLOADS]
NO_FLOAT64 = replace(ONE_SIM, no_float64=True)
DEVICES = GPU + SIM
DEVICES_LOW_PRECISION = GPU_LOW_PRECISION + SIM_LOW_PRECISION
DEVICES_FP16 = [layout for layout in DEVICES_LOW_PRECISION if layout.precision == "fp16"]
FSDP_DEVICES = [layout for layout in DEVICES if "sdp" in layout.config]
# One of each family, for cases that do not depend on the finer differences.
_FAMILIES = [CPU, DDP, FSDP, _OFFLOADS[1], OFFLOAD2, ZERO3]
MAIN_DEVICES = [layout for layout in DEVICES if replace(layout, gpu=False, sim=False) in _FAMILIES]
