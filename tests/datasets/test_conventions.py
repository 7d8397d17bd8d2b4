"""A table's decimal mark: which columns settle it, which cells it applies to, and what a stored schema keeps."""

from dataclasses import replace
from decimal import Decimal
from pathlib import Path

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from runner.datasets.options import parse_data
from runner.datasets.registry import load_data, load_split

pytestmark = pytest.mark.usefixtures("project")

ALL_ROWS = {"val": 0, "test": 0}
THOUSANDTHS = [(1003 + 14 * row) / 1000 for row in range(50)]


def german(number):
    return f"{number:,}".translate(str.maketrans(",.", ".,"))


def write(name, rows):
    Path(name).write_text("".join(f"{x};{y}\n" for x, y in [("x", "y"), *rows]))


def options(path="t.csv", **keys):
    return parse_data({"path": path, "target": "y", "split": ALL_ROWS} | keys)


def targets(data, split):
    return split.rows["target"][:, 0] * data.schema.target.scale[0] + data.schema.target.center[0]


def with_conventions(schema, decimal):
    conventions = {"decimal": decimal, "date_order": None, "na_is_code": []}
    return replace(schema, reading=schema.reading | {"conventions": conventions})


@pytest.mark.parametrize("written", [german, "{:,}".format])
def test_the_training_target_settles_the_thousands_of_a_later_file(written):
    write("t.csv", [(x, written(x * 5003)) for x in range(40, 300)])
    write("new.csv", [(x, written(x * 5003)) for x in (51, 63)])
    data = load_data(options(test_path="new.csv"))
    for split in data.test, load_split("new.csv", data.schema, options()):
        assert targets(data, split) == pytest.approx([255_153, 315_189])


