"""Spares each of the tests' processes work that no test looks at. conftest.py puts it on the path of child processes.

The same modules are imported at the same time as without this file, and a run's own objects are collected as usual.
A test that is about any of this sets PLAIN_STARTUP=1.
"""

import atexit
import contextlib
import gc
import os
import sys
from importlib.machinery import PathFinder

LARGE_MODULES = ("torch", "torch._dynamo", "torchmetrics", "transformers.modeling_utils")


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


class LargeModuleFinder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name not in LARGE_MODULES or not (spec := PathFinder.find_spec(name, path, target)):
            return None
        loader = spec.loader

        def exec_module(module):
            del loader.exec_module
            with collector_paused():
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
    # The tests start more ranks than there are cores. A thread of gloo's that preempts the one whose lock it needs
    # then spins for a whole time slice, and under this policy none preempts another.
    if "WORLD_SIZE" in os.environ and sys.platform == "linux":
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
