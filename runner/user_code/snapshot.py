"""The user's code as a run will execute it: read once, before anything is imported."""

import functools
import importlib.util
import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from runner.user_code.cache import SourceCache
from runner.user_code.discovery import ModuleLocator, has_no_file, label_of
from runner.user_code.live.imported_modules import imported_version, runtime_changes
from runner.user_code.live.main_definitions import MainDefinitions
from runner.user_code.live.outline import Outline, read_outline
from runner.user_code.source_file import SourceFile, read_if_there
from runner.user_code.syntax import Syntax, hash_bytes, read_syntax

log = logging.getLogger(__name__)

MAIN_FILE = "__main__.py"


@dataclass
class CodeSnapshot:
    files: dict[str, SourceFile] = field(default_factory=dict)
    """By label, the modules that the config names, and those that their import statements reach."""
    late_files: dict[str, SourceFile] = field(default_factory=dict)
    """Those that no `_target_` or import statement leads to, such as a module that is loaded with `importlib`."""
    main_names: list[str] = field(default_factory=list)
    """What the config names in `__main__`."""
    main_hashes: dict[str, str] = field(default_factory=dict)
    main_source: bytes | None = None
    runtime_changes: dict[str, str] = field(default_factory=dict)
    """The hashes of values in imported modules that differ from their files, such as a constant that a script set."""
    extra_hashes: dict[str, str] = field(default_factory=dict)
    """Those of the other constants that were set, and of further parts of `__main__`, such as enums and slots.

    A stored fork's id follows from `hashes`, so nothing can be added there. These are compared with a run's record.
    """
    entry_files: dict[str, SourceFile] = field(default_factory=dict)
    """The modules that the config names without a `_target_`: in FATE's CustLoss, or to Hydra's `get_class`, say.

    They are listed only if there are no `files`, so that the recording of imports has somewhere to start. They are late
    files too, and so no part of a fork's id.
    """
    indirect_names: list[str] = field(default_factory=list)
    """The dotted names that the config gives without a `_target_`. Their modules may have been imported already."""
    late_changes: dict[str, dict[str, str]] = field(default_factory=dict)
    """By module, the constants that were set in late files. Each is looked at once, since the run may write to it."""
    read_files: dict[str, SourceFile] = field(default_factory=dict, compare=False, repr=False)
    """By path, all that has been read for this run or its sweep. Late files are taken from here, if they are here."""

    @property
    def is_empty(self) -> bool:
        return not (self.hashes or self.entry_files)

    @property
    def hashes(self) -> dict[str, str]:
        """The hashes that are known before the code runs."""
        files = {label: file.syntax_hash for label, file in self.files.items()}
        return (
            files
            | self.runtime_changes
            | {f"__main__.{name}": value for name, value in sorted(self.main_hashes.items())}
        )

    def note_changes_in(self, late_files: Mapping[str, SourceFile]) -> None:
        if new := {file.module for file in late_files.values()} - self.late_changes.keys():
            found: dict[str, dict[str, str]] = {module: {} for module in new}
            outlines, files = SourceCache(Outline, read_outline), {**self.files, **self.late_files, **late_files}
            for change in runtime_changes(files.values(), new, outlines.read):
                found[change.module][change.name] = change.hash
            self.late_changes.update(found)
            outlines.save()

    def changes_in(self, late_files: Mapping[str, SourceFile]) -> dict[str, str]:
        """The hashes of the constants that the program has set in these files. They count as `extra_hashes` do."""
        self.note_changes_in(late_files)
        return {name: value for file in late_files.values() for name, value in self.late_changes[file.module].items()}

    def only_in_this_process(self) -> list[str]:
        """The constants, definitions and files that a new process would lack, or import in another version."""
        names = {*self.runtime_changes, *self.extra_hashes, *self.changes_in(self.late_files)}
        settings = sorted(name for name in names if not name.startswith("__main__."))
        files = (self.files | self.late_files).values()
        edited = [file.label for file in files if file.source is None and file.label.endswith(".py")]
        return [*(f"__main__.{name}" for name in self.main_names), *settings, *edited]


