"""What every rank does: start, train against the reference, save and resume."""

import contextlib
import io
import os
import shutil
import tempfile
import time
import traceback
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from disttrain import backends
from disttrain.doctor import machine
from disttrain.doctor.findings import REPORT_IT, Diagnosis, fix_for
from disttrain.doctor.problem import UPDATES, Model, Problem, TinyBlock, TrialResult
from disttrain.errors import DisttrainError, DisttrainWarning
from disttrain.events import Events
from disttrain.factories import create_supervised_trainer
from disttrain.handlers import Checkpoint
from disttrain.runtime import comm, process_group
from disttrain.runtime.rng import make_reproducible
from disttrain.supervised import Trainer
from disttrain.wording import counted

# Those of docs/promise.md: on the weights, and on each loss and gradient norm.
_BOUNDS = {"fp32": (1e-5, 1e-4), "bf16": (2e-2, 2e-2), "fp16": (3e-3, 3e-3)}
_SAVED_UPDATE = 2
# How long a network file system may take to show a new folder on another machine.
_APPEAR_SECONDS = 5.0
UNWRITABLE = "Pass a --folder that you may write to, and keep the checkpoints there."


@dataclass(frozen=True)
class Asked:
    """What a config file asks for."""

    distributed_type: str
    ranks: int
    on_gpus: bool


@dataclass
class TrialProgress:
    """How far one rank has come, and when."""

    step: str | None
    findings: list[Diagnosis]
    raised: bool
    time: float


