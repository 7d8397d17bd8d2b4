import json
import os
import shutil
import signal
import sys
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from runner.errors import Diverged, Interrupted, UsageError
from runner.replay import plan
from runner.train.step import TrainStep
from scripts.elastic_test import Job, torchrun
from scripts.make_fixture import FIXTURES
from tests.disk import contents
from tests.resuming import SMALL, at_step, kill_at, train
from tests.runs import directory, history, result, weights, weights_at_step

pytestmark = pytest.mark.usefixtures("project")

RICH = [*SMALL, "train.ema=0.9", "model.batch_norm=true", "scheduler=plateau", "scheduler.lr.threshold=0.5"]
RICH += ["scheduler.lr.patience=0"]
NET = """
import torch
def net():
    return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 10), torch.nn.{}())
"""


@pytest.fixture(autouse=True)
def _nothing_replayed():
    plan._replayed.clear()


@pytest.fixture
def steps(monkeypatch):
    """It gets an item for each step that is trained, in a replay or not: torch's number of threads."""
    taken, step = [], TrainStep.__call__
    monkeypatch.setattr(TrainStep, "__call__", lambda *args: (taken.append(torch.get_num_threads()), step(*args))[1])
    return taken


def branch(source, step, parts="all"):
    return [f"init.source={directory(source)}", f"init.step={step}", f"init.parts={parts}"]


def test_a_table_is_read_by_the_rules_that_its_run_began_with(monkeypatch):
    Path("t.csv").write_text("v,y\n" + "".join(f"[ {row / 7} -1.5],{row % 2}\n" for row in range(99)))
    job = [*SMALL, "data=table", "data.path=t.csv", "data.target=y", "run.checkpoint.keep=1"]
    with monkeypatch.context() as patch:
        patch.setattr("runner.datasets.tabular.type_inference.are_printed_vectors", lambda _: False)
        run, shorter = train(*job), train(*job, "run.pause_at=3", "run.root=paused")
    assert_equal(weights_at_step(run, 3), weights(shorter))


def assert_equal(one, other):
    torch.testing.assert_close(dict(one), dict(other), rtol=0, atol=0)


def assert_same_training(child, source):
    for which in ("last", "best"):
        assert_equal(weights(child, which), weights(source, which))
    assert history(child) == history(source)
    assert result(child)["metrics"] == result(source)["metrics"]


def table(rows=60):
    Path("d.csv").write_text("x,y\n" + "".join(f"{row * row % 37 / 7},{'ab'[row % 2]}\n" for row in range(rows)))
    return [*SMALL, "data=table", "data.path=d.csv", "data.target=y", "train.batch_size=5"]


@pytest.mark.parametrize("step", [0, 7, 10, 29])
def test_a_branch_at_a_step_that_was_never_saved_ends_with_the_bits_of_the_unbroken_run(step):
    source = train(*RICH, "run.checkpoint.every_seconds=null")
    before = contents(source["dir"])
    child = train(*RICH, *branch(source, step))
    assert_same_training(child, source)
    assert contents(source["dir"]) == before
    assert not list(directory(child).glob(".replay-*"))


@pytest.mark.parametrize(
    ("step", "replayed", "message"),
    [
        (16, 0, "at step 16."),
        (20, 4, "a replay of 4 steps from step 16."),
        (19, 4, "a replay of 3 steps from step 16, and 1 more to check the result."),
        (17, 2, "a replay of 1 step from step 16, and 1 more to check the result."),
    ],
)
def test_only_the_steps_since_the_checkpoint_before_are_replayed_and_their_number_is_told(
    caplog, steps, step, replayed, message
):
    source = train(*SMALL, "run.checkpoint.keep_every=8")
    assert_same_training(train(*SMALL, *branch(source, step)), source)
    assert (len(steps), message in caplog.text) == (30 + replayed + 30 - step, True)


def test_a_damaged_checkpoint_is_passed_over(caplog):
    source = train(*SMALL, "run.checkpoint.keep_every=8")
    (directory(source) / "checkpoints/step-000000016/state.json").write_text("{}")
    assert_same_training(train(*SMALL, *branch(source, 16)), source)
    assert "step-000000016 is damaged" in caplog.text


