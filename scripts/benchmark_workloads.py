"""The models and data that benchmark.py times. Every contender trains these very modules."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

LR, WEIGHT_DECAY, DROPOUT = 0.002, 0.01, 0.1


def mlp(inputs: int = 784, width: int = 256) -> nn.Module:
    hidden = [[nn.Linear(size, width), nn.ReLU(), nn.Dropout(DROPOUT)] for size in (inputs, width)]
    return nn.Sequential(*hidden[0], *hidden[1], nn.Linear(width, 10))


class CNN(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        stages = [
            nn.Sequential(nn.Conv2d(a, b, 3, padding=1, bias=False), nn.BatchNorm2d(b), nn.ReLU(), nn.MaxPool2d(2))
            for a, b in ((3, 64), (64, 128), (128, 256))
        ]
        self.stages, self.head = nn.Sequential(*stages), nn.Sequential(nn.Dropout(DROPOUT), nn.Linear(256, 10))

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.stages(images).mean((2, 3)))


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.merge = nn.Sequential(nn.Linear(width, width), nn.Dropout(DROPOUT))
        self.feed = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, 4 * width),
            nn.GELU(),
            nn.Linear(4 * width, width),
            nn.Dropout(DROPOUT),
        )

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.project(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.merge(mixed.transpose(1, 2).flatten(2))
        return x + self.feed(x)


class GPT(nn.Module):
    def __init__(self, vocab_size: int = 65, context: int = 256, width: int = 384) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocab_size, width), nn.Parameter(torch.zeros(context, width))
        self.blocks = nn.Sequential(*(Block(width, 6) for _ in range(6)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, vocab_size))

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.blocks(self.tokens(tokens) + self.positions[: tokens.shape[1]]))


class Ballast(nn.Module):
    """With AdamW's two moments, 1 GiB of state."""

    def __init__(self) -> None:
        super().__init__()
        self.head = nn.Linear(64, 10)
        self.load = nn.ParameterList(torch.zeros(2**28 // 3 // 16) for _ in range(16))

    def forward(self, images: Tensor) -> Tensor:
        return self.head(images.flatten(1)) + sum(param.mean() for param in self.load)


def loss_of(output: Tensor, target: Tensor) -> Tensor:
    return functional.cross_entropy(output.flatten(0, -2), target.flatten())


@dataclass
class Workload:
    name: str
    model: Callable[[], nn.Module]
    inputs: Tensor
    targets: Tensor
    batch_size: int
    steps: int
    overrides: list[str]
    """What makes runner train the same model on such data."""
    bf16: bool = False

    def command(self) -> list[str]:
        budget = [f"train.batch_size={self.batch_size}", f"train.max_steps={self.steps}"]
        return [*self.overrides, *budget, f"train.precision={'bf16' if self.bf16 else 'fp32'}"]


def digits() -> Workload:
    """runner's default job as it is, with its validation after each epoch. The other contenders do not validate."""
    from runner.datasets.options import parse_data
    from runner.datasets.registry import load_data

    rows = load_data(parse_data({"kind": "digits"})).train.rows
    inputs, targets = torch.tensor(rows["image"]).flatten(1), torch.tensor(rows["target"])
    return Workload("digits", lambda: mlp(64, 128), inputs, targets, 32, 4000, [])


def large(folder: Path, tiny: bool) -> list[Workload]:
    """An MLP, a CNN and a GPT on random data, without validation. `tiny` cuts them down to check this script."""
    random, workloads = np.random.default_rng(0), []
    own = ["data.split.val=0", "data.split.test=0", "model=custom"]
    for name, model, shape, batch, steps in ("MLP", mlp, (784,), 128, 20_000), ("CNN", CNN, (3, 32, 32), 256, 3000):
        batch, steps = (4, 24) if tiny else (batch, steps)
        x, y = random.standard_normal((200 * batch, *shape), dtype=np.float32), random.integers(10, size=200 * batch)
        np.savez(path := folder / f"{name}.npz", x=x, y=y)
        overrides = ["data=arrays", f"data.path={path}", *own, f"model._target_={__name__}.{model.__name__}"]
        overrides += ["run.channels_last=true"]
        workloads.append(
            Workload(name, model, torch.tensor(x), torch.tensor(y), batch, steps, overrides, name == "CNN")
        )
    batch, steps, context = (2, 24, 8) if tiny else (64, 600, 256)
    text = random.integers(64, size=200 * batch * context + 1)
    (path := folder / "text.txt").write_bytes(bytes((text + 48).astype(np.uint8)))
    inputs, targets = (torch.tensor(tokens).view(-1, context) for tokens in (text[:-1], text[1:]))
    overrides = ["data=text", f"data.path={path}", f"data.context={context}", *own, f"model._target_={__name__}.GPT"]
    return [*workloads, Workload("GPT", GPT, inputs, targets, batch, steps, overrides, bf16=True)]
