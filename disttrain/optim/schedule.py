"""One learning-rate schedule: a scheduler, or a function that builds one for each total.

A function's schedule depends only on the total and on the steps so far. To follow another total, it is
built anew from the optimizer's first settings and stepped up to the present.
"""

import copy
import math
import warnings
import weakref
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from disttrain.checkpoint.part import Contents, Part, numbered, require_serializable
from disttrain.checkpoint.reading import Stored
from disttrain.checkpoint.serialization import Difference, differences
from disttrain.compat import torch_internals, torch_versions
from disttrain.engine import State
from disttrain.errors import CheckpointError, ConfigurationError
from disttrain.optim import timing
from disttrain.optim.timing import EPOCH, SCORE, Timed
from disttrain.runtime import comm, verifying
from disttrain.runtime.checks import Checks

_ABSENT = object()
_AS_A_FUNCTION = "lr_scheduler=lambda optimizer, total_updates: ..."
# What a plateau's scheduler was built with. The rest of its state follows the scores, which cannot be replayed.
_PLATEAU_SETTINGS = ("factor", "patience", "cooldown", "mode", "threshold", "threshold_mode", "min_lrs", "eps")
# What schedulers keep in an optimizer's groups.
_RATES = ("lr", "initial_lr", "max_lr", "min_lr", "max_momentum", "base_momentum")


@dataclass
class _Unscheduled:
    """How an optimizer was before a function scheduled it."""

    # Per group, the first values of the settings that schedulers wrote. Others may be the optimizer's own state.
    settings: list[dict[str, Any]] = field(default_factory=list)
    # The rates that the schedule set last. Any other rate is the user's.
    latest: list[Any] = field(default_factory=list)


# By optimizer, since a second trainer finds it at the rate on which the first one ended.
_unscheduled: "weakref.WeakKeyDictionary[Optimizer, _Unscheduled]" = weakref.WeakKeyDictionary()


@dataclass
class _Snapshot:
    """The state of a scheduler, and the settings of its optimizer's groups."""

    state: dict[str, Any] | None
    groups: list[dict[str, Any]]


def is_factory(given: Any) -> bool:
    return callable(given) and (isinstance(given, type) or not hasattr(given, "step"))


