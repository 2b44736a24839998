"""MLflow, at MLFLOW_TRACKING_URI or else in files."""

import itertools
import logging
import os
import re
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from samestep.callbacks.trackers.base import Outcome, TrackedRun, Tracker, redact

log = logging.getLogger(__name__)

_TAG, _POSITION_TAG = "samestep_run_id", "samestep_position"
_STATUSES = {"finished": "FINISHED", "paused": "KILLED", "failed": "FAILED"}


class MLflow(Tracker):
    """Uses a separate client, so that a run that the user has opened is not affected."""

    title, package = "MLflow", "mlflow-skinny"

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def load(self) -> None:
        for name in ("MLFLOW_DISABLE_TELEMETRY", "MLFLOW_DISABLE_AGENT_HINT", "MLFLOW_ALLOW_FILE_STORE"):
            os.environ.setdefault(name, "true")
        os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
        import mlflow

        self._library: Any = mlflow

    def open(self, run: TrackedRun) -> str:
        mlflow = self._library
        uri = mlflow.get_tracking_uri() if mlflow.is_tracking_uri_set() else self._folder.resolve().as_uri()
        self._client = client = mlflow.MlflowClient(uri)
        self._run = run
        name, experiment = self._experiment(os.environ.get("MLFLOW_EXPERIMENT_NAME", run.project))
        earlier = client.search_runs([experiment], f"tags.{_TAG} = '{run.id}'", max_results=1)
        mlflow_run = earlier[0] if earlier else client.create_run(experiment, tags={_TAG: run.id}, run_name=run.name)
        self._id, logged_params = mlflow_run.info.run_id, mlflow_run.data.params
        self._position = mlflow_run.data.tags.get(_POSITION_TAG)
        client.update_run(self._id, status="RUNNING")
        settings = {_sanitize(key): str(value) for key, value in run.settings.items()}
        # MLflow's parameters are immutable, so a changed setting becomes a tag.
        new = [mlflow.entities.Param(key, value) for key, value in settings.items() if key not in logged_params]
        changed = [
            mlflow.entities.RunTag(f"{key} from step {run.first_step}", value)
            for key, value in settings.items()
            if logged_params.get(key, value) != value
        ]
        note = [mlflow.entities.RunTag("mlflow.note.content", run.note)] if run.note else []
        client.log_batch(self._id, params=new, tags=changed + note, synchronous=True)
        return f"run {self._id} of {name}, at {uri}"

    def write(self, step: int, metrics: Mapping[str, float], position: str) -> None:
        metric, now = self._library.entities.Metric, int(time.time() * 1000)
        batch = [metric(_sanitize(name), value, now, step) for name, value in metrics.items()]
        tags = [self._library.entities.RunTag(_POSITION_TAG, position)]
        try:
            self._client.log_batch(self._id, batch, tags=tags, synchronous=True)
        except self._library.MlflowException:
            if self._client.get_run(self._id).info.lifecycle_stage != "deleted":
                raise
            log.warning(f"The MLflow run was deleted, so tracking continues in {redact(self.open(self._run))}")
            self._client.log_batch(self._id, batch, tags=tags, synchronous=True)

    def last_position(self) -> str | None:
        return self._position

    def close(self, outcome: Outcome) -> None:
        self._client.set_terminated(self._id, _STATUSES[outcome])

    def _experiment(self, wanted: str) -> tuple[str, str]:
        """The name and id to use. A deleted experiment keeps its name, and restoring it would bring back its runs."""
        for number in itertools.count(1):
            name = wanted if number == 1 else f"{wanted}-{number}"
            existing = self._client.get_experiment_by_name(name)
            if existing is None or existing.lifecycle_stage != "deleted":
                break
        if name != wanted:
            log.warning(f"The MLflow experiment {wanted} has been deleted, so this run is in {name}")
        return name, existing.experiment_id if existing else self._client.create_experiment(name)


def _sanitize(name: str) -> str:
    """MLflow allows few characters in a name, and no path components such as ".."."""
    parts = re.sub(r"[^\w. /-]", "_", name).split("/")
    return "/".join(part if part.strip(".") else "_" for part in parts)[:200]
