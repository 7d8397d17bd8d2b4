"""Write tests/fixtures/format-3, whose run is trained on two ranks with `run.parallel=fsdp`.

As with make_fixture.py, the fixture is never regenerated once it has been released.
"""

import contextlib
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

from elastic_test import Job, read, torchrun
from make_fixture import FIXTURES, OVERRIDES, write_run

# The tests resume it in one process, where BatchNorm would see other rows than on two ranks.
SHARDED = [*OVERRIDES, "model.batch_norm=false", "model.depth=2", "run.parallel=fsdp"]


def run_on_two_ranks(overrides: list[str]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as logs:
        command = ["env", "-C", Path.cwd(), *torchrun(2, "-m", "runner", *overrides)]
        with Job(command, Path(logs)) as job:
            job.succeed()
    return read(Path("runs"), "result.json") | {"dir": str(next(Path("runs").glob("*-*")))}


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory() as scratch,
        contextlib.chdir(scratch),
        mock.patch("runner.run", run_on_two_ranks),
    ):
        write_run(FIXTURES / "format-3", SHARDED)
