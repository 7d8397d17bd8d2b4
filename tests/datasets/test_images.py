import pickle

import numpy as np
import pytest

from runner.datasets.arrays import examples
from runner.datasets.images.image_io import LazyImages
from runner.datasets.options import parse_data
from runner.datasets.registry import load_data, load_split, read_inputs
from runner.errors import UsageError

Image = pytest.importorskip("PIL.Image")


def fill(root, count=10):
    for label in ("car", "train"):
        (root / label).mkdir(parents=True)
        for number in range(count):
            mode = ("RGB", "L", "RGBA", "P")[number % 4]
            Image.new(mode, (8 + number, 8), "red").save(root / label / f"{number}.png")
    return parse_data({"kind": "images", "path": str(root), "size": [4, 6]})


def test_mixed_images_are_resized_and_other_files_are_reported(tmp_path):
    options = fill(tmp_path)
    for junk in ("car/Thumbs.db", "car/._0.png"):
        (tmp_path / junk).write_text("junk")
    data = load_data(options)
    assert (data.schema.target.labels, data.example()["image"].shape) == (("car", "train"), (2, 3, 4, 6))
    assert sum(data.counts.values()) == 20
    assert "car/._0.png, car/Thumbs.db" in data.notes[0]


def test_a_corrupt_image_is_named(tmp_path):
    options = fill(tmp_path)
    (tmp_path / "car/3.png").write_bytes((tmp_path / "car/3.png").read_bytes()[:45])
    with pytest.raises(UsageError, match=r"3\.png cannot be read"):
        load_data(options)


def test_train_and_test_folders_are_the_splits_and_large_ones_are_read_lazily(tmp_path, monkeypatch):
    fill(tmp_path / "train")
    fill(tmp_path / "test", 2)
    monkeypatch.setattr(examples, "SMALL_BYTES", 0)
    data = load_data(parse_data({"kind": "images", "path": str(tmp_path)}))
    assert data.counts == {"train": 17, "val": 3, "test": 4}
    column = pickle.loads(pickle.dumps(data.test)).rows["image"]
    assert not isinstance(column, np.ndarray)
    assert column[np.array([1])].dtype == np.uint8


def test_rotation_and_sixteen_bits_are_undone(tmp_path):
    upright = np.arange(0, 240, 40, dtype=np.uint8).reshape(2, 3)
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(upright).copy()).save(tmp_path / "turned.png", exif=exif)
    Image.fromarray(upright.astype(np.uint16) * 257).save(tmp_path / "deep.png")
    assert (LazyImages([tmp_path / "turned.png", tmp_path / "deep.png"], (1, 2, 3))[[0, 1]] == upright).all()


def test_files_folders_and_pillow_images_are_predicted(tmp_path):
    options = fill(tmp_path)
    schema, path = load_data(options).schema, tmp_path / "car/0.png"
    split, source_table = read_inputs(tmp_path / "car", schema, options)
    assert (list(split.rows), len(source_table), source_table["path"][0].as_py()) == (["image"], 10, str(path))
    with Image.open(path) as image:
        for source in (path, [str(path)], image, [np.asarray(image)]):
            assert np.array_equal(read_inputs(source, schema, options)[0].rows["image"], split.rows["image"][:1])
    assert load_split(tmp_path, schema, options).rows["target"].tolist() == [0] * 10 + [1] * 10
