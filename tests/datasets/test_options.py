import dataclasses
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from runner.datasets.options import parse_data
from runner.errors import UsageError

ROOT = Path(__file__).parents[2]
TABLE = {"path": "a.csv", "target": "y"}


@pytest.mark.parametrize("file", sorted((ROOT / "conf" / "data").glob("*.yaml")), ids=lambda file: file.stem)
def test_each_config_file_lists_every_key_with_its_default(file):
    raw = yaml.safe_load(file.read_text())
    required = {key: value for key, value in raw.items() if "???" in str(value) or key == "kind"}
    raw["split"] |= {"folds": None, "fold": None}  # Listed, they would be stored, and release 1 could not read a run.
    no_keys = {"loss_kind": "other", "infers_output_size": False}
    assert dataclasses.asdict(parse_data(required)) == raw | no_keys


@pytest.mark.parametrize(
    ("raw", "message"),
    [
        ({"kind": "tabel"}, "data.kind: .*'table'"),
        (TABLE | {"ignor": []}, "data.ignor: .*'ignore'"),
        (TABLE | {"fields": [{"column": "a", "type": "categry"}]}, r"data.fields\[0\].type: .*'category'"),
        (TABLE | {"split": {"val": 0.5, "test": 0.5}}, "no rows for training"),
        (TABLE | {"split": {"time": "a", "group": "b"}}, "not both"),
        ({"train": {"size": 3}}, "data.train: needs a _target_"),
    ],
)
def test_a_mistake_names_its_key(raw, message):
    with pytest.raises(UsageError, match=message):
        parse_data(raw)


def test_paths_and_code_are_listed_for_fingerprints():
    options = parse_data(TABLE | {"test_path": "b.csv", "fields": [{"column": 0, "type": "my.Field"}]})
    assert (options.paths(), options.named_code()) == (["a.csv", "b.csv"], ["my.Field"])


def test_options_import_no_heavy_library_and_the_digits_no_arrow():
    script = """
import sys
from runner.datasets.options import parse_data
assert not {"torch", "numpy", "pyarrow"} & set(sys.modules)
from runner.datasets.registry import load_data
load_data(parse_data({"kind": "digits"}))
assert "pyarrow" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)
