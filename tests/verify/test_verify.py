"""Most tests run the attempts in this process, each with the user's module imported anew. The last use real ones."""

import math
import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest

from runner.verify import plan
from tests.runs import COMMAND, ENV, REPO, is_running, shell, wait_until
from tests.verify.in_process import attempt_in_this_process

ROWS = ["data=custom", "data.train._target_=subjects.Rows", "+data.train.size=2000"]


def model(name="Net"):
    return ["model=custom", f"model._target_=subjects.{name}"]


def task(name):
    return [*model(), "task=custom", f"task._target_=subjects.{name}"]


def callback(name):
    return [*model(), f"callbacks=[{{_target_:subjects.{name}}}]"]


@pytest.fixture
def scratch(project, tmp_path_factory, monkeypatch):
    """The folder for temporary files, beside a project that has subjects.py."""
    shutil.copy(Path(__file__).with_name("subjects.py"), project)
    folder = tmp_path_factory.mktemp("tmp")
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


@pytest.fixture
def verify(cli, scratch, monkeypatch):
    attempt_in_this_process(monkeypatch, "subjects")
    monkeypatch.setattr(plan, "_MAX_STEPS", 24)
    monkeypatch.setattr(plan, "_TRAINING_SECONDS", 1e6)

    def call(*arguments):
        done = cli("verify", *arguments)
        assert not list(scratch.glob("verify*"))
        return done

    return call


HIDDEN_STATE = {
    "an optimizer wrapper": (
        [*model(), "optimizer=custom", "optimizer._target_=subjects.Muon", "optimizer.lr=0.1"],
        ["Step 4: the tensor model.head.weight", "optimizer.inner.state['head.weight']['momentum_buffer'] (in Muon)"],
    ),
    "a counter that shows late": (model("LateCounter"), ["Step 20: train/loss", "model.calls (in LateCounter) was"]),
    "a plain tensor": (model("PlainTensor"), ["Step 4", "The tensor model.average", "Make it a buffer"]),
    "an unsaved buffer": (model("UnsavedBuffer"), ["model.average", "persistent=False"]),
    "a seeded generator": (model("SeededGenerator"), ["The private generator model.rng"]),
    "what a validation sets": (model("SetByValidation"), ["Step 9", "model.validated"]),
    "what a validation resets": (model("ResetByValidation"), ["Step 4", "model.since"]),
    "a draw in each process": (model("DrawsOnce"), ["drawn from a different number of times"]),
    "a loss": (["+loss._target_=subjects.CountingLoss", "train.accumulate=2"], ["loss.calls (in CountingLoss) was 6"]),
    "a task": (task("CountingTask"), ["task.counter", "count(4)"]),
    "a second loader": (task("SecondLoader"), ["task.extra (in SecondLoader) was at batch 3", "iterator's position"]),
    "a cycle": (task("Cycling"), ["task.extra (in Cycling) was under way"]),
    "a lazy teacher": (task("LazyTeacher"), ["Likely cause:\n  The attribute task.teacher is not restored"]),
    "a curve": (
        ["~scheduler.lr", "+scheduler.own={type:subjects.CountingCurve,target:optimizer.lr}"],
        ["scheduler.own.calls"],
    ),
    "a count of long epochs": (
        [*ROWS, *callback("CountsEpochs")],
        ["Step 17", "callbacks[0].epochs", "cut to 8 steps"],
    ),
    "a frozen parameter": (callback("freezes_once"), ["model.head.bias.requires_grad", "on_before_step"]),
    "a parameter that the second epoch unfreezes": (
        callback("UnfreezesLate"),
        ["Step 24: the tensor model.head.bias", "model.head.bias.requires_grad"],
    ),
    "an average of the last steps": (callback("AveragesLate"), ["in the result: total is", "callbacks[0].total"]),
    "a count in the result": (callback("ReportsItsCount"), ["in the result: steps is", "callbacks[0].steps"]),
    "a failing load": (callback("CannotLoad"), ["The resumed run fails", "KeyError: 'timer'", "The error above"]),
    "a start that fails again": (callback("MakesAFolder"), ["FileExistsError", "on_start does again"]),
    "a dataset": ([*ROWS, "data.train._target_=subjects.RowsWithAGenerator"], ["data.train.rng", "map-style"]),
    "a collate function": (
        [*ROWS, *model(), "+data.collate._target_=subjects.CollateWithAGenerator"],
        ["Likely cause:\n  The private generator data.collate.function.rng", "A collate function is not saved"],
    ),
    "a sampler": (
        ["sampler._target_=subjects.sampler_with_a_generator", "train.batch_size=256"],
        ["Likely causes:\n  Your sampler", "`seed`"],
    ),
    "a failing save": (callback("SavesWhatItLacks"), ["after step 3", "fails as it is saved", "AttributeError"]),
    "a stream": (
        ["data=custom", "data.train._target_=subjects.ForgetsItsPasses", "train.max_steps=1000"],
        ["data.train.passes (in ForgetsItsPasses) was 1"],
    ),
}


