"""Making the sampler that a config asks for."""

import hashlib
import logging
from collections.abc import Mapping

from runner.data.feeds import is_stream
from runner.data.sampler import Sampler
from runner.data.schema import FittedData
from runner.datasets.seeding import seeded
from runner.errors import UsageError
from runner.samplers.custom import CustomSampler
from runner.samplers.options import BucketOptions, CustomOptions, PlainOptions, SamplerOptions
from runner.samplers.orders import Bucketed, Large, Weighted
from runner.samplers.rows import as_dataset
from runner.samplers.values import balancing_weights, row_lengths, row_weights
from runner.seeds import derive_seed

log = logging.getLogger(__name__)


def build_sampler(options: SamplerOptions, data: FittedData, batch_size: int, seed: int) -> Sampler | None:
    """None stands for the loader's own shuffle."""
    if options.kind == "shuffle":
        return None
    rows = data.counts["train"]
    if rows is None or is_stream(data.train.rows):
        raise UsageError(
            f"sampler: {options.kind} picks rows by their numbers, but data.train is a stream. "
            "Give the dataset __len__ and __getitem__, or leave the sampler out."
        )
    if isinstance(options, PlainOptions):
        return Large(rows, batch_size, seed)
    if isinstance(options, CustomOptions):
        return CustomSampler(options.node, as_dataset(data), batch_size, seed)
    with seeded(derive_seed("sampler", seed)):  # Reading the user's examples may draw random numbers.
        if isinstance(options, BucketOptions):
            return _bucketed(options, data, batch_size, seed)
        weights = balancing_weights if options.kind == "balanced" else row_weights
        return Weighted(rows, batch_size, seed, weights(options, data))


def fingerprint_order(options: SamplerOptions, sampler: Sampler) -> str | None:
    """A hash of the first epoch, if the user's code or data has a part in its order."""
    if isinstance(options, PlainOptions):
        return None
    digest = hashlib.sha256()
    for block in sampler.blocks(0, 0, sampler.steps_per_epoch):
        digest.update(block.rows.tobytes() + repr(block.sizes).encode())
    return digest.hexdigest()[:8]


def _bucketed(options: BucketOptions, data: FittedData, batch_size: int, seed: int) -> Bucketed:
    lengths, source = row_lengths(options, data, options.max_tokens), data.train.rows
    if isinstance(source, Mapping) and all(getattr(column, "dtype", None) != "O" for column in source.values()):
        log.warning("sampler: this kind of data pads every row to one shape, so bucketing saves no work.")
    elif lengths.min() == lengths.max():
        log.warning(
            "sampler: every row has the length %d, so bucketing saves no work. Leave the padding to data.collate, or "
            "name what varies in sampler.column.",
            lengths[0],
        )
    if options.max_tokens:
        return Bucketed.by_tokens(lengths, options.max_tokens, seed)
    return Bucketed.by_rows(lengths, batch_size, seed)
