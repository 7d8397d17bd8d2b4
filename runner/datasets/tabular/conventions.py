"""How a training file writes numbers and dates. The schema stores that, so that a resume and later files read alike.

Stored scales fit the numbers only as they were read at the run's start, so a run keeps the rules that it began with.
"""

from dataclasses import asdict
from typing import Any

from runner.data.schema import Schema
from runner.datasets.readers.cells import Conventions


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


def may_be_overruled(decimal: str | None, source: Conventions | None) -> bool:
    """Whether the targets may settle the decimal mark, because the file's inputs may not have shown one.

    A source without a mark read 1.234 with a point, and its scales are for that.
    """
    return decimal is None if source is None else decimal is not None and decimal == source.decimal
