"""`logger=mlflow`. MLflow cannot delete a point, and doubles one that comes again with another time or value."""

import contextlib
import json
import os
import tempfile
import time
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from mlflow.entities import Metric, Param, RunTag
from mlflow.exceptions import MlflowException
from mlflow.tracking import MlflowClient

from runner.loggers.logger import RunInfo
from runner.task import EncodedFigure
from runner.trackers.tracker import Position, Tracker, environment, safe_name, safe_text

_KEY, _POSITION, _NOTES, _TAG_PREFIX = "runner.key", "runner.sent", "mlflow.note.content", "tag/"
_STATUSES = {"running": "RUNNING", "paused": "SCHEDULED", "finished": "FINISHED", "failed": "FAILED"}
_MAX_METRICS, _MAX_TEXTS, _MAX_TEXT_LENGTH = 1000, 10, 5000
"""What fits in one request, which may have a megabyte."""
_CLIENT_SETTINGS = {
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",  # The client would repeat a request to create a run, without a look.
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "60",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
}


class MLflowTracker(Tracker):
    def __init__(self, run: RunInfo, experiment: str | int | None) -> None:
        super().__init__(run)
        self.experiment = experiment
        self._metrics: list[Metric] = []
        self._upload_error: Exception | None = None

    def open(self, step: int, state: Mapping[str, Any] | None, cleanup: contextlib.ExitStack) -> None:
        cleanup.enter_context(environment(_CLIENT_SETTINGS))
        self.client = MlflowClient()
        found = self._find_or_create_run()
        self.id, self._tags, self._params = found.info.run_id, dict(found.data.tags), set(found.data.params)
        self._status = found.info.status, found.info.run_name
        # A kill can come between a batch of points and the position, so each curve's own last step counts too.
        self._last_steps = {metric.key: metric.step for metric in found.data.to_proto().metrics}

    def read_position(self, noted: Position, run: RunInfo) -> Position:
        with contextlib.suppress(KeyError, ValueError):
            return Position.parse(json.loads(self._tags[_POSITION]))
        return Position()

    def write_position(self, position: Position) -> None:
        if not self._upload_error:
            text = json.dumps(asdict(position) | {"figures": []})  # A figure that comes again replaces its file.
            self.client.set_tag(self.id, _POSITION, text, synchronous=True)

    def log_run(self, run: RunInfo) -> None:
        texts = {key: value if isinstance(value, str) else json.dumps(value) for key, value in run.params.items()}
        # A parameter cannot change, though a rerun may spell the same value otherwise, as 1.0 for 1.
        params = {name: text for key, text in texts.items() if (name := safe_name(key)) not in self._params}
        self._log_texts("params", Param, params)
        self._params.update(params)

        tags = {"runner.id": run.id, "runner.status": run.status, "runner.reason": run.reason or ""}
        tags |= {_TAG_PREFIX + safe_name(tag): tag for tag in run.tags} | ({_NOTES: run.notes} if run.notes else {})
        self._log_texts("tags", RunTag, {key: text for key, text in tags.items() if self._tags.get(key) != text})
        for key in [key for key in self._tags if key.startswith(_TAG_PREFIX) and key not in tags]:
            self.client.delete_tag(self.id, key)
            del self._tags[key]
        self._tags |= tags

        status = "KILLED" if run.reason == "pruned" else _STATUSES.get(run.status, "KILLED")
        if (status, name := safe_text(run.dir.name, 250)) != self._status:
            if status != "RUNNING":
                self.client.set_terminated(self.id, status, round(1000 * (self.wall_time or time.time())))
            self.client.update_run(self.id, status, name)
            self._status = status, name

    def log_metrics(self, step: int, values: Mapping[str, Any]) -> None:
        for name, value in values.items():
            if step > self._last_steps.get(key := safe_name(name), -1):
                self._metrics.append(Metric(key, float(value), round(1000 * self.wall_time), step))
            if len(self._metrics) == _MAX_METRICS:
                self.sync()

    def log_final_scores(self, step: int, scores: Mapping[str, float]) -> None:
        self.log_metrics(step, scores)

    def log_figure(self, step: int, name: str, figure: EncodedFigure) -> None:
        if self._upload_error:
            return
        with tempfile.TemporaryDirectory() as folder:
            (file := Path(folder, f"{step:09d}.{figure.format}")).write_bytes(figure.data)
            try:
                self.client.log_artifact(self.id, str(file), f"figures/{safe_name(name)}")
            except Exception as error:  # Artifacts often have a store of their own, which must not hold up the curves.
                self._upload_error = error

    def sync(self) -> None:
        if self._metrics:
            self.client.log_batch(self.id, metrics=self._metrics, synchronous=True)
            self._metrics = []

    def on_commit(self, step: int, state: Mapping[str, Any]) -> None:
        if self._upload_error:
            raise self._upload_error

    def _log_texts(self, kind: str, entity: Any, texts: Mapping[str, str]) -> None:
        entities = [entity(key, safe_text(text, _MAX_TEXT_LENGTH)) for key, text in texts.items()]
        for start in range(0, len(entities), _MAX_TEXTS):
            self.client.log_batch(self.id, **{kind: entities[start : start + _MAX_TEXTS]}, synchronous=True)

    def _find_or_create_run(self) -> Any:
        """The key is on the run from its creation, so there is no moment at which a kill could lose its id."""
        experiment, run = self._experiment_id(), self.run
        found = self.client.search_runs([experiment], f"tags.`{_KEY}` = '{run.key}'")
        if not found:
            start = round(1000 * run.start_time) or None
            return self.client.create_run(experiment, start, {_KEY: run.key}, safe_text(run.dir.name, 250))
        kept, *others = sorted(found, key=lambda other: (not other.data.params, other.info.run_id))
        for other in others:  # A server that hung may carry out a request after we have given up and made another.
            if not other.data.params and not other.data.metrics:
                self.client.delete_run(other.info.run_id)
        return kept

    def _experiment_id(self) -> str:
        name = self.experiment if self.experiment is not None else os.environ.get("MLFLOW_EXPERIMENT_NAME")
        if name is None and (given := os.environ.get("MLFLOW_EXPERIMENT_ID")):
            return given
        name = "runner" if name in (None, "") else str(name)
        if found := self.client.get_experiment_by_name(name):
            return str(found.experiment_id)
        try:
            return str(self.client.create_experiment(name))
        except MlflowException:
            if not (found := self.client.get_experiment_by_name(name)):  # Another trial may have been quicker.
                raise
            return str(found.experiment_id)
