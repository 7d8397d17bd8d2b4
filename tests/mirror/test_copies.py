"""A local copy that is ahead of the mirror, behind it or diverged from it, and restarts."""

from dataclasses import replace
from pathlib import Path

import pytest

from runner.mirror.head import checkpoint_steps
from runner.mirror.lease import Lease
from runner.mirror.lineage import Lineage
from runner.rundir.lock import RunLocked
from runner.rundir.provenance import read_attempts
from scripts.crash_test import tensorboard_points
from tests.mirror.machines import head, on, only_run, train
from tests.mirror.s3 import ANSWER_LOST
from tests.runs import assert_same_run, result


def starts(run):
    return [attempt["step"] for attempt in read_attempts(run["dir"])]


def test_a_copy_that_is_ahead_goes_on_and_is_uploaded(s3):
    train("a", s3.url, "run.pause_at=3")
    train("a", None, "run.pause_at=8")
    assert starts(train("a", s3.url, "run.pause_at=10")) == [0, 3, 8]
    assert_same_run(train("b", s3.url), train("unbroken", None))


def test_a_copy_that_is_behind_fetches_only_what_it_lacks(s3):
    train("a", s3.url, "run.pause_at=3")
    train("b", s3.url, "run.pause_at=8")
    s3.requests.clear()
    finished, unbroken = train("a", s3.url), train("unbroken", None)
    assert starts(finished) == [0, 3, 8]
    assert not any("step-000000003" in request.key for request in s3.requests)
    assert_same_run(finished, unbroken)
    assert tensorboard_points(Path(finished["dir"])) == tensorboard_points(Path(unbroken["dir"]))
    assert len(list(Path("a").iterdir())) == 1


def test_a_copy_that_has_diverged_is_kept_beside_the_mirrors_with_a_warning(s3, cli):
    train("a", s3.url, "run.pause_at=3")
    train("a", None, "run.pause_at=10")
    train("b", s3.url, "run.pause_at=6")
    resumed = cli(*on("a", s3.url, "run.pause_at=7"))
    (aside,) = Path("a").glob("*.old-1")
    assert f"the copy is kept as {aside}" in resumed.err
    assert "at step 6 of 12" in resumed.err
    assert (result(aside)["step"], (aside / "checkpoints" / "step-000000010").is_dir()) == (10, True)


def test_a_restart_keeps_the_old_run_in_the_mirror_and_no_stale_copy_brings_it_back(s3, cli):
    old = train("a", s3.url)
    scores = cli("evaluate", old["dir"]).out
    assert starts(train("b", s3.url, "run.resume=restart", "run.pause_at=3")) == [0]
    assert checkpoint_steps(head(s3.url).files) == [3]
    stale = cli(*on("a", s3.url, "run.pause_at=5"))
    assert "has been restarted" in stale.err
    assert checkpoint_steps(head(s3.url).files) == [3, 5]
    assert cli("evaluate", f"{only_run(s3.url).url}.old-1").out == scores
    assert "Warning" not in cli(*on("b", s3.url, "run.resume=restart", "run.pause_at=1")).err
    assert len(head(s3.url).restarts) == 2


def test_a_requeued_job_does_not_restart_again_on_its_new_machine(s3, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    train("a", s3.url, "run.resume=restart", "run.pause_at=3")
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    assert starts(train("b", s3.url, "run.resume=restart")) == [0, 3]


def test_a_restart_bears_the_loss_of_an_answer(s3):
    train("a", s3.url, "run.pause_at=3")
    answers = [ANSWER_LOST]
    s3.fault = lambda request: answers.pop() if answers and request.size and ".old-" in request.key else None
    train("b", s3.url, "run.resume=restart", "run.pause_at=1")
    assert checkpoint_steps(replace(only_run(s3.url), old=".old-1").read().head.files) == [3]


def test_a_restart_that_was_frozen_does_not_replace_the_old_run_that_its_successor_has_kept(s3, monkeypatch):
    train("a", s3.url, "run.pause_at=3")
    run, of_remote = only_run(s3.url), Lineage.of_remote

    def sleep_through_a_takeover(*arguments):
        monkeypatch.setattr(Lineage, "of_remote", of_remote)
        Lease.take(run, run.read(), 60, "other", wait=False).release()
        train("c", s3.url, "run.pause_at=5")
        train("c", s3.url, "run.resume=restart", "run.pause_at=1")
        return of_remote(*arguments)

    monkeypatch.setattr(Lineage, "of_remote", sleep_through_a_takeover)
    with pytest.raises(RunLocked, match="taken over"):
        train("b", s3.url, "run.resume=restart")
    assert checkpoint_steps(replace(run, old=".old-1").read().head.files) == [3, 5]
