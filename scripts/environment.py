"""The environment in which the scripts and the tests start a child process."""

import os
from pathlib import Path

REPO = Path(__file__).resolve().parents[1]


def child_environment(*folders: Path) -> dict[str, str]:
    """This process's variables, with these folders and the checkout put before the caller's PYTHONPATH.

    The caller's entries may hold runner's dependencies. They are made absolute, since a child may work elsewhere.
    """
    inherited = [os.path.abspath(entry) for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry]
    return os.environ | {"PYTHONPATH": os.pathsep.join(dict.fromkeys(map(str, [*folders, REPO, *inherited])))}
