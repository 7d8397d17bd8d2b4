import errno
import html
import io
import json
import os
import re
import shutil
from contextlib import ExitStack

import numpy as np
import pytest
from PIL import Image
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

from runner.errors import RunError, UsageError
from runner.loggers.figures import encode_figure
from runner.loggers.jsonl import JsonlLogger, read_metrics
from runner.loggers.logger import LoggerGroup
from runner.loggers.tensorboard import TensorBoardLogger
from runner.rundir.directory import RunDirectory
from tests.tensorboard_server import TensorBoard

CONFIG = {"name": "a", "optimizer": {"lr": 0.5}, "train": {"clip_norm": None}}


def open_loggers(path, cleanup, state=None, step=0, config=CONFIG):
    path.mkdir(exist_ok=True)
    loggers = LoggerGroup([JsonlLogger(path / "metrics.jsonl"), TensorBoardLogger(RunDirectory(path), config)])
    loggers.load_state_dict(state)
    loggers.open(step, cleanup)
    return loggers


def attempt(path, state, first, last, save_at=None, loss=1.0):
    """Log the steps after `first` up to `last`, and stop as a killed run does: with half a record in each file."""
    loggers = open_loggers(path, cleanup := ExitStack(), state, first)
    for step in range(first + 1, last + 1):
        for logger in loggers:
            logger.log_metrics(step, {"epoch": step // 4, "train/loss": loss})
        if step == save_at:
            state = json.loads(json.dumps(loggers.state_dict()))
            loggers.sync()
    cleanup.close()
    if save_at != last:
        for file in (path / "metrics.jsonl", max(path.glob("tensorboard/*"))):
            with file.open("ab") as torn:
                torn.write(b'{"step": 9')
    return state


def logged(path):
    return [json.loads(line)["step"] for line in (path / "metrics.jsonl").read_text().splitlines()]


def plotted(path, tag="train/loss"):
    events = (event for file in sorted(path.glob("tensorboard/*")) for event in LegacyEventFileLoader(str(file)).Load())
    return [event.step for event in events for value in event.summary.value if value.tag == tag]


def test_resuming_from_any_checkpoint_or_none_leaves_each_step_once(tmp_path, caplog):
    attempt(tmp_path, None, 0, 3)
    older = attempt(tmp_path, None, 0, 6, save_at=4)
    attempt(tmp_path, older, 4, 9, save_at=8)
    attempt(tmp_path, older, 4, 10, save_at=10)
    assert logged(tmp_path) == plotted(tmp_path) == list(range(1, 11))
    assert plotted(tmp_path, "config") == plotted(tmp_path, "_hparams_/session_start_info") == [0]
    assert not caplog.records


def test_lines_are_strict_json_and_visible_at_once(tmp_path):
    jsonl, _ = loggers = open_loggers(tmp_path, cleanup := ExitStack())
    for logger in loggers:
        logger.log_metrics(1, {"epoch": 0, "a": float("nan"), "b": np.float32(0.5), "c": "text", "d": 1e300})
        logger.log_final_scores(1, {"test/a": 1.0})
    line = '{"step": 1, "epoch": 0, "a": null, "b": 0.5, "c": "text", "d": 1e+300}\n'
    assert jsonl.path.read_text() == line
    assert [plotted(tmp_path, tag) for tag in ("a", "b", "c", "d", "test/a")] == [[1], [1], [], [1], [1]]
    with pytest.raises(UsageError, match="uint8"):
        encode_figure("image", np.zeros((2, 2)))
    cleanup.close()


@pytest.mark.parametrize("harm", [shutil.rmtree, lambda folder: os.truncate(min(folder.iterdir()), 100)])
def test_lost_events_are_redrawn_even_if_the_recovery_is_killed(tmp_path, caplog, harm):
    state = attempt(tmp_path, None, 0, 6, save_at=4)
    harm(tmp_path / "tensorboard")
    attempt(tmp_path, state, 4, 30)
    attempt(tmp_path, state, 4, 8, save_at=8)
    assert plotted(tmp_path) == list(range(1, 9))
    assert plotted(tmp_path, "config") == [0]
    assert "Redrawing" in caplog.text


@pytest.mark.parametrize(("size", "kept"), [(None, []), (60, [1])])
def test_lost_lines_get_a_warning_and_no_step_twice(tmp_path, caplog, size, kept):
    state = attempt(tmp_path, None, 0, 6, save_at=4)
    metrics = tmp_path / "metrics.jsonl"
    metrics.unlink() if size is None else os.truncate(metrics, size)
    attempt(tmp_path, state, 4, 30)
    attempt(tmp_path, state, 4, 6, save_at=6)
    assert logged(tmp_path) == [*kept, 5, 6]
    assert "metrics.jsonl is not as the checkpoint" in caplog.text


def test_a_line_whose_step_a_callback_had_made_a_float_is_read(tmp_path):
    (tmp_path / "metrics.jsonl").write_text('{"step": 3.0, "a": 1}\n{"step": 3.5}\n{"step": null}\n[4]\n')
    assert repr(list(read_metrics(tmp_path / "metrics.jsonl"))) == "[{'step': 3, 'a': 1}]"


def test_a_new_event_file_sorts_last_although_the_clock_went_back(tmp_path, monkeypatch):
    state = attempt(tmp_path, None, 0, 2, save_at=2)
    monkeypatch.setattr("time.time_ns", lambda: 0)
    attempt(tmp_path, state, 2, 4, save_at=4)
    assert plotted(tmp_path) == [1, 2, 3, 4]


def test_a_full_disk_is_a_clear_error(tmp_path, monkeypatch):
    class Full(io.FileIO):
        def write(self, data):
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(io, "FileIO", Full)
    with pytest.raises(RunError, match=r"Cannot write .*tfevents.*No space.*Free some"), ExitStack() as cleanup:
        open_loggers(tmp_path, cleanup)


def test_both_servers_show_one_point_a_step_during_and_after_three_kills(tmp_path):
    root, live, curve, state = tmp_path / "root", tmp_path / "root" / "live", {}, None
    live.mkdir(parents=True)
    with TensorBoard(root, fast=True) as fast, TensorBoard(root, fast=False) as plain:

        def check(run):
            for board in (fast, plain):
                board.wait_for(lambda board=board: board.scalars(run, "train/loss"), list(curve.items()))

        for loss, (first, last, save_at) in enumerate([(0, 3, None), (0, 7, 4), (4, 11, 8), (8, 12, 12)]):
            state = attempt(live, state, first, last, save_at, loss=float(loss))
            curve |= dict.fromkeys(range(first + 1, last + 1), loss)
            check("live/tensorboard")

        # To a server, a run that appears whole is what every run is when the server starts.
        shutil.copytree(live, tmp_path / "copy").rename(root / "copy")
        other = {"optimizer": {"lr": 1, "betas": [0.9, "a b"]}, "train": {"clip_norm": 2.0}, "target": 'é"', "on": True}
        text = "# a *b* <b>c</b> [d](e) &amp; $x$\n\n```\n_f_ \\* `g`\n```\n\n    h | i"
        image = np.arange(18, dtype=np.uint8).reshape(2, 3, 3)
        _, tensorboard = open_loggers(root / "other", cleanup := ExitStack(), config=other)
        for name, figure in {"text": text, "table": [["*a*", "b|c"], ["<b>", text]], "image": image}.items():
            tensorboard.log_figure(1, name, encode_figure(name, figure))
        tensorboard.log_final_scores(1, {"test/accuracy": 0.75})
        cleanup.close()

        check("copy/tensorboard")
        row = {"optimizer.lr": 0.5, "epoch": 3, "train/loss": 3}
        another = {"optimizer.lr": 1, "optimizer.betas": "[0.9,'a b']", "train.clip_norm": 2, "target": "%C3%A9'"}
        another |= {"on": True, "test/accuracy": 0.75}
        for board in (fast, plain):
            board.wait_for(
                board.hparams, {"live/tensorboard": row, "copy/tensorboard": row, "other/tensorboard": another}
            )
            assert len(board.texts("live/tensorboard", "config")) == 1
            (shown,) = board.texts("other/tensorboard", "text")
            assert html.unescape(re.fullmatch("<pre>([^<]*)</pre>", shown)[1]) == text
            cells = re.findall("<t[hd]>([^<]*)</t[hd]>", board.texts("other/tensorboard", "table")[0])
            assert list(map(html.unescape, cells)) == ["*a*", "b|c", "<b>", text]
            (png,) = board.images("other/tensorboard", "image")
            assert np.array_equal(Image.open(io.BytesIO(png)), image)


def test_a_final_score_is_no_second_point_of_a_curve_of_an_earlier_attempt(tmp_path):
    state = attempt(tmp_path, None, 0, 2, save_at=2)
    with ExitStack() as cleanup:
        open_loggers(tmp_path, cleanup, state, 2)[1].log_final_scores(2, {"train/loss": 0.5, "test/loss": 0.5})
    assert [plotted(tmp_path, tag) for tag in ("train/loss", "best/train/loss", "test/loss")] == [[1, 2], [2], [2]]


def test_a_curve_that_is_redrawn_keeps_its_nans(tmp_path):
    state = attempt(tmp_path, None, 0, 2, save_at=2, loss=float("nan"))
    shutil.rmtree(tmp_path / "tensorboard")
    attempt(tmp_path, state, 2, 3, save_at=3)
    assert plotted(tmp_path) == [1, 2, 3]
