import contextlib
import errno
import itertools
import os
import resource
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from runner.errors import RunError
from runner.state.checkpoints import Checkpoints
from runner.state.manifest import prepend_checksum
from scripts.crash_test import outcome
from tests.disk import contents, intercept
from tests.resuming import SMALL, at_step, train
from tests.runs import assert_same_run, directory, history, result, weights

pytestmark = pytest.mark.usefixtures("project")

TINY = [*SMALL, "train.max_steps=6", "run.checkpoint.every_seconds=null"]


def paused_at_2_and_4(*overrides):
    train(*TINY, *overrides, "run.pause_at=2")
    return directory(train(*TINY, *overrides, "run.pause_at=4"))


def put_back(copy, run):
    shutil.rmtree(run)
    shutil.copytree(copy, run)


def test_a_failure_of_each_file_operation_in_turn_leaves_a_run_that_resumes_exactly(monkeypatch):
    """The attempt that fails recovers, logs, saves, prunes, publishes its weights, tests and finishes."""
    config = [*TINY, "optimizer=sgd", "optimizer.momentum=0"]
    expected, run = outcome(directory(train(*config, "run.root=unbroken"))), paused_at_2_and_4(*config)
    shutil.copytree(run, "start")
    failed = set()
    for fail_at in itertools.count():
        put_back("start", run)
        seen = []

        def fail(name, target, seen=seen, fail_at=fail_at):
            seen.append(f"{name} {target}")
            if len(seen) == fail_at + 1:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        with monkeypatch.context() as patch:
            intercept(patch, fail)
            try:
                train(*config)
                message = None
            except RunError as error:
                message = str(error)
        if len(seen) <= fail_at:
            break
        failed.add(seen[fail_at])
        assert message is None or ("No space left" in message and message.endswith("again.")), seen[fail_at]
        assert outcome(directory(train(*config))) == expected, seen[fail_at]
        assert not [*run.rglob("*.partial"), *run.glob("checkpoints/damaged-*")], seen[fail_at]
    assert {call.split()[0] for call in failed} >= {"mkdir", "write", "fsync", "rename", "replace", "unlink", "rmdir"}
    for name in ("manifest.json", "tensors-", "last.safe", "best.safe", "result.json", "metrics.jsonl", "tfevents"):
        assert any(call.startswith("write") and name in call for call in failed), name


def test_any_damaged_byte_or_missing_file_in_the_newest_checkpoint_leads_to_the_unbroken_result(caplog):
    expected, run = outcome(directory(train(*TINY, "run.root=unbroken"))), paused_at_2_and_4()
    shutil.copytree(run, "start")
    files = sorted((run / "checkpoints" / "step-000000004").iterdir())

    @settings(max_examples=30)
    @given(st.sampled_from(files), st.sampled_from(["flip", "flip", "cut", "delete"]), st.data())
    def check(file, harm, data):
        put_back("start", run)
        content = bytearray(file.read_bytes())
        position = data.draw(st.integers(0, len(content) - 1))
        content[position] ^= data.draw(st.integers(1, 255))
        file.unlink() if harm == "delete" else file.write_bytes(content if harm == "flip" else content[:position])
        caplog.clear()
        assert outcome(directory(train(*TINY))) == expected
        assert "Using step 2 instead" in caplog.text
        assert len(list(run.glob("checkpoints/damaged-000000004-*"))) == 1

    check()


@pytest.mark.parametrize("view", ["result.json", "weights/best.safetensors", "config.yaml", "provenance.json"])
def test_a_damaged_view_is_written_anew(view):
    (paused_at_2_and_4() / view).write_text("{")
    assert_same_run(train(*TINY), train(*TINY, "run.root=unbroken"))


def training(run):
    return {path: data for path, data in contents(run).items() if path.name not in ("run.log", ".lock")}


def test_with_no_intact_checkpoint_every_rerun_fails_and_nothing_is_deleted(cli):
    run = paused_at_2_and_4()
    for file in run.glob("checkpoints/*/state.json"):
        file.write_text("{}")
    before = training(run)
    for resume in ("auto", "force"):
        ended = cli(*TINY, f"run.resume={resume}")
        assert (ended.status, "is intact" in ended.err, "Traceback" in ended.err) == (1, True, False)
    assert training(run) == before
    assert cli(*TINY, "run.resume=restart").status == 0


def test_a_run_whose_checkpoints_are_gone_does_not_start_afresh(cli):
    run = paused_at_2_and_4()
    shutil.rmtree(run / "checkpoints")
    before, ended = training(run), cli(*TINY)
    assert (ended.status, "checkpoints are gone" in ended.err) == (1, True)
    assert training(run) == before


def test_a_newer_format_is_reported_as_that(cli):
    run = paused_at_2_and_4()
    (run / "checkpoints/step-000000004/manifest.json").write_bytes(prepend_checksum(b'"format": 99}'))
    before, ended = training(run), cli(*TINY)
    assert (ended.status, "Upgrade" in ended.err, "damaged" in ended.err) == (1, True, False)
    assert training(run) == before


