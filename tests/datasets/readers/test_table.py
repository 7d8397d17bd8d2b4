import codecs
import csv
import dataclasses
import gzip
import json
import subprocess
import sys
from datetime import datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from runner.datasets.readers import text_file
from runner.datasets.readers.options import ReadOptions
from runner.datasets.readers.table import read_table, table_from_rows
from runner.errors import UsageError
from runner.typed import parse

ROWS = [
    {"name": "José", "price": 1234.5, "count": 3, "day": "2024-01-15", "zip": "00712", "ok": True},
    {"name": "Ann, Jr", "price": -0.25, "count": None, "day": "2024-02-03", "zip": "10115", "ok": False},
    {"name": "Bob", "price": 8.0, "count": 1500, "day": "2023-12-28", "zip": "02134", "ok": True},
]


def normalized(text):
    """NFC, for which Arrow before version 26 gives the decomposed form."""
    return pc.utf8_normalize(text, "NFC").as_py()


TYPED = [{**row, "name": normalized(row["name"]), "day": datetime.fromisoformat(row["day"])} for row in ROWS]
CLEAN = """name,price,count,day,zip,ok
José,1234.5,3,2024-01-15,00712,true
"Ann, Jr",-0.25,,2024-02-03,10115,false
Bob,8.0,1500,2023-12-28,02134,true
"""
GERMAN = """name;price;count;day;zip;ok
José;1.234,50 €;3;15.01.2024;00712;TRUE
Ann, Jr;-0,25 €;-;03.02.2024;10115;FALSE
Bob;8,00 €;1.500;28.12.2023;02134;TRUE
"""
LINES = "".join(json.dumps(row) + "\n" for row in ROWS)


@pytest.fixture
def read(tmp_path):
    def read(content, name="a.csv", options=None, **arguments):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(tmp_path / name, parse(ReadOptions, options or {}, "data.read"), **arguments)

    return read


VARIANTS = {
    "clean": CLEAN,
    "bom": codecs.BOM_UTF8 + CLEAN.encode(),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 without a mark": CLEAN.encode("utf-16-le"),
    "cp1252": CLEAN.encode("cp1252"),
    "gzip": gzip.compress(CLEAN.encode(), mtime=0),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "doubled line ends": CLEAN.replace("\n", "\r\r\n"),
    "decomposed accent": CLEAN.replace("é", "e\u0301"),
    "padding": CLEAN.replace(",", ", ").replace(",  ", ", ").replace("\n", " \n"),
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "trailing separator in the header alone": CLEAN.replace("\n", ",\n", 1),
    "trailing separator in the rows alone": CLEAN.replace("e\n", "e,\n"),
    "german": GERMAN,
    "tabs": GERMAN.replace(";", "\t"),
    "bars": GERMAN.replace(";", "|"),
    "sep line": "sep=;\n" + GERMAN,
    "title": "Sales, by name\n\n" + CLEAN,
    "padded title": "Sales,,,,,\nExported,2024-05-01,,,,\n,,,,,\n" + CLEAN,
    "group names": "who,money,money,when,where,state\n" + CLEAN,
    "units": CLEAN.replace("ok\n", "ok\n,(EUR),pcs,,,\n"),
    "comments": "# made by us\n" + CLEAN.replace("Bob", "# checked, twice\nBob"),
    "numpy header": "# " + CLEAN,
    "repeated header": CLEAN.replace("Bob", CLEAN.splitlines()[0] + "\nBob"),
    "total": CLEAN + "Total,1242.25,1503,,,\n",
    "footer": CLEAN + "\nSource: our shop\n",
    "padded footer": CLEAN + ",,,,,\nAll prices are net,,,,,\n",
    "json lines": LINES,
    "json lines with gaps": LINES.replace("\n", "\n\n"),
    "json with whole floats": LINES.replace("1500", "1500.0"),
    "no-break space": CLEAN.replace(", Jr", ",\xa0Jr"),
    "json array": json.dumps(ROWS, indent=1),
    "json under a key": json.dumps({"count": 3, "data": ROWS}),
    "json with numbers in quotes": LINES.replace("1500", '"1500"'),
}


@pytest.mark.parametrize("content", VARIANTS.values(), ids=VARIANTS)
def test_a_messy_file_equals_the_clean_file(read, content):
    table = read(content, "a.data")
    assert table.arrow.to_pylist() == TYPED
    assert list(map(str, table.arrow.schema.types)) == ["string", "double", "int16", "timestamp[us]", "string", "bool"]


