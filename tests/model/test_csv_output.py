import csv

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from runner.model.csv_output import write_csv


def round_trip(path, names, columns):
    write_csv(path, names, [pa.array(column) for column in columns])
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.reader(file))


@pytest.mark.parametrize("text", ["=1+1", "+A1", "-2+3", "@SUM(A1)", " =1", "\t1", "\r1", "-A1", "-1\n=2", "\uff1d1"])
def test_a_formula_is_escaped_in_cells_and_headers(tmp_path, text):
    assert round_trip(tmp_path / "out.csv", [text, "n"], [[text], [1]]) == [[f"'{text}", "n"], [f"'{text}", "1"]]


@pytest.mark.parametrize("text", ["-1", "-1.5", "-1,5", "+3", "-.5", "-1e-3", "-1,234.5", "-5%", "-", "a=b", "007"])
def test_numbers_and_plain_text_stay_as_they_are(tmp_path, text):
    assert round_trip(tmp_path / "out.csv", ["a", "b"], [[text], [-2.5]])[1] == [text, "-2.5"]


@given(st.lists(st.none() | st.text('ab,;"\n\r é'), min_size=1))
def test_any_text_is_read_back(tmp_path_factory, cells):
    cells = [cell and f"x{cell}" for cell in cells]
    rows = round_trip(tmp_path_factory.getbasetemp() / "any.csv", ["a", "a"], [cells, cells])
    assert rows == [["a", "a"], *([cell or ""] * 2 for cell in cells)]
