import os

import pytest

from runner.model.split_changes import draws_split, split_changes

SPLIT = {"val": 0.15, "test": 0.15, "seed": 0, "stratify": True}
TABLE = {"kind": "table", "path": "d.csv", "target": "y", "split": SPLIT}
OTHER_SEED = {"split": SPLIT | {"seed": 1}}


@pytest.mark.parametrize(
    ("change", "keys"),
    [
        ({}, []),
        ({"ignore": ["x"]}, []),
        (OTHER_SEED | {"ignore": ["x"]}, ["data.split.seed"]),
        (OTHER_SEED | {"path": "absolute"}, ["data.split.seed"]),
        (OTHER_SEED | {"path": "other.csv"}, None),
        ({"target": "z"}, ["data.target"]),
        ({"target": ["y"]}, []),
        ({"target": -1}, []),
        ({"val_path": "val.csv"}, ["data.val_path"]),
    ],
)
def test_the_keys_that_divide_the_same_rows_differently(change, keys):
    path = {"path": os.path.abspath("d.csv")} if change.get("path") == "absolute" else {}
    assert split_changes(TABLE, TABLE | change | path) == keys


def test_a_split_by_time_has_the_same_test_rows_unless_the_source_trained_on_them():
    by_time = TABLE | {"split": SPLIT | {"time": "day"}}
    assert split_changes(by_time, by_time | {"target": "z", "val_path": "val.csv"}) == []
    assert split_changes(by_time | {"test_path": "test.csv"}, by_time) == ["data.test_path"]


def test_a_split_that_has_its_own_file_is_not_drawn():
    assert [draws_split(TABLE | {"val_path": "val.csv"}, name) for name in ("val", "test")] == [False, True]