class Schedule(Part):
    """It is the trainer's `index`th schedule of `count`, and belongs to the optimizer with the index `owner`.

    Restore it before the optimizer, since `compare` steps the scheduler, which writes to the optimizer's groups.
    """

    def __init__(
        self, timed: Timed, optimizer: Optimizer, checks: Checks, *, index: int, count: int, owner: int
    ) -> None:
        # Its entries in a checkpoint. The optimizer's first settings are among the stored objects.
        self._entry, self._settings_entry = numbered("scheduler", index), numbered("$optimizer", index)
        self._optimizer_entry, self._count = numbered("optimizer", owner), count
        self.timing, self._optimizer, self._checks = timed, optimizer, checks
        given = timed.scheduler
        self._factory: Any = given if is_factory(given) else None
        self._unscheduled = _unscheduled.setdefault(optimizer, _Unscheduled()) if is_factory(given) else _Unscheduled()
        self.scheduler = None if is_factory(given) else given
        self._starting = False
        # What the script asked for, whatever handlers make of it. A scheduler's rates are compared by themselves.
        with_rates = given is None or self.unit == SCORE
        self._script_settings = [_numbers_in(group, with_rates) for group in optimizer.param_groups]
        # The user's own scheduler before its first step, once a resume has preferred it.
        self._unstepped: _Snapshot | None = None

    @property
    def scheduler(self) -> Any:
        return self._scheduler

    @scheduler.setter
    def scheduler(self, scheduler: Any) -> None:
        # What the steps and the total count.
        self.unit = self.timing.unit
        if scheduler is not None:
            self.unit = timing.unit_of(scheduler, self.unit, self._optimizer, was_built=False)
        self._scheduler, self._steps = scheduler, 0
        # The total that the function was given. None for the user's own scheduler, and 0 if a checkpoint omits it.
        self._total: int | None = None

    # A run

    def prepare(self, state: State) -> None:
        """Build a function's scheduler, once the run's length is known and before any resume."""
        self._starting = True
        if self._factory is None or (self._scheduler is not None and state.iteration):
            return
        if (total := self._total_of(state)) is None:
            raise ConfigurationError(
                f"The lr_scheduler function needs the number of {self.unit}s, but the data has no known length. "
                "Pass max_iters or epoch_length to run()."
            )
        for first, latest, rate in zip(
            self._unscheduled.settings, self._unscheduled.latest, self._rates(), strict=False
        ):
            if rate != latest:
                first["lr"] = rate
        self._build(total)

    def _total_of(self, state: State) -> int | None:
        return state.total_epochs if self.unit == EPOCH else state.total_iterations

    def continue_from(self, steps: int) -> None:
        """Follow the engine's `load_state_dict`. The script loads its own scheduler, but cannot reach a function's."""
        if self._total:
            # It may have loaded the optimizer too, whose rates are then those of the middle of the schedule.
            for group, first in zip(self._optimizer.param_groups, self._unscheduled.settings, strict=False):
                first["lr"] = group.get("initial_lr", first["lr"])
            self._build(self._total)
            self._advance(steps)
            self._unscheduled.latest = self._rates()
        self._steps = steps

    def before_update(self, state: State) -> None:
        """Follow a new total. That happens only here, so that a resumed run changes when the unbroken one does."""
        # At each update, since a handler may build a scheduler at any time.
        torch_versions.refuse_shared_rates(self._optimizer)
        if self._scheduler is None:
            return
        if self._total is None:
            if self._starting and self._steps and max(map(float, self._rates())) < 1e-15:
                self._checks.warn(
                    "schedule",
                    f"This run starts at a learning rate of 0, where {self._name} ended after {self._steps} "
                    f"{self.unit}s. Pass a function, whose schedule fits each run: {_AS_A_FUNCTION}.",
                )
        elif (total := self._total_of(state)) is not None and total != self._total and total > self._steps:
            self._follow(total, state.iteration)
        elif self._total and self._steps >= self._total and verifying.observer is None:
            self._checks.warn(
                "schedule",
                f"The lr_scheduler function was given {self._total} {self.unit}s, but the data has gone on for longer. "
                "Pass max_iters or epoch_length to run().",
            )
        self._starting = False

    def step(self, score: float | None = None) -> None:
        if self._scheduler is not None:
            timing.step(self._scheduler, self.unit, self._steps + 1, score)
            self._steps += 1
            self._unscheduled.latest = self._rates()

    @property
    def _name(self) -> str:
        return "no scheduler" if self._scheduler is None else type(self._scheduler).__name__

    def _rates(self) -> list[Any]:
        return [_copy(group.get("lr")) for group in self._optimizer.param_groups]

    def _build(self, total: int) -> None:
        groups, settings = self._optimizer.param_groups, self._unscheduled.settings
        settings += [{"lr": rate} for rate in self._rates()[len(settings) :]]
        for group, first in zip(groups, settings, strict=False):
            _write(group, first)
        before = self._snapshot().groups
        scheduler = self._factory(self._optimizer, total)
        self.unit = timing.unit_of(scheduler, self.timing.unit, self._optimizer, was_built=True)
        self._scheduler, self._total, self._steps = scheduler, total, 0
        for old, new, first in zip(before, self._snapshot().groups, settings, strict=False):
            written = [found.path.partition("[")[0] for found in differences(old, new)]
            for key in [*written, *new.keys() - old.keys()]:
                first.setdefault(key, old.get(key, _ABSENT))
        self._unscheduled.latest = self._rates()

    def _advance(self, steps: int) -> _Snapshot:
        # torch warns of a scheduler that steps before its optimizer has.
        with warnings.catch_warnings(action="ignore"):
            while self._steps < steps:
                timing.step(self._scheduler, self.unit, self._steps + 1)
                self._steps += 1
        return self._snapshot()

    def _snapshot(self) -> _Snapshot:
        groups = [{k: _copy(v) for k, v in group.items() if k != "params"} for group in self._optimizer.param_groups]
        if not hasattr(self._scheduler, "state_dict") or not hasattr(self._scheduler, "load_state_dict"):
            return _Snapshot(None, groups)
        return _Snapshot(timing.state_of(self._scheduler), groups)

    def _follow(self, total: int, iteration: int) -> None:
        steps, live, old = self._steps, self._snapshot(), None
        if self._total:
            self._build(self._total)
            old = self._advance(steps)
        self._build(total)
        new = self._advance(steps)
        groups = self._optimizer.param_groups
        if old is not None and not any(differences(vars(old), vars(new))):
            # The total has not mattered so far, so all stays, with whatever handlers did to the rates.
            if live.state is not None:
                timing.load_state(self._scheduler, live.state)
            for group, settings in zip(groups, live.groups, strict=True):
                _write(group, settings)
        elif old is not None:
            for group, found, planned in zip(groups, live.groups, old.groups, strict=True):
                # A handler has scaled this rate, as ReduceLROnPlateau does.
                if planned["lr"] and any(differences(found["lr"], planned["lr"])):
                    set_rate(group, group["lr"] * found["lr"] / planned["lr"])
        self._unscheduled.latest = self._rates()
        before = max(float(group["lr"]) for group in live.groups)
        comm.announce(
            f"the run now has {total} {self.unit}s, and from update {iteration} on lr_scheduler follows that total "
            f"(learning rate {max(map(float, self._rates())):.3g}, not {before:.3g})"
        )

    # Checkpoints

    def start_run(self, only_trainable: bool) -> None:
        require_serializable(self._describe(), "lr_scheduler")

    def capture(self, contents: Contents) -> None:
        contents.state[self._entry] = self._describe()
        contents.state["objects"][self._settings_entry] = self._script_settings

    def _describe(self) -> dict[str, Any] | None:
        if self._scheduler is None:
            return None
        if (state := self._snapshot().state) is None:
            raise CheckpointError(f"{self._name} needs state_dict() and load_state_dict() to be resumed.")
        rates = [float(first["lr"]) for first in self._unscheduled.settings]
        counts = {"unit": self.unit, "steps": self._steps, "total": self._total}
        return {"class": self._name, "state": state, "first": rates} | counts

    def check(self, stored: Stored) -> None:
        if sum(key.startswith("scheduler") for key in stored.state) != self._count:
            raise CheckpointError(
                f"{stored.path} was trained with another number of optimizers or schedulers. Pass the same ones, or "
                "take only the weights with disttrain.checkpoint.load_weights."
            )
        saved = stored.state[self._entry]
        theirs = saved["class"] if saved else "no scheduler"
        ours = self._name
        if saved and theirs == ours and (unit := saved.get("unit", timing.UPDATE)) != self.unit:
            theirs, ours = f"{theirs} per {unit}", f"{ours} per {self.unit}"
        if theirs != ours:
            raise CheckpointError(
                f"{stored.path} was trained with {theirs}, but this trainer has {ours}. Pass the same lr_scheduler, "
                "or take only the weights with disttrain.checkpoint.load_weights."
            )

    def compare(self, stored: Stored) -> None:
        saved, counters = stored.state[self._entry], stored.state["engine"]
        settings = stored.state["objects"].get(self._settings_entry)
        # Format 1 does not count the steps.
        steps = (saved or {}).get("steps", counters["iteration"] - counters["skipped_updates"])
        if stored.prefer_script:
            groups = [group["settings"] for group in stored.state[self._optimizer_entry]["groups"]]
            found = self._overrule_settings(settings or [], groups)
            if saved is not None:
                found += self._overrule_schedule(saved, groups, steps)
            if changes := list(dict.fromkeys(map(str, found))):
                comm.announce(f"the script's values win over those of {stored.path}: {'; '.join(changes[:4])}")
        else:
            if saved is not None:
                self._compare_schedule(saved, steps, stored)
            if settings is not None:
                self._compare_settings(settings, stored)
        if saved is not None:
            self._steps = steps

    def _compare_schedule(self, saved: dict[str, Any], steps: int, stored: Stored) -> None:
        """Step the script's schedule up to the checkpoint, and stop if it differs."""
        is_built = self._total is not None
        total: Any = saved.get("total") or self._total
        if is_built and (self._steps or total != self._total):
            self._build(total)
        total_is_unknown = is_built and not saved.get("total")
        # The user's own scheduler cannot be wound back once it has stepped.
        if not self._steps and (total_is_unknown or self._checks.is_on("schedule")):
            found = self._differences(saved["state"], steps)
            if found and total_is_unknown and not any("base_lrs" in difference.path for difference in found):
                self._total = 0
            elif found:
                self._object_to(found, stored)

    def _compare_settings(self, saved: list[dict[str, Any]], stored: Stored) -> None:
        """Stop if the optimizer was built with other settings than the `saved` ones, which stay in force."""
        for then, now in zip(saved, self._script_settings, strict=False):
            if changed := [key for key in then if key in now and then[key] != now[key]]:
                found = ", ".join(f"{key}={then[key]} in place of {now[key]}" for key in changed)
                self._let_the_checkpoint_win(found, stored)
        self._script_settings = saved

    def _overrule_settings(self, first: list[dict[str, Any]], groups: list[dict[str, Any]]) -> list[Difference]:
        """Write the settings that the script has changed since `first` into the stored `groups`."""
        found: list[Difference] = []
        for then, now, group in zip(first, self._script_settings, groups, strict=False):
            changed = [Difference(key, then[key], now[key]) for key in then if then[key] != now.get(key, then[key])]
            for key, old, new in changed:
                # What a plateau or a handler has made of the first rate carries over to the new one.
                is_scaled = key == "lr" and old and group[key] != old
                group[key] = new * float(group[key]) / old if is_scaled else new
            found += changed
        return found

    def _overrule_schedule(self, saved: dict[str, Any], groups: list[dict[str, Any]], steps: int) -> list[Difference]:
        """Step the script's schedule up to the checkpoint, and write it into `saved` and the stored `groups`."""
        if self.unit == SCORE:
            found = self._differences(saved["state"], steps)
            saved["state"] = _with_plateau_settings(saved["state"], self._snapshot().state or {})
            return found
        if self._total is not None:
            self._build(saved.get("total") or self._total)
        elif not self._steps:
            self._unstepped = copy.deepcopy(self._snapshot())
        elif self._unstepped is None:
            return []  # This very scheduler has made the checkpoint.
        else:
            timing.load_state(self._scheduler, copy.deepcopy(self._unstepped.state or {}))
            for group, settings in zip(self._optimizer.param_groups, self._unstepped.groups, strict=False):
                _write(group, settings)
            self._steps = 0
        before = self._snapshot()
        with suppress(ValueError):  # OneCycleLR refuses to step past its end.
            self._advance(steps)
        now = self._snapshot()
        if found := [d for d in differences(saved["state"], now.state) if torch_internals.LAST_RATES not in d.path]:
            saved["state"] = copy.deepcopy(now.state)
            saved["first"] = [float(first["lr"]) for first in self._unscheduled.settings]
            for old, new, group in zip(before.groups, now.groups, groups, strict=False):
                moved = [difference.path.partition("[")[0] for difference in differences(old, new)]
                group.update({key: new[key] for key in (*_RATES, *moved) if key in new})
        return found

    def _differences(self, stored: dict[str, Any], steps: int) -> list[Difference]:
        if self.unit == SCORE:
            return [found for found in differences(stored, self._snapshot().state) if _is_a_plateau_setting(found.path)]
        with suppress(ValueError):  # OneCycleLR refuses to step past its end.
            self._advance(steps)
        found = list(differences(stored, self._snapshot().state))
        if arguments := [difference for difference in found if torch_internals.LAST_RATES not in difference.path]:
            return arguments
        rates = [d._replace(path="the learning rate") for d in found if d.path.startswith(torch_internals.LAST_RATES)]
        return [] if not rates or self._keeps_edits() else rates[:1]

    def _keeps_edits(self) -> bool:
        """Whether each rate is computed from the one before, which a handler may have changed."""
        for group in self._optimizer.param_groups:
            set_rate(group, math.nan)
        try:
            self._advance(self._steps + 1)
        except ValueError:
            return False
        return any(math.isnan(rate) for rate in self._rates())

    def _object_to(self, found: list[Difference], stored: Stored) -> None:
        difference = f"another schedule: in {self._name}, {'; '.join(map(str, found[:3]))}"
        if found[0].path == "the learning rate":
            self._checks.stop(
                "schedule",
                f"{stored.path} was trained with {difference}. A checkpoint cannot hold the function that gives the "
                "rates. Undo the change, or pass Checkpoint(..., prefer_script=True).",
                CheckpointError,
            )
        else:
            hint = f" For a schedule that follows the run's length: {_AS_A_FUNCTION}." if self._total is None else ""
            self._let_the_checkpoint_win(difference, stored, hint)

    def _let_the_checkpoint_win(self, difference: str, stored: Stored, hint: str = "") -> None:
        if stored.prefer_script is None:
            message = (
                f"{stored.path} was trained with {difference}. Undo the change, or say which is to win: "
                f"Checkpoint(..., prefer_script=True) for the script, prefer_script=False for the checkpoint.{hint}"
            )
            self._checks.stop("schedule", message, CheckpointError)
        comm.announce(f"{stored.path} was trained with {difference}, and the checkpoint's values win")

    def restore(self, stored: Stored) -> None:
        if (saved := stored.state[self._entry]) is None:
            return
        with stored.loading():
            timing.load_state(self._scheduler, saved["state"])
        for first, rate in zip(self._unscheduled.settings, saved.get("first", ()), strict=False):
            first["lr"] = rate
        self._unscheduled.latest = []


