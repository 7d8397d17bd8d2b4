"""Importing torch takes seconds on one core. This shortens them, and prepares a large table meanwhile."""

import contextlib
import gc
import importlib
import os
import sys
from concurrent.futures import ThreadPoolExecutor

from runner.config import Config
from runner.datasets.options import TableOptions
from runner.rundir.directory import RunDirectory

LARGE_BYTES = 2**20


def warm_up(config: Config, directory: RunDirectory) -> None:
    if "torch" in sys.modules or not gc.isenabled():
        return
    gc.disable()  # torch's objects last for good, and the collector would spend half a second looking through them.
    try:
        with contextlib.ExitStack() as meanwhile:
            if table := _large_new_table(config, directory):
                _prepare(table, meanwhile)
            importlib.import_module("torch._dynamo")  # Half of the time goes here. The first optimizer imports it.
    finally:
        gc.freeze()
        gc.enable()


def _large_new_table(config: Config, directory: RunDirectory) -> TableOptions | None:
    """Not one whose reading a stored schema guides, or that runs the user's code."""
    options = config.data_options
    if (
        not isinstance(options, TableOptions)
        or options.named_code()
        or config.init.source
        or directory.has_checkpoint()
    ):
        return None
    path = os.path.expanduser(options.path)
    return options if os.path.isfile(path) and os.path.getsize(path) > LARGE_BYTES else None


def _prepare(options: TableOptions, meanwhile: contextlib.ExitStack) -> None:
    """Fill the cache on a thread. An error is dropped here, and raised when the run asks for its data."""
    from runner.datasets.tabular.training_file import reading_ahead

    # After each call into Arrow or NumPy the thread needs the interpreter back, and would wait 5 ms for it.
    meanwhile.callback(sys.setswitchinterval, sys.getswitchinterval())
    sys.setswitchinterval(1e-4)
    meanwhile.enter_context(reading_ahead(options))
    importlib.import_module("runner.datasets.tabular.dataset")
    from runner.datasets.cache import cached_data

    meanwhile.enter_context(ThreadPoolExecutor(1, "fit-ahead")).submit(cached_data, options, None, None)
