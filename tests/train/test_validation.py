"""Several validation sets, a limit on their batches, and monitoring what a callback logs."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import runner
from runner.errors import UsageError
from tests.resuming import SMALL, kill_at
from tests.runs import assert_same_run, history, weights

CODE = """
import runner
import torch
from torch import nn

seen = []

class Rows(torch.utils.data.Dataset):
    def __init__(self, rows, flipped=False):
        self.x = torch.randn(rows, 3, generator=torch.Generator().manual_seed(rows))
        self.y = ((self.x[:, 0] > 0) != flipped).long()
    def __len__(self):
        return len(self.x)
    def __getitem__(self, row):
        return {"x": self.x[row], "row": row, "label": self.y[row]}

class Endless(torch.utils.data.IterableDataset):
    def __iter__(self):
        for row in range(10**9):
            yield {"x": torch.ones(3), "row": row, "label": torch.tensor(row % 2)}

class Net(nn.Linear):
    def __init__(self):
        super().__init__(3, 2)
    def forward(self, x, row):
        seen.extend(row.tolist() if not self.training and len(row) != 2 else [])
        return super().forward(x)

class Merging(Net):
    def train(self, mode=True):
        if mode != self.training:
            self.bias.data[0] += -8 if mode else 8
        return super().train(mode)

class Animals:
    names = torch.arange(2).numpy()
    def __call__(self, model, batch):
        return nn.functional.cross_entropy(model(batch["x"], batch["row"]), batch["label"])

class Parts(Animals):
    def phases(self, model):
        return [runner.Phase("a", self.with_part, [model.weight]), runner.Phase("b", self, [model.bias])]
    def with_part(self, model, batch):
        loss = self(model, batch)
        return runner.Loss(loss, metrics={"part/loss": 100 * loss})

def peak(run, at=20, name="bleu", every=1):
    if run.epoch % every == 0 or run.epoch == 1:
        run.log({name: -abs(run.step - at)})

def meddle(run):
    run.model.weight.data.zero_()

def first_weight(run):
    assert not run.model.training
    run.log({"val/weight": next(run.model.parameters()).flatten()[0]})
