#!/usr/bin/env bash
# Set up .venv if need be, then run the tests. Arguments go to pytest.
# `-m cuda` installs nothing if a Python already has what those tests need, since a GPU machine often has no network.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

if [[ " $* " == *" -m cuda "* ]]; then
  for python in ${PYTHON:+"$PYTHON"} .venv/bin/python python3 python; do
    command -v "$python" >/dev/null || continue
    if error=$("$python" -c 'import pytest, runner.cli.training, runner.experiment.attempt' 2>&1); then
      exec "$python" -m pytest "$@"
    fi
    echo "$python cannot run the tests as it is: ${error##*$'\n'}" >&2
  done
fi

scripts/setup.sh all,dev
# Hundreds of child processes import runner, and each would compile it anew where Python writes no bytecode.
.venv/bin/python -m compileall -q runner
exec .venv/bin/python -m pytest --numprocesses 2 --dist worksteal "$@"