@pytest.mark.parametrize("named", ["best", "last"])
def test_without_the_other_parts_the_new_run_gets_the_weights_at_that_step_and_its_own_curves(named):
    expected = weights(train(*SMALL, "run.root=paused", "run.pause_at=14"))
    child = train(*SMALL, *branch(train(*SMALL), 14, "[model]"), "optimizer.lr=0", f"init.weights={named}")
    assert_equal(weights(child), expected)
    assert [line["step"] for line in history(child)][:5] == [3, 6, 9, 10, 12]


def test_a_checkpoints_directory_gives_its_step_even_as_a_copy():
    source = train(*RICH, "run.checkpoint.keep_every=12")
    saved = directory(source) / "checkpoints/step-000000012"
    assert_same_training(train(*RICH, *branch(saved, 12)), source)
    assert_equal(weights(train(*RICH, f"init.source={saved}", "init.parts=all")), weights(source))
    shutil.copytree(saved, "copy")
    child = train(*RICH, "init.source=copy", "optimizer.lr=0", "init.freeze=[hidden]")
    assert_equal(weights(child), weights(train(*RICH, "run.root=paused", "run.pause_at=12")))


def test_the_weights_at_a_step_are_those_that_its_validation_scored():
    config = [*SMALL, "train.ema=0.9", "train.monitor=null", "train.eval_every=7"]
    source = train(*config)
    assert_equal(weights_at_step(source["dir"], 14), weights(train(*config, "run.root=b", "run.pause_at=14"), "best"))
    assert_equal(weights_at_step(source["dir"], 30), weights(source, "best"))
    still = train(*SMALL, "optimizer.lr=0", "train.max_steps=1")
    assert_equal(weights_at_step(source["dir"], 0), weights(still))


@pytest.mark.parametrize("killed_at", [None, 15, 22])
def test_the_curves_include_the_parents_also_after_a_crash(killed_at):
    source = train(*SMALL)
    child = [*SMALL, *branch(source, 14), "optimizer.lr=0.1", "run.checkpoint.every_steps=20"]
    if killed_at:
        kill_at(killed_at, *child)
    lines = history(run := train(*child))
    assert [line["step"] for line in lines] == [line["step"] for line in history(source)]
    assert lines[:5] == history(source)[:5]
    points = EventAccumulator(str(directory(run) / "tensorboard")).Reload().Scalars("train/loss")
    assert [(point.step, point.value) for point in points] == [
        (line["step"], pytest.approx(line["train/loss"])) for line in lines
    ]


@pytest.mark.parametrize(
    "scheduler", ["constant", "linear", "exponential", "step", "multistep", "cosine", "plateau", "null"]
)
def test_a_rollback_trains_at_the_lower_learning_rate(scheduler):
    def rates(*overrides):
        seen = {}

        def look(run):
            seen[run.step] = float(run.optimizers["main"].param_groups[0]["lr"])

        return train(*SMALL, "train.max_steps=8", f"scheduler={scheduler}", *overrides, callbacks=[look]), seen

    source, high = rates("optimizer.lr=0.1")
    _, low = rates("optimizer.lr=0.01", *branch(source, 5))
    assert low == pytest.approx({step: high[step] / 10 for step in (6, 7, 8)})


def test_a_replay_follows_each_attempts_threads_and_lines(steps):
    train(*SMALL, "run.threads=2", "run.log_every=4", "run.pause_at=6")
    source = train(*SMALL, "run.threads=1", "run.checkpoint.keep=1")
    steps.clear()
    weights_at_step(source["dir"], 9)
    assert steps == [2] * 6 + [1] * 3


def test_a_child_gives_the_steps_before_and_after_its_branch():
    source = train(*SMALL)
    config = [*SMALL, "optimizer.lr=0.1"]
    child = train(*config, *branch(source, 14), "run.checkpoint.keep=1")
    plan._replayed.clear()
    assert_same_training(train(*config, *branch(child, 19)), child)
    assert_same_training(train(*SMALL, *branch(child, 5)), source)
    longer = train(*SMALL, "train.epochs=4", f"init.source={source['dir']}", "init.parts=all", "run.checkpoint.keep=1")
    assert_equal(weights(train(*SMALL, "train.epochs=4", *branch(longer, 35))), weights(longer))
    with pytest.raises(UsageError, match=f"it began at step 30, from {source['dir']}"):
        weights_at_step(longer["dir"], 5)


