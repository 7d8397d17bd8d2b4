"""Warning of what a run's provenance shows, when the run is resumed or its result is printed. This needs no torch."""

import itertools
import math
from typing import Any

from runner.errors import list_first_few
from runner.hazards.fetched_files import FETCHED_KEY, warn_if_fetched_changed
from runner.hazards.first_rows import resume_with_other_rows, warn_if_rows_differ
from runner.hazards.mixed_source import MIXED_SOURCE_KEY, warn_if_source_was_mixed
from runner.hazards.model_files import warn_if_resumed_with_other_files
from runner.hazards.moved_rows import MOVED_ROWS_KEY, warn_if_rows_had_moved
from runner.hazards.opened_files import changed_files, warn_if_changed
from runner.hazards.stale_caches import STALE_CACHES_KEY, warn_if_caches_were_stale
from runner.hazards.stale_nodes import warn_if_nodes_differed
from runner.hazards.unnamed_code import warn_if_edited
from runner.rundir.directory import RunDirectory
from runner.rundir.fingerprints import Fingerprints
from runner.rundir.provenance import last_recorded, read_attempts
from runner.rundir.version import changed_in_both

_UNVERSIONED_KEYS = ("opened_files", "unnamed_code")


def warn_of_history(run: RunDirectory, *, has_read_source: bool = False) -> None:
    """An attempt that `has_read_source` has just given the warnings about its `init.source` itself."""
    all_attempts = read_attempts(run)
    if not has_read_source:
        warn_if_rows_had_moved(run, all_attempts)
        warn_if_source_was_mixed("its source", last_recorded(all_attempts, MIXED_SOURCE_KEY))
    attempts = _lasting(all_attempts)
    warn_if_edited(run, attempts)
    changed, fetched = changed_files(attempts), _listed(attempts, FETCHED_KEY)
    warn_if_changed(run, [path for path in changed if path not in fetched])
    warn_if_fetched_changed(run, [path for path in changed if path in fetched])
    warn_if_caches_were_stale(run, _listed(attempts, STALE_CACHES_KEY))
    warn_if_resumed_with_other_files(run, _listed(attempts, "changed_model_files"))
    warn_if_nodes_differed(run, _listed(attempts, "node_differences"))
    fingerprints = Fingerprints.read(run) if len(attempts) > 1 else None
    # A run that was resumed across a change of its code or data has a warning of its own.
    if fingerprints and not fingerprints.changes:
        warn_if_rows_differ(run, attempts)


def recorded_doubts(attempts: list[dict[str, Any]]) -> list[str]:
    """In short, those warnings of `warn_of_history` that hold whatever the project's files are now."""
    has_moved_rows = bool(last_recorded(attempts, MOVED_ROWS_KEY))
    return ["init.source may have trained on validation or test rows"] * has_moved_rows + doubts_of_steps(attempts)


def doubts_of_steps(attempts: list[dict[str, Any]], until: float = math.inf) -> list[str]:
    """Why a run's steps up to `until` may belong to no single version, apart from the changes in its fingerprints."""
    lasting = _lasting(attempts, until)
    has_other_rows = resume_with_other_rows(lasting)
    others = sorted({name for pair in itertools.pairwise(lasting) for name in _unversioned_changes(*pair)})
    doubts = {
        "the steps taken from init.source span a change": last_recorded(attempts, MIXED_SOURCE_KEY),
        "a file of the model or the loss changed before a resume": _listed(lasting, "changed_model_files"),
        "the nodes had other code or data than rank 0": _listed(lasting, "node_differences"),
        "the dataset may have read a cache of earlier data": _listed(lasting, STALE_CACHES_KEY),
        "the dataset gave other rows after a resume": has_other_rows,
        f"{list_first_few(others)} changed before a resume": others and not has_other_rows,
    }
    return [doubt for doubt, holds in doubts.items() if holds]


def changed_opened_files(run: RunDirectory) -> list[str]:
    """The files that the user's code opened by itself for this run, and that have other content now."""
    return changed_files(_lasting_attempts(run))


def unversioned_hashes(run: RunDirectory) -> dict[str, str]:
    """Those of the files that the run's code opened by itself, and of the code that its config does not lead to."""
    return _hashes(_lasting_attempts(run), *_UNVERSIONED_KEYS)


def unversioned_inputs(attempts: list[dict[str, Any]]) -> dict[str, str]:
    """As `unversioned_hashes`, without the callbacks' own files."""
    lasting = _lasting(attempts)
    hashes, of_callbacks = _hashes(lasting, *_input_keys(*lasting)), _listed(lasting, "callback_files")
    return {name: value for name, value in hashes.items() if name not in of_callbacks}


def hashes_at_step(attempts: list[dict[str, Any]], key: str, step: float) -> dict[str, str]:
    """The `opened_files` or the `unnamed_code` that trained this step."""
    return _hashes(_lasting(attempts, step), key)


def read_changed_model_files(run: RunDirectory) -> list[str]:
    """The files of its model and loss that had other content when the run was resumed."""
    return _listed(_lasting_attempts(run), "changed_model_files")


def read_fetched_files(run: RunDirectory) -> list[str]:
    return _listed(_lasting_attempts(run), FETCHED_KEY)


def read_stale_caches(run: RunDirectory) -> list[str]:
    """The files that its dataset may have read in the place of data that had changed."""
    return _listed(_lasting_attempts(run), STALE_CACHES_KEY)


def read_node_differences(run: RunDirectory) -> list[str]:
    """What the other nodes that trained this run had otherwise than rank 0."""
    return _listed(_lasting_attempts(run), "node_differences")


def _unversioned_changes(before: dict[str, Any], after: dict[str, Any]) -> set[str]:
    """The opened files and the unnamed code that differ between two attempts, apart from the callbacks' own files."""
    keys = _input_keys(after)
    changed = changed_in_both(_hashes([before], *keys), _hashes([after], *keys))
    return changed.difference(_listed([before, after], "callback_files"))


def _input_keys(*attempts: dict[str, Any]) -> tuple[str, ...]:
    """An older run has not recorded which of its opened files are the callbacks', so none of them counts."""
    return _UNVERSIONED_KEYS if any("callback_files" in attempt for attempt in attempts) else ("unnamed_code",)


def _hashes(attempts: list[dict[str, Any]], *keys: str) -> dict[str, str]:
    """Each name's last hash under any of these keys."""
    records = (attempt.get(key) for attempt in attempts for key in keys)
    return {name: value for record in records if isinstance(record, dict) for name, value in record.items()}


def _listed(attempts: list[dict[str, Any]], key: str) -> list[str]:
    """The names that any of these attempts lists under `key`, each once."""
    return [*dict.fromkeys(name for attempt in attempts for name in _names(attempt.get(key)))]


def _names(recorded: Any) -> list[str]:
    return list(map(str, recorded)) if isinstance(recorded, list) else []


def _lasting_attempts(run: RunDirectory) -> list[dict[str, Any]]:
    return _lasting(read_attempts(run))


def _lasting(attempts: list[dict[str, Any]], until: float = math.inf) -> list[dict[str, Any]]:
    """The attempts that made the run's state at step `until`. One whose steps were all trained again is left out."""
    kept: list[dict[str, Any]] = []
    for attempt in reversed(attempts):
        if isinstance(attempt.get("step"), int) and (not kept or attempt["step"] < kept[-1]["step"]):
            kept.append(attempt)
    return [attempt for attempt in reversed(kept) if attempt["step"] < until or attempt is kept[-1]]
