"""Ending a run on all ranks at one step, when only one of them has called `stop()` or has lost its loader."""

import uuid
from collections.abc import Iterable, Iterator
from typing import NamedTuple, TypeVar

from runner.data.worker_watch import WorkerFailed
from runner.distributed.context import Distributed
from runner.progress import Progress

T = TypeVar("T")


class _Request(NamedTuple):
    step: int
    point: int
    reason: str


class StopVote:
    """Lets one rank's `stop()` end the run on all ranks, without a collective in every step.

    A *point* is a callback event after an update, and all ranks pass the same points in the same order. A *vote* is an
    all-gather of their stop requests. It makes the ranks wait for each other, so it is held only when needed.

    At each point, a rank advances a counter in the rendezvous store, which waits for no other rank and no device. A
    rank that wants to stop instead marks the first point that no rank has passed, and all ranks vote from there on.
    If all of them ask at the same point, the vote is held at that very point.
    """

    def __init__(self, distributed: Distributed, progress: Progress) -> None:
        self.distributed, self.progress = distributed, progress
        self.failure: WorkerFailed | None = None
        """The failure of any rank's loader workers, once all ranks know of it."""
        self._key, self._point, self._vote_at = "", 0, 0
        self._reason: str | None = None
        self._request: _Request | None = None
        self._own_failure: WorkerFailed | None = None

    def start(self, may_be_needed: bool) -> None:
        """Runs that have neither callbacks nor loader workers on any rank pay nothing."""
        by_rank = self.distributed.all_gather((may_be_needed, f"stop/{uuid.uuid4().hex}"))
        is_needed = self.distributed.world_size > 1 and any(needed for needed, _ in by_rank)
        self._key, self._point, self._vote_at = by_rank[0][1] if is_needed else "", 0, 0

    @property
    def is_open(self) -> bool:
        """Whether the ranks are counting points."""
        return bool(self._key) and not self.progress.ended

    def request(self, reason: str) -> None:
        self._reason = self._reason or reason
        if self.distributed.world_size == 1:
            self.progress.ended = self.progress.ended or reason

    def vote_if_due(self, is_validated: bool) -> None:
        """Count a point, and vote if one is due. In a validated step the ranks wait anyway, so they always vote."""
        if not is_validated:
            if not self._vote_at:
                self._vote_at = self._count_point(call_vote=bool(self._reason))
            self._point += 1
        if self._reason and not self._request:
            self._request = _Request(self.progress.step, self._point, self._reason)
        if is_validated or 0 < self._vote_at <= self._point:
            requests = self._gather()
            is_unanimous = [request.point for request in requests] == [self._point] * self.distributed.world_size
            # A request of only some ranks ends the run one step later, however soon the vote has come.
            # The last step then does not depend on which rank was ahead.
            if requests and (is_validated or is_unanimous or min(requests).step < self.progress.step):
                self.progress.ended = min(requests).reason

    def is_pending(self) -> bool:
        """Whether a stop is yet to take effect, which a checkpoint would forget. All ranks must ask together."""
        return self.is_open and bool(self._gather())

    def until_failure(self, batches: Iterable[T], has_workers: bool) -> Iterator[T]:
        """The batches, up to the first that any rank's workers fail to give. All ranks then have `failure`."""
        if self.distributed.world_size == 1:
            try:
                yield from batches
            except WorkerFailed as failure:
                self.failure = failure
            return
        for batch in self._reading_ahead(batches) if has_workers else batches:
            yield batch
            if self.failure and not self.is_pending():
                return

    def _reading_ahead(self, batches: Iterable[T]) -> Iterator[T]:
        """Hold each batch until the next has come. If that fails, the ranks still have a step in which to learn it."""
        held: list[T] = []
        try:
            for batch in batches:
                yield from held
                held = [batch]
        except WorkerFailed as failure:
            self._own_failure = failure
            self._vote_at = self._vote_at or self._count_point(call_vote=True)
            yield from held
            raise  # Another rank has begun a further step, so there is no state that all could save.
        yield from held

    def _gather(self) -> list[_Request]:
        by_rank = self.distributed.all_gather((self._request, self._own_failure))
        self.failure = next((failure for _, failure in by_rank if failure), None)
        return [request for request, _ in by_rank if request]

    def _count_point(self, call_vote: bool) -> int:
        """Return the point from which the ranks vote, or 0 if no vote has been called.

        The store holds the last point that any rank has passed, or, as a negative number, the point of the vote.
        """
        assert self.distributed.groups
        passed = self._point
        while True:
            new = -(passed + 1) if call_vote else passed + 1
            passed = int(self.distributed.groups.store.compare_set(self._key, str(passed or ""), str(new)))
            if passed < 0 or not call_vote:
                return max(0, -passed)
