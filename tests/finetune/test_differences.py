import json
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from runner.errors import UsageError
from runner.finetune import model_changes, warm_start
from runner.replay.retraining import state_at_step
from runner.rundir.directory import RunDirectory
from tests.editing import write
from tests.resuming import SMALL, train
from tests.runs import directory, history, result, weights

pytestmark = pytest.mark.usefixtures("project")

TABLE = [*SMALL, "data=table", "data.path=d.csv", "data.target=y", "train.batch_size=20", "optimizer.lr=0.03"]


def write_rows(count=250, labels="ab"):
    Path("d.csv").write_text("x,y\n" + "".join(f"{row % 50 / 7},{labels[row % 50 < 25]}\n" for row in range(count)))


def continuing(source):
    return [f"init.source={directory(source)}", "init.parts=all"]


def recorded_step(run):
    return json.loads((directory(run) / "fingerprints.json").read_text())["inputs"]["init.source"]["step"]


def test_the_best_scores_on_a_file_that_was_replaced_are_left_out(caplog):
    write_rows()
    source = train(*TABLE)
    write_rows(labels="ba")
    child = train(*TABLE, *continuing(source), "train.max_steps=31")
    assert (child["best_step"], source["metrics"]["val/accuracy"] > 0.8) == (31, True)
    assert child["metrics"]["val/accuracy"] == history(child)[-1]["val/accuracy"] < 0.2
    assert "its state of best is left out, because scores may not compare: d.csv has changed" in caplog.text


def test_the_best_scores_of_code_that_was_edited_are_left_out(caplog):
    net = "from torch import nn\ndef net():\n    return nn.Sequential(nn.Flatten(), nn.Linear(64, 10), nn.{}())\n"
    config = ["model._target_=edited.net", *SMALL[2:]]
    Path("edited.py").write_text(net.format("Identity"))
    source = train(*config)
    del sys.modules["edited"]
    Path("edited.py").write_text(net.format("Sigmoid"))
    assert train(*config, *continuing(source), "train.max_steps=31")["best_step"] == 31
    assert "edited.py has changed" in caplog.text


@pytest.mark.parametrize(
    ("change", "best_step"), [("model.activation=Sigmoid", 31), ("model.dropout=0.4", 30), ("model.embedding=8", 30)]
)
def test_the_best_scores_are_left_out_if_the_model_evaluates_differently(change, best_step):
    source = train(*SMALL)
    assert train(*SMALL, *continuing(source), change, "train.max_steps=31", "optimizer.lr=9")["best_step"] == best_step


ARGUMENTS = """
import runner
from torch import nn
class Net(nn.Linear):
    def __init__(self, gain=1.0, verbose=False, threshold=0.0):
        super().__init__(64, 10)
        self.gain, self.threshold = gain, threshold
    def forward(self, image):
        return super().forward(image.flatten(1)) * self.gain

def confident(model, batch):
    output = model(batch["image"])
    share = (output.softmax(1).amax(1) > model.threshold).float().mean()
    return runner.Loss(nn.functional.cross_entropy(output, batch["target"]), metrics={"confident": share})

class Counting:
    calls = 0
    def __call__(self, model, batch):
        self.calls += 1
        loss = nn.functional.cross_entropy(model(batch["image"]), batch["target"])
        return loss * self.calls if model.training else loss
    def state_dict(self): return self.calls
    def load_state_dict(self, calls): self.calls = calls
"""


@pytest.mark.parametrize("more", [[], ["train.ema=0.5"], ["task=custom", "task._target_=arguments.Counting"]])
def test_an_argument_that_leaves_the_score_alone_keeps_the_best_weights_and_the_bits(more):
    Path("arguments.py").write_text(ARGUMENTS)
    job = ["model._target_=arguments.Net", *SMALL[2:], *more]
    source = train(*job)
    job += [*continuing(source), "train.max_steps=33", "optimizer.lr=9"]
    same, verbose = train(*job), train(*job, "+model.verbose=true")
    assert (verbose["best_step"], verbose["metrics"]) == (30, same["metrics"])
    torch.testing.assert_close(weights(verbose), weights(same), rtol=0, atol=0)
    assert train(*job, "+model.gain=1.1")["best_step"] == 33


def test_an_argument_that_moves_only_a_metric_loses_the_best_weights():
    Path("arguments.py").write_text(ARGUMENTS)
    job = ["model._target_=arguments.Net", *SMALL[2:], "task=custom", "task._target_=arguments.confident"]
    job += [*continuing(train(*job)), "train.max_steps=33", "optimizer.lr=9"]
    assert train(*job, "+model.threshold=0.99")["best_step"] == 33


