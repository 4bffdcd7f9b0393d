"""Checks that the documents of a padding-free batch do not see each other, which not every model ensures."""

import dataclasses
from collections.abc import Callable

import torch
from torch import Tensor

from disttrain import nested
from disttrain.backends.precision import computes_in_16_bits
from disttrain.data import MicroBatch
from disttrain.data.batches import Keywords
from disttrain.data.sizes import document_starts
from disttrain.events import InnerEvents
from disttrain.losses.chunked import has_chunked_loss
from disttrain.runtime import comm, eager, rng
from disttrain.supervised import Evaluator, Trainer
from disttrain.supervised.dry_run import in_eval_mode, with_copies
from disttrain.supervised.examiner import Examiner, shared

# How many windows may pass until one has a row of several documents, and how many positions are compared.
_WINDOWS, _POSITIONS = 8, 4
_TOLERANCE, _TOLERANCE_IN_16_BITS = 1e-3, 3e-2


class DocumentCheck:
    """For a trainer or an evaluator. A model that has passed is not tried again."""

    def attach(self, engine: Trainer | Evaluator, examiner: Callable[[], Examiner]) -> None:
        self._examiner, self._has_passed = examiner, False
        engine.add_event_handler(InnerEvents.PREPARED | InnerEvents.DATA_CHANGED, self._follow_data)
        engine.add_event_handler(InnerEvents.WINDOW_READ, self._check)

    def _follow_data(self, engine: Trainer | Evaluator) -> None:
        self._windows_left = _WINDOWS if engine.step.checks.is_on("padding") and not self._has_passed else 0

    def _check(self, engine: Trainer | Evaluator) -> None:
        if not self._windows_left:
            return
        batches = engine.window.local_batches
        first = next((micro for micro in batches if not micro.is_filler and len(_starts_in(micro)) > 1), None)
        has_positions = any(_starts_in(micro) for micro in batches)
        any_found, any_positions = comm.merge("look for documents", [first is not None, has_positions], [max, max])
        self._windows_left = self._windows_left - 1 if any_positions and not any_found else 0
        if any_found and (found := shared(batches, lambda micro: micro is first)):
            sees_the_other = _second_document_changes(self._examiner(), found[0])
            self._has_passed = not comm.broadcast_object("judge the documents", sees_the_other)
            if not self._has_passed:
                engine.step.checks.stop(
                    "padding",
                    "The batches join several documents in one row, but this model lets each see the one before it. "
                    "Use a collator that pads, or an attention implementation that follows position_ids.",
                )


def _starts_in(micro: MicroBatch) -> list[int]:
    has_tokens = isinstance(micro.x, Keywords) and isinstance(micro.x.get("input_ids"), Tensor)
    return (document_starts(micro.x) or []) if has_tokens else []


def _second_document_changes(examiner: Examiner, micro: MicroBatch) -> bool:
    """Whether other tokens in the first document change the outputs for the second. All ranks give the same batch."""
    backend, start = examiner.backend, _starts_in(micro)[1]
    tokens = micro.x["input_ids"].clone()
    # The tokens stay within the vocabulary, and the special ones for images keep their number.
    tokens[0, :start] = tokens[0, :start].flip(0)
    shape, compared = tokens.shape, slice(start, start + _POSITIONS)
    if has_chunked_loss(backend.model):
        # It returns logits only without labels, and all of them might not fit.
        kept = torch.arange(shape[1])[compared]
        x = Keywords({key: value for key, value in micro.x.items() if key != "labels"}, logits_to_keep=kept)
        micro, shape, compared = dataclasses.replace(micro, x=x), (shape[0], len(kept)), slice(None)
    edited = dataclasses.replace(micro, x=Keywords(micro.x | {"input_ids": tokens}))

    def outputs_of(batch: MicroBatch) -> list[Tensor]:
        rng.seed_all(0, backend.device)
        outputs = nested.tensors(examiner.predict(with_copies(batch, backend.device), None).y_pred)
        by_position = (found for found in outputs if found.is_floating_point() and found.shape[:2] == shape)
        return [found[0, compared].float().clone() for found in by_position]

    with examiner.dry_run(), eager.forced(), in_eval_mode(backend.model):
        before, after = outputs_of(micro), outputs_of(edited)
    tolerance = _TOLERANCE_IN_16_BITS if computes_in_16_bits(backend.model, backend.low_dtype) else _TOLERANCE
    return any(
        (old - new).norm() > tolerance * (old - old.mean()).norm() for old, new in zip(before, after, strict=True)
    )
