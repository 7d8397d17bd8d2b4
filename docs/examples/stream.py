"""An iterable dataset that resumes: python -m runner experiment=stream"""

import random
from collections.abc import Iterator

import torch
from torch.utils.data import IterableDataset


class Sums(IterableDataset):
    """Pairs of numbers and their sums. Without `length` it never ends."""

    def __init__(self, seed: int, length: int | None = None) -> None:
        self.random, self.length, self.given = random.Random(seed), length, 0

    def __iter__(self) -> Iterator[tuple[torch.Tensor, float]]:
        while self.given != self.length:
            a, b = self.random.uniform(0, 1), self.random.uniform(0, 1)
            self.given += 1  # Before the yield: the state must already count the example that it hands out.
            yield torch.tensor([a, b]), a + b

    def state_dict(self) -> dict:
        return {"random": self.random.getstate(), "given": self.given}

    def load_state_dict(self, state: dict) -> None:
        self.random.setstate(state["random"])
        self.given = state["given"]
