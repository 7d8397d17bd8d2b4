"""A worker that never returns from its fork, as when it has inherited a lock that another thread held."""

import itertools
import multiprocessing
import os
import sys
import time

import numpy as np
import pytest

from runner.data import workers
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


@pytest.mark.parametrize("numbers", [[0], [1, 2]])
def test_new_workers_give_every_batch_once(in_forks, monkeypatch, caplog, numbers):
    monkeypatch.setattr(workers, "START_SECONDS", (0.05,) * len(numbers) + (600,))
    in_forks(numbers, hang)
    assert read_rows() == list(range(9))
    assert caplog.text.count("did not start within") == len(numbers)


def test_workers_that_never_start_are_an_error(in_forks, monkeypatch):
    monkeypatch.setattr(workers, "START_SECONDS", (0.05, 0.05))
    in_forks(range(4), hang)
    with pytest.raises(WorkerFailed, match=r"hung at their start 2 times in a row.*run\.workers=0"):
        read_rows()


def test_a_worker_that_dies_at_its_start_is_not_taken_for_hung(in_forks, monkeypatch, caplog):
    monkeypatch.setattr(workers, "START_SECONDS", (600,))
    in_forks([1], lambda: os._exit(3))
    with pytest.raises(WorkerFailed, match="exited with status 3"):
        read_rows()
    assert "did not start" not in caplog.text