class CodeReader:
    """It reads each file once, so all the snapshots of one sweep hold the code as it was submitted."""

    def __init__(self, known: Iterable[SourceFile] = (), shared_with: CodeSnapshot | None = None) -> None:
        """The `known` files stand in for those on the disk. So do a snapshot's `read_files`, which this adds to."""
        self._read_files = shared_with.read_files if shared_with else {}
        self._snapshots: dict[tuple[frozenset[str], ...], CodeSnapshot] = {}
        self._files: dict[str, SourceFile | None] = {file.module: file for file in known}
        self._syntax, self._outlines = SourceCache(Syntax, read_syntax), SourceCache(Outline, read_outline)

    @functools.cached_property
    def locator(self) -> ModuleLocator:
        return ModuleLocator()

    def snapshot(self, names: Iterable[str], indirect_names: Iterable[str] = ()) -> CodeSnapshot:
        """The code behind some dotted names, such as my_models.Net. `indirect_names` are explained at `entry_files`."""
        if (key := (frozenset(names), frozenset(indirect_names))) not in self._snapshots:
            snapshot, names, more_modules = CodeSnapshot(), set(key[0]), set[str]()
            if in_main := sorted({name.split(".")[1] for name in names if name.startswith("__main__.")}):
                definitions = MainDefinitions(in_main, self.locator)
                source = definitions.source.module_text(in_main).encode()
                snapshot = CodeSnapshot(main_names=in_main, main_hashes=definitions.hashes, main_source=source)
                snapshot.extra_hashes = {
                    f"__main__.{name}": value for name, value in sorted(definitions.extra_hashes.items())
                }
                names, more_modules = names | definitions.modules, definitions.more_modules
            files = self.reachable_files(names)
            late = {label: file for label, file in self.reachable_files(more_modules).items() if label not in files}
            entries = {} if files or in_main else self._named_files(key[1])
            changes = runtime_changes(files.values(), {file.module for file in files.values()}, self._outlines.read)
            extra = {change.name: change.hash for change in changes if change.is_extra}
            self._outlines.save()
            self._snapshots[key] = replace(
                snapshot,
                files=files,
                late_files=late | entries,
                entry_files=entries,
                indirect_names=sorted(key[1]),
                runtime_changes={change.name: change.hash for change in changes if not change.is_extra},
                extra_hashes=snapshot.extra_hashes | extra,
                read_files=self._read_files,
            )
        return self._snapshots[key]

    def reachable_files(self, names: Iterable[str]) -> dict[str, SourceFile]:
        found: dict[str, SourceFile] = {}
        pending, seen = list(names), set()
        while pending:
            if (name := pending.pop()) and name not in seen:
                seen.add(name)
                pending.append(name.rpartition(".")[0])  # Importing a.b runs a too.
                if file := self._module_file(name):
                    found[file.label] = file
                    pending += file.imports
        self._syntax.save()
        self._outlines.save()
        return dict(sorted(found.items()))

    def read(self, module: str, path: str) -> SourceFile | None:
        """A module's code: what this process has imported, if it has, and otherwise the file as it was first read."""
        on_disk = self._read_files.get(path)
        if (on_disk is None or on_disk.module != module) and (on_disk := self._read_disk(module, path)):
            self._read_files[path] = on_disk
        imported = imported_version(module, on_disk, self._outlines.read)
        if imported and on_disk and imported.syntax_hash != on_disk.syntax_hash:
            log.warning(
                "%s is not what this process has imported, and the imported code is what runs and is recorded. "
                "To use the file, reload the module or restart Python.",
                imported.label,
            )
        return imported or on_disk

    def forget_if_missing(self, name: str) -> None:
        """A module that was not found may be found now, since code can add a folder to `sys.path`."""
        if self._files.get(name) is None:
            self._files.pop(name, None)
        self.locator.forget_if_missing(name)

    def _named_files(self, names: Iterable[str]) -> dict[str, SourceFile]:
        """Those of these modules and their packages, without what they import."""
        modules = {name.rsplit(".", depth)[0] for name in names for depth in range(name.count(".") + 1)}
        return {file.label: file for file in map(self._module_file, sorted(modules)) if file}

    def _module_file(self, name: str) -> SourceFile | None:
        if name not in self._files:
            spec = self.locator.find(name)
            self._files[name] = self.read(name, spec.origin) if spec and spec.has_location and spec.origin else None
            if spec and self._files[name] is None and has_no_file(spec):
                log.warning(
                    "The module %s is no file of its own, as when it comes from a zip or a notebook. So it is not "
                    "recorded, and an edit to it will not be noticed. Put it in a .py file.",
                    name,
                )
        return self._files[name]

    def _read_disk(self, module: str, path: str) -> SourceFile | None:
        if (source := read_if_there(path)) is None:
            return None
        label, byte_hash = label_of(module, path), hash_bytes(source)
        if not label.endswith(".py"):
            return SourceFile(label, path, None, byte_hash, byte_hash)
        syntax = self._syntax.read(source)
        package = label.rpartition("/")[0].replace("/", ".")
        imports = tuple(filter(None, (absolute_name(name, package) for name in syntax.imports)))
        return SourceFile(label, path, source, byte_hash, syntax.hash, imports)


def absolute_name(name: str, package: str) -> str | None:
    try:
        return importlib.util.resolve_name(name, package)
    except ImportError:
        return None
