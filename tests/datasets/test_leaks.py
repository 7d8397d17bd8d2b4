"""Held-out rows that reach training, and an index that gives the target away, get a warning."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from runner.datasets.options import parse_data
from runner.datasets.registry import load_data

pytestmark = pytest.mark.usefixtures("project")


def warnings(**keys):
    return "\n".join(load_data(parse_data(keys)).warnings)


def write_table(path, first="size"):
    draw = np.random.default_rng(0)
    Path(path).parent.mkdir(exist_ok=True)
    rows = [f"{row},{draw.random()},{draw.random()}\n" for row in draw.permutation(100)[:60]]
    Path(path).write_text(f"{first},x,y\n" + "".join(rows))


def write_images(*folders):
    for folder in map(Path, folders):
        folder.mkdir(parents=True)
        for shade in range(8):
            Image.new("L", (4, 4), shade).save(folder / f"{shade}.png")


@pytest.mark.parametrize(("first", "name"), [("", "column_0"), ("__null_dask_index__",) * 2, ("size", None)])
def test_an_index_with_gaps(first, name):
    write_table("t.csv", first)
    said = warnings(path="t.csv", target="y")
    assert f"'data.ignore=[{name}]'" in said if name else not said
    assert not warnings(path="t.csv", target="y", ignore=[name or first])


def test_the_training_file_as_a_held_out_one_unless_it_is_a_named_set():
    write_table("t.csv")
    assert warnings(path="t.csv", target="y", test_path="./t.csv").startswith("data.test_path is the training file")
    assert not warnings(path="t.csv", target="y", val_path={"train": "t.csv"})


@pytest.mark.parametrize("names", [("training", "testing"), ("train", "dev"), ("trainset", "testset")])
def test_parts_that_are_named_like_splits(names):
    for name in names:
        write_table(f"parts/{name}.csv")
    assert warnings(path="parts", target="y").startswith(f"{names[1]}.csv is a part of parts")


def test_held_out_images_inside_the_training_folder():
    write_images("pets/cat", "pets/dog", "pets/test/cat", "pets/test/dog")
    assert "pets/test is held out, but pets holds it" in warnings(kind="images", path="pets", test_path="pets/test")


def test_folders_of_splits_that_are_read_as_classes():
    write_images("pets/training_set/cat", "pets/training_set/dog", "pets/test_set/cat", "pets/test_set/dog")
    assert warnings(kind="images", path="pets").startswith("pets/test_set is read as a class")
    assert not warnings(kind="images", path="pets/training_set", test_path="pets/test_set")
    write_images("things/train", "things/test_tube")
    assert not warnings(kind="images", path="things")
