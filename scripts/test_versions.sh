#!/usr/bin/env bash
# Run the tests on the oldest and on the newest versions that runner supports. This needs uv.
#
#   scripts/test_versions.sh [oldest|newest] [PYTEST ARGUMENTS]     (without a name: both, one after the other)
#
#   oldest   Python 3.11, and the lower bound that pyproject.toml declares for each dependency and extra.
#   newest   Python 3.14, the newest torch and libraries, and Hydra 1.4, which pyproject.toml does not allow yet.
#
# Each set has a virtual environment of several GB, which later calls reuse and bring up to date.
#
#   RUNNER_VENVS                   The folder for them. By default it is ~/.cache/runner/venvs.
#   PYTHON_OLDEST, PYTHON_NEWEST   The interpreters. By default uv looks on PATH, and then downloads one.
set -euo pipefail

fail() { echo "$*" >&2; exit 1; }

venvs=${RUNNER_VENVS:-${XDG_CACHE_HOME:-$HOME/.cache}/runner/venvs}
[[ $venvs == /* ]] || venvs=$PWD/$venvs
cd "$(dirname "${BASH_SOURCE[0]}")/.."
command -v uv >/dev/null || fail "There is no uv on PATH. Install it, for example with: pip install uv"

is_python() { [[ $("$1" -c 'import sys; print("%d.%d" % sys.version_info[:2])' 2>/dev/null) == "$2" ]]; }

# create_venv FOLDER PYTHON_VERSION VARIABLE, where VARIABLE may name the interpreter.
create_venv() {
  local venv=$1 version=$2 variable=$3
  is_python "$venv/bin/python" "$version" && return
  if [[ -n ${!variable:-} ]] && ! is_python "${!variable}" "$version"; then
    fail "$variable is ${!variable}, which is not a Python $version."
  fi
  uv venv --quiet --clear --no-project --python "${!variable:-$version}" "$venv" ||
    fail "uv could not create $venv with Python $version. Put python$version on PATH, or set $variable to its path."
}

install() { uv pip install --quiet --python "$venv" --upgrade --editable ".[all,dev]" pip "$@"; }

install_oldest() {
  create_venv "$venv" 3.11 PYTHON_OLDEST
  # The lower bounds are resolved without the `dev` extra, so that the test tools stay current.
  uv pip compile pyproject.toml --python "$venv" --extra all --resolution lowest-direct --no-header \
    >"$venv/constraints.txt"
  install --constraints "$venv/constraints.txt"
}

install_newest() {
  create_venv "$venv" 3.14 PYTHON_NEWEST
  printf '%s\n' hydra-{core,joblib-launcher,submitit-launcher}'~=1.4.0rc3' 'omegaconf~=2.4.1rc1' >"$venv/overrides.txt"
  install --overrides "$venv/overrides.txt"
}

print_versions() {
  "$venv/bin/python" - <<'PYTHON'
import platform, re, tomllib
from importlib.metadata import version

with open("pyproject.toml", "rb") as file:
    project = tomllib.load(file)["project"]
extras = project["optional-dependencies"]
in_all = re.findall(r"[\w-]+", extras["all"][0])[1:]
requirements = [*project["dependencies"], *(line for extra in in_all for line in extras[extra])]
names = sorted({re.match(r"[\w.-]+", line)[0] for line in requirements})
print(f"Python {platform.python_version()}", *(f"{name} {version(name)}" for name in names), sep=", ")
PYTHON
}

case ${1:-} in
  oldest | newest) sets=("$1") && shift ;;
  *) sets=(oldest newest) ;;
esac

status=0
for name in "${sets[@]}"; do
  venv=$venvs/$name
  echo "Installing the $name versions in $venv" >&2
  "install_$name"
  versions=$(print_versions)
  outcome=passed
  "$venv/bin/python" -m pytest "$@" || { status=$? && outcome=failed; }
  echo "The tests $outcome on the $name versions: $versions"
done
exit "$status"
