"""Examines a loss on real batches, alike on all ranks."""

import copy
import dataclasses
import functools
import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor

from disttrain import nested
from disttrain.backends.precision import computes_in_16_bits
from disttrain.data import BatchIterator, MicroBatch
from disttrain.losses.loss_modules import LossModules
from disttrain.losses.planning import Evidence, Plan, Planner, Stage, as_one_mean
from disttrain.losses.tracing import Trace
from disttrain.losses.trials import CollatedTrials, Example, Trials, example_of, state_in, tolerance_for
from disttrain.models.snapshot import Holder, Snapshot, holders_in_loss, holders_in_model
from disttrain.runtime import comm, eager, rng
from disttrain.runtime.pickling import Pickler
from disttrain.runtime.placement import MovingOperands
from disttrain.runtime.user_collectives import noting_collectives
from disttrain.supervised.batch_adapter import BatchAdapter
from disttrain.supervised.dry_run import dry_run, in_eval_mode, with_copies

_HOST = torch.device("cpu")


class Examiner:
    """`compute(micro, trace)` traces the loss of a batch that has its `y_pred`. With `is_own`, that is in the model."""

    def __init__(
        self,
        backend: Any,
        adapter: BatchAdapter,
        loss_fn: Any,
        compute: Callable[[MicroBatch, Trace], Any],
        is_own: bool,
    ) -> None:
        self.backend, self.adapter, self._compute, self.is_own = backend, adapter, compute, is_own
        self._loss_fn = loss_fn
        self.modules, self.modules_of_the_loss = LossModules(), LossModules()
        self.iterator: BatchIterator | None = None
        # Whether the model or the loss differentiates, as for a gradient penalty.
        self._needs_a_graph = False
        # What a pass was seen to change. It is put back after a pass that does not count.
        self.changing: list[Holder] = []

    def holders(self) -> tuple[list[Holder], list[Holder]]:
        """All that a pass might change, in the model and in the loss."""
        return holders_in_model(self.backend.own_modules().items()), holders_in_loss(self._loss_fn, self.backend.model)

    @contextmanager
    def dry_run(self, holders: Sequence[Holder] | None = None) -> Iterator[Snapshot]:
        """Passes that leave no trace in `holders`, by default in anything that the model and the loss hold."""
        holders = [holder for found in self.holders() for holder in found] if holders is None else holders
        with dry_run(self.backend, holders) as snapshot, torch.set_grad_enabled(self._needs_a_graph):
            yield snapshot

    def note_changes(self, changed: Sequence[Holder]) -> None:
        self.changing = list({id(holder.value): holder for holder in (*self.changing, *changed)}.values())

    def predict(self, micro: MicroBatch, trace: Trace | None) -> MicroBatch:
        return self.adapter.predict(self.backend, micro, None if trace is None else (self.modules, trace))

    def compute(self, micro: MicroBatch, trace: Trace) -> Any:
        if not self.modules_of_the_loss.has_layers:
            return self._compute(micro, trace)
        with self.modules_of_the_loss.followed_by(trace):
            return self._compute(micro, trace)

    def trace(self, micro: MicroBatch, through_the_model: bool) -> Trace:
        trace = Trace(micro.y, micro.samples)
        self.compute(self.predict(with_copies(micro, self.backend.device), trace if through_the_model else None), trace)
        return trace

    @contextmanager
    def evidence(
        self, batches: Sequence[MicroBatch], count: int, is_routine: bool = False
    ) -> Iterator["ModelEvidence"]:
        """All ranks give the same batches. `count` is the number of batches whose outputs would be joined.

        A routine examination takes the modules that compute the loss to be those that the last one found.
        """
        of_model, of_loss = self.holders()
        with ExitStack() as stack:
            snapshot = stack.enter_context(self.dry_run([*of_model, *of_loss]))
            stack.enter_context(eager.forced())
            try:
                findings = ModelEvidence(self, batches, count, snapshot, of_loss, is_routine)
            except RuntimeError as error:
                if self._needs_a_graph or "grad" not in str(error):
                    raise
                self._needs_a_graph = True
                self.backend.reshard()
                stack.enter_context(torch.enable_grad())
                findings = ModelEvidence(self, batches, count, snapshot, of_loss, is_routine)
            self.note_changes(findings.changed)
            yield findings

    def plan(
        self,
        batches: Sequence[MicroBatch],
        count: int,
        stages: Sequence[Stage],
        trusts_zeros: bool = False,
        is_routine: bool = False,
    ) -> tuple[Plan | None, Planner]:
        with self.evidence(batches, count, is_routine) as evidence:
            planner = Planner(evidence, trusts_zeros)
            plan = planner.plan(stages)
            if plan is not None and plan.traces_model and self.modules.is_compiled and planner.trials is not None:
                plan = as_one_mean(plan, planner.trials, evidence.reals[0]) or plan
        row = plan.formula.match(evidence.reals[0]) if plan and plan.formula else None
        numbers = [] if row is None else [value for value in row.values if isinstance(value, float)]
        found = plan and (plan.stage, plan.formula and plan.formula.signature, tuple(f"{n:.4g}" for n in numbers))
        planner.ranks_differ = len(set(comm.gather_objects("compare the losses", found))) > 1
        if planner.ranks_differ:
            return None, planner
        return plan, planner


