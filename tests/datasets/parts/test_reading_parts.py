import gzip
import json
import os
import shlex
from datetime import date, datetime
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from runner.datasets.parts.files import find_parts
from runner.datasets.parts.reading import read_file_or_parts
from runner.datasets.readers.options import ReadOptions
from runner.errors import UsageError

pytestmark = pytest.mark.usefixtures("project")


def write(files):
    """Text, bytes, or a dict of columns as Parquet."""
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, dict):
            pq.write_table(pa.table(content), name)
        else:
            Path(name).write_bytes(content.encode() if isinstance(content, str) else content)


def read(path, **options):
    return read_file_or_parts(path, ReadOptions(**options))


def check_equals_one_file(parts, whole, **options):
    write({f"d/part-{index}": part for index, part in enumerate(parts)} | {"whole": whole})
    found, expected = read("d", **options), read("whole", **options)
    assert found.arrow.to_pydict() == expected.arrow.to_pydict()
    assert found.arrow.schema == expected.arrow.schema
    assert (found.conventions, found.has_header) == (expected.conventions, expected.has_header)


@pytest.mark.parametrize("header", ["x,y\n", ""], ids=["a header in each", "a header in none"])
@pytest.mark.parametrize(
    "bodies",
    [
        ["1,a\n2,b\n", "2.5,a\n"],
        ["1,a\n2,b\n", "007,a\n"],
        ["1,a\n2,a\n", "one,c\ntwo,d\n"],
        ["1,a\n2,b\n", ",c\n,d\n", "3,\n4,\n"],
        ["", "1,a\n2,b\n", "", "3,c;d\n", ""],
        ["01/02/2024,1\n02/03/2024,2\n", "25/03/2024,3\n"],
        ["0.5,a\n1.5,b\n" * 101, "7,c\nNA,d\n"],
        ["1,a\n" * 100 + "0.5,b\n", "1,a\n" * 900],
        ['1,"a\nb"\n2,c\n', '3,"d,e"\n'],
        ["1,good\n2,average\n3,good\n4,average\n", "5,average\n6,good\n"],
    ],
    ids=lambda bodies: bodies[1][:12],
)
def test_csv_parts_equal_the_joined_file(header, bodies):
    check_equals_one_file([header + body for body in bodies], header + "".join(bodies))


@pytest.mark.parametrize(
    "second",
    [
        "y,x\nc,3\n",
        "x,y\r\n3,c",
        "\ufeffx,y\n3,c\n",
        "Report\n\nx,y\n3,c\n",
        gzip.compress(b"x,y\n3,c\n"),
        "x,y\n3,c\n".encode("utf-16"),
    ],
    ids=["other order", "crlf", "bom", "title", "gzip", "utf-16"],
)
def test_a_part_may_be_saved_in_another_way(second):
    check_equals_one_file(["x,y\n1,a\n2,b\n", second], "x,y\n1,a\n2,b\n3,c\n")


@pytest.mark.parametrize(("header", "rows"), [(",x,y\n", "0,1,2\n1,3,4\n"), ("x y\n", "1 2\n3 4\n")])
def test_a_lone_header_is_passed_over(header, rows):
    check_equals_one_file([header, header + rows, header, '""\n'], header + rows)


def test_options_apply_to_each_part_and_totals_are_skipped():
    part = "a,b\nx|y\np|1\nq|2\nr|3\nTotal|6\n"
    check_equals_one_file([part, part], "\nx|y\n" + "p|1\nq|2\nr|3\n" * 2, skip_rows=1)
    assert "part-0 and 1 more: Skipped a total or footer row, at line 6." in read("d", skip_rows=1).notes


@pytest.mark.parametrize(
    "cells",
    [
        [[1, 2], [2.5]],
        [[1, 2], ["one", "two"]],
        [[None, None], [True, False]],
        [[None], [{"a": 1, "b": "u"}, {"a": 2}], [{"a": 2.5, "c": 1}]],
        [[[], []], [[1, 2]], [[0.5, 1]]],
        [["2024-01-01", "2024-01-02"], ["soon", "late"]],
        [[2**70, 1], [2, 3]],
        [[[{"a": 1}]], [[{"a": 2}]]],
    ],
    ids=str,
)
def test_json_lines_parts_equal_the_joined_file(cells):
    parts = ["".join(json.dumps({"x": cell, "y": "a"}) + "\n" for cell in part) for part in cells]
    check_equals_one_file([*parts, ""], "".join(parts))


def test_a_key_that_one_json_part_lacks_is_missing_and_noted():
    parts = ['{"x": 1}\n{"x": 2}\n', '{"x": 3, "y": "a"}\n{"x": 4}\n']
    check_equals_one_file(parts, "".join(parts))
    assert "Unlike part-0, part-1 came with 'y'" in read("d").notes[-1]