@pytest.mark.parametrize("step", [["init.step=4"], []])
def test_a_step_before_the_checkpoint_that_a_run_began_from_points_to_that_checkpoints_run(step):
    source = train(*SMALL, "train.max_steps=4")["dir"]
    child = train(
        *SMALL, "train.max_steps=6", f"init.source={source}/checkpoints/step-000000004", "init.parts=all", *step
    )
    with pytest.raises(UsageError, match=f"it began at step 4, .* Name {source} instead"):
        weights_at_step(child, 2)


@pytest.mark.parametrize("step", [["init.step=4"], []], ids=["a branch", "a continued run"])
def test_the_step_that_a_run_began_at_warns_of_the_sources_other_code(cli, step):
    job = ["model=custom", "model._target_=mine.net", "run.checkpoint.keep_every=2"]
    Path("mine.py").write_text(NET.format("Tanh"))
    parent = train(*job, "train.max_steps=4")["dir"]
    job += ["train.max_steps=6", f"init.source={parent}", "init.parts=all", *step]
    assert "Warning" not in cli("evaluate", train(*job, "run.root=same")["dir"], "--step=4").err
    Path("mine.py").write_text(NET.format("Sigmoid"))
    del sys.modules["mine"]
    child = train(*job)["dir"]
    warning = "took step 4 from its init.source, and it was trained with other code in mine.py"
    assert cli("evaluate", child, "--step=4").err.count(warning) == 1
    for at in 4, 6:
        assert cli("export", child, f"--step={at}", "--out", "m.safetensors").status == 0
        assert (warning in cli("evaluate", "m.safetensors", "--trust-code").err) == (at == 4)
    grandchild = train(*job, f"init.source={child}", "init.step=4", "optimizer.lr=0.01")["dir"]
    shutil.rmtree(parent)
    for run in child, grandchild:
        assert warning in cli("evaluate", run, "--step=4").err
    assert "Warning" not in cli("evaluate", child, "--step=5").err


@pytest.mark.parametrize("activation", ["Tanh", "Sigmoid"])
def test_a_branch_is_compared_with_the_code_that_its_source_had_before_a_later_edit(cli, activation):
    job = ["model=custom", "model._target_=mine.net", "train.max_steps=8", "run.checkpoint.keep_every=2"]
    for name, more in ("Tanh", ["run.pause_at=6"]), ("Sigmoid", []):
        Path("mine.py").write_text(NET.format(name))
        parent = train(*job, *more)["dir"]
        del sys.modules["mine"]
    Path("mine.py").write_text(NET.format(activation))
    child = train(*job, f"init.source={parent}", "init.step=4", "init.parts=all")["dir"]
    for step in 2, 4:
        scored = cli("evaluate", child, f"--step={step}")
        assert (scored.status, "other code in mine.py" in scored.err) == (0, activation == "Sigmoid"), scored.err


def test_a_step_before_the_branch_warns_of_the_sources_other_code_and_names_a_source_that_is_gone(cli):
    job = ["model=custom", "model._target_=mine.net", "train.max_steps=6", "run.checkpoint.keep_every=2"]
    Path("mine.py").write_text(NET.format("Tanh"))
    parent = train(*job)["dir"]
    branch = [*job, f"init.source={parent}", "init.step=4", "init.parts=all"]
    only_line = f"Step 2 lies before the branch, so this is the model of {parent}, with its config.\n"
    assert cli("evaluate", train(*branch, "run.root=same")["dir"], "--step=2").err == only_line
    Path("mine.py").write_text(NET.format("Sigmoid"))
    del sys.modules["mine"]
    child = train(*branch)["dir"]
    assert f"trained by {parent}, which had other code in mine.py" in cli("evaluate", child, "--step=2").err
    os.rename(parent, "moved")
    gone = cli("evaluate", child, "--step=2")
    assert (gone.status, f"that step belongs to {parent}" in gone.err) == (2, True)


