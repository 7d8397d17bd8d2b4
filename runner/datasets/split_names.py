"""What users call the splits in the names of their files, folders and arrays."""

import re
from collections.abc import Iterable

SPLIT_NAMES = {"train": ("train", "training"), "val": ("val", "valid", "validation"), "test": ("test", "testing")}


def named_as_held_out(names: Iterable[str]) -> str | None:
    """One of these names that says it is held out, such as test_set, if another says it is for training."""
    pairs = [(word, name) for name in names for word in re.findall("[a-z]+", name.lower())]
    words = {word.removesuffix("set"): name for word, name in reversed(pairs)}
    if words.keys().isdisjoint(SPLIT_NAMES["train"]):
        return None
    return next((words[word] for word in (*SPLIT_NAMES["test"], *SPLIT_NAMES["val"], "dev") if word in words), None)
