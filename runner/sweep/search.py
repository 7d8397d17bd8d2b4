"""Hyperparameter search: a plan that chooses each trial from the stored outcomes of the earlier ones."""

import itertools
import logging
import statistics
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any

from runner.errors import UsageError, list_first_few
from runner.rundir.directory import RunDirectory, same_command
from runner.rundir.fingerprints import Fingerprints, digest
from runner.rundir.identity import run_id
from runner.rundir.lock import is_locked
from runner.rundir.version import Version, differences
from runner.sweep.halving import FollowFirstRun, SuccessiveHalving, cost, has_lost, is_pruned, pruned_at_step
from runner.sweep.mirrored_study import MirroredStudy
from runner.sweep.plans import Plan, RunOperations, combinations, label
from runner.sweep.space import Space, propose, space_size
from runner.sweep.study import Study, Trials
from runner.sweep.study_version import (
    changed_late_files,
    changed_since_scored,
    has_scores,
    new_late_files,
    recorded_before,
    summarize,
)
from runner.sweep.trials import Outcome, Result, Trial
from runner.typed import Count, Rule

log = logging.getLogger(__name__)

_FORK = "With run.resume=fork, the same command searches the present version afresh."

Fraction = Annotated[float, Rule("above 0 and below 1", lambda fraction: 0 < fraction < 1)]


@dataclass(frozen=True)
class SearchOptions:
    n_trials: Count
    seed: int
    prune_at: list[Fraction]
    keep: Fraction
    mean_over: list[str] | str | None = None