def test_a_step_before_the_branch_needs_only_the_sources_code_and_the_same_source(cli):
    job = ["model=custom", "model._target_=mine.net", "train.max_steps=6", "run.checkpoint.keep_every=2"]

    def edit(activation):
        Path("mine.py").write_text(NET.format(activation))
        sys.modules.pop("mine", None)

    edit("Tanh")
    parent = train(*job)["dir"]
    edit("Sigmoid")
    child = train(*job, f"init.source={parent}", "init.step=4", "init.parts=all")["dir"]
    edit("Tanh")
    assert_equal(weights_at_step(child, 3), weights_at_step(parent, 3))
    edit("ReLU")
    train(*job, "run.resume=restart")
    with pytest.raises(UsageError, match=r"\(init.source\) has changed since it was trained. Put that run back"):
        weights_at_step(child, 3)


def test_a_fork_that_is_refused_is_not_announced(cli):
    job = ["model=custom", "model._target_=mine.net", "train.max_steps=6", "run.resume=fork"]
    Path("mine.py").write_text(NET.format("Tanh"))
    child = [*job, *branch(train(*job), 3)]
    train(*child)
    Path("mine.py").write_text(NET.format("Sigmoid"))
    del sys.modules["mine"]
    refused, forked = cli(*child), cli(*job)
    assert (refused.status, "This is a fork" in refused.err) == (2, False)
    assert (forked.status, forked.err.count("This is a fork")) == (0, 1)


def test_a_step_before_the_branch_is_scored_with_the_model_of_the_source(cli):
    parent = train(*SMALL)
    child = train(*SMALL, *branch(parent, 20), "model.activation=Sigmoid")
    own, inherited = (cli("evaluate", run["dir"], "--step=10", "--json") for run in (parent, child))
    assert (inherited.status, inherited.out) == (0, own.out)
    assert f"this is the model of {parent['dir']}" in inherited.err


def test_a_live_run_gives_the_steps_that_it_has_logged():
    found = []

    def look(run):
        (live,) = Path("outputs").iterdir()
        found.append(weights_at_step(live, 11))
        with pytest.raises(UsageError, match="from 0 to 12"):
            weights_at_step(live, 13)

    source = train(*SMALL, "run.checkpoint.every_seconds=null", callbacks=[at_step(14, look)])
    assert_equal(found[0], weights(train(*SMALL, "run.root=b", "run.pause_at=11")))
    assert_same_training(source, train(*SMALL, "run.root=b"))


def test_a_diverged_run_can_be_rolled_back():
    blowing_up = [*SMALL, "optimizer=sgd", "scheduler=multistep", "scheduler.lr.milestones=[1]"]
    with pytest.raises(Diverged) as caught:
        train(*blowing_up, "scheduler.lr.gamma=1e30")
    (source,) = Path("outputs").iterdir()
    assert_same_training(train(*blowing_up, *branch(source, 10)), train(*blowing_up))
    with pytest.raises(UsageError, match=f"from 0 to {caught.value.step - 1},"):
        train(*blowing_up, *branch(source, caught.value.step))


def test_a_run_of_release_1_is_replayed(project):
    shutil.copytree(FIXTURES / "format-1", project, dirs_exist_ok=True)
    overrides = json.loads(Path("expected/facts.json").read_text())["overrides"]
    source = train(*overrides, "run.checkpoint.keep=all", "run.checkpoint.every_seconds=null")
    child = train(*overrides, *branch(source, 13))
    assert_same_training(child, source)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("init.step=3", "init.step: there is no run"),
        ("init.source={} init.step=31", "has no step 31. Choose one from 0 to 30"),
        ("init.source={} init.step=-1", "init.step: must be at least 0"),
        ("init.source={}/weights/last.safetensors init.step=3", "not a run's directory, so it has no step 3"),
        ("init.source=outputs init.step=3", "not a run's directory"),
        ("init.source=nowhere init.step=3", "does not exist"),
        ("init.source={}/checkpoints/step-000000030 init.step=3", "is the checkpoint of step 30"),
        ("init.source={} init.step=30 init.parts=all", "raise train.epochs"),
    ],
)
def test_a_step_that_the_source_does_not_have_is_an_error_that_leaves_no_directory(overrides, message):
    source = train(*SMALL)
    with pytest.raises(UsageError, match=message):
        train(*SMALL, *overrides.format(source["dir"]).split())
    assert list(Path("outputs").iterdir()) == [directory(source)]


