"""One sheet of an xlsx workbook."""

import io
import re
import warnings
import zipfile
import zlib
from typing import Any

import pyarrow as pa

from runner.datasets.readers import grid
from runner.datasets.readers.cells import Table
from runner.datasets.readers.text_file import check_decompressed_size
from runner.errors import UsageError, suggest

# A formula with no stored result: a program wrote it, and no spreadsheet has opened the file since.
_UNCALCULATED = re.compile(rb'<c r="(\w+)"(?![^>]*t="str")[^>]*><f[^>]*>[^<]*</f>(?:<v ?/>|<v></v>)?</c>')


def read_excel(data: bytes, table: Table, layouts: grid.Layouts) -> None:
    table.format, skip = "xlsx", table.options.skip_rows or 0
    cells = _load(data, table)[skip:]
    used = sorted({index for row in cells for index, cell in enumerate(row) if cell is not None})
    span = range(used[0], used[-1] + 1) if used else range(0)
    columns = [[row[index] if index < len(row) else None for row in cells] for index in span]
    texts = [["" if cell is None else str(cell).removesuffix(" 00:00:00") for cell in column] for column in columns]
    head = [grid.trim(row) for row in zip(*(column[: grid.SAMPLE_ROWS] for column in texts), strict=True)]
    header, start = grid.find_header(head, range(skip + 1, skip + 1 + len(head)), len(span), table, layouts)
    table.locate = lambda row: f"row {skip + start + row + 1}"
    table.arrow = pa.table([pa.array(column[start:], pa.string()) for column in texts], list(map(str, span)))
    kept, positions = grid.drop_non_data(table, header, layouts)
    missing = grid.NA_SET.union(map(str, table.options.missing or ()))
    # A cell that holds a number is that number, whatever decimal mark the sheet's text has.
    for index, position in enumerate(positions):
        values = [columns[position][start + row] for row in kept]
        kinds = set(map(type, values))
        if float in kinds and kinds <= {int, float, type(None)}:
            numbers = pa.array([value if value is None else float(value) for value in values])
            table.arrow = table.arrow.set_column(index, table.arrow.field(index).name, numbers)
        elif float in kinds and all(value in missing for value in values if isinstance(value, str)):
            table.numeric.add(index)


def _load(data: bytes, table: Table) -> list[tuple[Any, ...]]:
    try:
        import openpyxl
    except ImportError:
        raise UsageError(f"{table.path}: reading xlsx needs openpyxl. Run `pip install openpyxl`.") from None
    try:
        archive = zipfile.ZipFile(io.BytesIO(data))
        check_decompressed_size(sum(member.file_size for member in archive.infolist()), len(data), table.path)
        with warnings.catch_warnings(action="ignore"):  # of styles and extensions, which we don't read
            sheet = _choose_sheet(openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True), table)
            sheet.reset_dimensions()  # some programs store a wrong size, which would cut rows off
            rows = list(sheet.iter_rows(values_only=True))
        formula = _UNCALCULATED.search(archive.read(sheet._worksheet_path))
    except UsageError:
        raise
    except (zipfile.BadZipFile, zlib.error, KeyError, ValueError, SyntaxError, OSError) as error:
        raise UsageError(f"{table.path} is a damaged xlsx workbook ({error}). Save it again as xlsx or CSV.") from None
    if formula:
        raise UsageError(
            f"{table.path}, cell {formula[1].decode()}: the formula has no stored result. "
            "Open the workbook in a spreadsheet program and save it."
        )
    while rows and all(cell is None for cell in rows[-1]):  # Rows that only have formatting.
        rows.pop()
    return rows


def _choose_sheet(book: Any, table: Table) -> Any:
    names, wanted = [sheet.title for sheet in book.worksheets], table.options.sheet
    if wanted is None:
        name = next((sheet.title for sheet in book.worksheets if sheet.sheet_state == "visible"), names[0])
        if len(names) > 1:
            table.notes.append(f"Read {name!r}, the first of {len(names)} sheets. data.read.sheet chooses another.")
    elif str(wanted) in names and not (isinstance(wanted, int) and wanted < len(names)):
        name = str(wanted)
    elif isinstance(wanted, int) and -len(names) <= wanted < len(names):
        name = names[wanted]
    else:
        raise UsageError(f"data.read.sheet: {table.path} has no sheet {wanted!r}. {suggest(wanted, names)}")
    return book[name]
