"""Plants one fault at a time in a copy of the checkout, and says which is the smallest suite that finds it.

A suite first runs only its cases in the files and on the layout that the fault names, which takes seconds. Only if
those pass does all of it run.
"""

import argparse
import re
import shutil
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from tests.launching import ROOT, environment, run

_COMMANDS = {"quick": "make test", "all": "make test-all"}


@dataclass
class Fault:
    name: str
    file: str
    right: str
    wrong: str
    layout: str
    tests: str


FAULTS = [
    # Backends
    Fault(
        "DDP does not reduce parameters that a pass left out",
        "backends/ddp.py",
        "if torch_compat.ddp_reduces_this_pass(self.module):",
        "if False:",
        "ddp-2",
        "models/test_exact_models.py",
    ),
    Fault(
        "FSDP2 reduces only what this rank used",
        "backends/fsdp/compat.py",
        "        _reduce_unused_parameters(state)",
        "        pass",
        "fsdp-2",
        "models/test_exact_models.py",
    ),
    Fault(
        "FSDP sums the gradients of scalar parameters",
        "backends/fsdp/wrapping.py",
        "parameter.grad /= comm.world.size",
        "pass",
        "fsdp-2",
        "supervised/test_exact_updates.py",
    ),
    Fault(
        "FSDP1 with offload keeps only the last micro-batch",
        "backends/fsdp/compat.py",
        "on_host.add_(earlier)",
        "pass",
        "fsdp1-2-offload-sim",
        "backends/test_device.py",
    ),
    Fault(
        "ZeRO-2 with offload carries a skipped update's gradient into the next",
        "backends/zero/compat.py",
        "            self.zero.step()\n",
        "            pass\n",
        "zero2_offload-2-sim",
        "supervised/test_guards.py",
    ),
    Fault(
        "ZeRO-3 takes a shard's padding for weights",
        "backends/zero/compat.py",
        "min(size, parameter.ds_numel - comm.world.rank * size)",
        "size",
        "deepspeed_zero3-2",
        "logs/test_logged_tensors.py",
    ),
    Fault(
        "An overflow does not lower torch's loss scale",
        "backends/precision.py",
        "self._update(torch.inf)",
        "self._update(0.0)",
        "ddp-2-fp16-sim",
        "backends/test_precision.py",
    ),
    # Weighting
    Fault(
        "Batches weigh alike, whatever they count",
        "supervised/objective.py",
        "micro.count / window.global_count if",
        "1 / (len(window.local_batches) * comm.world.size) if",
        "cpu-1",
        "supervised/test_exact_updates.py",
    ),
    Fault(
        "The backends' mean over the ranks is not undone",
        "backends/model.py",
        "weight * comm.world.size)",
        "weight)",
        "ddp-2",
        "supervised/test_exact_updates.py",
    ),
    Fault(
        "A filler counts in a summed loss",
        "supervised/objective.py",
        "0.0 if micro.is_filler else 1.0",
        "1.0",
        "fsdp-2",
        "supervised/test_exact_updates.py",
    ),
    Fault(
        "Terms are counted on this rank alone",
        "supervised/objective.py",
        'comm.merge_objects("count the terms", local, _add_by_name)',
        "local",
        "fsdp-2",
        "losses/test_terms.py",
    ),
    Fault(
        "Weight decay moves unused parameters",
        "backends/model.py",
        "self.parameters[name].grad = None\n        return nullcontext()",
        "pass\n        return nullcontext()",
        "fsdp-2",
        "models/test_exact_models.py",
    ),
    # Logs
    Fault(
        "Every rank adds the whole norm to the logged one",
        "supervised/loss_totals.py",
        "elif comm.world.rank == 0:",
        "elif True:",
        "ddp-2",
        "supervised/test_exact_updates.py",
    ),
    Fault(
        "Norms keep the loss scale",
        "shards/norms.py",
        "combine(parts, self._p) / shard.scale",
        "combine(parts, self._p)",
        "deepspeed_zero2-2-fp16",
        "logs/test_logged_tensors.py",
    ),
    Fault(
        "Histograms count rank 0's shard alone",
        "shards/histograms.py",
        "comm.reduce_(torch.from_numpy(counts))",
        "pass",
        "fsdp-2",
        "logs/test_logged_tensors.py",
    ),
    Fault(
        "TensorBoard keeps the steps that a resume repeats",
        "logs/sinks/tensorboard.py",
        "self._append(Event(step=step, session_log=SessionLog(status=SessionLog.START)))",
        "pass",
        "cpu-1",
        "checkpoint/test_resume.py",
    ),
    # Checkpoints
    Fault(
        "A resume starts from a new loss scale",
        "checkpoint/model_state.py",
        'backend.loss_scale.load(*state["loss_scale"])',
        "pass",
        "deepspeed_zero2-2-fp16",
        "checkpoint/test_resume.py",
    ),
    Fault(
        "A resume starts the scheduler anew",
        "optim/schedule.py",
        'timing.load_state(self._scheduler, saved["state"])',
        "pass",
        "cpu-1",
        "checkpoint/test_resume.py optim",
    ),
    Fault(
        "A damaged file is loaded",
        "checkpoint/manifest.py",
        'if describe_file(path)["crc32"] != expected["crc32"]:',
        "if False:",
        "cpu-1",
        "checkpoint/test_checkpoint_folder.py",
    ),
    Fault(
        "The last healthy checkpoint is pruned",
        "checkpoint/folder.py",
        "kept.add(max(healthy - 1, 0))",
        "pass",
        "cpu-1",
        "checkpoint/test_long_runs.py",
    ),
]


