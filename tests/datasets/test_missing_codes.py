import json
import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser

import runner
from runner.datasets.options import parse_data
from runner.datasets.readers.options import ReadOptions
from runner.datasets.readers.table import read_table, table_from_rows
from runner.datasets.registry import load_data
from runner.datasets.tabular.missing_codes import find_missing_codes

RNG = np.random.default_rng(0)
ROWS = 600
NORMAL, SKEWED = RNG.normal(size=ROWS), RNG.lognormal(0, 1.5, ROWS)


def notes_of(table):
    return find_missing_codes(table, np.arange(len(table.arrow)), table.arrow.column_names)


def notes(**columns):
    return notes_of(table_from_rows(columns))


def coded(values, code, share=0.05):
    return np.where(np.arange(ROWS) < share * ROWS, code, values)


def override(note):
    return re.search(r"data\.read\.missing=\S+", note)[0]


def advised_marks(note):
    return OverridesParser.create().parse_override(override(note)).value()


@pytest.mark.parametrize(
    ("values", "code", "share"),
    [
        (NORMAL * 8 + 15, -200, 0.04),
        (RNG.integers(2, 1500, ROWS), -200, 0.9),
        (NORMAL * 100, -999, 0.01),
        (RNG.integers(0, 6000, ROWS), 9999, 0.05),
        (RNG.integers(18, 90, ROWS), -1, 0.1),
        (RNG.integers(1, 6, ROWS), 99, 0.1),
        (RNG.integers(0, 2, ROWS), -9999, 0.1),
        (RNG.integers(0, 10, ROWS), 65535, 0.1),
        (NORMAL, 999.9, 0.05),
        (NORMAL * 12 + 15, 99.9, 0.05),
        (SKEWED * 20, -9.99, 0.05),
        (SKEWED * 50, -999.25, 0.05),
        (SKEWED * 1e5, -999, 0.05),
        (SKEWED, 1e20, 0.05),
        (NORMAL, -3.4028234663852886e38, 0.3),
    ],
)
def test_a_frequent_and_far_value_is_noted(values, code, share):
    [note] = notes(x=coded(values, code, share), plain=NORMAL)
    assert advised_marks(note) == [code]
    assert " in 'x'. " in note


@pytest.mark.parametrize(
    "values",
    [
        coded(NORMAL * 10 + 5000, 0, 0.8),
        np.minimum(SKEWED * 100, 999),
        np.minimum(SKEWED * 1e4, 250_000),
        coded(RNG.integers(0, 50, ROWS), -1),
        coded(NORMAL, -999, 1 / ROWS),
        coded(RNG.random(ROWS) * 0.3, 1, 0.3),
        np.log(coded(SKEWED + 1, 1e-8)),
        RNG.choice([9, 19, 29, 49, 99, 199, 499, 999], ROWS),
        RNG.choice([-100, 0, 50, 100], ROWS),
        *(
            RNG.choice(levels, ROWS)
            for levels in ([0, 1], [-1, 1], [0, 999], [-1, 0, 1], [1, 2, 3, 9], [1, 10, 100, 1000], [200, 201, 500])
        ),
        np.full(ROWS, np.nan),
    ],
)
def test_ordinary_columns_get_no_note(values):
    assert notes(x=values) == []


@pytest.mark.parametrize(("top", "codes"), [(6, [99, 98]), (100, [-9, -8, -7]), (300, [9999, 7777])])
def test_codes_side_by_side_are_all_noted(top, codes):
    [note] = notes(x=coded(RNG.integers(1, top, ROWS), RNG.choice(codes, ROWS), 0.1))
    assert advised_marks(note) == codes


def test_a_code_among_declared_categories_is_noted():
    [note] = notes_of(table_from_rows({"y": coded(RNG.integers(0, 2, ROWS), -999)}, as_text=["y"]))
    assert advised_marks(note) == [-999]


def test_codes_in_arrays_get_notes_whose_advice_works(tmp_path):
    def load(x, y):
        np.savez(tmp_path / "a.npz", x=x, y=y)
        data = load_data(parse_data({"kind": "arrays", "path": str(tmp_path / "a.npz")}))
        return data, [note for note in data.notes if "may be a code" in note]

    x, y = np.stack([SKEWED, coded(NORMAL, -999)[::-1]], 1), coded(NORMAL, -200)
    inputs, target = load(x, y)[1]
    assert "-999 in column 1 of the inputs. It is left as it is. To read it as missing, save it as NaN" in inputs
    assert "-200 in the target. It is left as it is. To leave those rows out, save the arrays without" in target
    data, found = load(np.where(x == -999, np.nan, x)[y != -200], y[y != -200])
    assert not found
    assert np.abs(data.train.rows["numbers"][:, 1]).max() < 4


