"""The models and data that benchmark.py times and check_gpu.py kills. Every contender trains these very modules."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

LR, WEIGHT_DECAY, DROPOUT = 0.002, 0.01, 0.1

_OWN_MODEL = ["data.split.val=0", "data.split.test=0", "model=custom"]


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


class LSTM(nn.Module):
    """cuDNN draws the dropout between the two layers from a state of its own, which no checkpoint holds."""

    def __init__(self, vocab_size: int = 65, width: int = 384) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocab_size, width)
        self.layers = nn.LSTM(width, width, num_layers=2, dropout=DROPOUT, batch_first=True)
        self.head = nn.Sequential(nn.Dropout(DROPOUT), nn.Linear(width, vocab_size))

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.layers(self.tokens(tokens))[0])


class Ballast(nn.Module):
    """With AdamW's two moments, this much state."""

    def __init__(self, mebibytes: int = 1024) -> None:
        super().__init__()
        self.head = nn.Linear(64, 10)
        self.load = nn.ParameterList(torch.zeros(mebibytes * 2**18 // 3 // 16) for _ in range(16))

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
    steady_state: bool = False
    """Whether the clock starts after a warm-up. In a short run, capturing a graph would outweigh replaying it."""

    @property
    def warm_up(self) -> int:
        return min(self.steps // 4, 100) if self.steady_state else 0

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


def large(name: str, folder: Path, tiny: bool, batches: int = 200) -> Workload:
    """The MLP, the CNN, the GPT or the LSTM on this many batches of random data, without validation.

    `tiny` cuts the batch and the token models down, to check the scripts on a CPU.
    """
    return (_on_arrays if name in ("MLP", "CNN") else _on_text)(name, folder, tiny, batches)


def _on_arrays(name: str, folder: Path, tiny: bool, batches: int) -> Workload:
    model, shape, batch, steps = (mlp, (784,), 128, 20_000) if name == "MLP" else (CNN, (3, 32, 32), 256, 3000)
    batch, random = 4 if tiny else batch, np.random.default_rng(0)
    x, y = random.standard_normal((batches * batch, *shape), dtype=np.float32), np.arange(batches * batch) % 10
    np.savez(path := folder / f"{name}.npz", x=x, y=y)
    overrides = ["data=arrays", f"data.path={path}", *_OWN_MODEL, f"model._target_={__name__}.{model.__name__}"]
    overrides += ["run.channels_last=true"]
    inputs, targets = torch.tensor(x), torch.tensor(y)
    return Workload(name, model, inputs, targets, batch, steps, overrides, bf16=name == "CNN", steady_state=True)


def _on_text(name: str, folder: Path, tiny: bool, batches: int) -> Workload:
    model, context = (GPT, 256) if name == "GPT" else (LSTM, 32)
    batch, context, width = (2, 8, 24) if tiny else (64, context, 384)
    text = np.random.default_rng(0).integers(64, size=batches * batch * context + 1)
    (path := folder / f"{name}.txt").write_bytes((text + 48).astype(np.uint8).tobytes())
    inputs, targets = (torch.tensor(tokens).view(-1, context) for tokens in (text[:-1], text[1:]))
    overrides = ["data=text", f"data.path={path}", f"data.context={context}", *_OWN_MODEL]
    overrides += [f"model._target_={__name__}.{name}", f"+model.width={width}"]
    build = functools.partial(model, width=width)
    return Workload(name, build, inputs, targets, batch, 600, overrides, bf16=name == "GPT", steady_state=True)
