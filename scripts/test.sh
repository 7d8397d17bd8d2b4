#!/usr/bin/env bash
# Set up .venv if need be, then run the tests. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
scripts/setup.sh all,dev
exec .venv/bin/python -m pytest --numprocesses 2 --dist worksteal "$@"
