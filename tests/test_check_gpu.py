"""What scripts/check_gpu.py does when things go wrong. CI runs the whole script with --tiny, where nothing does."""

import argparse
import ast
import dataclasses
import importlib
import os
import subprocess
import sys
import time

import pytest
import torch

from scripts.environment import child_environment
from tests.conftest import OPTIONAL
from tests.runs import ENV, REPO, is_running, wait_until

FAKE_PARTS = """
import os, signal, subprocess, sys, time
part = sys.argv[1]
print({"machine": "A card", "speed": "Target: a ratio"}.get(part, f"This is {part}."))
if part == "tests":
    os.kill(os.getpid(), signal.SIGKILL)
if part == "resume":
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    print("child", subprocess.Popen(["sleep", "600"], start_new_session=True).pid)
    time.sleep(600)
"""


@pytest.fixture
def script(project, monkeypatch):
    """Imports a file of scripts/ as its neighbours do."""
    monkeypatch.syspath_prepend(REPO / "scripts")
    return importlib.import_module


def tiny():
    return argparse.Namespace(device="cpu", tiny=True, steps=None, rounds=1, deadline=time.monotonic() + 300)


def test_a_child_keeps_the_callers_python_path_wherever_it_works(project, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(["unpacked", "/site", "", str(REPO)]))
    assert child_environment()["PYTHONPATH"].split(os.pathsep) == [str(REPO), str(project / "unpacked"), "/site"]


@pytest.mark.skipif(sys.platform != "linux", reason="finds processes in /proc")
def test_a_part_that_crashes_or_hangs_hides_no_other_and_leaves_no_process(script, project, monkeypatch, capsys):
    check_gpu = script("check_gpu")
    monkeypatch.setattr(check_gpu, "PART_COMMAND", [sys.executable, "-c", FAKE_PARTS])
    monkeypatch.setattr(check_gpu, "SHARES", {"tests": 10, "resume": 1, "speed": 30})
    (report := project / "check_gpu.txt").write_text("An earlier report\n")
    assert check_gpu.main(["--minutes=1", f"--out={project}"]) == 1
    shown = capsys.readouterr().out
    assert report.read_text() == f"An earlier report\n{shown}"
    summary = [" ".join(line.partition(" after")[0].split()) for line in shown.splitlines()[-6:-1]]
    verdicts = ["tests FAILED with status -9", "resume FAILED: out of time", "speed passed"]
    assert summary == ["A card", "Target: a ratio", *verdicts]
    wait_until(lambda: not is_running(shown.partition("child ")[2].split()[0]))
    assert check_gpu.main(["--parts", "speed", f"--out={report}"]) == 0


def test_without_a_gpu_it_says_so_and_checks_nothing(project):
    command = [sys.executable, REPO / "scripts" / "check_gpu.py", "--out=report.txt"]
    done = subprocess.run(command, env=ENV, capture_output=True, text=True)
    assert done.returncode == 2
    assert "no CUDA GPU" in done.stdout
    assert "--tiny" in done.stdout


@pytest.mark.parametrize(("flag", "message"), [("--steps=5", "at least 24"), ("--out=file/report", "cannot write")])
def test_a_bad_flag_is_refused(script, project, capsys, flag, message):
    (project / "file").touch()
    with pytest.raises(SystemExit, match="2"):
        script("check_gpu").main([flag])
    assert message in capsys.readouterr().err


def test_a_run_with_state_that_no_checkpoint_holds_fails_the_resume_check(script, project, monkeypatch):
    resume = script("check_gpu_resume")
    (project / "mine.py").write_text(
        "def decay(run):\n"
        "    run.age = getattr(run, 'age', 0) + 1\n"
        "    next(run.model.parameters()).data.mul_(1 - run.age / 1000)\n"
    )
    monkeypatch.setattr(resume, "ENV", child_environment(project))
    with pytest.raises(resume.Failure, match="differs from an unbroken run in last weights"):
        resume.KilledRun.of("MLP", tiny(), project).check("callbacks=[{_target_:mine.decay,event:after_step}]")


def test_a_run_that_ends_before_its_kill_fails_the_resume_check(script, project):
    resume = script("check_gpu_resume")
    with pytest.raises(resume.Failure, match="not killed in mid-run, but ended with status 0"):
        resume.KilledRun.of("MLP", tiny(), project).check("run.pause_at=2")


