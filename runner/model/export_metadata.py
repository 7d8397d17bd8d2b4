"""The JSON in an export's metadata, which can be read without its tensors."""

import json
from pathlib import Path
from typing import Any

from runner.state.raw_safetensors import RawSafetensors

DESCRIPTION_KEY, ORIGIN_KEY, SCHEDULED_KEY = "runner.model", "runner.fingerprints", "runner.scheduled"
EXACT_GROUPS_KEY = "runner.exact_groups"


def read_metadata(path: Path, key: str) -> Any:
    """Raises an `OSError` or one of `MALFORMED` if the file has no such entry. The checksum is not checked."""
    with open(path, "rb") as file:
        return json.loads(RawSafetensors(file).metadata[key])
