"""The likely cause of the first difference between two runs, with what to do about it."""

import math
import statistics
from collections import defaultdict
from typing import NamedTuple

from disttrain.verify import measure
from disttrain.verify.record import RANDOM, Gradient, RunRecord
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
BATCH_SIZE = Cause(
    "batch size",
    "The trainer miscounts a batch's samples, which also weights the batches wrongly. Pass a size_fn that returns "
    "the number of samples in a batch.",
)
GLOBAL_BATCH = Cause(
    "global batch",
    "global_batch_size needs batches of one size that the trainer knows. Pass a size_fn if it miscounts them, or "
    "gradient_accumulation_steps instead if their size varies.",
)
WEIGHT_EDIT = Cause(
    "weight edit",
    "The script changes weights outside the optimizer's step, and the layouts do not take that alike. Under FSDP "
    "and ZeRO a parameter may be a shard, or a copy of the master weights: edit through trainer.weights, and put "
    "all parameters into the trainer's optimizer.",
)
BUFFER = Cause(
    "buffer",
    "This buffer follows the batches of one rank, or is written on some ranks only. Reduce it over the ranks, or "
    "change it from a handler, alike on all of them.",
)
FAILURE = Cause(
    "incomplete window",
    "A real run would fail likewise on such a window, as at the end of an epoch. If the model or the loss needs a "
    "full batch on every rank, pass drop_last=True to the loader and drop_last_window=True to the trainer.",
)
_LOSS_WEIGHTS = Cause(
    "loss parameters",
    "Nothing reduces the gradients of parameters outside the model, so each rank trains its own. Give them to one "
    "of the trainer's optimizers.",
)
_PADDED_WIDTH = Cause(
    "padded width",
    "balanced pads each micro-batch less than one large batch is padded, and the model or the loss notices. Mask the "
    "padding in attention, in pooling and in any softmax over positions, and leave it out of the loss. If the loss "
    "compares samples, it needs disttrain.global_loss.",
)
_PRECISION = Cause(
    "precision",
    "Backends round at different places, and this model magnifies that. Verify with --mixed_precision no and a "
    "float32 model to tell rounding from a fault.",
)


def of_drift(name: str) -> Cause:
    if name.startswith("loss_fn."):
        return _LOSS_WEIGHTS
    return Cause(
        "ranks drift apart",
        f"The ranks' copies of {name} are no longer equal. Make every edit to weights or gradients on all ranks "
        "alike. A forward pass that writes to a weight, as Embedding(max_norm=...) does, is such an edit.",
    )


def of_update(
    config: RunRecord, reference: RunRecord, number: int, quantity: str, error: float, precision: str
) -> Cause:
    first, second = config.updates[number - 1], reference.updates[number - 1]
    tolerance = measure.TOLERANCES[precision].at(number)
    if "overflow" in (first.skip_reason, second.skip_reason):
        return _PRECISION
    if drifted := next((name for update in config.updates[:number] for name in update.drifted), None):
        return of_drift(drifted)
    if (
        max(measure.edit_errors(config, reference, number, measure.edit_rounding(precision)).values())
        > tolerance.tensor
    ):
        return WEIGHT_EDIT
    if quantity == "change":
        if max(measure.loss_weight_errors(config, reference, number).values(), default=0) >= error:
            return _LOSS_WEIGHTS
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
    if reference.batch_norms and (config.spans_batch_norms or len(pairs) < len(first.batches)):
        return _batch_norm(reference)
    if not pairs or reference.normalises_whole_windows:
        return _weighting(reference, "The runs cut the window into different batches. ")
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
    if first.fillers and number > 1 and not any(update.fillers for update in config.updates[: number - 1]):
        return Cause(
            "filler",
            "The runs agree until a rank has no batch left, and repeats an old one with a weight of 0. A collective "
            "in the model or the loss counts that one too. Pass drop_last_window=True.",
        )
    if ranks and any(update.plain == RANDOM for update in reference.updates):
        return Cause(
            "random numbers",
            "The model or the loss draws other numbers for the same batch. Draw from the global generators of torch, "
            "NumPy or Python, which are seeded for each batch, and not from a generator of your own.",
        )
    if ranks:
        where = "every rank" if everywhere else f"rank {', '.join(map(str, ranks))}"
        return Cause(
            "rank-dependent loss",
            f"The same batch gives another loss on {where}. The model or loss_fn depends on the rank, on the number "
            "of ranks, on a shard of the weights, on a collective, or on state that each process keeps for itself.",
        )
    if any(measure.relative(a.count, b.count) > 1e-6 for a, b in pairs):
        return Cause("count_fn", "The same batch is counted differently. count_fn must depend on y alone.")
    zero = {name for name, row in first.raw_gradients.items() if not row.any()}
    if lost := [name for name, row in second.raw_gradients.items() if name in zero and row.any()]:
        return Cause(
            "lost gradient",
            f"{lost[0]} gets a gradient in the reference, and none under the config. Use each weight only inside "
            "its module's forward, and return every tensor that the loss needs from the model's forward.",
        )
    return Cause(
        "backward pass",
        "Each batch's loss agrees, but its gradient does not. Look for a hook or a custom backward that depends on "
        "the rank or on the size of the gradient, and for weights that are used outside their module's forward.",
    )


def of_plain_check(reference: RunRecord, error_is_small: bool) -> Cause:
    if reference.batch_norms and reference.is_balanced:
        return _batch_norm(reference)
    if error_is_small and reference.precision != "fp32":
        return _PRECISION
    cause = _weighting(reference, "")
    if reference.is_balanced and cause.name != "count_fn":
        return _PADDED_WIDTH
    return cause


def _of_the_step(config: RunRecord, reference: RunRecord, number: int) -> Cause:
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


def _batch_norm(record: RunRecord) -> Cause:
    return Cause(
        "BatchNorm",
        f"{record.batch_norms[0]} normalises each micro-batch by itself, so the update depends on the loader's batch "
        "size. Keep that size the same on every layout, without balanced; use GroupNorm or LayerNorm; or pass "
        "sync_batchnorm=True, and use no accumulation.",
    )


def _weighting(reference: RunRecord, opening: str) -> Cause:
    in_parts = [u.plain for u in reference.updates if isinstance(u.plain, Gradient) and len(u.plain.parts) > 1]
    if in_parts and measure.beyond_any_weighting(in_parts[0]) > measure.TOLERANCES[reference.precision].loss * 10:
        return Cause(
            "coupled samples",
            f"{opening}No weighting of the batches gives the gradient of one large batch, so no one count can help. "
            "A loss that compares samples, such as a contrastive one or batch Dice, is exact without count_fn and "
            "skip_checks. So is one that adds means over different items.",
        )
    return Cause(
        "count_fn",
        f"{opening}The batches' losses do not add up to that of one large batch. Leave out count_fn and "
        "skip_checks, or have count_fn return the number of items that loss_fn averages over.",
    )
