import gc
import os
import random
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch

from runner.datasets import cache
from tests.runs import ENV, assert_same_run, wait_until
from tests.sweep.sweep_helpers import FINISHED, assert_same_runs, exit_code, kill_before_write, runs, starts, states


def test_a_trial_equals_a_single_run_of_its_config(cli, small):
    swept = cli(*small, "model.dropout=0.5,0.2", "optimizer.lr=0.01,1e-2")
    assert swept.status == 0
    assert "Trial 2/2: model.dropout=0.2 optimizer.lr=0.01\n" in swept.err
    assert swept.err.count("Rows:") == 1
    assert swept.out.startswith("By val/loss, lowest first:")
    assert cli(small[1], "model.dropout=0.2", "optimizer.lr=0.01", "run.root=alone").status == 0
    ((name, alone),) = runs("alone").items()
    assert_same_run(alone, runs()[name])


def test_a_wider_grid_runs_only_what_is_new_and_reads_its_data_once(cli, small, monkeypatch):
    reads, real = [], cache.load_data
    monkeypatch.setattr(cache, "load_data", lambda *args, **kwargs: reads.append(1) or real(*args, **kwargs))
    cli(*small, "seed=0,1")
    assert cli(*small, "seed=range(3)").out.count("finished  8") == 3
    assert [start["tag"] for start in starts()] == [0, 1, 2]
    assert len(reads) == 1


@pytest.mark.parametrize("plugin", ["hydra/launcher=joblib", "hydra/sweeper=search"])
def test_a_finished_sweep_imports_no_torch(cli, small, plugin):
    command = [*small, "seed=0,1"]
    first = cli(*command, *([plugin] if "search" in plugin else []))
    code = (
        f"import sys; from runner.cli.main import main; sys.exit(main({[*command, plugin]}) or 'torch' in sys.modules)"
    )
    again = subprocess.run([sys.executable, "-c", code], env=ENV, capture_output=True, text=True)
    assert (again.returncode, again.stdout) == (0, first.out), again.stderr


def test_failed_trials_are_isolated_listed_and_retried(cli, small):
    faults = ["raise-0", "exit-2", "memory-3"]
    for name in faults:
        Path(name).touch()
    swept = cli(*small, "seed=range(5)")
    assert swept.status == 1
    listed = swept.err.partition("3 of 5 trials failed:\n")[2].splitlines()
    assert listed[:2] == ["Trial 1/5 (seed=0): KeyError: 'bug 0'", "Trial 3/5 (seed=2): SystemExit: 0"]
    assert listed[2].startswith("Trial 4/5 (seed=3): Out of memory")
    assert states().count(FINISHED) == 2
    for name in faults:
        os.remove(name)
    assert cli(*small, "seed=range(5)").status == 0


def test_a_diverged_trial_is_reported_again_but_not_trained_again(cli, small):
    for _ in range(2):
        swept = cli(*small, "optimizer.lr=1e30,0.01")
        assert swept.status == 1
        assert "(optimizer.lr=1e+30): The run diverged" in swept.err
    assert len(starts()) == 2


def test_code_that_cannot_be_built_fails_only_its_trial(cli, small):
    Path("fussy.py").write_text("def make(n):\n    1 / n\n    return lambda runner: None\n")
    swept = cli(*small, "callbacks=[{_target_:fussy.make,n:0}],[{_target_:fussy.make,n:1}]")
    assert (swept.status, states()) == (1, [FINISHED])
    assert "division by zero" in swept.err


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("train.epochs=1,0", "(In the trial with train.epochs=0.)"),
        ("optimizer.lr=0.1,-1", "(In the trial with optimizer.lr=-1.)"),
        ("optimizer=adam,sdg", "Did you mean 'sgd'?"),
        ("optimizer.rl=1,2", "there is no such key"),
        ("optimizer.lr=interval(0,1)", "hydra/sweeper=search"),
        ("seed=range(0)", "no values"),
        ("seed=1,2 hydra/launcher=joblib hydra.launcher.n_jobs=0", "number of workers"),
        ("seed=1,2 hydra/launcher=submitit_local hydra.launcher.nodes=2", "has one node"),
    ],
)
def test_a_mistake_in_any_trial_is_found_before_the_first_trains(cli, small, overrides, message):
    swept = cli(*small, *overrides.split())
    assert swept.status == 2
    assert message in swept.err
    assert not os.path.exists("outputs")


