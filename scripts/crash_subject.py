"""A user's code for the crash test. It draws from every global generator, and keeps state."""

import random

import numpy as np
import torch


def noise() -> float:
    return random.gauss(0, 1) + float(np.random.randn()) + float(torch.randn(()))


class Noisy(torch.utils.data.Dataset):
    """Three overlapping clouds of points. A row is disturbed anew each time that it is read."""

    classes = ("a", "b", "c")

    def __init__(self, rows: int = 200) -> None:
        self.targets = torch.arange(rows) % 3
        self.points = torch.randn(rows, 6, generator=torch.Generator().manual_seed(0)) + self.targets[:, None] / 2

    def __len__(self) -> int:
        return len(self.points)

    def __getitem__(self, row: int) -> tuple[torch.Tensor, torch.Tensor]:
        return self.points[row] + 0.1 * noise(), self.targets[row]


class Drift:
    """A callback that nudges the weights by a random walk, so that losing its state or an RNG's changes them."""

    def __init__(self) -> None:
        self.position = 0.0

    def on_after_step(self, runner) -> None:
        self.position += noise()
        with torch.no_grad():
            next(runner.model.parameters()).add_(1e-4 * self.position)

    def on_after_epoch(self, runner) -> None:
        runner.log({"drift": self.position})

    def state_dict(self) -> float:
        return self.position

    def load_state_dict(self, position: float) -> None:
        self.position = position
