import json
import random
from datetime import datetime
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from runner.datasets.options import parse_data
from runner.datasets.readers.options import ReadOptions
from runner.datasets.readers.table import read_table, table_from_rows
from runner.datasets.readers.values import to_dates
from runner.datasets.registry import load_data, read_inputs
from runner.datasets.tabular import tokenizer
from runner.errors import UsageError
from runner.model import csv_output

pytestmark = pytest.mark.usefixtures("project")


def read(content, **options):
    Path("a").write_bytes(content.encode() if isinstance(content, str) else content)
    return read_table("a", ReadOptions(**options))


def save(columns, kind):
    rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    if kind == "parquet":
        pq.write_table(pa.table(columns), "a")
    elif kind == "jsonl":
        Path("a").write_text("".join(json.dumps(row) + "\n" for row in rows))
    elif kind == "csv":
        Path("a").write_text("".join(";".join(map(str, row)) + "\n" for row in [columns, *map(dict.values, rows)]))
    else:
        book = pytest.importorskip("openpyxl").Workbook()
        for row in [columns, *map(dict.values, rows)]:
            book.active.append(list(row))
        book.save("a")


@pytest.mark.parametrize(
    "form", ["%Y-%m", "%Y/%m", "%Y/%-m", "%b %Y", "%B, %Y", "%b-%Y", "%m/%Y", "%-m-%Y", "%Y-%b", "%YM%m", "%Y年%-m月"]
)
def test_months_are_dates_where_dates_are_needed_and_else_text(form):
    months = [datetime(1964, 1, 1), datetime(1964, 10, 1), datetime(2001, 9, 1)]
    cells = [month.strftime(form) for month in months]
    table = table_from_rows({"x": [*cells, "NA"]})
    assert table.arrow["x"].to_pylist() == [*cells, None]
    assert to_dates(table, "x").to_pylist() == [*months, None]


def test_quarters_are_dates_too_but_a_thirteenth_month_is_none():
    found = to_dates(table_from_rows({"x": ["1964Q1", "1964-q2", "Q4 1964"]}), "x")
    assert found.to_pylist() == [datetime(1964, month, 1) for month in (1, 4, 10)]
    with pytest.raises(UsageError, match="row 1, column 'x': '2012-13' is not a date"):
        to_dates(table_from_rows({"x": ["2011-12", "2012-13"]}), "x")


def test_the_latest_months_are_held_out_and_a_declared_month_is_a_date():
    order = random.Random(0).sample(range(40), 40)
    save({"month": [f"{n % 12 + 1:02}/{1964 + n // 12}" for n in order], "y": [n + 0.5 for n in order]}, "csv")
    keys = {"path": "a", "target": "y", "split": {"time": "month"}, "fields": [{"column": "month", "type": "date"}]}
    data = load_data(options := parse_data(keys))
    assert data.train.rows["target"].max() < data.val.rows["target"].min() < data.test.rows["target"].min()
    rows = read_inputs([{"month": "Mar 1965"}, {"month": "1965-03-01"}], data.schema, options)[0].rows["numbers"]
    assert np.array_equal(*rows)


