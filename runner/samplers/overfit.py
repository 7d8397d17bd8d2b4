"""`debug=overfit`: training and validating on a run's first batch."""

import itertools
from dataclasses import replace

from runner.config import Config
from runner.data.loader import Loader
from runner.data.sampler import Sampler, Sequential
from runner.data.subsets import RepeatedBatch
from runner.datasets.custom import seeded


def overfitting_loader(config: Config, loader: Loader) -> Loader:
    """Epochs keep their length, so that the schedules are those of the real run."""
    split, train = loader.split, config.train
    sampler: Sampler = loader.sampler
    if loader.placement == "stream":
        with seeded(config.seed):
            split = replace(split, rows=list(itertools.islice(split.rows, loader.batch_size)))
        sampler = Sequential(len(split.rows), loader.batch_size, config.seed)
    steps_per_epoch = loader.steps_per_epoch or train.eval_every or train.max_steps or 1
    return Loader(
        split,
        loader.batch_size,
        device=loader.device,
        workers=config.run.workers,
        placement=config.run.placement,
        sharing=loader.sharing,
        sampler=RepeatedBatch(next(sampler.blocks(0, 0, 1)), steps_per_epoch),
    )
