"""Rules that turn a run's numbers into findings. docs/report.md lists their thresholds."""

import itertools
import math
import statistics
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from disttrain.logs import tags
from disttrain.report.event_files import Series
from disttrain.report.run import Layer, Run, finite, later_half, typical
from disttrain.wording import counted

# Fewer logged values than this prove nothing about a layer.
MIN_LOGS = 3
# A layer's gradient norm as a share of the largest layer's.
VANISHING_SHARE = 1e-4
EXPLODING_GROWTH = 100
EXPLODING_NORM = 1e6
# Update ratios. The first is about the rounding step of a float32 weight.
STUCK_RATIO = 1e-7
SLOW_RATIO = 1e-5
FAST_RATIO = 0.1
OVERWRITING_RATIO = 0.5
CLIPPED_SHARE = 0.9
MIN_CLIPPED_UPDATES = 10
SKIPPED_SHARE = 0.2
# By share of the peak learning rate, the share of the run that a healthy decay spends at or below it, at most.
COLLAPSED_RATES = {1e-3: 0.5, 1e-6: 0.2}
MIN_COLLAPSED_UPDATES = 10
# A wait for data or for other ranks, as a share of an update's time. A shorter one is noise on a busy machine.
WAIT_SHARE, MIN_WAIT_SECONDS = 0.25, 0.01
# The share of the logs in which one rank must have been the slowest.
SAME_RANK_SHARE = 0.8
PADDING_SHARE = 0.3
_BALANCE = "Pass disttrain.balanced(loader, lengths) to run()"


@dataclass
class Finding:
    kind: str
    title: str
    # What was seen, with its numbers.
    message: str
    advice: str
    layers: list[str] = field(default_factory=list)


def find_problems(run: Run) -> list[Finding]:
    """Apply all rules. Causes come before their symptoms, and a layer without a gradient is not also called stuck."""
    findings = [*_interruptions(run), *_incidents(run)]
    findings += [*_nonfinite_weights(run), *_exploding(run), *_absent(run), *_vanishing(run)]
    starved = {name for finding in findings if finding.kind in ("absent", "vanishing") for name in finding.layers}
    findings += [*_collapsed_rate(run), *_not_moving(run, starved), *_too_fast(run), *_clipping(run), *_skipping(run)]
    return [*findings, *_data_wait(run), *_rank_wait(run), *_padding(run)]


def unchecked(run: Run) -> list[str]:
    """Say what the rules could not judge, so that silence is not taken for health."""
    notes = []
    logs = max((len(finite(layer.grad_norm)) for layer in run.layers), default=0)
    if not any(layer.grad_norm for layer in run.layers):
        notes.append("No per-layer gradient 2-norms were logged. Add `logger.watch(trainer)` to the script.")
    elif logs < MIN_LOGS:
        notes.append(
            f"Finite gradient norms were logged {counted(logs, 'time')}, and judging a layer takes {MIN_LOGS}."
        )
    elif not any(layer.update_ratio for layer in run.layers):
        notes.append("No update ratios were logged, so how fast layers move was not checked.")
    if _is_warming_up(run):
        notes.append("The learning rate is still rising, so slow layers are not reported.")
    return notes


def _interruptions(run: Run) -> Iterator[Finding]:
    advice = {
        "rollback": "Look at the data of the updates that were left out. Their losses are in the logs.",
        "stall": "The stacks are in the records, in the run's incidents folder.",
    }
    for kind, text in advice.items():
        if records := [record for record in run.interruptions if record.get("kind") == kind]:
            message = " ".join(str(record.get("message")) for record in records[-3:])
            yield Finding(kind, counted(len(records), kind), message, text)


def _incidents(run: Run) -> Iterator[Finding]:
    if not run.incidents:
        return
    first, count = run.incidents[0], len(run.incidents)
    message = str(first.get("message") or f"Update {first['iteration']} was skipped.")
    if count > 1:
        message += f" Also recorded: updates {', '.join(str(other['iteration']) for other in run.incidents[1:])}."
        batches = [set(map(str, incident.get("indices") or [])) for incident in run.incidents]
        if len(common := set.intersection(*batches)) == 1:
            message += f" The sample at dataset index {common.pop()} is in all of these batches."
    saved = f"; the first one's batch is {first['batch_file']}" if first.get("batch_file") else ""
    modules = [str(incident["module"]) for incident in run.incidents if incident.get("module")]
    advice = f"The records are in the run's incidents folder{saved}."
    yield Finding("incidents", counted(count, "incident"), message, advice, list(dict.fromkeys(modules)))


