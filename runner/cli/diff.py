"""`runner diff`: how two runs differ. It only reads what they have recorded, and executes none of it."""

import difflib
import importlib.util
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

from runner.errors import UsageError, list_first_few
from runner.hazards.history import unversioned_hashes
from runner.mirror.reading import CODE, local_path
from runner.overrides import format_value
from runner.rundir.directory import RunDirectory
from runner.rundir.file_hashes import single_hash
from runner.rundir.fingerprints import Fingerprints
from runner.rundir.identity import ABSENT, ADDED_KEYS, config_diff
from runner.rundir.key_order import order_changes
from runner.rundir.provenance import read_attempts
from runner.rundir.stored_code import read_stored_code
from runner.rundir.version import changed_in_both, differences
from runner.user_code.snapshot import MAIN_FILE

_MAX_FILES = 50
_HOW = {"is new": "is only in B", "is gone": "is only in A", "has changed": "differs"}
_HOW_SET = {
    "is new": "was set by B's program, and has its file's value in A",
    "is gone": "was set by A's program, and has its file's value in B",
    "has changed": "was set to different values",
}


@dataclass(frozen=True)
class _Run:
    label: str
    config: dict[str, Any] | None
    fingerprints: Fingerprints | None
    sources: dict[str, bytes | None]
    versions: dict[str, str]
    """By library, its version; or its versions in turn, if the run was resumed under another."""
    unversioned: dict[str, str]

    @classmethod
    def read(cls, label: str, path: str) -> Self:
        run = RunDirectory(local_path(path, CODE, label))
        config, fingerprints, attempts = run.read_config_fast(), Fingerprints.read(run), read_attempts(run)
        if config is None and fingerprints is None and not attempts:
            raise UsageError(f"{path} is not a run's directory. `python -m runner list` shows runs.")
        used: dict[str, dict[str, None]] = {}
        for versions in (attempt.get("versions") for attempt in attempts):
            for name, version in versions.items() if isinstance(versions, dict) else ():
                used.setdefault(name, {})[str(version or ABSENT.value)] = None
        in_turn = {name: ", then ".join(versions) for name, versions in used.items()}
        return cls(label, config, fingerprints, read_stored_code(run), in_turn, unversioned_hashes(run))


def diff_runs(path_a: str, path_b: str) -> str:
    a, b = _Run.read("A", path_a), _Run.read("B", path_b)
    sections: dict[str, list[str]] = {}
    if a.config and b.config:
        sections["Config"] = _indented(_config_lines(a.config, b.config))
    if a.fingerprints and b.fingerprints:
        sections["Code"] = list(_code_lines(a, b, a.fingerprints, b.fingerprints))
        sections["Data and other inputs"] = _indented(_data_lines(a.fingerprints, b.fingerprints))
    changed = sorted(changed_in_both(a.unversioned, b.unversioned))
    sections["Used, but no part of the version"] = _indented(f"{name} differs." for name in changed[:_MAX_FILES])
    sections["Resumed across a change"] = _indented(_resume_lines(a, b))
    if a.versions and b.versions:
        sections["Versions"] = _indented(_version_lines(a.versions, b.versions))
    blocks = [[f"{title}:", *lines] for title, lines in sections.items() if lines]
    unknown = _indented(_unknown_lines(a, b))
    if not blocks:
        compared = "what can be compared" if unknown else "config, code, data or library versions"
        blocks.append([f"Nothing differs in {compared}."])
    blocks = [[f"A: {path_a}", f"B: {path_b}"], *blocks, *([["Not compared:", *unknown]] if unknown else [])]
    return "\n\n".join("\n".join(map(_printable, lines)) for lines in blocks)


def _config_lines(a: dict[str, Any], b: dict[str, Any]) -> Iterator[str]:
    for key, pair in config_diff(a, b).items():
        values = [ADDED_KEYS.get(key, ABSENT) if value is ABSENT else value for value in pair]
        yield f"{key}: " + " -> ".join(ABSENT.value if value is ABSENT else format_value(value) for value in values)
    yield from (f"In B, {change} in A." for change in order_changes(a, b))


def _code_lines(a: _Run, b: _Run, old: Fingerprints, new: Fingerprints) -> Iterator[str]:
    if old.extra_hashes is None or new.extra_hashes is None:
        old, new = replace(old, extra_hashes=None), replace(new, extra_hashes=None)
    for change in differences("code", old.code, new.code):
        label, summary = change.name, f"  {change.name} {_HOW[change.how]}"
        if old.syntax and new.syntax and _syntax(label, old) == _syntax(label, new):
            summary += " only in comments, docstrings or formatting, which is no change to a run"
        texts = [run.sources.get(label) if label in known.code else b"" for run, known in ((a, old), (b, new))]
        if texts[0] is None or texts[1] is None:
            lacking = " or ".join(run.label for run, text in zip((a, b), texts, strict=True) if text is None)
            yield f"{summary}. Its lines cannot be shown, since there is no intact copy in {lacking}."
            continue
        yield f"{summary}:"
        yield from difflib.unified_diff(_lines(texts[0]), _lines(texts[1]), f"A/{label}", f"B/{label}", lineterm="")
    if not (old.syntax and new.syntax):
        return
    if old.code.get(MAIN_FILE) == new.code.get(MAIN_FILE):
        # A global such as an array has a hash, but no source in the copy.
        for change in differences("code", _syntax(MAIN_FILE, old), _syntax(MAIN_FILE, new)):
            yield f"  {change.name} {_HOW[change.how]}."
    for change in differences("code", old.settings, new.settings):
        yield f"  {change.name} {_HOW_SET[change.how]}."