@pytest.mark.parametrize(
    ("first", "second", "whole"),
    [
        (pa.array([1], pa.int8()), pa.array([2.5], pa.float32()), [1, 2.5]),
        (pa.array([None], pa.float64()), ["a"], [None, "a"]),
        ([None], [[1.5, 2]], [None, [1.5, 2]]),
        ([1], ["one"], ["1", "one"]),
        (pa.array(["a"]).dictionary_encode(), pa.array(["b"], pa.large_string()), ["a", "b"]),
        (pa.array(["a"]).dictionary_encode(), pa.array(["b"]).dictionary_encode(), ["a", "b"]),
        ([date(2024, 1, 1)], pa.array([0], pa.timestamp("ns", "UTC")), [datetime(2024, 1, 1), datetime(1970, 1, 1)]),
    ],
)
def test_parquet_parts_equal_the_joined_file(first, second, whole):
    parts = [{"x": first, "y": [1]}, {"other": pa.array([], pa.int8())}, b"", {"y": [2], "x": second}]
    check_equals_one_file(parts, {"x": whole, "y": [1, 2]})


def test_types_that_do_not_go_together_get_a_note():
    write({"d/a.pq": {"x": [True], "y": [1]}, "d/b.pq": {"x": [0], "y": [0.5]}})
    assert read("d").notes[1:] == ["Column 'x' is bool, int64 in different parts, so it is typed from its cells."]


def test_partition_folders_become_columns():
    folders = ["year=9/town=S%C3%A3o Paulo", "year=10/town=__HIVE_DEFAULT_PARTITION__"]
    write({f"d/{folder}/part-0.parquet": {"x": [index]} for index, folder in enumerate(folders)})
    rows = read("d").arrow.to_pylist()
    assert rows[1] == {"x": 1, "year": 10, "town": None}
    assert (rows[0]["year"], rows[0]["town"][-7:]) == (9, "o Paulo")
    assert read("d/year=*/*/*.parquet").arrow.to_pylist() == rows
    assert read("d/year=10").arrow.to_pylist() == rows[1:]
    assert read(f"d/{folders[1]}/part-0.parquet").arrow.column_names == ["x"]
    write({"e/year=2020/a.csv": "year,x\n2020,1\n"})
    assert read("e").arrow.to_pylist() == [{"year": 2020, "x": 1}]


def test_new_parts_without_a_header_get_the_training_names_beside_their_partitions():
    write({"d/year=2020/a.csv": "1,cat\n"})
    table = read_file_or_parts("d", ReadOptions(), layouts=[["x", "y", "year"], ["x", "year"]])
    assert table.arrow.to_pylist() == [{"x": 1, "y": "cat", "year": 2020}]


def test_only_the_parts_are_found_and_in_a_fixed_order(monkeypatch):
    hidden = ["_SUCCESS", "_metadata", ".part.2.parquet.crc", "_temporary/0/part.3.parquet"]
    parts, others = ["part.2.parquet", "part.10.parquet", "sub/part.1.parquet"], ["README.md", "info.json"]
    write({f"d[1]/{name}": "" for name in hidden + parts + others})
    monkeypatch.setenv("HOME", os.getcwd())
    for path in ("d[1]", "d[1]/", "~/d[1]/*", "d[1]/**"):
        assert find_parts(path)[1:] == (parts, others)
    assert find_parts("d[1]/**/*.parquet").names == parts
    assert find_parts("d[1]/part.?.parquet").names == parts[:1]
    assert find_parts("d[1]/_temporary/**").names == ["0/part.3.parquet"]
    write({f"e/{name}": "" for name in ("part-00000", "1.part", "README", "LICENSE.txt")})
    assert find_parts("e").names == ["1.part", "part-00000"]
    write({f"f/{name}": "" for name in ("a.csv", "a.csv.gz", "b.CSV.gz", "cat.png")})
    assert find_parts("f").names == ["a.csv", "b.CSV.gz"]


@pytest.mark.parametrize("path", [".", "**/*.jsonl", "**", "*/*"])
def test_the_files_of_a_run_are_no_parts(path):
    write(dict.fromkeys(["d/a.jsonl", "outputs/run/.lock", "outputs/run/metrics.jsonl", "outputs/run/b/c.jsonl"], ""))
    assert find_parts(path).names == ["d/a.jsonl"]


def test_a_path_that_exists_is_no_glob():
    write({"a[1].csv": "x,y\n1,2\n", "a1.csv": "x,y\n3,4\n", "*.csv": "x,y\n5,6\n"})
    assert [read(name).arrow["x"].to_pylist() for name in ("a[1].csv", "*.csv", "a[0-9].csv")] == [[1], [5], [3]]


