"""The layers that the built-in models need beyond torch's. Any spec can use them by name."""

import itertools

import torch
from torch import Tensor, nn
from torch.nn import functional

from runner.data.schema import PAD
from runner.errors import UsageError
from runner.spec.registry import register_layer


class ConvStages(nn.Sequential):
    """Stages of `depth` 3x3 convolutions, as many as halve the image's width, `in_features`, down to 7 or less.

    The first stage has `width` channels. They double with each further one, up to 8 times `width`.
    """

    def __init__(
        self, in_channels: int, in_features: int, width: int = 32, depth: int = 1, batch_norm: bool = True
    ) -> None:
        super().__init__()
        if depth < 1:
            raise UsageError(f"model.depth: is the number of convolutions in a stage, so at least 1, not {depth}.")
        for stage in range(max(1, ((in_features - 1) // 7).bit_length())):
            channels = width * min(2**stage, 8)
            for position in range(depth):
                self.append(nn.Conv2d(in_channels, channels, 3, padding=1, bias=not batch_norm))
                if position == 0:  # Pooling early leaves the rest of the stage a quarter of the pixels.
                    self.append(nn.MaxPool2d(2, ceil_mode=True))
                self.extend([nn.BatchNorm2d(channels), nn.ReLU()] if batch_norm else [nn.ReLU()])
                in_channels = channels


class TextPool(nn.Module):
    """Pools token ids, [..., length], into one vector per text, [..., width]. Padding is ignored.

    The embeddings are summed and divided by sqrt(count), so that long and short texts give vectors of similar norm.
    """

    def __init__(self, num_embeddings: int, width: int = 128) -> None:
        super().__init__()
        self.embedding = nn.Embedding(num_embeddings, width)
        nn.init.normal_(self.embedding.weight, std=0.02)

    def forward(self, tokens: Tensor) -> Tensor:
        mask = (tokens != PAD).float()
        weights = mask * mask.sum(-1, keepdim=True).clamp_min(1).rsqrt()
        return (weights.unsqueeze(-2) @ self.embedding(tokens)).squeeze(-2)


class Compare(nn.Module):
    """Turns [batch, n, width] into flat features: the n vectors, then |u - v| and u * v for each adjacent pair."""

    def forward(self, vectors: Tensor) -> Tensor:
        parts = list(vectors.unbind(1))
        return torch.cat(parts + [term for u, v in itertools.pairwise(parts) for term in ((u - v).abs(), u * v)], 1)


class CausalAttention(nn.Module):
    """Self-attention in which a position sees only itself and those before it."""

    def __init__(self, in_features: int, heads: int = 4) -> None:
        super().__init__()
        if heads < 1 or in_features % heads:
            raise UsageError(f"model.heads: {heads} heads cannot share a width of {in_features}. Choose a divisor.")
        self.heads = heads
        self.project = nn.Linear(in_features, 3 * in_features)
        self.merge = nn.Linear(in_features, in_features)

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.project(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4).unbind(0)
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        return self.merge(attended.transpose(1, 2).flatten(2))


class FeedForward(nn.Sequential):
    """A transformer's MLP, whose hidden size is `expansion` times `in_features`."""

    def __init__(self, in_features: int, expansion: int = 4) -> None:
        inner = expansion * in_features
        super().__init__(nn.Linear(in_features, inner), nn.GELU(), nn.Linear(inner, in_features))


LAYERS = {cls.__name__: register_layer(cls) for cls in (ConvStages, TextPool, Compare, CausalAttention, FeedForward)}
