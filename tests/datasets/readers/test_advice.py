"""Each message of the readers gives advice, and following it gets the file read."""

import bz2
import gzip
import io
import re
import shlex
import zipfile
from datetime import datetime
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser

from runner.datasets.options import parse_data
from runner.datasets.readers import delimited, grid, text_file
from runner.datasets.readers.options import ReadOptions
from runner.datasets.readers.table import read_table, table_from_rows
from runner.datasets.readers.values import to_dates, to_numbers
from runner.datasets.registry import load_data, read_inputs
from runner.errors import UsageError
from runner.typed import parse

pytestmark = pytest.mark.usefixtures("project")

CSV = "x,y\n1,a\n2,b\n"
RUSSIAN = CSV.replace("a", "привет")
NUMBERS = "x,y\n1,a\n2,b\n3,a\n4,b\n"
ARFF = "% Iris\n%\n\n@RELATION iris\n@Attribute x REAL\n@attribute y {a,'b, c'}\n\n@DATA\n% rows\n1,a\n2,'b, c'\n%\n%\n"
PARSER = OverridesParser.create()


def read(content, typed=""):
    """`typed` is what follows the command in a shell."""
    Path("a.txt").write_bytes(content.encode() if isinstance(content, str) else content)
    overrides = PARSER.parse_overrides(shlex.split(typed))
    options = {override.key_or_group.removeprefix("data.read."): override.value() for override in overrides}
    return read_table("a.txt", parse(ReadOptions, options, "data.read"))


def first_column(table):
    return table.arrow.column(0).to_pylist()


def refusal(call, *arguments):
    with pytest.raises(UsageError) as error:
        call(*arguments)
    return str(error.value)


@pytest.mark.parametrize(
    ("content", "typed", "expected"),
    [
        ("a,b\n", "data.read.header=false", ["a"]),
        ('x,y\n"a,1\nb,2\n', "data.read.quote=''", ['"a', "b"]),
        ('x,y\n"1,234",a\n', "data.read.decimal=.", [1234]),
        ('x,y\n"1,234",a\n', "'data.read.decimal=\",\"'", [1.234]),
    ],
)
def test_an_override_that_a_message_spells_out_works_in_a_shell(content, typed, expected):
    assert typed in refusal(read, content)
    assert first_column(read(content, typed)) == expected


