"""Pretraining on token shards: python pretrain.py ../*.md, and then python -m runner experiment=pretrain"""

import sys
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import ConcatDataset, Dataset


class Shard(Dataset):
    """Windows of a memory-mapped file of tokens, each with its next tokens as the target."""

    def __init__(self, path: Path, context: int) -> None:
        self.tokens, self.context = np.memmap(path, np.uint16, mode="r"), context

    def __len__(self) -> int:
        return (len(self.tokens) - 1) // self.context

    def __getitem__(self, row: int) -> tuple[Tensor, Tensor]:
        window = torch.from_numpy(self.tokens[row * self.context :][: self.context + 1].astype(np.int64))
        return window[:-1], window[1:]


def shards(path: str, context: int) -> Dataset:
    return ConcatDataset(Shard(file, context) for file in sorted(Path(path).glob("*.bin")))


class GPT(nn.Module):
    def __init__(self, vocab_size: int, context: int, width: int, depth: int, heads: int) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocab_size, width), nn.Embedding(context, width)
        options = {"dropout": 0.0, "activation": "gelu", "batch_first": True, "norm_first": True}
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, heads, 4 * width, **options) for _ in range(depth)
        )
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, vocab_size)

    def forward(self, tokens: Tensor) -> Tensor:
        mask = nn.Transformer.generate_square_subsequent_mask(tokens.shape[1], tokens.device)
        x = self.tokens(tokens) + self.positions.weight[: tokens.shape[1]]
        for block in self.blocks:
            x = block(x, mask, is_causal=True)
        return self.head(self.norm(x))


def next_token(model: GPT, batch: dict) -> Tensor:
    return nn.functional.cross_entropy(model(batch["input"]).flatten(0, 1), batch["target"].flatten())


if __name__ == "__main__":  # Each text file becomes a shard. Its tokens are its bytes.
    Path("shards").mkdir(exist_ok=True)
    for number, file in enumerate(sys.argv[1:]):
        np.fromfile(file, np.uint8).astype(np.uint16).tofile(f"shards/{number:05}.bin")
