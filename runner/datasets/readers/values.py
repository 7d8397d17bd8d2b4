"""Type inference for a column of strings: missing values, numbers, dates, booleans, lists of numbers or text."""

import contextlib
import dataclasses
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from runner.datasets.readers import dates, numbers
from runner.datasets.readers.cells import (
    NA_VALUES,
    TEXT_NA_VALUES,
    AsText,
    Conventions,
    Table,
    as_strings,
    is_text,
    lowest_byte,
    stays_text,
)
from runner.datasets.readers.options import ReadOptions
from runner.errors import UsageError

_BOOLEANS = pa.array(["true", "false"])
_ZERO_DECIMALS = (".0", ",0", ".00", ",00")
_INTS = (pa.int8(), pa.int16(), pa.int32())
_SAMPLE_CELLS = 500


@dataclasses.dataclass
class _Parsed:
    """A column read as numbers or as dates, with null for the cells that are not."""

    values: pa.Array
    detected: str | None = None  # the decimal mark or date order, if only one fits the cells
    ambiguous: int | None = None  # otherwise, the first row whose value depends on that choice
    mixed: bool = False  # some cells need one mark or order, and some the other
    units: Collection[str] = ()
    fits_year_first: bool = False  # the dates are read in another order, but 21-01-31 may also begin with its year


def to_numbers(table: Table, column: str) -> pa.ChunkedArray:
    """A column of text that must hold numbers, as float64 with null for missing values."""
    strings = _mask_na(as_strings(table.arrow[column]), NA_VALUES + _user_na(table))
    cells = _parse_strictly(table, column, strings, "number")
    return _mask_invalid(table, column, cells.cast(pa.float64(), safe=False))


def to_dates(table: Table, column: str) -> pa.ChunkedArray:
    """A column that must hold dates, as microsecond timestamps with null for missing values."""
    cells = table.arrow[column]
    if not pa.types.is_timestamp(cells.type):
        strings = _mask_na(as_strings(cells), NA_VALUES + _user_na(table))
        if "%" not in (table.options.date_order or ""):
            strings = pc.replace_substring_regex(strings, r"^(\d{4})(\d\d)(\d\d)$", r"\1-\2-\3")
        cells = _parse_strictly(table, column, dates.first_days(strings), "date")
    return cells


def decimal_mark(table: Table, column: str) -> str | None:
    """The decimal mark that a column of text needs.

    Numbers as Python writes them count only against a comma, and only in a CSV file, where all cells are text.
    """
    if not is_text(table.arrow[column].type):
        return None
    strings = _mask_na(table.arrow[column], NA_VALUES + _user_na(table))
    points_count = table.conventions.decimal == "," and table.format == "CSV"
    if (not points_count and numbers.try_cast(strings, pa.float64()) is not None) or not (sample := _sample(strings)):
        return None
    return _read_numbers(table, strings).detected if _guess_kind(table, sample, fraction=0.9) == "number" else None


def type_columns(table: Table, as_text: AsText, fallback: Conventions | None) -> Table:
    """Clean and type every column of a table, in place."""
    names, columns = table.arrow.column_names, table.arrow.columns
    table.arrow = pa.table({})  # so that each column of strings is freed as soon as it has its type
    if as_text is True:
        table.arrow = pa.table([as_strings(cells) for cells in columns], names)
        return table
    unparsed = stays_text(names, as_text)
    _detect_conventions(table, names, columns, unparsed, fallback or Conventions())
    table.numeric |= {index for index, cells in enumerate(columns) if unparsed[index] and cells.type == pa.float64()}

    def convert(index: int) -> list[str]:
        local = dataclasses.replace(table, notes=[])  # so that the notes' order does not depend on the threads
        if index in table.numeric and table.conventions.keeps_numbers:
            local.options = dataclasses.replace(table.options, decimal=".", thousands=None)
        columns[index] = _downcast(_convert_column(local, names[index], columns[index], unparsed[index]))
        return local.notes

    with ThreadPoolExecutor(min(4, pa.cpu_count())) as pool:
        table.notes += [note for notes in pool.map(convert, range(len(names))) for note in notes]
    table.arrow = pa.table(columns, names)
    pa.default_memory_pool().release_unused()  # Arrow would keep the strings' memory, which NumPy cannot use
    return table


