"""The user's code that a stored model runs: the project's present files, or the copy in its run."""

import contextlib
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import nn

from runner import output_dir
from runner.errors import UsageError, list_first_few
from runner.hazards.open_watch import OpenWatch
from runner.model.late_imports import LateImports
from runner.model.origin import Origin
from runner.model.stored_modules import StoredModules
from runner.model.unversioned import Unversioned
from runner.objects.nodes import NOT_STORED
from runner.objects.registry import code_of_architecture, offering_architectures
from runner.rundir.directory import RunDirectory
from runner.rundir.fingerprints import CODE_KINDS, Change, Fingerprints
from runner.rundir.import_guard import is_in_a_run, not_importing_from_runs
from runner.rundir.stored_code import read_stored_code
from runner.rundir.version import changed_in_both, code_changes, with_late_files
from runner.user_code.discovery import module_of
from runner.user_code.live.main_definitions import DETAILS
from runner.user_code.live.main_source import is_left_out
from runner.user_code.snapshot import MAIN_FILE, CodeReader, CodeSnapshot

log = logging.getLogger(__name__)

_WAS_SET = "had another value in training than in its file"
_PASS_IT_AGAIN = (
    "The model is a copy of a module that this process has passed to runner.run, even with stored_code=True. "
    "Restore the code, build the module again, and repeat the call of runner.run before you load it."
)


@dataclass
class _ChecksSinceTraining:
    """What the checks for changes have found so far.

    It depends on how the model was used, so it is left out of the id of a run whose module holds this model.
    """

    unversioned: Unversioned
    reader: CodeReader = field(default_factory=CodeReader)
    project_code: CodeSnapshot | None = None
    late_imports: LateImports = field(default_factory=LateImports)
    has_warned: bool = False

    def __getstate__(self) -> dict[str, Any]:
        """A reader may hold compiled code, which cannot be pickled."""
        return vars(self) | {"reader": CodeReader()}


