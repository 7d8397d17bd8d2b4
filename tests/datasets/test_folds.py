import json
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import runner
from runner.cli.composing import Composer
from runner.datasets import custom
from runner.datasets.options import SplitOptions, parse_data
from runner.datasets.registry import load_data
from runner.datasets.splits import split_permuted, split_rows
from runner.errors import UsageError
from runner.rundir.identity import run_id

CODES = st.lists(st.integers(0, 11), min_size=20, max_size=120).map(np.array)
TINY = ["train.epochs=1", "train.batch_size=640", "model.width=8", "model.depth=1"]

DATASETS = """
import torch

class Rows:
    def __init__(self, count=60): self.count = count
    def __len__(self): return self.count
    def __getitem__(self, row): return torch.tensor([float(row)]), row % 2

class Stream:
    def __iter__(self): return iter([(torch.zeros(1), 0)])
    def state_dict(self): return {}
    def load_state_dict(self, state): pass
"""


@pytest.fixture
def files(project):
    Path("own.py").write_text(DATASETS)
    Path("t.csv").write_text("x,shop,y\n" + "".join(f"{row},{row % 7},{'ab'[row % 2]}\n" for row in range(60)))
    np.savez("a.npz", x=np.arange(60.0)[:, None], y=np.arange(60) % 2)
    np.savez("with_val.npz", x=np.zeros((9, 1)), y=np.arange(9) % 2, x_val=np.zeros((2, 1)), y_val=np.arange(2))
    Path("t.txt").write_text("".join(map(chr, range(0x4E00, 0x4E00 + 200))), encoding="utf-8")


def assert_cross_validates(folds, everything):
    """`folds` has each fold's rows by split."""
    assert all(fold.get("test") == folds[0].get("test") for fold in folds)
    test = folds[0].get("test", [])
    assert sorted([*test, *(row for fold in folds for row in fold["val"])]) == everything
    assert all(sorted([*fold["train"], *fold["val"], *test]) == everything for fold in folds)


def split_all(count, folds, test=0.15, **columns):
    options = [SplitOptions(test=test, folds=folds, fold=fold) for fold in range(folds)]
    return [{part: rows.tolist() for part, rows in split_rows(count, one, [], **columns).items()} for one in options]


@settings(max_examples=30)
@given(CODES, st.integers(2, 6), st.sampled_from([0, 0.15, 0.4]))
def test_stratified_folds_are_even_and_keep_the_test_rows_of_the_plain_split(classes, count, test):
    folds = split_all(len(classes), count, test, strata=classes)
    assert_cross_validates(folds, list(range(len(classes))))
    plain = split_rows(len(classes), SplitOptions(test=test), [], strata=classes)
    assert folds[0].get("test", []) == list(plain.get("test", []))
    assert np.ptp([len(fold["val"]) for fold in folds]) <= 1
    assert np.ptp([np.bincount(classes[fold["val"]], minlength=12) for fold in folds], axis=0).max() <= 1


@settings(max_examples=30)
@given(CODES, st.integers(2, 4))
def test_folds_by_group_keep_each_group_whole(codes, count):
    groups = np.concatenate([np.arange(12), codes])
    folds = split_all(len(groups), count, 0.05, groups=groups)
    assert_cross_validates(folds, list(range(len(groups))))
    assert all(sum(len(set(groups[rows])) for rows in fold.values()) == 12 for fold in folds)
    assert np.ptp([len(fold["val"]) for fold in folds]) <= np.bincount(groups).max()


