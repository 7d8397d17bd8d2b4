"""Batch transforms that run on the device: casting ids to int64, and normalising and augmenting images."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from runner.data.schema import Column
from runner.datasets.images.conversion import Ranges
from runner.datasets.options import AugmentOptions
from runner.errors import UsageError
from runner.task import Batch

SMALL_BYTES = 32 << 20
"""A column up to this size is stored in the model's dtype, so that steps need not convert it."""


def fit_pixels(name: str, images: np.ndarray, ranges: Ranges | None = None) -> Column:
    """Each channel's mean and std, from a sample of images with their channels first, which `ranges` converted."""
    channels = [images[:, channel].astype(np.float64) for channel in range(images.shape[1])]
    stats: dict[str, Any] = {
        "mean": [float(channel.mean()) for channel in channels],
        "std": [float(channel.std()) or 1.0 for channel in channels],
    }
    # Beside ranges the statistics are nested, so that a release which would ignore the ranges fails to find them.
    state = {"shape": list(images.shape[1:])} | ({"conversion": {"ranges": ranges, **stats}} if ranges else stats)
    return Column(name, "image", " x ".join(map(str, images.shape[1:])), state)


@dataclass(frozen=True)
class DeviceTransform:
    """The `Split.transform` of tables, arrays and images. `bits` holds a random int64 for each row."""

    ids: tuple[str, ...] = ()
    """The keys to widen to int64."""
    images: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """The state from `fit_pixels`, by key."""
    augment: AugmentOptions = field(default_factory=AugmentOptions)

    def __post_init__(self) -> None:
        for state in self.images.values():
            if self.augment.crop >= (side := min(state["shape"][1:])):
                raise UsageError(f"data.augment.crop: is the most pixels to shift by, and must be below {side}.")

    def __call__(self, batch: Batch, bits: Tensor) -> Batch:
        batch = batch | {key: batch[key].long() for key in self.ids}
        for key, state in self.images.items():
            stats = state.get("conversion", state)
            mean, inverse = _pixel_stats(tuple(stats["mean"]), tuple(stats["std"]), batch[key].device)
            batch[key] = (augment(batch[key], bits, self.augment).float() - mean) * inverse
        return batch


@functools.cache
def _pixel_stats(mean: tuple[float, ...], std: tuple[float, ...], device: torch.device) -> tuple[Tensor, Tensor]:
    """Cached, because a copy from the host would wait for the device, and cannot be part of a CUDA graph."""
    with torch.inference_mode(False):
        both = torch.tensor([mean, [1 / value for value in std]], dtype=torch.float32, device=device)
        return both[0, :, None, None], both[1, :, None, None]


def augment(images: Tensor, bits: Tensor, options: AugmentOptions) -> Tensor:
    """Shift each image by up to `crop` pixels each way, filling with black, and mirror half of them."""
    if pad := options.crop:
        rows, channels, height, width = images.shape
        # Bit 0 of a row's random bits decides its flip, and the next two groups of 24 bits its offsets.
        top, left = (((bits >> shift) & 0xFFFFFF) % (2 * pad + 1) for shift in (1, 25))
        ys = torch.arange(height, device=images.device) + top[:, None]
        xs = torch.arange(width, device=images.device) + left[:, None]
        pixels = (ys[:, :, None] * (width + 2 * pad) + xs[:, None, :]).view(rows, 1, height * width)
        padded = functional.pad(images, (pad,) * 4).flatten(2)
        images = padded.gather(2, pixels.expand(-1, channels, -1)).view(images.shape)
    if options.flip:
        images = torch.where((bits & 1).bool()[:, None, None, None], images.flip(3), images)
    return images
