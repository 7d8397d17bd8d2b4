"""Reading code that Python has already compiled, and finding it in source that may have been edited since."""

import contextlib
import dis
import functools
import hashlib
import inspect
import itertools
import warnings
from collections.abc import Iterator, Mapping
from types import CodeType, FunctionType
from typing import Any


def nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


def hash_code(code: CodeType) -> str:
    """A hash without line numbers and docstrings. Unlike that of a syntax tree, it depends on the version of Python."""

    def text(value: Any) -> str:
        if isinstance(value, CodeType):
            return hash_code(value)
        return ascii(sorted(map(ascii, value)) if isinstance(value, frozenset) else value)

    operations = [(op.opname, text(op.argval)) for op in dis.get_instructions(code) if op.opname != "NOP"]
    return hashlib.sha256(ascii([code.co_varnames, code.co_argcount, operations]).encode()).hexdigest()


def globals_read(code: CodeType) -> Iterator[tuple[str, str | None]]:
    """Each global that the code reads, with the attribute that it takes from it, if any."""
    for part in nested_code(code):
        for (opname, name), (following, attribute) in itertools.pairwise(_operations(part)):
            if opname in ("LOAD_GLOBAL", "LOAD_NAME") and not name.startswith("__"):
                yield name, attribute if following in ("LOAD_ATTR", "LOAD_METHOD") else None


def names_mentioned(code: CodeType) -> Iterator[str]:
    """The attributes that the code reads, and its strings, which may be keys."""
    for part in nested_code(code):
        for opname, value in _operations(part):
            if opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_CONST") and isinstance(value, str):
                yield value


def modules_imported(code: CodeType) -> Iterator[str]:
    module = ""
    for opname, name in itertools.chain.from_iterable(map(_operations, nested_code(code))):
        if opname == "IMPORT_NAME":
            yield (module := name)
        elif opname == "IMPORT_FROM":
            yield f"{module}.{name}"


@functools.lru_cache(maxsize=1024)  # Disassembling is slow, and a run looks at each function several times.
def _operations(code: CodeType) -> list[tuple[str, Any]]:
    return [(op.opname, op.argval) for op in dis.get_instructions(code) if op.opname != "EXTENDED_ARG"]


def compile_by_name(source: str | bytes) -> dict[str, tuple[CodeType, ...]]:
    """The code objects that Python would compile a module to now, by qualified name."""
    found: dict[str, list[CodeType]] = {}
    with contextlib.suppress(SyntaxError, ValueError, RecursionError), warnings.catch_warnings(action="ignore"):
        for code in nested_code(compile(source, "", "exec", dont_inherit=True)):
            found.setdefault(code.co_qualname, []).append(code)
    return {name: tuple(codes) for name, codes in found.items()}


def find_code(compiled: Mapping[str, tuple[CodeType, ...]], code: CodeType) -> CodeType | None:
    """The function among these that does what `code` does, wherever in the file it has moved to."""
    candidates = compiled.get(code.co_qualname, ())
    if code in candidates:
        return code
    return next((other for other in candidates if hash_code(other) == hash_code(code)), None)


def first_line(node: Any) -> int:
    """The line at which a definition's code object starts, which is that of its first decorator."""
    return min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))


def functions_in(members: Mapping[str, Any], within: str = "") -> Iterator[FunctionType]:
    """The functions among a module's or a class's members, without their decorators, and its classes' methods."""
    for name, member in members.items():
        member = member.__func__ if isinstance(member, staticmethod | classmethod) else member
        member = member.fget if isinstance(member, property) else member
        if isinstance(member, FunctionType) and not name.startswith("__annotate"):  # Python 3.14 writes those itself.
            if isinstance(function := inspect.unwrap(member), FunctionType):
                yield function
        elif isinstance(member, type) and member.__qualname__ == within + name:
            yield from functions_in(vars(member), f"{member.__qualname__}.")
