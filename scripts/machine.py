"""The lines with which every benchmark says where its figures come from."""

import contextlib
import os
import platform
import re
import subprocess
from importlib import metadata
from pathlib import Path


def describe_machine() -> str:
    import torch

    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    gpus = f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}" if torch.cuda.is_available() else "no GPU"
    return (
        f"{named[1] if named else platform.machine()}, {os.cpu_count()} cores, {gpus}; "
        f"Python {platform.python_version()}, torch {torch.__version__}; load {os.getloadavg()[0]:.1f}"
    )


def describe_libraries() -> str:
    """The versions of those that are there. Libraries that were unpacked without their metadata are left out."""
    import torch

    versions = {}
    if torch.cuda.is_available():
        versions = {"CUDA": torch.version.cuda, "cuDNN": torch.backends.cudnn.version()}
        with contextlib.suppress(OSError, subprocess.SubprocessError, IndexError):
            query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
            versions["driver"] = subprocess.check_output(query, text=True, timeout=10).split()[0]
        if torch.distributed.is_nccl_available():
            versions["NCCL"] = ".".join(map(str, torch.cuda.nccl.version()))
    for name in "hydra-core", "numpy", "safetensors", "lightning", "pytest":
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return ", ".join(f"{name} {version}" for name, version in versions.items())