def test_a_captured_case_without_replays_fails_on_a_gpu_with_runners_reason(script, project):
    resume = script("check_gpu_resume")
    for name, count in {"unbroken": 9, "killed": 4, "resumed": 0}.items():
        (project / f"{name}.replays").write_text(str(count))
    (run := project / "killed" / "run").mkdir(parents=True)
    (run / "run.log").write_text("12:00 WARNING run.graph: training eagerly, because of a sync.")
    with pytest.raises(resume.Failure, match=r"(?s)no graph was used.*because of a sync"):
        resume.describe_replays(project, "cuda")


def test_contenders_get_steps_by_their_speed_and_one_that_fails_hides_no_other(script, project, capsys):
    large, turns = script("benchmark_large"), []

    def contender(speed):
        return lambda work, device: turns.append(work.steps) or speed

    contenders = {"fast": contender(1e6), "broken": lambda *_: 1 / 0, "middling": contender(200), "slow": contender(1)}
    work = script("benchmark_workloads").large("MLP", project, tiny=True)
    speeds = large.race(contenders, work, "cpu", rounds=3, deadline=0, steps=None)
    assert speeds == {"fast": [1e6], "middling": [200], "slow": [1]}
    assert turns == [24, 24, 24, work.steps, 100, 24]
    assert "ZeroDivisionError" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("values", "at_most", "verdict"),
    [([0.1, 0.9, 0.9], False, "met"), ([0.8], False, "MISSED"), ([0.8], True, "met"), ([0.9], True, "MISSED")],
)
def test_the_median_is_set_against_its_target(script, capsys, values, at_most, verdict):
    script("benchmark_figures").print_target("a ratio", values, 0.85, at_most=at_most, judged=True)
    assert capsys.readouterr().out.endswith(f": {verdict}\n")


@pytest.mark.cuda
def test_the_hand_captured_loop_trains_by_replaying_a_graph(script, project):
    work = script("benchmark_workloads").large("MLP", project, tiny=True, batches=5)
    model = work.model()
    with script("graph_replays").counting_replays() as replays:
        script("benchmark_loops").hand_captured(dataclasses.replace(work, model=lambda: model, steps=100), "cuda")
    assert replays.count == 100
    assert torch.equal(model.eval()(work.inputs.to("cuda")).argmax(1).cpu(), work.targets)


def test_every_test_file_can_be_collected_with_runners_dependencies_alone():
    imported = set()
    for file in (REPO / "tests").rglob("test_*.py"):
        for node in ast.parse(file.read_bytes()).body:
            if isinstance(node, (ast.Import, ast.ImportFrom)):
                imported |= {getattr(node, "module", alias.name).partition(".")[0] for alias in node.names}
    required = {
        "hydra",
        "numpy",
        "omegaconf",
        "pyarrow",
        "pytest",
        "rich",
        "safetensors",
        "tensorboard",
        "torch",
        "yaml",
    }
    assert imported - sys.stdlib_module_names - required - {"runner", "scripts", "tests"} <= set(OPTIONAL)


def test_the_processes_divide_the_cuda_tests_of_one_file_and_each_runs_once(script, project, monkeypatch, capsys):
    part = script("check_gpu_tests")
    (project / "tests").mkdir()
    (project / "tests" / "test_without_a_mark.py").write_text("import a_library_that_is_missing")
    (project / "tests" / "test_marked.py").write_text(
        "import pytest\n"
        "def test_other(): assert False\n"
        "@pytest.mark.cuda\n"
        "@pytest.mark.parametrize('number', range(5))\n"
        "def test_one(number): open(f'{number}.ran', 'x')\n"
    )
    monkeypatch.setattr(part, "REPO", project)
    monkeypatch.setattr(part, "usable_cores", lambda: 4)
    part.run_cuda_tests(argparse.Namespace(device="cuda", deadline=time.monotonic() + 300), project)
    shown = capsys.readouterr().out
    assert all(count in shown for count in ("3 passed", "2 passed", "In all, 5 passed, 0 failed"))


def test_the_cuda_tests_start_without_setting_anything_up(project):
    for name in "runner", "conf":
        (project / name).symlink_to(REPO / name)
    (project / "scripts").mkdir()
    (project / "scripts" / "test.sh").symlink_to(REPO / "scripts" / "test.sh")  # There is no setup.sh beside it.
    (project / "test_one.py").write_text("import pytest\n@pytest.mark.cuda\ndef test_one(): pass\n")
    command = ["scripts/test.sh", "-m", "cuda", "test_one.py"]
    assert "1 passed" in subprocess.check_output(command, env=ENV | {"PYTHON": sys.executable}, text=True)
