import os
import signal
import subprocess
import threading
from pathlib import Path

import pytest
import torch
from hydra.core.config_store import ConfigStore
from hydra.types import RunMode

from runner.cli.composing import Composer
from tests.runs import ENV, wait_until
from tests.sweep.sweep_helpers import FINISHED, assert_same_runs, exit_code, starts, states, trials

pytest.importorskip("joblib")
pytest.importorskip("submitit")

JOBLIB = ["hydra/launcher=joblib", "hydra.launcher.n_jobs=2"]


@pytest.fixture(autouse=True)
def _workers_find_runner(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", ENV["PYTHONPATH"])


def wait_for_trials(*tags):
    wait_until(lambda: all(Path(f"waiting-{tag}").exists() for tag in tags))


def live_processes(group):
    table = subprocess.run(["ps", "-A", "-o", "pgid=,stat="], capture_output=True, text=True).stdout
    return [row for row in map(str.split, table.splitlines()) if row[0] == str(group) and row[1][0] != "Z"]


def test_joblib_divides_gpus_and_cores_and_a_dead_worker_fails_only_its_trial(cli, small, monkeypatch):
    for name in ("wait-0", "die-1"):
        Path(name).touch()
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "device_count", lambda: 2)
        patch.setattr(torch, "get_num_threads", lambda: 8)
        patch.setattr(os, "sched_getaffinity", lambda _: range(6), raising=False)
        patch.setenv("CUDA_VISIBLE_DEVICES", "14,15")
        swept = cli(*small, "seed=0,1,2", "hydra/launcher=joblib", "run.resume=restart")
    assert swept.status == 1
    assert not list(Path("outputs").glob("*.old-*"))  # The trials that were cut off have resumed.
    assert "1 of 3 trials failed:\nTrial 2/3 (seed=1): Its worker" in swept.err
    assert states().count(FINISHED) == 2
    assert {start["OMP_NUM_THREADS"] for start in starts()} == {"3"}
    assert {start["CUDA_VISIBLE_DEVICES"] for start in starts()} == {"14", "15"}


@pytest.mark.parametrize("option", ["max_nbytes=1GB", "prefer=thread", "batch_size=0"])
def test_an_option_that_joblib_refuses_ends_the_sweep_before_its_first_trial(cli, small, option):
    refused = cli(*small, "seed=0,1", *JOBLIB, f"hydra.launcher.{option}")
    assert (refused.status, "joblib refuses these options" in refused.err, states()) == (2, True, [])


def test_no_trial_replaces_the_executor_that_earlier_use_of_joblib_has_left(cli, small, monkeypatch):
    """That waits for whatever another trial's thread has just submitted to it."""
    from joblib import Parallel
    from joblib.externals.loky import ProcessPoolExecutor

    Parallel(n_jobs=2)([])
    threads, shutdown = set(), ProcessPoolExecutor.shutdown

    def note_thread(*args, **kwargs):
        threads.add(threading.current_thread())
        shutdown(*args, **kwargs)

    monkeypatch.setattr(ProcessPoolExecutor, "shutdown", note_thread)
    assert (cli(*small, "seed=0", *JOBLIB).status, threads) == (0, {threading.current_thread()})


@pytest.mark.parametrize(("send", "signum"), [(os.kill, signal.SIGTERM), (os.killpg, signal.SIGINT)])
def test_a_signal_saves_the_trials_of_joblibs_workers_and_stops(cli, small, spawn, send, signum):
    for name in ("wait-0", "wait-1"):
        Path(name).touch()
    process = spawn(*small, "seed=0,1,2", *JOBLIB)
    wait_for_trials(0, 1)
    send(process.pid, signum)
    assert exit_code(process) == 128 + signum
    assert states() == [("paused", "signal", 5)] * 2
    assert "Traceback" not in Path("process.err").read_text()
    assert cli(*small, "seed=0,1,2").status == cli(*small, "seed=0,1,2", "run.root=unbroken").status == 0
    assert_same_runs("outputs", "unbroken")


def test_no_worker_outlives_a_killed_parent_not_even_an_idle_one(small, spawn):
    Path("wait-0").touch()
    process = spawn(*small, "seed=0", *JOBLIB)
    wait_for_trials(0)
    assert len(live_processes(process.pid)) >= 3
    process.kill()
    wait_until(lambda: not live_processes(process.pid), seconds=60)


def test_a_search_runs_in_joblibs_workers_with_the_users_dataset_and_loader_processes(cli, small):
    Path("rows.py").write_text(
        "import torch\nclass Rows:\n    def __len__(self): return 100\n"
        "    def __getitem__(self, index): return torch.tensor([index % 2, 1.0]), index % 2\n"
    )
    small += ["data=custom", "data.train._target_=rows.Rows", "run.workers=1", "train.batch_size=20"]
    search = ["hydra/sweeper=search", "hydra.sweeper.n_trials=5", "optimizer.lr=tag(log,interval(1e-4,1e-1))"]
    assert cli(*small, *search, *JOBLIB).status == 0
    assert {trial["state"] for trial in trials()} == {"finished", "pruned"}
    assert len(trials()) == len(starts()) == 5
    assert os.getpid() not in {start["pid"] for start in starts()}


def test_joblib_uses_loky_whatever_backend_is_configured(cli, small):
    assert cli(*small, "seed=0", *JOBLIB, "hydra.launcher.backend=multiprocessing").status == 0
    assert states() == [FINISHED]


def test_a_preempted_submitit_job_saves_and_is_requeued(cli, small, spawn):
    for name in ("term-0", "wait-0"):  # As on Slurm: SIGTERM first, which alone must not end the job.
        Path(name).touch()
    process = spawn(*small, "seed=0", "hydra/launcher=submitit_local")
    wait_for_trials(0)
    os.kill(starts()[-1]["pid"], signal.SIGUSR2)
    assert exit_code(process) == 0
    first, same, requeued = starts()
    assert [start["step"] for start in starts()] == [0, 3, 5]
    assert first["pid"] == same["pid"] != requeued["pid"]
    cli(*small, "seed=0", "run.root=unbroken")
    assert_same_runs("outputs", "unbroken")


def test_the_slurm_config_requeues_at_its_time_limit(project):
    config = Composer().compose(["hydra/launcher=submitit_slurm"], RunMode.MULTIRUN)
    assert config.hydra.launcher.max_num_timeout == 100


def test_a_missing_launcher_says_what_to_install(cli, monkeypatch):
    Composer()
    monkeypatch.delitem(ConfigStore.instance().repo["hydra"]["launcher"], "submitit_slurm.yaml")
    swept = cli("-m", "hydra/launcher=submitit_slurm")
    assert swept.status == 2
    assert "pip install '.[slurm]'" in swept.err
