import csv
import json
import pickle
import random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from runner.data.schema import PAD, UNSEEN, Schema
from runner.datasets.options import parse_data
from runner.datasets.registry import load_data, load_split, read_inputs
from runner.datasets.scaling import fit_scale, scale
from runner.datasets.tabular import encoding
from runner.errors import UsageError

N = 200
WORDS = ["red", "green", "blue", "card", "lost", "money", "where", "is", "my", "the"]


def write(path, columns):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([list(columns), *zip(*columns.values(), strict=True)])
    return str(path)


def mixed():
    rng = random.Random(0)
    return {
        "id": range(N),
        "mass": [rng.randrange(10**6) for _ in range(N)],
        "length": ["NA" if row % 9 == 0 else round(rng.gauss(5, 2), 3) for row in range(N)],
        "hour": [rng.randrange(5) for _ in range(N)],
        "zip": [rng.choice(["007", "A12", "", "010"]) for _ in range(N)],
        "paid": [rng.random() < 0.5 for _ in range(N)],
        "day": [str(np.datetime64("2020-01-01") + np.timedelta64(rng.randrange(900), "D")) for _ in range(N)],
        "note": [" ".join(rng.choices(WORDS, k=6)) for _ in range(N)],
        "place": [f"[{rng.random():.3f}, {rng.random():.3f}]" for _ in range(N)],
        "token": [f"{rng.getrandbits(64):x}z" for _ in range(N)],
        "same": ["a"] * N,
        "blank": [1.5] + [""] * (N - 1),
        "y": [rng.choice(["cat", "dog"]) for _ in range(N)],
    }


@pytest.fixture
def load(tmp_path):
    def load(columns, schema=None, inherit=None, **keys):
        load.options = parse_data({"path": write(tmp_path / "t.csv", columns), "target": "y"} | keys)
        return load_data(load.options, schema, inherit=inherit)

    return load


def same(first, second):
    return first.keys() == second.keys() and all(np.array_equal(first[key], second[key]) for key in first)


def types(data):
    return {column.name: column.type for column in data.schema.columns}


def test_types_are_inferred_and_what_is_left_out_is_reported(load):
    data = load(mixed())
    assert types(data) == {
        **dict.fromkeys(["id", "token", "same", "blank"], "left out"),
        "mass": "number",
        "length": "number",
        "hour": "category",
        "zip": "category",
        "paid": "boolean",
        "day": "date",
        "note": "text",
        "place": "vector",
    }
    assert all(f"'{name}'" in " ".join(data.notes) for name in ("id", "token", "same", "blank"))
    assert set(data.schema.column("zip").state["values"]) == {"007", "A12", "010", None}
    assert (data.counts, data.warnings, data.train.transform) == ({"train": 140, "val": 30, "test": 30}, [], None)
    batch = data.example(3)
    for spec in data.schema.inputs:
        assert batch[spec.key].shape == (3, *spec.shape)
        assert batch[spec.key].dtype == (torch.float32 if spec.kind == "numbers" else torch.int64)
    widths = {name: end - start for name, (start, end) in data.schema.inputs[0].columns.items()}
    assert widths == {"mass": 1, "length": 2, "hour": 1, "paid": 1, "day": 9, "place": 2}


def test_a_stored_schema_gives_the_same_rows_and_no_global_rng_is_used(load):
    before = torch.get_rng_state(), np.random.get_state()[1].copy(), random.getstate()
    data = load(mixed())
    schema = Schema.from_dict(json.loads(json.dumps(data.schema.to_dict(), allow_nan=False)))
    assert schema == data.schema
    assert same(pickle.loads(pickle.dumps(load(mixed(), schema).val)).rows, data.val.rows)
    assert torch.equal(before[0], torch.get_rng_state())
    assert (before[1].tolist(), before[2]) == (np.random.get_state()[1].tolist(), random.getstate())


