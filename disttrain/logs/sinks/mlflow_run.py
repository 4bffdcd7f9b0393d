"""A run in MLflow, which has no histograms."""

import os
import re
from typing import Any

from disttrain.logs.sinks.backlog import Entry
from disttrain.runtime import comm

# MLflow chooses a run's id, and a checkpoint may be saved before it has answered. So the run is found by a tag.
_TAG = "disttrain.run"
_NOT_IN_A_KEY = re.compile(r"[^\w\-. /]")
# The server's limits.
_LONGEST_KEY, _MOST_METRICS, _MOST_PARAMETERS = 250, 1000, 100


class MLflowRun:
    name = "MLflow"
    takes_histograms = False

    def __init__(
        self, mlflow: Any, uri: str | None, experiment: str | None, run_name: str | None, run_id: str | None
    ) -> None:
        self._mlflow, self._uri, self._run_name, self._id = mlflow, uri, run_name, run_id
        self._experiment = experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME") or "Default"
        # By key, the last step that an earlier job has logged. A resume repeats some, and MLflow would keep both.
        self._logged_until: dict[str, int] = {}
        self._has_gone_back = self._has_refused = False

    def open(self, run_id: str) -> None:
        client = self._client = self._mlflow.MlflowClient(self._uri)
        self._id = self._id or self._find_or_create(re.sub(r"\W", "", run_id))
        data = client.get_run(self._id).data
        self._logged_until = {metric.key: metric.step for metric in data.to_proto().metrics}
        self._parameters = set(data.params)
        client.update_run(self._id, status="RUNNING")

    def _find_or_create(self, name: str) -> str:
        client = self._client
        found = client.get_experiment_by_name(self._experiment)
        experiment = client.create_experiment(self._experiment) if found is None else found.experiment_id
        runs = client.search_runs([experiment], f"tags.`{_TAG}` = '{name}'", max_results=1)
        run = runs[0] if runs else client.create_run(experiment, tags={_TAG: name}, run_name=self._run_name)
        return str(run.info.run_id)

    def describe(self, settings: dict[str, Any]) -> None:
        # A parameter cannot be changed, so the first job's stand.
        new = {key: str(value) for name, value in settings.items() if (key := _key(name)) not in self._parameters}
        self._log("params", [self._mlflow.entities.Param(*pair) for pair in new.items()], _MOST_PARAMETERS)
        self._parameters.update(new)

    def send(self, entries: list[Entry]) -> None:
        metrics = []
        for entry in entries:
            for tag, value in entry.record.scalars.items():
                if self._has_gone_back or entry.step > self._logged_until.get(_key(tag), -1):
                    metrics.append(
                        self._mlflow.entities.Metric(_key(tag), value, int(entry.wall_time * 1e3), entry.step)
                    )
        self._log("metrics", metrics, _MOST_METRICS)

    def _log(self, kind: str, items: list[Any], most: int) -> None:
        for start in range(0, len(items), most):
            part = items[start : start + most]
            try:
                self._client.log_batch(self._id, **{kind: part}, synchronous=True)
            except self._mlflow.MlflowException as error:
                if error.error_code != "INVALID_PARAMETER_VALUE":
                    raise
                # Asking again would not help, and would hold up all later values.
                if len(part) > 1:
                    self._log(kind, part, -(-len(part) // 2))
                elif not self._has_refused:
                    self._has_refused = True
                    comm.announce(f"MLflow refuses {part[0].key} ({error.message:.200}); training goes on")

    def expect_earlier_steps(self) -> None:
        self._has_gone_back = True

    def finish(self, is_complete: bool) -> None:
        self._client.set_terminated(self._id, "FINISHED" if is_complete else "KILLED")


def _key(tag: str) -> str:
    """MLflow takes few signs. The escape keeps different tags apart."""
    return _NOT_IN_A_KEY.sub(lambda found: f"_{ord(found[0]):x}_", tag)[-_LONGEST_KEY:].strip("/")