class Search(Plan):
    """The study has an entry for each point of the space that is tried, and the sweep a trial for each of its repeats.

    The repeats are the combinations of the `averaged` keys' values, such as seeds. Without those, a point has one.
    """

    def __init__(
        self, runs: RunOperations, space: Space, averaged: Mapping[str, Sequence[str]], options: SearchOptions
    ) -> None:
        super().__init__(runs)
        self.space, self.options, self.points = space, options, int(min(options.n_trials, space_size(space)))
        self.repeats = combinations(averaged)
        self.size = self.points * len(self.repeats)
        if self.points < options.n_trials:
            log.info("The search will end early: its %d trials are all that there are to try.", self.size)
        if averaged:
            keys = " and ".join(averaged)
            log.info(
                "Each of %d points is scored by the mean of %d trials, over %s.", self.points, len(self.repeats), keys
            )
        self._paused = False
        self._data: dict[str, Any] = {}
        """The fingerprint of each path, as the first trial to train on it had it."""
        # These example points cover every choice of every key. They are dry-run, and hashed into the study's id.
        first = {key: dim.examples()[0] for key, dim in space.items()}
        points = [first, *(first | {key: value} for key, dim in space.items() for value in dim.examples()[1:])]
        examples = self._make_trials(
            [*(point | self.repeats[0] for point in points), *(first | repeat for repeat in self.repeats[1:])]
        )
        monitors = {(trial.job.config.train.monitor, trial.job.config.train.monitor_mode) for trial in examples}
        if len(monitors) > 1 or not examples[0].job.config.train.monitor:
            raise UsageError("train.monitor: a search needs one metric by which to compare all of its trials.")
        metadata = {
            "space": {key: asdict(dim) for key, dim in space.items()},
            "examples": sorted(run_id(trial.job.raw) for trial in examples),
            "options": {"seed": options.seed, "prune_at": options.prune_at, "keep": options.keep},
            **({"mean_over": averaged} if averaged else {}),
        }
        versions = [self.runs.version(trial.job) for trial in examples]
        self._version, self._resume = summarize(versions), examples[0].job.config.run.resume
        self._code = versions[0].code
        self.study = self._find_study(examples, versions, metadata)
        restart = self._resume == "restart"
        self._had_old_study = restart and self.study.exists()
        stored = [] if restart else self.study.trials()
        self._has_own_version = "versions" in self.study.metadata or any(map(has_scores, stored))
        """Whether the study is tied to a version. If not, its killed trial resumes across an edit, as a run does."""
        self._changed = changed_since_scored(stored, self._version, self._code)
        if self._changed:
            changed = list_first_few(self._changed)
            log.warning("%s has changed since the trials that steer this search were scored. %s", changed, _FORK)
        ended = [trial for trial in stored[: self.points] if trial["state"] != "open"]
        self.remaining = (self.points - len(ended)) * len(self.repeats)
        if self.remaining:
            self._dry_run(examples)
            # A dataset may just have downloaded its files, or written a cache among them.
            self._version = summarize([self.runs.version(trial.job) for trial in examples])
        if restart:
            self.study.restart()
        log.info("The search is kept in %s.", self.study)

    def __iter__(self) -> Iterator[Trial | Outcome]:
        for number in range(self.size):
            point, repeat = divmod(number, len(self.repeats))
            if self._paused:  # What comes next depends on how that trial ends.
                log.info("The search pauses with its trial. Run %s to continue.", same_command(self._resume))
                self.warn_of_partial_restart(range(number))
                return
            if (values := self._values(point)) is None:
                log.info("The search ends after %d trials, as it finds no values that it has not tried.", number)
                return
            if repeat and is_pruned(self.study.trials()[point]):
                continue
            values |= self.repeats[repeat]
            try:
                trial = self._make_trial(number, values)
            except UsageError as error:  # The values are each valid, but their combination is not.
                yield Outcome(number, label(values), None, error=str(error.__cause__), values=values)
            else:
                self._fork_if_other_version_has_run(trial, point, repeat)
                run = Path(trial.directory).name
                halving = SuccessiveHalving(self.study, point, self.options.prune_at, self.options.keep, run)
                trial.callbacks = [FollowFirstRun(self.study, point) if repeat else halving]
                yield trial

    def _fork_if_other_version_has_run(self, trial: Trial, point: int, repeat: int) -> None:
        """The study of another version may have tried these values first, and so have taken the run's directory.

        A trial forks only if it has no score yet, and if all the scores in the study are of the present version.
        """
        is_taken = not trial.was_new and not is_locked(RunDirectory(trial.directory))
        if self._resume != "auto" or not self._has_own_version or not is_taken:
            return
        trials = self.study.trials()
        endings = trials[point].get("repeats")
        is_scored = endings and endings[repeat] if repeat else has_scores(trials[point])
        if not is_scored and not changed_since_scored(trials, self._version, self._code):
            trial.job = trial.job.with_run_options(resume="fork")
            trial.directory = str(self.runs.directory(trial.job))

    def keeps_old_runs(self, begun: Container[int]) -> bool:
        return self._had_old_study and self.size - 1 not in begun

    def skip_if_done(self, trial: Trial) -> Trial | Outcome:
        found = super().skip_if_done(trial)
        if isinstance(found, Trial) and (result := RunDirectory(trial.directory).read_result()):
            stored = self.study.trials()[trial.number // len(self.repeats)]
            # A pruned run that was deleted is trained again, and may have stopped before its rung.
            is_pruned_run = stored["state"] == "pruned" and result["step"] >= pruned_at_step(stored)
            # A process that has just pruned the trial releases the run before it records that in the study.
            if is_pruned_run or (has_lost(stored) and result.get("reason") == "pruned"):
                self._warn_if_pruned_on_other_version(trial)
                return trial.outcome(result=result | {"reason": "pruned"})
        if isinstance(found, Trial):
            self._warn_if_data_has_changed(trial)
        return found

    def _warn_if_pruned_on_other_version(self, trial: Trial) -> None:
        """A pruned run is neither finished nor resumed, so nothing else compares it with the present code and data."""
        run = RunDirectory(trial.directory)
        changes = self.runs.version(trial.job).changes_since(run, stored) if (stored := Fingerprints.read(run)) else []
        if not self._changed and (changes := [change for change in changes if not change.is_missing]):
            log.warning(
                "Trials of this search were pruned under another version: %s. %s", list_first_few(changes), _FORK
            )

    def _warn_if_data_has_changed(self, trial: Trial) -> None:
        """A new file does not count, since a dataset may write a cache of its own beside its data."""
        now = {path: value for path, value in self.runs.version(trial.job).data.items() if value is not None}
        first = {path: self._data.setdefault(path, value) for path, value in now.items()}
        if changes := [change for change in differences("data", first, now) if change.how != "is new"]:
            log.warning(
                "%s during the search, which now compares scores on other data. %s", list_first_few(changes), _FORK
            )

    def record_outcome(self, outcome: Outcome) -> None:
        point, repeat = divmod(outcome.number, len(self.repeats))
        trials = self.study.trials()
        stored, result = trials[point], outcome.result
        if stored["state"] in ("finished", "pruned"):
            return  # Even if a pruned run was finished later, keep the outcome from which later trials were chosen.
        if result and not result["monitor"]:
            raise UsageError("data.split.val: a search compares its trials on validation rows, and there are none.")
        is_paused = result and result["status"] == "paused" and result["reason"] != "pruned"
        if result and outcome.directory and (has_scores(stored) or not is_paused):
            self._record_late_files(trials, point, RunDirectory(outcome.directory))
        if is_paused:
            self._paused = True
            return
        state = "failed" if not result else "finished" if result["status"] == "finished" else "pruned"
        trial_cost = cost(result["metrics"].get(result["monitor"]), result["monitor_mode"]) if result else None
        ending = {"state": state, "cost": trial_cost, "run": Path(outcome.directory or "").name}
        if len(self.repeats) > 1:
            self._record_repeat(point, repeat, ending, result)
        elif state != stored["state"]:
            self.study.update(lambda trials: trials[point].update(ending))

    def _record_late_files(self, trials: Trials, point: int, run: RunDirectory) -> None:
        """Only a run finds the modules that are imported by name, so they are no part of `self._version`."""
        if new := new_late_files(trials, Fingerprints.read_or_empty(run)):
            if edited := [name for name in recorded_before(trials, new) if name not in self._changed]:
                names = list_first_few(edited)
                log.warning(
                    "%s has changed during the search, which now compares scores of other code. %s", names, _FORK
                )
            self.study.update(lambda trials: trials[point].setdefault("late_files", []).extend(new))

    def _record_repeat(self, point: int, repeat: int, ending: dict[str, Any], result: Result | None) -> None:
        """A point is pruned with its first run, fails with any, and has the mean as its cost once all have finished."""

        def record(trials: Trials) -> dict[str, Any] | None:
            stored = trials[point]
            if stored["state"] in ("finished", "pruned"):
                return None  # Another process has just recorded it.
            endings = stored.setdefault("repeats", [None] * len(self.repeats))
            endings[repeat] = ending
            states, costs = ([ended and ended[key] for ended in endings] for key in ("state", "cost"))
            if endings[0]:
                stored["run"] = endings[0]["run"]
            if states[0] == "pruned":
                stored |= endings[0]
            elif set(states) == {"finished"}:
                stored |= {"state": "finished", "cost": None if None in costs else statistics.fmean(costs)}
            else:
                stored["state"] = "failed" if "failed" in states else "open"
            return stored

        stored = self.study.update(record)
        if result and stored and stored["state"] == "finished" and stored["cost"] is not None:
            mean = cost(stored["cost"], result["monitor_mode"])  # Turning a cost again gives the score back.
            log.info("%s: mean %s %.4g", label(stored["values"]), result["monitor"], mean)

    def _find_study(self, examples: list[Trial], versions: list[Version], metadata: dict[str, Any]) -> Study:
        """Scores of other code or data must not steer this search, so a study forks as a run does."""
        root = Path(examples[0].directory).parent

        def study(identity: dict[str, Any]) -> Study:
            path = root / f".sweeps/search-{run_id(identity)}/study.json"
            mirror = examples[0].job.config.run.mirror
            return MirroredStudy(path, identity, mirror) if mirror else Study(path, identity)

        def is_kept(run: str) -> bool:
            return (root / run).is_dir() or self.runs.records(examples[0].job, RunDirectory(root / run)).path.is_dir()

        hashes = {digest([version.code.hashes, version.data, _inputs_in_id(version)]) for version in versions}
        first, forked = study(metadata), metadata | {"versions": sorted(hashes)}
        # Versions that have the same hashes, such as those that differ in a late file, are numbered.
        for number in itertools.count():
            if not (fork := study(forked | ({"number": number} if number else {}))).exists():
                break
            scored = [{"run": trial.get("judged_run")} | trial for trial in fork.trials()]
            kept = (trial for trial in scored if trial["run"] and is_kept(trial["run"]))
            if all(map(self._has_same_run, kept)) and not changed_late_files(scored, self._code):
                return fork
        if self._resume != "fork":
            return first
        is_same = not changed_since_scored(trials := first.trials(), self._version, self._code)
        if any(trial.get("run") for trial in trials):
            # Another version may have taken the directory of a trial that was killed before it saved anything. Its
            # `version` is trusted then. That lacks late files, so a trial that has ended must vouch for those.
            trials = [trial for trial in trials if trial.get("run") or trial.get("version") != self._version]
        return first if is_same and all(map(self._has_same_run, trials)) else fork

    def _has_same_run(self, stored: dict[str, Any]) -> bool:
        """Whether a stored trial's values still lead to the run that its scores came from."""
        try:
            trial = self._make_trial(0, stored["values"] | self.repeats[0])
        except UsageError:
            return True
        if not stored.get("run") and (not stored["rungs"] or Path(trial.directory).is_dir()):
            return True  # It has not ended, so it has no `run` to compare, and its directory may be a fork.
        return RunDirectory(trial.directory).id == RunDirectory(stored.get("run") or run_id(trial.job.raw)).id

    def _values(self, number: int) -> dict[str, str] | None:
        """A point's values from the study. A new proposal is stored first, so a rerun gets the same one."""

        def needs_update(trials: Trials) -> bool:
            """Whether the trial is yet to be proposed, or has no score and so is to take the present version."""
            if number >= len(trials):
                return True
            return not has_scores(trials[number]) and trials[number].get("version", {}) != self._version

        def add(trials: Trials) -> Trials:
            if number == len(trials) and (values := propose(self.space, trials, self.options.seed)):
                trials.append({"values": values, "state": "open", "cost": None, "rungs": {}})
            if number < len(trials) and needs_update(trials):
                trials[number]["version"] = self._version
            return trials

        if needs_update(trials := self.study.trials()):
            trials = self.study.update(add)
        return {key: trials[number]["values"][key] for key in self.space} if number < len(trials) else None


def _inputs_in_id(version: Version) -> dict[str, Any]:
    """Stored studies got their ids without the hash of a weights file in a mirrored run."""
    return {key: item for key, item in version.inputs.items() if not item.get("in_mirror")}