def test_held_out_rows_do_not_touch_what_is_fitted(load):
    def columns(late):
        kept = {"t": range(N), "y": ["a", "b"] * (N // 2)}
        return kept | {
            "x": [row % 7 + 0.5 for row in range(140)] + [late] * 60,
            "c": ["p", "q"] * 70 + [f"c{late}"] * 60,
        }

    first, second = (load(columns(late), split={"time": "t"}) for late in (1.5, 1e6))
    assert first.schema == second.schema
    assert (second.test.rows["categories"] == 0).all()


def test_a_row_is_encoded_alike_in_a_file_alone_or_from_python(load, tmp_path):
    columns = mixed()
    data = load(columns, split={"val": 0, "test": 0})
    expected = {key: values for key, values in data.train.rows.items() if key != "target"}
    inputs = {name: values for name, values in reversed(columns.items()) if name not in ("y", "id")}
    split, source_table = read_inputs(write(tmp_path / "new.csv", inputs), data.schema, load.options)
    assert same(split.rows, expected)
    assert (source_table.column_names, source_table["length"][0].as_py()) == (list(inputs), "NA")
    for row in (0, 1, 2, 3):
        alone, _ = read_inputs([{name: values[row] for name, values in inputs.items()}], data.schema, load.options)
        assert same(alone.rows, {key: values[row : row + 1] for key, values in expected.items()})


def test_large_tables_are_stored_narrow_and_blocks_change_nothing(load, monkeypatch):
    columns = {name: list(values) * 6 for name, values in mixed().items()}
    small = load(columns)
    monkeypatch.setattr(encoding, "SMALL_BYTES", 0)
    monkeypatch.setattr(encoding, "_BLOCK_VALUES", 1)
    large = load(columns)
    assert large.train.rows["note"].dtype == large.train.rows["categories"].dtype == np.int16
    assert same(large.train.rows, small.train.rows)
    assert large.example()["note"].dtype == torch.int64


def test_a_missing_column_or_a_bad_cell_is_named(load, tmp_path):
    data = load({"length": np.linspace(0.5, 9, N), "y": [0, 1] * (N // 2)})
    with pytest.raises(UsageError, match=r"no column 'length'.* Did you mean 'lenght'"):
        read_inputs([{"lenght": 1}], data.schema, load.options)
    with pytest.raises(UsageError, match=r"line 3, column 'length': 'long'"):
        read_inputs(write(tmp_path / "new.csv", {"length": [1, "long"], "z": [1, 2]}), data.schema, load.options)
    with pytest.raises(UsageError, match=r"data.target: .*no column 'lenght'. Did you mean 'length'"):
        load({"length": [1.5, 2.5], "y": [0, 1]}, target="lenght")


def test_a_category_has_one_canonical_form_in_every_format(load, tmp_path):
    fields = [{"column": name, "type": "category"} for name in "ab"]
    data = load({"a": [1, 2] * 20, "b": ["TRUE", "FALSE"] * 20, "y": ["True", "False"] * 20}, fields=fields)
    assert data.schema.target.labels == ("False", "True")
    pq.write_table(pa.table({"a": [1.0, 2.0], "b": [True, False], "y": [True, False]}), tmp_path / "t.parquet")
    rows = load_split(tmp_path / "t.parquet", data.schema, load.options).rows
    assert (rows["categories"].tolist(), rows["target"].tolist()) == ([[1, 2], [2, 1]], [1, 0])
    split, _ = read_inputs([{"a": "1.0", "b": "true"}, {"a": 3, "b": None}], data.schema, load.options)
    assert split.rows["categories"].tolist() == [[1, 2], [0, 0]]


def test_outliers_do_not_distort_scaling_and_rare_values_stay_apart(load):
    columns = {"x": [*np.linspace(-2, 2, N - 1), 1e30], "gain": [0] * 190 + [100.5 * 2**k for k in range(10)]}
    numbers = load(columns | {"y": [0, 1] * 100}, split={"val": 0, "test": 0}).train.rows["numbers"]
    assert 0.7 < numbers[:-1, 0].std() < 1.3
    assert np.abs(numbers).max() < 15
    assert (np.diff(numbers[189:, 1]) > 0.05).all()


def test_a_number_target_is_scaled_and_rows_without_one_are_reported(load):
    data = load({"x": np.sin(np.arange(N)), "y": ["", *(np.arange(1, N) * 3.5)]}, split={"val": 0, "test": 0})
    target = data.schema.target
    assert np.allclose(data.train.rows["target"][:, 0] * target.scale + target.center, np.arange(1, N) * 3.5, atol=1e-4)
    assert "dropped 1 of 200 rows" in data.notes[0]
    assert "line 2" in data.notes[0]


@pytest.mark.parametrize(
    ("values", "keys", "kind"),
    [
        (20, {}, "category"),
        (21, {}, "number"),
        (5, {"fields": [{"column": "y", "type": "number"}]}, "number"),
        (25, {"target_type": "category"}, "category"),
        (5, {"target": -1}, "category"),
    ],
)
def test_the_targets_type_follows_its_values_unless_it_is_given(load, values, keys, kind):
    assert load({"x": np.sin(np.arange(N)), "y": np.arange(N) % values}, **keys).schema.target.kind == kind


def test_unseen_labels_are_reported_with_a_cause_and_can_be_mapped(load, tmp_path):
    columns = {"x": np.sin(np.arange(40)), "y": ["yes", "no"] * 20}
    test_path = write(tmp_path / "test.csv", {"x": [0.5, 0.1], "y": ["yes.", "no"]})
    data = load(columns, test_path=test_path)
    assert data.test.rows["target"].tolist() == [UNSEEN, 0]
    assert "data.relabel=[{old:'yes.',new:'yes'}]" in data.warnings[0]
    data = load(columns, test_path=test_path, relabel=[{"old": "yes.", "new": "yes"}])
    assert (data.test.rows["target"].tolist(), data.warnings, data.counts["train"]) == ([1, 0], [], 34)


def test_a_column_that_leaks_the_target_is_warned_of(load):
    a, b, noise = np.random.default_rng(0).normal(size=(3, N))
    assert "weighted sum of a, b," in load({"a": a, "b": b, "noise": noise, "y": a + b}).warnings[0]
    warnings = load({"a": a, "b": b, "word": np.where(a > 0, "up", "down"), "y": (a > 0) * 1}).warnings
    assert [warning.split("'")[1] for warning in warnings] == ["a", "word"]
    assert load({"a": a, "b": b, "y": a + noise / 2}).warnings == []


def test_groups_stay_together(load):
    columns = {"who": [f"p{row % 20}" for row in range(N)], "x": np.arange(N) % 20, "y": np.arange(N) % 3}
    data = load(columns, split={"group": "who"}, fields=[{"column": "x", "type": "raw"}])
    assert [len(set(split.rows["x"].tolist())) for split in (data.train, data.val, data.test)] == [14, 3, 3]
    assert types(data)["who"] == "left out"


def test_input_type_number_makes_each_column_one_input(load):
    columns = {"id": range(N), "n": range(N), "same": [1] * N, "code": [0, 1, 2, ""] * 50, "y": [0, 1] * 100}
    (numbers,) = load(columns, input_type="number", ignore=["id"]).schema.inputs
    assert numbers.columns == {"n": (0, 1), "same": (1, 2), "code": (2, 3)}


def test_names_never_collide_with_batch_keys_and_users_text_stays_text(load):
    texts, labels = mixed()["note"], ("${oc.env:HOME}", "=1+1")
    data = load({"target": texts, "target_": texts, "numbers": texts, "x": np.sin(range(N)), "y": labels * 100})
    assert list(data.example()) == ["target__", "target_", "numbers_", "numbers", "target"]
    assert Schema.from_dict(data.schema.to_dict()).target.labels == labels


def test_text_of_any_script_shares_one_vocabulary(load):
    fields = [{"column": name, "type": "text"} for name in "ab"]
    data = load(
        {"a": ["我的卡丢了", "Где карта?".upper()] * 20, "b": ["карта", ""] * 20, "y": [0, 1] * 20}, fields=fields
    )
    assert {"卡", "卡 丢", "где", "карта", "?"} <= set(data.schema.vocabulary)
    rows = read_inputs([{"a": "Карта zebra", "b": None}], data.schema, load.options)[0].rows
    assert rows["a"][0, :2].tolist() == [data.schema.vocabulary.index("карта"), 1]
    assert (rows["b"][0, 0], rows["a"][0, -1]) == (1, PAD)


def test_inherited_columns_are_kept_and_so_are_labels_that_cover_the_new_ones(load):
    inherited = load({"x": np.sin(range(90)), "c": ["p", "q"] * 45, "y": ["a", "b", "c"] * 30}).schema
    columns = {"new": np.cos(range(90)), "c": ["q", "r"] * 45, "x": 9 * np.sin(range(90))}
    tuned = load(columns | {"y": ["b", "c", "c"] * 30}, inherit=inherited)
    assert tuned.schema.columns[:2] == inherited.columns
    assert (tuned.schema.target.labels, tuned.schema.target.counts) == (("a", "b", "c"), (0, 21, 42))
    assert same(load(columns | {"y": ["b", "c", "c"] * 30}, tuned.schema).test.rows, tuned.test.rows)
    assert load(columns | {"y": ["b", "z"] * 45}, inherit=inherited).schema.target.labels == ("b", "z")


def test_a_custom_field_is_fitted_once_and_its_state_stored(load, tmp_path, monkeypatch):
    (tmp_path / "length_field.py").write_text("""
class Length:
    def fit(self, values): return max(map(len, values))
    def encode(self, values, state): return [len(value) / state for value in values]
""")
    monkeypatch.syspath_prepend(tmp_path)
    data = load({"x": ["ab", "abcd"] * 10, "y": [0, 1] * 10}, fields=[{"column": "x", "type": "length_field.Length"}])
    schema = Schema.from_dict(data.schema.to_dict())
    assert schema.named_code() == ["length_field.Length"]
    assert read_inputs(["a" * 8], schema, load.options)[0].rows["numbers"].tolist() == [[2]]


def test_a_column_of_paths_is_images_and_raw_text_is_a_list(load, tmp_path):
    pillow = pytest.importorskip("PIL.Image")
    for shade in range(20):
        pillow.new("RGB", (6, 4), (10 * shade, 0, 0)).save(tmp_path / f"{shade}.png")
    columns = {"photo": [f"{shade}.png" for shade in range(20)], "tag": ["t"] * 20, "y": [0, 1] * 10}
    batch = load(columns, fields=[{"column": "tag", "type": "raw"}]).example()
    assert (batch["photo"].shape, batch["photo"].dtype, batch["tag"]) == ((2, 3, 4, 6), torch.float32, ["t", "t"])


def test_adult_has_all_its_rows(shared_data):
    paths = {"path": str(shared_data / "adult/adult.data"), "test_path": str(shared_data / "adult/adult.test")}
    counts = load_data(parse_data(paths | {"target": -1})).counts
    assert (counts["train"] + counts["val"], counts["test"]) == (32_561, 16_281)


def test_labels_that_look_like_misspellings_are_warned_of(load):
    (warning,) = load({"x": np.sin(range(60)), "y": ["-1", "1", "dog", "dog", "dog", "DOG."] * 10}).warnings
    assert "data.relabel=[{old:'DOG.',new:'dog'}]" in warning


def test_many_small_integers_on_one_scale_are_numbers(load):
    rng = np.random.default_rng(0)
    columns = {f"pixel{at}": rng.integers(0, 4, N) for at in range(12)} | {"weekday": rng.integers(0, 7, N)}
    data = load(columns | {"y": [0, 1] * 100})
    assert [name for name, kind in types(data).items() if kind == "category"] == ["weekday"]


def test_skewed_numbers_are_centred_and_an_outlier_does_not_move_them():
    values = np.random.default_rng(0).exponential(size=(1000, 1))
    state, with_outlier = fit_scale(values), fit_scale(np.vstack([values, [[1e12]]]))
    assert abs(scale(values, state).mean()) < 0.05
    assert with_outlier["center"] == pytest.approx(state["center"], abs=0.01)
    assert with_outlier["scale"] == pytest.approx(state["scale"], abs=0.01)


def test_a_new_file_is_matched_ignoring_case_and_its_unusable_values_are_reported(tmp_path, caplog):
    columns = {"sex": ["male", "female"] * 20, "mass": [row / 3 for row in range(40)], "y": ["a", "a", "b", "b"] * 10}
    options = parse_data({"kind": "table", "path": write(tmp_path / "a.csv", columns), "target": "y"})
    schema = load_data(options).schema
    new_file = write(tmp_path / "b.csv", {"SEX": ["male", "Male.", ""], "Mass": [1.5, 2.5, "-"]})
    split, source_table = read_inputs(new_file, schema, options)
    assert (source_table.column_names, split.rows["categories"][:, 0].tolist()) == (["SEX", "Mass"], [2, 0, 0])
    assert "'SEX' is read as 'sex'" in caplog.text
    assert "in 1 of 3 rows (first: 'Male.', line 3). Did you mean 'male'?" in caplog.text
    assert "1 of 3 rows hold no value that is used (first: line 4)" in caplog.text


def test_lists_as_numpy_prints_them_are_vectors(load):
    vectors = np.random.default_rng(0).normal(size=(N, 9)).round(6)
    vectors[5, 0] = np.nan
    printed = load({"v": map(str, vectors), "y": mixed()["y"]})
    assert printed.schema.columns[0].type == "vector"
    assert np.isfinite(printed.train.rows["numbers"]).all()
    declared = load({"v": map(str, vectors.tolist()), "y": mixed()["y"]}, fields=[{"column": "v", "type": "vector"}])
    assert same(printed.train.rows, declared.train.rows)
    target = load({"x": mixed()["mass"], "y": map(str, vectors)}, split={"val": 0, "test": 0}, target_type="number")
    assert target.schema.target.center == pytest.approx(np.delete(vectors, 5, 0).mean(0))


def test_an_ignored_column_of_years_orders_a_split(load):
    columns = {"year": [2019 - row // 10 for row in range(N)], "x": mixed()["mass"], "y": range(N)}
    used, ignored = (load(columns, split={"time": "year"}, ignore=ignore) for ignore in ([], ["year"]))
    assert np.array_equal(ignored.test.rows["target"], used.test.rows["target"])


def test_rows_without_a_group_are_counted(load):
    groups = [f"p{row // 4}" if row % 10 else "" for row in range(N)]
    data = load({"g": groups, "x": mixed()["mass"], "y": mixed()["y"]}, split={"group": "g"})
    assert "data.split.group: the 20 rows without a 'g' are one group, and stay together." in data.notes


def test_fractions_that_a_raw_column_loses_are_counted(load, tmp_path):
    test_path = write(tmp_path / "new.csv", {"dose": [3, 2.9, -0.5], "y": ["cat"] * 3})
    columns = {"dose": [row % 8 for row in range(N)], "y": mixed()["y"]}
    data = load(columns, test_path=test_path, fields=[{"column": "dose", "type": "raw"}])
    assert [note for note in data.notes if "gets 2 of its numbers without their fractions (first: 2.9)" in note]


@pytest.mark.parametrize(("form", "is_noted"), [("%y-%m-%d", True), ("%d-%m-%y", False), ("%m/%d/%y", False)])
def test_dates_that_may_begin_with_a_short_year_get_a_note(load, form, is_noted):
    days = [
        day.strftime(form) for day in (np.datetime64("2021-01-01") + (4 if is_noted else 31) * np.arange(N)).tolist()
    ]
    notes = load({"day": days, "y": mixed()["y"]}).notes
    assert any("data.read.date_order=ymd" in note for note in notes) == is_noted


def test_a_column_of_mappings_is_left_out(tmp_path):
    pairs = pa.array([[("a", row)] for row in range(N)], pa.map_(pa.string(), pa.int64()))
    pq.write_table(pa.table({"m": pairs, "x": mixed()["mass"], "y": mixed()["y"]}), tmp_path / "t.parquet")
    data = load_data(parse_data({"path": str(tmp_path / "t.parquet"), "target": "y"}))
    assert [column.type for column in data.schema.columns] == ["left out", "number"]
