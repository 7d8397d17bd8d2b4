"""A worker that never returns from its fork, as when it has inherited a lock that another thread held."""

import itertools
import multiprocessing.connection
import os
import sys
import time
import weakref

import numpy as np
import pytest
from torch.utils.data import DataLoader

from runner.data import worker_watch, workers
from runner.data.schema import Split
from runner.data.worker_watch import WorkerFailed

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="workers are forked only on Linux")


@pytest.fixture
def in_forks(monkeypatch):
    """`in_forks(numbers, fault)` calls `fault` in the children of those forks, counted from 0."""
    fork, count, others = os.fork, itertools.count(), set(multiprocessing.active_children())

    def arm(numbers, fault):
        def faulty_fork():
            number = next(count)
            if not (pid := fork()) and number in numbers:
                fault()
            return pid

        monkeypatch.setattr(os, "fork", faulty_fork)

    yield arm
    assert set(multiprocessing.active_children()) <= others


def hang():
    time.sleep(3600)


def read_rows():
    rows = np.arange(9)
    requests = (workers.BatchRequest(row, row) for row in rows[:, None])
    return [batch["x"].item() for batch in workers.read_batches(Split({"x": rows}), requests, workers=2, pin=False)]


@pytest.mark.parametrize("numbers", [[0], [1], [0, 1]])
def test_new_workers_give_every_batch_once(in_forks, monkeypatch, caplog, numbers):
    monkeypatch.setattr(workers, "START_SECONDS", 0.05)
    in_forks(numbers, hang)
    assert read_rows() == list(range(9))
    assert caplog.text.count("did not start within") == 1


def test_workers_that_are_only_slow_to_start_are_waited_for(in_forks, monkeypatch):
    monkeypatch.setattr(workers, "START_SECONDS", 0.01)
    in_forks(range(4), lambda: time.sleep(0.2))
    assert read_rows() == list(range(9))


def test_a_run_that_wants_to_leave_gives_up_on_workers_that_never_start(in_forks, monkeypatch):
    monkeypatch.setattr(workers, "START_SECONDS", 0.05)
    monkeypatch.setattr(worker_watch, "STALL_SECONDS", 0.05)
    in_forks(range(4), hang)
    with worker_watch.giving_up_when(lambda: True), pytest.raises(worker_watch.WorkerStalled):
        read_rows()


def test_requests_that_were_answered_are_not_kept():
    alive = []

    def requests():
        for row in np.arange(40)[:, None]:
            alive.append(weakref.ref(row))
            yield workers.BatchRequest(row, row)

    batches = workers.read_batches(Split({"x": np.arange(40)}), requests(), workers=1, pin=False)
    oldest = [min(row for row, ref in enumerate(alive) if ref() is not None) for _ in itertools.islice(batches, 30)]
    batches.close()
    assert all(row >= answered - 5 for answered, row in enumerate(oldest))


def test_a_worker_that_dies_at_its_start_is_not_taken_for_hung(in_forks, monkeypatch, caplog):
    monkeypatch.setattr(workers, "START_SECONDS", 600)
    in_forks([1], lambda: os._exit(3))
    with pytest.raises(WorkerFailed, match="exited with status 3"):
        read_rows()
    assert "did not start" not in caplog.text


def test_a_worker_that_dies_before_the_loader_has_started_is_reported_alike(in_forks, monkeypatch):
    start = DataLoader.__iter__

    def slow_start(loader):
        batches = start(loader)
        batches._workers[1].kill()
        multiprocessing.connection.wait([batches._workers[1].sentinel])
        time.sleep(0.1)  # The signal comes a moment after the sentinel.
        return batches

    monkeypatch.setattr(DataLoader, "__iter__", slow_start)
    in_forks([1], hang)
    with pytest.raises(WorkerFailed, match="was killed"):
        read_rows()
