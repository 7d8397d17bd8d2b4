import json
import os
import shutil
import signal
import subprocess
import sys
import time
from collections import defaultdict
from importlib.util import find_spec
from pathlib import Path

import pytest

import runner
from scripts.environment import child_environment
from tests.runs import REPO, directory, result, wait_until
from tests.trackers.mlflow_server import MLflowServer

SHORT = ["train.max_steps=4", "train.eval_every=2", "run.log_every=1", "run.share=false"]
TRAIN = """
import select, sys, runner

class Halt:
    def on_after_step(self, run):
        if run.step % 10 == 3:
            run.checkpointer.wait()
            (sender,) = next(logger._senders for logger in run.reporter.loggers if hasattr(logger, "_senders"))
            print(run.step, sender.process.pid, flush=True)
            while not select.select([0], [], [], 0.1)[0]:
                sender.show_warnings()
            input()

runner.run(sys.argv[1:], callbacks=[Halt()])
"""


@pytest.fixture(scope="module")
def running_server(tmp_path_factory):
    if not find_spec("mlflow"):
        pytest.skip("needs mlflow")
    server = MLflowServer(tmp_path_factory.mktemp("mlflow"))
    yield server
    server.close()


@pytest.fixture
def server(running_server, project, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", running_server.url)
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", project.name)
    return running_server


def client():
    from mlflow.tracking import MlflowClient

    return MlflowClient()


def tracked(name=None):
    experiment = client().get_experiment_by_name(name or os.environ["MLFLOW_EXPERIMENT_NAME"])
    return client().search_runs([experiment.experiment_id]) if experiment else []


def curves(run):
    """With None for NaN, as in metrics.jsonl."""
    histories = {name: client().get_metric_history(run.info.run_id, name) for name in run.data.metrics}
    return {
        name: sorted((point.step, point.value if point.value == point.value else None) for point in points)
        for name, points in histories.items()
    }


def expected_curves(run, last=None):
    points, ending = defaultdict(list), result(run)
    for line in map(json.loads, (directory(run) / "metrics.jsonl").read_text().splitlines()):
        for name in line.keys() - {"step"} if line["step"] <= (last or line["step"]) else ():
            points[name].append((line["step"], line[name]))
    for name, score in ending["metrics"].items() if ending["status"] == "finished" else ():
        points[f"best/{name}" if name in points else name].append((ending["step"], score))
    return points


def test_after_three_kills_and_an_outage_it_holds_exactly_the_points_of_metrics_jsonl(server, project):
    overrides = ["logger=mlflow", "train.max_steps=50", "run.log_every=1", "run.checkpoint.every_steps=10"]

    def start():
        command = [sys.executable, "-c", TRAIN, *overrides]
        return subprocess.Popen(command, env=child_environment(), stdin=-1, stdout=-1, text=True)

    def train_to(step):
        while (halt := list(map(int, training.stdout.readline().split())))[0] < step:
            print(file=training.stdin, flush=True)
        return halt[1]

    def has(step):
        time.sleep(0.2)
        return any(f'"step": {step},' in run.data.tags.get("runner.sent", "") for run in tracked())

    with start() as training:
        train_to(13)
        wait_until(lambda: has(10))
        (path,) = project.glob("outputs/*")
        assert curves(tracked()[0]) == expected_curves(path, last=10)  # Steps 11 and 12 are logged, but not committed.
        training.kill()
    with start() as training:  # The first sender may still be there.
        sender = train_to(23)
        os.killpg(sender, signal.SIGKILL)
        training.kill()
    with start() as training:
        server.switch()
        try:
            train_to(33)
            wait_until(lambda: "Cannot send the run to mlflow" in (path / "run.log").read_text())
        finally:
            server.switch()
        wait_until(lambda: has(30))
        print(file=training.stdin, flush=True)
        os.killpg(train_to(43), signal.SIGKILL)
        training.kill()
    finished = runner.run([*overrides, "tags=[a]"])

    (run,) = tracked()
    assert curves(run) == expected_curves(finished)
    assert (run.info.status, run.info.run_name, run.data.tags["tag/a"]) == ("FINISHED", path.name, "a")
    assert (run.data.params["optimizer.lr"], run.data.params["train.clip_norm"]) == ("0.002", "null")
    assert list(server.artifacts.glob(f"*/{run.info.run_id}/artifacts/figures/test/confusion_matrix/000000050.png"))


def test_sync_sends_a_run_of_release_1_once(server, cli, project):
    shutil.copytree(REPO / "tests/fixtures/format-1", project, dirs_exist_ok=True)
    (path,) = project.glob("runs/*")
    with (path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 12, "train/loss": 1}\n{"step": 1')
    expected = f"runs/{path.name} -> mlflow: sent 5 lines and 0 figures; paused at step 10\n"
    assert cli("sync", "runs").out == expected
    (before,) = tracked()
    shutil.rmtree(path / ".trackers")
    assert "up to date" in cli("sync", "runs", "logger=mlflow").out
    (run,) = tracked()
    assert run.to_dictionary() == before.to_dictionary()
    assert (run.info.status, run.data.tags["runner.status"]) == ("SCHEDULED", "paused")
    assert [step for step, _ in curves(run)["train/loss"]] == [3, 4, 6, 8, 9]


def test_users_text_stays_text(server, cli):
    text = 'x\' OR `y` LIKE "%" <b>é'

    def log(run):
        run.log({"a@1": 1, "a#1": 2, "../b": float("nan"), "c" * 300: 3})
        run.log_figures({"../../d": "text"})

    labels = [f"tags=[{json.dumps(text, ensure_ascii=False)},mlflow.runName]", "notes=" + "n" * 9000]
    own = ["+service={url:'https://me:hunter2@host/a',api_key:hunter2,pad_token:pad}", "+long=" + "v" * 7000]
    done = runner.run([*SHORT, *labels, *own], callbacks=[log])
    named = ["logger=mlflow", f"logger.mlflow.experiment={json.dumps(text, ensure_ascii=False)}"]
    assert cli("sync", "outputs", *named).status == 0
    (run,) = tracked(text)
    assert {value for key, value in run.data.tags.items() if key.startswith("tag/")} == {text, "mlflow.runName"}
    assert run.info.run_name == directory(done).name
    odd = [points[0][1] for name, points in sorted(curves(run).items()) if name not in expected_curves(done)]
    assert odd in ([None, 1, 2, 3], [None, 2, 1, 3])
    assert "hunter2" not in str(run.to_dictionary())
    assert run.data.params["service.pad_token"] == "pad"
    files = list(server.artifacts.glob(f"*/{run.info.run_id}/artifacts/figures/_./_./d-*/*.html"))
    assert [file.read_text() for file in files] == ["<pre>text</pre>"] * 4

    runner.run([*SHORT, *own, "tags=new"])
    cli("sync", "outputs", *named)
    assert [key for key in tracked(text)[0].data.tags if key.startswith("tag/")] == ["tag/new"]


def test_a_copy_and_a_fall_back_keep_the_trackers_run_and_a_restart_gets_its_own(server, cli):
    overrides = [*SHORT, "run.checkpoint.every_steps=1"]
    paused = directory(runner.run([*overrides, "run.pause_at=3"]))
    shutil.copytree("outputs", "elsewhere")
    cli("sync")
    # As if killed before the position was stored, and with other times for the same steps.
    client().delete_tag(tracked()[0].info.run_id, "runner.sent")
    Path("elsewhere", paused.name, "checkpoints/step-000000003/manifest.json").write_text("damaged")
    done = runner.run([*overrides, "run.root=elsewhere"])
    cli("sync", "elsewhere")
    (run,) = tracked()
    assert curves(run)["train/loss"] == expected_curves(done)["train/loss"]
    assert [step for step, _ in curves(run)["time/rows_per_second"]] == [1, 2, 3, 4]
    runner.run([*overrides, "run.resume=restart"])
    cli("sync")
    assert len(tracked()) == 2


def test_sync_reports_a_server_that_is_down_without_its_password(server, cli, monkeypatch):
    runner.run(SHORT)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", server.url.replace("//", "//me:hunter2@"))
    server.switch()
    try:
        done = cli("sync")
    finally:
        server.switch()
    assert (done.status, "mlflow: failed" in done.out, "hunter2" in done.out + done.err) == (1, True, False)
