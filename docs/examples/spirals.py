"""Your own dataset, module, loss, metric, curve and callback: python -m runner experiment=spirals"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import Dataset


class Spirals(Dataset):
    """Three arms. The noise is drawn anew in each epoch, and runner seeds it by the row."""

    def __init__(self, size: int, noise: float) -> None:
        self.size, self.noise = size, noise

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, row: int) -> tuple[Tensor, int]:
        arm, radius = row % 3, 0.2 + row / self.size
        angle = 4 * radius + arm * 2 * math.pi / 3
        return radius * torch.tensor([math.cos(angle), math.sin(angle)]) + self.noise * torch.randn(2), arm


class Net(nn.Module):
    def __init__(self, in_features: int, out_features: int, width: int) -> None:  # runner fills in the first two.
        super().__init__()
        self.body = nn.Sequential(nn.Linear(in_features, width), nn.GELU(), nn.Linear(width, width), nn.GELU())
        self.dropout, self.head = nn.Dropout(0.1), nn.Linear(width, out_features)

    def forward(self, points: Tensor) -> Tensor:
        return self.head(self.dropout(self.body(points)))


class FocalLoss(nn.Module):
    def __init__(self, gamma: float) -> None:
        super().__init__()
        self.gamma = gamma

    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        losses = functional.cross_entropy(logits, labels, reduction="none")
        return ((1 - torch.exp(-losses)) ** self.gamma * losses).mean()


def worst_recall(probabilities: Tensor, labels: Tensor) -> float:
    right = probabilities.argmax(1) == labels
    return min(right[labels == label].float().mean().item() for label in labels.unique())


def inverse_root(n: int, *, start: float) -> float:
    return start / math.sqrt(1 + n)


class Travel:
    """Logs how far the head's weights have moved in all. `state_dict` gets it checkpointed."""

    def __init__(self) -> None:
        self.state: dict = {"last": None, "total": 0.0}

    def on_after_epoch(self, run) -> None:
        weight = run.model.head.weight.detach().to("cpu", copy=True)
        if self.state["last"] is not None:
            self.state["total"] += (weight - self.state["last"]).norm().item()
        self.state["last"] = weight
        run.log({"head/travel": self.state["total"]})

    def state_dict(self) -> dict:
        return self.state

    def load_state_dict(self, state: dict) -> None:
        self.state = state
