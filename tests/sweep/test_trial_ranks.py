import os
import signal
from pathlib import Path

import pytest

from runner.rundir.provenance import read_attempts
from scripts.elastic_test import ENV
from tests.runs import wait_until
from tests.sweep.sweep_helpers import FINISHED, exit_code, runs, starts, states

pytest.importorskip("submitit")


def test_the_tasks_of_a_submitit_job_are_ranks_that_save_and_are_requeued_together(small, spawn):
    Path("wait-0").touch()
    launcher = ["hydra/launcher=submitit_local", "hydra.launcher.tasks_per_node=2"]
    variables = {name: ENV[name] for name in ("PYTHONPATH", "GLOO_SOCKET_IFNAME")}
    process = spawn(*small, "seed=0", *launcher, first=f"os.environ.update({variables})")
    wait_until(Path("waiting-0").exists)
    for start in starts():
        os.kill(start["pid"], signal.SIGUSR2)
    assert exit_code(process) == 0, Path("process.err").read_text()
    (run,) = runs().values()
    assert [attempt["world_size"] for attempt in read_attempts(run)] == [2, 2]
    assert len({start["pid"] for start in starts()}) == 4
    assert states() == [FINISHED]