class ModelCode:
    """`names` are the dotted names in the model's description. `path` is its run or its export."""

    def __init__(self, path: Path, names: Sequence[str], origin: Origin | None, use_stored: bool) -> None:
        self.path, self.names = path, names
        self._recorded = origin.fingerprints if origin else None
        self._earlier_code, self._later_edits = (origin.earlier_code, origin.later_edits) if origin else (None, "")
        if use_stored and not path.is_dir():
            raise UsageError(
                f"--stored-code: {path} is an export, which has no stored code. "
                "Give the directory of its run, or leave the flag out."
            )
        self._stored = StoredModules(RunDirectory(path)) if use_stored else None
        # objects/content.py skips this attribute by its name.
        self._checks_since_training = _ChecksSinceTraining(Unversioned(path, origin))

    @property
    def unversioned(self) -> Unversioned:
        return self._checks_since_training.unversioned

    @property
    def has_changes(self) -> bool:
        """Whether the user has been warned that the code, or a file that it uses, is not as in training."""
        return self._checks_since_training.has_warned or self.unversioned.has_changes

    def note_change(self) -> None:
        self._checks_since_training.has_warned = True

    @property
    def recorded(self) -> Fingerprints | None:
        return self._recorded

    def warn_of_changes(self, *, unimported: Sequence[str], passed: Mapping[str, Any] | None = None) -> None:
        """Nothing is imported for this. A name's module that is gone needs a warning only if it is `unimported`.

        Any other is either about to fail with an error of its own, or not needed. `passed` is the model's node, if
        the model is about to be copied from an object of this process.
        """
        if not self.names:
            return
        if self._recorded is None:
            if self.path.is_dir():  # No export of release 1 has such a record.
                log.warning("%s has lost its fingerprints.json, so a change to the code cannot be seen.", self.path)
            return
        for change in self._recorded.changes:
            if change["kind"] in CODE_KINDS:
                what = f"it was resumed at step {change['step']} although {change['what']}"
                earlier = RunDirectory(self.path).code_until(change["step"])
                has_other_files = change["kind"] == "code" and earlier.is_dir()
                where = f" The code of the steps before is in {earlier}, which is never executed." * has_other_files
                log.warning("No single version of the code trained %s: %s.%s", self.path, what, where)
        for name in sorted(self._recorded.settings) if self._stored else ():
            log.warning("The stored code is not quite what trained %s: %s %s.", self.path, name, _WAS_SET)
        if self._stored and self._earlier_code:
            log.warning(
                "The stored code is not what trained this step of %s: %s. If the model uses that, take its files "
                "from %s into the project, and leave out --stored-code.",
                *(self.path, self._later_edits, self._earlier_code),
            )
        if self._stored:
            with _outside_runs():
                self._checks_since_training.late_imports.not_stored = self._stored.other_project_modules()
        changes = self._changes(self._recorded, unimported) if passed or not self._stored else []
        if passed and not changes:
            then = self._recorded.syntax or {}
            differing = changed_in_both(then, code_of_architecture(passed, then))
            changes = [Change("code", name) for name in sorted(differing)]
        if changes:
            self.note_change()
            advice = _PASS_IT_AGAIN if passed else self._advice()
            log.warning("The code is not what trained %s: %s. %s", self.path, list_first_few(changes), advice)

    def warn_of_inexact_copy(self) -> None:
        """Call this while `running`, since it executes the stored script."""
        if not self._stored or not self._recorded or self._earlier_code:
            return
        if names := self._stored.inexact_definitions(self._names_in_main(), self._recorded):
            self.note_change()
            log.warning(
                "The stored code may not be what trained %s: in the script or notebook, %s had other members or "
                "defaults. If the model uses those, call runner.load from there, with the code as it was.",
                *(self.path, list_first_few(names)),
            )

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """All of the model's code must run in this block, since even a forward pass may import a module."""
        late_imports = self._checks_since_training.late_imports
        late_imports.forget_imported()
        try:
            folder = self.path if self.path.is_dir() else self.path.parent
            with (
                not_importing_from_runs(),
                self._stored or contextlib.nullcontext(),
                output_dir.set_to(folder),
                self.unversioned.warning_of_changed_files(self._running_code),
                offering_architectures((self._recorded and self._recorded.syntax) or {}),
            ):
                yield
        except NameError as error:
            is_recorded = self._recorded and f"__main__.{error.name}" in (self._recorded.syntax or ())
            if self._stored and (is_recorded or self._stored.lacks(str(error.name))):
                raise UsageError(
                    f"--stored-code: the model uses the global {error.name!r} of the script or notebook that trained "
                    "it, which could not be stored. Call runner.load from there, or move the model into a module."
                ) from error
            raise
        except FileNotFoundError as error:
            if self._stored and Path(str(error.filename)).is_relative_to(RunDirectory(self.path).code.resolve()):
                raise UsageError(
                    f"--stored-code: the code reads {error.filename}, but a run stores only Python files. "
                    "Copy that file there from the project, as it was in training."
                ) from error
            raise
        except (ImportError, UsageError) as error:
            cause = error if isinstance(error, ImportError) else error.__cause__
            recorded = {module_of(label).partition(".")[0] for label in self._recorded.code} if self._recorded else ()
            is_gone = isinstance(cause, ImportError) and str(cause.name).partition(".")[0] in recorded
            if is_gone and self._stored:
                advice = "With --stored-code, a package has only what the run stored. Put a new module outside it."
                raise UsageError(f"{str(error).rstrip()}\n{advice}") from error
            if is_gone or ("__main__ has no" in str(error) and "--stored-code" not in str(error)):
                raise self.with_advice(str(error)) from error
            raise
        finally:
            if late_imports.warn_of_imported(self.path):
                self.note_change()

    def watch_of(self, file: Path) -> OpenWatch:
        """A watch that only tells whether the code `has_read` this file."""
        return OpenWatch(self._running_code(), known=[str(file)], only=())

    def attach_to(self, module: nn.Module) -> None:
        """Let a module that is called directly, outside `running`, import from the stored code too."""
        if stored := self._stored:
            module.register_forward_pre_hook(lambda *_: stored.__enter__(), prepend=True)
            module.register_forward_hook(lambda *_: stored.__exit__(), always_call=True)

    def with_advice(self, problem: str) -> UsageError:
        """An error that other code may have caused."""
        may_help = self.names and not self._stored and NOT_STORED not in problem
        return UsageError(f"{problem.rstrip()}\n{self._advice()}" if may_help else problem)

    def _names_in_main(self) -> list[str]:
        return [name.split(".")[1] for name in self.names if name.startswith("__main__.")]

    def _running_code(self) -> CodeSnapshot:
        return self._stored.snapshot() if self._stored else self._project_code()

    def _project_code(self) -> CodeSnapshot:
        checks, late_files = self._checks_since_training, self._recorded.late_files if self._recorded else ()
        if checks.project_code is None:
            with _outside_runs():
                checks.project_code = checks.reader.snapshot([*self.names, *map(module_of, late_files)])
        return checks.project_code

    def _changes(self, recorded: Fingerprints, unimported: Sequence[str]) -> list[Change]:
        """Only in the files that the model leads to. A run has also recorded its callbacks, say."""
        code = self._project_code()
        with _outside_runs():
            changes, files = code_changes(recorded, code), with_late_files(recorded, code).files
        self._checks_since_training.late_imports.await_unchanged(files, recorded.syntax or recorded.code)
        used = {*code.hashes, *code.extra_hashes, *recorded.late_files, *([MAIN_FILE] if code.main_hashes else [])}
        used |= {name.removesuffix(DETAILS) for name in code.extra_hashes}
        # An import statement may be in a `try` block, and then fails in silence.
        names = [*unimported, *(name for file in code.files.values() for name in file.imports)]
        modules = {part for name in names for part in (name, name.rpartition(".")[0])}
        gone = [change for change in changes if change.is_missing and module_of(change.name) in modules]
        edited = [change for change in changes if not change.is_missing and change.name in used]
        in_use = tuple(f"{module_of(label)}." for label in code.files)
        unset = sorted(recorded.settings.keys() - used)
        edited += [Change("code", name, _WAS_SET) for name in unset if name.startswith(in_use)]
        locator = self._checks_since_training.reader.locator
        return edited + [change for change in gone if not locator.is_installed(module_of(change.name))]

    def _advice(self) -> str:
        if not self.path.is_dir():
            return "An export has no stored code. Restore the code that trained it, or use its run with --stored-code."
        if self._earlier_code:
            return f"For that step, take the model's files from {self._earlier_code} into the project."
        run = RunDirectory(self.path)
        sources = read_stored_code(run)
        lacks_definition = any(is_left_out(name, sources.get(MAIN_FILE)) for name in self._names_in_main())
        if sources and None not in sources.values() and not lacks_definition:
            return f"To use the copy in {run.code}, add --stored-code, or stored_code=True in Python."
        return "Restore the code that trained it: the run has no intact copy for --stored-code."


@contextlib.contextmanager
def _outside_runs() -> Iterator[None]:
    """Modules are looked for in the working directory first, but none is imported from a run."""
    with not_importing_from_runs(), contextlib.chdir(os.sep) if is_in_a_run(os.curdir) else contextlib.nullcontext():
        yield
