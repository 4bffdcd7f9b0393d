"""One message and one record for each skipped update that has a culprit, and the records of stalls and rollbacks."""

import dataclasses
import io
import json
import math
from dataclasses import dataclass
from typing import Any

import torch

from disttrain import nested
from disttrain.data import MicroBatch
from disttrain.guards.nan_trace import STAGES, NanSource, replay
from disttrain.runtime import comm, messages, verifying
from disttrain.stores import Location
from disttrain.supervised import Trainer

MAX_RECORDS = 10
_WHAT = {
    "input": "the input holds NaN or inf",
    "forward": "the forward pass first went non-finite",
    "loss": "the loss function first went non-finite",
    "backward": "the backward pass first went non-finite",
    "spike": "the highest loss was",
}


@dataclass
class Incident:
    """Written to `incidents/update-N.json` in the run folder. On request, `update-N.pt` holds the batch."""

    iteration: int
    epoch: int
    # "nonfinite" or "spike".
    kind: str
    # One of input, forward, loss, backward, spike; "unknown" if a replay of the update was healthy.
    stage: str
    module: str | None = None
    rank: int | None = None
    # From 0, among that rank's batches in the update.
    micro_batch: int | None = None
    indices: list[int] | None = None
    # The batch's number in its pass over the data, from 0.
    position: int | None = None
    batch_file: str | None = None
    message: str = ""
    format_version: int = 1


class IncidentLog:
    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self.incidents: list[Incident] = []
        # False once the messages would only fill the terminal.
        self.is_news = True
        self.limit = MAX_RECORDS

    def record(self, spike: str | None) -> str:
        """Call on all ranks, after the update was discarded. Returns the message."""
        state, run_dir = self._trainer.state, self._trainer.run_dir
        what = spike or f"loss {state.loss:.6g}, gradient norm {state.grad_norm:.6g}"
        self.is_news = len(self.incidents) < self.limit
        if not self.is_news:
            return f"Update {state.iteration}: {what}."
        incident = Incident(state.iteration, state.epoch, "spike" if spike else "nonfinite", "unknown")
        batch = self._find_culprit(incident)
        incident.message = f"Update {state.iteration}: {what}; {_describe(incident)}."
        self.incidents.append(incident)
        if run_dir is None or not verifying.writes_logs():
            return incident.message
        try:
            return incident.message + _write(incident, batch, run_dir / "incidents")
        except OSError as error:  # A record is not worth the run.
            return f"{incident.message} Its record could not be written: {error}."

    def record_of_the_run(self, kind: str, fields: dict[str, Any]) -> None:
        """Write `KIND-N.json`, from any one rank and thread."""
        if (run_dir := self._trainer.run_dir) is None or verifying.observer is not None:
            return
        folder = run_dir / "incidents"
        try:
            folder.mkdir(parents=True, exist_ok=True)
            _write_json(
                folder / f"{kind}-{fields['iteration']:08d}.json", {"kind": kind, **fields, "format_version": 1}
            )
        except OSError as error:
            messages.logger.warning("the record of the %s could not be written: %s", kind, error)

    def _find_culprit(self, incident: Incident) -> bytes | None:
        """Fill in the incident. Returns the batch to record, if any."""
        trainer, window = self._trainer, self._trainer.window
        local_losses, records_batches = trainer.step.loss.totals.local_losses, trainer.options.record_batches
        local: NanSource | None = None
        if incident.kind == "spike":
            if local_losses:
                worst = max(local_losses, key=local_losses.__getitem__)
                local = NanSource("spike", None, worst, local_losses[worst])
        else:
            local = replay(trainer, window)
            bad = [index for index, loss in local_losses.items() if not math.isfinite(loss)]
            local = local or (NanSource("unknown", None, bad[0]) if bad else None)
        found = [(f, rank) for rank, f in enumerate(comm.gather_objects("find the culprit", local)) if f is not None]
        if not found:
            return None
        finding, rank = min(found, key=lambda pair: (STAGES.index(pair[0].stage), -pair[0].loss, pair[0].micro_batch))
        evidence: tuple[list[int] | None, int | None, bytes | None] = None, None, None
        if rank == comm.world.rank:
            micro = window.local_batches[finding.micro_batch]
            evidence = _indices_of(micro), micro.position, _saved(micro) if records_batches else None
        incident.indices, incident.position, batch = comm.broadcast_object("send the culprit", evidence, source=rank)
        incident.stage, incident.module = finding.stage, finding.module
        incident.rank, incident.micro_batch = rank, finding.micro_batch
        return batch


def _indices_of(micro: MicroBatch) -> list[int] | None:
    """None for a data set with other keys than numbers, which may be paths or the samples themselves."""
    indices = micro.indices.tolist() if hasattr(micro.indices, "tolist") else micro.indices
    listed = indices if isinstance(indices, (list, tuple)) else [indices]
    return list(map(int, listed)) if all(hasattr(index, "__index__") for index in listed) else None


def _saved(micro: MicroBatch) -> bytes | None:
    saved = io.BytesIO()
    try:
        torch.save(nested.map_tensors(lambda tensor: tensor.detach().to("cpu", copy=True), micro.batch), saved)
    except Exception:  # The batch holds something that cannot be saved; its indices still tell.
        return None
    return saved.getvalue()


def _describe(incident: Incident) -> str:
    if incident.rank is None:
        return "a replay of the update was healthy, so a handler or a passing fault made the gradient non-finite"
    where = f"on rank {incident.rank}, micro-batch {incident.micro_batch}"
    if incident.indices:
        more = ", ..." if len(incident.indices) > 8 else ""
        where += f" (dataset indices {', '.join(map(str, incident.indices[:8]))}{more})"
    else:
        where += f" (batch {incident.position} of the pass)"
    module = "" if incident.module is None else f" in {f'module {incident.module}' if incident.module else 'the model'}"
    return f"{_WHAT.get(incident.stage, 'the loss was non-finite, though not in a replay,')}{module} {where}"


def _write(incident: Incident, batch: bytes | None, folder: Location) -> str:
    path = folder / f"update-{incident.iteration:08d}.json"
    folder.mkdir(parents=True, exist_ok=True)
    # The bound holds for the folder, however often the run restarts.
    if not path.exists() and len(list(folder.glob("update-*.json"))) >= MAX_RECORDS:
        return ""
    _require_ours(path)
    if batch is not None:
        incident.batch_file = f"update-{incident.iteration:08d}.pt"
        (folder / incident.batch_file).write_bytes(batch)
    _write_json(path, dataclasses.asdict(incident))
    return f" Record: {path}."


def _require_ours(path: Location) -> None:
    if path.exists() and b'"format_version"' not in path.read_bytes():
        raise FileExistsError(f"{path} is no record of disttrain")


def _write_json(path: Location, record: dict[str, Any]) -> None:
    _require_ours(path)
    path.write_bytes((json.dumps(record, indent=2) + "\n").encode())
