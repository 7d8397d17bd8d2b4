"""The files that a table's folder or glob stands for. The reader and the fingerprint both ask here."""

import glob
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from runner.datasets.options import DataOptions
from runner.datasets.split_names import named_as_held_out
from runner.errors import UsageError
from runner.rundir.file_hashes import FindParts, fingerprint_data, walk
from runner.rundir.lock import LOCK_FILE

_PART_PATTERNS = (
    r"\.(parquet|parq|pq|csv|tsv|jsonl|ndjson)(\.gz)?$",
    r"\.json(\.gz)?$",  # Beside other tables, such a file describes them.
    r"^(?!readme|licen[cs]e|.*\.md$)",  # Hadoop writes part-00000, Hive 000000_0 and Dask 0.part.
)
"""The first of these patterns that finds any file decides which files are parts."""


class Parts(NamedTuple):
    root: Path
    """The folder, or the last one that a glob names in full."""
    names: list[str]
    """Paths from `root`, in the order of their rows."""
    others: list[str]
    """The files among them that are no parts, other than hidden ones."""


def find_parts(path: str | os.PathLike[str]) -> Parts | None:
    """None if `path` is neither a folder nor a glob. A path that exists is never a glob."""
    if (split := split_glob(path)) is None:
        return None
    try:
        found = sorted(set(_visible_files(*split)), key=_natural_order)
    except OSError as error:
        raise UsageError(f"Cannot read {error.filename}: {error.strerror}.") from error
    kinds = ({name for name in found if re.search(kind, os.path.basename(name).lower())} for kind in _PART_PATTERNS)
    parts = next(filter(None, kinds), set())
    parts -= {f"{name}.gz" for name in parts}  # `gunzip -k` leaves the same rows twice.
    return Parts(split[0], [name for name in found if name in parts], [name for name in found if name not in parts])


def split_glob(path: str | os.PathLike[str]) -> tuple[Path, str] | None:
    """The folder that the parts lie under, and the pattern below it, which is "" for all of it."""
    full = os.path.expanduser(path)
    if os.path.lexists(full):
        return (Path(full), "") if os.path.isdir(full) else None
    root = next(filter(os.path.isdir, Path(full).parents), Path())
    pattern = str(Path(full).relative_to(root))
    return (root, pattern) if re.search(r"[*?[]", pattern) else None


def table_files(path: str | os.PathLike[str]) -> list[Path]:
    """The parts, or else the one file."""
    parts = find_parts(path)
    return [parts.root / name for name in parts.names] if parts else [Path(os.path.expanduser(path))]


def suffix_of(path: str | os.PathLike[str]) -> str:
    """That of the file, or of the first part."""
    return next((file.suffix.lower() for file in table_files(path)), "")


def find_leaking_parts(path: str, held_out: Mapping[str, str]) -> Iterator[str]:
    """Warnings about training files that are held out, that are named as if they should be, or that count twice."""
    root, names, _ = find_parts(path) or Parts(Path(), [], [])
    training = {os.path.realpath(root / name): name for name in names}
    fix = "Move it, or choose the training parts with a glob."
    files = [(part, file) for part, other in held_out.items() for file in table_files(other)]
    # A named validation set may be the training file on purpose, to score it without dropout.
    same = [part for part, file in files if "/" not in part and file.resolve() == Path(path).expanduser().resolve()]
    if shared := [file for _, file in files if os.path.realpath(file) in training]:
        yield f"{shared[0]} is held out, but is also a part of {path}, so the scores are too good. {fix}"
    elif same:
        yield f"data.{same[0]}_path is the training file, so its scores are too good. Leave it out to split that file."
    elif name := named_as_held_out(names):
        yield f"{name} is a part of {path}, so the model trains on its rows too. {fix} data.test_path holds files out."
    if twice := set(names) - set(training.values()):
        yield f"{min(twice)} is a part of {path} twice, through a link, so held-out rows are also trained on. {fix}"


def parts_finder(options: DataOptions) -> FindParts | None:
    """For other kinds of data, a folder counts with all its files, and there are no globs."""
    return find_parts if options.kind == "table" else None


def fingerprint_paths(options: DataOptions) -> dict[str, Any]:
    return fingerprint_data(options.paths(), parts_finder(options))


def _visible_files(root: Path, pattern: str) -> Iterator[str]:
    """As in Spark, a leading underscore hides a name, unless it is a partition's or the pattern spells it out."""
    for match in glob.iglob(pattern, root_dir=root, recursive=True) if pattern else [""]:
        if any((root / folder / LOCK_FILE).exists() for folder in [Path(match), *Path(match).parents][:-1]):
            continue  # A run's own files are no data.
        inside = [name for name, _ in walk(str(root / match))] if (root / match).is_dir() else [""]
        for name in (Path(match, name) for name in inside):
            if "/_" in f"/{pattern}" or not any(part[0] == "_" and "=" not in part for part in name.parts):
                yield str(name)


def _natural_order(name: str) -> tuple[Any, ...]:
    """Digits count as numbers, so that part.2 comes before part.10."""
    pieces = (re.split(r"([0-9]+)", part) for part in name.split("/"))
    return [[int(piece) if index % 2 else piece for index, piece in enumerate(part)] for part in pieces], name
