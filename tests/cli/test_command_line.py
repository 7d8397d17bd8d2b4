import json
import logging
import os
import pty
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

import runner
from runner.cli.composing import Composer
from tests.runs import COMMAND, ENV, REPO, assert_same_run
from tests.tensorboard_server import TensorBoard

QUICK = ["train.epochs=2", "model.width=16"]


def only_run():
    (run,) = Path("outputs").iterdir()
    return run


def test_results_go_to_stdout_and_plain_progress_to_stderr(cli, project):
    done = cli("scheduler=multistep", *QUICK)
    assert done.status == 0
    assert re.search(r"test/accuracy +0\.\d{4} +\(a constant guess: 0\.1", done.out)
    assert f"Directory: {only_run()}" in done.out
    assert "epoch 2/2  step 80/80" in done.err
    assert not {"\r", "\x1b"} & set(done.err)
    assert "step 80/80" in (only_run() / "run.log").read_text()
    assert os.listdir(project) == ["outputs"]


def test_a_finished_run_prints_its_result_and_changes_no_file(cli):
    first = cli(*QUICK)
    before = {path: path.stat().st_mtime_ns for path in only_run().rglob("*")}
    assert cli(*reversed(QUICK), "name=another", "run.threads=2", "optimizer.lr=2e-3").out == first.out
    assert {path: path.stat().st_mtime_ns for path in only_run().rglob("*")} == before


@pytest.mark.parametrize("arguments", [["--help"], ["--cfg", "job"], QUICK, ["list"], ["train.epochs=0"]])
def test_a_command_that_does_not_train_does_not_import_torch(project, arguments):
    runner.run(QUICK)
    command = [sys.executable, "-X", "importtime", "-m", "runner", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, env=ENV)
    assert done.returncode == (2 if arguments == ["train.epochs=0"] else 0)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "runner.cli.main" in imported
    assert not imported & {"torch", "pyarrow"}


def test_a_terminal_gets_a_bar_with_the_time_left(project):
    screen, terminal = pty.openpty()
    env = ENV | {"TERM": "xterm-256color", "COLUMNS": "100"}
    process = subprocess.Popen([*COMMAND, "train.epochs=60"], stderr=terminal, stdout=subprocess.DEVNULL, env=env)
    os.close(terminal)
    shown = b""
    try:
        while chunk := os.read(screen, 4096):
            shown += chunk
    except OSError:  # This is how Linux says that the other end has closed.
        os.close(screen)
    assert process.wait() == 0
    assert re.search(r"step \d+/2400.*━.*\d:\d\d:\d\d left", shown.decode())


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("train.epoch=3", ["train.epoch:", "'train.epochs'"]),
        ("lr=0.1", ["lr:", "'optimizer.lr'"]),
        ("+train.epoch=3", ["train.epoch:", "'epochs'"]),
        ("+model.widht=3", ["model.widht:", "'width'"]),
        ("schedular=step", ["schedular:", "'scheduler'"]),
        ("scheduler=multistp", ["scheduler:", "'multistep'"]),
        ("scheduler=multistep scheduler.lr.gama=0.1", ["scheduler.lr.gama:", "'scheduler.lr.gamma'"]),
        ("experiment=digit_cnn", ["experiment:", "'digits_cnn'"]),
        ("+optimizer.weight_decy=1", ["optimizer.weight_decy:", "'weight_decay'"]),
        ("+task.metric=1", ["task.metric:", "'metrics'"]),
        ("+sead=1", ["sead:", "'seed'"]),
        ("train.epochs=many", ["train.epochs:", "a whole number", "'many'"]),
        ("train.epochs=2.5", ["train.epochs:", "a whole number"]),
        ("train.epochs=true", ["train.epochs:", "a whole number"]),
        ("train.batch_size=0", ["train.batch_size:", "at least 1"]),
        ("train.accumulate=64", ["train.accumulate:", "32 rows"]),
        ("train.precision=fp61", ["train.precision:", "bf16"]),
        ("train.ema=1", ["train.ema:", "below 1"]),
        ("train.monitor=val/acuracy", ["train.monitor:", "'val/accuracy'"]),
        ("train.monitor=test/accuracy", ["train.monitor:", "validation metric"]),
        ("train.patience=2 data.split.val=0", ["train.patience:", "data.split.val"]),
        ("scheduler=plateau data.split.val=0", ["scheduler.lr:", "data.split.val"]),
        ("scheduler=plateau scheduler.lr.metric=val/los scheduler.lr.mode=min", ["scheduler.lr.metric:", "'val/loss'"]),
        ("scheduler.lr.target=optimizer.lrr", ["scheduler.lr.target:", "lr'"]),
        ("model.dropout=1.5", ["model.dropout:", "below 1"]),
        ("model.activation=RelU", ["'ReLU'"]),
        ("optimizer.lr=-1", ["optimizer.lr:"]),
        ("optimizer.lr=fast", ["optimizer.lr:", "'fast'"]),
        ("optimizer=custom optimizer._target_=torch.optim.LBFGS optimizer.lr=1", ["LBFGS"]),
        ("model=layers model.layers=[Flatten,{layer:Linear,in_features:32}]", ["model.layers[1] (Linear)", "64"]),
        ("data=table", ["data.path:", "needs a value"]),
        ("data=table data.path=nothing.csv data.target=y", ["nothing.csv"]),
        ("data.split.val=0.9", ["data.split:", "no rows"]),
        ("run.device=gpu", ["run.device:", "'cuda'"]),
        ("run.max_time=soon", ["run.max_time:", "90m"]),
        ("run.resume=froce", ["run.resume:", "'force'"]),
        ("init.freeze=[nothing]", ["init.freeze:", "'nothing'"]),
        ("callbacks=[{_target_:absent.f}]", ["callbacks[0]._target_:", "'absent'"]),
        ("callbacks=[{_target_:a.f,event:after_epoc}]", ["callbacks[0].event:", "'after_epoch'"]),
        ("seed=${now:%S}", ["seed:", "rerun would not find"]),
        ("seed=${run.log_every}", ["seed:", "rerun would not find"]),
        ("train.epochs=${..run.log_every}", ["train.epochs:", "rerun would not find"]),
        ("seed=${hydra:job.num}", ["seed:", "rerun would not find"]),
        ("seed=${nowhere}", ["seed:", "nowhere"]),
        ("seed=1,2", ["--multirun"]),
        ("name=a(b", ["name=a(b", "quotes"]),
        ("hydra.run.dir=here", ["run.root"]),
        ("model=cnn +model.heads=5", ["model.heads:", "no layer uses"]),
        ("model=gpt", ["num_embeddings:", "no token ids"]),
        ("model=null", ["model:", "--help"]),
        ("model=3", ["must be a string"]),
        ("model.batch_norm=true train.batch_size=1", ["train.batch_size:", "layers.hidden.0.norm"]),
        ("data.path=a.csv", ["data.path:", "data=table"]),
        ("data=custom data._target_=my.Rows", ["'data.train._target_'"]),
        ("scheduler.lr.milestones=[2]", ["scheduler=multistep"]),
        ("loss.weight=[1,2]", ["+loss.weight="]),
        *(pytest.param(f"model.layers={'[' * n}{']' * n}", ["64 levels"], id=f"{n} deep") for n in (70, 90, 120, 3000)),
        ("data=custom data.train={_target_:my.Rows,size:3}", ["has keys that", "+data.train="]),
        ("inspct", ["'inspect'"]),
    ],
)
def test_a_mistake_gets_status_2_and_a_short_message_and_leaves_nothing_behind(cli, project, arguments, words):
    done = cli(*arguments.split())
    assert done.status == 2
    assert [word for word in words if word not in done.err] == [], done.err
    assert len(done.err.splitlines()) <= 5
    assert not done.out
    assert not list(project.glob("outputs/*"))