def plant(fault, folder):
    shutil.copytree(ROOT, folder, ignore=shutil.ignore_patterns(".venv", "build", "runs"))
    (ROOT / "build").mkdir(exist_ok=True)
    (folder / "build").symlink_to(ROOT / "build")
    file = folder / "disttrain" / fault.file
    source = file.read_text()
    if source.count(fault.right) != 1:
        sys.exit(f"{fault.file} has changed. Plant this fault in another way: {fault.name}")
    file.write_text(source.replace(fault.right, fault.wrong))


def first_failure(folder, suite, arguments):
    command = [sys.executable, "-m", "pytest", "-q", "-x", "--suite", suite, *arguments]
    finished = run(command, environment(PYTHONPATH=folder), folder, timeout=7200, check=False)
    # 5 means that the suite has no such case.
    if finished.returncode in (0, 5):
        return None
    failed = re.search(r"^FAILED \S+::(\S+)", finished.output, re.M)
    assert failed, finished.output[-4000:]
    return failed[1]


def find(fault, whole):
    """The command that finds the fault and its first test that fails, or None twice."""
    likely = [*(f"tests/{path}" for path in fault.tests.split()), "--layout", fault.layout]
    with tempfile.TemporaryDirectory() as scratch:
        plant(fault, folder := Path(scratch) / "checkout")
        for suite, command in _COMMANDS.items():
            for arguments in [likely, []] if whole else [likely]:
                if test := first_failure(folder, suite, arguments):
                    return command, test
    return None, None


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.faults", description=__doc__)
    parser.add_argument("numbers", nargs="*", type=int, metavar="N", help=f"only these of the {len(FAULTS)} faults")
    parser.add_argument("--likely", action="store_true", help="never run a whole suite, so the counts are lower bounds")
    arguments = parser.parse_args()
    faults = {n: fault for n, fault in enumerate(FAULTS, 1) if n in arguments.numbers or not arguments.numbers}
    commands = []
    with ThreadPoolExecutor(2) as pool:
        results = pool.map(lambda fault: find(fault, whole=not arguments.likely), faults.values())
        for (number, fault), (command, test) in zip(faults.items(), results, strict=True):
            print(f"{number}. {fault.name}: {f'{command}, by {test}' if command else 'NOT FOUND'}", flush=True)
            commands.append(command)
    found = len(commands) - commands.count(None)
    print(f"Of {len(faults)}, make test finds {commands.count('make test')}, and make test-all {found}.")
    sys.exit(None in commands)


if __name__ == "__main__":
    main()
