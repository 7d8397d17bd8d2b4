"""Importing from a snapshot instead of from the disk, so that the code that runs is the code that was recorded."""

import contextlib
import importlib.util
import logging
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType

from runner.user_code.live.main_definitions import ignoring_writes_to_main
from runner.user_code.live.module_constants import ignoring_writes_to_modules
from runner.user_code.snapshot import CodeReader, CodeSnapshot
from runner.user_code.source_file import SourceFile, SourceLoader

log = logging.getLogger(__name__)

_late_imports: dict[str, tuple[set[str], SourceFile]] = {}
"""The late files of this process, each with the `origins` of the snapshot that led to it. They are imported once."""


class SourceFinder:
    """A finder for `sys.meta_path` that serves these files."""

    def __init__(self, files: Mapping[str, SourceFile], cache_bytecode: bool = True) -> None:
        self.files = {file.module: file for file in files.values() if file.source is not None}
        self.packages = {name[:at] for name in self.files for at, letter in enumerate(name) if letter == "."}
        self.cache_bytecode = cache_bytecode

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if file := self.files.get(name):
            location = file.path
            if not os.path.exists(location):  # Another machine may have the project in another folder.
                location = getattr(PathFinder.find_spec(name, path), "origin", None) or location
            loader = SourceLoader(file, location, self.cache_bytecode and os.path.exists(location))
            folders = [os.path.dirname(location)] if file.is_package else None
            return importlib.util.spec_from_file_location(
                name, location, loader=loader, submodule_search_locations=folders
            )
        if name in self.packages:  # This was a folder without an __init__.py.
            spec = PathFinder.find_spec(name, path)
            return spec if spec and not spec.has_location else ModuleSpec(name, None, is_package=True)
        return None

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        sys.meta_path.insert(0, self)
        try:
            yield
        finally:
            sys.meta_path.remove(self)


class _RecordingFinder(SourceFinder):
    """Also adds to the snapshot any other file of the project that gets imported."""

    def __init__(self, snapshot: CodeSnapshot, note_values: Callable[[Iterable[SourceFile]], None]) -> None:
        self.snapshot, self.reader, self._note_values = snapshot, CodeReader(shared_with=snapshot), note_values
        # Building the locator imports modules. Left to the first `find_spec`, that would call this finder again.
        self.locator = self.reader.locator
        self._has_scanned_modules = False
        named = snapshot.files | snapshot.entry_files
        self.origins = {file.path for file in named.values()} | set(snapshot.main_names)
        """The files and the definitions in `__main__` that any late import of this run comes from."""
        self.roots = {os.getcwd(), *(file.path.removesuffix(label) for label, file in named.items())}
        # `instantiate` may be led to any module that an earlier run has imported by name.
        sources = snapshot.main_source, *(file.source for file in named.values())
        instantiates = any(_names_instantiate(source or b"") for source in sources)
        for label, (origins, file) in _late_imports.items():
            if (instantiates or origins & self.origins) and label not in snapshot.files and file.module in sys.modules:
                snapshot.late_files[label] = self.reader.read(file.module, file.path) or file
        # Python asks no finder for a module that it has already imported.
        packages = {file.module.partition(".")[0] for file in snapshot.files.values()}
        for name in sorted({name for file in named.values() for name in file.imports}):
            if (package := name.partition(".")[0]) not in packages and package in sys.modules:
                self._add(name)  # It may be in a folder that the code has added to sys.path.
        for name in snapshot.indirect_names:
            if not snapshot.entry_files and name.partition(".")[0] in sys.modules:  # Entry files were followed above.
                self._add(name)
        self._add_those_imported_by_name([*(named | snapshot.late_files).values()], snapshot.main_source)
        self._note_constants(snapshot.late_files)
        super().__init__(snapshot.files | snapshot.late_files)

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        self.reader.forget_if_missing(name)
        if name in self.files and path is None:
            _warn_if_shadowed(self.files[name])
        spec = None if name in self.files else self.locator.find(name)
        if spec and spec.has_location and (self._is_in_project(spec) or _importer() in (*self.files, "__main__")):
            new = self._add(name)
            new += self._add_those_imported_by_name(new)
            self._note_constants({file.label: file for file in new})
            self.files |= {file.module: file for file in new if file.source is not None}
        for label, file in self.snapshot.late_files.items() if name in self.files else ():
            _late_imports[label] = self.origins, file
        return super().find_spec(name, path, target)

    def _add(self, name: str) -> list[SourceFile]:
        known = self.snapshot.files | self.snapshot.late_files
        new = {label: file for label, file in self.reader.reachable_files([name]).items() if label not in known}
        self.snapshot.late_files |= new
        return list(new.values())

    def _add_those_imported_by_name(self, files: list[SourceFile], script: bytes | None = None) -> list[SourceFile]:
        """Add the modules that this code may look up by name, and that the process has imported already."""
        sources, new = [script or b"", *(file.source or b"" for file in files)], []
        if not self._has_scanned_modules and any(map(_imports_by_name, sources)):
            self._has_scanned_modules = True  # Any module that is imported later comes through `find_spec`.
            for name in list(sys.modules):
                if (spec := self.locator.find(name)) and self._is_in_project(spec):
                    new += self._add(name)
        for name in (target for source in sources for target in _literal_targets(source)):
            if name.partition(".")[0] in sys.modules:
                new += self._add(name)
        return [*new, *self._add_those_imported_by_name(new)] if new else []

    def _note_constants(self, late_files: Mapping[str, SourceFile]) -> None:
        """Note the values in these files, and which of them the program has set, before the run can write there."""
        self.snapshot.note_changes_in(late_files)
        self._note_values(late_files.values())

    def _is_in_project(self, spec: ModuleSpec) -> bool:
        """Libraries import modules that they have generated or downloaded, from temporary and hidden folders."""
        file = Path(spec.origin or "")
        inside = (file.relative_to(root) for root in self.roots if spec.has_location and file.is_relative_to(root))
        return any(not any(part.startswith(".") for part in relative.parts) for relative in inside)