@pytest.mark.parametrize("is_recorded", [True, False])
@pytest.mark.parametrize("were_kept", [True, False])
def test_a_replay_keeps_the_sources_best_weights_if_the_run_did(monkeypatch, were_kept, is_recorded):
    Path("arguments.py").write_text(ARGUMENTS)
    job = ["model._target_=arguments.Net", *SMALL[2:], "+model.verbose=false"]
    job += [*continuing(train(*job)), "model.verbose=true", "train.max_steps=36", "train.eval_every=2"]
    with monkeypatch.context() as patch:
        patch.setattr(model_changes, "_scores_as_before", lambda *_: were_kept)
        child = train(*job, "optimizer.lr=9", "run.checkpoint.keep=1")
    if not is_recorded:
        file = directory(child) / "provenance.json"
        file.write_text(file.read_text().replace("inherits_best", "unknown"))
    assert state_at_step(child["dir"], 33)["best"]["step"] == (30 if were_kept else 32)


def test_a_plateau_keeps_its_reductions_under_another_model():
    job = [*SMALL, "scheduler=plateau", "scheduler.lr.patience=0", "scheduler.lr.threshold=0.9"]
    child = train(*job, *continuing(train(*job)), "model.activation=Tanh", "train.max_steps=31")
    assert history(child)[-1]["schedule/lr"] == 0.002 / 4


@pytest.mark.parametrize(
    ("rows", "change", "cause"),
    [
        (260, "init.parts=all", "d.csv has changed"),
        (250, "data.split.seed=1", "data.split differs"),
        (250, "seed=1", ""),
    ],
)
def test_training_rows_that_may_have_moved_into_the_test_split_are_warned_of(caplog, rows, change, cause):
    write_rows()
    source = train(*TABLE)
    write_rows(rows)
    train(*TABLE, f"init.source={source['dir']}", "train.epochs=4", change)
    warning = f"{cause}, so rows that {source['dir']} trained on may have moved into the validation or test split"
    assert (warning in caplog.text) == bool(cause)


def test_an_unfinished_parent_is_noted_and_a_rerun_warns_once_it_has_gone_on(caplog):
    source = train(*SMALL, "run.pause_at=12")
    child = train(*SMALL, f"init.source={source['dir']}")
    assert "has not finished, so this run starts from its checkpoint at step 12" in caplog.text
    assert recorded_step(child) == 12
    train(*SMALL)
    assert train(*SMALL, f"init.source={source['dir']}") == child
    assert "was at step 12 and is now at step 30" in caplog.text


@pytest.mark.parametrize("cut_short", [False, True])
def test_the_step_that_was_really_loaded_is_recorded(caplog, cut_short):
    source = train(*SMALL, "run.checkpoint.every_steps=20", "run.checkpoint.every_seconds=null")
    newest = directory(source) / "checkpoints/step-000000030/state.json"
    newest.write_bytes(b"\0" * (newest.stat().st_size - cut_short))
    assert recorded_step(train(*SMALL, *continuing(source))) == 20
    if cut_short:
        train(*SMALL, *continuing(source))
        assert "is not what it was" not in caplog.text


@pytest.mark.parametrize("also_lost", [[], ["model.json"]])
def test_a_parent_without_its_config_files_gets_no_false_reason(caplog, also_lost):
    source, longer = train(*SMALL), [*SMALL, "train.epochs=4"]
    for name in ("config.yaml", ".config.json", *also_lost):
        (directory(source) / name).unlink()
    assert history(train(*longer, *continuing(source)))[-1] == history(train(*longer))[-1]
    assert "differs" not in caplog.text
    assert "another class" not in caplog.text
    assert ("has no readable config.yaml" in caplog.text) == bool(also_lost)


def test_without_its_config_a_parents_state_shows_that_it_had_frozen_parameters(caplog):
    config = [*SMALL, "optimizer=sgd", "train.ema=0.9"]
    source = train(*config, "init.freeze=[hidden]")
    for name in ("config.yaml", ".config.json"):
        (directory(source) / name).unlink()
    assert train(*config, "train.epochs=4", *continuing(source))["status"] == "finished"
    assert "optimizer and ema is left out, because it lacks parameters that now train" in caplog.text