@pytest.mark.parametrize(
    ("content", "typed", "expected"),
    [
        (RUSSIAN.encode("cp1251"), "data.read.encoding=cp1251", [1, 2]),
        ("x,y\nŤažký,1\n".encode("cp1250"), "data.read.encoding=cp1250", None),
        ("x:y\n1:a,b\n2:c\n3:d,e\n4:f,g\n", "data.read.delimiter=:", [1, 2, 3, 4]),
        ("1,2,3\n" + NUMBERS, "data.read.skip_rows=1", [1, 2, 3, 4]),
        (NUMBERS + "gone,a\n", "data.read.missing=[gone]", [1, 2, 3, 4, None]),
        ("x,y\n" + "0.5,a\n" * 4 + "gone,a\n", "data.read.missing=[gone]", [0.5] * 4 + [None]),
        ("x,y\n01/02/03,a\n", "data.read.date_order=dmy", [datetime(2003, 2, 1)]),
        ("x,y\n01/02/03,a\n", "data.read.date_order=mdy", [datetime(2003, 1, 2)]),
        ("x,y\n01/02/03,a\n", "data.read.date_order=ymd", [datetime(2001, 2, 3)]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_key_that_a_message_names_works(content, typed, expected):
    assert typed.partition("=")[0] in refusal(read, content)
    table = read(content, typed)
    assert first_column(table) == (expected or first_column(read(content.decode("cp1250"))))


@pytest.mark.parametrize("content", [ARFF, ARFF.lower().replace("\n", "\r\n"), gzip.compress(ARFF.encode(), mtime=0)])
def test_an_arff_file_is_named_and_its_rows_are_read_as_advised(content):
    message = refusal(read, content)
    assert "a.txt is an ARFF file" in message
    table = read(content, message.partition("names: ")[2])
    assert table.arrow.to_pydict() == {"column_0": [1, 2], "column_1": ["a", "b, c"]}


def test_an_apostrophe_in_an_arff_file_is_not_taken_for_its_quote():
    content = ARFF.replace("2,'b, c'", "2,\"b, 'c\"\n% Fisher's")
    table = read(content, refusal(read, content).partition("names: ")[2])
    assert table.arrow["column_1"].to_pylist() == ["a", "b, 'c"]


def zipped(text, name="a.csv"):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr(name, text)
    return file.getvalue()


def parquet():
    pq.write_table(pa.table({"x": [1, 2]}), file := io.BytesIO())
    return file.getvalue()


@pytest.mark.parametrize(
    ("content", "advice", "fixed"),
    [
        (zipped(CSV), "Unpack it, and name the file inside", CSV),
        (zipped("application/vnd.oasis", "mimetype"), "OpenDocument file. Save it as .xlsx or as CSV", CSV),
        (bz2.compress(CSV.encode()), "Unpack it first", CSV),
        (gzip.compress(CSV.encode())[:-9], "Copy or download it again", gzip.compress(CSV.encode())),
        (parquet()[:-9], "Copy or write it again", parquet()),
        ("<table><tr><td>1", "save it as CSV", CSV),
        (RUSSIAN.encode("cp1251"), "Save the whole file as UTF-8", RUSSIAN),
        ("x,y\n1,a\n2,b,c\n", "Quote any cell that holds the delimiter", 'x,y\n1,a\n2,"b,c"\n'),
        ("x,y\n1,a\n2\n", "Complete or remove the row", "x,y\n1,a\n2,\n"),
        ('x,y\n1,"a\n2,b\n', "Close it", 'x,y\n1,"a"\n2,b\n'),
        ('x,y\n1,"a 5" disk"\n2,b\n', "double any quote", 'x,y\n1,"a 5"" disk"\n2,b\n'),
        ('{"x": 1}\n{"x": }\n{"x": 2}\n', "Correct or remove the row", '{"x": 1}\n{"x": 2}\n'),
        ("x,y\n1,01/02/2024\n2,\n", "write dates as 2024-01-31", "x,y\n1,2024-02-01\n2,\n"),
    ],
    ids=lambda value: value if isinstance(value, str) and " " in value else "",
)
def test_a_file_that_is_changed_as_advised_is_read(content, advice, fixed):
    assert advice in refusal(read, content)
    assert first_column(read(fixed)) == [1, 2]


def test_a_column_with_a_stray_word_can_be_a_category():
    assert "list the column in data.fields as a category" in refusal(read, NUMBERS + "1,a\n" * 20 + "many,b\n")
    data = load_data(parse_data({"path": "a.txt", "target": "y", "fields": [{"column": "x", "type": "category"}]}))
    assert data.schema.columns[0].type == "category"


@pytest.mark.parametrize("form", ["%b-%y", "%m.%Y", "%Y.%m", "%Y%m"])
def test_a_date_of_another_form_is_read_with_its_format(form):
    months = [datetime(1999, 1, 1), datetime(2000, 10, 1)]
    content = "x,y\n" + "".join(f"{month:{form}},a\n" for month in months)
    assert "data.read.date_order to its format, such as %b-%y" in refusal(to_dates, read(content), "x")
    assert to_dates(read(content, f"data.read.date_order={form}"), "x").to_pylist() == months


def test_advice_on_units_marks_and_python_rows_works():
    assert "Use one of them" in refusal(to_numbers, read("x,y\n1 kg,a\n2000 g,b\n"), "x")
    assert to_numbers(read("x,y\n1 kg,a\n2 kg,b\n"), "x").to_pylist() == [1, 2]
    assert "Change one of them" in refusal(read, CSV, "data.read.decimal=. data.read.thousands=.")
    assert first_column(read(CSV, "data.read.decimal=. data.read.thousands=")) == [1, 2]
    assert "Put a single row in a list" in refusal(table_from_rows, row := {"a": [1], "b": [1, 2]})
    assert table_from_rows([row]).arrow.to_pylist() == [row]


def test_a_file_beyond_a_limit_is_read_in_the_form_that_is_advised(monkeypatch):
    monkeypatch.setattr(text_file, "MAX_DECOMPRESSED_BYTES", 4)
    assert "save it as an uncompressed CSV" in refusal(read, gzip.compress(CSV.encode()))
    assert first_column(read(CSV)) == [1, 2]
    monkeypatch.setattr(delimited, "MAX_ROW_BYTES", 64)
    assert "Shorten or split it" in refusal(read, CSV + "3," + "a" * 200 + "\n")
    assert first_column(read(CSV + "3,aaa\n")) == [1, 2, 3]
    monkeypatch.setattr(grid, "MAX_COLUMNS", 1)
    assert "Save it as NPZ for data=arrays" in refusal(read, CSV)
    np.savez("a.npz", x=np.eye(20), y=np.arange(20) % 2)
    assert load_data(parse_data({"kind": "arrays", "path": "a.npz"})).schema.inputs[0].shape == (20,)


@pytest.mark.parametrize("save", [np.save, np.savez])
def test_a_numpy_file_is_read_as_arrays(save):
    with open("x", "wb") as file:
        save(file, np.eye(20))
    np.save("y.npy", np.arange(20) % 2)
    assert "data=arrays" in refusal(read_table, "x")
    assert load_data(parse_data({"kind": "arrays", "path": "x", "target_path": "y.npy"})).counts["train"] == 14


def test_a_sheet_that_a_message_offers_is_read():
    book = pytest.importorskip("openpyxl").Workbook()
    for sheet, cell in ((book.active, "=1+1"), (book.create_sheet("Sales 2024"), 5)):
        sheet.append(["x"])
        sheet.append([cell])
    book.save(file := io.BytesIO())
    offered = re.search("Did you mean (.*)\\?", refusal(read, file.getvalue(), "data.read.sheet=sales"))[1]
    assert first_column(read(file.getvalue(), f"data.read.sheet={offered}")) == [5]
    assert "Open the workbook in a spreadsheet program and save it" in refusal(read, file.getvalue())
    with zipfile.ZipFile(file) as written, zipfile.ZipFile(saved := io.BytesIO(), "w") as calculated:
        for name in written.namelist():  # Such a program stores the formula's result.
            calculated.writestr(name, re.sub(rb"<v ?/>|<v></v>", b"<v>2</v>", written.read(name)))
    assert first_column(read(saved.getvalue())) == [2]


def test_a_new_file_cannot_be_given_options_and_is_read_once_written_like_the_training_file():
    Path("a.txt").write_text("x,y\n" + "".join(f"{1000 + 7 * row},{'ab'[row % 2]}\n" for row in range(20)))
    schema = load_data(options := parse_data({"path": "a.txt", "target": "y"})).schema
    Path("new.txt").write_text('x,y\n"1,234",a\n')
    assert "write the new rows as the training file has them" in refusal(read_inputs, "new.txt", schema, options)
    Path("new.txt").write_text("x,y\n1234,a\n")
    assert len(read_inputs("new.txt", schema, options)[1]) == 1


def test_a_text_is_read_with_the_key_that_its_message_names():
    Path("a.txt").write_bytes("привет мир\n".encode("cp1251") * 50)
    keys = {"kind": "text", "path": "a.txt", "context": 4}
    assert "set data.encoding (" in refusal(load_data, parse_data(keys))
    assert "п" in load_data(parse_data(keys | {"encoding": "cp1251"})).schema.vocabulary
