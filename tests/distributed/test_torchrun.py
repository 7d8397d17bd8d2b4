"""`torchrun -m runner` as a user gives it: what is printed, and how it ends."""

import signal
import subprocess
import sys

import pytest

from scripts.elastic_test import REPO, Job, children, read, torchrun
from tests.distributed.cases import MLP, SUBJECTS, write_data
from tests.runs import result


@pytest.fixture
def start(tmp_path):
    write_data(tmp_path)
    return lambda *arguments: Job(torchrun(2, "-m", "runner", *arguments), tmp_path)


def fault(kind, rank):
    return f"{{_target_:{SUBJECTS}.Fault,kind:{kind},rank:{rank}}}"


def ranks_of(job):
    return job.until(lambda: len(ranks := children(job.process.pid)) == 2 and ranks)


def alive(pids):
    return subprocess.run(["ps", "-o", "pid=", "-p", ",".join(map(str, pids))], capture_output=True).stdout.split()


def test_ctrl_c_saves_and_says_so_once(start, tmp_path):
    with start(*MLP, "train.epochs=1000000") as job:
        ranks = ranks_of(job)
        job.until(lambda: any(path.stat().st_size for path in tmp_path.glob("outputs/*/metrics.jsonl")))
        job.process.send_signal(signal.SIGINT)
        job.wait()
    ending = read(tmp_path / "outputs", "result.json")
    assert (ending["status"], ending["reason"]) == ("paused", "signal")
    assert job.output.count(f"Saved at step {ending['step']} ") == job.output.count("Stopped by SIGINT.") == 1
    assert not alive(ranks)


def test_an_error_in_one_rank_is_told_once_with_its_traceback(start, tmp_path):
    with start(*MLP, f"callbacks=[{fault('error', 1)}]") as job:
        assert job.wait() == 1
    assert job.output.count("Error: Rank 1 failed: ValueError: out of cheese") == 1, job.output
    assert job.output.count('raise ValueError("out of cheese")') == 1
    assert "gloo" not in job.output
    assert read(tmp_path / "outputs", "result.json")["error"] == "Rank 1 failed: ValueError: out of cheese"


def test_a_rank_that_is_stuck_does_not_keep_a_failed_job_alive(start, tmp_path):
    with start(*MLP, f"callbacks=[{fault('freeze', 1)},{fault('hasty_error', 0)}]") as job:
        assert job.wait() == 1
    assert job.output.count("Rank 0 failed: ValueError: out of cheese") == 1, job.output
    assert "forcefully" not in job.output  # torchrun did not have to wait for its own time limit.
    assert read(tmp_path / "outputs", "result.json")["status"] == "failed"


def test_a_sweep_gives_each_trial_a_directory_outlives_failures_and_leaves_no_process(start, tmp_path):
    trials = [f"callbacks=[{fault('error', 1)}],[]", "optimizer.lr=1e30,0.01,0.02"]
    with start("-m", *MLP, "train.epochs=1", *trials) as job:
        ranks = ranks_of(job)
        assert job.wait() == 1
    endings = sorted(result(run)["reason"] for run in tmp_path.glob("outputs/*-*"))
    assert endings == ["completed"] * 2 + ["diverged"] * 2 + ["error"] * 2, job.output
    assert job.output.count("4 of 6 trials failed") == 1
    assert not alive(ranks)


def test_a_job_comes_back_exactly_after_losing_a_rank_or_a_node(tmp_path):
    """The killed job has run.resume=restart, which must not move the run aside when torchrun restarts it."""
    with Job(
        [sys.executable, REPO / "scripts" / "elastic_test.py", "--kills=1", "--nodes", "replace"], tmp_path
    ) as job:
        job.succeed()
    assert job.output.count("the same weights, history and result") == 2
