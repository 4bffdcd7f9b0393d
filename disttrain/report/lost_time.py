"""Rules that say where a run loses time. docs/report.md lists their thresholds."""

import math
import statistics
from collections import Counter
from collections.abc import Iterator

from disttrain.logs import tags
from disttrain.report.finding import Finding
from disttrain.report.run import Run, finite

# Of an update's time.
DATA_SHARE = 0.25
RANK_SHARE = 0.25
# A shorter wait per update is within the noise of a busy machine.
LEAST_SECONDS = 0.01
# Of the logs in which one rank must have been the slowest.
SAME_RANK_SHARE = 0.8
PADDING_SHARE = 0.3
_BALANCE = "Pass disttrain.balanced(loader, lengths) to run()"


def find_lost_time(run: Run) -> Iterator[Finding]:
    yield from _data(run)
    yield from _ranks(run)
    yield from _padding(run)


def _steady(run: Run, tag: str) -> dict[int, float]:
    """The first update starts workers and compiles."""
    return {step: value for step, value in finite(run.curve(tag)).items() if step > 1}


def _wait(run: Run, tag: str, least_logs: int) -> tuple[float, float]:
    """The median seconds per update, and the median share of an update's time. NaN if there are too few logs."""
    waits, updates = _steady(run, tag), run.curve(tags.UPDATE_SECONDS)
    shares = [min(1.0, wait / updates[step]) for step, wait in waits.items() if updates.get(step)]
    if len(shares) < least_logs:
        return math.nan, math.nan
    return statistics.median(waits.values()), statistics.median(shares)


def _data(run: Run) -> Iterator[Finding]:
    seconds, share = _wait(run, tags.DATA_WAIT_SECONDS, least_logs=1)
    if share > DATA_SHARE and seconds > LEAST_SECONDS:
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


def _ranks(run: Run) -> Iterator[Finding]:
    seconds, share = _wait(run, tags.RANK_WAIT_SECONDS, least_logs=2)
    slowest = Counter(_steady(run, tags.SLOWEST_RANK).values())
    if not (share > RANK_SHARE and seconds > LEAST_SECONDS and slowest):
        return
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