@pytest.mark.parametrize(("overrides", "expected"), HIDDEN_STATE.values(), ids=HIDDEN_STATE)
def test_hidden_state_does_not_resume_and_is_named(verify, overrides, expected):
    done = verify(*overrides)
    assert done.status == 1, done.err
    assert done.out.startswith("This config does not resume exactly.")
    assert [text for text in expected if text not in done.out] == [], done.out


def test_an_optimizer_that_cannot_be_saved_is_told_what_it_lacks(verify):
    done = verify("optimizer=custom", "optimizer._target_=subjects.WrapperWithoutState", "optimizer.lr=0.1")
    assert (done.status, "Traceback" in done.err) == (2, False)
    assert "WrapperWithoutState has no state_dict()" in done.err


@pytest.mark.parametrize(
    ("name", "cause"),
    [("UnseededGenerator", "model.rng (in UnseededGenerator) has no fixed seed"), ("Clock", "reads the clock")],
)
def test_a_run_that_differs_from_itself_is_not_blamed_on_the_pause(verify, name, cause):
    done = verify(*model(name))
    assert done.status == 1
    assert done.out.startswith("This config differs from itself.")
    assert "Step 1: the tensor model.head.weight" in done.out
    assert cause in done.out


CORRECT = {
    "plateau and early stopping": ["scheduler=plateau", "train.patience=1", "train.eval_every=2", "train.ema=0.9"],
    "fp16": ["train.precision=fp16", "train.accumulate=3", "optimizer=sgd"],
    "a cnn": ["experiment=digits_cnn", "train.max_steps=6"],
    "one step": ["train.max_steps=1"],
    "two steps": ["train.max_steps=2"],
    "no validation": ["data.split.val=0"],
    "whole batches": ["train.batch_size=-1", "train.epochs=5"],
    "run options": ["run.pause_at=1", "run.resume=restart", "run.max_time=0.001", "run.profile=true"],
    "an epoch read at the start": [*ROWS, *callback("DerivesEpochs")],
    "a wrapper that saves": ["optimizer=custom", "optimizer._target_=subjects.SavingMuon", "optimizer.lr=0.1"],
    "a saved timer": callback("SavesATimer"),
    "a flag that each step sets": callback("Freezes"),
    "a reader of the best checkpoints": [*callback("ReadsTheBest"), "run.checkpoint.keep_best=2"],
    "a callback that pauses": callback("pauses"),
    "a callback that stops": callback("stops"),
    "a stream": ["experiment=stream"],
    "a gan": ["experiment=gan"],
    "spirals": ["experiment=spirals"],
}


@pytest.mark.parametrize("overrides", CORRECT.values(), ids=CORRECT)
def test_a_correct_config_raises_no_alarm(verify, project, overrides):
    shutil.copytree(REPO / "docs" / "examples", project, dirs_exist_ok=True)
    done = verify(*overrides)
    assert done.status == 0, done.out + done.err
    assert done.out.startswith("This config resumes exactly.")
    assert "Warning" not in done.out
    assert not (project / "outputs").exists()


def test_the_check_ends_with_an_epoch_as_the_real_run_does(verify):
    done = verify(*callback("ReportsTheLastEpoch"), "train.batch_size=256")  # An epoch has five steps.
    assert (done.status, "Steps 1 to 20 of" in done.out) == (0, True), done.out
    assert done.out.endswith("might later:\n  callbacks[0].norm\n")


def test_an_edit_during_the_check_is_not_a_difference(verify):
    assert verify(*callback("edits_the_model")).status == 0


def test_lost_state_without_an_effect_is_only_a_warning(verify):
    done = verify(*model("Harmless"))
    assert done.status == 0
    assert done.out.endswith("might later:\n  model.calls\n")


@pytest.mark.parametrize(("name", "is_shared"), [("Wrapper", True), ("UnsharingWrapper", False)])
def test_a_wrapper_that_stops_sharing_its_groups_is_named_before_a_schedule_shows_it(verify, name, is_shared):
    done = verify(*model(), "optimizer=custom", f"optimizer._target_=subjects.{name}", "optimizer.lr=0.1")
    assert (done.status, "Warning" in done.out) == (0, not is_shared)
    assert ("optimizer.inner.param_groups (shared with the wrapper)" in done.out) != is_shared


def test_an_existing_run_is_not_touched_and_can_be_continued_from(verify, cli, project):
    def files():
        return {path: path.stat().st_mtime_ns for path in project.rglob("*")}

    assert cli("run.pause_at=50").status == 0
    (run,), before = project.glob("outputs/digits*"), files()
    assert verify("run.resume=restart").status == 0
    done = verify(f"init.source={run}", "init.parts=all")
    assert (done.status, "Steps 51 to 74 of 1,200" in done.out) == (0, True)
    assert files() == before


