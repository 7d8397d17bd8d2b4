"""A run's label on the board, such as `scheduler=cosine,lr=0.01,seed=1`. It is never used as a path."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from runner.overrides import format_value
from runner.rundir.identity import ABSENT
from runner.sweep.entries import Entry
from runner.sweep.hparam_columns import hparam_columns, short_keys
from runner.sweep.leaderboard import short_text
from runner.sweep.seed_groups import FOLD_KEY, SEED_KEYS
from runner.sweep.version_columns import version_columns
from runner.text_tables import printable


def run_labels(entries: Sequence[Entry], root: Path) -> list[str]:
    """A different label for each run. One that its values do not tell from the others also has its directory."""
    rows, versions = hparam_columns(entries), version_columns([entry.version for entry in entries])
    for key in versions[0] if versions else ():
        if len({version[key] for version in versions} - (set() if key == "changes" else {""})) > 1:
            for row, version in zip(rows, versions, strict=True):
                row[key] = version[key] or ABSENT
    # With the seeds last, the runs of one config are neighbours in TensorBoard's sorted list.
    names = short_keys(sorted(rows[0] if rows else (), key=lambda key: key in (*SEED_KEYS, FOLD_KEY)))
    labels = [",".join(f"{names[key]}={_text(row[key])}" for key in names if row[key] is not ABSENT) for row in rows]
    labels = [printable(label) for label in labels]
    folders = [printable(_folder(entry.path, root)) for entry in entries]
    counts = Counter(labels)
    labels = [
        folder if not label else label if counts[label] == 1 else f"{label},dir={folder}"
        for label, folder in zip(labels, folders, strict=True)
    ]
    while len(counts := Counter(labels)) < len(labels):  # A folder's name can look like anything, even like a label.
        labels = [label if counts[label] == 1 else f"{label} #{index}" for index, label in enumerate(labels)]
    return labels


def _folder(path: Path, root: Path) -> str:
    return os.path.basename(os.path.abspath(path)) if path == root else os.path.relpath(path, root)


def _text(value: Any) -> str:
    """As on a command line, so that a comma or an equals sign in a text is inside quotes."""
    is_plain = isinstance(value, float) or (isinstance(value, str) and re.fullmatch(r"[\w./+-]+", value))
    text = short_text(value if is_plain else printable(format_value(value)))
    return f'"{text}"' if text.endswith("/") else text  # The HParams tab finds no metrics for a name that ends so.
