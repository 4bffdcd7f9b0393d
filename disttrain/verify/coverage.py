"""What a verdict does not cover, in sentences."""

from disttrain.verify import counts
from disttrain.verify.record import RunRecord
from disttrain.verify.samples import paired
from disttrain.wording import plural

_NEVER = [
    "Clipping, the optimizer's step and the order of the data, which are compared between the two runs only.",
    "Later updates and epochs, a second run, checkpoints and resumes, evaluation, metrics, logs, and dropout.",
]


def not_covered(config: RunRecord, reference: RunRecord, compared: int, unchecked: dict[int, str]) -> list[str]:
    """`compared` updates were compared. `unchecked` says, by number, why one had no plain check."""
    found = _without_plain_check(config, compared, unchecked) + _windows(config, reference, compared)
    pairs = list(zip(config.updates[:compared], reference.updates, strict=False))
    own = [pair for pair in pairs if not pair[0].added]
    if all(counts.true_samples(update) is None for pair in own for update in pair):
        found.append("state.samples and global_batch_size: the true number of samples is not known.")
    if any(first.buffers and len(paired(first.batches, second.batches)) < len(first.batches) for first, second in own):
        found.append("Buffers that follow the batches: the runs cut their windows into different ones.")
    return found + _NEVER


def _without_plain_check(config: RunRecord, compared: int, unchecked: dict[int, str]) -> list[str]:
    found = []
    for reason in dict.fromkeys(unchecked.values()):
        numbers = [number for number in unchecked if unchecked[number] == reason]
        kinds = [config.updates[number - 1].added for number in numbers]
        own = [str(number) for number, kind in zip(numbers, kinds, strict=True) if not kind]
        names = [f"{plural(len(own), 'update')} {', '.join(own)}"] if own else []
        names += [f"the {kind} window" for kind in kinds if kind]
        which = "" if len(numbers) == compared else f" for {' and '.join(names)}"
        found.append(f"The plain large-batch check was not made{which}: {reason}.")
    return found


def _windows(config: RunRecord, reference: RunRecord, compared: int) -> list[str]:
    if isinstance(config.windows, str):
        return [f"A short and an uneven window: {config.windows}."]
    found = []
    if config.drops_last_window:
        found.append("A short window, and fillers: the script passes drop_last_window=True.")
    done = len([update for update in config.updates[:compared] if update.added])
    for number, window in enumerate(config.windows):
        if number >= done:
            reason = "the runs parted before it"
            for title, record in (("the reference", reference), ("the run under the config", config)):
                if record.failure and len(record.updates) - len(record.script_updates) == number:
                    reason = f"{title} {record.failure}"
            found.append(f"The {window.kind} window: {reason}.")
        elif window.kind == "uneven" and not all(window.sizes):
            found.append("Batches of unequal size: the script's batches have no axis along which to cut them.")
    return found