def _nonfinite_weights(run: Run) -> Iterator[Finding]:
    first_seen = {}
    for layer in [*run.layers, *run.frozen]:
        steps = [step for step, norm in layer.weight_norm.items() if not math.isfinite(norm)]
        steps += [step for p in layer.parameters for step, count in p.weights_nonfinite.items() if count]
        if steps:
            first_seen[layer.name] = min(steps)
    if first_seen:
        yield Finding(
            "nonfinite_weights",
            "NaN or infinite weights",
            f"The weights of {_names(list(first_seen))} were not finite, first at update {min(first_seen.values())}.",
            "Check their initial values, the optimizer's eps, and handlers that edit weights.",
            list(first_seen),
        )


def _exploding(run: Run) -> Iterator[Finding]:
    norms, losses = finite(run.curve(tags.GRAD_NORM) or run.curve(tags.total_of(tags.GRADS_NORM))), run.curve(tags.LOSS)
    if any(run.curve(tags.ROLLBACKS).values()):
        # The updates that were left out are logged, but did no harm.
        counts = itertools.pairwise([(0, 0.0), *run.curve(tags.SKIPPED_UPDATES).items()])
        skipped = {step for (_, before), (step, count) in counts if count > before}
        norms = {step: norm for step, norm in norms.items() if step not in skipped}
    if not norms:
        return
    # Several updates, since a pretrained model's first batch may be an easy one.
    opening = list(norms)[: min(10, 1 + len(norms) // 5)]
    start, peak = max(opening, key=norms.__getitem__), max(norms, key=norms.__getitem__)
    first_loss = max(losses.get(step, 0.0) for step in opening)
    # Gradients also grow in health, when layers leave a start at zero. Then the loss falls.
    loss_rose = not losses.get(peak, math.inf) <= first_loss + abs(first_loss)
    if loss_rose and norms[peak] > EXPLODING_GROWTH * norms[start] > 0:
        message = f"The gradient norm rose from {norms[start]:.3g} to {norms[peak]:.3g} at update {peak}."
        if peak < (last := max(norms)):
            message += f" At update {last} it was {norms[last]:.3g}."
        advice = "Lower the learning rate, warm it up, or set max_grad_norm."
    elif typical(norms) > EXPLODING_NORM:
        message = f"The gradient norm stays around {typical(norms):.3g}."
        advice = "Check the scale of the initial weights, the inputs and the targets."
    else:
        return
    largest = {layer.name: max(finite(layer.grad_norm).values(), default=0.0) for layer in run.layers}
    top = max(largest.values(), default=0.0)
    # Layers are logged less often than the total, and may have missed the rise.
    culprits = [name for name, norm in largest.items() if norm > top / 2] if top > norms[peak] / 100 else []
    message += f" The largest gradients were in {_names(culprits)}." if culprits else ""
    yield Finding("exploding", "Exploding gradients", message, advice, culprits)


def _absent(run: Run) -> Iterator[Finding]:
    if typical(run.curve(tags.LOSS)) == 0:  # A hinge loss with nothing left to learn.
        return
    layers, names, since = [], [], 0
    for layer in run.layers:
        ends = {parameter.name: _zero_since(parameter.grads_norm) for parameter in layer.parameters}
        if zero_since := {name: step for name, step in ends.items() if step is not None}:
            layers.append(layer.name)
            names += [layer.name] if len(zero_since) == len(ends) else list(zero_since)
            since = max(since, *zero_since.values())
    if layers:
        yield Finding(
            "absent",
            "Absent gradients",
            f"The gradient of {_names(names)} was exactly zero in every log from update {since} on.",
            "Look for a module that forward() leaves out, a detach() or no_grad() after it, or dead ReLUs. "
            "Freeze what should not train.",
            layers,
        )


def _zero_since(norms: Series) -> int | None:
    """The start of the closing run of zeros, if it is long. LoRA's A matrices begin with a short one."""
    values = finite(norms)
    last_alive = max((step for step, norm in values.items() if norm), default=-1)
    zeros = [step for step in values if step > last_alive]
    return zeros[0] if len(zeros) >= MIN_LOGS and not any(later_half(values).values()) else None


def _vanishing(run: Run) -> Iterator[Finding]:
    norms = {layer: typical(layer.grad_norm) for layer in run.layers if len(finite(layer.grad_norm)) >= MIN_LOGS}
    norms = {layer: norm for layer, norm in norms.items() if norm > 0}
    if not norms:
        return
    top = max(norms, key=norms.__getitem__)
    small = [layer for layer, norm in norms.items() if norm < VANISHING_SHARE * norms[top]]
    # Adam trains an odd layer with a tiny gradient, such as a young LoRA matrix, as well as any other.
    if not _fades_with_depth(list(norms.values())):
        small = [layer for layer in small if _fastest(layer) < STUCK_RATIO and not _is_warming_up(run)]
    if small:
        least = min(small, key=norms.__getitem__)
        yield Finding(
            "vanishing",
            "Vanishing gradients",
            f"Almost no gradient reaches {_names([layer.name for layer in small])}: its norm is "
            f"{norms[least]:.2g} in `{least.name}`, against {norms[top]:.2g} in `{top.name}`.",
            "Look for saturating activations or small initial weights. Residual connections and normalisation help.",
            [layer.name for layer in small],
        )


def _fades_with_depth(norms: list[float]) -> bool:
    """Whether the norms, in the model's order, fall steadily towards one end."""
    if len(norms) < 4:
        return False
    ranks = np.argsort(np.argsort(norms))
    return abs(statistics.correlation(ranks.tolist(), range(len(norms)))) > 0.85


def _fastest(layer: Layer) -> float:
    """The largest update ratio of the whole run, since rates decay. NaN with too few logs."""
    ratios = finite(layer.update_ratio)
    return max(ratios.values()) if len(ratios) >= MIN_LOGS else math.nan


def _is_warming_up(run: Run) -> bool:
    rates = [list(series.values()) for series in run.curves_under(tags.LEARNING_RATE).values()]
    return any(len(values) > 1 and values[-1] > max(values[:-1]) for values in rates)


def _collapsed_rate(run: Run) -> Iterator[Finding]:
    """Judged by how long the rate stays tiny, since a cosine or a linear decay also ends at 0."""
    groups = [finite(series) for series in run.curves_under(tags.LEARNING_RATE).values()]
    # The highest of the groups, since one of them may be held at 0 on purpose.
    steps = sorted({step for series in groups for step in series})
    rates = {step: max(series.get(step, 0.0) for series in groups) for step in steps}
    if (peak := max(rates.values(), default=0.0)) <= 0:
        return
    for level, share in COLLAPSED_RATES.items():
        # Three steps of 0.1 land a rounding error above 1e-3.
        last_high = max(step for step, rate in rates.items() if rate > 1.001 * level * peak)
        low = [step for step in steps if step > last_high]
        if low and low[-1] - low[0] >= max(MIN_COLLAPSED_UPDATES, share * (steps[-1] - steps[0])):
            yield Finding(
                "learning_rate",
                "A learning rate that fell too early",
                f"The learning rate fell from {peak:.3g} to {rates[low[0]]:.3g} by update {low[0]}, and was "
                f"{rates[low[-1]]:.3g} at update {low[-1]}.",
                "lr_scheduler steps once per update. If its lengths count epochs, multiply them by the updates "
                "per epoch, or pass a function (optimizer, total_updates) -> scheduler.",
            )
            return


def _not_moving(run: Run, starved: set[str]) -> Iterator[Finding]:
    speeds = {layer.name: _fastest(layer) for layer in run.layers if layer.name not in starved}
    speeds = {name: speed for name, speed in speeds.items() if not math.isnan(speed)}
    advice = "Check that the optimizer holds these parameters, and their group's learning rate."
    if _is_warming_up(run):
        stuck = [name for name, speed in speeds.items() if speed == 0 and any(speeds.values())]
    elif speeds and max(speeds.values()) < SLOW_RATIO:
        stuck, advice = list(speeds), "Raise the learning rate, and check its schedule."
    else:
        stuck = [name for name, speed in speeds.items() if speed < STUCK_RATIO]
    if stuck:
        most = max(speeds[name] for name in stuck)
        change = f" by more than {most:.2g} of their size" if most else ""
        message = f"No logged update changed the weights of {_names(stuck)}{change}."
        yield Finding("not_moving", "Layers that do not move", message, advice, stuck)


def _too_fast(run: Run) -> Iterator[Finding]:
    fast = {layer.name: typical(layer.update_ratio) for layer in run.layers if _stays_too_fast(layer.update_ratio)}
    when = "A typical late update"
    if not fast:
        fast, when = _overwritten(run.layers), "A single update"
    if fast:
        yield Finding(
            "too_fast",
            "Layers that move too fast",
            f"{when} changed the weights of {_names(list(fast))} by up to {max(fast.values()):.3g} times their size.",
            "Lower their learning rate, or warm it up.",
            list(fast),
        )


def _overwritten(layers: list[Layer]) -> dict[str, float]:
    """Under Adam a far too high rate inflates the weights at once, and later ratios look harmless."""
    judged = [layer for layer in layers if not _starts_at_zero(layer)]
    hit = [layer for layer in judged if _fastest(layer) > OVERWRITING_RATIO]
    if len(hit) <= len(judged) / 2:
        # A layer that began tiny is overwritten too, but does not outgrow the rest.
        sizes = {layer: next(iter(finite(layer.weight_norm).values()), 0.0) for layer in judged}
        largest = max((size for layer, size in sizes.items() if layer not in hit), default=0.0)
        hit = [layer for layer in hit if sizes[layer] > largest]
    return {layer.name: _fastest(layer) for layer in hit}


def _stays_too_fast(ratios: Series) -> bool:
    # A layer that grows from zero has a ratio of 1/n at update n, and up to 3/n under a warm-up.
    start = min(ratios, default=1) - 1
    verdicts = [ratio > max(FAST_RATIO, 4 / (step - start)) for step, ratio in later_half(ratios).items()]
    return len(finite(ratios)) >= MIN_LOGS and sum(verdicts) > len(verdicts) / 2


def _starts_at_zero(layer: Layer) -> bool:
    """Weights of zero log no ratio. A bias does not count."""
    first = layer.parameters[0]
    return bool(first.weights_norm) and min(first.weights_norm) not in first.update_ratio


def _clipping(run: Run) -> Iterator[Finding]:
    shares = run.curve(tags.CLIPPED_SHARE)
    # Each share covers the updates since the log before it.
    spans = {step: step - before for before, step in itertools.pairwise([0, *shares])}
    late = later_half(shares)
    weights = [spans[step] for step in late]
    if sum(weights) >= MIN_CLIPPED_UPDATES and (share := statistics.fmean(late.values(), weights)) > CLIPPED_SHARE:
        before, after = (typical(run.curve(tag)) for tag in (tags.GRAD_NORM, tags.GRAD_NORM_CLIPPED))
        norms = f", typically from a norm of {before:.3g} to {after:.3g}" if before > after else ""
        yield Finding(
            "clipping",
            "Clipping on nearly every update",
            f"{share:.0%} of the updates in the later half of the run were clipped{norms}.",
            "The limit then sets the size of every gradient. If it should only catch outliers, raise max_grad_norm.",
        )


def _skipping(run: Run) -> Iterator[Finding]:
    counts, scales = run.curve(tags.SKIPPED_UPDATES), finite(run.curve(tags.LOSS_SCALE))
    if scales and (scale := scales[max(scales)]) < 1:
        message = f"The fp16 loss scale fell to {scale:.3g}: gradients overflow even without scaling."
        yield Finding("skipping", "Many skipped updates", message, "Use bf16, or find what makes them so large.")
    elif (skipped := max(counts.values(), default=0)) and not any(run.curve(tags.ROLLBACKS).values()):
        # The search for an fp16 scale skips one update per halving, and DeepSpeed one before the first.
        searching = 2 + math.log2(max(scales.values()) / scales[max(scales)]) if scales else 0
        if skipped - searching > max(SKIPPED_SHARE * max(counts), len(run.incidents)):
            yield Finding(
                "skipping",
                "Many skipped updates",
                f"{skipped:.0f} of {max(counts)} updates were skipped.",
                "Incidents name the cause. Without any, it is fp16 overflow, or updates whose targets are all ignored.",
            )


def _after_the_first(run: Run, tag: str) -> Series:
    """Leave out the first update, which starts workers and compiles."""
    return {step: value for step, value in finite(run.curve(tag)).items() if step > 1}


def _long_wait(run: Run, tag: str, min_logs: int) -> tuple[float, float] | None:
    """Return the median seconds per update, and the median share of an update's time, if both are large."""
    waits, updates = _after_the_first(run, tag), run.curve(tags.UPDATE_SECONDS)
    shares = [min(1.0, wait / updates[step]) for step, wait in waits.items() if updates.get(step)]
    if len(shares) < min_logs:
        return None
    seconds, share = statistics.median(waits.values()), statistics.median(shares)
    return (seconds, share) if share > WAIT_SHARE and seconds > MIN_WAIT_SECONDS else None


def _data_wait(run: Run) -> Iterator[Finding]:
    if wait := _long_wait(run, tags.DATA_WAIT_SECONDS, min_logs=1):
        seconds, share = wait
        if workers := run.settings.get(f"{tags.LAYOUT}workers"):
            advice = f"Raise the loader's num_workers from {workers}, and set persistent_workers=True."
        else:
            advice = "Give the loader num_workers, so that the next update's batches load while this one computes."
        yield Finding(
            "data_wait",
            "Waiting for data",
            f"A typical update waited {seconds:.3g} s for its batches, which is {share:.0%} of its time.",
            f"{advice} Move work from prepare_batch into the data set, or do it once before the run.",
        )


def _rank_wait(run: Run) -> Iterator[Finding]:
    wait = _long_wait(run, tags.RANK_WAIT_SECONDS, min_logs=2)
    slowest = Counter(_after_the_first(run, tags.SLOWEST_RANK).values())
    if wait is None or not slowest:
        return
    seconds, share = wait
    ((rank, times),) = slowest.most_common(1)
    waited = f"In a typical update a rank waited {seconds:.3g} s, which is {share:.0%} of its time."
    if times >= SAME_RANK_SHARE * slowest.total():
        yield Finding(
            "slow_rank",
            "A slow rank",
            f"Rank {rank:.0f} was the slowest in {times} of {slowest.total()} logs. {waited}",
            "Look at that rank's device, at other jobs on its machine, at its disk, and at handlers that only it runs. "
            "The Profiler handler shows its phases.",
        )
    else:
        yield Finding(
            "uneven_ranks",
            "Ranks that wait for each other",
            f"The slowest rank changes from update to update. {waited}",
            f"{_BALANCE}, with max_tokens, if samples differ in length. More accumulation also evens the ranks out.",
        )


def _padding(run: Run) -> Iterator[Finding]:
    shares = finite(run.curve(tags.PADDING_SHARE))
    if shares and (share := statistics.median(shares.values())) > PADDING_SHARE:
        if run.settings.get(f"{tags.LAYOUT}balanced"):
            then = "Then give balanced a max_tokens, or the loader smaller batches, so that an update has more of them."
        else:
            then = f"{_BALANCE}. It regroups the batches of each update, and leaves the update as it is."
        yield Finding(
            "padding",
            "Heavy padding",
            f"{share:.0%} of the input was padding.",
            f"Have the collate function pad to each batch's longest sample, if it pads to a fixed length. {then}",
        )


def _names(names: list[str]) -> str:
    """Quoted, since a layer may be called `2` or `norm`."""
    names = [f"`{name}`" for name in names]
    if len(names) > 4:
        return f"{', '.join(names[:3])} and {len(names) - 3} more"
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