@pytest.mark.parametrize("override", ["seed=1,2", "seed=range(3)"])
@pytest.mark.parametrize("command", ["inspect", "verify", "find-lr"])
def test_a_command_that_cannot_sweep_does_not_advise_multirun(cli, command, override):
    done = cli(command, override)
    assert done.status == 2
    assert f"{override} gives several values. {command} " in done.err
    assert "--multirun" not in done.err


def test_nor_does_a_flag_that_shows_one_config_of_a_sweep(cli):
    done = cli("-m", "--cfg", "job", "seed=1,2")
    assert (done.status, "shows one config" in done.err, "--multirun" in done.err) == (2, True, False)


def test_a_sweep_in_a_python_call_is_sent_to_multirun(project):
    with pytest.raises(runner.UsageError, match=r"seed=1,2 gives several values.*runner\.multirun"):
        runner.run(["seed=1,2"])


def test_a_run_that_has_lost_its_config_is_not_replaced_by_the_default_job(cli):
    cli(*QUICK)
    (only_run() / "config.yaml").unlink()
    done = cli("--config-dir", str(only_run()), "--config-name", "config")
    assert done.status == 2
    assert "has lost its config.yaml" in done.err
    (attempt,) = json.loads((only_run() / "provenance.json").read_text())["attempts"]
    assert "already finished" in cli(*attempt["overrides"]).err


def test_a_broken_yaml_file_is_named(cli):
    Path("conf/experiment").mkdir(parents=True)
    Path("conf/experiment/bad.yaml").write_text("train: [1\n")
    done = cli("experiment=bad")
    assert done.status == 2
    assert "bad.yaml" in done.err


@pytest.mark.parametrize(
    "path", sorted((REPO / "conf").glob("*/*.yaml")), ids=lambda path: f"{path.parent.name}={path.stem}"
)
def test_every_option_composes(project, path):
    config = Composer().compose([f"{path.parent.name}={path.stem}"])
    assert config.hydra.runtime.choices[path.parent.name] == path.stem