@pytest.mark.parametrize(
    ("variant", "note"),
    [
        ("title", "above line 3 as a title ('Sales, by name')"),
        ("units", "line 2 as a row of units"),
        ("comments", "a comment row, at line 5"),
        ("doubled line ends", "blank rows, the first at line"),
        ("repeated header", "a repeated header row, at line 4"),
        ("total", "footer row, at line 5"),
        ("footer", "footer row, at line 6"),
        ("cp1252", "cp1252"),
    ],
)
def test_what_is_skipped_or_detected_is_reported(read, variant, note):
    assert note in " ".join(read(VARIANTS[variant]).notes)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("text,y\nfine,a\nalso fine,b\n", {"text": ["fine", "also fine"], "y": ["a", "b"]}),
        ("Sales report\n\ntext,y\nfine,a\nbad,b\n", {"text": ["fine", "bad"], "y": ["a", "b"]}),
        ("Made,2024-01-01\nBy,me\n\nx,y\n1,2\n3,4\n", {"x": [1, 3], "y": [2, 4]}),
        ("fine,a\nbad,b\nso so,a\n", {"column_0": ["fine", "bad", "so so"], "column_1": ["a", "b", "a"]}),
        ("1,a\n2,b\n", {"column_0": [1, 2], "column_1": ["a", "b"]}),
        ("?,1\n2,3\n4,5\n", {"column_0": [None, 2, 4], "column_1": [1, 3, 5]}),
        ("1,,\n2,3,4\n", {"column_0": [1, 2], "column_1": [None, 3], "column_2": [None, 4]}),
        ("#a1,1\n#b2,2\n", {"column_0": ["#a1", "#b2"], "column_1": [1, 2]}),
        ("age,male\n3,male\n4,female\n", {"age": [3, 4], "male": ["male", "female"]}),
        ("land,2019,2020,2021\nx,5,7,1\n", {"land": ["x"], "2019": [5], "2020": [7], "2021": [1]}),
        ("0,1,2\n0.5,1.5,1\n", {"0": [0.5], "1": [1.5], "2": [1]}),
        (",a,a,a_2\n0,1,2,3\n", {"column_0": [0], "a": [1], "a_3": [2], "a_2": [3]}),
        ("#,m,s\n1,2,3\n", {"#": [1], "m": [2], "s": [3]}),
        ("x\n1,5\n2,25\n", {"x": [1.5, 2.25]}),
        ('text\nhello, you\nbye\n"a, b"\nso long\nhi\n', {"text": ["hello, you", "bye", "a, b", "so long", "hi"]}),
        ("1,5;2,5\n3,5;4,5\n", {"column_0": [1.5, 3.5], "column_1": [2.5, 4.5]}),
        ("id,tags\n1,a;b\n2,c;d\n", {"id": [1, 2], "tags": ["a;b", "c;d"]}),
        (' 1.5   2\t"a  b"\n10.5  3\t"c"\n', {"column_0": [1.5, 10.5], "column_1": [2, 3], "column_2": ["a  b", "c"]}),
        ("x,y\n1.5,2.5\nNA,NA\n,\n3.5,1.5\n", {"x": [1.5, None, 3.5], "y": [2.5, None, 1.5]}),
        ("k,n\ntotal,1\npart,2\ntotal,3\n", {"k": ["total", "part", "total"], "n": [1, 2, 3]}),
        ("t,y\na b,x\nc d,z\ne f,\n", {"t": ["a b", "c d", "e f"], "y": ["x", "z", None]}),
        ('t,y\n"two\n\nlines",1\n"say ""hi""",2\n', {"t": ["two\n\nlines", 'say "hi"'], "y": [1, 2]}),
        ('t,y\n"Hi" she said,1\na 5" disk,2\n', {"t": ['"Hi" she said', 'a 5" disk'], "y": [1, 2]}),
        ('t,y\n"say \\"hi\\", ok",1\n', {"t": ['say "hi", ok'], "y": [1]}),
        ('y\tt\n1\t"open\n2\tplain\n', {"y": [1, 2], "t": ['"open', "plain"]}),
        ('y\tt\n1\t"open\n2\tplain\n3\tshut"\n', {"y": [1, 2, 3], "t": ['"open', "plain", 'shut"']}),
        ('y\tt\n1\t"two\nlines"\n2\tplain\n', {"y": [1, 2], "t": ["two\nlines", "plain"]}),
        ('y\tt\n1\t"two\nlines"\n2\t"a ""b"""\n', {"y": [1, 2], "t": ["two\nlines", 'a "b"']}),
        ('{"a": {"b": 1}, "v": [1, 2.5]}\n{"v": []}\n', {"a.b": [1, None], "v": [[1, 2.5], []]}),
        ('{"id": 123456789012345678901}\n{"id": 1}\n', {"id": ["123456789012345678901", "1"]}),
    ],
)
def test_the_table_is_found_in_the_text(read, content, expected):
    assert read(content).arrow.to_pydict() == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a,b,c\n1,2,3\n4,5\n6,7,8\n", "line 3, column 3: expected 3 cells, but the row has 2"),
        ("a,b,c\n1,2,3\n\n4,5,6,7\n6,7,8\n", "line 4, column 4: expected 3 cells, but the row has 4"),
        ("a,b,c\n1,2,3\n4,5,6\n7", "line 4, column 2: expected 3 cells"),
        ("1,2\n1,2,3\n4,5,6\n7,8,9\n", "line 1, column 3: expected 3 cells"),
        ("a,b\n1,2,5\n4,5,5\n", "line 2, column 3: expected 2 cells"),
        ("t,y\nfine,1\nno label here\nbad,2\n", "line 3, column 2: expected 2 cells"),
        ('y,t\n1,fine\n2,"open\n3,lost\n4,"next"\n', "line 3, column 2: the quote that opens"),
        ('y,t\n1,fine\n2,"open\n3,lost\n', "line 3, column 2: the quote that opens"),
        ('Title here\nt,x\n"a\nb",1\n\nc,2\nd,3\ne,4\nf,oops\n', "line 9, column 'x': 'oops' is not a number"),
        ("", "is empty"),
        (" \n\n", "is empty"),
        ("a,b\n", "has no rows"),
        (bytes(range(256)) * 4, "binary file"),
        (b"\xd0\xcf\x11\xe0" + bytes(99), r"old \.xls"),
        (b"PK\x03\x04" + bytes(99), "zip archive"),
        (b"PAR1\x15" + bytes(99), "damaged Parquet"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-20], "damaged gzip"),
        ("<!DOCTYPE html><html>", "web page"),
        ("x,y\n1,привет\n".encode("cp1251"), "line 2: .* data.read.encoding"),
        ("x,y\n1,é\n".encode() + "2,é\n".encode("cp1252"), "line 3: .* data.read.encoding"),
        ('{"a": 1}\n{"a": }\n', "line 2, column 7: not valid JSON"),
        ('{"a": 1}\n[2]\n', "line 2: expected names with values"),
    ],
    ids=lambda value: value if isinstance(value, str) else "bytes",
)
def test_a_broken_file_is_refused_with_its_cause(read, content, message):
    with pytest.raises(UsageError, match=rf"a\.csv.*{message}"):
        read(content)