class Trial:
    """One rank's part of the trial. `on_progress` is called before each step and at the end, to place a hang."""

    def __init__(
        self, folder: Path, asked: Asked | None = None, on_progress: Callable[[TrialProgress], None] | None = None
    ) -> None:
        self._parent, self._asked, self._on_progress = folder, asked, on_progress
        self._folder: Path | None = None
        self.findings: list[Diagnosis] = []
        # The step under way; None at the end.
        self.step: str | None = None
        # If so, the other ranks may still be waiting for this one.
        self.raised = False

    def run(self) -> list[Diagnosis]:
        """Run the steps until one fails, and return the findings."""
        steps = {
            "start": self._start,
            "folder": self._share_a_folder,
            "layout": self._distribute,
            "update": self._update,
            "save": self._save,
            "resume": self._resume,
        }
        for self.step, step in steps.items():
            self._report_progress()
            if (finding := self._attempt(self.step, step)) is not None:
                self.findings.append(finding)
                if finding.status == "FAIL":
                    break
        self.step = None
        self._report_progress()
        if not self.raised:
            comm.meet("end the trial")
        self.clean_up()
        return self.findings

    def _report_progress(self) -> None:
        if self._on_progress is not None:
            self._on_progress(TrialProgress(self.step, self.findings, self.raised, time.time()))

    def clean_up(self) -> None:
        if self._folder is not None:
            shutil.rmtree(self._folder, ignore_errors=True)

    def _attempt(self, topic: str, step: Callable[[], Diagnosis | None]) -> Diagnosis | None:
        finding: Diagnosis | None
        with warnings.catch_warnings(record=True) as caught, contextlib.redirect_stdout(io.StringIO()):
            warnings.simplefilter("always", DisttrainWarning)
            try:
                finding = step()
            except Exception as error:  # Any error is a finding.
                self.raised, finding = True, _failure(topic, error)
        for warning in caught:
            known = any(found.text == str(warning.message) for found in self.findings)
            if issubclass(warning.category, DisttrainWarning) and not known:
                self.findings.append(Diagnosis("note", topic, str(warning.message)))
        return finding

    def _start(self) -> Diagnosis | None:
        # A config may name the blocks of the user's model, which ours does not have.
        if "FSDP_TRANSFORMER_CLS_TO_WRAP" in os.environ:
            os.environ["FSDP_TRANSFORMER_CLS_TO_WRAP"] = TinyBlock.__name__
        self._accelerator = backends.create_accelerator()
        make_reproducible(warn_only=True)
        versions = comm.gather_objects("compare the versions", machine.versions().text)
        if len(set(versions)) == 1:
            return None
        text = f"The machines differ: {comm.describe_ranks(versions)}"
        return Diagnosis("note", "versions", text, "Install the same versions on all.")

    def _share_a_folder(self) -> Diagnosis | None:
        made: Path | OSError | None = None
        if comm.world.rank == 0:
            try:
                made = scratch_folder(self._parent)
            except OSError as error:
                made = error
        made = comm.broadcast_object("name the folder", made)
        if not isinstance(made, Path):
            return Diagnosis("FAIL", "folder", f"Cannot write to {self._parent}: {made}", UNWRITABLE)
        self._folder, deadline = made, time.monotonic() + _APPEAR_SECONDS
        while not made.is_dir() and time.monotonic() < deadline:
            time.sleep(0.1)
        seen = comm.gather_objects("look for the folder", "sees it" if made.is_dir() else "does not")
        if len(set(seen)) == 1:
            return None
        text = f"The ranks do not share {self._parent} ({comm.describe_ranks(seen)})."
        return Diagnosis(
            "FAIL", "folder", text, "Checkpoints need a folder that all machines mount. Pass it as --folder."
        )

    def _distribute(self) -> Diagnosis:
        self._problem = Problem(comm.world.size, backends.settings_of(self._accelerator))
        self._trainer = self._new_trainer(Model())
        backend, ranks = self._trainer.backend, comm.world.size
        machines = ranks // int(os.environ.get("LOCAL_WORLD_SIZE", ranks))
        parts = [backend.name, counted(ranks, "rank") + (f" on {machines} machines" if machines > 1 else "")]
        over = f" over {process_group.backend_for(backend.device)}" if process_group.is_started() else ""
        parts.append(backend.placement + over)
        held = sum(shard.data.numel() for shard in self._trainer.weights.shards() if shard.data is not None)
        share = max(comm.gather_objects("compare the shards", held)) / len(self._problem.start)
        text = f"{', '.join(parts)}, {backend.precision}; a rank updates up to {share:.0%} of the weights"
        if (asked := self._asked) is None:
            return Diagnosis("ok", "layout", text)
        sharded = asked.distributed_type in ("FSDP", "DEEPSPEED")
        wrong_kind = backend.sharded != sharded or (
            sharded and self._accelerator.distributed_type.value != asked.distributed_type
        )
        if wrong_kind or ranks != asked.ranks or (asked.on_gpus and backend.device.type == "cpu"):
            wanted = f"{asked.distributed_type} on {counted(asked.ranks, 'GPU' if asked.on_gpus else 'rank')}"
            fix = "Unset any variable ACCELERATE_* in your shell: they win over the config."
            return Diagnosis("FAIL", "layout", f"The config asks for {wanted}, but this ran: {text}.", fix)
        return Diagnosis("ok", "layout", text)

    def _update(self) -> Diagnosis:
        problem, precision = self._problem, self._trainer.backend.precision
        expected, got = problem.reference(), self._train(self._trainer)
        self._unbroken = got
        moved = (expected.weights - problem.start).norm()
        numbers, right = torch.tensor(got.losses + got.norms), torch.tensor(expected.losses + expected.norms)
        errors = [(got.weights - expected.weights).norm() / moved, ((numbers - right) / right).abs().max()]
        # Unlike Python's max, torch's keeps a NaN.
        everyone = comm.gather_objects("compare the errors", [error.item() for error in errors])
        in_weights, in_numbers = torch.tensor(everyone).amax(0).tolist()
        weights_bound, numbers_bound = _BOUNDS[precision]
        clipped = sum(norm > problem.max_grad_norm for norm in expected.norms)
        text = (
            f"{UPDATES} updates, {clipped} clipped, against float64: weights off by {in_weights:.1e} "
            f"(bound {weights_bound:.0e}), losses and norms by {in_numbers:.1e} (bound {numbers_bound:.0e})"
        )
        if in_weights <= weights_bound and in_numbers <= numbers_bound:
            return Diagnosis("ok", "update", text)
        fix = f"Do not train on this layout. Remove any setting that sends gradients in lower precision. {REPORT_IT}"
        return Diagnosis("FAIL", "update", text, fix)

    def _save(self) -> Diagnosis:
        trainer = self._new_trainer(Model())
        checkpoint = self._checkpoint().attach(trainer, Events.COMPLETED)
        self._train(trainer, _SAVED_UPDATE)
        if not comm.broadcast_object("look for the checkpoint", checkpoint.last_checkpoint):
            return Diagnosis("FAIL", "save", "The run ended, but left no checkpoint.", REPORT_IT)
        return Diagnosis("ok", "save", f"update {_SAVED_UPDATE}, in a folder that all ranks share")

    def _resume(self) -> Diagnosis:
        # Other weights, so that only the checkpoint can lead to the same end.
        trainer = self._new_trainer(Model(seed=1))
        self._checkpoint().attach(trainer, Events.COMPLETED)
        got, unbroken = self._train(trainer), self._unbroken
        same = len(got.losses) == UPDATES - _SAVED_UPDATE and torch.equal(got.weights, unbroken.weights)
        if all(comm.gather_objects("compare the resumed run", same)):
            return Diagnosis("ok", "resume", f"to update {UPDATES}: the weights of the unbroken run, bit for bit")
        error = (got.weights - unbroken.weights).norm() / (unbroken.weights - self._problem.start).norm()
        text = f"After {counted(len(got.losses), 'more update')}, the weights are {error:.1e} off the unbroken run's."
        return Diagnosis("FAIL", "resume", text, REPORT_IT)

    def _checkpoint(self) -> Checkpoint:
        assert self._folder is not None
        return Checkpoint(self._folder / "checkpoints")

    def _new_trainer(self, model: nn.Module) -> Trainer:
        problem = self._problem
        trainer = create_supervised_trainer(
            model,
            problem.optimizer(model),
            nn.CrossEntropyLoss(),
            gradient_accumulation_steps=problem.accumulation,
            max_grad_norm=problem.max_grad_norm,
            seed=0,
        )
        # At its usual start, an fp16 loss scale overflows and the first updates are skipped.
        trainer.backend.loss_scale.load(1024.0, 0)
        return trainer

    def _train(self, trainer: Trainer, updates: int = UPDATES) -> TrialResult:
        outcome = TrialResult()

        @trainer.on(Events.ITERATION_COMPLETED)
        def note() -> None:
            outcome.losses.append(trainer.state.loss)
            outcome.norms.append(trainer.state.grad_norm)

        trainer.run(self._problem.loader(), max_iters=updates)
        outcome.weights = _whole_weights(trainer)
        return outcome


def scratch_folder(folder: Path) -> Path:
    """Make a new folder inside `folder` or, if that does not exist yet, where it would be made."""
    folder = folder.absolute()
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    return Path(tempfile.mkdtemp(prefix="disttrain-doctor-", dir=existing))


def _whole_weights(trainer: Trainer) -> Tensor:
    return torch.cat([trainer.weights.full(name).cpu().flatten() for name in trainer.weights.names()]).double()


def _failure(topic: str, error: Exception) -> Diagnosis:
    text = f"{type(error).__name__}: {str(error).strip()}"
    fix = fix_for(text)
    if isinstance(error, DisttrainError):
        # Our own errors already end with their fix.
        return Diagnosis("FAIL", topic, str(error), "" if fix == REPORT_IT else fix)
    if fix == REPORT_IT:
        text += "\n" + "".join(traceback.format_tb(error.__traceback__, limit=-4)).rstrip()
    return Diagnosis("FAIL", topic, text, fix)