def test_changed_data_refuses_a_replay_but_not_a_checkpoint():
    source = train(*table(), "run.checkpoint.keep_every=10")
    config = table(rows=61)
    with pytest.raises(UsageError, match=r"d\.csv has changed.*need no replay: 10, 20, 27"):
        train(*config, *branch(source, 11))
    assert train(*config, *branch(source, 10))["status"] == "finished"


def test_changed_code_refuses_a_replay_and_the_runs_copy_is_never_executed(cli):
    config = ["model._target_=replayed.net", *SMALL[2:]]
    Path("replayed.py").write_text(NET.format("Tanh"))
    source = train(*config)
    (directory(source) / "code/replayed.py").write_text("raise SystemExit('executed')")
    del sys.modules["replayed"]
    Path("replayed.py").write_text(NET.format("ReLU"))
    refused = cli(*config, *branch(source, 7))
    assert (refused.status, "replayed.py has changed" in refused.err) == (2, True)
    Path("replayed.py").write_text("# A comment.\n" + NET.format("Tanh"))
    assert_same_training(train(*config, *branch(source, 7)), source)


def test_a_replay_cannot_cross_a_change_that_the_run_was_resumed_across():
    train(*table(), "run.pause_at=8", "run.checkpoint.keep_every=8")
    config = table(rows=61)
    source = train(*config, "run.resume=force")
    with pytest.raises(UsageError, match=r"resumed across a change \(d\.csv has changed at step 8\)"):
        weights_at_step(source["dir"], 5)
    assert_equal(weights(train(*config, *branch(source, 13))), weights(source))


@pytest.mark.parametrize(
    ("log_every", "step", "sign"), [(3, 7, "at step 3 is"), (9, 4, "at step 9 is"), (99, 4, "checkpoint")]
)
def test_a_replay_that_departs_from_the_history_is_refused(log_every, step, sign):
    @torch.no_grad()
    def nudge(run):
        next(run.model.parameters()).mul_(1.001)

    source = train(*SMALL, f"run.log_every={log_every}", "run.pause_at=9", callbacks=[at_step(2, nudge)])
    with pytest.raises(UsageError, match=f"departs from the run's history.*{sign}"):
        train(*SMALL, *branch(source, step))
    assert list(Path("outputs").iterdir()) == [directory(source)]


@pytest.mark.parametrize("witness", ["line", "checkpoint"])
def test_a_departure_since_the_last_line_before_the_step_gets_a_warning_each_time(caplog, witness):
    @torch.no_grad()
    def nudge(run):
        next(run.model.parameters()).mul_(1.001)

    source = train(*SMALL, f"run.pause_at={6 if witness == 'line' else 5}", callbacks=[at_step(4, nudge)])
    for _ in range(2):
        weights_at_step(source, 4)
    assert caplog.text.count(f"This may not be step 4 as {source['dir']} had it. The replay agrees with the run") == 2
    weights_at_step(source, 3)
    assert caplog.text.count("may not be step") == 2


def test_an_error_after_the_wanted_step_is_only_a_warning(caplog):
    logs_bleu = [lambda run: run.log({"bleu": run.step})]
    source = train(*SMALL, "train.monitor=bleu", "run.log_every=4", callbacks=logs_bleu)
    assert_equal(weights_at_step(source, 9), weights(train(*SMALL, "run.pause_at=9")))
    assert "agrees with the run at step 8, but it fails at step 10 with UsageError" in caplog.text


def test_a_replay_names_the_callbacks_that_it_calls_and_itself_in_their_errors(caplog):
    caplog.set_level("INFO", "runner")
    Path("samples.py").write_text(
        "def save(run):\n"
        "    if run.step == 1:\n"
        "        (run.dir / 'samples').mkdir()\n"
        "    (run.dir / 'samples' / str(run.step)).touch()\n"
    )
    source = train(*SMALL, "callbacks=[{_target_:samples.save}]", "run.checkpoint.keep_every=8")
    with pytest.raises(FileNotFoundError, match=r"a replay of .* began at step 8, in an empty, temporary run\.dir"):
        weights_at_step(source, 9)
    assert "The replay calls samples.save again" in caplog.text


