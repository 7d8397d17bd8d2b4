"""How a training file writes numbers and dates. The schema stores that, so that a resume and later files read alike.

Stored scales fit the numbers only as they were read at the run's start, so a run keeps the rules that it began with.
"""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from runner.data.schema import Schema
from runner.datasets.readers.cells import Conventions, Table
from runner.datasets.readers.values import decimal_mark


def to_stored(conventions: Conventions, is_all_csv: bool) -> dict[str, Any]:
    """`keeps_numbers` is stored only where it matters, so that other schemas stay equal to those of older runs."""
    stored = asdict(conventions) | {"na_is_code": list(conventions.na_is_code)}
    if conventions.decimal != "," or is_all_csv:
        del stored["keeps_numbers"]
    return stored


def from_stored(schema: Schema) -> Conventions:
    stored = schema.reading["conventions"]
    return Conventions(**{"keeps_numbers": stored["decimal"] != ",", **stored})


def for_training_file(schema: Schema | None, inherited: Schema | None) -> Conventions | None:
    """How to read the training file where it is ambiguous: as this run did before, or as its source did."""
    known = schema or inherited
    if known is None or "conventions" not in known.reading:
        return None
    stored = from_stored(known)
    return Conventions(stored.decimal, keeps_numbers=stored.keeps_numbers or schema is None)


def shown_by_targets(
    table: Table, targets: Sequence[str], fallback: Conventions | None, inherited: Schema | None
) -> str | None:
    """The decimal mark that the targets show, if the table was read with another that its inputs may not have shown.

    A source without a mark read 1.234 with a point, and its scales are for that, so the targets then have no say.
    """
    used = table.conventions.decimal
    if used != (fallback and fallback.decimal) or (fallback and used is None):
        return None
    parts = inherited.target.each() if inherited and inherited.target and fallback else ()
    labels = {part.name for part in parts if part.kind != "number"}  # Such a label may look like 1.2.
    marks = {decimal_mark(table, name) for name in targets if name not in labels} - {None}
    return marks.pop() if len(marks) == 1 and used not in marks else None
