"""Seeing which files the user's code reads, through Python's audit event for `open`."""

import contextlib
import functools
import itertools
import os
import sys
import time
import traceback
from collections import Counter
from collections.abc import Collection, Container, Iterable, Iterator, Mapping
from typing import Any, Self

from runner import output_dir
from runner.config_nodes import walk_mappings
from runner.hazards.opened_files import hash_files
from runner.rundir.other_inputs import OUTPUT_WORDS, input_paths, task_and_data_paths
from runner.rundir.version import Version
from runner.user_code.cache import cache_folder
from runner.user_code.discovery import label_of
from runner.user_code.snapshot import CodeSnapshot
from runner.user_code.source_file import SourceFile

_MAX_PER_SUFFIX = 10
"""A dataset may read every image. A limit for each suffix still leaves room for the table that it reads next."""
_CODE = (".py", ".pyc")
_INSTALLED = ("site-packages", "dist-packages", ".dist-info", ".egg-info")
_SYSTEM = ("/dev", "/etc", "/proc", "/sys", "/usr", sys.prefix, sys.base_prefix)

_watches: list["OpenWatch"] = []
"""Those that are on. This is no context variable, because a dataset may read in threads of its own."""
_kept_by_modules: dict[tuple[str, str], tuple[object, dict[str, str]]] = {}
"""By the path and hash of a module's file, its spec and what it has read at its import or in a cached function."""


class OpenWatch:
    """Collects the files that the user's code reads, apart from the `known` files and folders, or `only` some.

    One that the code has written itself counts only if `config` names it as an input, for then it has been fetched.
    Those that an earlier attempt has `fetched` go on counting, although they are known by now.
    """

    def __init__(
        self,
        code: CodeSnapshot,
        known: Iterable[str] = (),
        only: Collection[str] | None = None,
        config: Mapping[str, Any] | None = None,
        fetched: Iterable[str] = (),
    ) -> None:
        self._only, self._config, self.fetched = only, config or {}, set(fetched)
        self._code, self._project, self._known = code, _as_folder(os.curdir), set(map(_as_folder, known))
        self._system = tuple(map(_as_folder, [*_SYSTEM, str(cache_folder().parent)]))
        self._read: dict[str, set[SourceFile]] = {}
        """Each file, with the modules that keep what they have read from it."""
        self._written: set[str] = set()
        self._counts = Counter[str]()
        self._hashes: dict[str, str] = {}
        self.callback_files: set[str] = set()
        """Those that only the callbacks' constructors have read. A callback may well update its own file."""
        self.dataset_files: set[str] = set()
        """Those that were read while the data was loaded."""
        self._unread = set(self._known)

    @classmethod
    def for_run(cls, version: Version, compared: Container[str], fetched: Iterable[str] = ()) -> Self:
        """It leaves out what `version` already has a hash of, and the run's own output.

        A list or glob is left out in full only if its key is `compared` at each rerun. The run may have fetched others.
        """
        inputs = [entry["path"] for entry in (version.inputs | version.task_and_data_files).values()]
        inputs += itertools.chain(*task_and_data_paths(version.config, compared).values())
        outputs = *_output_paths(version.config), output_dir.fill_in(output_dir.PLACEHOLDER)
        return cls(version.code, [*version.data, *inputs, *outputs], config=version.config, fetched=fetched)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        if self._code.is_empty:
            yield
            return
        _add_audit_hook()
        began = time.time_ns()
        _watches.append(self)
        try:
            yield
        finally:
            _watches.remove(self)
            # What the code has written is no input. torch.save does not use Python's `open`, so the time tells of that.
            self._hashes = hash_files([path for path in self._read if path not in self._written], changed_before=began)
            for path, value in self._hashes.items():
                for file in self._read[path]:
                    _kept_by(file)[path] = value
            # Fetched files are not passed on to this process's later runs, whose version has a hash of them.
            fetched = hash_files(inputs_among(self._read.keys() - self._hashes.keys(), self._config))
            self._hashes |= fetched
            self.fetched.update(fetched)

    def hashes(self) -> dict[str, str]:
        """By path, which is relative if the file is in the working directory, so that a project can be moved."""
        found = dict(self._hashes)
        for file in (self._code.files | self._code.late_files).values():
            found |= _kept_by(file)
        return found

    def has_read(self, known: str) -> bool:
        """Whether the user's code has opened this known file, or a file in this known folder."""
        return _as_folder(known) not in self._unread

    def note(self, path: str, flags: int) -> None:
        if flags & (os.O_WRONLY | os.O_APPEND | os.O_TRUNC):  # A memory map is opened for both, and only read.
            self._written.add(os.path.abspath(path).removeprefix(self._project))
            return
        if (known := self._unread.intersection(_folders_of(path))) and self._modules_that_keep_it() is not None:
            self._unread -= known
        suffix = os.path.splitext(path)[1]
        suffix = suffix if suffix[1:].isalpha() else ""  # Numbered parts, such as train.00001, count as one kind.
        if self._counts[suffix] >= _MAX_PER_SUFFIX or not (name := self._name_as_input(path)):
            return
        if self._only is not None and name not in self._only:
            return
        if (keepers := self._modules_that_keep_it()) is not None and os.path.isfile(path):
            self._counts[suffix] += name not in self._read
            self._read.setdefault(name, set()).update(keepers)

    def _name_as_input(self, path: str) -> str | None:
        """None for a file that is known, hidden, installed or the system's. The project itself may lie in /usr/src."""
        file = os.path.abspath(path)
        name = file.removeprefix(self._project)
        is_known = name not in self.fetched and not self._known.isdisjoint(_folders_of(file))
        if is_known or name.startswith(self._system):
            return None
        return None if any(part.startswith(".") or part.endswith(_INSTALLED) for part in name.split("/")) else name

    def _modules_that_keep_it(self) -> list[SourceFile] | None:
        """The user's modules whose import or cached function has led to this `open`. None if no code of theirs has.

        What runner or `logging` opens for them does not count.
        """
        keepers, is_users = [], False
        for frame, _ in traceback.walk_stack(sys._getframe()):
            module, function = str(frame.f_globals.get("__name__")), frame.f_code.co_name
            if module.startswith(("runner.", "logging.")) and module != __name__:
                break
            label = label_of(module, frame.f_code.co_filename)
            file = self._code.files.get(label) or self._code.late_files.get(label)
            is_users = is_users or file is not None or module == "__main__"
            if file and (function == "<module>" or hasattr(type(frame.f_globals.get(function)), "cache_clear")):
                keepers.append(file)
        return keepers if is_users else None