def test_the_target_settles_an_input_and_a_resume_reads_it_as_its_start_did():
    write("t.csv", [(german(x), german(round(x / 1000, 2))) for x in range(1001, 9000, 40)])
    data = load_data(options())
    assert data.schema.columns[0].state["center"][0] == pytest.approx(4981)
    assert np.array_equal(load_data(options(), data.schema).train.rows["numbers"], data.train.rows["numbers"])
    write("whole.csv", [(german(x), x // 100) for x in range(1001, 9000, 40)])
    for path in "t.csv", "whole.csv":
        child = load_data(options(path), inherit=data.schema)
        assert np.array_equal(child.train.rows["numbers"], data.train.rows["numbers"])

    # A run that began without that rule took 1.001 for one and a thousandth, and its scale fits only those numbers.
    write("plain.csv", [(x / 1000, round(x / 1000, 2)) for x in range(1001, 9000, 40)])
    old = load_data(options("plain.csv"))
    schema = with_conventions(old.schema, None)
    for again in load_data(options(), schema), load_data(options(), inherit=schema):
        assert np.array_equal(again.train.rows["numbers"], old.train.rows["numbers"])


@pytest.mark.parametrize(
    ("in_source", "in_child", "expected"),
    [
        (("{:.1f}".format, str), (german, german), 4981),
        ((lambda x: f"{x / 1000:.4f}".replace(".", ","), german), (lambda x: f"{x / 1000:.3f}", str), 4.981),
        ((lambda x: f"{x / 1000:.4f}", str), (lambda x: german(x / 1000), german), 4.981),
    ],
    ids=["thousands after a point", "a point after a comma", "a comma after a point"],
)
def test_a_childs_own_target_outweighs_the_decimal_mark_of_its_source(in_source, in_child, expected):
    for name, (x_as, y_as) in ("source.csv", in_source), ("t.csv", in_child):
        write(name, [(x_as(x), y_as(x / 100)) for x in range(1001, 9000, 40)])
    child = load_data(options(), inherit=load_data(options("source.csv")).schema)
    state, numbers = child.schema.columns[0].state, child.train.rows["numbers"]
    assert numbers[:, 0].mean() * state["scale"][0] + state["center"][0] == pytest.approx(expected, rel=1e-3)
    assert np.array_equal(load_data(options(), child.schema).train.rows["numbers"], numbers)
    assert any("although the source's data had" in note for note in child.notes)


@pytest.mark.parametrize("target", ["a Parquet decimal", "a label"])
def test_a_point_in_a_target_that_is_no_written_number_leaves_the_sources_comma(target):
    is_label = target == "a label"
    ys = [f"{row % 2 + 1}.1" if is_label else f"{10 * x:.2f}" for row, x in enumerate(THOUSANDTHS)]
    write("t.csv", [(f"{x:.4f}".replace(".", ","), y) for x, y in zip(THOUSANDTHS, ys, strict=True)])
    source = load_data(options(target_type="category" if is_label else "number"))
    xs = [f"{x:.3f}".replace(".", ",") for x in THOUSANDTHS]
    write("t.csv", zip(xs, ys, strict=True))
    pq.write_table(pa.table({"x": xs, "y": list(map(Decimal, ys))}), "t.parquet")
    child = load_data(options("t.csv" if is_label else "t.parquet"), inherit=source.schema)
    assert np.array_equal(child.train.rows["numbers"], source.train.rows["numbers"])


def test_labels_with_commas_settle_nothing():
    write("t.csv", [(f"{x:.3f}", ("1,2", "2,3")[row % 2]) for row, x in enumerate(THOUSANDTHS)])
    assert load_data(options(target_type="multilabel")).schema.columns[0].state["center"][0] < 2


def test_a_number_that_the_file_holds_as_one_has_no_decimal_comma():
    write("t.csv", [(german(x / 8), german(y)) for x, y in enumerate(THOUSANDTHS)])
    pq.write_table(pa.table({"x": [german(x / 4) for x in range(50)], "y": THOUSANDTHS}), "t.parquet")
    data = load_data(options(test_path="t.parquet"))
    assert targets(data, data.test) == pytest.approx(THOUSANDTHS)
    assert targets(data, load_split("t.parquet", with_conventions(data.schema, ","), options())) == pytest.approx(
        THOUSANDTHS
    )
    for read in {}, {"decimal": ","}:
        data = load_data(options("t.parquet", read=read))
        assert targets(data, data.train) == pytest.approx(THOUSANDTHS)
        assert targets(data, load_data(options("t.parquet", read=read), data.schema).train) == pytest.approx(
            THOUSANDTHS
        )


def test_a_run_that_took_those_numbers_for_thousands_resumes_with_the_same_targets():
    pq.write_table(pa.table({"x": [german(x / 4) for x in range(50)], "y": THOUSANDTHS}), "t.parquet")
    old = load_data(options("t.parquet"), with_conventions(load_data(options("t.parquet")).schema, ","))
    for split in old.train, load_split("t.parquet", old.schema, options("t.parquet")):
        assert targets(old, split) == pytest.approx([1000 * y for y in THOUSANDTHS])
    child = load_data(options("t.parquet"), inherit=old.schema)
    assert targets(child, child.train) == pytest.approx(THOUSANDTHS)


def test_the_schema_of_a_csv_with_decimal_commas_equals_that_of_an_older_run():
    write("t.csv", [(german(x / 8), german(y)) for x, y in enumerate(THOUSANDTHS)])
    schema = load_data(options()).schema
    assert schema == with_conventions(schema, ",")


def test_a_workbooks_numbers_stay_what_they_are_beside_words_for_a_missing_value():
    book = openpyxl.Workbook()
    book.active.append(["text", "x", "y"])
    for row, value in enumerate(THOUSANDTHS):
        book.active.append([german(row / 4), value if row % 10 else "n/a", value])
    book.save("t.xlsx")
    data = load_data(options("t.xlsx"))
    assert [column.state["center"][0] for column in data.schema.columns] == pytest.approx([6.125, 1.35], abs=0.03)
    assert targets(data, data.train) == pytest.approx(THOUSANDTHS)


def test_a_target_that_is_far_smaller_than_its_inherited_scale_gets_a_note():
    write("t.csv", [(x, 1000 * y + 0.5) for x, y in enumerate(THOUSANDTHS)])
    source = load_data(options()).schema
    for factor, is_noted in (500, False), (1, True):
        write("t.csv", [(x, factor * y) for x, y in enumerate(THOUSANDTHS)])
        assert any("the same units" in note for note in load_data(options(), inherit=source).notes) == is_noted


def test_a_target_of_vectors_as_numpy_prints_them_is_told_its_type():
    write("t.csv", [(row, np.array([y, -y])) for row, y in enumerate(THOUSANDTHS)])
    assert any("set data.target_type=number" in note for note in load_data(options()).notes)
    assert len(load_data(options(target_type="number")).schema.target.center) == 2
