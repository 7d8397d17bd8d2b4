"""What the user keeps under checkpoints/ is not taken for a checkpoint."""

import shutil
from pathlib import Path

import pytest

from runner.checkpoint_names import checkpoint_name, step_in_name
from runner.mirror.head import checkpoint_steps, step_of
from runner.rundir.directory import RunDirectory
from runner.rundir.provenance import read_attempts
from runner.sharing.branches import saved_steps
from tests.editing import write
from tests.mirror.machines import head
from tests.resuming import SMALL, train
from tests.runs import assert_same_run

OTHERS = ["step-2", "step-99", "step-0000000002", "step-000000002.copy", "step-best", "000000002"]


@pytest.mark.parametrize("step", [0, 120, 10**10])
def test_a_name_gives_its_step(step):
    assert step_in_name(checkpoint_name(step)) == step_of(f"checkpoints/{checkpoint_name(step)}/state.json") == step


@pytest.mark.parametrize("name", OTHERS)
def test_another_name_is_no_checkpoint(name, tmp_path):
    write({tmp_path / "checkpoints" / name / "manifest.json": '{"step": 2, "files": ["adapter.pt"]}'})
    run = RunDirectory(tmp_path)
    assert (run.has_checkpoint(), saved_steps(run)) == (False, [])


def test_the_users_folders_outlast_a_resume_and_pruning(project, caplog):
    job = [*SMALL, "run.checkpoint.every_steps=2"]
    checkpoints = Path(train(*job, "run.pause_at=3")["dir"], "checkpoints")
    write(files := {checkpoints / name / "adapter.pt": name for name in OTHERS})
    train(*job)
    assert_same_run(train(*job), train(*job, "run.root=fresh"))
    assert ({file: file.read_text() for file in files}, "WARNING" in caplog.text) == (files, False)


def test_a_checkpoint_that_release_1_saved_in_the_users_folder_is_resumed_and_kept(project):
    job = [*SMALL, "run.checkpoint.every_steps=2"]
    run = RunDirectory(train(*job, "run.pause_at=3")["dir"])
    for step, path in run.checkpoints_with_steps():
        (path.rename(run.checkpoints / f"step-{step}") / "adapter.pt").touch()
    assert_same_run(train(*job), train(*job, "run.root=fresh"))
    assert [attempt["step"] for attempt in read_attempts(run)] == [0, 3]
    assert sorted(path.parent.name for path in run.checkpoints.glob("*/adapter.pt")) == ["step-2", "step-3"]


def test_the_users_copy_of_a_checkpoint_stands_in_if_that_is_damaged(project):
    job = [*SMALL, "run.checkpoint.every_steps=2"]
    run = RunDirectory(train(*job, "run.pause_at=4")["dir"])
    shutil.copytree(newest := run.checkpoints_newest_first()[0], run.checkpoints / "step-4")
    (newest / "state.json").write_text("")
    assert_same_run(train(*job), train(*job, "run.root=fresh"))
    assert [attempt["step"] for attempt in read_attempts(run)] == [0, 4]


def test_a_mirror_takes_a_users_folder_only_if_it_holds_a_checkpoint(project):
    pytest.importorskip("obstore")
    mirror = f"run.mirror=file://{project}/store"
    run = RunDirectory(train(*SMALL, "run.pause_at=3")["dir"])
    run.checkpoints_newest_first()[0].rename(run.checkpoints / "step-3")
    write({run.checkpoints / "step-99/adapter.pt": ""})
    train(*SMALL, "run.pause_at=4", mirror)
    assert checkpoint_steps(head(mirror.partition("=")[2]).files) == [3, 4]
    assert [attempt["step"] for attempt in read_attempts(train(*SMALL, mirror, "run.root=other")["dir"])] == [0, 3, 4]


def test_a_run_is_ahead_of_its_mirror_if_only_the_users_copy_of_its_checkpoint_is_intact(project):
    pytest.importorskip("obstore")
    job, mirror = [*SMALL, "run.log_every=1"], f"run.mirror=file://{project}/store"
    train(*job, "run.pause_at=2", mirror)
    run = RunDirectory(train(*job, "run.pause_at=6")["dir"])
    shutil.copytree(newest := run.checkpoints_newest_first()[0], run.checkpoints / "step-6")
    (newest / "state.json").write_text("")
    assert_same_run(train(*job, mirror), train(*job, "run.root=fresh"))
