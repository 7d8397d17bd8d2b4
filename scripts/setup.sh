#!/usr/bin/env bash
# Install runner into .venv, with the extras named in $1 (such as "all,dev"). Once done, this needs no network.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
extras=${1:-}
torch_version=2.13.0
stamp=".venv/.installed-$(cksum <pyproject.toml | cut -d' ' -f1)-$extras"
[[ -e $stamp ]] && exit 0

pip() { .venv/bin/python -m pip --disable-pip-version-check --quiet "$@"; }

# Prints the folder that holds a Python's torch, if it has one that is new enough.
torch_folder() {
  "$1" - 2>/dev/null <<'PYTHON'
from importlib.metadata import distribution
torch = distribution("torch")
assert tuple(map(int, torch.version.split(".")[:2])) >= (2, 11)
print(torch.locate_file(""))
PYTHON
}

if ! .venv/bin/python -m pip --version >/dev/null 2>&1; then
  for python in ${PYTHON:-python3 python3.11 python3.12 python3.13 python3.14} ""; do
    [[ -n $python ]] || { echo "runner needs Python 3.11 or newer. Set PYTHON to one." >&2; exit 1; }
    "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && break
  done
  echo "Creating .venv with $python" >&2
  "$python" -m venv .venv
  if folder=$(torch_folder "$python"); then
    echo "Keeping the torch in $folder" >&2
    echo "$folder" >"$(.venv/bin/python -c 'import site; print(site.getsitepackages()[0])')/installed-torch.pth"
  fi
fi

if ! torch_folder .venv/bin/python >/dev/null; then
  echo "Installing torch $torch_version" >&2
  cpu=(install --no-deps "torch==$torch_version+cpu")
  if [[ $(uname) != Linux ]] || nvidia-smi -L >/dev/null 2>&1; then
    pip install "torch==$torch_version"
  else
    # Without a GPU, spare the gigabytes of CUDA libraries: try pip's local wheels, then PyTorch's own index.
    pip "${cpu[@]}" --no-index 2>/dev/null ||
      pip "${cpu[@]}" --index-url https://download.pytorch.org/whl/cpu --retries 1 --timeout 15 2>/dev/null ||
      pip install "torch==$torch_version"
  fi
fi

echo "Installing runner${extras:+[$extras]}" >&2
pip install --editable ".${extras:+[$extras]}" >&2
touch "$stamp"