def test_notes_say_what_was_read_and_are_not_repeated_for_each_part():
    write({f"d/{index}.csv": "x;y\n" + "1;2\n" * (index > 0) for index in range(50)} | {"d/notes.txt": "hello"})
    opened = len(os.listdir("/dev/fd"))
    table = read("d")
    assert len(os.listdir("/dev/fd")) <= opened
    assert table.notes == [
        "The parts are 0.csv, 1.csv, 2.csv and 47 more.",
        "Left out notes.txt, for not being named like the parts.",
        "0.csv: There are no rows.",
        "1.csv and 48 more: Cells are separated by semicolons.",
    ]


GOOD = "x,y\n" + "1,a\n2,b\n" * 3


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (
            {"a.csv": GOOD, "b.csv": "x,y\n", "c.csv": 'x,y\n1,"a\nb"\n\noops,c\n'},
            "d, c.csv, line 5, column 'x': 'oops'",
        ),
        ({"a.csv": GOOD, "b.csv": "x,y\n1,a\n2\n3,b\n"}, "d/b.csv, line 3, column 2: expected 2 cells"),
        ({"a.jsonl": '{"x": 1}\n', "b.jsonl": '{"x": 1}\n{"x": }\n'}, "d/b.jsonl, line 2, column 7"),
        ({"a.pq": {"x": ["1"] * 9}, "b.pq": {"x": ["2", "oops"]}}, "d, b.pq, row 2, column 'x'"),
        ({"a.pq": {"x": [1]}, "b.pq": b"PAR1\x15"}, "d/b.pq is a damaged Parquet"),
        (
            {"a.csv": "x,z\n1,a\n", "b.csv": GOOD, "c.csv": GOOD},
            "Unlike b.csv and 1 more, a.csv came without 'y' and with 'z'",
        ),
        (
            {"a.csv": "t,y\nfine,a\n", "b.csv": "text,label\nbad,b\n"},
            "b.csv came without 't', 'y' and with 'label', 'text'",
        ),
        ({"a.csv": GOOD, "b.csv": "2019,2020\n1,2\n"}, "b.csv came without 'x', 'y' and with '2019', '2020'"),
        ({"a.csv": GOOD, "b.csv": "3,c\n"}, "b.csv came without 'x', 'y' .* the same header and delimiter"),
        ({"a.csv": GOOD, "b.csv": "x;y\n3;c\n"}, "b.csv came without 'x', 'y' and with 'x;y'"),
        ({"a.csv": "1,2\n3,4\n", "b.csv": "5,6,7\n"}, "b.csv came with 'column_2'"),
        ({"a.pq": {"x": [1], "y": [2]}, "b.pq": {"x": [1]}}, "Unlike a.pq, b.pq came without 'y'"),
        ({"a.jsonl": '{"x": 1}\n', "b.jsonl": '{"z": 1}\n'}, "b.jsonl came without 'x' and with 'z'"),
        ({"a.csv": GOOD, "k=1/b.csv": GOOD}, "k=1/b.csv came with 'k'"),
        ({"a.csv": "", "b.csv": "x,y\n"}, r"no rows in any part \(a.csv, b.csv\)"),
        ({"_SUCCESS": "", "README.md": "hi"}, "no file of a table. The folder d holds README.md, _SUCCESS"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_is_named_with_its_part(files, message):
    write({f"d/{name}": content for name, content in files.items()})
    with pytest.raises(UsageError, match=message):
        read("d")


def test_a_part_that_is_a_link_to_nothing_is_not_passed_over():
    write({"d/a.csv": GOOD})
    Path("d/b.csv").symlink_to("not fetched")
    with pytest.raises(UsageError, match=r"d/b\.csv does not exist"):
        read("d")


def test_a_glob_that_matches_nothing_says_what_is_there():
    write({"d/a.csv": GOOD})
    with pytest.raises(UsageError, match=r"data.path: d/\*.parquet leads to no file of a table. .* holds a.csv"):
        read("d/*.parquet")


@pytest.mark.parametrize(
    ("other", "cause"), [("b.csv", "a.parquet is Parquet, and d/b.csv is CSV"), ("_delta_log/0.json", "Delta Lake")]
)
def test_the_glob_that_a_refusal_offers_works(other, cause):
    write({"d/a.parquet": {"x": [1]}, f"d/{other}": "x\n1\n"})
    with pytest.raises(UsageError, match=cause) as refusal:
        read("d")
    assert read(shlex.split(str(refusal.value))[-1]).arrow.to_pylist() == [{"x": 1}]


def test_parts_of_words_without_a_header_are_read_as_advised():
    write({"d/a.csv": "fine,a\n", "d/b.csv": "bad,b\nso so,c\n"})
    with pytest.raises(UsageError, match=r"set data\.read\.header=false"):
        read("d")
    assert read("d", header=False).arrow["column_1"].to_pylist() == ["a", "b", "c"]