def test_the_folds_are_the_same_in_every_release():
    assert [fold["val"] for fold in split_all(10, 3)] == [[1, 3, 8], [4, 5, 6], [0, 9]]
    assert [fold["val"] for fold in split_all(10, 3, groups=np.arange(10) // 2)] == [[0, 1, 6, 7], [2, 3], [8, 9]]


def test_folds_of_a_permutation_need_no_list_of_rows():
    splits = [split_permuted(103, SplitOptions(folds=4, fold=fold), []) for fold in range(4)]
    folds = [{part: list(rows) for part, rows in split.items()} for split in splits]
    assert_cross_validates(folds, list(range(103)))
    assert folds[0]["test"] == list(split_permuted(103, SplitOptions(), [])["test"])
    assert splits[2]["train"].head(200).tolist() == folds[2]["train"]
    assert len(split_permuted(10**12, SplitOptions(test=0, folds=4, fold=1), [])["val"]) == 10**12 // 4


def row_numbers(data):
    """In each kind of data here, a row's first input is its number. The schema's scaling keeps their order."""
    splits = {"train": data.train, "val": data.val, "test": data.test}
    if data.train.collate:
        return {part: sorted(int(example[0]) for example in split.rows) for part, split in splits.items()}
    key = data.schema.inputs[0].key
    values = {part: [float(row.reshape(-1)[0]) for row in split.rows[key][:]] for part, split in splits.items()}
    order = sorted(value for found in values.values() for value in found)
    return {part: sorted(map(order.index, found)) for part, found in values.items()}


@pytest.mark.parametrize(
    ("node", "split", "sampler"),
    [
        ({"kind": "table", "path": "t.csv", "target": "y", "ignore": ["shop"], "input_type": "number"}, {}, None),
        ({"kind": "table", "path": "t.csv", "target": "y", "input_type": "number"}, {"group": "shop"}, None),
        ({"kind": "arrays", "path": "a.npz"}, {"stratify": False}, None),
        ({"kind": "images", "path": "images"}, {}, None),
        ({"train": {"_target_": "own.Rows"}}, {}, None),
        ({"train": {"_target_": "own.Rows"}, "classes": 2}, {}, "large"),
    ],
)
def test_each_kind_of_data_validates_every_row_once(files, monkeypatch, node, split, sampler):
    monkeypatch.setattr(custom, "MAX_LISTED_ROWS", 10)
    for row in range(60 if node.get("kind") == "images" else 0):
        Path(f"images/{row % 2}").mkdir(parents=True, exist_ok=True)
        pytest.importorskip("PIL.Image").new("L", (2, 2), row).save(f"images/{row % 2}/{row}.png")
    options = [parse_data(node | {"split": split | {"folds": 3, "fold": fold}}) for fold in range(3)]
    assert_cross_validates([row_numbers(load_data(one, sampler=sampler)) for one in options], list(range(60)))


def test_a_text_predicts_each_character_in_one_fold_and_never_trains_on_it_there(files):
    text, validated = Path("t.txt").read_text(encoding="utf-8"), []
    node = {"kind": "text", "path": "t.txt", "context": 4}
    schema = load_data(parse_data(node | {"split": {"val": 0, "test": 0}})).schema  # Its ids are positions, from 1.
    for fold in range(4):
        options = parse_data(node | {"split": {"folds": 4, "fold": fold}})
        data = load_data(options, schema)
        train, val, test = (split.rows["text"].astype(int) - 1 for split in (data.train, data.val, data.test))
        assert (np.diff(train) == 1).all()
        assert not set(train[:, 1:].flat) & set(val[:, 1:].flat)
        assert len(set(train.flat) | set(val.flat)) >= 188
        assert max(train.max(), val.max()) < test.min() == 190
        assert not {text[at] for at in val[:, 1:-1].flat} & set(load_data(options).schema.vocabulary)
        validated += val[:, 1:].ravel().tolist()
    assert validated == list(range(1, 189))


TABLE = "data=table data.path=t.csv data.target=y"
FIRST = "data.split.folds=3 data.split.fold=0"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("data.split.fold=1", "a fold of how many"),
        ("data.split.folds=3", r"say which fold validates.*'data.split.fold=range\(3\)'"),
        ("data.split.folds=3 data.split.fold=3", "must be from 0 to 2, but is 3"),
        ("data.split.folds=1 data.split.fold=0", "folds: must be at least 2"),
        ("data.split.flds=3", "Did you mean 'data.split.folds'"),
        (f"{TABLE} {FIRST} data.split.time=x", "would train on rows later"),
        (f"{TABLE} {FIRST} data.val_path=t.csv", "validation set of its own"),
        (f"data=arrays data.path=with_val.npz {FIRST}", "validation set of its own"),
        (f"{TABLE} {FIRST} data.split.folds=7 data.split.group=shop", "7 folds need as many groups.* there are 6"),
        (f"{TABLE} {FIRST} data.split.folds=60", "60 folds need as many rows.* there are 51"),
        (f"data=text data.path=t.txt {FIRST}", "3 folds need as many windows.* there are 2"),
        (f"data=custom data.train._target_=own.Stream {FIRST}", "the iterable Stream has no row numbers"),
    ],
)
def test_folds_that_make_no_sense_are_refused(files, overrides, message):
    with pytest.raises(UsageError, match=message):
        load_data(Composer().job(overrides.split()).config.data)


def test_both_keys_are_in_the_id_and_null_is_as_if_they_were_absent():
    def identify(folds, fold):
        return run_id(Composer().job([f"data.split.folds={folds}", f"data.split.fold={fold}"]).raw)

    assert len({identify(3, 0), identify(3, 1), identify(4, 0), identify("null", "null")}) == 4
    assert identify("null", "null") == run_id(Composer().job([]).raw)


def test_a_sweep_over_folds_is_averaged_and_each_fold_can_be_evaluated_and_fine_tuned(cli):
    done = cli("-m", *TINY, "data.split.folds=3", "data.split.fold=range(3)")
    runs = runner.list_runs()
    losses = torch.tensor([run["metrics"]["val/loss"] for run in runs], dtype=torch.float64)
    assert "over folds, of" in done.out
    assert f"{losses.mean():.4f} ± {losses.std():.2g}" in done.out
    assert sum(run["rows"]["val"] for run in runs) + runs[0]["rows"]["test"] == 1797

    source = runner.run([*TINY, *FIRST.split()])
    scores = json.loads(cli("evaluate", source["dir"], "--json").out)
    assert scores["loss"] == pytest.approx(source["metrics"]["test/loss"])

    cli("export", source["dir"], "--out", "model.safetensors")
    for path in (source["dir"], "model.safetensors"):
        tuned = [*TINY, *FIRST.split(), f"init.source={path}"]
        assert "may be too good" not in cli("inspect", *tuned).err
        assert "data.split differs" in cli("inspect", *tuned, "data.split.fold=1").err