def _detect_conventions(table: Table, names: list[str], columns: list, unparsed: list, fallback: Conventions) -> None:
    """Set `table.conventions` from the unambiguous columns, so that the ambiguous ones can follow them."""
    detected: set[str | None] = {table.conventions.decimal}
    codes = {name for name in names if name.casefold() in map(str.casefold, fallback.na_is_code)}
    for name, cells, text in zip(names, columns, unparsed, strict=True):
        if not is_text(cells.type):
            continue
        sample = _sample(_mask_na(as_strings(_sample(cells)), NA_VALUES))
        if not len(sample) or pc.all(pc.ascii_is_decimal(sample)).as_py():
            continue
        if pc.all(pc.match_substring_regex(sample, "^[A-Z]{2}$")).as_py() and table.options.missing is None:
            codes.add(name)
        if not text and (kind := _guess_kind(table, sample, fraction=0.9)):
            detected.add(_READERS[kind](table, sample).detected)
    marks, orders = detected & {".", ","}, detected & {"dmy", "mdy"}
    decimal = _given_decimal(table.options) or (marks.pop() if len(marks) == 1 else fallback.decimal)
    order = table.options.date_order or (orders.pop() if len(orders) == 1 else fallback.date_order)
    table.conventions = Conventions(decimal, order, tuple(sorted(codes)), fallback.keeps_numbers)


def _convert_column(table: Table, name: str, cells: pa.ChunkedArray, unparsed: bool) -> pa.ChunkedArray:
    if not (unparsed or is_text(cells.type)):
        return _int_if_whole(_mask_invalid(table, name, cells))
    strings = as_strings(cells)
    if not unparsed and (values := _infer(table, name, strings)) is not None:
        return values
    usual = [mark for mark in TEXT_NA_VALUES if mark != "NA" or name not in table.conventions.na_is_code]
    spellings = [mark + end for mark in _user_na(table) if mark.lstrip("-").isdigit() for end in _ZERO_DECIMALS]
    strings = _mask_na(strings, ["", *(usual if table.options.missing is None else _user_na(table)), *spellings])
    if lowest_byte(strings) >= 0:
        return strings
    # Equal words must be equal bytes: macOS writes an accent apart from its letter, and web pages have no-break spaces.
    return pc.replace_substring(pc.utf8_normalize(strings, "NFC"), "\xa0", " ")


def _infer(table: Table, name: str, strings: pa.ChunkedArray) -> pa.ChunkedArray | None:
    """The column in the type that its cells have, or None if they are text."""
    na_values = NA_VALUES + _user_na(table)
    sample = _sample(_mask_na(_sample(strings), na_values)) or _sample(_mask_na(strings, na_values))
    if not sample:
        return None
    if pc.all(pc.is_in(pc.ascii_lower(sample), _BOOLEANS)).as_py():
        return numbers.try_cast(_mask_na(strings, na_values), pa.bool_())
    if pc.all(pc.match_substring_regex(sample, r"^\[[-+\d.eE]+(?:(?:,\s*|\s+)[-+\d.eE]+)*\]$")).as_py():
        items = pc.split_pattern_regex(pc.ascii_trim(_mask_na(strings, na_values), "[] "), r",\s*|\s+")
        return numbers.try_cast(items, pa.list_(pa.float64()))
    if not (kind := _guess_kind(table, sample, fraction=0.4)):
        return None
    if kind == "number" and numbers.is_identifier(strings):
        return None
    if kind == "number" and (whole := numbers.try_cast(strings, pa.int64())) is not None:
        return _mask_invalid(table, name, whole)
    strings = _mask_na(strings, na_values)
    parsed = _READERS[kind](table, strings)
    if parsed.values.null_count > strings.null_count:
        bad = pc.is_null(parsed.values)
        good, invalid = strings.filter(pc.invert(bad)), strings.filter(bad).drop_null()
        # A few invalid cells are mistakes, which are reported below. With more, the column is text.
        few_cells = len(invalid) <= max(len(good) / 19, 1 if len(good) >= 4 else 0)
        few_words = len(pc.unique(invalid)) <= 3 and len(pc.unique(good)) > 20
        if not (few_cells or few_words or parsed.mixed):
            return None
    if len(parsed.units) > 1:
        table.notes.append(f"Column {name!r} stays text, as it mixes the units {', '.join(list(parsed.units)[:5])}.")
        return None
    values = _parse_strictly(table, name, strings, kind, parsed, "or list the column in data.fields as a category")
    return _int_if_whole(_mask_invalid(table, name, values))


def _guess_kind(table: Table, sample: pa.ChunkedArray, fraction: float) -> str | None:
    """Returns "number" or "date" if at least `fraction` of the sample parses as one, and None otherwise."""
    # A date's format may look like a number, as %Y%m%d and %m.%Y do. But 5.25 is not May of the year 25.
    formatted = "%" in (table.options.date_order or "") and dates.fit(sample, table.options.date_order) >= fraction
    if not formatted and numbers.try_cast(sample, pa.float64()) is not None:
        return "number"
    if pc.mean(pc.match_substring_regex(sample, r"\p{Nd}")).as_py() < fraction:
        return None
    for kind in ("date", "number") if formatted else ("number", "date"):
        if _READERS[kind](table, sample).values.null_count <= (1 - fraction) * len(sample):
            return kind
    return None