def _syntax(label: str, known: Fingerprints) -> dict[str, str]:
    """A file has one hash of its syntax, and `__main__` one for each definition."""
    prefix, syntax, values = "__main__." if label == MAIN_FILE else None, known.syntax or {}, known.extra_hashes or {}
    names = (name for name in syntax | values if name == label or (prefix and name.startswith(prefix)))
    return {name: syntax.get(name, "") + values.get(name, "") for name in names}


def _lines(source: bytes) -> list[str]:
    try:
        text = importlib.util.decode_source(source)
    except (SyntaxError, ValueError):  # A file that is imported only on demand need not be valid.
        text = source.decode(errors="replace")
    return text.removesuffix("\n").split("\n") if text else []


def _data_lines(a: Fingerprints, b: Fingerprints) -> Iterator[str]:
    changes = list(differences("data", a.data, b.data))
    yield from (f"{change.name} {_HOW[change.how]}." for change in changes[:_MAX_FILES])
    if len(changes) > _MAX_FILES:
        yield f"{len(changes) - _MAX_FILES:,} more files differ."
    yield from _renamed_data_lines(a.data, b.data)
    if a.images and b.images and a.images != b.images:
        yield "The images that the table names differ."
    for key in sorted({*a.inputs, *b.inputs}):
        old, new = a.inputs.get(key, {}), b.inputs.get(key, {})
        if old.get("hash") != new.get("hash"):
            yield f"{key}: {_input(old)} -> {_input(new)}"
        elif "key_order" in changed_in_both(old, new):
            yield f"{key}: {old['path']} was trained with another order of keys."


def _renamed_data_lines(a: dict[str, Any], b: dict[str, Any]) -> Iterator[str]:
    """Compare the paths that only one of the runs names: any with equal content, and then the two that remain."""
    only_in_a, only_in_b = _data_only_in(a, b), _data_only_in(b, a)
    by_hash = {single_hash(value): path for path, value in only_in_a.items()}
    for new, value in list(only_in_b.items()):
        if old := by_hash.get(single_hash(value)):
            yield f"A's {old} and B's {new} have the same content."
            only_in_a.pop(old, None)
            del only_in_b[new]
    if len(only_in_a) == len(only_in_b) == 1:
        (old,), (new,) = only_in_a, only_in_b
        yield f"A's {old} and B's {new} have different content{_differing_files(a[old], b[new])}."


def _data_only_in(one: dict[str, Any], other: dict[str, Any]) -> dict[str, Any]:
    return {path: value for path, value in one.items() if value and path not in other}


def _differing_files(a: Any, b: Any) -> str:
    """For the fingerprints of two folders, a colon and the files that differ."""
    changes = differences("data", a, b) if isinstance(a, dict) and isinstance(b, dict) else ()
    files = [f"{change.name} {_HOW[change.how]}" for change in changes]
    return f": {list_first_few(files)}" if files else ""


def _input(record: dict[str, Any]) -> str:
    if not record:
        return "(none recorded)"
    step = "" if record.get("step") is None else f" at step {record['step']}"
    return f"{record['path']}{step} (hash {str(record['hash'])[:12]})"


def _resume_lines(a: _Run, b: _Run) -> Iterator[str]:
    """The other sections compare the versions that the runs ended with."""
    for run in a, b:
        for change in run.fingerprints.changes if run.fingerprints else ():
            yield f"{run.label}, at step {change['step']}: {change['what']}."


def _version_lines(a: dict[str, str], b: dict[str, str]) -> Iterator[str]:
    for name in a | b:
        if a.get(name) != b.get(name):
            yield f"{name}: {a.get(name, '(none recorded)')} -> {b.get(name, '(none recorded)')}"


def _unknown_lines(a: _Run, b: _Run) -> Iterator[str]:
    for run, other in (a, b), (b, a):
        records = [
            ("The config", "config.yaml", run.config),
            ("Code and data", "fingerprints.json", run.fingerprints),
            ("Versions", "provenance.json", run.versions),
        ]
        yield from (f"{what}: {run.label} has no intact {file}." for what, file, found in records if not found)
        if run.fingerprints and other.fingerprints and other.fingerprints.images and not run.fingerprints.images:
            yield f"The table's images: {run.label} has recorded none."
        has_source = run.config and (run.config.get("init") or {}).get("source")
        if has_source and run.fingerprints and "init.source" not in run.fingerprints.inputs:
            yield f"init.source: {run.label} has not recorded what it held."


def _indented(lines: Iterator[str]) -> list[str]:
    return [f"  {line}" for line in lines]


def _printable(line: str) -> str:
    """Users' text must not steer the terminal."""
    return "".join(letter if letter.isprintable() or letter == "\t" else ascii(letter)[1:-1] for letter in line)