def test_a_conf_in_the_working_directory_adds_to_and_shadows_the_built_in_groups(cli):
    for group in ("optimizer", "experiment"):
        Path("conf", group).mkdir(parents=True)
    Path("conf/optimizer/adamw.yaml").write_text("_target_: torch.optim.AdamW\nlr: 0.123\n")
    Path("conf/experiment/mine.yaml").write_text("# @package _global_\ntrain: {epochs: 1}\nmodel: {width: 7}\n")
    assert cli("experiment=mine").status == 0
    config = yaml.safe_load((only_run() / "config.yaml").read_text())
    assert (config["optimizer"]["lr"], config["train"]["epochs"], config["model"]["width"]) == (0.123, 1, 7)
    assert only_run().name.startswith("mine-")


def test_a_stored_config_is_enough_to_run_it_again(cli):
    cli(*QUICK, "scheduler=cosine", "name='\\${oc.env:HOME}'")
    assert cli("--config-path", only_run(), "--config-name", "config", "run.root=again").status == 0
    assert_same_run(Path("again", only_run().name), only_run())


def test_name_and_run_keys_may_interpolate_the_time(project):
    first = runner.run([*QUICK, "name=at-${now:%f}", "run.root=${oc.env:NOWHERE,out}"])
    assert runner.run([*QUICK, "name=later-${now:%f}", "run.root=out"]) == first


def test_inspect_shows_rows_layers_curves_and_directory_without_writing(cli, project):
    done = cli("inspect", "scheduler=multistep", "model.width=77")
    assert done.status == 0
    for words in ("1,258 train", "10 labels", "[batch, 77]", "multistep by epoch", "█", "(not started)"):
        assert words in done.out
    assert os.listdir(project) == []
    run = runner.run(["scheduler=multistep", "model.width=77", "run.pause_at=3"])
    assert f"Directory: {run['dir']} (paused at step 3)" in cli("inspect", "scheduler=multistep", "model.width=77").out


def test_hydras_flags_work(cli):
    assert (
        yaml.safe_load(cli("--cfg", "job", "--resolve", "optimizer.lr=0.5").out)["scheduler"]["lr"]["initial_value"]
        == 0.5
    )
    assert "scheduler: constant, cosine" in cli("--help").out
    assert "--multirun" in cli("--hydra-help").out
    handlers = list(logging.getLogger().handlers)
    assert "Config search path" in cli("--info", "searchpath").out
    assert logging.getLogger().handlers == handlers
    assert cli("scheduler=step", "--cfg", "job", "seed=4").out.count("seed: 4") == 1


def test_tab_completion_offers_options(cli, monkeypatch):
    monkeypatch.setenv("COMP_LINE", "runner scheduler=mu")
    assert cli("-sc", "query=bash").out.split() == ["scheduler=multistep"]


@pytest.mark.parametrize("fast", [False, True])
def test_tensorboard_serves_the_curves_config_hparams_and_confusion_matrix(project, fast):
    run = runner.run([*QUICK, "scheduler=multistep"])
    lines = [json.loads(line) for line in (only_run() / "metrics.jsonl").read_text().splitlines()]
    name = f"{only_run().name}/tensorboard"
    with TensorBoard(project / "outputs", fast) as board:
        board.wait_for(lambda: [step for step, _ in board.scalars(name, "test/accuracy")], [80])
        assert board.scalars(name, "test/accuracy")[0][1] == pytest.approx(run["metrics"]["test/accuracy"])
        timings = ("time/rows_per_second", "time/data_wait", "time/peak_memory_mb")
        for tag in ("train/loss", "val/loss", "val/accuracy", "schedule/lr", *timings):
            assert dict(board.scalars(name, tag)) == pytest.approx({line["step"]: line[tag] for line in lines})
        assert "multistep" in board.texts(name, "config")[0]
        assert board.images(name, "test/confusion_matrix")[0].startswith(b"\x89PNG")
        row = board.hparams()[name]
        assert (row["model.width"], row["scheduler.lr.type"]) == (16, "multistep")
        assert re.fullmatch(r"2 items, \w{8}", row["model.layers"])
        assert row["val/loss"] == pytest.approx(lines[-1]["val/loss"])


def test_a_run_freezes_no_objects_which_torch_would_report_as_leaked_at_exit(project):
    code = "import gc, sys; from runner.cli.main import main; main(sys.argv[1:]); print(gc.get_freeze_count())"
    for flags in ([], ["-m"]):
        command = [sys.executable, "-c", code, *flags, "train.max_steps=2", f"seed={len(flags)}"]
        done = subprocess.run(command, env=ENV | {"PLAIN_STARTUP": "1"}, capture_output=True, text=True, check=True)
        assert int(done.stdout.split()[-1]) < 1000  # Python 3.12 counts a few hundred of its own.
        assert "leaked" not in done.stderr