def test_one_note_covers_all_columns_and_codes_and_keeps_the_marks_in_use():
    columns = {"a": coded(NORMAL, -200), "b": coded(SKEWED, -200), "c": coded(coded(NORMAL, 9999, 0.1), -200)}
    columns |= {"level": np.arange(ROWS) - 300, "word": ["a", "b"] * 300}
    [note] = notes_of(table_from_rows(columns, ReadOptions(missing=["unknown"])))
    assert "-200 in 'a', 'b', 'c'; 9999 in 'c'" in note
    assert advised_marks(note) == ["unknown", -200, 9999]
    assert note.endswith("also applies where it occurs in 'level'.")


def test_only_the_given_rows_count():
    table = table_from_rows({"x": coded(NORMAL, -200)})
    assert find_missing_codes(table, np.arange(100, ROWS), ["x"]) == []


def write(path, spelling, code=-200):
    x, y = coded(NORMAL.round(3), code), coded(2 * NORMAL.round(2), code)[::-1]
    pairs = list(zip(x.tolist(), y.tolist(), strict=True))
    if path.suffix == ".parquet":
        pq.write_table(pa.table({"x": x.astype(spelling), "y": y.astype(spelling)}), path)
    elif path.suffix == ".jsonl":
        path.write_text("\n".join(json.dumps({"x": a, "y": b}).replace("-200.0", spelling) for a, b in pairs))
    elif path.suffix == ".xlsx":
        book = pytest.importorskip("openpyxl").Workbook()
        for row in [("x", "y"), *pairs]:
            book.active.append([spelling if cell == code else cell for cell in row])
        book.save(path)
    else:
        text = "x;y\n" + "\n".join(f"{a};{b}".replace("-200.0", spelling) for a, b in pairs)
        path.write_text(text.replace(".", ",") if "," in spelling else text)
    return path


@pytest.mark.parametrize(
    ("name", "spelling", "code"),
    [
        *(("a.csv", spelling, -200) for spelling in ("-200", "-200.0", "-200,0")),
        *(("a.jsonl", spelling, -200) for spelling in ("-200", "-200.0", '"-200"')),
        *(("a.xlsx", spelling, -200) for spelling in (-200, "-200.0")),
        *(("a.parquet", "float32", code) for code in (-200, -999.9, 1e20)),
    ],
)
def test_the_advised_override_makes_the_cells_missing(tmp_path, name, spelling, code):
    table = read_table(path := write(tmp_path / name, spelling, code))
    [note] = notes_of(table)
    assert table.arrow["x"].null_count == 0
    table = read_table(path, ReadOptions(missing=advised_marks(note)))
    assert [column.null_count for column in table.arrow.columns] == [30, 30]
    assert notes_of(table) == []


def test_a_run_notes_codes_in_inputs_and_targets_and_its_advice_leaves_them_out(tmp_path, caplog):
    caplog.set_level("INFO", "runner")
    command = ["data=table", f"data.path={write(tmp_path / 'a.csv', '-200,0')}", "data.target=y", "train.epochs=1"]
    command += [f"run.root={tmp_path / 'runs'}"]
    before = runner.run(command)
    assert "-200 in 'x', 'y'" in caplog.text
    advice = override(caplog.text)
    caplog.clear()
    after = runner.run([*command, advice])
    assert "dropped 30 of 600 rows" in caplog.text
    assert "may be a code" not in caplog.text
    assert after["metrics"]["test/rmse"] < 3 < 10 < before["metrics"]["test/rmse"]


def test_the_note_says_to_keep_a_text_columns_word_for_missing():
    columns = {"x": coded(NORMAL, -200), "kind": ["one", "NA", "two"] * 200}
    [note] = notes(**columns)
    assert note.endswith("If 'kind' has a word for a missing value, such as NA, add that to the list too.")
    advised = table_from_rows(columns, ReadOptions(missing=[*advised_marks(note), "NA"]))
    assert [column.null_count for column in advised.arrow.columns] == [30, 200]


def test_a_code_in_a_held_out_file_alone_gets_the_note_too(project):
    for name, x in ("train", NORMAL), ("test", coded(NORMAL, -200)):
        pq.write_table(pa.table({"x": x, "y": SKEWED}), name)
    keys = {"path": "train", "test_path": "test", "target": "y"}
    [note] = load_data(parse_data(keys)).notes
    assert note.startswith("test: ")
    advised = load_data(parse_data(keys | {"read": {"missing": advised_marks(note)}}))
    assert advised.notes == ["test: 30 of 600 rows hold no value that is used (first: row 1)."]
    assert np.abs(advised.test.rows["numbers"]).max() < 4


def test_of_the_public_tables_only_adult_has_a_code(shared_data):
    paths = [path for pattern in ("*/*.csv", "*/*.data") for path in shared_data.glob(pattern)]
    found = {path.name: list(map(override, notes_of(read_table(path)))) for path in paths}
    assert {name: advice for name, advice in found.items() if advice} == {"adult.data": ["data.read.missing=[99999]"]}
