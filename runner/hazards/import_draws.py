"""Warning of user code that seeds or draws from the global generators while it is imported.

A run that is alone imports the code of its model or dataset after it has seeded the generators. In a sweep that code
has been imported before, so the same constructor would draw other numbers.
"""

import contextlib
import logging
import pickle
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from runner.user_code.import_watch import watching_imports

log = logging.getLogger(__name__)


@contextlib.contextmanager
def warning_of_import_draws() -> Iterator[None]:
    """Put this around the constructors that draw from the generators as the run has seeded them."""
    moved: dict[str, tuple[str, Any]] = {}  # By generator: the file that moved it, and the state that it left.
    drawing: list[str] = []
    is_importing = False

    @contextlib.contextmanager
    def watch(label: str) -> Iterator[None]:
        nonlocal is_importing
        if is_importing:  # The outermost of the user's files answers for those that it imports.
            yield
            return
        before, seed, is_importing = _states(), torch.initial_seed(), True
        try:
            yield
        finally:
            is_importing = False
        changed = {name: state for name, state in _states().items() if state != before[name]}
        for name, state in changed.items():
            moved.setdefault(name, (label, state))
        if "torch" in changed and seed == torch.initial_seed():  # What it drew depends on when it was imported.
            drawing.append(label)

    with watching_imports(watch):
        yield
    # A generator that no constructor went on to use has decided nothing.
    used = [label for name, (label, state) in moved.items() if _states()[name] != state]
    for label in dict.fromkeys([*used, *drawing]):
        log.warning(
            "Importing %s seeds or draws from a global generator, which happens only once in a process. So this run "
            "may score differently in a sweep than alone. Remove calls such as torch.manual_seed, since runner seeds "
            "the generators, and draw in a constructor.",
            label,
        )


def _states() -> dict[str, Any]:
    numpy = pickle.dumps(np.random.get_state(legacy=False))
    return {"python": random.getstate(), "numpy": numpy, "torch": torch.get_rng_state().numpy().tobytes()}
