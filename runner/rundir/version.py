"""The code, data and other inputs that a job would train with now, and how they differ from a run's record."""

import functools
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from runner.errors import list_first_few
from runner.rundir.directory import RunDirectory
from runner.rundir.file_hashes import FindParts, fingerprint_data, fingerprint_files
from runner.rundir.fingerprints import Change, Fingerprints, Kind
from runner.rundir.import_guard import is_in_a_run
from runner.rundir.json_files import read_json
from runner.rundir.key_order import order_changes
from runner.rundir.other_inputs import fingerprint_inputs, fingerprint_task_and_data_files
from runner.user_code.discovery import module_of
from runner.user_code.live.main_definitions import DETAILS
from runner.user_code.snapshot import MAIN_FILE, CodeReader, CodeSnapshot
from runner.user_code.source_file import SourceFile, read_if_there
from runner.user_code.syntax import hash_bytes


@dataclass(frozen=True)
class Version:
    """One version of a config's code and data. Each part is hashed when it is first needed, and only once."""

    config: Mapping[str, Any]
    code: CodeSnapshot
    data_paths: Sequence[str]
    fingerprint_source: Callable[[Mapping[str, Any]], dict[str, Any]]
    """Fingerprints `init.source`, given the `init` keys. It is passed in because this package cannot read a URL."""
    find_parts: FindParts | None = None

    @functools.cached_property
    def data(self) -> dict[str, Any]:
        return fingerprint_data(self.data_paths, self.find_parts)

    @functools.cached_property
    def inputs(self) -> dict[str, dict[str, Any]]:
        return fingerprint_inputs(self.config, self.fingerprint_source)

    @functools.cached_property
    def task_and_data_files(self) -> dict[str, dict[str, Any]]:
        return fingerprint_task_and_data_files(self.config)

    @functools.cached_property
    def _fingerprint_images(self) -> Callable[[tuple[str, ...]], str]:
        return functools.lru_cache(maxsize=2)(fingerprint_files)

    def image_change(self, directory: RunDirectory, stored: Fingerprints) -> Change | None:
        return image_change(directory, stored, self._fingerprint_images)

    def changes_since(self, directory: RunDirectory, stored: Fingerprints) -> list[Change]:
        # A path that was missing at first is one that the run's own dataset went on to download.
        old_data = {path: value for path, value in stored.data.items() if value is not None}
        changes = [
            *differences("data", old_data, {path: self.data.get(path) for path in old_data}),
            *order_changes(directory.read_config_fast() or {}, self.config),
            *code_changes(stored, self.code),
        ]
        if images := self.image_change(directory, stored):
            changes.append(images)
        for key, then in stored.inputs.items():
            now = self.task_and_data_files.get(key) or self.inputs.get(key, then)
            is_reordered = "key_order" in then and then["key_order"] != now.get("key_order")
            differs = is_reordered or now["hash"] not in (then["hash"], then.get("passed_over"))
            if differs and not then.get("rewritten"):
                name, how = f"{then['path']} ({key})", _how_steps_differ(then.get("step"), now.get("step"))
                changes.append(Change("file" if key in self.task_and_data_files else "input", name, how, key=key))
        return changes

    def missing_files(self, stored: Fingerprints) -> list[Change]:
        """The task's and dataset's files that are gone. `changes_since` omits them, as an attempt may fetch them."""
        return [
            Change("file", f"{then['path']} ({key})", "is gone", is_missing=True, key=key)
            for key, then in stored.task_and_data_files.items()
            if key not in self.task_and_data_files
        ]


def _how_steps_differ(then: int | None, now: int | None) -> str:
    """An input has a step only if it is a run with a checkpoint."""
    if then is None or then == now:
        return "has changed"
    return f"was at step {then} and " + ("has lost its checkpoints" if now is None else f"is now at step {now}")


def code_changes(stored: Fingerprints, code: CodeSnapshot) -> list[Change]:
    if stored.syntax is None:
        return list(differences("code", *_release_1_hashes(stored, code)))
    code = with_late_files(stored, code)
    found = {change.name: change for change in differences("code", stored.syntax, code.hashes)}
    # A constant that has its file's value again is another version, and not something that is missing.
    found |= {name: Change("setting", name) for name in found.keys() & stored.settings if found[name].is_missing}
    lacks_main = any(name.startswith("__main__.") for name in stored.syntax) and not code.main_hashes
    if stored.extra_hashes is not None and not lacks_main:
        for change in differences("code", stored.extra_hashes, code.extra_hashes):
            if (name := change.name.removesuffix(DETAILS)) == change.name or change.how != "is new":
                found.setdefault(name, Change("code" if name.startswith("__main__.") else "setting", name))
    return list(found.values())