@pytest.mark.parametrize(
    ("size", "told"), [(10, "repeats the last 200 rows"), (40, "skips the next 400 rows"), (20, "")]
)
def test_another_batch_size_says_which_rows_are_repeated_or_skipped(caplog, size, told):
    write_rows(286)
    source = train(*TABLE, "train.max_steps=20")
    assert source["rows"]["train"] == 200
    train(*TABLE, *continuing(source), "train.max_steps=21", f"train.batch_size={size}")
    assert (told in caplog.text, " rows. To start a new count" in caplog.text) == (True, bool(told))


@pytest.mark.parametrize("pause_at", [20, "null"])
def test_zeros_in_the_middle_of_the_metrics_are_named_by_a_resume_and_by_a_rerun(caplog, pause_at):
    metrics = directory(train(*SMALL, f"run.pause_at={pause_at}")) / "metrics.jsonl"
    first, second, *rest = metrics.read_bytes().splitlines(keepends=True)
    metrics.write_bytes(b"".join([first, second[:9] + b"\0" * 9 + second[18:], *rest]))
    run = train(*SMALL)
    assert "line 2 holds zero bytes" in caplog.text
    assert result(run)["status"] == "finished"
    if pause_at == 20:
        assert history(run) == [line for line in history(train(*SMALL, "run.root=b")) if line["step"] != 6]


@pytest.mark.parametrize(("target", "warns"), [("y", False), ("z", True)])
def test_a_target_that_the_source_gave_by_position_is_compared_by_name(caplog, cli, target, warns):
    Path("d.csv").write_text("x,z,y\n" + "".join(f"{row},{'ab'[row % 2]},{'cd'[row % 7 < 3]}\n" for row in range(250)))
    source = train(*TABLE, "data.target=-1")
    child = train(*TABLE, f"data.target={target}", f"init.source={directory(source)}", "init.strict=false")
    assert ("data.target differs, so rows" in caplog.text) == warns
    assert ("which had another data.target" in cli("evaluate", child["dir"]).err) == warns


UNSAVED = """
import torch
from pathlib import Path
from torch import nn
from runner import register_layer

class Net(nn.Linear):
    def __init__(self, gain_path, is_random=False):
        super().__init__(64, 10)
        gain = float(Path(gain_path).read_text()) + is_random * torch.rand(64)
        self.register_buffer("gain", gain, persistent=False)
    def forward(self, image):
        return super().forward(image.flatten(1) * self.gain)

@register_layer
class ScaledDropout(nn.Module):
    def __init__(self, gain):
        super().__init__()
        self.gain = gain
    def forward(self, x):
        return self.gain * x

def earlier_is_better(run):
    run.log({"mine": run.step})
"""
BY_CALLBACK = ["callbacks=[{_target_:unsaved.earlier_is_better}]", "train.monitor=mine", "train.monitor_mode=min"]
OWN = ["model._target_=unsaved.Net", "+model.gain_path=gain.txt"]
SPEC = ["model=layers", "+model.imports=[unsaved]", "model.layers=[Flatten,{layer:ScaledDropout,gain:1},Linear]"]


@pytest.mark.parametrize(
    ("model", "change", "gain", "best_step"),
    [
        (OWN, [], "2", 31),
        (OWN, ["seed=1"], "1", 30),
        ([*OWN, "+model.is_random=true"], ["seed=1"], "1", 31),
        (SPEC, ["model.layers.1.gain=2"], "1", 31),
        ([*OWN, *BY_CALLBACK, "train.eval_every=30"], ["seed=1"], "1", 30),
        ([*OWN, *BY_CALLBACK, "train.eval_every=30", "+model.is_random=true"], ["seed=1"], "1", 31),
    ],
    ids=[
        "a file",
        "a seed without effect",
        "random features",
        "a layer that is named like dropout",
        "a seed without effect on a callback's score",
        "random features under a callback's score",
    ],
)
def test_the_best_weights_are_validated_again_after_a_change_that_their_state_does_not_show(
    model, change, gain, best_step
):
    write({"unsaved.py": UNSAVED, "gain.txt": "1"})
    job = [*SMALL[2:], *model]
    source = train(*job)
    write({"gain.txt": gain})
    assert train(*job, *continuing(source), *change, "train.max_steps=31", "optimizer.lr=9")["best_step"] == best_step


FLAT = "from torch import nn\ndef Net(): return nn.Sequential(nn.Flatten(), nn.{}(), nn.Linear(64, 10))"


