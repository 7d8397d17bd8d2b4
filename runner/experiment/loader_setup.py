"""What the loop needs to know of the data: its loader, and the budget in steps."""

import torch

from runner.config import Config, DebugOptions
from runner.data.loader import Loader
from runner.data.order import BatchPartition
from runner.data.sampler import Sampler, Sequential
from runner.data.schema import FittedData
from runner.datasets.splits import hint_at_large_sampler
from runner.distributed.context import Distributed
from runner.distributed.world import World
from runner.errors import UsageError
from runner.model.model import Model
from runner.model.preparation import trains_batch_norm
from runner.progress import Progress


def build_train_loader(config: Config, data: FittedData, model: Model, device: torch.device, world: World) -> Loader:
    train, run, rows = config.train, config.run, data.counts["train"]
    if train.batch_size == -1 and rows is None:
        raise UsageError("train.batch_size: -1 is the whole set, but this stream does not tell its length.")
    has_batch_norm = trains_batch_norm(model)
    # For a user's dataset, this hint has already been given, before its rows were split.
    if config.sampler.kind == "shuffle" and config.data.kind != "custom":
        hint_at_large_sampler(rows or 0)
    batch_size = (rows or 1) if train.batch_size == -1 else train.batch_size
    sampler = None
    if config.sampler.kind != "shuffle":
        from runner.samplers.build import build_sampler

        sampler = build_sampler(config.sampler, data, batch_size, config.seed)
    if has_batch_norm:
        _refuse_single_rows(model, train.batch_size, sampler)
    loader = Loader(
        data.train,
        batch_size,
        device=device,
        seed=config.seed,
        workers=run.workers,
        placement=run.placement,
        sharing=BatchPartition(world.rank, world.size, train.accumulate, min_rows=2 if has_batch_norm else 1),
        sampler=sampler,
    )
    if train.debug and train.debug.overfit:
        from runner.samplers.overfit import overfitting_loader

        steps = train.eval_every or train.max_steps or 1
        return overfitting_loader(loader, steps, seed=config.seed, workers=run.workers, placement=run.placement)
    return loader


def order_fingerprint(config: Config, loader: Loader) -> str | None:
    """A hash of the order of rows, if the user's code or data has a part in it."""
    if config.sampler.kind == "shuffle":
        return None
    from runner.samplers.build import fingerprint_order

    return fingerprint_order(config.sampler, loader.sampler)


def _refuse_single_rows(model: Model, batch_size: int, sampler: Sampler | None) -> None:
    if sampler is None or isinstance(sampler, Sequential):
        key, advice, is_single = "train.batch_size", "Use 2 or more.", batch_size == 1
    else:
        key, advice = "sampler", "The sampler makes such a batch, so make its batches larger."
        is_single = any(1 in block.sizes for block in sampler.blocks(0, 0, sampler.steps_per_epoch))
    for path, kind, shape, _ in model.summary() if is_single else ():
        if kind == "BatchNorm1d" and shape.count(",") == 1:
            raise UsageError(f"{key}: {path} ({kind}) cannot normalise a single row. {advice}")


def refuse_unequal_orders(order: str | None, distributed: Distributed) -> None:
    """Each rank draws the whole order and keeps its part, so ranks that disagree would repeat and miss rows."""
    if order and len(set(distributed.all_gather(order))) > 1:
        error = UsageError(
            "sampler: the ranks drew different orders of rows. Seed a generator of your own with the argument `seed`, "
            "and sort a set before you loop over it."
        )
        raise distributed.raised_on_all_ranks(error)


def build_progress(config: Config, loader: Loader) -> Progress:
    train, steps_per_epoch = config.train, loader.steps_per_epoch
    if steps_per_epoch is None:
        if train.max_steps is None:
            raise UsageError("train.max_steps: this stream does not tell its length, so give the budget in steps.")
        steps_per_epoch = train.eval_every or train.max_steps
    steps = train.max_steps or (train.epochs or 1) * steps_per_epoch
    debug = train.debug or DebugOptions()
    steps = max(steps, debug.steps or 0) if debug.overfit else steps  # A small set's epochs are too few to overfit in.
    return Progress(steps, steps_per_epoch, debug_steps=debug.steps)
