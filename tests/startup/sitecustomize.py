"""Spares each of the tests' child processes a fifth of its start and exit. conftest.py puts it on their path.

Importing torch makes hundreds of thousands of objects that live for ever. The garbage collector would walk them again
and again while they are made, and once more at exit. The same modules are imported at the same time as without this
file, and a run's own objects are collected as usual. A test that is about the collector sets PLAIN_STARTUP=1.
"""

import atexit
import gc
import os
import sys
from importlib.machinery import PathFinder


class PausingFinder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name not in ("torch", "torch._dynamo") or not (spec := PathFinder.find_spec(name, path, target)):
            return None
        loader = spec.loader

        def exec_module(module):
            del loader.exec_module
            was_enabled = gc.isenabled()
            gc.disable()
            try:
                loader.exec_module(module)
                if name == "torch":  # The compiler comes with the first optimizer, when a run's objects exist already.
                    gc.freeze()
                    if module.__version__ >= "2.14":  # torch 2.16 would report the frozen objects as leaked.
                        atexit.register(gc.unfreeze)
            finally:
                if was_enabled:
                    gc.enable()

        loader.exec_module = exec_module
        return spec


if not os.environ.get("PLAIN_STARTUP"):
    sys.meta_path.insert(0, PausingFinder)