"""
CUSTOM = ["data=custom", "data.train._target_=mine.Rows", "+data.train.rows=64", "data.split.test=0"]
CUSTOM += ["model._target_=mine.Net", "train.epochs=4", "train.batch_size=8", "optimizer.lr=0.05"]
CHAIN = "target:optimizer.lr,type:chain,unit:step,boundaries:[3]"
TWO_SETS = "+data.val={same:{_target_:mine.Rows,rows:30},flipped:{_target_:mine.Rows,rows:11,flipped:true}}"


@pytest.fixture(autouse=True)
def mine(project):
    Path("mine.py").write_text(CODE)


def peak(event="after_validation", **arguments):
    more = "".join(f",{key}:{value}" for key, value in arguments.items())
    return f"callbacks=[{{_target_:mine.peak,event:{event}{more}}}]"


def test_each_named_set_has_the_scores_that_it_would_have_alone_and_val_has_their_mean():
    both = runner.run([*CUSTOM, TWO_SETS])
    alone = runner.run([*CUSTOM, "+data.val={_target_:mine.Rows,rows:30}"])
    assert both["rows"] == {"train": 64, "val": 41, "test": 0}
    for line, expected in zip(history(both), history(alone), strict=True):
        assert all(line[key.replace("val/", "val/same/")] == value for key, value in expected.items())
        assert line["val/loss"] == (line["val/flipped/loss"] + line["val/same/loss"]) / 2


def test_any_set_can_be_monitored_and_the_run_resumes_exactly():
    job = [*CUSTOM, TWO_SETS, "train.monitor=val/flipped/loss"]
    assert runner.run([*job, "run.pause_at=11"])["status"] == "paused"
    assert_same_run(resumed := runner.run(job), runner.run([*job, "run.root=unbroken"]))
    assert resumed["best_step"] == 8
    assert runner.run([*CUSTOM, TWO_SETS, "train.monitor=val/same/loss"])["best_step"] == 32


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([TWO_SETS, "train.monitor=val/fliped/loss"], "Did you mean 'val/flipped/loss'"),
        (["+data.val={news:{rows:3}}"], "data.val.news: needs a _target_"),
        (["train.limit_val_batches=1.0"], "not a share"),
        (["+data.val={rows:3}"], "data.val: needs a _target_"),
        (["+data.val={a/b:{_target_:mine.Rows}}"], "only letters"),
        (["+data.val={news:{_target_:mine.Rows,rows:0}}"], "data.val.news: Rows has no examples"),
    ],
)
def test_a_mistake_in_a_named_set_is_named(overrides, message):
    with pytest.raises(UsageError, match=message):
        runner.run([*CUSTOM, *overrides])


def write_sets(kind):
    """A training set, an easy set, and one whose labels are flipped. Returns their paths."""
    for name, rows in ("train", 40), ("easy", 10), ("hard", 6):
        x, y = np.arange(rows) % 2, (np.arange(rows) + (name == "hard")) % 2
        if kind == "table":
            Path(f"{name}.csv").write_text("x,y\n" + "".join(f"{a}.5,class{b}\n" for a, b in zip(x, y, strict=True)))
        elif kind == "arrays":
            np.savez(name, x=x[:, None] + 0.5, y=y)
        else:
            for row in range(rows):
                Path(f"{name}/class{y[row]}").mkdir(parents=True, exist_ok=True)
                pytest.importorskip("PIL.Image").new("L", (4, 4), 255 * int(x[row])).save(
                    f"{name}/class{y[row]}/{row}.png"
                )
    return [name + {"table": ".csv", "arrays": ".npz", "images": ""}[kind] for name in ("train", "easy", "hard")]


@pytest.mark.parametrize("kind", ["table", "arrays", "images"])
def test_files_can_be_named_sets_and_a_change_to_one_is_noticed(kind, cli):
    train, easy, hard = write_sets(kind)
    job = [f"data={kind}", f"data.path={train}", f"data.val_path={{hard:{hard},easy:{easy}}}", "data.split.test=0"]
    job += ["train.monitor=val/easy/loss", "train.epochs=15", "model.width=16", "optimizer.lr=0.02"]
    job += ["data.target=y"] if kind == "table" else []
    assert "40 train, 10 val/easy, 6 val/hard" in cli(*job).err
    scores = runner.run(job)["metrics"]
    assert (scores["val/easy/accuracy"], scores["val/hard/accuracy"], scores["val/accuracy"]) == (1, 0, 0.5)
    changed = next(Path(hard).glob("*/*.png")) if kind == "images" else Path(hard)
    changed.write_bytes(changed.read_bytes() + b"\n")
    assert hard in cli(*job).err


def test_a_limit_scores_the_same_random_rows_whatever_the_seed_and_the_evaluation_batch():
    job = [*CUSTOM, "+data.val={_target_:mine.Rows,rows:500}", "train.limit_val_batches=3", "train.epochs=2"]
    runner.run(job)
    runner.run([*job, "run.eval_batch_size=5", "seed=1"])
    seen = sys.modules["mine"].seen
    assert seen == sorted(set(seen)) * 4
    assert (len(seen), max(seen) > 250) == (24 * 4, True)


def test_a_best_score_under_another_limit_is_not_carried_on(caplog):
    source = runner.run([*SMALL, "train.limit_val_batches=1"])["dir"]
    result = runner.run([*SMALL, "train.epochs=4", f"init.source={source}", "init.parts=all", "optimizer.lr=9"])
    assert (result["best_step"], "other rows were validated" in caplog.text) == (40, True)


def test_a_limit_ends_an_endless_validation_stream_and_a_large_one_changes_nothing():
    runner.run([*CUSTOM, "+data.val={_target_:mine.Endless}", "train.limit_val_batches=3", "train.epochs=2"])
    assert sys.modules["mine"].seen == list(range(24)) * 2
    assert history(runner.run([*CUSTOM, "train.limit_val_batches=99"])) == history(runner.run(CUSTOM))


@pytest.mark.parametrize("event", ["after_step", "after_validation", "after_epoch"])
def test_a_callbacks_metric_picks_the_best_weights_and_stops_early(event):
    job = [*SMALL, peak(event), "train.monitor=bleu", "train.patience=2", "train.epochs=9"]
    result = runner.run([*job, "run.checkpoint.keep_best=1", "run.checkpoint.keep=1"])
    assert (result["best_step"], result["step"], result["reason"]) == (20, 40, "early_stop")
    assert result["metrics"]["bleu"] == 0
    assert [int(path.name[5:]) for path in sorted(Path(result["dir"]).glob("checkpoints/step-*"))] == [20, 40]
    torch.testing.assert_close(weights(result, "best"), weights(runner.run([*SMALL, "train.epochs=2"])), rtol=0, atol=0)
    kill_at(27, *job, "run.root=killed", "run.checkpoint.every_steps=5")
    assert_same_run(runner.run([*job, "run.root=killed"]), result)


def test_a_callback_scores_the_average_that_would_be_kept():
    callback = "callbacks=[{_target_:mine.first_weight,event:after_validation}]"
    result = runner.run([*CUSTOM, callback, "train.monitor=val/weight", "train.ema=0.9"])
    assert result["metrics"]["val/weight"] == weights(result, "best")["weight"][0, 0].item()
    plain = runner.run([*CUSTOM, "train.ema=0.9"])
    torch.testing.assert_close(weights(result), weights(plain), rtol=0, atol=0)


def test_the_validated_weights_are_kept_although_a_later_callback_changes_the_model():
    callbacks = (
        "callbacks=[{_target_:mine.first_weight,event:after_validation},{_target_:mine.meddle,event:after_epoch}]"
    )
    result = runner.run([*CUSTOM, callbacks, "train.monitor=val/weight"])
    assert result["metrics"]["val/weight"] == weights(result, "best")["weight"][0, 0].item() != 0


def test_a_callback_from_python_can_be_monitored_and_a_debug_run_needs_no_score(caplog):
    result = runner.run([*SMALL, "train.monitor=bleu"], callbacks=[lambda run: run.log({"bleu": -abs(run.step - 20)})])
    assert result["best_step"] == 20
    assert runner.run([*SMALL, peak("after_epoch"), "train.monitor=bleu", "debug=fast"])["best_step"] == 3
    assert "No callback has logged bleu at step 3" in caplog.text


@pytest.mark.parametrize("watcher", [["train.monitor=bleu"], ["scheduler.lr.metric=bleu", "scheduler.lr.mode=max"]])
def test_a_plateau_schedule_can_watch_a_callbacks_metric(watcher):
    watcher = [f"++{item}" for item in watcher]
    job = [*SMALL, peak(at=10), *watcher, "scheduler=plateau", "scheduler.lr.patience=0", "optimizer.lr=1"]
    rates = [line["schedule/lr"] for line in history(runner.run([*job, "optimizer=sgd"])) if "val/loss" in line]
    assert rates[0] == rates[1] > rates[2]


def warm_up_then_plateau(keys=""):
    curves = f"[{{type:constant,initial_value:1}},{{type:plateau,initial_value:1,factor:0.5,patience:0{keys}}}]"
    return [*SMALL, "optimizer=sgd", "~scheduler.lr", f"+scheduler.lr={{{CHAIN},curves:{curves}}}"]


def test_a_plateau_in_a_chain_can_watch_a_callbacks_metric():
    run = runner.run([*warm_up_then_plateau(",metric:bleu,mode:max"), peak(at=10)])
    assert [line["schedule/lr"] for line in history(run) if "val/loss" in line][:3] == [1, 1, 0.5]


def test_a_plateau_in_a_chain_that_cannot_work_is_warned_of_before_training(caplog):
    assert runner.run([*warm_up_then_plateau(",metric:val/acuracy,mode:max"), "run.pause_at=2"])["step"] == 2
    assert "curves[1].metric: validation does not report 'val/acuracy'. Did you mean 'val/accuracy'?" in caplog.text
    for callbacks in [], [peak()]:
        job = [*warm_up_then_plateau(",metric:val/accuracy,mode:max"), "data.split.val=0", *callbacks]
        assert runner.run(job)["status"] == "finished"
    assert caplog.text.count("scheduler.lr.curves[1]: without validation rows, this plateau never decays") == 2


def test_a_metric_that_is_named_like_a_phases_loss_is_added_to_the_total_with_one_warning(caplog):
    line = history(runner.run([*CUSTOM, "task=custom", "task._target_=mine.Parts"]))[-1]
    assert line["val/loss"] == line["val/a/loss"] + line["val/a/part/loss"] + line["val/b/loss"]
    assert caplog.text.count("To leave it out of those totals, call it 'part_loss'") == 1


def test_the_best_weights_by_a_callbacks_metric_are_not_those_that_evaluation_mode_has_merged():
    run = runner.run([*CUSTOM, "model._target_=mine.Merging", peak(at=99), "train.monitor=bleu"])
    assert run["best_step"] == run["step"]
    torch.testing.assert_close(weights(run, "best"), weights(run, "last"))


def test_a_task_may_have_an_array_called_names():
    assert runner.run([*CUSTOM, "task=custom", "task._target_=mine.Animals"])["status"] == "finished"


def test_a_callbacks_metric_needs_no_validation_rows(caplog):
    assert runner.run([*SMALL, peak(), "train.monitor=bleu", "data.split.val=0"])["best_step"] == 24
    runner.run([*SMALL, peak(name="val/bleu"), "train.monitor=val/bleu", "data.split.val=0"])
    assert "val/bleu is not monitored" in caplog.text


def test_a_validation_at_which_nothing_was_logged_cannot_be_the_best(caplog):
    result = runner.run([*SMALL, peak(at=20, every=3), "train.monitor=bleu"])
    assert result["best_step"] == 10
    assert "No callback has logged bleu at step 20" in caplog.text


def test_a_metric_that_nothing_gives_is_refused_at_the_first_validation_or_before():
    with pytest.raises(UsageError, match=r"no callback has logged it at step 10.*Did you mean 'bleu'"):
        runner.run([*SMALL, peak(), "train.monitor=blue"])
    with pytest.raises(UsageError, match="Did you mean 'val/accuracy'"):
        runner.run([*SMALL, "train.monitor=accuracy"])
    with pytest.raises(UsageError, match="must be a validation metric"):
        runner.run([*SMALL, peak(), "train.monitor=test/loss"])


def test_the_leaderboard_ranks_by_a_callbacks_metric(cli):
    for at in (13, 20):
        runner.run([*SMALL, peak(at=at), "train.monitor=bleu"])
    assert [row["metrics"]["bleu"] for row in json.loads(cli("list", "--json").out)] == [0, -3]


@pytest.mark.parametrize(("mode", "warned"), [("auto", True), ("max", False), ("min", False)])
def test_a_score_whose_name_has_a_word_of_a_loss_is_not_minimized_in_silence(caplog, mode, warned):
    name = "error_detection_accuracy"
    result = runner.run([*SMALL, peak(name=name), f"train.monitor={name}", f"train.monitor_mode={mode}"])
    assert result["monitor_mode"] == ("max" if mode == "max" else "min")
    assert ("the lowest value counts as the best" in caplog.text) == warned
