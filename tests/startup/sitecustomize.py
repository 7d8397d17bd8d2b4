"""Spares each of the tests' processes work that no test looks at. conftest.py puts it on the path of child processes.

The same modules are imported at the same time as without this file, and a run's own objects are collected as usual.
A test that is about any of this sets PLAIN_STARTUP=1.
"""

import atexit
import contextlib
import functools
import gc
import marshal
import os
import sys
from importlib.machinery import PathFinder

LARGE_MODULES = ("torch", "torch._dynamo", "torchmetrics", "transformers.modeling_utils")
BYTECODE = os.path.join(os.path.dirname(__file__), "__pycache__", f"dataclasses.{sys.implementation.cache_tag}")


@contextlib.contextmanager
def collector_paused():
    """A large import makes objects that live for ever, and the garbage collector would walk them again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextlib.contextmanager
def frames_looked_up_by_name():
    """torch notes where each of its operators is defined. For that, `inspect` resolves the path of every module."""
    import inspect

    def getmodule(value, *rest):
        by_name = inspect.isframe(value) and sys.modules.get(value.f_globals.get("__name__"))
        return by_name or original(value, *rest)

    original, inspect.getmodule = inspect.getmodule, getmodule
    try:
        yield
    finally:
        inspect.getmodule = original


@functools.cache
def bytecode_by_source():
    with contextlib.suppress(OSError, EOFError, ValueError), open(BYTECODE, "rb") as file:
        return marshal.loads(file.read())
    return {}


def save_bytecode():
    """Only pytest's own process calls this, so a child writes no file that its test does not expect."""
    with contextlib.suppress(OSError):
        os.makedirs(os.path.dirname(BYTECODE), exist_ok=True)
        with open(temp_path := f"{BYTECODE}.{os.getpid()}", "wb") as file:
            marshal.dump(bytecode_by_source(), file)
        os.replace(temp_path, BYTECODE)


@contextlib.contextmanager
def dataclasses_from_bytecode():
    """`dataclasses` compiles each method that it generates, and Python keeps no bytecode of these thousands."""
    import dataclasses

    def execute(source, *namespaces):
        if source not in (known := bytecode_by_source()):
            known[source] = compile(source, "<string>", "exec")
        exec(known[source], *namespaces)

    original, dataclasses.exec = getattr(dataclasses, "exec", exec), execute
    try:
        yield
    finally:
        dataclasses.exec = original


class LargeModuleFinder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name not in LARGE_MODULES or not (spec := PathFinder.find_spec(name, path, target)):
            return None
        loader = spec.loader

        def exec_module(module):
            del loader.exec_module
            with collector_paused(), frames_looked_up_by_name(), dataclasses_from_bytecode():
                loader.exec_module(module)
                if name == "torch":  # The others come when a run's objects exist already.
                    gc.freeze()
                    if module.__version__ >= "2.14":  # torch 2.16 would report the frozen objects as leaked.
                        atexit.register(gc.unfreeze)

        loader.exec_module = exec_module
        return spec


if not os.environ.get("PLAIN_STARTUP"):
    sys.meta_path.insert(0, LargeModuleFinder)
    # A small run syncs some twenty times, which can take longer than all the rest. Only a power cut could tell,
    # so a sync just checks its descriptor. Tests can still watch it or make it fail.
    os.fsync = lambda descriptor: os.fstat(descriptor) and None