def test_a_crafted_checkpoint_cannot_name_code_for_the_run_to_import(project, cli):
    (project / "payload.py").write_text("open('ran', 'w').close()")
    (project / "a.csv").write_text("x,y\n" + "".join(f"{row * row % 37 / 7},{row % 2}\n" for row in range(40)))
    config = [*TINY, "data=table", "data.path=a.csv", "data.target=y"]
    checkpoints = Checkpoints(directory(train(*config, "run.pause_at=2")) / "checkpoints")
    step, state = checkpoints.load()
    state["schema"]["columns"][0] |= {"type": "payload.Field", "state": {"fitted": None, "numbers": 1}}
    checkpoints.save(step, state)
    ended = cli(*config)
    assert (ended.status, "payload.Field" in ended.err) == (1, True)
    cli(*config, f"init.source={checkpoints.directory.parent}")
    assert not (project / "ran").exists()


@contextlib.contextmanager
def files_limited_to(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_file_size_limit_is_a_clear_error_and_the_checkpoint_stays_whole(cli):
    config = [*TINY, "model.width=256"]
    run = paused_at_2_and_4(*config)
    with files_limited_to((run / "weights/last.safetensors").stat().st_size * 2):
        ended = cli(*config)
    assert (ended.status, "Cannot save the checkpoint of step 6" in ended.err) == (1, True)
    assert sorted(os.listdir(run / "checkpoints")) == ["step-000000002", "step-000000004"]
    assert_same_run(train(*config), train(*config, "run.root=unbroken"))


@pytest.fixture
def small_disk(project):
    """`outputs` as a file system of 1 MiB."""
    path = project / "outputs"
    path.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", path]
    if sys.platform != "linux" or not shutil.which("mount") or subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("needs the right to mount a tmpfs")
    yield path
    subprocess.run(["umount", "--lazy", path], check=True)


def test_a_disk_that_really_fills_up_is_a_clear_error_wherever_it_does(small_disk, cli):
    paused_at_2_and_4()
    with open(small_disk / "ballast", "wb", buffering=0) as ballast:
        ballast.write(bytes(2**20))
        messages = []
        while (ended := cli(*TINY)).status:
            assert (ended.status, "No space left" in ended.err, "Traceback" in ended.err) == (1, True, False)
            assert "damaged" not in ended.err
            messages.append(ended.err)
            ballast.truncate(os.fstat(ballast.fileno()).st_size - 3 * 4096)
    assert any("Cannot write" in message for message in messages)
    assert any("Cannot save the checkpoint" in message for message in messages)
    assert outcome(directory(train(*TINY))) == outcome(directory(train(*TINY, "run.root=unbroken")))


def test_a_read_only_disk_is_a_clear_error_but_a_finished_run_still_answers(small_disk, cli):
    paused_at_2_and_4()
    train(*TINY, "seed=1")
    subprocess.run(["mount", "-o", "remount,ro", small_disk], check=True)
    for seed in (0, 2):
        ended = cli(*TINY, f"seed={seed}")
        assert (ended.status, "Read-only" in ended.err, "writable" in ended.err) == (1, True, True)
    assert "Finished" in cli(*TINY, "seed=1").out


def overflow_next_step(runner):
    hook = runner.model.register_forward_hook(lambda _, __, output: (hook.remove(), output * float("inf"))[1])


def spoil_weights(runner):
    next(runner.model.parameters()).detach().view(-1)[0] = float("nan")


def spoil_optimizer(runner):
    next(iter(runner.optimizers["main"].state.values()))["exp_avg_sq"].view(-1)[0] = float("inf")


@pytest.mark.parametrize(
    ("step", "spoil", "named", "cause"),
    [
        (4, overflow_next_step, 5, "training loss is nan"),
        (6, spoil_weights, 6, "weight is not finite"),
        (6, spoil_optimizer, 6, "exp_avg_sq is not finite"),
    ],
)
def test_a_diverged_run_fails_at_its_step_commits_nothing_bad_and_is_not_retried(cli, step, spoil, named, cause):
    with pytest.raises(RunError, match=f"diverged at step {named}: .*{cause}"):
        train(*TINY, "run.checkpoint.every_steps=2", callbacks=[at_step(step, spoil)])
    (run,) = Path("outputs").iterdir()
    assert result(run).items() >= {"status": "failed", "reason": "diverged", "step": named}.items()
    assert list(Checkpoints(run / "checkpoints").committed()) == [2, 4]
    assert all(tensor.isfinite().all() for which in ("last", "best") for tensor in weights(run, which).values())
    before, again = contents(run), cli(*TINY)
    assert (again.status, f"step {named}" in again.err, "run.resume=restart" in again.err) == (1, True, True)
    assert contents(run) == before


def test_too_high_a_learning_rate_ends_with_status_1_however_often_the_run_saves(cli):
    config = [*SMALL, "optimizer=sgd", "optimizer.lr=1e9"]
    rare, often = cli(*config), cli(*config, "run.root=often", "run.checkpoint.every_steps=1")
    assert (rare.status, often.status, "Traceback" in rare.err) == (1, 1, False)
    (one,), (other,) = (map(result, Path(root).iterdir()) for root in ("outputs", "often"))
    assert one["step"] - other["step"] in (0, 1)  # A save can see bad weights one step before they give a bad loss.


def test_a_step_that_the_fp16_scaler_skips_is_no_divergence():
    config, callbacks = [*TINY, "train.precision=fp16"], [at_step(3, overflow_next_step)]
    expected = train(*config, "run.root=unbroken", callbacks=callbacks)
    assert all(torch.tensor(line["train/loss"]).isfinite() for line in history(expected))
    state = Checkpoints(directory(train(*config, "run.pause_at=4", callbacks=callbacks)) / "checkpoints").load()[1]
    assert state["meter"]["skips"] == 1
    assert_same_run(train(*config), expected)
