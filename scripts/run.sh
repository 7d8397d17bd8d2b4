#!/usr/bin/env bash
# Set up .venv if need be, then run `python -m runner` with these arguments.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
"$root/scripts/setup.sh"
exec "$root/.venv/bin/python" -m runner "$@"
