from datetime import datetime

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from runner.datasets.readers.options import ReadOptions
from runner.datasets.readers.table import table_from_rows
from runner.datasets.readers.values import to_dates, to_numbers
from runner.errors import UsageError


def typed(cells, **options):
    return table_from_rows({"x": cells}, ReadOptions(**options)).arrow["x"].to_pylist()


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1", " +2 ", "NA", "None", "-", "#DIV/0!"], [1, 2, None, None, None, None]),
        (["12.0", "3.0"], [12, 3]),
        (["1.234", "2.5e3", ".5", "inf"], [1.234, 2500.0, 0.5, None]),
        (["1.234", "2.345"], [1.234, 2.345]),
        (["1,234.5", "1,000", "12,34,567"], [1234.5, 1000.0, 1234567.0]),
        (["1.234,5", "1.000", "0,125"], [1234.5, 1000.0, 0.125]),
        (["1.234.567", "1.000"], [1234567, 1000]),
        (["1\u202f234,5", "2 000"], [1234.5, 2000.0]),
        (["1'234.50", "7"], [1234.5, 7.0]),
        (["$1,200.50", "-$3", "($4.25)", "$ (1)"], [1200.5, -3.0, -4.25, -1.0]),
        (["\u22123.5", "2.5-", "\uff11\uff12"], [-3.5, -2.5, 12.0]),
        (["12.3%", "5 %"], [0.123, 0.05]),
        (["12 kg", "3.5kg"], [12.0, 3.5]),
        (["9007199254740993", "?"], [9007199254740993, None]),
        (["True", "FALSE", ""], [True, False, None]),
        (["[1, 2.5]", "[3 4]"], [[1.0, 2.5], [3.0, 4.0]]),
        (["red", "NA", "?", "None", ""], ["red", None, None, "None", None]),
    ],
)
def test_values_are_read_as_people_write_them(cells, expected):
    values = typed(cells)
    assert values == expected
    assert list(map(type, values)) == list(map(type, expected))


@pytest.mark.parametrize(
    "cells",
    [
        ["007", "12"],
        ["12345678901234567890", "1"],
        ["+12345678901234567890", "1"],
        ["US", "NA", "DE"],
        ["yes", "no"],
        ["11th", "9th"],
        ["1.2.10", "1.3.11"],
        ["10.0.0.1", "192.168.1.1"],
        ["1", "2", "3", "more", "more"],
        ["5 kg", "7 lb"],
        ["$5", "€7"],
        ["10²", "10³"],
        ["1-5", "6-10"],
        ["12:30", "13:45"],
        ["2 bedrooms", "3 bedrooms", "studio", "loft"],
    ],
)
def test_codes_and_categories_stay_text(cells):
    assert typed(cells) == cells


@pytest.mark.parametrize(
    "cell",
    [
        "2024-01-31 15:04",
        "2024-01-31T15:04:00.000Z",
        "2024-01-31T17:04:00+02:00",
        "2024/1/31 15:04",
        "31/01/24 15:04",
        "1/31/2024 3:04 PM",
        "31.1.2024, 15:04",
        "31-Jan-24 15:04",
        "January 31st, 2024 3:04pm",
        "Wed, 31 Jan 2024 10:04:00 -0500",
    ],
)
def test_dates_are_read_as_people_write_them(cell):
    assert typed([cell, "n/a"]) == [datetime(2024, 1, 31, 15, 4), None]


@settings(max_examples=20)
@given(st.lists(st.datetimes(datetime(1900, 1, 1), datetime(2200, 1, 1)), min_size=1, max_size=5))
def test_any_time_comes_back_from_its_text(times):
    assert typed([f"{time:%m/%d/%Y %I:%M:%S.%f %p}" for time in times], date_order="mdy") == times


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["1", "2", "oops", "4", "5"], r"row 2, column 'x': 'oops' is not a number.*data.read.missing.*data.fields"),
        ([*map(str, range(30)), *["unknown"] * 20], "row 30, column 'x': 'unknown' is not a number"),
        (["2024-01-01"] * 5 + ["2024-02-30"], "row 5, column 'x': '2024-02-30' is not a date"),
        (["01/01/2024", "01/02/2024"], r"row 1, .*'01/02/2024'.*data.read.date_order"),
        (["13/01/2024", "01/13/2024"] * 3, "row 1, column 'x': '01/13/2024' is not a date"),
        (["1,5", "2.5"] * 3, "row 0, column 'x': '1,5' is not a number"),
        (["12", "1,234"], r"row 1, .*'1,234'.*data.read.decimal"),
    ],
)
def test_a_stray_or_ambiguous_value_is_named(cells, message):
    with pytest.raises(UsageError, match=message):
        typed(cells)


def test_options_resolve_ambiguous_values():
    assert typed(["1,234"], thousands=",") == typed(["1.234"], decimal=",") == [1234]
    assert typed(["01/02/03"], date_order="ymd") == typed(["20010203"], date_order="%Y%m%d") == [datetime(2001, 2, 3)]
    assert typed(["1.5", "-999.0", "gone", "NA"], missing=[-999, "gone"]) == [1.5, None, None, None]
    assert typed(["red", "NA", "gone"], missing=["gone"]) == ["red", "NA", None]


def test_one_column_resolves_the_ambiguity_of_another():
    table = table_from_rows({"a": ["0,5"], "b": ["1.234"], "c": ["31/01/2024"], "d": ["01/02/2024"]})
    assert table.arrow.select(["b", "d"]).to_pylist() == [{"b": 1234, "d": datetime(2024, 2, 1)}]


def test_a_column_is_converted_to_the_type_that_training_found():
    rows = {"code": ["007", "None"], "none": [None, None], "day": [20240131, None], "word": ["1", "two"]}
    table = table_from_rows(rows)
    assert to_numbers(table, "code").to_pylist() == [7.0, None]
    assert to_numbers(table, "none").to_pylist() == to_dates(table, "none").to_pylist() == [None, None]
    assert to_dates(table, "day").to_pylist() == [datetime(2024, 1, 31), None]
    with pytest.raises(UsageError, match="row 1, column 'word': 'two' is not a number"):
        to_numbers(table, "word")
    with pytest.raises(UsageError, match="row 0, column 'word': '1' is not a date"):
        to_dates(table, "word")
