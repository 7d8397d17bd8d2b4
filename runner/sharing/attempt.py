"""An attempt's part in sharing: taking a donor's state and history, and keeping branch points for other trials."""

import json
import logging
import zlib
from dataclasses import dataclass
from typing import Any

from runner.config import Job
from runner.data.devices import named_tensors
from runner.data.schema import FittedData
from runner.errors import RunError
from runner.rundir.directory import RunDirectory
from runner.rundir.fingerprints import Fingerprints, digest
from runner.rundir.provenance import versions
from runner.rundir.version import Version, late_files_now
from runner.sharing import donors
from runner.sharing.branches import keep_branch
from runner.sharing.eligibility import course_of, family_of
from runner.state.checkpoints import read_checkpoint
from runner.state.manifest import DamagedCheckpoint
from runner.state.tensor_file import as_bytes
from runner.train.runner import Runner

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SharedSteps:
    """Another run's first steps, as this run's own."""

    donor: str
    state: dict[str, Any]
    history: list[dict[str, Any]]


class Sharing:
    """Every rank has one. Only rank 0 may call `find` and `record`."""

    def __init__(
        self, job: Job, directory: RunDirectory, runner: Runner, data: FittedData, numerics: dict[str, Any]
    ) -> None:
        self.job, self.directory, self.runner = job, directory, runner
        self.course = course_of(job, runner.progress, runner.scheduler, runner.callbacks.objects)
        self._data, self._numerics = data, numerics

    def find(self, start: int) -> SharedSteps | None:
        """The latest step after `start` that another run has saved, and that this one reaches with the same bits."""
        job, sweep = self.job, self.job.branching
        if self.course.refusal or (job.config.run.resume == "restart" and not sweep):
            return None
        assert job.code is not None
        version, passed_over = Version(job.raw, job.code, job.config.data.paths()), None
        for offer in donors.offers(job, self.course, self.directory):
            record = donors.record_of(offer.run)
            if offer.step <= start or (sweep and sweep.restarts and record.get("sweep") != sweep.id):
                continue
            reason = donors.objection(offer.run, version) or self._other_setting(record["setting"])
            # The record is read again, in case the donor was resumed in some other way meanwhile.
            if not reason and (shared := self._read(offer)) and donors.record_of(offer.run) == record:
                stored = Fingerprints.read(offer.run)
                job.code.late_files |= late_files_now(stored, job.code) if stored else {}
                log.info("Taking the first %d steps from %s, which are this run's too.", offer.step, offer.run)
                return shared
            if offer.run.id != self.directory.id and not passed_over:
                passed_over = offer, reason or "its checkpoint or its history cannot be read"
        if passed_over:
            offer, reason = passed_over
            level = logging.WARNING if sweep and sweep.has_donor else logging.INFO  # A worker shows only warnings.
            log.log(level, "The first %d steps of %s are not shared, because %s.", offer.step, offer.run, reason)
        return None

    def record(self, resumes: bool, shared: SharedSteps | None) -> dict[str, Any]:
        """What goes in this attempt's provenance. Call it before that is written."""
        if self.course.refusal:
            return {}
        setting, before = self._setting(), donors.record_of(self.directory)
        if resumes and before.get("setting") != setting:
            return {}
        donors.register(self.directory, family_of(self.job), self.course)
        sweep = before.get("sweep") if resumes else self.job.branching and self.job.branching.id
        taken = {"shared_from": {"run": shared.donor, "step": shared.state["progress"]["step"]}} if shared else {}
        return {donors.RECORD: {"setting": setting, "sweep": sweep}, **taken}

    def keep_branch_points(self) -> None:
        points = frozenset(self.job.branching.points if self.job.branching else ())

        def keep(step: int) -> None:
            if step in points:
                keep_branch(self.directory, step)

        self.runner.policy.save_steps = points
        self.runner.checkpointer.after_commit.append(keep)

    def _setting(self) -> dict[str, Any]:
        """All that is outside the id and the fingerprints, and yet may decide a bit of the weights or the history."""
        run, data, validation = self.job.config.run, self._data, self.runner.validation
        # This notices much of a change to files that the user's dataset opens by itself, which have no fingerprint.
        example = [zlib.crc32(as_bytes(tensor.to_dense()).numpy().data) for _, tensor in named_tensors(data.example())]
        return {
            "code": family_of(self.job),
            "data": digest([json.dumps(data.schema.to_dict(), default=str), data.counts, example]),
            **self._numerics,
            "device": self.runner.device.type,
            "run.graph": run.graph is True,
            "run.log_every": run.log_every,
            "run.eval_batch_size": [loader.batch_size for loader in validation.val_loaders.values()],
            "library versions": digest(versions()),
        }

    def _other_setting(self, then: dict[str, Any]) -> str | None:
        now = self._setting()
        differing = [key for key in now | then if now.get(key) != then.get(key)]
        return f"it differs from this one in its {' and '.join(differing)}" if differing else None

    def _read(self, offer: donors.Offer) -> SharedSteps | None:
        try:
            state = read_checkpoint(offer.path, offer.step)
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
        state |= {"progress": state["progress"] | {"ended": ended}, "history": None}
        return SharedSteps(offer.run.path.name, state, history)