def _numbers_in(group: dict[str, Any], with_rates: bool) -> dict[str, Any]:
    def is_number(value: Any) -> bool:
        return type(value) in (int, float) or (type(value) is tuple and all(map(is_number, value)))

    return {key: value for key, value in group.items() if is_number(value) and (with_rates or "lr" not in key)}


def _copy(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else value


def set_rate(group: dict[str, Any], rate: float) -> None:
    _write(group, {"lr": rate})


def _write(group: dict[str, Any], settings: dict[str, Any]) -> None:
    for key, value in settings.items():
        if value is _ABSENT:
            group.pop(key, None)
        elif key == "lr" and isinstance(group[key], Tensor):
            group[key].fill_(float(value))  # A compiled step holds on to it.
        else:
            group[key] = _copy(value)


def _with_plateau_settings(stored: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    merged = stored | {key: own[key] for key in _PLATEAU_SETTINGS if key in own}
    # timm's scheduler has torch's inside it.
    inner = [key for key, value in stored.items() if isinstance(value, dict) and isinstance(own.get(key), dict)]
    return merged | {key: _with_plateau_settings(stored[key], own[key]) for key in inner}


def _is_a_plateau_setting(path: str) -> bool:
    return path.rpartition(".")[2].partition("[")[0] in _PLATEAU_SETTINGS
