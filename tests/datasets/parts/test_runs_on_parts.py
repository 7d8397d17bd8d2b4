import json
import random
import shutil
from pathlib import Path

import pytest

from runner.datasets.cache import cached_data
from runner.datasets.options import parse_data
from runner.datasets.parts.files import fingerprint_paths
from runner.datasets.registry import load_data, read_inputs

TABLE = ["data=table", "data.target=y", "train.epochs=1"]
_rng = random.Random(0)
ROWS = [f"{_rng.gauss(0, 1):.2f},{_rng.choice('ab')}\n" for _ in range(60)]


@pytest.fixture(autouse=True)
def parts(project):
    Path("d").mkdir()
    for index, number in enumerate((1, 2, 10)):
        Path(f"d/part.{number}.csv").write_text("x,y\n" + "".join(ROWS[20 * index : 20 * index + 20]))
    Path("whole.csv").write_text("x,y\n" + "".join(ROWS))


def options(path, **keys):
    return parse_data({"path": path, "target": "y"} | keys)


@pytest.mark.parametrize("path", ["d", "d/*", "d/part.*.csv"])
def test_the_fingerprint_and_the_cache_cover_exactly_the_parts(path):
    def state():
        return fingerprint_paths(options(path))[path], cached_data(options(path), None, None)

    fingerprint, data = state()
    assert sorted(fingerprint) == ["part.1.csv", "part.10.csv", "part.2.csv"]
    for name in ("_SUCCESS", "README.md", ".part.1.csv.crc"):
        Path("d", name).write_text("new")
    assert state()[0] == fingerprint
    assert state()[1] is data
    seen = [fingerprint]
    for name, rows in (("part.3.csv", 5), ("part.3.csv", 9), ("part.1.csv", 0)):
        Path("d", name).write_text("x,y\n" + "".join(ROWS[:rows])) if rows else Path("d", name).unlink()
        assert state()[0] not in seen
        assert state()[1].counts != data.counts
        seen.append(state()[0])
        data = state()[1]
    shutil.rmtree("d")
    assert fingerprint_paths(options(path)) == {path: None}


def test_a_run_on_a_glob_is_that_on_one_file_and_notices_a_new_part(cli):
    command = [*TABLE, 'data.path="d/part.[0-9]*.csv"']
    assert cli(*command).status == cli(*TABLE, "data.path=whole.csv").status == 0
    (run,), (whole,) = Path("outputs").glob("d-mlp-*"), Path("outputs").glob("whole-mlp-*")
    assert len({(path / "weights/best.safetensors").read_bytes() for path in (run, whole)}) == 1
    assert json.loads(cli("evaluate", run, "--json").out) == json.loads(cli("evaluate", whole, "--json").out)
    assert cli("evaluate", run, "d").out == cli("evaluate", run, "whole.csv").out != ""
    predicted = cli("predict", run, "d/*.csv", "--out", "a.csv")
    assert (predicted.status, "Warning" in predicted.err) == (0, False)
    assert "d/p.csv now counts as a part of d." in cli("predict", run, "d", "--out", "d/p.csv").err
    Path("d/p.csv").unlink()
    assert cli("predict", run, "whole.csv", "--out", "b.csv").status == 0
    assert Path("a.csv").read_text() == Path("b.csv").read_text()
    assert "is also an input" in cli("predict", run, "d", "--out", "d/part.1.csv").err
    assert cli("export", run, "--out", "model.safetensors").status == cli("evaluate", "model.safetensors").status == 0

    Path("d/part.11.csv").write_text("x,y\n" + ROWS[0])
    rerun = cli(*command)
    assert (rerun.status, "part.11.csv is new" in rerun.err) == (2, True)
    assert "has changed since training" in cli("evaluate", run).err
    assert "part.11.csv is new, so rows" in cli(*command, f"init.source={run}").err


def test_held_out_parts_are_read_and_must_not_be_training_parts():
    data = load_data(options("d/part.?.csv", val_path="d/part.1?.csv", test_path="d/part.1?.csv"))
    assert (data.counts, data.warnings) == ({"train": 40, "val": 20, "test": 20}, [])
    (warning,) = load_data(options("d", test_path="d/part.10.csv")).warnings
    assert warning.startswith("d/part.10.csv is held out, but is also a part of d")


def test_a_test_file_among_the_training_parts_gets_a_warning_whose_advice_works():
    Path("d/part.1.csv").rename("d/train-00000.csv")
    assert load_data(options("d")).warnings == []
    Path("d/part.2.csv").rename("d/test-00000.csv")
    (warning,) = load_data(options("d")).warnings
    assert warning.startswith("test-00000.csv is a part of d, so the model trains on its rows too.")
    data = load_data(options("d/train-*", test_path="d/test-*"))
    assert (data.counts["test"], data.warnings) == (20, [])


def test_a_part_that_a_link_repeats_gets_a_warning():
    Path("d/latest.csv").symlink_to("part.10.csv")
    (warning,) = load_data(options("d")).warnings
    assert warning.startswith("latest.csv is a part of d twice")
    assert load_data(options("d/part*")).warnings == []


def test_the_options_for_the_parts_apply_to_a_new_file_of_their_kind():
    chosen = options("d", target=1, read={"skip_rows": 2, "header": False})
    assert len(read_inputs("whole.csv", load_data(chosen).schema, chosen)[1]) == 59
