"""Planning which of a grid's trials start from which, and keeping their branch points until none needs them."""

import logging
import uuid
from collections import defaultdict
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, replace

from runner.checkpoint_names import MANIFEST
from runner.config import BranchPlan, Job
from runner.mirror.sources import source_records
from runner.rundir.directory import RunDirectory
from runner.rundir.json_files import read_json
from runner.rundir.version import Version
from runner.sharing import donors
from runner.sharing.branches import branch_path, remove_branches, saved_steps
from runner.sharing.course import Course
from runner.sharing.eligibility import family_of, takes_up_to
from runner.sweep.trials import Trial

log = logging.getLogger(__name__)


@dataclass
class _Node:
    trial: Trial
    course: Course
    done: int
    """The steps that it had trained before this sweep."""
    start: int
    source: RunDirectory | None = None
    """The run whose step `start` it will take."""
    parent: int | None = None
    """That run's number, if it is a trial that has yet to get there."""

    @property
    def run(self) -> RunDirectory:
        return RunDirectory(self.trial.directory)

    @property
    def end(self) -> int:
        return min(self.course.steps, self.trial.job.config.run.pause_at or self.course.steps)


class Tree:
    """The plan only saves work: whatever a trial finds when it starts, it checks by itself."""

    def __init__(self, trials: Sequence[Trial], finished: Sequence[str], version: Callable[[Job], Version]) -> None:
        self._id, self._version = uuid.uuid4().hex, version
        self._reason: str | None = None
        self._nodes: dict[int, _Node] = {}
        families: dict[tuple[str, str], list[_Node]] = defaultdict(list)
        for trial in trials:
            if trial.course:
                family = families[trial.job.config.run.root, family_of(trial.job)]
                family.append(self._place(trial, trial.course, family))
                self._nodes[trial.number] = family[-1]
        points: dict[int | None, set[int]] = defaultdict(set)
        for node in self._nodes.values():
            points[node.parent].add(node.start)
        for number, node in self._nodes.items():
            restarts = node.trial.job.config.run.resume == "restart"
            branch_plan = BranchPlan(self._id, tuple(sorted(points[number])), restarts, node.source is not None)
            node.trial.job = replace(node.trial.job, branch_plan=branch_plan)
        # An earlier sweep may have been killed before it removed its branch points.
        paths = [*finished, *(trial.directory for trial in trials)]
        self._keepers = {path for path in paths if any(RunDirectory(path).checkpoints.glob("branch-*"))}
        self._keepers |= {node.trial.directory for number, node in self._nodes.items() if points[number]}

    def announce(self) -> None:
        nodes = self._nodes.values()
        if any(node.trial.job.config.run.share is not False for node in nodes):
            train, saved = sum(max(0, n.end - n.start) for n in nodes), sum(n.start - n.done for n in nodes)
            saving = f", and saves {saved:,} by sharing" if saved else ""
            log.info("The sweep will train %s steps%s.", f"{train:,}", saving)
        names = [name for node in nodes if node.source for name in node.trial.job.config.named_code()]
        if any(not name.startswith("torch.") for name in names):
            log.info("Sharing needs your own code to resume exactly, which `runner verify` checks.")
        if self._reason:
            log.info("Some trials could share more steps, and do not, because %s.", self._reason)

    def must_wait(self, trial: Trial, ended: Container[int], elsewhere: Container[int]) -> bool:
        """Whether the trial's parent has neither reached their branch point nor ended.

        A parent that another machine trains is not waited for, since its branch points stay on that machine's disk.
        """
        node = self._nodes.get(trial.number)
        if not node or node.parent is None or node.parent in ended or node.parent in elsewhere:
            return False
        parent = self._nodes[node.parent].run
        is_stale = trial.job.config.run.resume == "restart" and donors.record_of(parent).get("sweep") != self._id
        return is_stale or not branch_path(parent, node.start).exists()

    def remove_unneeded_branch_points(self, ended: Container[int]) -> None:
        """Remove the branch points that no trial needs. One needs none once it has saved that step itself."""
        needed: dict[str, set[int]] = defaultdict(set)
        for node in self._nodes.values() if self._keepers else ():
            if node.source and not self._has_passed(node, node.trial.number in ended):
                needed[str(node.source)].add(node.start)
        for path in self._keepers:
            remove_branches(RunDirectory(path), needed[path])

    def _has_passed(self, node: _Node, has_ended: bool) -> bool:
        restarts = node.trial.job.branch_plan and node.trial.job.branch_plan.restarts
        if restarts and not has_ended and donors.record_of(node.run).get("sweep") != self._id:
            return False  # Its directory still holds the old run.
        return _latest_step(node.run) >= node.start

    def _place(self, trial: Trial, course: Course, earlier: Sequence[_Node]) -> _Node:
        job, run = trial.job, RunDirectory(trial.directory)
        restarts = job.config.run.resume == "restart"
        done = _first_step(job) if restarts or not run.has_checkpoint() else _latest_step(run)
        node = _Node(trial, course, done, done)
        if job.config.run.share is False:
            return node
        own_refusal = course.refusal or _untrusted(node)
        if not restarts and not own_refusal:
            version = self._version(job)
            offers = donors.offers(job, course, run)
            usable = (offer for offer in offers if offer.path and not donors.objection(offer.run, version))
            if (offer := next(usable, None)) and offer.step > node.start:
                node.start, node.source = offer.step, offer.run
        worthwhile = node.done + course.min_saving
        limit, key = takes_up_to(job)
        for other in earlier:
            common = course.common_steps(other.course, other.end)
            if common < worthwhile:
                self._reason = self._reason or (None if common else course.unshared_reason(other.course))
                continue
            step = common if limit is None else min(common, limit)
            if refusal := own_refusal or other.course.refusal or _untrusted(other):
                self._reason = self._reason or refusal
                continue
            if step < common and key != "run.pause_at":
                self._reason = self._reason or f"each must save the checkpoints that {key} keeps"
            # A tie goes to a trial, because an earlier run may turn out to have had other hardware.
            is_better = step > node.start or (step == node.start and node.parent is None)
            if is_better and step >= max(worthwhile, other.start):
                node.start, node.source, node.parent = step, other.run, other.trial.number
        return node


def _first_step(job: Job) -> int:
    init = job.config.init
    if init.source is None or (init.parts != "all" and "progress" not in init.parts):
        return 0
    if init.step is not None:
        return init.step
    source = RunDirectory(source_records(init.source) or "")  # It may also be one checkpoint, which has a manifest.
    return int((read_json(source.path / MANIFEST) or {}).get("step", _latest_step(source)))


def _latest_step(run: RunDirectory) -> int:
    return max((step for step, _ in saved_steps(run)), default=0)


def _untrusted(node: _Node) -> str | None:
    has_begun = node.trial.job.config.run.resume != "restart" and node.run.has_checkpoint()
    if has_begun and not donors.record_of(node.run):
        return f"{node.run} was begun by an earlier release, or resumed with other code, callbacks or settings"
    return None
