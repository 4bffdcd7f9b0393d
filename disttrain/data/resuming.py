"""The position in the data, as a checkpoint stores it."""

from dataclasses import dataclass
from typing import Any

from disttrain.data.fingerprints import BatchChecksum, Fingerprint, differ
from disttrain.data.sources import Source, StreamState
from disttrain.errors import CheckpointError
from disttrain.runtime import comm


@dataclass
class StoredPosition:
    """A checkpoint's position in the data, as this rank sees it."""

    data_pass: int
    # In batches of the present size.
    position: int
    stream_state: StreamState | None
    fingerprint: Fingerprint
    # What the data claimed to have and what it had, if the batches are still of the same size.
    stated_length: int | None
    length: int | None
    is_within_a_pass: bool = False


def write_position(own: StoredPosition, source: Source, alone: bool) -> dict[str, Any]:
    """Return what a checkpoint stores. Call on all ranks, unless `alone`."""
    entry = _entry_of_a_rank(own.stream_state, own.fingerprint)
    if alone:
        everyone = [entry] if source.shards == 1 else [_entry_of_a_rank(None, Fingerprint())] * source.shards
    elif source.shared:
        everyone = [comm.broadcast_object("save the data position", entry)]
    else:
        everyone = comm.gather_objects("save each rank's data position", entry)
    return {
        "pass": own.data_pass,
        "position": own.position,
        "length": own.length,
        "stated_length": own.stated_length,
        "batch_size": source.batch_size,
        "shared": source.shared,
        "streams": [state for state, _ in everyone],
        "marks": [checksums for _, checksums in everyone],
    }


def _entry_of_a_rank(stream_state: StreamState | None, fingerprint: Fingerprint) -> tuple[Any, dict[str, Any]]:
    state, last_batch = stream_state or (None, BatchChecksum())
    return state, {
        "samples": fingerprint.samples,
        "columns": fingerprint.columns,
        "is_static": fingerprint.is_static,
        "first_indices": fingerprint.first_indices,
        "first_batch": fingerprint.first_batch.whole,
        "first_parts": fingerprint.first_batch.parts,
        "last_batch": last_batch.whole,
        "last_parts": last_batch.parts,
    }


def read_position(state: dict[str, Any], source: Source, length: int | None, pass_is_done: bool) -> StoredPosition:
    """Undo `write_position`. With `pass_is_done`, only the number of the pass matters."""
    same_split = state["shared"] == source.shared and len(state["streams"]) == source.shards
    within = not pass_is_done and state["position"] > 0
    if within and not same_split:
        raise CheckpointError(
            "The checkpoint was saved within an epoch of data that shards itself, so it resumes only on the "
            "same number of ranks. Use that number, or a checkpoint from the end of an epoch."
        )
    stated_length = state.get("stated_length", state["length"])
    stored = StoredPosition(
        state["pass"], state["position"], None, Fingerprint(), stated_length, state["length"], within
    )
    if same_split:
        rank = 0 if source.shared else comm.world.rank
        # Older checkpoints lack some of these keys, or all.
        get = (state["marks"][rank] if "marks" in state else {}).get
        first_batch = BatchChecksum(get("first_batch"), get("first_parts"))
        stored.fingerprint = Fingerprint(
            get("samples"), get("columns"), get("is_static"), get("first_indices"), first_batch
        )
        if state["streams"][rank] is not None:
            stored.stream_state = StreamState(
                state["streams"][rank], BatchChecksum(get("last_batch"), get("last_parts"))
            )
    if within and differ(state["batch_size"], source.batch_size):
        stored.position = _in_present_batches(state, source, length)
        # All of these go by batches of the old size.
        stored.stream_state = stored.stated_length = stored.length = None
        stored.fingerprint.first_batch = BatchChecksum()
    return stored


def _in_present_batches(state: dict[str, Any], source: Source, length: int | None) -> int:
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