def code_edited_since(stored: Fingerprints, code: CodeSnapshot) -> set[str]:
    """The files and definitions that a run of any config has used too, in another version."""
    if stored.syntax is None:  # Release 1 hashed bytes.
        return changed_in_both(stored.code, {label: file.byte_hash for label, file in code.files.items()})
    names = changed_in_both(stored.syntax, code.hashes) | changed_in_both(stored.extra_hashes, code.extra_hashes)
    return {name.removesuffix(DETAILS) for name in names}


def changed_in_both(then: Mapping[str, str] | None, now: Mapping[str, str] | None) -> set[str]:
    """The names that have a hash on both sides, and not the same one."""
    return {name for name in then.keys() & now.keys() if then[name] != now[name]} if then and now else set()


def with_late_files(stored: Fingerprints, code: CodeSnapshot) -> CodeSnapshot:
    """A copy whose hashes also cover the run's late files as they are now, and the constants that are set in them."""
    changes = code.changes_in(late := late_files_now(stored, code))
    return replace(
        code,
        files=code.files | late,
        runtime_changes={name: value for name, value in code.runtime_changes.items() if name not in changes},
        extra_hashes=code.extra_hashes | changes,
    )


def late_files_now(stored: Fingerprints, code: CodeSnapshot) -> dict[str, SourceFile]:
    """The present state of the files that the run imported without an import statement."""
    reader = CodeReader(shared_with=code)
    found = (
        code.late_files.get(label) or reader.read(module_of(label), _present_path(label, path, code, reader))
        for label, path in stored.late_files.items()
        if _may_import(label, path)
    )
    return {file.label: file for file in found if file}


def _present_path(label: str, path: str, code: CodeSnapshot, reader: CodeReader) -> str:
    """A module is wherever its package is now. One outside the code's packages may need a folder that the code adds
    to `sys.path` as it runs, so it is looked for by name only once its file is gone.
    """
    is_in_a_package = f"{label.partition('/')[0]}/__init__.py" in code.files
    spec = reader.locator.find(module_of(label)) if is_in_a_package or not os.path.exists(path) else None
    return spec.origin if spec and spec.has_location and spec.origin else os.path.abspath(path)


def _may_import(label: str, path: str) -> bool:
    """Whether a late file's entry in fingerprints.json is safe to follow, since the run may be a stranger's.

    Its label must stay inside code/, and its path must have the label's name and lie outside any run directory.
    """
    stems = {os.path.basename(name).partition(".")[0] for name in (label, path)}
    is_plain = all(label.split("/")) and ".." not in label
    return is_plain and len(stems) == 1 and not is_in_a_run(os.path.dirname(os.path.abspath(path)))


def image_change(
    directory: RunDirectory, stored: Fingerprints, fingerprint: Callable[[tuple[str, ...]], str] = fingerprint_files
) -> Change | None:
    """How the images that the run's table named differ now. That cannot be told if the list of them is lost."""
    paths = (read_json(directory.image_list) or {}).get("paths") if stored.images else None
    if not isinstance(paths, list) or (now := fingerprint(tuple(map(str, paths)))) == stored.images:
        return None
    if now == fingerprint_files([]):
        return Change("images", "every image that the table names", "is gone", is_missing=True)
    return Change("images", "an image that the table names")


def differences(kind: Kind, old: Mapping[str, Any], new: Mapping[str, Any], folder: str = "") -> Iterator[Change]:
    for name in sorted({*old, *new}):
        path, before, now = os.path.join(folder, name), old.get(name), new.get(name)
        if isinstance(before, dict) and isinstance(now, dict):
            yield from differences(kind, before, now, path)
        elif before != now:
            how = "is gone" if now is None else "is new" if before is None else "has changed"
            yield Change(kind, path, how, is_missing=now is None and not folder)


def list_with_steps(changes: Sequence[Mapping[str, Any]]) -> str:
    """The first few of the changes that a run was resumed across, as `Fingerprints.changes` has them."""
    return list_first_few([f"{change['what']} at step {change['step']}" for change in changes])


def _release_1_hashes(stored: Fingerprints, code: CodeSnapshot) -> tuple[dict[str, str], dict[str, str | None]]:
    """Release 1 hashed bytes, and more files: all of a script, and the installed libraries on PYTHONPATH."""
    reader, then, now = CodeReader(), dict(stored.code), {}
    for label in stored.code:
        spec = reader.locator.find(module_of(label))
        path = getattr(sys.modules["__main__"], "__file__", None) if label == MAIN_FILE else spec and spec.origin
        if label in code.files:
            now[label] = code.files[label].byte_hash
        elif path and (source := read_if_there(path)) is not None:
            now[label] = hash_bytes(source)
        elif reader.locator.is_installed(module_of(label)):
            del then[label]
    return then, dict(now)