def test_continuing_a_run_that_was_resumed_across_an_edit_warns_only_for_steps_after_that(caplog):
    job = ["model._target_=flat.Net", *SMALL[2:], "run.checkpoint.keep_every=5"]
    write({"flat.py": FLAT.format("Tanh")})
    train(*job, "run.pause_at=10")
    write({"flat.py": FLAT.format("ReLU")})
    del sys.modules["flat"]
    source = train(*job)
    for step, is_mixed in (10, False), (15, True):
        train(*job, *continuing(source), f"init.step={step}")
        assert ("the steps that this run takes from" in caplog.text) == is_mixed


def test_a_plateau_that_loses_its_state_gives_the_true_reason(caplog):
    job = [*SMALL, "scheduler=plateau", "scheduler.lr.patience=0", "scheduler.lr.threshold=0.9"]
    with caplog.at_level("INFO", "runner"):
        child = train(*job, *continuing(train(*job)), "+loss.label_smoothing=0.1", "train.max_steps=31")
    assert history(child)[-1]["schedule/lr"] == 0.002
    assert "scheduler.lr is left out, so a plateau there starts again from its initial value" in caplog.text
    assert "another curve" not in caplog.text


@pytest.mark.parametrize("change", ["train.monitor=val/accuracy", "train.monitor_mode=max"])
def test_best_weights_that_another_metric_has_picked_are_left_out(caplog, change):
    source = train(*SMALL)
    child = train(*SMALL, *continuing(source), "train.max_steps=31", "optimizer.lr=5", change)
    assert child["best_step"] == 31
    assert "the monitored metric or its mode differs" in caplog.text


def test_naming_the_metric_that_was_monitored_anyway_keeps_them():
    job = [*SMALL, *continuing(train(*SMALL)), "train.max_steps=31", "optimizer.lr=5", "train.monitor=val/loss"]
    assert train(*job)["best_step"] == 30


def other_monitor_branch():
    return [*SMALL, *continuing(train(*SMALL)), "optimizer.lr=5", "train.monitor=val/accuracy", "run.checkpoint.keep=1"]


def train_without_comparing_monitors(*overrides):
    """As runner did before it recorded the source's monitor."""
    from_state = warm_start.from_state
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(warm_start, "from_state", lambda *args, **kw: replace(from_state(*args, **kw), monitor=None))
        return train(*overrides)


@pytest.mark.parametrize(("trains", "keeps"), [(train, False), (train_without_comparing_monitors, True)])
def test_a_replay_keeps_them_under_another_metric_only_if_its_run_did(trains, keeps):
    job = other_monitor_branch()
    runs = [trains(*job, f"train.epochs={epochs}") for epochs in (4, 6)]  # The second takes the steps of the first.
    for run in runs:
        assert (state_at_step(RunDirectory(run["dir"]), 35)["best"]["step"] == 30) == keeps


def test_steps_are_not_taken_from_a_stored_branch_that_has_kept_them(caplog):
    job = other_monitor_branch()
    assert train_without_comparing_monitors(*job, "train.epochs=4")["best_step"] == 30
    assert train(*job, "train.epochs=5")["best_step"] > 30
    assert "takes its first" not in caplog.text
    train(*job, "train.epochs=6")
    assert "takes its first 50 steps" in caplog.text


def test_a_finished_source_that_has_lost_checkpoints_is_said_to_have(caplog):
    source = train(*SMALL, "run.checkpoint.every_steps=10", "run.checkpoint.keep=all")
    job = [*SMALL, f"init.source={directory(source)}", "train.max_steps=1"]
    shutil.rmtree(last := directory(source) / "checkpoints" / "step-000000030")
    train(*job)
    assert "has lost the checkpoint of its last step, so this run starts from the one at step 20" in caplog.text
    with pytest.raises(UsageError, match=f"Name its run, {directory(source)}, and set init.step"):
        train(*job, f"init.source={last}")
    Path("checkpoints").mkdir()
    with pytest.raises(UsageError, match="Give a run's directory, an export or a weights file"):
        train(*job, "init.source=checkpoints/step-100")
    shutil.rmtree(last.parent)
    train(*job)
    assert "was at step 20 and has lost its checkpoints" in caplog.text


def test_lost_best_weights_can_be_had_by_the_replay_that_the_error_names(cli):
    run = train(*SMALL)
    for folder in "weights", "checkpoints":
        shutil.rmtree(directory(run) / folder)
    assert f"With --step {run['best_step']}, " in cli("evaluate", run["dir"]).err
    scores = json.loads(cli("evaluate", run["dir"], "--step", run["best_step"], "--json").out)
    assert scores["loss"] == pytest.approx(run["metrics"]["test/loss"])