def test_a_wrong_path_gets_a_suggestion(tmp_path):
    (tmp_path / "train.csv").touch()
    with pytest.raises(UsageError, match=r"data.test_path: .* does not exist. Did you mean 'train.csv'"):
        read_table(tmp_path / "trian.csv", where="data.test_path")
    with pytest.raises(UsageError, match=r"is a directory.*train.csv"):
        read_table(tmp_path)


def test_limits_are_refused(read, monkeypatch):
    with pytest.raises(UsageError, match="100,001 columns"):
        read("1," * 100_000 + "1\n")
    with pytest.raises(UsageError, match=r"line 2: .* 16 MiB"):
        read("a,b\n1," + "x" * (17 << 20) + "\n")
    with pytest.raises(UsageError, match="64 levels"):
        read('{"a": 1}\n{"a": ' + "[" * 100_000 + "]" * 100_000 + "}\n")
    monkeypatch.setattr(text_file, "MIN_DECOMPRESSION_LIMIT", 1 << 20)
    with pytest.raises(UsageError, match="unpacks to more than"):
        read(gzip.compress(b"1,2\n" * (1 << 20)))


def test_a_cell_longer_than_a_parsing_block_is_read(read):
    assert len(read("y,t\n1,a\n2," + "x" * (3 << 20) + "\n3,b\n").arrow["t"][1].as_py()) == 3 << 20


