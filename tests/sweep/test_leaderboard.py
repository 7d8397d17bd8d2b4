import csv
import io
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

import runner
from runner.errors import UsageError
from runner.rundir.directory import RunDirectory
from runner.rundir.identity import run_id
from runner.rundir.lock import RunLock
from runner.rundir.provenance import record_attempt
from runner.sweep.leaderboard import list_runs, read_runs

KEYS = {"lr": "optimizer.lr", "width": "model.width", "model": "model", "seed": "seed", "target": "data.target"}
KEYS["fold"] = "data.split.fold"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def make_run(loss, root="out", result=None, as_overrides=True, **values):
    """A run whose config interpolates as the built-in ones do. With `as_overrides`, its values came from overrides."""
    chosen = {"lr": 0.1, "width": 64, "model": "mlp", "seed": 0, "target": "y"} | values
    models = {"mlp": {"width": chosen["width"], "layers": [{"out": chosen["width"]}]}, "cnn": {"layers": [], "pool": 2}}
    config = {
        "seed": chosen["seed"],
        "data": {"target": chosen["target"]}
        | ({"split": {"folds": 2, "fold": values["fold"]}} if "fold" in values else {}),
        "model": models[chosen["model"]],
        "scheduler": {"lr": {"initial_value": chosen["lr"]}},
        "optimizer": {"lr": chosen["lr"]},
    }
    run = RunDirectory.find(root, "t", run_id(config))
    run.path.mkdir(parents=True)
    run.write_config(config)
    overrides = [f"{KEYS[key]}={value}" for key, value in values.items() if as_overrides]
    record_attempt(run, {"overrides": [*overrides, "run.pause_at=5"], "choices": {"model": chosen["model"]}})
    metrics = {"val/loss": loss, "val/accuracy": loss / 2, "val/rmse": 1 - loss}
    base = {"status": "finished", "step": 9, "monitor": "val/loss", "monitor_mode": "min", "metrics": metrics}
    run.write_result(base | (result or {}))
    return run


def table(part=0):
    header, *rows = (re.split(" {2,}", line) for line in list_runs("out").split("\n\n")[part].splitlines()[1:])
    return [dict(zip(header, row, strict=True)) for row in rows]


def columns():
    return list(table()[0])[3:-3]


def order(sort=None):
    return [row["metrics"]["val/loss"] for row in json.loads(list_runs("out", sort, "json"))]


def test_the_best_comes_first_by_the_monitored_or_a_given_metric():
    for seed, loss in enumerate([0.5, float("nan"), 0.0, 0.9]):
        make_run(loss, seed=seed)
    assert order() == [0.0, 0.5, 0.9, None]
    assert order("val/accuracy") == order("val/rmse") == [0.9, 0.5, 0.0, None]
    with pytest.raises(UsageError, match="Did you mean 'val/accuracy'"):
        order("accuracy")


def test_the_recorded_monitor_mode_wins_over_the_metrics_name():
    for loss in (0.1, 0.2):
        make_run(loss, lr=loss, result={"monitor_mode": "max"})
    assert order() == order("val/loss") == [0.2, 0.1]


@pytest.mark.parametrize("as_overrides", [True, False])
def test_interpolated_keys_get_no_column_but_independent_ones_do(as_overrides):
    make_run(0.1, lr=0.1, width=64, as_overrides=as_overrides)
    make_run(0.2, lr=0.2, width=32, as_overrides=as_overrides)
    assert columns() == ["model.width", "optimizer.lr"]


def test_a_group_is_shown_by_its_option():
    for lr in (0.1, 0.2):
        make_run(0.1, lr=lr, model="cnn")
        make_run(0.2, lr=lr, width=32)
        make_run(0.3, lr=lr, width=64)
    assert columns() == ["model", "model.width", "optimizer.lr"]
    assert [(row["model"], row["model.width"]) for row in table()[::2]] == [("cnn", "-"), ("mlp", "32"), ("mlp", "64")]


