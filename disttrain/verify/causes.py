"""The likely cause of the first difference between two runs, with what to do about it."""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence

from disttrain.verify import measure
from disttrain.verify.record import RunRecord, Update

ADVICE = {
    "model": "The script builds or freezes other parameters on another layout. Build the same on all.",
    "initial weights": "Give the script a fixed seed before it builds the model, and not one from the clock or the "
    "number of ranks. Once the trainer is created, edit weights through trainer.weights.",
    "data order": "The ranks or the runs shuffle, split or augment the data differently. Seed every generator alike on "
    "all ranks before building the data, pass the same data on every rank, and keep the loader's batch size fixed.",
    "run length": "The script's limits, or a handler that stops it, depend on the layout.",
    "batch size": "The trainer miscounts a batch's samples, which also weights the batches wrongly. Pass a size_fn "
    "that returns the number of samples in a batch.",
    "global batch": "global_batch_size needs batches of one size that the trainer knows. Pass a size_fn if it "
    "miscounts them, or gradient_accumulation_steps instead if their size varies.",
    "incomplete window": "A real run would fail likewise on such a window, as at the end of an epoch. If the script "
    "needs a full batch on every rank, pass drop_last=True to the loader and drop_last_window=True to the trainer.",
    "rank-dependent loss": "The same batch gives another loss on {ranks}. The model or loss_fn depends on the rank, on "
    "the number of ranks, on a shard of the weights, on a collective, or on state that each process keeps for itself, "
    "such as a random generator of its own.",
    "backward pass": "Each batch's loss agrees, but its gradient does not. Look for a hook or a custom backward that "
    "depends on the rank or on the gradient's size, and for weights that are used outside their module's forward.",
    "gradient handler": "The gradients agree until a handler on GRADIENTS_COMPUTED edits them. Edit them through "
    "trainer.gradients, alike on all ranks.",
    "learning rate": "Derive it from the global batch and the number of updates, not from the number of ranks or "
    "len(loader).",
    "optimizer": "The gradients agree, but the step does not. The clipping or the optimizer's settings depend on the "
    "layout, or the optimizer needs whole tensors and got shards.",
    "weight edit": "The script changes weights outside the optimizer's step. Under FSDP and ZeRO a parameter may be a "
    "shard, or a copy of the master weights: edit through trainer.weights.",
    "ranks drift apart": "The ranks' copies of a weight are no longer equal. Make every edit to weights or gradients "
    "on all ranks alike.",
    "buffer": "This buffer follows the batches of one rank, or is written on some ranks only. Reduce it over the "
    "ranks, or change it from a handler, alike on all of them.",
    "count_fn": "The batches' losses do not add up to that of one large batch. Leave out count_fn and skip_checks, or "
    "have count_fn return the number of items that loss_fn averages over. No one count fits a loss that compares "
    "samples, or one that adds means over different items.",
    "padded width": "balanced pads less than one large batch is padded, and the model or the loss notices. Mask the "
    "padding in attention, in pooling and in any softmax over positions, and leave it out of the loss and of "
    "count_fn.",
    "BatchNorm": "It normalises each micro-batch by itself, so the update depends on the loader's batch size. Keep "
    "that size the same on every layout, without balanced; use GroupNorm or LayerNorm; or pass sync_batchnorm=True, "
    "and use no accumulation.",
    "precision": "Backends round at different places, and this model magnifies that. Verify with --mixed_precision no "
    "and a float32 model to tell rounding from a fault.",
}


def advice_for(cause: str, ranks: Sequence[int]) -> str:
    return ADVICE[cause].format(ranks=f"rank {', '.join(map(str, ranks))}" if ranks else "every rank")


def of_update(
    config: RunRecord, reference: RunRecord, number: int, quantity: str, error: float, precision: str
) -> tuple[str, list[int]]:
    """Return why the runs differ in this update's `quantity`, and the ranks at fault unless all are."""
    first, second = config.updates[number - 1], reference.updates[number - 1]
    tolerance = measure.TOLERANCES[precision].at(number)
    edits = measure.edit_errors(config, reference, number, measure.edit_rounding(precision))
    raw_gradients = measure.gradient_errors(first.raw_gradients, second.raw_gradients, tolerance)
    ranks, is_everywhere = _ranks_with_another_loss(first, second, tolerance.loss, precision, error)
    limit = tolerance.tensor if quantity == "gradient" else tolerance.loss
    # The first that holds is the cause.
    signs = [
        ("precision", "overflow" in (first.skip_reason, second.skip_reason)),
        ("ranks drift apart", any(update.drifted for update in config.updates[:number])),
        ("weight edit", max(edits.values()) > tolerance.tensor),
        ("learning rate", quantity == "change" and first.learning_rates != second.learning_rates),
        ("optimizer", quantity == "change"),
        ("gradient handler", quantity == "gradient" and max(raw_gradients.values()) <= tolerance.tensor),
        ("BatchNorm", reference.batch_norms and (config.spans_batch_norms or not first.has_the_batches_of(second))),
        ("count_fn", not first.batches_shared_with(second) or reference.normalises_whole_windows),
        ("precision", precision != "fp32" and (is_everywhere or not ranks) and error < 3 * limit),
        ("rank-dependent loss", ranks),
        ("count_fn", quantity == "loss"),
    ]
    return next((cause for cause, holds in signs if holds), "backward pass"), [] if is_everywhere else ranks


def _ranks_with_another_loss(
    first: Update, second: Update, tolerance: float, precision: str, error: float
) -> tuple[list[int], bool]:
    """Return the ranks on which a batch has another loss than in the reference, and whether those are all."""
    scale, by_rank = measure.loss_scale(second.batches), defaultdict(list)
    for batch, same in first.batches_shared_with(second):
        by_rank[batch.rank].append(measure.relative(batch.loss, same.loss, scale))
    # In low precision, one small batch can be off by rounding alone.
    typical = max if precision == "fp32" or math.isinf(error) else statistics.median_low
    ranks = sorted(rank for rank, errors in by_rank.items() if typical(errors) > tolerance)
    return ranks, len(ranks) == len(by_rank)


def of_plain_check(reference: RunRecord, error_is_small: bool) -> str:
    """Return why a run differs from plain PyTorch."""
    if reference.batch_norms and reference.is_balanced:
        return "BatchNorm"
    if error_is_small and reference.precision != "fp32":
        return "precision"
    return "padded width" if reference.is_balanced else "count_fn"
