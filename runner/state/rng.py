"""The global random generators."""

import contextlib
import logging
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

log = logging.getLogger(__name__)


def seed_all(seed: int, *, devices: bool = True) -> None:
    """Seed Python, NumPy, and torch on the CPU and on all `devices`, from a seed of up to 63 bits."""
    random.seed(seed)
    np.random.seed([seed & 0xFFFFFFFF, seed >> 32])  # NumPy takes a seed in words of 32 bits.
    torch.default_generator.manual_seed(seed)
    # torch.manual_seed alone would do, but it spends milliseconds on a stack trace for each absent kind of device.
    if devices and torch.accelerator.is_available():
        torch.manual_seed(seed)


def seed_host(seed: int) -> None:
    """Seed the generators that a dataset may draw from. This runs for every row, so it leaves the devices alone.

    It seeds NumPy differently from `seed_all`. Stored runs depend on both ways, so the two cannot be merged.
    """
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)


class RandomState:
    """A source for the generators of Python, NumPy, torch on the CPU, and torch on `device`."""

    def __init__(self, device: torch.device | str = "cpu") -> None:
        self.device = torch.device(device)

    def state_dict(self) -> dict[str, Any]:
        generators = {"cpu": torch.get_rng_state()}
        if self.device.type != "cpu":
            generators[self.device.type] = torch.get_device_module(self.device).get_rng_state(self.device)
        return {"python": random.getstate(), "numpy": np.random.get_state(legacy=False), "torch": generators}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        random.setstate(state["python"])
        np.random.set_state(state["numpy"])
        generators, kind = state["torch"], self.device.type
        torch.set_rng_state(generators["cpu"])
        if kind not in generators:
            log.info("The state was saved on another kind of device, so the %s generator goes on from its seed.", kind)
        elif kind != "cpu":
            torch.get_device_module(self.device).set_rng_state(generators[kind], self.device)


@contextlib.contextmanager
def fork_rng(device: torch.device | str = "cpu") -> Iterator[None]:
    """Restore the generators afterwards, whatever the block draws. torch's `fork_rng` omits Python's and NumPy's."""
    rngs = RandomState(device)
    state = rngs.state_dict()
    try:
        yield
    finally:
        rngs.load_state_dict(state)
