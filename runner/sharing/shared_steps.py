"""An attempt's part in sharing: finding a donor, a run that has taken the same first steps, and reading its state."""

import functools
import json
import logging
from dataclasses import dataclass
from typing import Any

from runner.config import Job
from runner.data.schema import FittedData
from runner.errors import RunError
from runner.rundir.directory import RunDirectory
from runner.rundir.fingerprints import Fingerprints
from runner.rundir.version import late_files_now
from runner.sharing import donors
from runner.sharing.eligibility import course_of, family_of
from runner.sharing.setting import UNNAMED_CODE, initial_model, setting_of
from runner.state.checkpoints import read_checkpoint
from runner.state.manifest import DamagedCheckpoint
from runner.task import Batch
from runner.train.parallel import ParallelStrategy
from runner.train.runner import Runner

log = logging.getLogger(__name__)

_INITIAL, _MONITOR = "initial model", "init.source's monitor"
"""The parts of a setting that only a run's first attempt can know."""


@dataclass(frozen=True)
class SharedSteps:
    """Another run's first steps, as this run's own."""

    donor: str
    state: dict[str, Any]
    history: list[dict[str, Any]]


class Sharing:
    """Every rank has one. Only rank 0 may call `find`, before any state is loaded, and then `record`."""

    def __init__(
        self,
        job: Job,
        directory: RunDirectory,
        runner: Runner,
        data: FittedData,
        example: Batch,
        numerics: dict[str, Any],
        parallel: ParallelStrategy,
        unnamed_code: dict[str, str] | None,
        source_monitor: list[Any] | None,
    ) -> None:
        """`source_monitor` is the metric and the mode of `init.source`, if they are not this run's."""
        self._source_monitor = source_monitor
        self.job, self.directory, self.runner, self.parallel = job, directory, runner, parallel
        self.course = course_of(job, runner.progress, runner.scheduler, runner.callbacks.objects)
        self._setting = functools.partial(setting_of, job, runner, data, example, numerics, unnamed_code)
        self._record: dict[str, Any] | None = None

    def find(self, start: int, checkpoint: dict[str, Any] | None) -> SharedSteps | None:
        """The latest step after `start` that another run has saved, and that this one reaches with the same bits."""
        job, sweep = self.job, self.job.branch_plan
        self._record = own = self._own_record(resumes=checkpoint is not None)
        has_ended = checkpoint and checkpoint["progress"]["ended"]
        if own is None or has_ended or (job.config.run.resume == "restart" and not sweep):
            return None
        assert job.code is not None
        version, passed_over = job.version(), []
        for offer in donors.offers(job, self.course, self.directory):
            record = donors.record_of(offer.run)
            if offer.step <= start or (sweep and sweep.restarts and record.get("sweep") != sweep.id):
                continue
            if checkpoint and donors.objection(self.directory, version):
                return None  # A donor is compared with the present version, and this run began with another.
            reason = donors.objection(offer.run, version) or _difference(own["setting"], record["setting"])
            # The record is read again, in case the donor was resumed in some other way meanwhile.
            if not reason and (shared := self._read(offer, checkpoint)) and donors.record_of(offer.run) == record:
                stored = Fingerprints.read(offer.run)
                job.code.late_files |= late_files_now(stored, job.code) if stored else {}
                log.info("%s takes its first %d steps from %s.", self.directory, offer.step, offer.run)
                return shared
            if offer.run.id != self.directory.id:
                unread = "its checkpoint or its history cannot be read" if offer.path else "it has not kept that step"
                passed_over.append((offer.step, offer.run, reason or unread))
        if passed_over and not checkpoint:
            level = logging.WARNING if sweep and sweep.has_donor else logging.INFO  # A worker shows only warnings.
            log.log(level, "The first %d steps of %s are not shared, because %s.", *passed_over[0])
        return None

    def record(self, shared: SharedSteps | None) -> dict[str, Any]:
        """What goes in this attempt's provenance. Call it before that is written."""
        if self._record is None:
            return {}
        donors.register(self.directory, family_of(self.job), self.course)
        taken = {"shared_from": {"run": shared.donor, "step": shared.state["progress"]["step"]}} if shared else {}
        return {donors.RECORD: self._record, **taken}

    def _own_record(self, resumes: bool) -> dict[str, Any] | None:
        """None if this run may not share, or if any of its attempts has differed from its first."""
        if self.course.refusal:
            return None
        if not resumes:
            setting = self._setting() | {_INITIAL: initial_model(self.runner, self.parallel.initial_checksums)}
            if self._source_monitor:  # An older run lacks this, and has kept the best weights that this one drops.
                setting[_MONITOR] = self._source_monitor
            return {"setting": setting, "sweep": self.job.branch_plan and self.job.branch_plan.id}
        before = donors.record_of(self.directory)
        then = before.get("setting") or {}
        now = self._setting() | {key: then.get(key) for key in (_INITIAL, _MONITOR)}
        return None if _difference(now, then) else before

    def _read(self, offer: donors.Offer, checkpoint: dict[str, Any] | None) -> SharedSteps | None:
        """A run that has a `checkpoint` of its own keeps the history up to that."""
        if offer.path is None:
            return None
        try:
            state = read_checkpoint(offer.path, offer.step, lazy=self.parallel.sharded)
            with offer.run.metrics.open("rb") as file:
                text = file.read(size := state["history"]["metrics_size"])
            history = [json.loads(line) for line in text.splitlines()]
        except (DamagedCheckpoint, RunError, OSError, ValueError):
            return None
        if len(text) != size or not text.endswith(state["history"]["last_line"].encode()):
            return None
        ended = state["progress"]["ended"]
        if ended == "completed":  # The end of the donor's budget may have hidden another reason to stop.
            patience = self.job.config.train.patience
            ended = "early_stop" if patience and state["best"]["bad"] >= patience else None
        state |= {"progress": state["progress"] | {"ended": ended}, "history": checkpoint and checkpoint["history"]}
        history = [line for line in history if not checkpoint or line["step"] > checkpoint["progress"]["step"]]
        return SharedSteps(offer.run.path.name, state, history)


def _difference(own: dict[str, Any], other: dict[str, Any]) -> str | None:
    unrecorded = {UNNAMED_CODE} - other.keys()  # An earlier release did not look for that.
    differing = [key for key in own | other if own.get(key) != other.get(key) and key not in unrecorded]
    return f"it differs from this one in its {' and '.join(differing)}" if differing else None
