"""The text of a file as it was when it was executed, which the disk no longer has after an edit.

linecache keeps the text that was first read. That is right until the file is executed again, as by IPython's %run.
"""

import functools
import linecache
import os
import sys
import traceback
from types import CodeType

from runner.user_code.live.bytecode import compile_by_name
from runner.user_code.source_file import read_if_there

_scripts: dict[str, list[str]] = {}
"""Scripts are kept here too, because formatting a traceback brings an edit into linecache."""
_executions: dict[str, CodeType] = {}
"""By script, the code of its top level. Each execution of a file makes new code objects."""
_functions: dict[tuple[str, CodeType], CodeType] = {}
"""Each function's code as last seen. An equal but distinct code object shows that its file was executed again."""

_compile = functools.lru_cache(maxsize=16)(compile_by_name)


def script_lines(file: str) -> list[str]:
    """`file` is the script's `__file__`, which may be relative although its code has the whole path."""
    names = (file, os.path.abspath(file))
    stack = (frame.f_code for frame, _ in traceback.walk_stack(sys._getframe()))
    running = next((code for code in stack if code.co_name == "<module>" and code.co_filename in names), None)
    if running and _executions.setdefault(file, running) is not running:
        _executions[file] = running
        # The same text may have been executed again, and the file saved since.
        if _is_in(read_if_there(file), running) or not _is_in("".join(_scripts.get(file, ())), running):
            _read_again(file)
    _scripts[file] = _scripts.get(file) or linecache.getlines(file)
    return _scripts[file]


def update_if_executed_again(function: CodeType, is_in_text: bool) -> bool:
    """Read a function's file again, if the function comes from the file as it is now. Returns whether it did.

    `is_in_text` says whether the text that was read before has this function, on the same lines.
    """
    file = function.co_filename
    is_known = is_in_text and _functions.get((file, function), function) is function
    _functions[file, function] = function
    if is_known or not _is_in(read_if_there(file), function):
        return False
    _read_again(file)
    return True


def _is_in(text: str | bytes | None, code: CodeType) -> bool:
    return code in _compile(text or "").get(code.co_qualname, ())


def _read_again(file: str) -> None:
    linecache.checkcache(file)
    _scripts.pop(file, None)