def test_the_best_config_is_the_best_mean_of_finished_seeds():
    make_run(0.1, lr=0.1, seed=0), make_run(0.9, lr=0.1, seed=1), make_run(0.4, lr=0.2, seed=0)
    make_run(0.0, lr=0.3, result={"status": "paused", "reason": "pruned"})
    best = make_run(0.2, lr=0.2, seed=1)
    means = [(row["optimizer.lr"], row["val/loss"], row["seeds"]) for row in table(1)]
    assert means == [("0.2", "0.3000 ± 0.14", "2"), ("0.1", "0.5000 ± 0.57", "2")]
    assert "  python -m runner optimizer.lr=0.2 seed=1\n" in list_runs("out")
    assert f"  python -m runner predict {best} FILE --out" in list_runs("out")


def test_every_state_is_marked_and_damage_hides_no_run():
    results = [{"status": "running"}, {"status": "running"}, {"status": "paused"}, {"reason": "pruned"}]
    live, *_ = (make_run(0.1 * (seed + 1), seed=seed, result=result) for seed, result in enumerate(results))
    make_run(0.01, seed=4, result={"status": "failed"})
    make_run(0.5, seed=5, result={"metrics": [1], "monitor": {}, "step": "x"}).provenance.write_text('{"attempts": 3}')
    for file in make_run(0.6, seed=6).path.iterdir():
        file.write_bytes(b"\xff{")
    with RunLock(live):
        states = [row["state"] for row in table()]
    assert states[:5] == ["running", "crashed", "paused", "pruned", "failed"]
    assert sorted(states[5:]) == ["damaged", "finished"]
    assert (
        len(json.loads(list_runs("out", output_format="json")))
        == len(list_runs("out", output_format="csv").splitlines()) - 1
        == 7
    )


def test_runs_are_found_at_any_depth_but_not_the_backups_of_restarted_runs():
    deep, old = make_run(0.1, root="out/a/b"), make_run(0.2, seed=1)
    old.prepare_restart()
    Path("out/a/circle").symlink_to("..")
    assert [entry.path for entry in read_runs("out") if entry.result] == [deep.path]
    assert json.loads(list_runs(deep, output_format="json")) == [
        deep.read_result() | {"dir": str(deep), "state": "finished"}
    ]
    Path("empty").mkdir()
    assert [list_runs("empty"), list_runs("empty", output_format="json")] == ["There are no runs under empty.", "[]"]
    with pytest.raises(UsageError, match="absent is not a directory"):
        list_runs("absent")


def test_labels_stay_text_in_a_spreadsheet_and_on_a_terminal():
    for index, target in enumerate(["=1+1", "-3.5", '@a,"b"\n', "\x1b[2J"]):
        make_run(index - 2.5, target=target)
    rows = list(csv.DictReader(io.StringIO(list_runs("out", output_format="csv"))))
    assert [row["data.target"] for row in rows] == ["'=1+1", "-3.5", '\'@a,"b"\n', "\x1b[2J"]
    assert rows[0]["val/loss"] == "-2.5"
    assert "\x1b" not in list_runs("out")


def test_listing_imports_nothing_heavy(tmp_path):
    make_run(0.1)
    code = "import sys; from runner.sweep.leaderboard import list_runs; list_runs(sys.argv[1]); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code, tmp_path], cwd=Path(runner.__file__).parents[1])
    assert not {b"torch", b"numpy", b"yaml", b"hydra", b"tensorboard"} & set(modules.split())


