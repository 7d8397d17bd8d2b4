"""Write tests/fixtures/mirror-1: a `file://` mirror with a paused run, the run that its restart kept, and a search.

The run is that of format-1, whose table and expected results it shares. As with make_fixture.py, the fixture is never
regenerated once it has been released. This needs Linux.
"""

import contextlib
import os
import shutil
import sys
import tempfile
from unittest import mock

import runner
from scripts.make_fixture import FIXTURES, OVERRIDES

SEARCH = [*OVERRIDES, "hydra/sweeper=search", "hydra.sweeper.n_trials=1", "optimizer.lr=interval(0.01,0.1)"]
SEARCH += ["train.epochs=1", "run.checkpoint.keep=1"]


def main() -> None:
    mirror = "run.mirror=file:///proc/self/cwd/mirror"  # The runs record this URL, so it names no real folder.
    with (
        tempfile.TemporaryDirectory() as scratch,
        contextlib.chdir(scratch),
        mock.patch("os.uname", return_value=os.uname_result(("Linux", "host", "", "", ""))),
        mock.patch.object(sys, "orig_argv", ["python", "-m", "runner"]),
    ):
        shutil.copy(FIXTURES / "format-1" / "rows.csv", ".")
        runner.run([*OVERRIDES, mirror, "run.pause_at=4"])
        runner.run([*OVERRIDES, mirror, "run.pause_at=10", "run.resume=restart"])
        runner.multirun([*SEARCH, mirror])
        shutil.copytree("mirror", FIXTURES / "mirror-1")


if __name__ == "__main__":
    main()
