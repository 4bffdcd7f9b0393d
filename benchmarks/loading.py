"""A rank's peak memory while a tied Llama of 152M parameters is loaded, trained, saved, resumed and exported."""

import json
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import transformers

import disttrain
from benchmarks.timing import DEVICE, print_table
from disttrain.checkpoint import export_pretrained
from disttrain.handlers import Checkpoint

RANKS = 4
SIZES = {"hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": 9, "num_attention_heads": 16}
STAGES = ("Until the engine starts", "Until the trainer exists", "Train", "Save", "Resume", "Export")
# The config, how the model is made, and whether the run goes on once the trainer exists.
RUNS = {
    "FSDP2, `from_pretrained`": ("fsdp", "whole", False),
    "FSDP2, from the seed": ("fsdp", "seed", False),
    "FSDP2, `weights=`": ("fsdp", "weights", True),
    "FSDP2, `weights=`, `sync_each_batch=True`": ("fsdp", "sync", True),
    "FSDP1, `weights=`": ("fsdp1", "weights", False),
    "ZeRO-3, `from_pretrained`": ("deepspeed_zero3", "whole", False),
    "ZeRO-3, `weights=`": ("deepspeed_zero3", "weights", True),
}


def config_of(**sizes: int) -> transformers.LlamaConfig:
    return transformers.LlamaConfig(
        **{"vocab_size": 35_200, **SIZES, **sizes}, tie_word_embeddings=True, use_cache=False
    )


class Peaks:
    """Linux's high-water mark of the resident size, which includes mapped files; on a GPU, of the allocations."""

    def __init__(self) -> None:
        self.found: dict[str, int] = {}
        self._take()
        self._start = self._take()

    def _take(self) -> int:
        if DEVICE.type == "cuda":
            peak = torch.cuda.max_memory_allocated()
            torch.cuda.reset_peak_memory_stats()
            return peak
        (line,) = (line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM"))
        Path("/proc/self/clear_refs").write_text("5")
        return int(line.split()[1]) * 1024

    def note(self, stage: str) -> None:
        self.found[stage] = self._take() - self._start


def trainer_from(base: Path, how: str) -> disttrain.Engine:
    if how == "whole":
        model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    else:
        with disttrain.empty_weights():
            config = transformers.AutoConfig.from_pretrained(base)
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    return disttrain.create_supervised_trainer(
        model,
        torch.optim.AdamW(model.parameters()),
        weights=base if how in ("weights", "sync") else None,
        gradient_accumulation_steps=2,
        sync_each_batch=how == "sync",
        seed=0,
    )


def on_a_rank(folder: Path, how: str, goes_on: bool) -> None:
    accelerator = disttrain.create_accelerator()
    tokens = torch.arange(16).view(1, 16)
    data = [{"input_ids": tokens, "labels": tokens}] * (4 * accelerator.num_processes)
    # A tiny model goes first, so that what is imported on demand does not count as the model's.
    trainer_from(folder / "tiny", how).run(data, max_iters=1)
    peaks = Peaks()
    if accelerator.deepspeed_plugin is not None:
        import deepspeed

        initialize = deepspeed.initialize
        deepspeed.initialize = lambda *args, **kwargs: peaks.note(STAGES[0]) or initialize(*args, **kwargs)
    trainer = trainer_from(folder / "base", how)
    peaks.note(STAGES[1])
    if goes_on:
        with tempfile.TemporaryDirectory(dir=folder) as own:
            (run,) = accelerator.gather_for_metrics([own], use_gather_object=True)[:1]
            handle = trainer.add_event_handler(disttrain.Events.EPOCH_COMPLETED, peaks.note, "Train")
            Checkpoint(Path(run) / "checkpoints").attach(trainer)
            trainer.run(data)
            peaks.note("Save")
            handle.remove()
            # The finished run starts again from 0, and so loads its checkpoint.
            trainer.run(data)
            peaks.note("Resume")
            export_pretrained(trainer, Path(run) / "model", dtype=torch.bfloat16)
            peaks.note("Export")
    (folder / f"peaks-{accelerator.process_index}.json").write_text(json.dumps(peaks.found))


def write_models(folder: Path, **sizes: int) -> int:
    """Returns the bytes of the model in float32."""
    tiny = {"vocab_size": 32, "hidden_size": 32, "intermediate_size": 8, "num_hidden_layers": 1}
    transformers.LlamaForCausalLM(config_of(**tiny)).save_pretrained(folder / "tiny")
    model = transformers.AutoModelForCausalLM.from_config(config_of(**sizes), dtype=torch.bfloat16)
    model.save_pretrained(folder / "base")
    return 4 * model.num_parameters()


def measure(folder: Path, config: str, how: str, goes_on: bool) -> dict[str, int]:
    """The peak bytes above the start in each stage, on the worst rank."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher = ["-m", "accelerate.commands.launch", "--config_file", f"configs/{config}.yaml"]
    launcher += ["--num_processes", RANKS, "--main_process_ip", "127.0.0.1", "--main_process_port", port]
    command = [sys.executable, *launcher, "-m", "benchmarks.loading", folder, how, int(goes_on)]
    # glibc then returns each freed tensor at once, so that the peak shows what was in use.
    env = {"MALLOC_MMAP_THRESHOLD_": str(2**17), "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"} | os.environ
    finished = subprocess.run(list(map(str, command)), env=env, capture_output=True, text=True)
    if finished.returncode:
        raise RuntimeError(finished.stdout + finished.stderr)
    ranks = [json.loads((folder / f"peaks-{rank}.json").read_text()) for rank in range(RANKS)]
    return {stage: max(peaks[stage] for peaks in ranks) for stage in ranks[0]}


def main() -> None:
    if sys.platform != "linux" or (DEVICE.type == "cuda" and torch.cuda.device_count() < RANKS):
        print(f"\nThe loading benchmark needs Linux, and on GPUs {RANKS} of them.")
        return
    rows = []
    with tempfile.TemporaryDirectory() as name:
        size = write_models(Path(name))
        for label, run in RUNS.items():
            peaks = measure(Path(name), *run)
            rows.append((label, *(f"{peaks[stage] / size:.2f}" if stage in peaks else "" for stage in STAGES)))
    print_table(f"Peak per rank, in models of {size / 2**20:.0f} MiB", ("", *STAGES), rows)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        on_a_rank(Path(sys.argv[1]), sys.argv[2], sys.argv[3] == "1")
    else:
        main()
