import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch

from runner.datasets.arrays import examples
from runner.datasets.options import AugmentOptions, parse_data
from runner.datasets.registry import load_data, load_split, read_inputs
from runner.datasets.transforms import augment
from runner.errors import UsageError

RNG = np.random.default_rng(0)
PIXELS = RNG.integers(0, 256, (40, 6, 5, 3), dtype=np.uint8)
LABELS = np.arange(40) % 4


def load(path, **keys):
    return load_data(parse_data({"kind": "arrays", "path": str(path)} | keys))


def test_the_digits_are_ready_for_the_model():
    data = load_data(parse_data({"kind": "digits"}))
    images = data.train.rows["image"]
    assert data.counts == {"train": 1258, "val": 269, "test": 270}
    assert (images.shape[1:], images.dtype, data.train.transform) == ((1, 8, 8), np.float32, None)
    assert (images.mean(), images.std()) == pytest.approx((0, 1), abs=1e-4)


def test_digits_are_predicted_from_any_form_of_their_pixels(tmp_path):
    options = parse_data({"kind": "digits"})
    schema, pixels = load_data(options).schema, RNG.integers(0, 17, (3, 64))
    header = ",".join([*(f"p{at}" for at in range(64)), "label"])
    np.savetxt(tmp_path / "a.csv", np.c_[pixels, [7, 8, 9]], "%d", ",", header=header, comments="")
    np.savetxt(tmp_path / "b.csv", pixels, "%d", ",")
    expected = read_inputs(pixels.reshape(3, 8, 8), schema, options)[0].rows["image"]
    dicts = [{"image": row} for row in pixels]
    for source in (
        pixels.tolist(),
        torch.tensor(pixels).view(3, 1, 8, 8),
        dicts,
        tmp_path / "a.csv",
        tmp_path / "b.csv",
    ):
        assert np.array_equal(read_inputs(source, schema, options)[0].rows["image"], expected)
    assert np.array_equal(read_inputs(pixels[0], schema, options)[0].rows["image"], expected[:1])
    assert load_split(tmp_path / "a.csv", schema, options).rows["target"].tolist() == [7, 8, 9]
    with pytest.raises(UsageError, match=r"shape \[63\], but the model takes \[1, 8, 8\]"):
        read_inputs(pixels[:, 1:], schema, options)


def test_augmentation_shifts_and_mirrors_by_each_rows_bits_alone():
    image = torch.arange(1, 13, dtype=torch.uint8).view(1, 1, 3, 4)
    bits = torch.randint(2**62, (300,), generator=torch.Generator().manual_seed(0))
    options = AugmentOptions(crop=1, flip=True)
    results = augment(image.expand(300, 1, 3, 4), bits, options)
    padded = torch.nn.functional.pad(image[0], (1, 1, 1, 1))
    crops = [padded[:, top : top + 3, left : left + 4] for top in range(3) for left in range(3)]
    possible = {str(view.tolist()) for crop in crops for view in (crop, crop.flip(2))}
    assert {str(view.tolist()) for view in results} == possible
    assert torch.equal(augment(image, bits[7:8], options), results[7:8])


def test_only_training_rows_are_augmented_and_without_reading_the_device():
    data = load_data(parse_data({"kind": "digits", "augment": {"crop": 1, "flip": True}}))
    assert (data.train.rows["image"].dtype, data.val.transform) == (np.uint8, None)
    batch = {"image": torch.zeros(2, 1, 8, 8, dtype=torch.uint8, device="meta")}
    assert data.train.transform(batch, torch.zeros(2, dtype=torch.int64, device="meta"))["image"].dtype == torch.float32


def test_every_way_of_saving_gives_the_same_images(tmp_path):
    np.savez(tmp_path / "a.npz", x=PIXELS, y=LABELS)
    np.savez_compressed(tmp_path / "b.npz", images=PIXELS.transpose(0, 3, 1, 2), labels=np.eye(4)[LABELS])
    np.save(tmp_path / "x.npy", np.asfortranarray(PIXELS.astype(">f8")))
    np.save(tmp_path / "y.npy", LABELS.astype(str))
    first = load(tmp_path / "a.npz")
    assert first.schema.inputs[0].shape == (3, 6, 5)
    for other in (load(tmp_path / "b.npz"), load(tmp_path / "x.npy", target_path=str(tmp_path / "y.npy"))):
        assert all(np.array_equal(other.test.rows[key], first.test.rows[key]) for key in ("image", "target"))


def test_large_arrays_stay_in_their_file_even_when_pickled(tmp_path, monkeypatch):
    np.savez(tmp_path / "a.npz", x=RNG.normal(size=(100, 500)), y=RNG.normal(size=(100, 2)))
    eager = load(tmp_path / "a.npz")
    monkeypatch.setattr(examples, "SMALL_BYTES", 0)
    pickled = pickle.dumps(load(tmp_path / "a.npz").train)
    assert len(pickled) < (tmp_path / "a.npz").stat().st_size / 10
    assert np.array_equal(pickle.loads(pickled).rows["numbers"][np.array([5, 2])], eager.train.rows["numbers"][[5, 2]])
    assert eager.example()["target"].shape == (2, 2)


def test_arrays_named_for_the_test_are_the_test_split(tmp_path):
    np.savez(tmp_path / "a.npz", x_train=PIXELS[..., 0], y_train=LABELS, x_test=PIXELS[:7, ..., 0], y_test=LABELS[:7])
    for keys in ({}, {"input": "x_train", "target": "y_train"}):
        assert load(tmp_path / "a.npz", **keys).counts == {"train": 34, "val": 6, "test": 7}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"a": PIXELS, "b": LABELS}, "data.input: .*a, b"),
        ({"x": PIXELS, "y": LABELS[1:]}, "40 rows of inputs"),
        ({"x": PIXELS, "y": LABELS.astype(object)}, "pickled"),
        ({"x": PIXELS, "y": np.where(LABELS == 3, np.nan, 0.5)}, "first in row 3"),
    ],
)
def test_unusable_arrays_are_refused(tmp_path, content, message):
    np.savez(tmp_path / "a.npz", **content)
    with pytest.raises(UsageError, match=message):
        load(tmp_path / "a.npz")


def test_targets_without_their_inputs_get_a_note(tmp_path):
    np.savez(tmp_path / "a.npz", x=PIXELS, y=LABELS)
    notes = load(tmp_path / "a.npz", test_target_path=str(tmp_path / "a.npz")).notes
    assert "data.test_target_path is not read, since no data.test_path gives its inputs." in notes


def test_one_hot_booleans_get_a_note_that_they_are_no_classes(tmp_path):
    np.savez(tmp_path / "a.npz", x=PIXELS, y=np.eye(4, dtype=bool)[LABELS])
    data = load_data(replace(parse_data({"kind": "arrays", "path": str(tmp_path / "a.npz")}), loss_kind="default"))
    assert data.schema.target.kind == "multilabel"
    assert any("save it as integers" in note for note in data.notes)