def test_a_callback_sees_the_runs_id_in_a_replay_even_if_its_directory_was_renamed():
    Path("seen.py").write_text("ids = set()\ndef note(run):\n    ids.add(run.id)\n")
    source = train(*SMALL, "callbacks=[{_target_:seen.note}]")
    directory(source).rename("my-baseline")
    sys.modules["seen"].ids.clear()
    weights_at_step(source | {"dir": "my-baseline"}, 3)
    assert sys.modules["seen"].ids == {source["id"]}


def test_threads_that_a_callback_sets_hold_in_a_replay_too(steps):
    Path("single.py").write_text("import torch\ndef single(run):\n    torch.set_num_threads(1)\n")
    weights_at_step(train(*SMALL, "run.threads=2", "callbacks=[{_target_:single.single,event:start}]"), 3)
    assert set(steps) == {1}


def test_lines_that_are_lost_are_no_departure(caplog):
    source = train(*SMALL)
    metrics = directory(source) / "metrics.jsonl"
    lines = metrics.read_bytes().splitlines(keepends=True)
    metrics.write_bytes(b"".join([lines[0], b"\0" * 20 + lines[1][20:], *lines[2:]]))
    assert_equal(weights(train(*SMALL, *branch(source, 14))), weights(source))
    assert "line 2 holds zero bytes" in caplog.text


def test_a_source_without_its_config_cannot_be_replayed():
    source = directory(train(*SMALL))
    (source / "config.yaml").unlink()
    weights_at_step(source, 3)
    (source / ".config.json").unlink()
    with pytest.raises(UsageError, match=r"its config\.yaml is missing or damaged"):
        weights_at_step(source, 4)


def test_inspect_replays_nothing_and_a_sweep_replays_each_step_once(cli, steps):
    source = train(*SMALL, "run.checkpoint.every_seconds=null")
    steps.clear()
    assert "a replay of 12 steps from its start" in cli("inspect", *SMALL, *branch(source, 12)).out
    assert not steps
    assert cli("-m", *SMALL, "optimizer.lr=0.1,0.001", *branch(source, "12,24")).status == 0
    assert len(steps) == 24 + 2 * (18 + 6)
    for step in (12, 24):
        assert_same_training(train(*SMALL, *branch(source, step)), source)


def test_a_signal_stops_the_replay_and_the_same_command_starts_it_again(monkeypatch):
    source, step = train(*SMALL), TrainStep.__call__
    with monkeypatch.context() as patch:
        patch.setattr(TrainStep, "__call__", lambda *args: (os.kill(os.getpid(), signal.SIGTERM), step(*args))[1])
        with pytest.raises(Interrupted):
            train(*SMALL, *branch(source, 7))
    assert not list(Path("outputs").glob("*/.replay-*"))
    assert_same_training(train(*SMALL, *branch(source, 7)), source)


def test_under_torchrun_a_replay_uses_as_many_processes_as_the_source_did(project):
    alone = train(*SMALL, "run.root=alone")
    Path("both.py").write_text(
        "import runner\n"
        f"source = runner.run({[*SMALL, 'run.root=two', 'run.checkpoint.keep_best=2']})['dir']\n"
        f"runner.run({SMALL} + ['run.root=child', 'init.source=' + source, 'init.step=7', 'init.parts=all'])\n"
        f"advised = ['init.source=' + source, 'init.parts=all', 'init.step=7', 'run.pause_at=8']\n"
        f"runner.run({SMALL} + ['run.root=saved', *advised])\n"
        f"runner.run({[*SMALL, 'run.root=mixed', *branch(alone, 7), 'run.checkpoint.keep=all']})\n"
    )
    with Job(torchrun(2, "both.py"), project) as job:
        job.succeed()
    source, child, mixed = (next(Path(root).iterdir()) for root in ("two", "child", "mixed"))
    assert_same_training(child, source)
    assert_equal(weights_at_step(mixed, 7), weights_at_step(alone["dir"], 7))
    with pytest.raises(UsageError, match=r"which was 2\..* init.parts=all init.step=7 run.pause_at=8 .*keep=all gives"):
        weights_at_step(source, 7)
    assert weights_at_step(next(Path("saved").iterdir()), 7).keys() == weights(source).keys()