@pytest.mark.parametrize(("form", "advised"), [("%m.%Y", "%m.%Y"), ("%-m.%Y", "%m.%Y"), ("%Y.%-m", "%Y.%m")])
def test_months_that_sort_wrongly_as_numbers_get_a_warning_whose_advice_works(form, advised):
    months = [datetime(1968 + n // 12, n % 12 + 1, 1).strftime(form) for n in range(40)]
    save({"month": months, "x": [5.25, 3.1, 1.4321, 9.7] * 10, "y": [n + 0.5 for n in range(40)]}, "csv")
    keys = {"path": "a", "target": "y", "split": {"time": "month"}}
    assert load_data(parse_data(keys)).warnings[0].endswith(f"set data.read.date_order={advised}")
    data = load_data(parse_data(keys | {"read": {"date_order": advised}}))
    assert data.train.rows["target"].max() < data.val.rows["target"].min() < data.test.rows["target"].min()
    assert [column.type for column in data.schema.columns] == ["date", "number"]
    assert "data.split.time" not in str(data.warnings)


@pytest.mark.parametrize(
    "time",
    [
        lambda n: 1964 + n / 4,
        lambda n: 1964 + n / 10,
        lambda n: 1 + n / 5,
        lambda n: f"{1964 + n // 12}.{n % 12 + 1:02}",
        lambda n: f"{1964 + n // 12}{n % 12 + 1:02}",
    ],
)
def test_numbers_that_sort_rightly_are_times_without_a_warning(time):
    save({"t": list(map(time, range(40))), "y": [n + 0.5 for n in range(40)]}, "csv")
    data = load_data(parse_data({"path": "a", "target": "y", "split": {"time": "t"}}))
    assert data.train.rows["target"].max() < data.val.rows["target"].min() < data.test.rows["target"].min()
    assert "data.split.time" not in str(data.warnings)


@pytest.mark.parametrize("skip", [299, 301, 2001])
@pytest.mark.parametrize("delimiter", [",", "\t", " "])
def test_any_number_of_lines_can_be_skipped(skip, delimiter):
    table = read('x"\n' * skip + "a,b,y\n1,2,3\n4,5,6\n".replace(",", delimiter), skip_rows=skip)
    assert table.arrow.to_pydict() == {"a": [1, 4], "b": [2, 5], "y": [3, 6]}
    assert table.locate(1) == f"line {skip + 3}"


@pytest.mark.parametrize("line", ["\n", "# a remark\n"])
def test_many_blank_lines_or_comments_may_stand_above_the_header(line):
    assert read(line * 400 + "a,b,y\n1,2,3\n4,5,6\n").arrow.column_names == ["a", "b", "y"]


def test_skipping_more_lines_than_there_are_is_refused():
    with pytest.raises(UsageError, match=r"has no rows.*skip_rows"):
        read("a,b\n1,2\n", skip_rows=10**15)


def test_an_arff_file_whose_declarations_pass_for_titles_is_still_read():
    Path("a").write_text("@relation r\n@attribute x real\n@attribute y real\n@data\n" + "1,2\n3,4\n" * 9)
    assert read_table("a").arrow.shape == (18, 2)
    assert "a: This is an ARFF file" in load_data(parse_data({"path": "a", "target": -1})).notes[0]
    with pytest.raises(UsageError, match=r"no column 'y'.* ARFF .* -1 is the last"):
        load_data(parse_data({"path": "a", "target": "y"}))


def test_an_error_in_an_arff_files_cell_names_the_format():
    with pytest.raises(UsageError, match=r"\(an ARFF file\), line 104"):
        read("@relation r\n@attribute x real\n@data\n" + "".join(f"{n},2\n" for n in range(100)) + "oops,2\n")


def test_a_sparse_arff_file_is_refused_whatever_is_skipped():
    with pytest.raises(UsageError, match=r"ARFF .* Save it as CSV\.$"):
        read("@relation r\n@data\n{0 1, 3 a}\n{1 2, 3 b}\n", skip_rows=2, header=False)


def test_the_note_on_a_guessed_encoding_shows_the_cells_that_it_may_garble():
    towns = "town,x\nKraków,1\nMünchen,2\nGöteborg,3\nMálaga,4\nŁódź,5\n".encode("cp1250")
    assert "which gives '£ódŸ', " in (note := read(towns).notes[0])
    assert "set data.read.encoding, such as to cp1250" in note
    assert read(towns, encoding="cp1250").notes == []


def test_a_text_gets_that_note_with_its_own_key():
    Path("a").write_bytes("Hello, Łódź\n".encode("cp1250") * 50)
    keys = {"kind": "text", "path": "a", "context": 4}
    assert "'£ódŸ'. If that is garbled, set data.encoding, " in load_data(parse_data(keys)).notes[0]
    assert load_data(parse_data(keys | {"encoding": "cp1250"})).notes == []


@pytest.mark.parametrize("kind", ["csv", "xlsx", "parquet", "jsonl"])
@pytest.mark.parametrize("spell", [int, float, lambda n: f"{n},0"], ids=["-200", "-200.0", "-200,0"])
def test_a_missing_value_code_is_found_however_it_is_written(kind, spell):
    save({"x": [*map(spell, [-200, 5, 7, 9] * 5)], "y": [*map(spell, [1, 2, 3, 1, -200] * 4)]}, kind)
    keys = {"path": "a", "target": "y", "read": {"missing": [-200]}, "split": {"val": 0, "test": 0}}
    for target_type in ("number", "category"):
        data = load_data(parse_data(keys | {"fields": [{"column": "y", "type": target_type}]}))
        assert "dropped 4 of 20 rows" in " ".join(data.notes)
        assert "25.0% missing" in data.schema.columns[0].detail


def test_a_fractional_code_is_found_in_float32_and_with_a_decimal_comma():
    save({"x": pa.array([-999.9, 1.5], pa.float32())}, "parquet")
    assert read_table("a", ReadOptions(missing=[-999.9])).arrow["x"].to_pylist() == [None, 1.5]
    assert read("x;y\n-200;1\n1,5;2\n", missing=["-200,0"]).arrow["x"].to_pylist() == [None, 1.5]


@pytest.mark.parametrize("kind", ["csv", "parquet"])
def test_large_strings_and_small_blocks_change_no_result(kind, monkeypatch):
    """A column of gigabytes takes these paths, which are forced here on a small one."""
    rng, count = random.Random(0), 1100
    forms = {
        "text": lambda n: " ".join(rng.choices(["café", "card", "lost", "where", "my"], k=7)),
        "town": lambda n: ["Oslo", " Rome", "NA", "1.0"][n % 4],
        "price": lambda n: f"${n * 1000.25:,.2f}",
        "share": lambda n: f"{n % 90}%",
        "day": lambda n: f"{n % 28 + 1}/1/2024",
        "month": lambda n: f"Jan {1900 + n % 50}",
        "vector": lambda n: f"[{n % 7}, 0.5]",
        "pair": lambda n: f"({n % 7} 1)",
        "flag": lambda n: ["yes", "no"][n % 2],
        "y": lambda n: "abc"[n % 3],
    }
    save({name: list(map(form, range(count))) for name, form in forms.items()}, kind)
    fields = [{"column": name, "type": to} for name, to in [("month", "date"), ("pair", "vector"), ("flag", "boolean")]]
    options = parse_data({"path": "a", "target": "y", "fields": fields, "split": {"val": 0, "test": 0}})

    def results():
        data = load_data(options)
        split, written = read_inputs("a", data.schema, options)
        csv_output.write_csv(Path("out.csv"), written.column_names, written.columns)
        arrays = {key: (data.train.rows[key].tobytes(), rows.tobytes()) for key, rows in split.rows.items()}
        return written["text"].type, data.schema, arrays, Path("out.csv").read_bytes()

    small = results()
    monkeypatch.setattr("runner.datasets.readers.cells.MAX_SMALL_TEXT", -1)
    monkeypatch.setattr(tokenizer, "_BLOCK_BYTES", 1)
    monkeypatch.setattr(csv_output, "_BYTES_PER_WRITE", 50_000)
    assert (small[0], results()) == (pa.string(), (pa.large_string(), *small[1:]))
