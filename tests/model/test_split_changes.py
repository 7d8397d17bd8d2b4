import os

import pytest

from runner.model.split_changes import split_changes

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
        ({"val_path": "val.csv"}, ["data.val_path"]),
    ],
)
def test_the_keys_that_divide_the_same_rows_differently(change, keys):
    path = {"path": os.path.abspath("d.csv")} if change.get("path") == "absolute" else {}
    assert split_changes(TABLE, TABLE | change | path) == keys


def test_the_target_does_not_matter_to_a_split_by_time():
    by_time = TABLE | {"split": SPLIT | {"time": "day"}}
    assert split_changes(by_time, by_time | {"target": "z"}) == []