def test_a_huge_run_is_cut_short_under_its_real_schedule(verify, project, monkeypatch):
    monkeypatch.setattr(plan, "_TRAINING_SECONDS", 0)
    val = ["+data.val={_target_:subjects.ReadOnlyInPart,size:1000000}", "run.workers=0"]
    done = verify(
        *ROWS,
        *val,
        *callback("notes_the_lr"),
        "scheduler=cosine",
        "scheduler.lr.warmup=0",
        "optimizer.lr=0.1",
        "train.max_steps=1000",
    )
    assert done.status == 0, done.err
    unchecked = "first changes after step 11, or first matters after step 12."
    for text in ("Steps 1 to 12 of 1,000", "after steps 3, 4, 7 and 11", "first 2 batches of the val", unchecked):
        assert text in done.out
    lrs = [float(line.split()[1]) for line in (project / "lr.txt").read_text().splitlines()]
    assert lrs == pytest.approx(2 * [0.05 * (1 + math.cos(math.pi * step / 1000)) for step in range(12)])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train.epoch=1"], "Did you mean"),
        (model("Nett"), "subjects has no 'Nett'"),
        (model("Broken"), "ZeroDivisionError"),
        (["optimizer=sgd", "optimizer.lr=1e30"], "diverged"),
        (["run.checkpoint.keep_best=1", "train.monitor=null"], "no score to rank"),
        (["-m", "seed=1,2"], "not a sweep"),
        (["hydra.mode=MULTIRUN", "seed=1,2"], "not a sweep"),
        (["--cfg", "job"], "takes no flags"),
    ],
)
def test_a_config_that_cannot_train_is_a_mistake(verify, arguments, message):
    done = verify(*arguments)
    assert (done.status, done.out) == (2, "")
    assert message in done.err


def test_a_score_that_needs_every_row_gets_them(verify, monkeypatch):
    monkeypatch.setattr(plan, "_TRAINING_SECONDS", 0)
    done = verify(*ROWS, *task("HoldsReferences"))
    assert (done.status, "scoring all" in done.err, "Only the first" in done.out) == (0, True, False)


def test_a_failure_of_a_shortened_run_says_how_it_was_shortened(verify):
    done = verify(
        *callback("LogsAtTheConfigsInterval"), "train.eval_every=200", "train.monitor=fid", "train.monitor_mode=min"
    )
    assert (done.status, "Validation was brought forward to every 8 steps" in done.err) == (2, True)
    assert "verify has shortened" not in verify(*model("Broken")).err


def test_a_runs_directory_gets_the_command_that_checks_its_config(verify, cli, project):
    assert cli("train.max_steps=4").status == 0
    (run,) = project.glob("outputs/digits*")
    advice = verify(str(run)).err.rpartition("runner verify ")[2]
    assert "Steps 1 to 4 of 4" in verify(*advice.split()).out


def test_torchrun_is_refused(verify, monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    done = verify()
    assert (done.status, "without torchrun" in done.err) == (2, True)


def test_hydras_flags_choose_the_config(verify, project):
    (project / "own").mkdir()
    (project / "own" / "short.yaml").write_text("defaults: [config, _self_]\ntrain: {max_steps: 4}\n")
    assert "Steps 1 to 4 of 4" in verify("--config-dir", "own", "--config-name", "short").out
    assert verify("--help").out.startswith("usage: runner verify")


def test_real_processes_find_the_order_of_a_set_and_leave_nothing(project, scratch):
    env = ENV | {"TMPDIR": str(scratch), "PYTHONHASHSEED": "random"}
    done = shell("verify", *model("HashOrder"), "train.max_steps=1", env=env)
    assert done.returncode == 1, done.stderr
    assert "differs from itself" in done.stdout
    assert "The order of a set" in done.stdout
    assert [path.name for path in (*project.iterdir(), *scratch.iterdir())] == ["subjects.py"]


def test_a_new_process_loses_a_global_and_what_it_has_started_is_ended(project, scratch):
    starting = f"callbacks=[{{_target_:subjects.starts_a_process,note:{project / 'pids'},event:start}}]"
    done = shell("verify", *model("Global"), starting, "train.max_steps=2")
    pids = (project / "pids").read_text().split()
    assert len(pids) >= 3
    wait_until(lambda: not any(map(is_running, pids)))
    assert done.returncode == 1, done.stderr
    assert "one paused after step 1 differs" in done.stdout
    assert "The global subjects.CALLS was" in done.stdout


def test_a_stop_signal_leaves_no_process_and_no_file(project, scratch):
    note = project / "pid"
    command = [*COMMAND, "verify", f"callbacks=[{{_target_:subjects.hangs,note:{note}}}]", "train.max_steps=1"]
    with subprocess.Popen(command, env=ENV | {"TMPDIR": str(scratch)}, stderr=subprocess.DEVNULL) as process:
        pid = int(wait_until(lambda: note.exists() and note.read_text()))
        process.terminate()
    assert process.returncode == 128 + signal.SIGTERM
    assert not list(scratch.iterdir())
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)


def test_an_error_in_the_first_step_after_a_pause_is_not_blamed_on_random_draws(verify):
    done = verify(*model(), "optimizer=custom", "optimizer._target_=subjects.BreaksOnLoad", "optimizer.lr=0.1")
    assert (done.status, "ZeroDivisionError" in done.out, "global generators" in done.out) == (1, True, False)
