"""`data=digits`: the 1,797 handwritten digits of digits.npz. digits.md has their credit."""

from pathlib import Path

import numpy as np

from runner.data.schema import FittedData, Schema
from runner.datasets.arrays.examples import Examples, load_examples
from runner.datasets.arrays.npy import read
from runner.datasets.labels import Labels
from runner.datasets.options import DigitsOptions

__all__ = ["load", "read"]


def load(options: DigitsOptions, schema: Schema | None, inherited: Schema | None) -> FittedData:
    with np.load(Path(__file__).with_suffix(".npz")) as file:
        found = {"train": Examples("the digits", file["images"], Labels.of(file["labels"]))}
    return load_examples(found, options, schema, inherited, [], target_name="digit")
