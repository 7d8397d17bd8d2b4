"""The line with which every benchmark says where its figures come from."""

import os
import platform
import re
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
