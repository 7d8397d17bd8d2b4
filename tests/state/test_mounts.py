"""Mounts that cannot rename a directory, drives that reorder writes, and locks that hold on one node only."""

import errno
import fcntl
import itertools
import os
from pathlib import Path

import pytest

import runner
from runner import atomic
from runner.errors import RunError, explain_write_errors
from runner.rundir import lock
from runner.state.checkpoints import Checkpoints
from tests.disk import contents, intercept
from tests.runs import assert_same_run, directory

TINY = ["model.width=8", "model.depth=1", "train.max_steps=6", "run.checkpoint.every_steps=1"]


def refuse_renames(patch, number, refuses=os.path.isdir):
    def wrap(real):
        def rename(source, target):
            if refuses(source):
                raise OSError(number, os.strerror(number), str(source), None, str(target))
            real(source, target)

        return rename

    for name in ("rename", "replace"):
        patch.setattr(os, name, wrap(getattr(os, name)))


@pytest.mark.parametrize(
    ("number", "refuses"), [(errno.EMFILE, os.path.isdir), (errno.EACCES, lock.is_locked)], ids=["gcsfuse", "WSL"]
)
def test_a_run_saves_resumes_restarts_and_cleans_up_on_such_a_mount(cli, monkeypatch, number, refuses):
    expected = runner.run([*TINY, "run.root=unbroken"])
    refuse_renames(monkeypatch, number, refuses)
    assert cli(*TINY, "data.split.val=0", "run.checkpoint.keep_best=1").status == 2
    assert os.listdir("outputs") == []
    run = directory(runner.run([*TINY, "run.pause_at=4"]))
    (run / "checkpoints/step-000000004/state.json").write_text("damaged")
    assert_same_run(runner.run(TINY), expected)
    assert [name[:14] for name in sorted(os.listdir(run / "checkpoints"))] == [
        *("damaged-000000", "step-000000005", "step-000000006")
    ]
    assert runner.run([*TINY, "run.resume=restart", "run.pause_at=1"])["step"] == 1
    assert_same_run(f"{run}.old-1", expected)


@pytest.mark.parametrize("earlier", [[], [1]], ids=["first save", "save and prune"])
def test_a_kill_at_any_instant_there_leaves_the_old_or_the_new_state(tmp_path, monkeypatch, caplog, earlier):
    refuse_renames(monkeypatch, errno.ENOSYS)
    store, snapshots = Checkpoints(tmp_path / "live", keep=1), []
    for step in earlier:
        store.save(step, step)
    with monkeypatch.context() as patch:
        intercept(patch, lambda *_: snapshots.append(contents(store.directory)))
        store.save(2, 2)
    results = []
    for index, snapshot in enumerate(snapshots):
        killed = Checkpoints(tmp_path / str(index), keep=1)
        killed.directory.mkdir()
        for path, data in sorted(snapshot.items()):
            copy = killed.directory / path.relative_to(store.directory)
            copy.mkdir() if data is False else copy.write_bytes(data)
        results.append(killed.load())
        killed.save(2, 2)
        assert os.listdir(killed.directory) == ["step-000000002"]
    assert [result for result, _ in itertools.groupby(results)] == [(1, 1) if earlier else None, (2, 2)]
    assert not caplog.text


@pytest.mark.parametrize(("make", "cause"), [(Path.mkdir, "rename a directory"), (Path.touch, "rename a file")])
def test_any_other_refused_rename_names_the_cause(tmp_path, monkeypatch, make, cause):
    refuse_renames(monkeypatch, errno.EACCES, os.path.exists)
    make(tmp_path / "old")
    with pytest.raises(RunError, match=cause), explain_write_errors(tmp_path):
        os.rename(tmp_path / "old", tmp_path / "new")


@pytest.mark.parametrize("supported", [True, False])
def test_on_macos_every_sync_is_a_full_one_where_the_disk_has_it(tmp_path, monkeypatch, supported):
    calls = []

    def full_sync(_, command):
        calls.append(command)
        if not supported:
            raise OSError(errno.ENOTSUP, "")

    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", full_sync)
    monkeypatch.setattr(os, "fsync", lambda _: calls.append("fsync"))
    Checkpoints(tmp_path).save(1, 1)
    atomic.write_text(tmp_path / "file", "text")
    assert calls == ([51] if supported else [51, "fsync"]) * 8


@pytest.mark.parametrize(
    ("mount", "node", "warns"),
    [
        ("lustre mgs:/fs rw,localflock", "other", True),
        ("nfs host:/fs rw,vers=3,nolock", "other", True),
        ("fuse.gcsfuse bucket rw", "other", True),
        ("nfs host:/fs rw,vers=3,nolock", os.uname().nodename, False),
        ("nfs4 host:/nolock rw,local_lock=none", "other", False),
    ],
)
def test_a_lock_that_cannot_see_the_last_holders_node_warns(tmp_path, monkeypatch, caplog, mount, node, warns):
    device = tmp_path.stat().st_dev
    (tmp_path / "mounts").write_text(f"36 35 {os.major(device)}:{os.minor(device)} / /fs rw shared:1 - {mount}\n")
    monkeypatch.setattr(lock, "_MOUNTS", tmp_path / "mounts")
    (tmp_path / ".lock").write_text(f"process 1 on {node}, since today")
    with lock.RunLock(tmp_path):
        assert ("on one node only" in caplog.text) == warns
