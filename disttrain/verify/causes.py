"""The likely cause of the first difference between two runs, with what to do about it."""

import math
import statistics
from collections import defaultdict
from typing import NamedTuple

from disttrain.verify import measure
from disttrain.verify.record import Record
from disttrain.verify.samples import paired


class Cause(NamedTuple):
    name: str
    advice: str


MODEL = Cause("model", "The script builds or freezes other parameters on another layout. Build the same on all.")
INITIAL_WEIGHTS = Cause(
    "initial weights",
    "The script seeds from the clock or the number of ranks, or draws from a generator of its own. "
    "Give it a fixed seed before it builds the model.",
)
DATA = Cause(
    "data order",
    "The ranks or the runs shuffle, split or augment the data differently. Seed every generator alike on all "
    "ranks before building the data, pass the same data on every rank, and keep the loader's batch size fixed.",
)
LENGTH = Cause("run length", "The script's limits, or a handler that stops it, depend on the layout.")
_PRECISION = Cause(
    "precision",
    "Backends round at different places, and this model magnifies that. Verify with --mixed_precision no and a "
    "float32 model to tell rounding from a fault.",
)


def of_update(config: Record, reference: Record, number: int, quantity: str, error: float, precision: str) -> Cause:
    first, second = config.updates[number - 1], reference.updates[number - 1]
    tolerance = measure.TOLERANCES[precision].at(number)
    if "overflow" in (first.skip_reason, second.skip_reason):
        return _PRECISION
    if drifted := next((name for update in config.updates[:number] for name in update.drifted), None):
        return Cause(
            "ranks drift apart",
            f"The ranks' copies of {drifted} are no longer equal. Make every edit to weights or gradients on all "
            "ranks alike.",
        )
    if quantity == "change":
        return _of_the_step(config, reference, number)
    if quantity == "gradient":
        raw = measure.gradient_errors(first.raw_gradients, second.raw_gradients, tolerance)
        if max(raw.values()) <= tolerance.tensor:
            return Cause(
                "gradient handler",
                "The gradients agree until a handler on GRADIENTS_COMPUTED edits them. Under FSDP and ZeRO a "
                "parameter's .grad is a shard or absent: edit through trainer.gradients, alike on all ranks.",
            )
    pairs = paired(first.batches, second.batches)
    if reference.batch_norms and len(pairs) < len(first.batches):
        return _batch_norm(reference)
    if not pairs:
        return _weighting("The runs cut the window into different batches. ")
    scale, by_rank = measure.loss_scale(second.batches), defaultdict(list)
    for batch, same in pairs:
        by_rank[batch.rank].append(measure.relative(batch.loss, same.loss, scale))
    # In low precision, one small batch can be off by rounding alone.
    typical = max if precision == "fp32" or math.isinf(error) else statistics.median_low
    ranks = sorted(rank for rank, errors in by_rank.items() if typical(errors) > tolerance.loss)
    everywhere = len(ranks) == len(by_rank)
    limit = tolerance.tensor if quantity == "gradient" else tolerance.loss
    if precision != "fp32" and (everywhere or not ranks) and error < 3 * limit:
        return _PRECISION
    if ranks:
        where = "every rank" if everywhere else f"rank {', '.join(map(str, ranks))}"
        return Cause(
            "rank-dependent loss",
            f"The same batch gives another loss on {where}. The model or loss_fn depends on the rank, on the number "
            "of ranks, on a shard of the weights, or on state that each process keeps for itself.",
        )
    if any(measure.relative(a.count, b.count) > 1e-6 for a, b in pairs):
        return Cause("count_fn", "The same batch is counted differently. count_fn must depend on y alone.")
    return Cause(
        "backward pass",
        "Each batch's loss agrees, but its gradient does not. Look for a hook or a custom backward that depends on "
        "the rank or on the size of the gradient, and for weights that are used outside their module's forward.",
    )


def of_plain_check(reference: Record, error_is_small: bool) -> Cause:
    if reference.batch_norms:
        return _batch_norm(reference)
    return _PRECISION if error_is_small and reference.precision != "fp32" else _weighting("")


def _of_the_step(config: Record, reference: Record, number: int) -> Cause:
    rates = [record.updates[number - 1].learning_rates for record in (config, reference)]
    if rates[0] != rates[1]:
        return Cause(
            "learning rate",
            f"It is {rates[0]} under the config and {rates[1]} in the reference. Derive it from the global batch "
            "and the number of updates, not from the number of ranks or len(loader).",
        )
    for name, value in config.settings.items():
        if value != reference.settings[name]:
            return Cause("clipping", f"{name} is {value} under the config and {reference.settings[name]} otherwise.")
    return Cause(
        "optimizer",
        "The gradients agree, but the step does not. The optimizer's settings depend on the layout, it needs whole "
        "tensors and got shards, or a handler edits the weights other than through trainer.weights.",
    )


def _batch_norm(record: Record) -> Cause:
    return Cause(
        "BatchNorm",
        f"{record.batch_norms[0]} normalises each micro-batch by itself, so the update depends on the loader's batch "
        "size. Use GroupNorm or LayerNorm; or keep that size fixed and pass --no_plain_check.",
    )


def _weighting(opening: str) -> Cause:
    return Cause(
        "count_fn",
        f"{opening}The batches' losses do not add up to that of one large batch. Pass a count_fn that returns the "
        "number of items that loss_fn averages over. Otherwise, samples in a batch affect each other, as with "
        "unmasked padding or a contrastive loss.",
    )
