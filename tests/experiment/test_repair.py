"""What the command of a finished run does about logs that have been lost since."""

import errno
import os
import shutil

import pytest
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

import runner
from runner.rundir.directory import RunDirectory
from runner.trackers.run_info import tracker_key
from tests.disk import contents, intercept
from tests.resuming import SMALL, train
from tests.tensorboard_server import TensorBoard

pytestmark = pytest.mark.usefixtures("project")


class LogsAtTheEnd:
    def on_end(self, run):
        run.log({"val/loss": 7.0, "extra": 3.0})


def finished(*overrides, **options):
    return RunDirectory(train(*SMALL, *overrides, **options)["dir"])


def warnings_of_rerun(caplog, *overrides):
    caplog.clear()
    finished(*overrides)
    return [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]


def summaries(run):
    """The tag, the step and the number of each. A text and the HParams row have the number 0."""
    files = sorted(run.tensorboard.iterdir())
    events = (event for file in files for event in LegacyEventFileLoader(str(file)).Load())
    return sorted((value.tag, event.step, value.simple_value) for event in events for value in event.summary.value)


def empty_files(folder):
    for file in folder.iterdir():
        os.truncate(file, 0)


@pytest.mark.parametrize("harm", [shutil.rmtree, empty_files])
@pytest.mark.parametrize("has_checkpoints", [True, False])
def test_lost_curves_are_redrawn_once_with_the_same_points(caplog, harm, has_checkpoints):
    run = finished(callbacks=[LogsAtTheEnd()])
    before = [summary for summary in summaries(run) if "confusion" not in summary[0]]  # Figures are not redrawn.
    assert {"config", "train/loss", "test/loss", "best/val/loss", "extra"} <= {tag for tag, _, _ in before}
    harm(run.tensorboard)
    if not has_checkpoints:
        shutil.rmtree(run.checkpoints)
    key = tracker_key(run)
    assert warnings_of_rerun(caplog) == [
        f"{run.tensorboard} had lost its events, so its curves were redrawn from metrics.jsonl."
    ]
    assert (summaries(run), tracker_key(run)) == (before, key)
    files = contents(run.path)
    assert (warnings_of_rerun(caplog), contents(run.path)) == ([], files)


def test_what_a_killed_redraw_has_left_does_not_count_as_curves(caplog):
    empty_files((run := finished()).tensorboard)
    (run.tensorboard / ".events.out.tfevents.0.redrawn.1234.partial").write_text("half")
    assert "its curves were redrawn" in warnings_of_rerun(caplog)[0]


def test_a_sweep_does_the_same_for_its_finished_trials(caplog):
    runs = [RunDirectory(result["dir"]) for result in runner.multirun([*SMALL, "seed=0,1"])]
    runs[0].metrics.write_text("")
    shutil.rmtree(runs[1].tensorboard)
    runner.multirun([*SMALL, "seed=0,1"])
    assert caplog.text.count(f"{runs[0].metrics} is damaged: it has 0 of") == 1
    first, second = ([step for tag, step, _ in summaries(run) if tag == "val/loss"] for run in runs)
    assert first == second == [10, 20, 30]


@pytest.mark.parametrize("fast", [True, False])
def test_an_attempt_after_a_redraw_leaves_one_point_a_step(caplog, fast):
    run = finished()
    shutil.rmtree(run.tensorboard)
    finished()
    run.result.unlink()
    finished()
    assert warnings_of_rerun(caplog) == []
    with TensorBoard(run.path, fast) as board:
        for tag, steps in ("test/loss", [30]), ("val/loss", [10, 20, 30]):
            board.wait_for(lambda tag=tag: [step for step, _ in board.scalars("tensorboard", tag)], steps)


def test_events_that_remain_are_kept_and_the_advice_works(caplog):
    finished("run.pause_at=15")
    run = finished()
    assert warnings_of_rerun(caplog) == []
    min(run.tensorboard.iterdir()).unlink()
    files = contents(run.tensorboard)
    (warning,) = warnings_of_rerun(caplog)
    assert ("has lost some events" in warning, contents(run.tensorboard)) == (True, files)
    shutil.rmtree(run.tensorboard)
    finished()
    assert [step for tag, step, _ in summaries(run) if tag == "val/loss"] == [10, 20, 30]


def test_a_redraw_that_fails_leaves_no_half_and_still_gives_the_result(caplog, monkeypatch):
    def fill_disk(name, target):
        if name == "replace" and "tfevents" in str(target):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    run = finished()
    shutil.rmtree(run.tensorboard)
    intercept(monkeypatch, fill_disk)
    (warning,) = warnings_of_rerun(caplog)
    assert ("were not redrawn" in warning, "No space left" in warning) == (True, True)
    assert contents(run.tensorboard) == {}


@pytest.mark.parametrize("kept", [slice(-1), slice(1, None), None], ids=["last", "first", "file"])
def test_whole_lines_that_are_gone_are_reported_by_a_rerun_and_a_branch(caplog, kept):
    run = finished()
    size, lines = run.metrics.stat().st_size, run.metrics.read_bytes().splitlines(keepends=True)
    run.metrics.unlink()
    if kept:
        run.metrics.write_bytes(b"".join(lines[kept]))
    (warning,) = warnings_of_rerun(caplog)
    assert f"of the {size:,} bytes that were written" in warning
    branch = warnings_of_rerun(caplog, f"init.source={run}", "init.step=30", "init.parts=all", "train.epochs=4")
    assert branch == [
        warning if kept else f"Cannot read {run.metrics}: No such file or directory. Its curves are left out."
    ]
