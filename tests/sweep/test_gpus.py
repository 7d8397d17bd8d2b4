"""What CUDA allows a process only once: choosing its GPUs, and a device-side assert."""

import os
import signal
import subprocess
from pathlib import Path

import pytest
import torch

from runner.sweep.trials import Trial, TrialRunner
from tests.devices import needs_real_gpu
from tests.runs import COMMAND, REPO, assert_same_run, wait_until
from tests.sweep.sweep_helpers import FINISHED, exit_code, runs, starts, states

VISIBLE = "+hydra.job.env_set.CUDA_VISIBLE_DEVICES"


def shell_with_gpus(*arguments):
    env = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, [str(REPO), os.environ.get("PYTHONPATH")]))}
    return subprocess.run([*COMMAND, *arguments], capture_output=True, text=True, env=env, timeout=240)


def test_after_a_device_side_assert_the_other_trials_finish_in_new_processes(cli, small):
    Path("assert-1").touch()
    Path("kill-2").touch()
    swept = cli(*small, "seed=0,1,2,3")
    assert swept.status == 1
    assert "2 of 4 trials failed:\nTrial 2/4 (seed=1): RuntimeError: CUDA error: device-side" in swept.err
    assert "Trial 3/4 (seed=2): Its process died with exit status -9" in swept.err
    assert states().count(FINISHED) == 2
    assert [start["pid"] == os.getpid() for start in starts()] == [True, True, False, False]
    os.remove(f"broken-{os.getpid()}")
    assert cli(*small, "seed=3", "run.root=alone").status == 0
    ((name, alone),) = runs("alone").items()
    assert_same_run(alone, runs()[name])


def test_a_signal_to_the_sweep_saves_the_trial_in_its_new_process(small, spawn):
    Path("assert-0").touch()
    Path("wait-1").touch()
    process = spawn(*small, "seed=0,1,2")
    wait_until(Path("waiting-1").exists)
    os.kill(process.pid, signal.SIGINT)
    assert exit_code(process) == 128 + signal.SIGINT
    assert states()[1:] == [("paused", "signal", 5)]


def test_a_joblib_worker_goes_on_after_a_device_side_assert(cli, small, monkeypatch):
    pytest.importorskip("joblib")
    monkeypatch.setenv("PYTHONPATH", str(REPO), prepend=os.pathsep)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    for name in ("assert-0", "assert-1"):
        Path(name).touch()
    swept = cli(*small, "seed=0,1,2", "hydra/launcher=joblib", f"{VISIBLE}='14,15'")
    assert "2 of 3 trials failed" in swept.err
    assert states().count(FINISHED) == 1
    assert {start["CUDA_VISIBLE_DEVICES"] for start in starts()} <= {"14", "15"}


def test_on_several_ranks_the_trials_after_a_device_side_assert_say_why_they_did_not_start(monkeypatch):
    def train(trial):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    run = TrialRunner()
    errors = [run(Trial(number, "", None, ""), train).error for number in range(2)]
    assert errors[1].startswith("Not started, because trial 1 ended in a CUDA error")


ASSERTING_TASK = """
import torch
class Task:
    def __init__(self, seed):
        self.seed, self.calls = seed, 0
    def __call__(self, model, batch):
        self.calls += 1
        output = model(batch).sigmoid() * (float("nan") if self.seed == 0 and self.calls > 3 else 1)
        loss = torch.nn.functional.binary_cross_entropy(output, torch.ones_like(output))
        loss.item()
        return loss
"""


@pytest.mark.cuda
@needs_real_gpu
@pytest.mark.parametrize("placement", ["device", "host"])
def test_a_real_device_side_assert_fails_only_its_trial(small, placement):
    Path("mine.py").write_text(ASSERTING_TASK)
    task = ["task=custom", "task._target_=mine.Task", "+task.seed=${seed}"]
    swept = shell_with_gpus(*small, *task, "seed=0,1", "run.device=cuda", f"run.placement={placement}")
    assert swept.returncode == 1, swept.stderr
    assert "1 of 2 trials failed" in swept.stderr
    assert "device-side assert" in swept.stderr
    assert states().count(FINISHED) == 1


def test_the_visible_gpus_are_set_before_anything_asks_for_them(cli, small, monkeypatch):
    seen, before = set(), os.environ.get("CUDA_VISIBLE_DEVICES")
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "is_initialized", lambda: False)
        patch.setattr(torch.cuda, "is_available", lambda: bool(seen.add(os.environ.get("CUDA_VISIBLE_DEVICES"))))
        assert cli(*small, "seed=1,2", f"{VISIBLE}=7").status == 0
    assert seen == {"7"}
    assert os.environ.get("CUDA_VISIBLE_DEVICES") == before


@pytest.mark.parametrize("value", ["${seed}", "${hydra:job.num}", "${hydra.job.num}"])
def test_other_gpus_for_each_trial_are_refused(cli, small, value):
    swept = cli(*small, "seed=1,2", f"{VISIBLE}={value}")
    assert swept.status == 2
    assert "CUDA_VISIBLE_DEVICES: CUDA reads this once in a process" in swept.err
    assert not os.path.exists("outputs")


def test_a_variable_that_decides_neither_the_gpu_nor_the_bits_may_differ_between_trials(cli, small):
    assert cli(*small, "seed=1,2", "+hydra.job.env_set.NCCL_DEBUG_FILE=${hydra:job.num}").status == 0
    assert states() == [FINISHED] * 2


@pytest.mark.cuda
def test_other_gpus_are_refused_once_cuda_has_started(cli, small):
    torch.zeros(1, device="cuda")
    swept = cli(*small, "seed=1,2", f"{VISIBLE}=99")
    assert swept.status == 2
    assert "CUDA_VISIBLE_DEVICES: this process has started CUDA already" in swept.err


@pytest.mark.cuda
@needs_real_gpu
def test_a_sweep_that_hides_the_gpus_trains_on_the_cpu(small):
    swept = shell_with_gpus(*small, "seed=1", f"{VISIBLE}=''")
    assert swept.returncode == 0, swept.stderr
    assert " on cpu." in swept.stderr
