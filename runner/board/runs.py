"""The runs that a board shows, as TensorBoard's collection of event readers."""

import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from tensorboard.backend.event_processing import data_ingester
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.backend.event_processing.plugin_event_multiplexer import EventMultiplexer

from runner.board.labels import run_labels
from runner.mirror.address import check_url
from runner.mirror.reading import CURVES, cached_folder
from runner.rundir.directory import RunDirectory
from runner.sweep.entries import Entry, read_runs
from runner.sweep.leaderboard import Leaderboard
from runner.sweep.selection import Selection
from runner.urls import is_url

log = logging.getLogger(__name__)


def select_runs(root: str, selection: Selection, sort: str | None) -> dict[str, Entry]:
    """The runs by their labels. One that has not begun to log is left out, so that it changes no other's label."""
    entries = [run for run in selection.matching(read_runs(root, CURVES)) if RunDirectory(run.path).event_sizes()]
    if selection.best:
        entries = Leaderboard(entries, sort, best=selection.best).entries
    entries.sort(key=lambda entry: entry.path)  # The order of a label's keys must not follow the ranking.
    folder = cached_folder(check_url(root, "ROOT"), CURVES) if is_url(root) else Path(root)
    return dict(zip(run_labels(entries, folder), entries, strict=True))


@dataclass
class _Reader:
    events: EventAccumulator
    sizes: dict[str, int]
    """The event files' sizes when it last read them."""
    is_stale: bool = True


class LabelledRuns(EventMultiplexer):  # type: ignore[misc]
    """TensorBoard's own collection names a run by its path, and can neither rename nor drop one."""

    def __init__(self) -> None:
        super().__init__()
        self._readers: dict[Path, _Reader] = {}

    def show(self, runs: Mapping[str, Entry]) -> None:
        """Show just these runs, and read what is new in them. A new label alone makes no run be read again."""
        self._readers = {entry.path: self._reader_of(entry.path) for entry in runs.values()}
        with self._accumulators_mutex:
            self._accumulators = {label: self._readers[entry.path].events for label, entry in runs.items()}
        for path, reader in self._readers.items():
            try:
                if reader.is_stale:
                    reader.events.Reload()
            except Exception as error:  # One run that is damaged, or was just removed, must not hide the others.
                if path.exists():
                    log.warning("The curves of %s cannot be read: %s", path, error)

    def _reader_of(self, path: Path) -> _Reader:
        """A resume or a restart brings a new file and may take events back, so the run is then read from its start."""
        sizes, old = RunDirectory(path).event_sizes(), self._readers.get(path)
        if old and old.sizes.keys() == sizes.keys() and all(old.sizes[name] <= sizes[name] for name in sizes):
            return _Reader(old.events, sizes, is_stale=sizes != old.sizes)
        limits = data_ingester.DEFAULT_SIZE_GUIDANCE, data_ingester.DEFAULT_TENSOR_SIZE_GUIDANCE
        return _Reader(EventAccumulator(os.path.abspath(RunDirectory(path).tensorboard), *limits), sizes)
