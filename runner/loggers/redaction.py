"""Keeping passwords and keys out of logs, stored configs and trackers."""

import os
import re
from typing import Any

_SECRET_NAME = re.compile(
    r"(.*[_.-])?(api_?key|access_?key|secret(_?key)?|passw(or)?d"
    r"|(api|auth|access|bearer|session|sas|github|hf|tracking|databricks)_token)|token",
    re.IGNORECASE,
)
"""A name that merely ends in `token`, such as `pad_token`, is no credential's."""
_USER_IN_URL = re.compile(r"(?<=://)[^/\s]+@")
_HIDDEN = "***"


def is_secret_name(name: object) -> bool:
    return bool(_SECRET_NAME.fullmatch(str(name)))


def hide_credentials(text: str) -> str:
    """A message without the user and password of any URL, or the value of any secret variable."""
    for name, value in os.environ.items():
        if len(value) >= 4 and is_secret_name(name):
            text = text.replace(value, _HIDDEN)
    return _USER_IN_URL.sub(f"{_HIDDEN}@", text)


def without_credentials(node: Any) -> Any:
    """A config with its credentials hidden, as far as their keys or URLs show them."""
    if isinstance(node, dict):
        return {
            key: _HIDDEN if value and isinstance(value, str) and is_secret_name(key) else without_credentials(value)
            for key, value in node.items()
        }
    if isinstance(node, list):
        return [without_credentials(item) for item in node]
    return _USER_IN_URL.sub(f"{_HIDDEN}@", node) if isinstance(node, str) else node