@pytest.mark.parametrize(
    ("last", "expected"),
    [("007,1.25", ["007", 1.25]), ("1.5,n/a", [1.5, None]), ('7,"1,234.5"', [7, 1234.5]), ("0x1F,1.5", ["0x1F", 1.5])],
)
def test_an_unusual_cell_far_below_the_sample_is_read_correctly(read, last, expected):
    table = read("code,x\n" + "12,0.25\n" * 5000 + last + "\n")
    assert [column[-1].as_py() for column in table.arrow.columns] == expected


def test_each_option_overrides_what_is_detected(read):
    options = {"encoding": "cp1251", "delimiter": ":", "quote": "'", "skip_rows": 1, "header": True, "decimal": ","}
    table = read("a:b\n1:2\n'да:нет':1,234\n".encode("cp1251"), options=options)
    assert table.arrow.to_pydict() == {"1": ["да:нет"], "2": [1.234]}
    assert table.place(0, "2").endswith("a.csv, line 3, column '2'")
    assert read('a,b\n"x,y\n', options={"header": False, "quote": ""}).arrow["column_0"].to_pylist() == ["a", '"x']


@pytest.mark.parametrize("key", ["encoding", "delimiter", "quote", "date_order", "format"])
def test_a_bad_option_is_named(key):
    with pytest.raises(UsageError, match=f"data.read.{key}"):
        parse(ReadOptions, {key: "nonsense"}, "data.read")


def test_options_import_no_heavy_library():
    code = "import sys, runner.datasets.readers.options; assert not {'pyarrow', 'numpy', 'torch'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_training_columns_name_those_of_a_file_without_a_header(read):
    layouts = [["text", "town", "label"], ["text", "town"]]
    assert read("fine,Oslo\n", layouts=layouts).arrow.to_pylist() == [{"text": "fine", "town": "Oslo"}]
    assert read("fine,Oslo,a\nbad,Rome,b\n", layouts=layouts).arrow["label"].to_pylist() == ["a", "b"]
    assert read("town,text\nOslo,fine\n", layouts=layouts).arrow.to_pylist() == [{"town": "Oslo", "text": "fine"}]
    assert read("fine,\n", layouts=layouts).arrow.to_pylist() == [{"text": "fine", "town": None}]
    assert read("text\ngood, or not\nbad, too\n", layouts=[["text"]]).arrow["text"][1].as_py() == "bad, too"


def test_fallback_conventions_apply_only_to_ambiguous_values(read):
    detected = read(GERMAN).conventions
    fallback = type(detected)(**json.loads(json.dumps(dataclasses.asdict(detected))))
    small = read("day;x\n01/02/2024;1,234\n", fallback=fallback)
    assert small.arrow.to_pylist() == [{"day": datetime(2024, 2, 1), "x": 1.234}]
    other = read("day;x\n01/22/2024;1,234.5\n", fallback=fallback)
    assert other.arrow.to_pylist() == [{"day": datetime(2024, 1, 22), "x": 1234.5}]
    codes = read("land,x\nUS,1\nNA,2\nDE,3\n").conventions
    assert read("land,x\nNA,2\n", fallback=codes).arrow["land"].to_pylist() == ["NA"]


def test_columns_kept_as_text_are_not_converted(read):
    content = "x,y\n1.50,1\n NA ,2\n2.5,3\n3.5,4\n4.5,5\noops,6\n"
    for name in ("x", "column_0"):
        assert read(content, as_text=[name]).arrow[:2].to_pydict() == {"x": ["1.50", None], "y": [1, 2]}
    assert read(content, as_text=True).arrow[:2].to_pydict() == {"x": ["1.50", "NA"], "y": ["1", "2"]}
    assert read(LINES, as_text=True).arrow["day"][0].as_py() == "2024-01-15"


def test_parquet_types_become_the_usual_ones(read, tmp_path):
    kinds = [
        pa.dictionary(pa.int8(), pa.string()),
        pa.float32(),
        pa.int16(),
        pa.timestamp("ns", "UTC"),
        pa.large_string(),
    ]
    source = pa.Table.from_pylist(TYPED).cast(pa.schema(zip(TYPED[0], [*kinds, pa.bool_()], strict=True)))
    pyarrow.parquet.write_table(source, tmp_path / "a.bin")
    assert read_table(tmp_path / "a.bin").arrow.equals(read(VARIANTS["clean"]).arrow)


