"""One writer across machines."""

import contextlib
import os
import shutil
import signal
import subprocess
import time
from dataclasses import replace
from pathlib import Path

import pytest

from runner.mirror.head import checkpoint_steps, keys_of
from runner.mirror.lease import Lease, TakenOver
from runner.mirror.remote import RemoteRun
from runner.mirror.store import Conflict, open_store
from runner.mirror.working_copy import WorkingCopy
from runner.rundir.directory import RunDirectory
from runner.rundir.lock import RunLocked
from runner.rundir.provenance import read_attempts
from tests.mirror.machines import head, on, only_run, train
from tests.mirror.s3 import UNCONDITIONAL
from tests.runs import COMMAND, ENV, assert_same_run, wait_until

HELD = """
import os, pathlib, time

def at_step_6(run):
    while run.step == 6 and "HELD" in os.environ and not pathlib.Path("go").exists():
        time.sleep(0.01)
"""
WITH_HOLD = ["callbacks=[{_target_:held.at_step_6}]", "run.checkpoint.every_steps=5"]


@pytest.fixture
def held_writer(s3, project):
    """A process that has committed step 5 to the store, and waits at step 6 until the file `go` is there."""
    (project / "held.py").write_text(HELD)
    with contextlib.ExitStack() as stack:

        def start(lease):
            command = [*COMMAND, *on("a", s3.url, *WITH_HOLD, f"run.lease={lease}")]
            environment = ENV | s3.environment | {"HELD": "1", "XDG_CACHE_HOME": os.environ["XDG_CACHE_HOME"]}
            process = stack.enter_context(subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True))
            stack.callback(process.kill)
            wait_until(lambda: any("step-000000005" in key for key in s3.objects()) and head(s3.url).files)
            return process

        yield start


def test_a_frozen_writer_is_replaced_and_commits_nothing_when_it_wakes(s3, held_writer):
    frozen = held_writer(lease=0.5)
    frozen.send_signal(signal.SIGSTOP)

    def takes_over():
        with contextlib.suppress(RunLocked):
            return train("b", s3.url, *WITH_HOLD, "run.pause_at=8")

    wait_until(takes_over)
    before = s3.objects()
    Path("go").touch()
    frozen.send_signal(signal.SIGCONT)
    assert "was taken over by process" in frozen.communicate(timeout=120)[1]
    assert frozen.returncode == 2
    assert s3.objects() == before
    assert_same_run(train("c", s3.url, *WITH_HOLD), train("unbroken", None, *WITH_HOLD))


def test_only_the_machine_that_crashed_may_go_on_while_the_lease_is_fresh(s3, held_writer, cli):
    crashed = held_writer(lease=600)
    crashed.kill()
    crashed.wait()
    shutil.copytree("a", "copy")
    for machine in "b", "copy":
        refused = cli(*on(machine, s3.url, *WITH_HOLD, "name=another"))
        assert refused.status == 2
        assert f"is in use by process {crashed.pid}" in refused.err
    assert list(Path("b").iterdir()) == []
    assert cli(*on("b", s3.url, *WITH_HOLD, "run.resume=restart")).status == 2
    assert "running" in cli("list", s3.url).out
    assert [attempt["step"] for attempt in read_attempts(train("a", s3.url, *WITH_HOLD)["dir"])] == [0, 5]


def test_a_stop_signal_waits_for_the_upload_and_frees_the_run(s3, held_writer):
    stopped = held_writer(lease=600)
    s3.fault = lambda request: time.sleep(0.2) if "tensors" in request.key else None
    stopped.terminate()
    Path("go").touch()
    assert stopped.wait(120) == 143
    (local,) = Path("a").iterdir()
    assert checkpoint_steps(head(s3.url).files)[-1] == RunDirectory(local).read_result()["step"] > 5
    assert head(s3.url).lease == 0


def test_a_live_writer_renews_its_lease_between_commits(s3):
    def stall(run):
        if run.step == 1:
            first = only_run(s3.url).read().version
            wait_until(lambda: only_run(s3.url).read().version != first)

    assert train("a", s3.url, "run.lease=0.2", callbacks=[stall])["status"] == "finished"


@pytest.fixture(params=["s3", "file"])
def store(request, s3, project):
    return open_store(s3.url if request.param == "s3" else f"file://{project}/mirror")


def test_a_replaced_writer_can_write_no_head_however_many_have_followed(store):
    run = RemoteRun(store, "run-000000000000")
    old = Lease.take(run, None, 60, "old", wait=True)
    new = Lease.take(run, run.read(), 60, "new", wait=False)
    for _ in range(4):
        with pytest.raises(TakenOver):
            old.write(launch={"old": 1})
        assert run.read().head == new.head
        new.write()


def test_of_two_that_take_over_from_one_head_only_one_wins(store):
    run = RemoteRun(store, "run-000000000000")
    Lease.take(run, None, 60, "first", wait=True).release()
    seen = run.read()
    Lease.take(run, seen, 60, "quick", wait=True)
    for stored in seen, None:
        with pytest.raises(RunLocked, match="is in use"):
            Lease.take(run, stored, 60, "slow", wait=True)
    with pytest.raises(Conflict):
        store.swap(run.head_key, b"stale", seen.version)


def test_a_writer_that_wakes_just_before_pruning_deletes_nothing_of_its_successors(s3):
    first = train("a", s3.url, "run.pause_at=3")
    with contextlib.ExitStack() as cleanup:
        sleeper = WorkingCopy(open_store(s3.url), RunDirectory(first["dir"]), 60, 2, None, cleanup).open()
        run = only_run(s3.url)
        run.store.swap(run.head_key, replace(sleeper.lease.head, token="", lease=0).encode(), run.read().version)
        train("b", s3.url)
        sleeper.uploader.prune(sparing={})
    assert keys_of(head(s3.url).files) <= {key.split("/", 2)[2] for key in s3.objects()}


def test_a_run_that_is_begun_under_two_names_at_once_gets_one_writer(s3):
    def begin_elsewhere(request):
        if request.method == "PUT" and request.key.endswith("head.json"):
            s3.fault = None
            other = RemoteRun(open_store(s3.url), f"other-{request.key.split('/')[1][-12:]}")
            Lease.take(other, None, 60, "other", wait=True)

    s3.fault = begin_elsewhere
    for _ in range(2):
        with pytest.raises(RunLocked, match="other-"):
            train("a", s3.url)


def test_a_store_that_ignores_conditions_is_refused_before_the_first_step(s3, cli):
    s3.fault = lambda request: UNCONDITIONAL
    refused = cli(*on("a", s3.url))
    assert refused.status == 2
    assert "does not honour conditional writes" in refused.err
    assert (s3.objects(), list(Path("a").iterdir())) == ({}, [])


def test_a_lease_is_timed_by_the_stores_clock(s3, monkeypatch):
    Lease.take(RemoteRun(open_store(s3.url), "run-000000000000"), None, 60, "live", wait=True)
    monkeypatch.setattr("runner.mirror.store.time", type("Ahead", (), {"time": lambda: time.time() + 3600}))
    run = only_run(s3.url)
    run.store.check_writable()
    assert run.is_leased(run.read())