@contextlib.contextmanager
def noting_callback_files() -> Iterator[None]:
    """Count the files that are first read in this block as the callbacks' own, unless a module read them at import.

    A sweep imports the modules before any trial is watched, so it cannot tell whether a callback led to an import.
    """
    earlier = {watch: set(watch._read) for watch in _watches}
    yield
    for watch, paths in earlier.items():
        new = {path for path, keepers in watch._read.items() if path not in paths and not keepers}
        watch.callback_files |= new - watch.hashes().keys()


def note_dataset_files() -> None:
    """Call this once the data is loaded, and before anything else is built."""
    for watch in _watches:
        watch.dataset_files = set(watch._read)


def inputs_among(paths: Collection[str], config: Mapping[str, Any]) -> list[str]:
    """Those that a path argument in `config` names, or that lie in a folder that one names."""
    return files_within(input_paths(config), paths)


def files_within(files_and_folders: Iterable[str], paths: Collection[str]) -> list[str]:
    """The `paths` that are one of these files or lie in one of these folders, however each is spelt."""
    named = set(map(_as_folder, files_and_folders)) if paths else set()
    return sorted(path for path in paths if not named.isdisjoint(_folders_of(path)))


def _output_paths(config: Mapping[str, Any]) -> Iterator[str]:
    """The files that are passed to callbacks, under names which say that they are written to."""
    for _, node in walk_mappings(config.get("callbacks"), "callbacks"):
        written = (str(value) for key, value in node.items() if OUTPUT_WORDS.intersection(str(key).split("_")))
        yield from filter(os.path.isfile, map(os.path.expanduser, written))


def _as_folder(path: str) -> str:
    return os.path.join(os.path.abspath(os.path.expanduser(path)), "")


def _folders_of(path: str) -> Iterator[str]:
    """The path as `_as_folder` gives it, and each folder above it. A glob may name too many files to try each."""
    return itertools.accumulate(f"{part}/" for part in os.path.abspath(path).split("/"))


def _kept_by(file: SourceFile) -> dict[str, str]:
    """The later runs of a process use what a module has read once. A reload, which changes its spec, reads it again."""
    key, spec = (file.path, file.syntax_hash), getattr(sys.modules.get(file.module), "__spec__", None)
    earlier_spec, hashes = _kept_by_modules.get(key, (spec, {}))
    _kept_by_modules[key] = spec, (hashes if earlier_spec is spec else hash_files([*hashes]))
    return _kept_by_modules[key][1]


@functools.cache
def _add_audit_hook() -> None:
    """A hook cannot be removed, so a process gets one, which does nothing while no watch is on."""

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and _watches:
            path, _, flags = arguments
            if not isinstance(path, int) and not (path := os.fsdecode(path)).endswith(_CODE):
                for watch in _watches:
                    watch.note(path, flags)

    sys.addaudithook(hook)