def test_folds_and_seeds_are_averaged_and_a_mean_that_lacks_a_run_ranks_last():
    for index, loss in enumerate([0.4, 0.5, 0.6, 0.7]):
        make_run(loss, lr=0.1, fold=index % 2, seed=index // 2)
    make_run(0.1, lr=0.2, fold=0)
    make_run(0.2, lr=0.3, fold=0)
    make_run(0.2, lr=0.3, fold=1)
    make_run(0.9, lr=0.3, fold=0, seed=1, result={"status": "paused", "reason": "pruned"})
    assert [(row["optimizer.lr"], row["val/loss"], row["folds"], row["seeds"]) for row in table(1)] == [
        ("0.1", "0.5500 ± 0.13", "2", "2"),
        ("0.2", "0.1000", "1 of 2", "1"),
        ("0.3", "0.2000 ± 0", "2", "1"),
    ]
    assert "over folds and seeds" in list_runs("out")


@pytest.mark.parametrize(
    ("configs", "sort", "cause"),
    [
        ([{"loss": {"label_smoothing": share}} for share in (0, 0.1)], None, "the runs have different losses"),
        ([{"loss": {"label_smoothing": share}} for share in (0, 0.1)], "val/accuracy", None),
        ([{"train": {"limit_val_batches": 2, "batch_size": rows}} for rows in (8, 32)], None, "train.limit_val"),
        ([{"train": {"limit_val_batches": None, "batch_size": rows}} for rows in (8, 32)], None, None),
        ([{"train": {"limit_val_batches": 99, "batch_size": rows}} for rows in (8, 32)], None, None),
        ([{"loss": None}, {"loss": {"_target_": "torch.nn.CrossEntropyLoss"}}], None, None),
        ([{"loss": None}, {"loss": {"label_smoothing": 0.0}}], None, None),
        ([{"loss": None}, {"loss": {"_target_": "mine.FocalCrossEntropyLoss"}}], None, "the runs have different"),
        ([{"task": {"metrics": {}}}, {"task": {"_target_": "mine.focal"}}], None, "the runs have different"),
        ([{"data": {"target": name}} for name in "yz"], "val/accuracy", "the runs differ in data."),
        ([{"data": {"val_path": name}} for name in "ab"], None, "the runs differ in data."),
        ([{"data": {"split": {"val": share}}} for share in (0.1, 0.3)], None, "the runs differ in data."),
        ([{"data": {"train": {"_target_": name}}} for name in "ab"], None, "the runs differ in data."),
        ([{"data": {"val_path": {"news": name}}} for name in "ab"], None, "the runs differ in data.val_path.news"),
        ([{"data": {"val": {"csv_path": name}}} for name in "ab"], None, "the runs differ in data.val.csv_path"),
        ([{"data": {"split": {"folds": n, "fold": 0}}} for n in (2, 5)], None, "the runs differ in data.split.folds"),
        ([{"data": {"target_path": name}} for name in "ab"], None, "the runs differ in data.target_path"),
        ([{"data": {"split": {"stratify": on}}} for on in (True, False)], None, "the runs differ in data.split.strat"),
        ([{"data": {"path": "a", "val_path": v}} for v in (None, "v")], None, "the runs differ in data.val_path, wh"),
        ([{"data": {"split": {"folds": n, "fold": 0}}} for n in (2, 5)], "test/loss", None),
        ([{"data": {"val_path": {"news": name, "web": "w"}}} for name in "ab"], "val/web/loss", None),
        ([{"data": {"val_path": {"news": "n", "web": name}}} for name in "ab"], "val/web/loss", "the runs differ"),
        ([{"data": {"path": name, "val_path": {"news": "v.csv"}}} for name in "ab"], None, None),
        ([{"data": {"path": name, "val_path": "v.csv"}} for name in "ab"], None, None),
        ([{"data": {"path": name, "split": {"seed": len(name)}}} for name in ("a", "./a")], None, None),
        ([{"data": {"train": {"_target_": "a", "noise": noise}}} for noise in (0, 1)], None, None),
    ],
)
def test_scores_that_may_not_compare_get_a_note(configs, sort, cause):
    for seed, config in enumerate(configs):
        run = make_run(0.5, result={"rows": {"val": 269}, "metrics": {sort or "val/loss": 0.5}}, seed=seed)
        run.write_config(run.read_config() | config)
    assert (f"These scores may not compare, because {cause or ''}" in list_runs("out", sort)) == bool(cause)


def test_so_do_the_default_losses_of_a_regression_and_a_classification():
    make_run(0.5)
    make_run(0.1, target="z", result={"metrics": {"val/loss": 0.1, "val/r2": 0.9}})
    assert "the runs have different losses" in list_runs("out")


def test_a_score_ranks_from_the_top_though_its_name_has_a_word_of_a_loss():
    for seed, value in enumerate([0.2, 0.9, 0.5]):
        make_run(0.5, result={"metrics": {"val/error_detection_accuracy": value}}, seed=seed)
    rows = csv.DictReader(io.StringIO(list_runs("out", "val/error_detection_accuracy", "csv")))
    assert [row["val/error_detection_accuracy"] for row in rows] == ["0.9", "0.5", "0.2"]


@pytest.mark.parametrize("name", ["val/loss_dice", "val/bce_dice", "val/loss_auc", "val/error_rate_at_95_recall"])
def test_a_loss_that_is_named_after_a_score_ranks_from_the_bottom(name):
    for seed, value in enumerate([0.2, 0.9, 0.5]):
        make_run(0.5, result={"metrics": {name: value}}, seed=seed)
    assert [row[name] for row in csv.DictReader(io.StringIO(list_runs("out", name, "csv")))] == ["0.2", "0.5", "0.9"]


def test_a_mean_that_lacks_a_diverged_seed_says_so_and_ranks_below_the_whole_ones():
    diverged = {"status": "failed", "reason": "diverged"}
    for seed in 0, 1:
        make_run(0.5, lr=0.1, seed=seed)
        make_run(0.2, lr=0.2, seed=seed, result=diverged if seed else None)
        make_run(0.1, lr=0.3, seed=seed, result=diverged)
    assert [(row["optimizer.lr"], row["seeds"]) for row in table(1)] == [("0.1", "2"), ("0.2", "1 of 2")]
    assert "optimizer.lr=0.1" in list_runs("out").partition("Run the best config")[2]


def test_so_does_one_whose_seed_has_diverged_in_a_single_fold():
    for seed, fold in (0, 0), (0, 1), (1, 0):
        make_run(0.5, seed=seed, fold=fold)
    make_run(0.5, seed=1, fold=1, result={"status": "failed", "reason": "diverged"})
    assert [(row["folds"], row["seeds"]) for row in table(1)] == [("2", "1 of 2")]


@pytest.mark.parametrize("ending", [{"status": "failed", "reason": "diverged"}, {"status": "paused"}])
def test_seeds_are_counted_in_each_fold_and_uneven_folds_rank_last(ending):
    for seed, fold in (0, 0), (0, 1), (1, 0), (1, 1):
        has_ended_early = (seed, fold) == (0, 0) or (seed == fold and "reason" in ending)
        make_run(0.1, lr=0.2, seed=seed, fold=fold, result=ending if has_ended_early else None)
        make_run(0.5, seed=seed, fold=fold)
    assert [(row["optimizer.lr"], row["seeds"]) for row in table(1)] == [("0.1", "2"), ("0.2", "1 of 2")]


def test_a_seed_that_has_finished_on_one_machine_and_diverged_on_another_counts_once():
    for seed in 0, 1:
        make_run(0.5, seed=seed), make_run(0.2, lr=0.2, seed=seed)
    make_run(0.2, "out/other", lr=0.2, seed=1, result={"status": "failed", "reason": "diverged"})
    assert [(row["optimizer.lr"], row["seeds"]) for row in table(1)] == [("0.2", "2"), ("0.1", "2")]


def test_a_key_that_leaves_the_scores_exactly_as_they_were_is_named():
    make_run(0.5), make_run(0.5, "out/copy"), make_run(0.4, width=8)
    assert "exactly the same scores" not in list_runs("out")
    make_run(0.4, width=8, lr=0.2)
    assert "#1 and #2 have exactly the same scores, although they differ in optimizer.lr." in list_runs("out")
