"""An epoch's batches under one loss, kept so that they give the loss of all the data."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from disttrain import nested
from disttrain.losses.deriving import on_host
from disttrain.losses.formula import Formula, Kind, Row, read_rows, terms_are_close
from disttrain.losses.joining import CannotJoin, Joining, elements_in, join
from disttrain.losses.planning import MOST_JOINED, Evidence, Plan, Planner, Stage
from disttrain.losses.tally import Group, Key, Tally
from disttrain.losses.terms import TOTAL, with_total
from disttrain.losses.tracing import Trace
from disttrain.losses.trials import Example, Trials, example_of, numbers_of, state_in, tolerance_for
from disttrain.models.snapshot import Snapshot, holders_in_loss
from disttrain.runtime import comm, rng
from disttrain.runtime.devices import read_flat
from disttrain.runtime.placement import MovingOperands

# Traces wait, so that a later formula can read them too, and so that the device is read rarely.
_MOST_TRACES = 2048
# Outputs are kept up to this size in any case, since a later batch may take a branch that calls for joining them.
_FEW_ELEMENTS = 2**22
_HOST = torch.device("cpu")
_CHANGED = (
    "The loss computes another formula on some batches than on others, and the outputs cannot be joined. Pass a "
    "count_fn, or wrap the loss in disttrain.global_loss."
)


class _Outputs(NamedTuple):
    position: int
    pair: Any
    samples: int


class _Summary(NamedTuple):
    """What the other ranks need to know of one."""

    signature: str | None
    tally: Tally
    joins: bool
    has_all_outputs: bool
    complaint: str | None
    # The result if that is settled, and the one at a checkpoint.
    known: dict[str, float] | None
    restored: dict[str, float] | None


class LossRecord:
    """A rank examines the loss by itself, since it may skip batches. The ranks meet in `terms`.

    `call` is the loss as it is traced, and `loss_fn` the user's object, which holds any state.
    """

    def __init__(self, loss_fn: Any, call: Callable[[Any, Any], Any]) -> None:
        self._holder, self._loss_fn = loss_fn, call
        self.model: nn.Module | None = None
        self.plan: Plan | None = None
        # Why there is no plan, once that was tried.
        self.complaint: str | None = None
        self._examples: list[Example] = []
        self._is_stacked = False
        self.reset()

    def reset(self) -> None:
        self._traces: list[Trace] = []
        self._tally, self._signature = Tally(), ""
        self._outputs: list[_Outputs] | None = []
        self._elements = 0
        self._constants: np.ndarray | None = None
        # Whether some batch is in none of these.
        self._has_gaps = self.is_void = self._met_nan = False
        # The result at a checkpoint, until another batch comes.
        self._restored: dict[str, float] | None = None

    @property
    def formula(self) -> Formula | None:
        return None if self.plan is None else self.plan.formula

    @property
    def joins(self) -> bool:
        return self.plan is not None and self.plan.stage is Stage.JOINED

    def is_news(self, trace: Trace | None, is_examined: bool = False) -> bool:
        """Whether this batch must be examined. Only a constant that is a tensor is read from the device."""
        if self.complaint is not None or self.joins:
            return False
        if trace is None or (formula := self.formula) is None or (formula.is_provisional and not is_examined):
            return True
        if formula.is_empty(trace):
            return False
        if (row := formula.row_of(trace)) is None:
            return True
        if formula.unproven.any():
            return bool(numbers_of(formula, row.values)[formula.unproven].any()) or self._has_other_constants(
                formula, row
            )
        return self._has_other_constants(formula, row)

    def _has_other_constants(self, formula: Formula, row: Row) -> bool:
        if formula.adds.all():
            return False
        pairs = zip(formula.inputs, row.values, strict=True)
        constants = formula.flatten(0.0 if found.kind is Kind.SUM else on_host(v).reshape(-1) for found, v in pairs)
        first = self._constants = constants if self._constants is None else self._constants
        is_steady = np.allclose(constants[formula.fixed], first[formula.fixed], 1e-6, 0)
        return not np.isnan(constants).any() and bool(constants[formula.zeros].any() or not is_steady)

    def examine(self, y_pred: Any, y: Any, samples: int, real: Trace | None, is_stacked: bool) -> None:
        example = example_of(y_pred, y, samples)
        example.real = real
        if real is not None:
            real.release(keeps_target=True)
        self._examples = [*self._examples[:1], *self._examples[1:][-1:], example]
        self._is_stacked = is_stacked
        self.adopt(*self._plan_from(self._examples, elements_in(y_pred)))

    def _plan_from(self, examples: Sequence[Example], elements: int) -> tuple[Plan | None, Planner]:
        holders = holders_in_loss(self._holder, self.model)
        snapshot, device = Snapshot(holders), _device_of(examples[0].pair)

        def trace_of(pair: Any, samples: int, seed: int) -> Trace:
            rng.seed_all(seed, device)
            trace = Trace(pair[1], samples)
            with MovingOperands():
                trace.of(self._loss_fn, *nested.map_all_tensors(Tensor.clone, pair))
            return trace

        def call(pair: Any, samples: int, seed: int) -> Trace:
            snapshot.restore()
            return trace_of(pair, samples, seed)

        evidence = Evidence()
        evidence.elements, evidence.is_stacked = elements, self._is_stacked
        evidence.outputs = Trials(examples, call, tolerance_for(examples[0].pair, False, device))
        with rng.preserved(device), torch.no_grad():
            evidence.outputs.prefer_the_host()
            evidence.state = state_in(holders, lambda: trace_of(examples[0].pair, examples[0].samples, 0))
            planner = Planner(evidence, trusts_zeros=self.plan is not None)
            plan = planner.plan(list(Stage)[1 if self.joins else 0 :])
            snapshot.restore()
        return plan, planner

    def adopt(self, plan: Plan | None, planner: Planner) -> None:
        if plan is None and planner.met_nan and not planner.is_conclusive:
            self._examples = self._examples[:-1]
            self._met_nan = True
            return
        if plan is not None and plan.formula is not None and self.formula is not None:
            plan.formula = plan.formula.with_what_is_known(self.formula)
        self.plan, self._constants = plan, None
        self.complaint = None if plan else planner.complaint()

    def keep_outputs(self, position: int, y_pred: Any, y: Any, samples: int) -> None:
        """Call before the loss, which may write to them."""
        if self._outputs is None:
            return
        self._elements += elements_in(y_pred)
        may_join = self.joins or (self.plan is not None and any(trace.tests for trace in self._traces[:1]))
        if self._elements > (MOST_JOINED if may_join else _FEW_ELEMENTS):
            self._outputs = None
        else:
            pair = nested.map_all_tensors(lambda tensor: tensor.detach().clone(), (y_pred, y))
            self._outputs.append(_Outputs(position, pair, samples))

    def add(self, trace: Trace | None) -> None:
        self._restored = None
        if trace is None or (formula := self.formula) is None:
            self._has_gaps = True
            return
        trace.release(keeps_target=formula.finds_counts)
        self._traces.append(trace)
        if len(self._traces) == _MOST_TRACES:
            self._tally, self._signature, self._traces = self._tallied(), formula.signature, []

    def _tallied(self) -> Tally:
        formula = self.formula
        if formula is None or self._has_gaps or (self._tally.groups and self._signature != formula.signature):
            return Tally(strangers=[0] * bool(self._has_gaps or self._traces or self._tally.groups))
        traces = [trace for trace in self._traces if not formula.is_empty(trace)]
        rows = [None if formula.finds_counts and t.y is None else formula.row_of(t) for t in traces]
        matched = [Row(row.values, (), row.answers) for row in rows if row is not None]
        tally = Tally(dict(self._tally.groups), strangers=[0] * (len(matched) < len(rows)))
        read = read_flat([tensor for row in matched for tensor in row.tensors()])
        for row, numbers in zip(matched, read_rows(formula, matched, read), strict=True):
            tally.add(formula, row, numbers, 0)
        return tally

    def terms(self, gather: Callable[[Any], list[Any]], may_reexamine: bool = True) -> dict[str, float] | str:
        """The terms of all batches, or why they cannot be known. `gather` gives each rank's value."""
        formula, has_outputs = self.formula, self._outputs is not None
        known = {} if self.is_void else {TOTAL: math.nan} if self._met_nan else None
        own = formula.signature if formula else None, self._tallied(), self.joins, has_outputs, self.complaint
        everyone: list[_Summary] = gather(_Summary(*own, known, self._restored))
        if (known := next((summary.known for summary in everyone if summary.known is not None), None)) is not None:
            return known
        if all(summary.restored for summary in everyone):
            return everyone[0].restored or {}
        has_all_outputs = all(summary.has_all_outputs for summary in everyone)
        complaint = next((summary.complaint for summary in everyone if summary.complaint), None)
        if complaint and not (has_all_outputs and may_reexamine):
            return complaint
        tally = Tally.merge(summary.tally for summary in everyone)
        signatures = {summary.signature for summary in everyone if summary.tally.groups}
        terms = None
        if (
            len(signatures) < 2
            and not tally.strangers
            and not any(summary.joins for summary in everyone)
            and not complaint
        ):
            if formula is not None and formula.signature in signatures:
                terms = None if tally.suspects(formula) else tally.terms(formula)
            if formula is not None and formula.is_provisional and may_reexamine and tally.batches > 1:
                terms = None
            terms = next((found for found in gather(terms) if found is not None), None if signatures else {})
        if terms is not None:
            return terms
        if may_reexamine and (examples := self._examples_of_all_ranks(gather)):
            # Each rank has seen only its own batches, which may all have taken one branch.
            if complaint or any(summary.joins for summary in everyone) or (has_all_outputs and tally.strangers):
                self.plan = Plan(Stage.JOINED)
            self.adopt(*self._plan_from(examples, 0))
            return self.terms(gather, may_reexamine=False)
        if not has_all_outputs or self.plan is None or self.plan.joining is None:
            return complaint or _CHANGED
        return self._joined(gather, self.plan.joining)

    def _examples_of_all_ranks(self, gather: Callable[[Any], list[Any]]) -> list[Example]:
        # One of another width shows how to pad them.
        shapes = [[tensor.shape[1:] for tensor in nested.all_tensors(found.pair)] for found in self._outputs or ()]
        other = [found for found, shape in zip(self._outputs or (), shapes, strict=True) if shape != shapes[0]][:1]
        examples = [*self._examples, *(example_of(found.pair[0], found.pair[1], found.samples) for found in other)]
        own = [Example(nested.to_device(example.pair, _HOST), example.samples) for example in examples]
        self._is_stacked = any(gather(self._is_stacked))
        return [example for _, found in gather((comm.world.rank, own)) for example in found][:8]

    def _joined(self, gather: Callable[[Any], list[Any]], joining: Joining) -> dict[str, float] | str:
        device = _device_of([example.pair for example in self._examples])
        everyone = gather((comm.world.rank, [tuple(found) for found in nested.to_device(self._outputs, _HOST)]))
        outputs = sorted((found for _, of_rank in everyone for found in of_rank), key=lambda found: found[0])
        pairs, samples, results = [found[1] for found in outputs], [found[2] for found in outputs], []
        snapshot = Snapshot(holders_in_loss(self._holder, self.model))
        for varied in (True, False) if joining.is_checked else (False,):
            try:
                pair = nested.to_device(join(pairs, samples, joining, varied=varied)[0], device)
            except CannotJoin as error:
                return str(error)
            snapshot.restore()
            with rng.preserved(device), MovingOperands():
                rng.seed_all(0, device)
                try:
                    results.append({name: float(term) for name, term in with_total(self._loss_fn(*pair)).items()})
                except (RuntimeError, IndexError, ValueError) as error:
                    return f"{_CHANGED} On the joined outputs, the loss raised: {error}"
        return results[-1] if terms_are_close(results[0], results[-1], tolerance_for(pair, False, device)) else _CHANGED

    def state_dict(self, gather: Callable[[Any], list[Any]]) -> dict[str, Any]:
        """Outputs are not saved, so a loss that needs them starts afresh."""
        terms = self.terms(gather)
        everyone = gather((self.formula and self.formula.signature, self._tallied(), comm.world.rank))
        tally = Tally.merge(found for _, found, _ in everyone)
        signatures = {signature for signature, found, _ in everyone if found.groups}
        is_whole = len(signatures) < 2 and not tally.strangers
        groups = [
            [torch.tensor(np.frombuffer(key.constants)), list(key.answers), torch.tensor(group.sums), group.batches]
            for key, group in tally.groups.items()
        ]
        return {
            "terms": terms if isinstance(terms, dict) else None,
            "signature": min(signatures, default="") if is_whole else None,
            "groups": groups if is_whole else [],
        }

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        """Without a state, the record gives no terms for this epoch."""
        self.reset()
        if state is None:
            self.is_void = True
            return
        self._has_gaps = state["signature"] is None
        self._restored, self._signature = state["terms"], state["signature"] or ""
        self._outputs = None if state["terms"] else []
        if comm.world.rank == 0:
            for constants, answers, sums, batches in state["groups"]:
                key = Key(constants.numpy().tobytes(), answers=tuple(answers))
                self._tally.add_group(key, Group(sums.numpy(), batches, 0))


def _device_of(value: Any) -> torch.device:
    return next((tensor.device for tensor in nested.tensors(value) if not tensor.is_cpu), _HOST)