@pytest.fixture
def workbook(tmp_path):
    book = pytest.importorskip("openpyxl").Workbook()
    for row in [["Sales"], [], [None, *TYPED[0]], *([None, *row.values()] for row in TYPED), [None, "Total", 1242.25]]:
        book.active.append(row)
    for name, rows in {"Other": [["x", "y"], [1.234, "0,5"]], "Formula": [["x"], ["=1+1"]]}.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(tmp_path / "a.xlsx")
    return tmp_path / "a.xlsx"


def test_a_workbook_gives_its_first_sheet_and_says_so(workbook):
    table = read_table(workbook)
    assert table.arrow.to_pylist() == TYPED
    assert "'Sheet', the first of 3 sheets" in table.notes[0]
    assert table.place(1, "zip").endswith("row 5, column 'zip'")


def test_a_sheet_is_chosen_by_name_or_position(workbook):
    for sheet in ("Other", 1):
        assert read_table(workbook, ReadOptions(sheet=sheet)).arrow.to_pylist() == [{"x": 1.234, "y": 0.5}]
    with pytest.raises(UsageError, match="Did you mean 'Other'"):
        read_table(workbook, ReadOptions(sheet="othr"))
    with pytest.raises(UsageError, match="cell A2: the formula has no stored result"):
        read_table(workbook, ReadOptions(sheet="Formula"))


def test_a_missing_extra_is_named(workbook, monkeypatch):
    monkeypatch.setitem(sys.modules, "openpyxl", None)
    with pytest.raises(UsageError, match="pip install"):
        read_table(workbook)


def test_python_rows_are_typed_as_a_file_is():
    columns = {name: [row[name] for row in ROWS] for name in ROWS[0]}
    for rows in (ROWS, columns, pa.table(columns), {**columns, "price": np.array(columns["price"])}):
        assert table_from_rows(rows).arrow.to_pylist() == TYPED
    one = table_from_rows({" x ": " 1.5", "v": np.ones(2), "n": float("nan"), "k": 7}, as_text=["k"])
    assert one.arrow.to_pylist() == [{"x": 1.5, "v": [1, 1], "n": None, "k": "7"}]
    with pytest.raises(UsageError, match="differ in length"):
        table_from_rows({"a": [1], "b": [1, 2]})
    with pytest.raises(UsageError, match="row 1: expected names with values"):
        table_from_rows([{"a": 1}, [2]])


def test_plain_text_is_decoded_and_its_line_ends_normalised(tmp_path):
    written = "“Café”\r\n\r\n  two\rthree"
    for content in (*map(written.encode, ("utf-8", "utf-8-sig", "utf-16", "cp1252")), gzip.compress(written.encode())):
        (tmp_path / "a.txt").write_bytes(content)
        assert text_file.read_text(tmp_path / "a.txt", None, "data.path", []) == "“Café”\n\n  two\nthree"


@pytest.mark.parametrize(
    ("name", "shape", "has_header"),
    [
        ("adult/adult.data", (32561, 15), False),
        ("adult/adult.test", (16281, 15), False),
        ("banking77/train.csv", (10003, 2), True),
        ("banking77/test.csv", (3080, 2), True),
        ("bike/hour.csv", (17379, 17), True),
        ("ccpp/Folds5x2_pp.xlsx", (9568, 5), True),
        ("nli/breaking_nli.jsonl", (8193, 6), True),
        ("penguins/penguins_raw.csv", (344, 17), True),
        ("wine/winequality-white.csv", (4898, 12), True),
    ],
)
def test_public_files_keep_every_row(shared_data, name, shape, has_header):
    table = read_table(shared_data / name)
    assert (table.arrow.shape, table.has_header) == (shape, has_header)


@given(
    st.lists(st.text('ab ,;\t\n"é#', min_size=1).map("x{}x".format), min_size=1, max_size=6), st.sampled_from(",;\t")
)
def test_any_text_comes_back_from_a_csv_writer(tmp_path_factory, texts, delimiter):
    path = tmp_path_factory.getbasetemp() / "written.csv"
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows([("n", "text"), *enumerate(texts)])
    assert read_table(path).arrow["text"].to_pylist() == list(map(normalized, texts))


@pytest.mark.parametrize(("edge", "bits"), [(127, 8), (128, 16), (-32769, 32), (2**31, 64), (-(2**63), 64)])
def test_integers_take_few_bytes_and_keep_their_values(read, edge, bits):
    column = read(f"a,b\n1,x\n{edge},y\n,z\n").arrow["a"]
    assert (column.type.bit_width, column.to_pylist()) == (bits, [1, edge, None])