def test_an_experiment_file_can_hold_the_sweep_and_the_command_line_wins(cli, small):
    with open("conf/experiment/small.yaml", "a") as file:
        file.write("hydra:\n  mode: MULTIRUN\n  sweeper:\n    params:\n      seed: 1,2\n      optimizer: adam,sgd\n")
    assert cli(small[1], "optimizer=sgd").status == 0
    assert [start["tag"] for start in starts()] == [1, 2]


def test_hydras_callbacks_and_environment_reach_each_trial(cli, small):
    Path("spy.py").write_text(
        "from hydra.experimental.callback import Callback\nseen = []\nclass Spy(Callback):\n"
        "    def on_job_start(self, config, **_): seen.append(config.seed)\n"
        "    def on_multirun_end(self, config, **_): seen.append('end')\n"
    )
    hydra = ["+hydra.callbacks.spy._target_=spy.Spy", "+hydra.job.env_set.CUDA_VISIBLE_DEVICES=7"]
    assert cli(*small, "seed=1,2", *hydra).status == 0
    assert sys.modules["spy"].seen == [1, 2, "end"]
    assert {start["CUDA_VISIBLE_DEVICES"] for start in starts()} == {"7"}


def test_a_signal_saves_the_trial_and_stops_the_sweep(cli, small):
    Path("term-1").touch()
    assert cli(*small, "seed=0,1,2").status == 128 + signal.SIGTERM
    assert states() == [FINISHED, ("paused", "signal", 3)]


def test_killed_in_the_third_of_five_trials_it_skips_two_resumes_one_and_starts_two(cli, small, spawn):
    Path("kill-3").touch()
    assert exit_code(spawn(*small, "seed=1,2,3,4,5", "run.checkpoint.every_steps=1")) == -signal.SIGKILL
    assert cli(*small, "seed=1,2,3,4,5").status == 0
    again = [(start["tag"], start["step"] > 0) for start in starts()[3:]]
    assert again == [(3, True), (4, False), (5, False)]


def test_killed_at_random_instants_it_ends_with_the_same_runs(cli, small, spawn):
    command, rng = [*small, "seed=0,1,2"], random.Random(0)
    for _ in range(4):
        assert exit_code(spawn(*command, first=kill_before_write(rng.randrange(5, 25)))) == -signal.SIGKILL
    assert cli(*command).status == cli(*command, "run.root=unbroken").status == 0
    assert_same_runs("outputs", "unbroken")


@pytest.mark.parametrize("lock_holder_dies", [False, True])
def test_two_processes_divide_a_sweep_and_each_prints_all_of_it(small, spawn, lock_holder_dies):
    Path("wait-0").touch()
    first = spawn(*small, "seed=0,1,2", name="first")
    wait_until(Path("waiting-0").exists)
    second = spawn(*small, "seed=0,1,2", name="second")
    wait_until(lambda: states().count(FINISHED) == 2)
    assert second.is_alive()
    if lock_holder_dies:
        first.kill()
    else:
        os.remove("waiting-0")
    assert (exit_code(first), exit_code(second)) == (-signal.SIGKILL if lock_holder_dies else 0, 0)
    assert [start["tag"] for start in starts()] == [0, 1, 2, 0][: 3 + lock_holder_dies]
    assert Path("second.out").read_text().count("finished  8") == 3
    assert lock_holder_dies or Path("first.out").read_text() == Path("second.out").read_text()


def test_twenty_trials_leave_no_memory_threads_or_open_files_behind(cli, small):
    def usage():
        objects = gc.get_objects()
        tensors = sum(obj.nbytes for obj in objects if type(obj) in (torch.Tensor, torch.nn.Parameter))
        return tensors, threading.active_count(), len(os.listdir("/dev/fd")), len(objects)

    Path("raise-7").touch()
    cli(*small, "seed=100,101")
    gc.collect()
    *before, object_count = usage()
    assert cli(*small, "seed=range(20)", "train.epochs=1").status == 1
    assert list(usage()[:3]) == before
    gc.collect()
    assert usage()[3] - object_count < 2000
