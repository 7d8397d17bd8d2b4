"""A quick way to tell whether two batches, or two lists of tensors, hold the same values."""

from typing import Any

from runner.data.devices import named_tensors
from runner.state.codec import is_dense
from runner.state.tensor_file import checksum


def dense_checksums(nested: Any) -> list[str]:
    """One for each dense tensor, in order. Stored runs have digests of these lists, so they must not change."""
    return [checksum(tensor) for _, tensor in named_tensors(nested) if is_dense(tensor)]
