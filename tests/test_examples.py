"""docs/examples: each learns, and after a SIGKILL ends as an unbroken run does."""

import shutil
import signal
import subprocess
import sys

import pytest

import runner
from tests.runs import COMMAND, ENV, REPO, assert_same_run, history, wait_until

CASES = {
    "spirals": ([], lambda run: run["metrics"]["test/worst_recall"] > 0.9 and history(run)[-1]["head/travel"] > 0),
    "stream": ([], lambda run: run["metrics"]["test/r2"] > 0.98 and run["rows"]["train"] is None),
    "gan": (["train.epochs=6"], lambda run: 0 < history(run)[-1]["train/critic/fooled"] < 1),
    "mail": (["train.epochs=60"], lambda run: run["metrics"]["test/accuracy"] == 1),
}


@pytest.fixture
def examples(project):
    shutil.copytree(REPO / "docs" / "examples", project, dirs_exist_ok=True, ignore=shutil.ignore_patterns("outputs"))
    return project


def kill_after_a_checkpoint(command, folder, pattern):
    with subprocess.Popen(command, env=ENV) as process:
        wait_until(lambda: process.poll() is not None or list(folder.glob(pattern)))
        process.kill()
    assert process.returncode == -signal.SIGKILL


def test_every_example_is_tested():
    assert {path.stem for path in (REPO / "docs/examples/conf/experiment").iterdir()} == CASES.keys()


@pytest.mark.parametrize("name", CASES)
def test_an_example_learns_and_resumes_exactly(examples, name, caplog):
    overrides, has_learned = CASES[name]
    job = [f"experiment={name}", *overrides]
    kill_after_a_checkpoint([*COMMAND, *job, "run.checkpoint.every_steps=7"], examples, "outputs/*/checkpoints/step-*")
    resumed = runner.run(job)
    assert "Resuming" in caplog.text
    assert_same_run(resumed, runner.run([*job, "run.root=unbroken"]))
    assert has_learned(resumed)


def test_a_phase_keeps_its_own_learning_rate_under_the_schedule(examples):
    learning_rates = []

    def look(run):
        learning_rates.append({name: optimizer.param_groups[0]["lr"] for name, optimizer in run.optimizers.items()})

    halving = ["scheduler=exponential", "scheduler.lr.unit=step", "scheduler.lr.gamma=0.5", "train.max_steps=2"]
    runner.run(["experiment=gan", *halving], callbacks=[look])
    assert learning_rates == [{"critic": 0.002, "generator": 0.001}, {"critic": 0.001, "generator": 0.0005}]


def test_a_hand_written_loop_resumes_exactly(examples):
    command = [sys.executable, "own_loop.py"]
    unbroken = subprocess.check_output(command, env=ENV, text=True)
    shutil.rmtree("outputs")
    kill_after_a_checkpoint(command, examples, "outputs/own_loop/step-*")
    assert subprocess.check_output(command, env=ENV, text=True) == unbroken
    assert float(unbroken.split()[1]) < 0.05