def _read_numbers(table: Table, strings: pa.ChunkedArray) -> _Parsed:
    given = _given_decimal(table.options)
    if (whole := numbers.try_cast(strings, pa.int64())) is not None:
        return _Parsed(whole)
    for mark, other in (".,", ",."):
        if given != other and not pc.any(pc.match_substring(strings, other)).as_py():
            plain = strings if mark == "." else pc.replace_substring(strings, ",", ".")
            if (values := numbers.try_cast(plain, pa.float64())) is not None:
                unambiguous = rf"^[-+]?(?:0?|\d{{4,}})[{mark}]\d|[{mark}](?:\d\d?|\d{{4,}})(?:$|[eE])"
                certain = pc.any(pc.match_substring_regex(_sample(strings), unambiguous)).as_py()
                if certain or given == mark:
                    return _Parsed(values, mark)
    parts = numbers.split(strings.combine_chunks())
    parses = {mark: numbers.normalize(parts, mark, table.options.thousands) for mark in given or ".,"}
    parsed = _choose(parses, table.conventions.decimal)
    values = numbers.try_cast(parsed.values, pa.int64())
    if values is None:
        values = parsed.values.cast(pa.float64())
        infinite = pc.match_substring_regex(strings, "(?i)^[-+]?inf(inity)?$").fill_null(False)
        values = pc.if_else(infinite, np.inf, values)
    return dataclasses.replace(parsed, values=values, units=numbers.units(parts))


def _read_dates(table: Table, strings: pa.ChunkedArray) -> _Parsed:
    given = table.options.date_order or ""
    if (values := numbers.try_cast(strings, dates.TIMESTAMP)) is not None and "%" not in given:
        return _Parsed(values)
    encoded = strings.combine_chunks().dictionary_encode()  # dates repeat
    parts = dates.split(encoded.dictionary)
    parses = {order: dates.assemble(parts, order) for order in ([given] if len(given) == 3 else ["dmy", "mdy"])}
    if "%" in given:
        formatted = pc.strptime(encoded.dictionary, given, "us", error_is_null=True).cast(dates.TIMESTAMP)
        parses = {order: pc.coalesce(formatted, values) for order, values in parses.items()}
    dotted = pc.all(pc.starts_with(pc.struct_field(parts, "mark"), ".")).as_py()  # nobody writes month.day.year
    parses = {order: values.take(encoded.indices) for order, values in parses.items()}
    parsed = _choose(parses, "dmy" if dotted else table.conventions.date_order)
    parsed.fits_year_first = not given and dates.may_begin_with_year(parts)
    return parsed


_READERS = {"number": _read_numbers, "date": _read_dates}


def _choose(parses: dict[str, pa.Array], known: str | None) -> _Parsed:
    """The parse that fits the most cells. A tie goes to `known`, the convention of other columns or files."""
    best, *others = sorted(parses, key=lambda key: parses[key].null_count)
    if not others:
        return _Parsed(parses[best], detected=best)
    mixed = pc.coalesce(*parses.values()).null_count < parses[best].null_count
    if parses[best].null_count < parses[others[0]].null_count:
        return _Parsed(parses[best], detected=best, mixed=mixed)
    if known in parses:
        return _Parsed(parses[known], mixed=mixed)
    row = pc.index(pc.not_equal(*parses.values()), True).as_py()
    return _Parsed(parses[best], ambiguous=row if row >= 0 else None, mixed=mixed)


