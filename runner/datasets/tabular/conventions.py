"""How a training file writes numbers and dates. The schema stores that, so that a resume and later files read alike."""

from dataclasses import asdict
from typing import Any

from runner.data.schema import Schema
from runner.datasets.readers.cells import Conventions


def to_stored(conventions: Conventions) -> dict[str, Any]:
    stored = asdict(conventions) | {"na_is_code": list(conventions.na_is_code)}
    if conventions.decimal != ",":
        del stored["keeps_numbers"]  # It makes no difference then.
    return stored


def from_stored(schema: Schema) -> Conventions:
    stored = schema.reading["conventions"]
    return Conventions(**{"keeps_numbers": stored["decimal"] != ",", **stored})


def training_fallback(schema: Schema | None, inherited: Schema | None) -> tuple[Conventions, bool]:
    """What applies where the training file's inputs are ambiguous, and whether its targets may settle that first.

    Stored scales fit the numbers only as they were read then, so a resumed or fine-tuned run reads them in that way.
    """
    known = schema or inherited
    if known is None or "conventions" not in known.reading:
        return Conventions(), True
    stored = from_stored(known)
    decimal = stored.decimal if schema else None
    return Conventions(decimal, keeps_numbers=stored.keeps_numbers), not schema and stored.decimal is not None
