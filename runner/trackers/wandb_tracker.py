"""`logger=wandb`. W&B takes each step once, as one row, and only in rising order."""

import contextlib
import functools
import json
import os
import shutil
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import wandb

from runner import atomic
from runner.loggers.logger import RunInfo
from runner.task import EncodedFigure
from runner.trackers.run_info import fingerprint
from runner.trackers.tracker import Position, Tracker, safe_name, safe_text

_MAX_TAG_LENGTH = 64
_SETTINGS: dict[str, Any] = {
    # This process is not the one that trains, so its console, code and hardware say nothing about the run.
    "console": "off",
    "silent": True,
    "save_code": False,
    "disable_git": True,
    "x_disable_meta": True,
    "x_disable_stats": True,
    "x_save_requirements": False,
}


class WandbTracker(Tracker):
    """An offline run cannot be resumed, so it is written whole in a hidden folder, and then replaces the one before."""

    def __init__(self, run: RunInfo, **where: str | int | None) -> None:
        super().__init__(run)
        self.where = {key: str(value) for key, value in where.items() if value is not None}
        self._row: dict[str, Any] = {}
        self._row_step, self._next_step = -1, 0

    def open(self, step: int, state: Mapping[str, Any] | None, cleanup: contextlib.ExitStack) -> None:
        self._cleanup, settings = cleanup, wandb.setup().settings
        self.is_offline = settings.mode in ("offline", "dryrun")
        self.where.setdefault("project", settings.project or "runner")
        started = time.strftime("%Y%m%d_%H%M%S", time.gmtime(self.run.start_time))
        self.root = Path(os.environ.get("WANDB_DIR") or os.getcwd())
        self.offline_folder = self.root / "wandb" / f"offline-run-{started}-{self.run.key}"

    def read_position(self, noted: Position, run: RunInfo) -> Position:
        """To ask the service is to resume the run, which a run that has been sent whole is spared."""
        if noted.fingerprint == fingerprint(run) and (not self.is_offline or self.offline_folder.is_dir()):
            return noted
        self._next_step = self.client.step
        return Position(self._next_step - 1)

    @functools.cached_property
    def client(self) -> Any:
        scratch = self.offline_folder.with_name(f".writing-{self.run.key}")
        if self.is_offline:
            shutil.rmtree(scratch, ignore_errors=True)
            scratch.mkdir(parents=True)
            self._cleanup.callback(shutil.rmtree, scratch, ignore_errors=True)
        self._media = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory()))
        client = wandb.init(
            id=self.run.key,
            name=self.run.dir.name,
            config=self.run.params,
            dir=scratch if self.is_offline else self.root,
            resume=None if self.is_offline else "allow",
            allow_val_change=True,
            reinit="create_new",
            settings=wandb.Settings(**_SETTINGS),
            **self.where,  # type: ignore[arg-type]
        )
        self._cleanup.push(functools.partial(self._finish, client))
        return client

    def log_run(self, run: RunInfo) -> None:
        self.run = run
        self.client.tags = [safe_text(tag, _MAX_TAG_LENGTH) for tag in run.tags if tag]
        if run.notes:
            self.client.notes = safe_text(run.notes, 10_000)
        self.client.summary.update({"runner/id": run.id, "runner/status": run.status, "runner/reason": run.reason})

    def log_metrics(self, step: int, values: Mapping[str, Any]) -> None:
        self._add(step, {_key(name): value for name, value in values.items()})

    def log_final_scores(self, step: int, scores: Mapping[str, float]) -> None:
        self.sync()
        self.client.summary.update({_key(name): value for name, value in scores.items()})

    def log_figure(self, step: int, name: str, figure: EncodedFigure) -> None:
        self._add(step, {_key(safe_name(name)): self._as_media(figure)})  # W&B makes a file's path of the name.

    def sync(self) -> None:
        row, self._row = self._row, {}
        if row and self._row_step < self._next_step:  # The test's figures come after their step's row has gone.
            self.client.summary.update({key: value for key, value in row.items() if key != "_timestamp"})
        elif row:
            self.client.log(row, step=self._row_step, commit=True)
            self._next_step = self._row_step + 1

    def _add(self, step: int, values: Mapping[str, Any]) -> None:
        if step != self._row_step:
            self.sync()
        self._row_step = step
        self._row |= {**values, "_timestamp": self.wall_time}

    def _as_media(self, figure: EncodedFigure) -> Any:
        if figure.format == "json":
            bins = json.loads(figure.data)
            return wandb.Histogram(np_histogram=(bins["counts"], bins["edges"]))
        file = Path(tempfile.mkdtemp(dir=self._media), f"figure.{figure.format}")
        file.write_bytes(figure.data)
        if figure.format == "html":
            return wandb.Html(str(file), inject=False)
        return wandb.Image(str(file)) if figure.format == "png" else wandb.Audio(str(file))

    def _finish(self, client: Any, error_type: type[BaseException] | None, *_: Any) -> None:
        folder = Path(client.dir).parent
        client.finish(exit_code=int(self.run.status in ("failed", "crashed")))
        if self.is_offline and not error_type:
            if self.offline_folder.exists():
                atomic.move(self.offline_folder, folder.with_name("replaced"))
            atomic.move(folder, self.offline_folder)


def _key(name: str) -> str:
    """W&B keeps names that begin with an underscore for itself."""
    return safe_text(f"user/{name}" if name.startswith("_") or not name else name, 250)
