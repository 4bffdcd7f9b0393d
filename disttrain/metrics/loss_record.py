"""Computes the loss of a whole epoch for a loss that does not say what it averages over.

As in training (see losses/), it finds the loss's formula on sums and adds those up, or else joins the outputs.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from disttrain import nested
from disttrain.losses.deriving import on_host
from disttrain.losses.formula import Formula, Kind, Row, read_rows, terms_are_close
from disttrain.losses.joining import CannotJoin, Joining, join
from disttrain.losses.planning import MOST_JOINED, Evidence, Plan, Planner, Stage
from disttrain.losses.tally import Group, Key, Tally
from disttrain.losses.terms import TOTAL, with_total
from disttrain.losses.tracing import Trace
from disttrain.losses.trials import Example, Trials, example_of, numbers_of, state_in, tolerance_for
from disttrain.models.snapshot import Snapshot, holders_in_loss
from disttrain.runtime import comm, rng
from disttrain.runtime.devices import read_flat
from disttrain.runtime.placement import MovingOperands

# Up to this many traces wait before they are added up, so that a later formula can read them too, and so that
# the device is read rarely.
_MAX_TRACES = 2048
# Outputs are kept up to this size in any case, since a later batch may take a branch that calls for joining them.
_FEW_ELEMENTS = 2**22
_HOST = torch.device("cpu")
_CHANGED = (
    "The loss computes another formula on some batches than on others, and the outputs cannot be joined. Pass a "
    "count_fn, or wrap the loss in disttrain.global_loss."
)

# Gives the list of every rank's value, or of this rank's alone.
Gather = Callable[[Any], list[Any]]


class Result(NamedTuple):
    terms: dict[str, float]
    # Why the terms cannot be known, if so.
    failure: str | None = None


class _Outputs(NamedTuple):
    position: int
    pair: Any
    samples: int


class _Summary(NamedTuple):
    """What the other ranks need to know of one."""

    signature: str | None
    # None if a batch is missing from the sums.
    tally: Tally | None
    joins: bool
    has_all_outputs: bool
    failure: str | None
    settled: dict[str, float] | None
    restored: dict[str, float] | None


class LossRecord:
    """Holds an epoch's batches. Each rank examines the loss by itself, and the ranks meet only in `result`.

    `call` is the loss as it is traced, and `loss_fn` the user's object, which holds any state.
    """

    def __init__(self, loss_fn: Any, call: Callable[[Any, Any], Any]) -> None:
        self._loss_fn, self._call = loss_fn, call
        self.model: nn.Module | None = None
        self.plan: Plan | None = None
        # Why there is no plan, once that was tried.
        self._failure: str | None = None
        self._examples: list[Example] = []
        self._is_stacked = False
        self.reset()

    def reset(self) -> None:
        self._traces: list[Trace] = []
        self._tally, self._signature = Tally(), ""
        self._outputs: list[_Outputs] | None = []
        self._elements = 0
        self._constants: np.ndarray | None = None
        # Whether a batch is in neither the tally nor the traces.
        self._has_gaps = False
        # The result, once no further batch can change it.
        self._settled: dict[str, float] | None = None
        # The result at a checkpoint, until another batch comes.
        self._restored: dict[str, float] | None = None

    @property
    def formula(self) -> Formula | None:
        return None if self.plan is None else self.plan.formula

    @property
    def joins(self) -> bool:
        return self.plan is not None and self.plan.stage is Stage.JOINED

    def needs_examining(self, trace: Trace | None, is_examined: bool = False) -> bool:
        """Whether this batch must be examined. Only a constant that is a tensor is read from the device."""
        if self._failure is not None or self.joins:
            return False
        if trace is None or (formula := self.formula) is None or (formula.is_provisional and not is_examined):
            return True
        if formula.is_empty(trace):
            return False
        if (row := formula.row_of(trace)) is None:
            return True
        if formula.unproven.any() and numbers_of(formula, row.values)[formula.unproven].any():
            return True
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
        # Keep the first example and the last two.
        self._examples = [*self._examples[:1], *self._examples[1:][-1:], example]
        self._is_stacked = is_stacked
        self.adopt(*self._plan_from(self._examples, nested.elements(y_pred)))

    def _plan_from(self, examples: Sequence[Example], elements: int) -> tuple[Plan | None, Planner]:
        holders = holders_in_loss(self._loss_fn, self.model)
        snapshot, device = Snapshot(holders), _device_of(examples[0].pair)

        def trace_of(pair: Any, samples: int, seed: int, stand_in: int | None = None) -> Trace:
            rng.seed_all(seed, device)
            trace = Trace(pair[1], samples, stand_in)
            with MovingOperands():
                trace.of(self._call, *nested.map_all_tensors(Tensor.clone, pair))
            return trace

        def call(pair: Any, samples: int, seed: int, stand_in: int | None) -> Trace:
            snapshot.restore()
            return trace_of(pair, samples, seed, stand_in)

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
            if self._settled is None:
                self._settled = {TOTAL: math.nan}
            return
        if plan is not None and plan.formula is not None and self.formula is not None:
            plan.formula = plan.formula.with_what_is_known(self.formula)
        self.plan, self._constants = plan, None
        self._failure = None if plan else planner.problem()

    def keep_outputs(self, position: int, y_pred: Any, y: Any, samples: int) -> None:
        """Keep a copy, in case the outputs must be joined. Call it before the loss, which may write to them."""
        if self._outputs is None:
            return
        self._elements += nested.elements(y_pred)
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
        trace.release(keeps_target=formula.finds_counts or trace.reads_a_statistic)
        self._traces.append(trace)
        if len(self._traces) == _MAX_TRACES:
            tally = self._tallied()
            self._has_gaps |= tally is None
            self._tally, self._signature, self._traces = tally or Tally(), formula.signature, []

    def _tallied(self) -> Tally | None:
        """Add up this rank's batches. Returns None if any does not fit the formula."""
        formula = self.formula
        if self._has_gaps or (self._tally.groups and (formula is None or self._signature != formula.signature)):
            return None
        if formula is None:
            return None if self._traces else Tally()
        rows = []
        for trace in self._traces:
            if not formula.is_empty(trace):
                if (formula.finds_counts and trace.y is None) or (row := formula.row_of(trace)) is None:
                    return None
                rows.append(Row(row.values, (), row.answers))
        tally, read = Tally(dict(self._tally.groups)), read_flat([tensor for row in rows for tensor in row.tensors()])
        for row, numbers in zip(rows, read_rows(formula, rows, read), strict=True):
            tally.add(formula, row, numbers, 0)
        return tally

    def _summaries(self, gather: Gather) -> list[_Summary]:
        own = _Summary(
            signature=self.formula.signature if self.formula else None,
            tally=self._tallied(),
            joins=self.joins,
            has_all_outputs=self._outputs is not None,
            failure=self._failure,
            settled=self._settled,
            restored=self._restored,
        )
        return gather(own)

    def result(self, gather: Gather, may_reexamine: bool = True) -> Result:
        """Compute the terms of all batches: from their sums, or else from their joined outputs."""
        ranks = self._summaries(gather)
        if (settled := next((rank.settled for rank in ranks if rank.settled is not None), None)) is not None:
            return Result(settled)
        if all(rank.restored for rank in ranks):
            return Result(ranks[0].restored or {})
        has_all_outputs = all(rank.has_all_outputs for rank in ranks)
        failure = next((rank.failure for rank in ranks if rank.failure), None)
        if failure and not (has_all_outputs and may_reexamine):
            return Result({}, failure)
        must_join = bool(failure) or any(rank.joins for rank in ranks)
        if not must_join and (terms := self._from_the_sums(ranks, gather, may_reexamine)) is not None:
            return Result(terms)
        if may_reexamine and (examples := self._examples_of_all_ranks(gather)):
            # Each rank has seen only its own batches, which may all have taken one branch.
            if must_join or (has_all_outputs and any(rank.tally is None for rank in ranks)):
                self.plan = Plan(Stage.JOINED)
            self.adopt(*self._plan_from(examples, 0))
            return self.result(gather, may_reexamine=False)
        if not has_all_outputs or self.plan is None or self.plan.joining is None:
            return Result({}, failure or _CHANGED)
        return self._from_the_outputs(gather, self.plan.joining)

    def _from_the_sums(self, ranks: list[_Summary], gather: Gather, may_reexamine: bool) -> dict[str, float] | None:
        tally, signature = _merged(ranks)
        if tally is None:
            return None
        if not tally.groups:
            return {}
        # Only a rank that has the formula can evaluate it.
        formula, terms = self.formula, None
        if formula is not None and formula.signature == signature and not tally.suspects(formula):
            is_unconfirmed = formula.is_provisional and may_reexamine and tally.batches > 1
            terms = None if is_unconfirmed else tally.terms(formula)
        return next((found for found in gather(terms) if found is not None), None)

    def _examples_of_all_ranks(self, gather: Gather) -> list[Example]:
        # An output of another width shows how they can be padded.
        shapes = [[tensor.shape[1:] for tensor in nested.all_tensors(found.pair)] for found in self._outputs or ()]
        other = [found for found, shape in zip(self._outputs or (), shapes, strict=True) if shape != shapes[0]][:1]
        examples = [*self._examples, *(example_of(found.pair[0], found.pair[1], found.samples) for found in other)]
        own = [Example(nested.to_device(example.pair, _HOST), example.samples) for example in examples]
        self._is_stacked = any(gather(self._is_stacked))
        return [example for _, found in gather((comm.world.rank, own)) for example in found][:8]

    def _from_the_outputs(self, gather: Gather, joining: Joining) -> Result:
        device = _device_of([example.pair for example in self._examples])
        everyone = gather((comm.world.rank, [tuple(found) for found in nested.to_device(self._outputs, _HOST)]))
        outputs = sorted((found for _, of_rank in everyone for found in of_rank), key=lambda found: found[0])
        pairs, samples, results = [found[1] for found in outputs], [found[2] for found in outputs], []
        snapshot = Snapshot(holders_in_loss(self._loss_fn, self.model))
        for varied in (True, False) if joining.is_checked else (False,):
            try:
                pair = nested.to_device(join(pairs, samples, joining, varied=varied)[0], device)
            except CannotJoin as error:
                return Result({}, str(error))
            snapshot.restore()
            with rng.preserved(device), MovingOperands():
                rng.seed_all(0, device)
                try:
                    results.append({name: float(term) for name, term in with_total(self._call(*pair)).items()})
                except (RuntimeError, IndexError, ValueError) as error:
                    return Result({}, f"{_CHANGED} On the joined outputs, the loss raised: {error}")
        if not terms_are_close(results[0], results[-1], tolerance_for(pair, False, device)):
            return Result({}, _CHANGED)
        return Result(results[-1])

    def state_dict(self, gather: Gather) -> dict[str, Any]:
        """Return the sums. Outputs are not saved, so a loss that needs them starts afresh."""
        result = self.result(gather)
        tally, signature = _merged(self._summaries(gather))
        groups = [
            [torch.tensor(np.frombuffer(key.constants)), list(key.answers), torch.tensor(group.sums), group.batches]
            for key, group in (tally.groups.items() if tally else ())
        ]
        return {"terms": None if result.failure else result.terms, "signature": signature, "groups": groups}

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        """Without a state, the record gives no terms for this epoch."""
        self.reset()
        if state is None:
            self._settled = {}
            return
        self._has_gaps = state["signature"] is None
        self._restored, self._signature = state["terms"], state["signature"] or ""
        self._outputs = None if state["terms"] else []
        if comm.world.rank == 0:
            for constants, answers, sums, batches in state["groups"]:
                key = Key(constants.numpy().tobytes(), answers=tuple(answers))
                self._tally.add_group(key, Group(sums.numpy(), batches, 0))


def _merged(ranks: list[_Summary]) -> tuple[Tally | None, str | None]:
    """Return the sums of all ranks and their formula's signature, or None twice if they do not add up."""
    tallies = [rank.tally for rank in ranks if rank.tally is not None]
    signatures = {rank.signature or "" for rank in ranks if rank.tally is not None and rank.tally.groups}
    if len(tallies) < len(ranks) or len(signatures) > 1:
        return None, None
    return Tally.merge(tallies), min(signatures, default="")


def _device_of(value: Any) -> torch.device:
    return next((tensor.device for tensor in nested.tensors(value) if not tensor.is_cpu), _HOST)
