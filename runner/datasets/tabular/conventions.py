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


def for_training_file(schema: Schema | None) -> Conventions:
    """What a resume needs beyond the evidence of the file's inputs."""
    stored = from_stored(schema) if schema else Conventions()
    return Conventions(stored.decimal, keeps_numbers=stored.keeps_numbers)


def may_targets_settle_decimal(schema: Schema | None, inherited: Schema | None) -> bool:
    """Only at a run's start. A source without a decimal mark read 1.234 with a point, and its scales are for that."""
    source = inherited.reading.get("conventions") if inherited else None
    return schema is None and (source is None or source["decimal"] is not None)
