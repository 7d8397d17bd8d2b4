"""`debug=overfit`: training and validating on a run's first batch."""

import itertools
from dataclasses import replace
from typing import Literal

from runner.data.loader import Loader
from runner.data.sampler import Sampler, Sequential
from runner.data.subsets import RepeatedBatch
from runner.datasets.seeding import seeded


def overfitting_loader(
    loader: Loader,
    stream_epoch_steps: int,
    *,
    seed: int,
    workers: int | Literal["auto"],
    placement: Literal["auto", "device", "host"],
) -> Loader:
    """Epochs keep their length, so that the schedules are those of the real run.

    `stream_epoch_steps` is that length for a stream that does not tell its own.
    """
    split = loader.split
    sampler: Sampler = loader.sampler
    if loader.placement == "stream":
        with seeded(seed):
            split = replace(split, rows=list(itertools.islice(split.rows, loader.batch_size)))
        sampler = Sequential(len(split.rows), loader.batch_size, seed)
    steps_per_epoch = loader.steps_per_epoch or stream_epoch_steps
    return Loader(
        split,
        loader.batch_size,
        device=loader.device,
        workers=workers,
        placement=placement,
        sharing=loader.sharing,
        sampler=RepeatedBatch(next(sampler.blocks(0, 0, 1)), steps_per_epoch),
    )
