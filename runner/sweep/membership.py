"""Which runs belong to which sweep. A run may be in many, so a finished one is never written to.

Beside its runs, a sweep has a file `.sweeps/<id>.runs` with their names, one on each line as JSON. The id is the time.
"""

import contextlib
import json
import os
from collections.abc import Iterable
from datetime import UTC, datetime
from pathlib import Path

LAST = "last"
"""This stands for the id of the sweep that started last."""

FOLDER, SUFFIX = ".sweeps", ".runs"


def sweep_ids(folders: Iterable[Path]) -> list[str]:
    """The sweeps that have runs in these folders, oldest first."""
    return sorted({path.stem for folder in folders for path in (folder / FOLDER).glob(f"*{SUFFIX}")})


def members(folder: Path, sweep_id: str) -> set[str]:
    """The names of the sweep's runs in this folder. A line that is still being written is left out."""
    names = set()
    with contextlib.suppress(OSError):
        for line in (folder / FOLDER / f"{sweep_id}{SUFFIX}").read_bytes().splitlines():
            with contextlib.suppress(ValueError):
                names.add(str(json.loads(line)))
    return names


class SweepRecord:
    def __init__(self, planned: Iterable[str | None] = ()) -> None:
        """`planned` has all of a grid's directories. A grid that is run again at once keeps its id."""
        self.id: str | None = datetime.now(UTC).strftime("%Y%m%d-%H%M%S-%f")
        """None if the record could not be written."""
        self.runs: dict[Path, set[str]] = {}
        """The runs' names, by the folder that they are in."""
        paths, names = [Path(directory) for directory in planned if directory], dict[Path, set[str]]()
        for path in paths:
            names.setdefault(path.parent, set()).add(path.name)
        for last in sweep_ids(names)[-1:]:
            if all(members(folder, last) == names[folder] for folder in names):
                self.id, self.runs = last, names
        for path in paths:
            self.add(path)

    def add(self, directory: str | Path | None) -> None:
        if not directory or (path := Path(directory)).name in self.runs.setdefault(path.parent, set()):
            return
        self.runs[path.parent].add(path.name)
        if self.id:
            try:
                (path.parent / FOLDER).mkdir(parents=True, exist_ok=True)
                with (path.parent / FOLDER / f"{self.id}{SUFFIX}").open("a") as file:
                    print(json.dumps(path.name), file=file)
            except OSError:
                self.id = None  # A finished sweep under a read-only root still reports its results.

    def board_arguments(self) -> list[str]:
        """What `runner board` needs to show these runs."""
        folders = [os.path.abspath(folder) if len(self.runs) > 1 else str(folder) for folder in self.runs]
        root = os.path.commonpath(folders) or os.curdir
        root = os.path.join(os.curdir, root) if root.startswith(("-", "~")) else root
        return [root, *(["--sweep", self.id] if self.id else [])]
