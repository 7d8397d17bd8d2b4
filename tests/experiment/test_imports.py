"""A feature that the config does not ask for is not even imported."""

import subprocess
import sys

from tests.resuming import SMALL
from tests.runs import ENV

OFF_BY_DEFAULT = {
    *("board", "custom_schedules", "finetune", "frozen", "fsdp", "mirror", "performance"),
    *("range_test", "replay", "sweep", "trackers", "verify"),
}
PAUSE_AND_FINISH = """
import sys, runner
runner.run([*sys.argv[1:], "run.pause_at=2"])
print(runner.run(sys.argv[1:])["status"], *sys.modules)
"""


def test_a_run_that_starts_resumes_and_finishes_imports_no_feature_that_is_off(project):
    command = [sys.executable, "-c", PAUSE_AND_FINISH, *SMALL]
    done = subprocess.run(command, env=ENV, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    status, *modules = done.stdout.splitlines()[-1].split()
    packages = {name.split(".")[1] for name in modules if name.startswith("runner.")}
    assert (status, "train" in packages, packages & OFF_BY_DEFAULT) == ("finished", True, set())
