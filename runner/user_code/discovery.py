"""Which file a module is in, and whether it is the user's own. Nothing is imported."""

import importlib
import os
import sys
import sysconfig
import zipimport
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

_LIBRARIES = tuple(
    f"{folder}{os.sep}"
    for folder in (sysconfig.get_path("stdlib"), sysconfig.get_path("platstdlib"), Path(__file__).parents[1])
)


class ModuleLocator:
    """It remembers its answers, so it suits one start of a run or a sweep."""

    def __init__(self) -> None:
        importlib.invalidate_caches()
        self._specs: dict[str, ModuleSpec | None] = {}
        self._installed: set[str] = set()
        self._records: dict[str, str] = {}

    def find(self, name: str) -> ModuleSpec | None:
        """The spec of a module of the user's, or of a namespace package that may hold some."""
        if name not in self._specs:
            spec = self._find(name)
            is_foreign = spec and spec.has_location and not self.is_user_file(name, str(spec.origin))
            self._specs[name] = None if is_foreign else spec
            self._installed |= {name} if is_foreign else set()
        return self._specs[name]

    def forget_if_missing(self, name: str) -> None:
        if self._specs.get(name) is None and name not in self._installed:
            self._specs.pop(name, None)

    def is_installed(self, name: str) -> bool:
        """Whether a module belongs to a library."""
        self.find(name)
        return any(name == package or name.startswith(f"{package}.") for package in self._installed)

    def is_user_file(self, name: str, file: str) -> bool:
        if file.startswith(_LIBRARIES) or not {"site-packages", "dist-packages"}.isdisjoint(file.split(os.sep)):
            return False
        label = label_of(name, file)
        return f"\n{label}," not in self._installed_files(file.removesuffix(label))

    def _find(self, name: str) -> ModuleSpec | None:
        package, _, last = name.rpartition(".")
        parent = self.find(package) if package else None
        if name in ("", "runner", "__main__", *sys.builtin_module_names) or (package and not parent):
            return None
        if imported := getattr(sys.modules.get(name), "__spec__", None):
            return imported
        if parent:
            spec = PathFinder.find_spec(last, list(parent.submodule_search_locations or ()))
            if spec and not spec.has_location:
                # A namespace package looks its folders up again at each use. This spec lacks its parent's name, so
                # that would search sys.path. A plain list stays as it is.
                spec.submodule_search_locations = list(spec.submodule_search_locations or ())
            return spec
        if spec := PathFinder.find_spec(name):
            return spec
        editable = (finder for finder in sys.meta_path if "editable" in getattr(finder, "__module__", ""))
        return next(filter(None, (finder.find_spec(name, None) for finder in editable)), None)

    def _installed_files(self, folder: str) -> str:
        """What `pip install --target` has put in a folder. An editable install lists none of its source."""
        if folder not in self._records:
            records = Path(folder).glob("*.dist-info/RECORD")
            self._records[folder] = "".join(f"\n{record.read_text('utf-8', 'replace')}" for record in records)
        return self._records[folder]


def has_no_file(spec: ModuleSpec) -> bool:
    """Whether a module's code comes from an archive or an import hook. A namespace package has none."""
    if isinstance(spec.loader, zipimport.zipimporter):
        return spec.name.partition(".")[0] not in sys.stdlib_module_names
    # Hooks also give other names to modules that do have a file, as setuptools does for distutils, and six in itself.
    is_alias = "." in spec.name or str(getattr(sys.modules.get(spec.name), "__file__", "")).endswith(".py")
    is_made_by_hook = not spec.has_location and spec.loader is not None and spec.submodule_search_locations is None
    return is_made_by_hook and not is_alias and spec.name not in sys.stdlib_module_names


def label_of(module: str, file: str) -> str:
    """A module's path from the folder that is on `sys.path`, such as models/net.py."""
    name = os.path.basename(file)
    stem = module.replace(".", "/") + ("/__init__" if name.startswith("__init__.") else "")
    return stem + os.path.splitext(name)[1]


def module_of(label: str) -> str:
    return os.path.splitext(label)[0].removesuffix("/__init__").replace("/", ".")
