"""Planning which of a grid's trials start from which, and keeping their branch points until none needs them."""

import logging
import uuid
from collections import defaultdict
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, replace

from runner.config import Branching, Job
from runner.rundir.directory import RunDirectory
from runner.rundir.version import Version
from runner.sharing import donors
from runner.sharing.branches import branch_path, remove_branches, saved_steps
from runner.sharing.course import Course
from runner.sharing.eligibility import family_of, takes_up_to
from runner.sweep.trials import Trial

log = logging.getLogger(__name__)

_MIN_SAVING = 0.01
"""A branch point must save this share of a trial's steps, or it is not worth a checkpoint and the wait for it."""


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
        self._id, self._version, self._reasons = uuid.uuid4().hex, version, list[str]()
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
            branching = Branching(self._id, tuple(sorted(points[number])), restarts, node.source is not None)
            node.trial.job = replace(node.trial.job, branching=branching)
        # An earlier sweep may have been killed before it removed its branch points.
        paths = [*finished, *(trial.directory for trial in trials)]
        self._keepers = {path for path in paths if any(RunDirectory(path).checkpoints.glob("branch-*"))}
        self._keepers |= {node.trial.directory for number, node in self._nodes.items() if points[number]}

    def announce(self) -> None:
        nodes = self._nodes.values()
        if nodes:
            train, saved = sum(max(0, n.end - n.start) for n in nodes), sum(n.start - n.done for n in nodes)
            log.info("The sweep will train %s steps, and saves %s by sharing.", f"{train:,}", f"{saved:,}")
        if self._reasons:
            log.info("Some trials could share more steps, and do not, because %s.", self._reasons[0])

    def must_wait(self, trial: Trial, ended: Container[int]) -> bool:
        """Whether the trial's parent has neither reached their branch point nor ended."""
        node = self._nodes.get(trial.number)
        if not node or node.parent is None or node.parent in ended:
            return False
        parent = self._nodes[node.parent].run
        is_stale = trial.job.config.run.resume == "restart" and donors.record_of(parent).get("sweep") != self._id
        return is_stale or not branch_path(parent, node.start).exists()

    def prune(self) -> None:
        """Remove the branch points that no trial needs. One that has saved a checkpoint of its own needs none."""
        needed: dict[str, set[int]] = defaultdict(set)
        for node in self._nodes.values() if self._keepers else ():
            if node.source and not self._has_begun(node):
                needed[str(node.source)].add(node.start)
        for path in self._keepers:
            remove_branches(RunDirectory(path), needed[path])

    def _has_begun(self, node: _Node) -> bool:
        is_old = node.trial.job.branching and node.trial.job.branching.restarts
        return node.run.has_checkpoint() and not (is_old and donors.record_of(node.run).get("sweep") != self._id)

    def _place(self, trial: Trial, course: Course, earlier: Sequence[_Node]) -> _Node:
        job, run = trial.job, RunDirectory(trial.directory)
        restarts = job.config.run.resume == "restart"
        done = 0 if restarts or not run.has_checkpoint() else saved_steps(run)[0][0]
        node = _Node(trial, course, done, done or _first_step(job))
        if done or job.config.run.share is False:
            return node
        node.done = node.start
        if not restarts and not course.refusal:
            version = self._version(job)
            usable = (offer for offer in donors.offers(job, course, run) if not donors.objection(offer.run, version))
            if (offer := next(usable, None)) and offer.step > node.start:
                node.start, node.source = offer.step, offer.run
        worthwhile = node.done + max(2, round(_MIN_SAVING * course.steps))
        limit, key = takes_up_to(job)
        for other in earlier:
            common = course.common_steps(other.course, other.end)
            if common < worthwhile:
                self._reasons += course.unknown_agreement(other.course)[: not self._reasons]
                continue
            step = common if limit is None else min(common, limit)
            if refusal := course.refusal or other.course.refusal or _untrusted(other):
                self._reasons.append(refusal)
                continue
            if step < common and key != "run.pause_at":
                self._reasons.append(f"each must save the checkpoints that {key} keeps")
            # A tie goes to a trial, because an earlier run may turn out to have had other hardware.
            is_better = step > node.start or (step == node.start and node.parent is None)
            if is_better and step >= max(worthwhile, other.start):
                node.start, node.source, node.parent = step, other.run, other.trial.number
        return node


def _first_step(job: Job) -> int:
    init = job.config.init
    return (init.step or 0) if init.parts == "all" or "progress" in init.parts else 0


def _untrusted(node: _Node) -> str | None:
    has_begun = node.trial.job.config.run.resume != "restart" and node.run.has_checkpoint()
    if has_begun and not donors.record_of(node.run):
        return f"{node.run} was begun by an earlier release, or resumed with other code, callbacks or settings"
    return None
