"""Whether the data of a resumed run is that of the checkpoint, and where in it to go on."""

from dataclasses import asdict, dataclass, fields
from typing import Any

from disttrain.data.base import Source, StreamState
from disttrain.data.contents import Contents, first_difference, share_a_part
from disttrain.errors import CheckpointError
from disttrain.runtime import comm

_SAME_DATA = (
    "Use the same data: seed whatever splits or generates it, and keep what a handler changes in to_save. Or start a "
    "new run from the weights with disttrain.checkpoint.load_weights."
)


@dataclass
class Marks:
    """By what one rank recognises its data. None is unknown, as in a checkpoint from before these were stored."""

    samples: int | None = None
    columns: Contents | None = None
    # Whether the run has left those as the script made them. If not, they may differ at an epoch's end with reason.
    is_static: bool | None = None
    first_indices: int | None = None
    first_batch: int | None = None
    first_parts: list[int | None] | None = None


@dataclass
class StoredPosition:
    """A checkpoint's place in the data, as this rank sees it."""

    data_pass: int
    # In batches of today's size.
    position: int
    stream_state: StreamState | None
    marks: Marks
    is_within_a_pass: bool
    # What the data claimed to have and what it had, if the batches are still of the same size.
    stated_length: int | None
    length: int | None

    def require_same_amount(self, stated_length: int | None, samples: int | None) -> None:
        for then, now, unit in (
            (self.stated_length, stated_length, "batches"),
            (self.marks.samples, samples, "samples"),
        ):
            if _differ(then, now):
                raise CheckpointError(
                    f"The checkpoint was saved within an epoch of {then} {unit}, but the data now has {now}. Use the "
                    "same data, or load only the weights. If a handler changes the data, keep that in to_save."
                )

    def fault_within_a_pass(self, now: Marks) -> str | None:
        if _differ(self.marks.first_indices, now.first_indices):
            return (
                "The checkpoint was saved within an epoch that had another order, so some samples would be repeated "
                "and others lost. Use the same sampler and `shuffle`. A sampler with a generator of its own must "
                "seed it in set_epoch."
            )
        if self.has_other_samples(now) or self.has_another_first_batch(now):
            return f"The checkpoint was saved within an epoch of other data. {_SAME_DATA}"
        return None

    def fault_between_passes(self, now: Marks, was_finished: bool) -> str | None:
        """Data may grow or follow the epoch, and a finished run may go on with other data, but not another split."""
        kind = first_difference(self.marks.columns, now.columns) if self.marks.is_static and now.is_static else None
        if kind is not None and (kind.startswith("Subset") or not was_finished):
            return f"The checkpoint was trained on a {kind} of the same size, but with other samples. {_SAME_DATA}"
        return None

    def has_other_samples(self, now: Marks) -> bool:
        return _differ(self.marks.samples, now.samples) or bool(first_difference(self.marks.columns, now.columns))

    def has_another_first_batch(self, now: Marks) -> bool:
        then = self.marks
        return _differ(then.first_batch, now.first_batch) and not share_a_part(then.first_parts, now.first_parts)


def describe_rank(stream_state: StreamState | None, marks: Marks) -> dict[str, Any]:
    return asdict(marks) | {
        "last_batch": stream_state and stream_state.checksum,
        "last_parts": stream_state and stream_state.parts,
    }


def read_position(state: dict[str, Any], source: Source, length: int | None, pass_is_done: bool) -> StoredPosition:
    """With `pass_is_done`, only the number of the pass matters."""
    position, streams = state["position"], state["streams"]
    same_split = state["shared"] == source.shared and (source.shared or len(streams) == comm.world.size)
    within = not pass_is_done and position > 0
    if within and not same_split:
        raise CheckpointError(
            "The checkpoint was saved within an epoch of data that shards itself, so it resumes only on the "
            "same number of ranks. Use that number, or a checkpoint from the end of an epoch."
        )
    stream_state, marks = None, Marks()
    if same_split:
        rank = 0 if source.shared else comm.world.rank
        described = dict(state["marks"][rank]) if "marks" in state else {}
        marks = Marks(**{field.name: described.get(field.name) for field in fields(Marks)})
        if streams[rank] is not None:
            stream_state = StreamState(streams[rank], described.get("last_batch"), described.get("last_parts"))
    stated = state.get("stated_length", state["length"])
    stored = StoredPosition(
        data_pass=state["pass"],
        position=position,
        stream_state=stream_state,
        marks=marks,
        is_within_a_pass=within,
        stated_length=stated,
        length=state["length"],
    )
    if within and _differ(state["batch_size"], source.batch_size):
        stored.position = _in_batches_of_today(state, source, length)
        # All of these go by batches of the old size.
        stored.stream_state = stored.stated_length = stored.length = marks.first_batch = None
    return stored


def _in_batches_of_today(state: dict[str, Any], source: Source, length: int | None) -> int:
    old, new = state["batch_size"], source.batch_size
    if state["position"] == state["length"] and length is not None:
        return length
    position, rest = divmod(state["position"] * old, new)
    if rest or not source.shared:
        raise CheckpointError(
            f"The checkpoint stopped after {state['position']} batches of {old}, which batches of {new} cannot "
            f"continue. Use batch size {old}."
        )
    return int(position)


def _differ(then: int | None, now: int | None) -> bool:
    return then is not None and now is not None and then != now
