"""The sink for MLflow, which has no histograms."""

import os
import re
from collections.abc import Iterable
from typing import Any
from urllib.parse import urlparse

from disttrain.logs.sinks.trackers import Entry, RunStatus, TrackerSink
from disttrain.logs.sinks.uploader import Refused
from disttrain.runtime import comm
from disttrain.wording import masked

# MLflow chooses a run's id, and a checkpoint may be saved before it has answered. So the run is found by a tag.
_TAG = "disttrain.run"
_NOT_IN_A_KEY = re.compile(r"[^\w\-. /]")
# The server's limits.
_LONGEST_KEY, _MAX_METRICS, _MAX_PARAMETERS = 250, 1000, 100
_STATUSES = {RunStatus.COMPLETE: "FINISHED", RunStatus.STOPPED: "KILLED", RunStatus.FAILED: "FAILED"}
_REFUSALS = ("INVALID_PARAMETER_VALUE", "BAD_REQUEST", "RESOURCE_DOES_NOT_EXIST", "INVALID_STATE")
# A store in files keeps each key at its path, so "a" and "a/b" collide. Its server answers with status 500.
_COLLISION = re.compile(r"Not a directory|Is a directory|File exists|too many 500 error")


class MLflowSink(TrackerSink):
    name = "MLflow"

    def __init__(
        self, mlflow: Any, uri: str | None, experiment: str | None, run_name: str | None, run_id: str | None
    ) -> None:
        super().__init__()
        self._mlflow, self._uri, self._experiment, self._run_name = mlflow, uri, experiment, run_name
        self._id = run_id or os.environ.get("MLFLOW_RUN_ID")
        # By key, the last step that an earlier job has logged. A resume repeats some, and MLflow would keep both.
        self._logged_until: dict[str, int] = {}
        self._has_refused = False

    def _open_run(self, run_id: str) -> None:
        try:
            client = self._client = self._mlflow.MlflowClient(self._uri)
            self._id = self._id or self._find_or_create(re.sub(r"\W", "", run_id))
            self._read_back()
            client.update_run(self._id, status="RUNNING")
        except self._mlflow.MlflowException as error:
            if error.error_code in _REFUSALS:
                raise Refused(error.message) from error
            raise

    def _read_back(self) -> None:
        data = self._client.get_run(self._id).data
        self._logged_until = {metric.key: metric.step for metric in data.to_proto().metrics}
        self._parameters = set(data.params)
        self._keys = _Keys(self._logged_until, are_paths=urlparse(self._client.tracking_uri).scheme in ("", "file"))

    def _find_or_create(self, name: str) -> str:
        client, experiment = self._client, self._experiment_id()
        runs = client.search_runs([experiment], f"tags.`{_TAG}` = '{name}'", max_results=1)
        run = runs[0] if runs else client.create_run(experiment, tags={_TAG: name}, run_name=self._run_name)
        return str(run.info.run_id)

    def _experiment_id(self) -> str:
        # mlflow.set_experiment() sets this variable.
        if self._experiment is None and (chosen := os.environ.get("MLFLOW_EXPERIMENT_ID")):
            return str(self._client.get_experiment(chosen).experiment_id)
        name = self._experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME") or "Default"
        found = self._client.get_experiment_by_name(name)
        return str(self._client.create_experiment(name) if found is None else found.experiment_id)

    def _send_settings(self, settings: dict[str, Any]) -> None:
        # A parameter cannot be changed, so the first job's values stay.
        new = {key: str(value) for name, value in settings.items() if (key := _key(name)) not in self._parameters}
        self._log("params", [self._mlflow.entities.Param(*pair) for pair in new.items()], _MAX_PARAMETERS)
        self._parameters.update(new)

    def _send(self, entries: list[Entry]) -> None:
        try:
            self._send_metrics(entries)
        except self._mlflow.MlflowException as error:
            # A server does not say that it keeps its runs in files, until two keys have collided.
            if self._keys.are_paths or not self._keys.may_collide() or not _COLLISION.search(error.message):
                raise
            self._read_back()
            self._keys.are_paths = True
            self._send_metrics(entries)

    def _send_metrics(self, entries: list[Entry]) -> None:
        metrics = []
        for entry in entries:
            for tag, value in entry.record.scalars.items():
                key = self._keys.of(tag)
                if self._has_rolled_back or entry.step > self._logged_until.get(key, -1):
                    metrics.append(self._mlflow.entities.Metric(key, value, int(entry.wall_time * 1e3), entry.step))
        self._log("metrics", metrics, _MAX_METRICS)

    def _log(self, kind: str, items: list[Any], batch_size: int) -> None:
        """Send `items` in batches. A batch that is refused is halved, until only the item at fault is left out."""
        for start in range(0, len(items), batch_size):
            part = items[start : start + batch_size]
            try:
                self._client.log_batch(self._id, **{kind: part}, synchronous=True)
            except self._mlflow.MlflowException as error:
                if error.error_code not in _REFUSALS:
                    raise
                # Asking again would not help, and would hold up all later values.
                if len(part) > 1:
                    self._log(kind, part, -(-len(part) // 2))
                elif not self._has_refused:
                    self._has_refused = True
                    comm.announce(f"MLflow refuses {part[0].key} ({masked(error.message):.200}); training goes on")

    def _finish_run(self, status: RunStatus) -> None:
        self._client.set_terminated(self._id, _STATUSES[status])


class _Keys:
    """Turns tags into keys.

    Where keys are paths, the later of two that would collide gets a dot for its slash, or ".value" at its end.
    """

    def __init__(self, taken: Iterable[str], are_paths: bool) -> None:
        self.are_paths = are_paths
        self._by_tag: dict[str, str] = {}
        self._taken = set(taken)
        self._folders = {folder for key in self._taken for folder in _folders_of(key)}

    def of(self, tag: str) -> str:
        if tag not in self._by_tag:
            key = _key(tag)
            if self.are_paths:
                while file := next((folder for folder in _folders_of(key) if folder in self._taken), None):
                    key = f"{file}.{key[len(file) + 1 :]}"
                key += ".value" if key in self._folders else ""
            self._taken.add(key)
            self._folders.update(_folders_of(key))
            self._by_tag[tag] = key
        return self._by_tag[tag]

    def may_collide(self) -> bool:
        return not self._taken.isdisjoint(self._folders)


def _folders_of(key: str) -> list[str]:
    return [key[:index] for index, character in enumerate(key) if character == "/"]


def _key(tag: str) -> str:
    """Replace each character that MLflow refuses by its code, so that different tags keep different keys."""
    return _NOT_IN_A_KEY.sub(lambda found: f"_{ord(found[0]):x}_", tag)[-_LONGEST_KEY:].strip("/")