def shared(batches: Sequence[MicroBatch], chosen: Callable[[MicroBatch], bool]) -> list[MicroBatch]:
    """The chosen ones of all ranks' batches, in the data's order. Empty if they cannot travel."""
    own = [dataclasses.replace(m, batch=None, term_weights=None) for m in batches if not m.is_filler and chosen(m)]
    sent: bytes | None = None
    if comm.world.size == 1:
        return own
    with suppress(pickle.PicklingError, AttributeError, TypeError):
        sent = Pickler.dumps((comm.world.rank, own))
    everyone = comm.gather_objects("share batches to examine", sent)
    found = [] if None in everyone else [micro for data in everyone if data for micro in pickle.loads(data)[1]]
    return sorted(found, key=lambda micro: micro.position)


class ModelEvidence(Evidence):
    def __init__(
        self,
        examiner: Examiner,
        batches: Sequence[MicroBatch],
        count: int,
        snapshot: Snapshot,
        of_loss: list[Holder],
        is_routine: bool,
    ) -> None:
        self._examiner, self._batches, self._snapshot = examiner, batches, snapshot
        self._of_loss, self._is_routine = of_loss, is_routine
        backend = self._backend = examiner.backend
        self.is_stacked = examiner.adapter.prepare_batch is None and all(
            m.origin and m.origin.is_stacked for m in batches
        )
        self._is_coarse = computes_in_16_bits(backend.model, backend.low_dtype)
        self._made: dict[str, Trials | None] = {}
        self.targets = [micro.y for micro in batches]
        self.changed: list[Holder] = []
        self.reals: list[Trace] = []
        if is_routine and examiner.is_own and not examiner.modules.is_compiled:
            # The modules to trace are known, and the pass that traces them shows all the rest.
            self.reals = [example.real for example in self._with_inputs if example.real]
            self.changed = snapshot.changed()
            return
        examples = [self._look_at(micro, count) for micro in batches]
        if not examiner.is_own:
            self._after_the_model = Snapshot(of_loss)
            is_coarse = getattr(backend, "has_masters", False) or (
                self._is_coarse and examiner.modules_of_the_loss.has_layers
            )
            tolerance = tolerance_for(examples[0].pair, is_coarse, backend.device)
            self.outputs = Trials(examples, self._on_outputs, tolerance)
            self.outputs.prefer_the_host()
            self.state = state_in(of_loss, functools.partial(self._loss_of, examples[0].pair, examples[0].samples, 0))

    def _look_at(self, micro: MicroBatch, count: int) -> Example:
        examiner, backend = self._examiner, self._backend
        self._snapshot.restore()
        rng.seed_all(0, backend.device)
        is_first = micro is self._batches[0] and not self._is_routine
        wrappers = set(getattr(backend, "module", backend.model).modules()) | set(backend.model.modules())
        wrappers -= set(backend.own_modules().values())
        with examiner.modules.found(wrappers, getattr(backend, "compiles", False)) if is_first else nullcontext():
            predicted = examiner.predict(with_copies(micro, backend.device), None)
        self.elements = max(self.elements, nested.elements(predicted.y_pred) * count)
        rows = next((len(t) for t in nested.tensors(predicted.y_pred) if t.ndim and not t.is_nested), micro.samples)
        samples = micro.samples if micro.size_is_known else rows
        example = Example(None, 0) if examiner.is_own else example_of(predicted.y_pred, predicted.y, samples)
        trace = example.real = Trace(micro.y, micro.samples)
        if is_first and not examiner.is_own:
            before = Snapshot(self._of_loss)
            with examiner.modules_of_the_loss.found(wrappers):
                self._call_on_a_copy(predicted, example)
            before.restore()
        with self._watching(trace):
            examiner.compute(predicted, trace)
        self.reals.append(trace)
        self.changed += self._snapshot.changed()
        return example

    def _call_on_a_copy(self, predicted: MicroBatch, example: Example) -> None:
        try:
            self._loss_of(example.pair, example.samples, 0)
        except Exception:  # It may fail on shrunk outputs. The call that follows raises any error of its own.
            self._examiner.compute(predicted, Trace(predicted.y, predicted.samples))

    @contextmanager
    def _watching(self, trace: Trace) -> Iterator[None]:
        def note(caller: str) -> None:
            if trace.is_on:
                self.communicator = caller

        with noting_collectives(note) if comm.world.size > 1 else ExitStack():
            yield

    def _on_outputs(self, pair: Any, samples: int, seed: int, stand_in: int | None) -> Trace:
        self._after_the_model.restore()
        return self._loss_of(pair, samples, seed, stand_in)

    def _loss_of(self, pair: Any, samples: int, seed: int, stand_in: int | None = None) -> Trace:
        rng.seed_all(seed, self._backend.device)
        y_pred, y = nested.map_all_tensors(Tensor.clone, pair)
        trace = Trace(nested.to_device(pair[1], _HOST), samples, stand_in)
        with MovingOperands() if self._backend.device.type != "cpu" else ExitStack():
            self._examiner.compute(dataclasses.replace(self._batches[0], y_pred=y_pred, y=y, samples=samples), trace)
        return trace

    def _on_inputs(self, pair: Any, samples: int, seed: int, stand_in: int | None) -> Trace:
        with in_eval_mode(self._backend.model, but=set(self._examiner.modules.computing)) as switched:
            # A whole batch has been traced already, in these modes and with this seed.
            if not (seed or switched) and stand_in is None:
                for example in self._with_inputs:
                    if example.real and example.samples == samples and _hold_the_same(example.pair, pair):
                        return example.real
            return self._through_the_model(pair, samples, seed, stand_in)

    def _through_the_model(self, pair: Any, samples: int, seed: int, stand_in: int | None = None) -> Trace:
        self._snapshot.restore()
        rng.seed_all(seed, self._backend.device)
        examiner, trace = self._examiner, Trace(pair[1], samples, stand_in)
        micro = dataclasses.replace(self._batches[0], x=pair[0], y=pair[1], samples=samples)
        with self._watching(trace):
            examiner.compute(examiner.predict(with_copies(micro, self._backend.device), trace), trace)
        return trace

    @functools.cached_property
    def _with_inputs(self) -> list[Example]:
        pairs = [((micro.x, micro.y), micro.samples) for micro in self._batches]
        return [Example(pair, samples, self._through_the_model(pair, samples, 0)) for pair, samples in pairs]

    def inputs(self) -> Trials | None:
        if "inputs" not in self._made:
            tolerance = tolerance_for(None, self._is_coarse, self._backend.device)
            self._made["inputs"] = Trials(self._with_inputs, self._on_inputs, tolerance, are_inputs=True)
        return self._made["inputs"]

    def collated(self) -> Trials | None:
        if "collated" not in self._made:
            tolerance = tolerance_for(None, self._is_coarse, self._backend.device)
            found = self._from_samples
            trials = CollatedTrials(self._with_inputs, found, self._on_inputs, tolerance) if found else None
            self._made["collated"] = trials
        return self._made["collated"]

    def tried(self) -> list[Trials]:
        return [*super().tried(), *filter(None, self._made.values())]

    @functools.cached_property
    def _from_samples(self) -> list[list[Example]]:
        """Each batch and two parts of it, as the loader would make them. Empty where that cannot be repeated.

        With only some of the batches, this could confirm a formula that the cuts of another have refuted.
        """
        iterator, found = self._examiner.iterator, []
        if iterator is not None and iterator.source.shared and comm.world.rank == 0:
            of_each = [micro.indices for micro in self._batches if isinstance(micro.indices, list)]
            singles = [own[0] for own in of_each if len(own) == 1]
            # Single samples are collated together, with one of another batch if they are too few.
            groups = [own for own in of_each if len(own) > 1]
            if singles:
                groups.insert(0, singles if len(singles) > 1 else singles + [own[0] for own in groups[:1]])
            found = [self._collate(iterator, group) for group in groups]
        return comm.broadcast_object("share the parts of a batch", found if all(found) else [])

    def _collate(self, iterator: BatchIterator, indices: list[Any]) -> list[Example]:
        fetcher, adapter = getattr(iterator.source, "fetcher", None), self._examiner.adapter
        if fetcher is None or len(indices) < 2:
            return []
        cut = max(1, len(indices) // 3)
        try:
            samples = fetcher.samples(0, indices)
            batches = []
            for seed, chosen in enumerate((samples, samples[:cut], samples[cut:], samples)):
                rng.seed_all(seed)
                batch, origin = fetcher.collate(copy.deepcopy(chosen), len(chosen))
                adapter.split(micro := MicroBatch(batch, 0, origin=origin), seed, 0)
                batches.append(Example((micro.x, micro.y), micro.samples))
        except Exception:  # Some data sets work only in a worker, and some collate functions only on full batches.
            return []
        return batches[:3] if nested.fingerprint(batches[0].pair) == nested.fingerprint(batches[3].pair) else []

    def collates_by_sample(self) -> bool | None:
        if self.is_stacked or not self._from_samples:
            return self.is_stacked or None
        whole, first, second = (list(nested.leaves(found.pair[1], in_objects=True)) for found in self._from_samples[0])
        origin = self._batches[0].origin
        if not len(whole) == len(first) == len(second) or origin is None or origin.samples != self._batches[0].samples:
            return None
        return all(map(_is_made_of, whole, first, second))


def _hold_the_same(first: Any, second: Any) -> bool:
    return [*map(id, nested.leaves(first, in_objects=True))] == [*map(id, nested.leaves(second, in_objects=True))]


def _is_made_of(whole: Any, first: Any, second: Any) -> bool:
    """Whether `whole` has the rows of both, each padded on either side."""
    if not isinstance(whole, Tensor):
        return not isinstance(whole, (int, float)) or whole == first == second
    if not whole.ndim or len(first) + len(second) != len(whole) or not whole.ndim == first.ndim == second.ndim:
        return all(nested.fingerprint(part) == nested.fingerprint(whole) for part in (first, second))
    for rows, part in zip(whole.split([len(first), len(second)]), (first, second), strict=True):
        left = (slice(None), *(slice(size) for size in part.shape[1:]))
        right = (slice(None), *(slice(-size, None) for size in part.shape[1:]))
        if nested.fingerprint(part) not in (nested.fingerprint(rows[left]), nested.fingerprint(rows[right])):
            return False
    return True
