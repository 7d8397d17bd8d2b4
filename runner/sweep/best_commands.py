"""The commands below a leaderboard, which run its best config again and predict with it."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from runner.objects.nodes import passed_keys, rerun_command
from runner.overrides import persistent_overrides, shell_command
from runner.rundir.directory import RunDirectory
from runner.rundir.identity import canonical
from runner.rundir.provenance import last_recorded, read_attempts
from runner.sweep.entries import Entry
from runner.sweep.version_columns import HASH_COLUMNS, UNKNOWN


def commands_for(best: Entry, row: dict[str, Any], entries: Sequence[Entry], all_rows: list[dict[str, Any]]) -> str:
    """A command names a config and no version, so with several versions it says which one the score is of.

    `row` holds the best run's hyperparameters and versions, and `all_rows` those of all the `entries`.
    """
    rerun = [*best.config_flags, *persistent_overrides(best.overrides or [])]
    is_edited = _has_newer_files(best) or any(_files_differ(best, other) for other in entries)
    # Only ./conf is checked for edits, so a run whose files a flag has chosen is given its own config too.
    takes_flags = not passed_keys(best.hparams)  # `runner.run` takes none.
    if best.overrides is None or ((best.config_flags or is_edited) and takes_flags):
        rerun = _stored_config_arguments(best)
    predict = ["predict", best.location, "FILE", "--out", "predictions.csv"]
    own = {key: row[key] for key in HASH_COLUMNS if row.get(key)}
    alike = [other for other in all_rows if all(other[key] == row[key] for key in row.keys() - {"key_order"})]
    rivals = dict.fromkeys(own, all_rows) | {"key_order": alike}  # Other configs may well have another order.
    differing = [key for key in own if any(other[key] not in ("", own[key]) for other in rivals[key])]
    note, copy = "", RunDirectory(best.path).code
    if differing or not best.version.is_comparable:
        # Under `auto`, it could be refused, or print another version's result.
        rerun = [*(argument for argument in rerun if argument != "run.resume=auto"), "run.resume=fork"]
        known = " and ".join(f"{key} {value}" for key, value in own.items() if value != UNKNOWN)
        whose = known if best.version.is_comparable else "no single known version of the code and data"
        note = f"\nThat uses the code and data as they are now. The best score belongs to {whose}."
        has_other_code = "code_version" in (differing if best.version.is_comparable else own)
        if has_other_code and copy.is_dir():
            predict.append("--stored-code")
    use = f"runner.load({best.location!r})" if "model" in passed_keys(best.hparams) else shell_command(predict)
    if best.has_sources_best:  # Any config that does no better than the source has this score, so none is the best.
        return f"Predict with the best weights:\n  {use}"
    return f"Run the best config:\n  {rerun_command(rerun, best.hparams)}{note}\nPredict with it:\n  {use}"


def _stored_config_arguments(entry: Entry) -> list[str]:
    """A run's config.yaml also has the options of its last attempt, which could restart or pause it again."""
    options = (RunDirectory(entry.path).read_config_fast() or {}).get("run") or {}
    resets = ["run.resume=auto"] if options.get("resume") in ("restart", "force") else []
    resets += [f"run.{key}=null" for key in ("pause_at", "max_time") if options.get(key) is not None]
    return ["--config-path", str(entry.path.resolve()), "--config-name", "config", *resets]


def _has_newer_files(entry: Entry) -> bool:
    """Whether a file in ./conf that the run may have been composed from has been saved since it was last composed.

    Those are the files at the top, those of its options, and any that one of these names, as in a defaults list.
    """
    options = [Path("conf", group.partition("@")[0], f"{option}.yaml") for group, option in entry.choices.items()]
    used = [file for file in (*Path("conf").glob("*.yaml"), *options) if file.is_file()]
    words = {word for file in used for word in re.findall(r"[\w-]+", file.read_text("utf-8", "replace"))}
    used += [file for file in Path("conf").rglob("*.yaml") if file.stem in words and file.is_file()]
    if not (provenance := RunDirectory(entry.path).provenance).exists():
        return False
    times = provenance.stat().st_mtime, last_recorded(read_attempts(entry.path)[-1:], "composed_at")
    composed = min(time for time in times if isinstance(time, float))  # An older run has no record of it.
    return any(file.stat().st_mtime > composed for file in used)


def _files_differ(one: Entry, other: Entry) -> bool:
    """Whether a config file was edited between two runs: the same overrides gave them different values."""
    if one.overrides is None or other.overrides is None or not other.hparams:
        return False
    is_same_command = sorted(persistent_overrides(one.overrides)) == sorted(persistent_overrides(other.overrides))
    return is_same_command and canonical(one.hparams) != canonical(other.hparams)