def _warn_if_shadowed(file: SourceFile) -> None:
    other = getattr(PathFinder.find_spec(file.module), "origin", None)
    if other and os.path.isfile(other) and os.path.isfile(file.path) and not os.path.samefile(other, file.path):
        log.warning(
            "`import %s` gives %s, which runner found at the start, although sys.path now leads to %s. "
            "Rename one of the two, or import it through its package.",
            *(file.module, file.path, other),
        )


def _imports_by_name(source: bytes) -> bool:
    """Whether it names a function of the standard library, or of Hydra, that imports a module that it is told of.

    `instantiate` is mostly given nodes of the config, so it counts only beside a `_target_` that is an f-string.
    """
    if _names_instantiate(source) and re.search(rb"""_target_["'\]]*\s*[:=]\s*f["']""", source):
        return True
    names = [b"import_module", b"__import__", b"resolve_name"]
    names += [b"get_class", b"get_method", b"get_object"] if b"hydra" in source else []
    return any(name in source and re.search(rb"\b%s\b" % name, source) for name in names)  # `in` is far quicker.


def _names_instantiate(source: bytes) -> bool:
    """Hydra has that function under the name `call` too."""
    alias = rb"utils\.call\b|hydra\.utils import (\([^)]*|.*)\bcall\b"
    return b"hydra" in source and (b"instantiate" in source or bool(re.search(alias, source)))


def _literal_targets(source: bytes) -> list[str]:
    """The `_target_`s that it spells out, as for Hydra's `instantiate`."""
    return [name.decode() for name in re.findall(rb"""_target_["']?\s*[:=]\s*["'](\w+(?:\.\w+)+)["']""", source)]


def _importer() -> str:
    """The module whose code is importing another right now."""
    names = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe()))
    go_betweens = ("importlib", "_frozen_importlib", "hydra.", __name__)
    return next((name for name in names if not name.startswith(go_betweens)), "")


@contextlib.contextmanager
def importing_from(snapshot: CodeSnapshot) -> Iterator[None]:
    if snapshot.is_empty:
        yield
        return
    with (
        ignoring_writes_to_main(snapshot.main_names),
        ignoring_writes_to_modules(lambda: (snapshot.files | snapshot.late_files).values()) as note_values,
        _RecordingFinder(snapshot, note_values).installed(),
    ):
        yield
