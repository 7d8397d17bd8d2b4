"""`runner board`, asked as TensorBoard's page asks it."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import urllib.parse
from pathlib import Path

import pytest

import runner
from runner.board.labels import run_labels
from runner.board.runs import LabelledRuns, select_runs
from runner.board.server import first_screen, serving
from runner.sweep.entries import read_runs
from runner.sweep.selection import Selection
from tests.editing import write
from tests.runs import COMMAND, ENV, REPO, history
from tests.sweep.test_leaderboard import make_run
from tests.tensorboard_server import TensorBoard

SMALL = ["model.width=4", "model.depth=1", "train.batch_size=512", "train.epochs=2"]


def client(address):
    board = TensorBoard("", fast=False)
    board._url = address.partition("/?")[0].rstrip("/")
    return board


def pinned(address):
    query = urllib.parse.parse_qs(urllib.parse.urlsplit(address).query)
    return [card["tag"] for card in json.loads(query["pinnedCards"][0])]


def labels(root="out"):
    return sorted(run_labels(read_runs(root), Path(root)))


@pytest.fixture
def board(project):
    runs = LabelledRuns()
    with serving(runs, "outputs", 0) as address:
        board = client(address)

        def refresh(**filters):
            runs.show(select_runs("outputs", Selection(**filters), None))
            return sorted(board.get("runs"))

        board.refresh = refresh
        yield board


def assert_shows(board, label, run):
    curve = [(line["step"], pytest.approx(line["val/loss"])) for line in history(run)]
    assert board.scalars(label, "val/loss") == curve != []


def test_labels_follow_the_runs_through_later_starts_resumes_and_restarts(board):
    first = runner.run([*SMALL, "run.pause_at=3"])
    assert board.refresh() == [Path(first["dir"]).name]
    second = runner.run([*SMALL, "seed=1", "tags=[mine]"])
    assert board.refresh() == ["seed=0", "seed=1"]
    runner.run(SMALL)
    third = runner.run([*SMALL, "seed=1", "optimizer.lr=0.1", "scheduler=linear"])
    expected = ["scheduler=constant,lr=0.002,seed=0", "scheduler=constant,lr=0.002,seed=1"]
    assert board.refresh() == [*expected, "scheduler=linear,lr=0.1,seed=1"]
    for label, run in zip(board.refresh(), (first, second, third), strict=True):
        assert_shows(board, label, run)
    runner.run([*SMALL, "run.resume=restart", "run.pause_at=3"])
    assert len(board.refresh()) == 3
    assert_shows(board, expected[0], first)
    assert board.refresh(tags=["mine"]) == [Path(second["dir"]).name]
    assert board.refresh(best=1) == [Path(runner.list_runs()[0]["dir"]).name]
    shutil.rmtree(third["dir"])
    assert board.refresh() == ["seed=0", "seed=1"]


def test_forks_are_labelled_by_their_code(board, cli):
    for factor in (1, 2):
        write({"extra.py": f"def note(run):\n    run.log({{'factor': {factor}}})"})
        assert cli(*SMALL, "callbacks=[{_target_:extra.note}]", "run.resume=fork").status == 0
        sys.modules.pop("extra", None)
    assert board.refresh() == sorted(f"code_version={run['code_version']}" for run in runner.list_runs())
    assert {board.scalars(label, "factor")[0][1] for label in board.refresh()} == {1, 2}


def test_odd_text_stays_text_in_every_query(board):
    texts = ["../../a//b/", "/etc/", "<b>é</b>&run=x#,y:'z'"]
    runs = [runner.run([*SMALL, f'+my_text="{text}"']) for text in texts]
    shown = {text: label for label in board.refresh() for text in texts if text in label}
    for text, run in zip(texts, runs, strict=True):
        assert_shows(board, shown[text], run)
        assert board.hparams()[shown[text]]["val/loss"] == pytest.approx(history(run)[-1]["val/loss"])
        assert board.images(shown[text], next(iter(board.get("plugin/images/tags")[shown[text]])))
    assert os.listdir() == ["outputs"]


def test_no_two_runs_share_a_label(project):
    for target in ["a", "a,seed=1", "x" * 500 + "1" + "x" * 500, "x" * 500 + "2" + "x" * 500, "\x1b[2J\n"]:
        run = make_run(0.1, target=target)
    shutil.copytree(run.path, Path("out/copy") / run.path.name)
    make_run(0.1, target="a", seed=1)
    assert len(set(labels())) == 7
    assert {"target=a,seed=1", 'target="a,seed=1",seed=0'} < set(labels())
    assert all(label.isprintable() and len(label) < 100 for label in labels())


def test_the_first_screen_has_the_losses_of_a_tasks_phases(project):
    write({"run/metrics.jsonl": json.dumps({"step": 1, "train/g/loss": 1, "train/d/loss": 1, "train/d/real": 1})})
    assert pinned(first_screen([Path("run")])) == ["train/g/loss", "train/d/loss", "val/loss"]
    assert pinned(first_screen([])) == ["train/loss", "val/loss"]


def test_a_port_in_use_and_a_missing_root_are_explained(cli):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = cli("board", ".", "--port", taken.getsockname()[1])
    assert (done.status, "already in use" in done.err) == (2, True)
    assert "nowhere is not a directory" in cli("board", "nowhere").err


def test_the_command_shows_old_and_later_runs_and_leaves_nothing_behind(project):
    old = Path(shutil.copytree(REPO / "tests/fixtures/format-1/runs", "my runs"))
    (project / "tmp").mkdir()
    options = {"stdout": subprocess.PIPE, "text": True, "env": ENV | {"TMPDIR": str(project / "tmp")}}
    before = {path: path.stat().st_mtime_ns for path in [old, *old.rglob("*")]}
    with subprocess.Popen([*COMMAND, "board", str(old), "--port", "0"], start_new_session=True, **options) as process:
        try:
            address = process.stdout.readline().strip()
            assert (address[:17], pinned(address)) == ("http://127.0.0.1:", ["train/loss", "val/loss"])
            board, (run,) = client(address), old.iterdir()
            assert board.scalars(run.name, "train/loss")
            assert before == {path: path.stat().st_mtime_ns for path in [old, *old.rglob("*")]}
            runner.run([*SMALL, f"run.root='{old}'"])
            board.wait_for(lambda: len(board.get("runs")), 2)
        finally:
            process.terminate()
    assert process.returncode == 128 + signal.SIGTERM
    with pytest.raises(ProcessLookupError):
        os.killpg(process.pid, 0)
    assert os.listdir("tmp") == []
