import os
import subprocess

import numpy as np
import pytest

from runner.errors import UsageError
from runner.rundir.directory import RunDirectory
from runner.rundir.lock import RunLock
from runner.rundir.provenance import read_attempts, record_attempt

ID = "0123456789ab"


def trained(root):
    run = RunDirectory.find(root, "a", ID)
    (run.checkpoints / "step-000000001").mkdir(parents=True, exist_ok=True)
    run.tensorboard.mkdir(exist_ok=True)
    (run.tensorboard / "events.out.tfevents.1.runner").touch()
    return run


@pytest.mark.parametrize(
    ("name", "label"), [("../a b/c", "a_b_c"), (None, "run"), ("-x", "x"), ("größe", "größe"), ("x" * 300, "x" * 48)]
)
def test_a_new_directory_has_a_safe_name_and_is_not_yet_made(tmp_path, name, label):
    assert RunDirectory.find(tmp_path / "out", name, ID).path == tmp_path / "out" / f"{label}-{ID}"
    assert os.listdir(tmp_path) == []


def test_a_run_is_found_by_its_id_under_any_name(tmp_path):
    run = trained(tmp_path / "[x]")
    assert RunDirectory.find(tmp_path / "[x]", "other", ID).path == run.path


def test_the_result_is_strict_json(tmp_path):
    run = RunDirectory(tmp_path)
    assert run.read_result() is None
    run.write_result({"status": "failed", "metrics": {"a": float("nan"), "b": np.float32("inf"), "c": np.int64(2)}})
    assert run.read_result() == {"status": "failed", "metrics": {"a": None, "b": None, "c": 2}}


@pytest.mark.parametrize("content", [b"", b'{"status": "fin', b"[]", b"\xff\xfe\0"])
def test_damaged_files_are_reported_as_such(tmp_path, content):
    run = RunDirectory(tmp_path)
    run.result.write_bytes(content)
    run.config.write_bytes(content)
    assert run.read_result() is None
    assert run.read_config_fast() is None
    with pytest.raises(UsageError, match=r"config\.yaml"):
        run.read_config()


def test_restart_keeps_each_old_run_out_of_sight(tmp_path):
    moved = [trained(tmp_path).prepare_restart() for _ in range(2)]
    assert [RunDirectory(path).has_checkpoint() for path in set(moved)] == [True, True]
    assert not RunDirectory.find(tmp_path, "a", ID).has_checkpoint()
    assert not list(tmp_path.rglob("*tfevents*"))


def torchrun(job, count, agent=None):
    log = {"TORCHELASTIC_ERROR_FILE": f"/tmp/{agent}/attempt_{count}/0/error.json"} if agent else {}
    return {"TORCHELASTIC_RUN_ID": job, "TORCHELASTIC_RESTART_COUNT": str(count)} | log


def slurm(job, count=""):
    return {"SLURM_JOB_ID": job, "SLURM_RESTART_COUNT": str(count)}


@pytest.mark.parametrize(
    "launches",
    [
        [(torchrun("j", 1), False), (torchrun("j", 2), False), (torchrun("j", 0), True), (torchrun("k", 1), True)],
        [(torchrun("none", 1, "a"), False), (torchrun("none", 1, "a"), False), (torchrun("none", 2, "b"), True)],
        [(slurm("7"), True), (slurm("7", 1), False), (slurm("7", 1), True), (slurm("8", 2), True)],
        [(slurm("7", 1) | torchrun("x", 0), False), (slurm("7", 1) | torchrun("x", 1), False)],
        [({"SUBMITIT_LOCAL_JOB_ID": "5"}, False), ({"SUBMITIT_LOCAL_JOB_ID": "6"}, True), ({}, True), ({}, True)],
    ],
)
def test_a_person_restarts_a_run_but_a_launcher_does_not(tmp_path, monkeypatch, launches):
    first = {key: "0" if key.endswith("COUNT") else value for key, value in launches[0][0].items()}
    monkeypatch.setattr(os, "environ", first)
    assert RunDirectory.find(tmp_path, "a", ID).prepare_restart() is None
    for environment, moves in launches:
        monkeypatch.setattr(os, "environ", environment)
        run = trained(tmp_path)
        assert (run.prepare_restart() is not None) == moves
        assert run.has_checkpoint() != moves


def test_only_a_new_directory_without_training_is_discarded(tmp_path):
    run = RunDirectory.find(tmp_path, "a", ID)
    run.prepare_restart()
    with RunLock(run) as lock:
        run.write_config({"a": 1})
        assert run.discard(lock)
    assert os.listdir(tmp_path) == []
    with RunLock(run) as lock:
        assert not trained(tmp_path).discard(lock)
    (run.checkpoints / "step-000000001").rmdir()
    with RunLock(run) as lock:
        assert not run.discard(lock)


def test_each_attempt_is_recorded_with_its_git_state(tmp_path, monkeypatch):
    project = tmp_path / "project"
    project.mkdir()
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path.parent))
    monkeypatch.chdir(tmp_path)
    record_attempt(tmp_path, {"overrides": ["a=1"]})
    monkeypatch.chdir(project)
    (project / "net.py").touch()
    subprocess.run("git init -q -b trunk && git add net.py", shell=True, check=True)
    record_attempt(tmp_path, {"overrides": []})
    first, second = read_attempts(tmp_path)
    assert (first["git"], first["overrides"], first["versions"]["numpy"]) == (None, ["a=1"], np.__version__)
    assert (second["git"]["branch"], second["git"]["dirty"]) == ("trunk", True)


def test_damaged_provenance_is_kept_beside_the_new(tmp_path):
    (tmp_path / "provenance.json").write_text("{")
    record_attempt(tmp_path, {})
    assert len(read_attempts(tmp_path)) == 1
    assert (tmp_path / "provenance.damaged").read_text() == "{"
