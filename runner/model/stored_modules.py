"""The modules in a run's code/, which a model keeps for as long as it is used, apart from the project's own."""

import importlib
import sys
import threading
from collections.abc import Sequence
from types import ModuleType

from runner.errors import UsageError
from runner.rundir.directory import RunDirectory
from runner.rundir.fingerprints import Fingerprints
from runner.rundir.stored_code import read_stored_code
from runner.spec.registry import REGISTERED
from runner.user_code.cache import SourceCache
from runner.user_code.discovery import ModuleLocator, label_of
from runner.user_code.import_hook import SourceFinder
from runner.user_code.live.main_definitions import DETAILS, MainDefinitions
from runner.user_code.live.main_source import is_left_out, is_literal
from runner.user_code.snapshot import CodeSnapshot, absolute_name
from runner.user_code.source_file import SourceFile
from runner.user_code.syntax import Syntax, read_syntax

_swapping = threading.RLock()
"""`sys.modules` belongs to all threads, so only one at a time may have a run's modules in it."""


class StoredModules:
    """A context in which the run's modules, and the layers that they register, take the place of the process's.

    It can be entered again, and nested. Each module is executed once, so its classes stay the same objects.
    """

    def __init__(self, run: RunDirectory) -> None:
        if Fingerprints.read(run) is None:
            raise UsageError(f"--stored-code: {run.fingerprints} is missing or damaged, so the code is not known.")
        sources = read_stored_code(run)
        if lost := [label for label, source in sources.items() if source is None]:
            raise UsageError(
                f"--stored-code: {run.code} has no intact copy of {', '.join(lost)}. "
                "To make one, restore the code that trained the run, and run its command again."
            )
        folder = run.code.resolve()
        files = {label: SourceFile(label, str(folder / label), source, "", "") for label, source in sources.items()}
        self._finder = SourceFinder(files, cache_bytecode=False)  # Bytecode in a run could differ from its source.
        self._names = {*self._finder.files, *self._finder.packages}
        self._folder, self._depth = folder, 0
        self._other_modules: dict[str, ModuleType] = {}
        """Inside the context these are the process's modules, and outside it the run's."""
        self._layers_outside = dict(REGISTERED)

    def snapshot(self) -> CodeSnapshot:
        return CodeSnapshot({file.label: file for file in self._finder.files.values()})

    def inexact_definitions(self, names: Sequence[str], recorded: Fingerprints) -> list[str]:
        """Of the script's globals that these lead to, those to which its copy gives other hashes than the run's.

        The copy has only the statement that defines each, and a script may go on to set an attribute or patch a method.
        """
        if "__main__" not in self._names:
            return []
        with self:
            copy = MainDefinitions(names, ModuleLocator())
        then, now = (recorded.syntax or {}) | (recorded.extra_hashes or {}), copy.hashes | copy.extra_hashes

        def differs(name: str) -> bool:
            return then.get(f"__main__.{name}", now.get(name)) != now.get(name)

        # A literal was written as the value that it had, so it cannot be wrong.
        built = [name for name in copy.hashes if name in copy.globals and not is_literal(copy.globals[name])]
        return [f"__main__.{name}" for name in sorted(built) if differs(name) or differs(name + DETAILS)]

    def other_project_modules(self) -> dict[str, str]:
        """The labels of the project's modules that the copy has import statements for, but the run did not store.

        A script's copy does not count, as it may import a global that the model does not use.
        """
        syntax, locator, stored = SourceCache(Syntax, read_syntax), ModuleLocator(), self._finder.files
        names = {
            absolute_name(name, file.label.rpartition("/")[0].replace("/", ".")) or ""
            for module, file in stored.items()
            for name in (syntax.read(file.source or b"").imports if module != "__main__" else ())
        }
        modules = {part for name in names for part in (name, name.rpartition(".")[0])} - self._names
        specs = {module: locator.find(module) for module in modules}
        return {name: label_of(name, str(spec.origin)) for name, spec in specs.items() if spec and spec.has_location}

    def lacks(self, name: str) -> bool:
        """Whether this global of the script could not be stored."""
        main = self._finder.files.get("__main__")
        return is_left_out(name, main.source if main else None)

    def __enter__(self) -> None:
        _swapping.acquire()
        self._depth += 1
        if self._depth > 1:
            return
        self._swap_modules()
        self._layers_outside = dict(REGISTERED)
        sys.meta_path.insert(0, self._finder)
        try:
            if "__main__" in self._names:  # Libraries count on this module being there at all times.
                importlib.import_module("__main__")
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *_: object) -> None:
        self._depth -= 1
        if not self._depth:
            sys.meta_path.remove(self._finder)
            self._swap_modules()
            # A stored module may have registered layers, or put its own folder on the path. A library's layers stay.
            for name in [name for name, layer in REGISTERED.items() if getattr(layer, "__module__", "") in self._names]:
                del REGISTERED[name]
            REGISTERED.update(self._layers_outside)
            sys.path[:] = [entry for entry in sys.path if not str(entry).startswith(str(self._folder))]
        _swapping.release()

    def _swap_modules(self) -> None:
        # The order is part of the id of a run whose module holds this model.
        displaced = {name: sys.modules.pop(name) for name in sorted(self._names) if name in sys.modules}
        sys.modules.update(self._other_modules)
        self._other_modules = displaced