def _parse_strictly(
    table: Table, name: str, strings: pa.ChunkedArray, kind: str, parsed: _Parsed | None = None, fix: str = ""
) -> pa.ChunkedArray:
    """The column as numbers or dates. Raises for a cell that is invalid or ambiguous."""
    parsed = parsed or _READERS[kind](table, strings)
    if kind == "date" and not fix:
        fix = "or set data.read.date_order to its format, such as %b-%y"
    if parsed.values.null_count > strings.null_count:
        bad = pc.and_(pc.is_null(parsed.values), pc.is_valid(strings))
        row, count = pc.index(bad, True).as_py(), pc.sum(bad).as_py()
        hint = " written as the others are" if parsed.mixed else ""
        raise UsageError(
            f"{table.place(row, name)}: {strings[row].as_py()[:80]!r} is not a {kind}{hint}, in a column of {kind}s "
            f"({count:,} of {len(strings):,} cells are not). Correct it, or add it to data.read.missing if it marks "
            f"a missing value{fix and ', '}{fix}."
        )
    if len(parsed.units) > 1:
        row = pc.index(pc.ends_with(strings, list(parsed.units)[-1]), True).as_py()
        units = ", ".join(list(parsed.units)[:5])
        raise UsageError(f"{table.place(max(row, 0), name)}: the column mixes the units {units}. Use one of them.")
    if parsed.ambiguous is not None:
        cell = strings[parsed.ambiguous].as_py()
        if kind == "date":
            raise UsageError(
                f"{table.place(parsed.ambiguous, name)}: {cell!r} can have the day or the month first, and no other "
                "date settles it. Set data.read.date_order to dmy, mdy or ymd, or write dates as 2024-01-31."
            )
        if "," in cell:  # An ambiguous 1.234 is not refused: it has a decimal point by default.
            raise UsageError(
                f"{table.place(parsed.ambiguous, name)}: the comma in {cell!r} can mark thousands or decimals, and no "
                "other number settles it. Set data.read.decimal=. for thousands, or 'data.read.decimal=\",\"'."
            )
    if how := {",": "a decimal comma", "dmy": "the day first", "mdy": "the month first"}.get(parsed.detected or ""):
        table.notes.append(f"Column {name!r} is read with {how}.")
    if parsed.fits_year_first:
        table.notes.append(f"Column {name!r} is read with the year last. If it is first, set data.read.date_order=ymd.")
    for unit in parsed.units:
        how = "as fractions: 5% is 0.05" if unit == "%" else f"without its {unit!r}"
        table.notes.append(f"Column {name!r} is read {how}.")
    return parsed.values if isinstance(parsed.values, pa.ChunkedArray) else pa.chunked_array([parsed.values])


def _int_if_whole(values: pa.ChunkedArray) -> pa.ChunkedArray:
    """Floats as int64 if all are whole. pandas writes an integer column with one missing value as 12.0."""
    whole = numbers.try_cast(values, pa.int64()) if values.type == pa.float64() else None
    exact = whole is not None and (pc.max(pc.abs(values)).as_py() or 0) <= 2**53
    return whole if exact else values


def _downcast(values: pa.ChunkedArray) -> pa.ChunkedArray:
    """Integers in the fewest bytes that hold them: as int64, a column of digits is four times its text."""
    if values.type != pa.int64():
        return values
    largest = max(abs(bound.as_py() or 0) for bound in pc.min_max(values).values())
    return values.cast(next((kind for kind in _INTS if largest < 2 ** (kind.bit_width - 1)), values.type), safe=False)


def _mask_invalid(table: Table, name: str, values: pa.ChunkedArray) -> pa.ChunkedArray:
    """Numbers with null for NaN, infinity and the values in `data.read.missing`, such as -999."""
    if pa.types.is_floating(values.type) and not pc.all(pc.is_finite(values), min_count=0).as_py():
        if count := pc.sum(pc.is_inf(values)).as_py():
            table.notes.append(f"Column {name!r} has infinity in {count:,} of its cells, which count as missing.")
        values = pc.if_else(pc.is_finite(values), values, None)
    if pa.types.is_floating(values.type) or pa.types.is_integer(values.type):
        for mark in _user_na(table):
            with contextlib.suppress(ValueError):
                code = float(mark.replace(",", ".") if table.conventions.decimal == "," else mark)
                for exact in {code, code if code.is_integer() else float(np.float32(code))}:  # Parquet has float32.
                    values = pc.if_else(pc.equal(values.cast(pa.float64(), safe=False), exact), None, values)
    return values


def _given_decimal(options: ReadOptions) -> str | None:
    if options.decimal and options.decimal == options.thousands:
        raise UsageError(f"data.read.thousands: {options.thousands!r} is also data.read.decimal. Change one of them.")
    return options.decimal or {".": ",", ",": "."}.get(options.thousands or "")


def _user_na(table: Table) -> list[str]:
    return [str(mark).strip() for mark in table.options.missing or ()]


def _mask_na(strings: pa.ChunkedArray, na_values: list[str]) -> pa.ChunkedArray:
    # Without a type, Arrow tries to import dateutil at every call, which adds up over thousands of columns.
    missing = pc.is_in(strings, pa.array(na_values, pa.string()))
    return pc.if_else(missing, None, strings) if pc.any(missing).as_py() else strings


def _sample(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    """Some cells from all over a column, without its nulls."""
    if len(cells) > _SAMPLE_CELLS:
        starts = range(0, len(cells), len(cells) // 10)
        chunks = [chunk for start in starts for chunk in cells.slice(start, _SAMPLE_CELLS // 10).chunks]
        cells = pa.chunked_array([pa.concat_arrays(chunks)])
    return cells.drop_null()
