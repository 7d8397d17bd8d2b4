import json
import struct
import zlib

import numpy as np
import pytest
import torch
from PIL import Image

import runner
from runner.datasets.arrays import examples
from runner.datasets.images import folder
from runner.datasets.images.bit_depth import full_pixels
from runner.datasets.images.conversion import scale_pixels
from runner.datasets.options import parse_data
from runner.datasets.registry import load_data, read_inputs
from runner.errors import UsageError
from runner.model.stored import export

COUNT, SIDE = 20, 12
LABELS = np.arange(COUNT) % 2
NOISE = np.random.default_rng(0).random((COUNT, SIDE, SIDE))
HALVES = np.broadcast_to(LABELS[:, None, None] == (np.arange(SIDE) < SIDE / 2), NOISE.shape)
SCENES = 0.7 * HALVES + 0.3 * NOISE
"""From 0 to 1: the class says which half is the brighter."""
COUNTS, FULL = (SCENES * 200).astype(np.uint16), (SCENES * 45_000 + 3000).astype(np.uint16)
STARS = (500 + 30 * NOISE).astype(np.uint16)
STARS[:, 4:6, 4:6] = FULL[:, :2, :2] // 4 + 45_000
BYTES, FLOATS = (SCENES * 255).astype(np.uint8), SCENES.astype(np.float32)


def write_tiff(path, pixels, compress=False, planar=False):
    """Pillow writes few of the layouts that it reads."""
    order, (height, width, bands) = ">" if pixels.dtype.byteorder == ">" else "<", np.atleast_3d(pixels).shape
    data = zlib.compress(pixels.tobytes()) if compress else pixels.tobytes()
    tags = {256: width, 257: height, 258: 8 * pixels.itemsize, 259: 8 if compress else 1, 262: 1 + (bands > 1), 273: 8}
    tags |= {277: bands, 279: len(data), 284: 1 + planar, 339: "uif".index(pixels.dtype.kind) + 1}
    entries = b"".join(struct.pack(f"{order}HHIHH", tag, 3, 1, value, 0) for tag, value in tags.items())
    header = (b"MM" if order == ">" else b"II") + struct.pack(f"{order}HI", 42, 8 + len(data))
    path.write_bytes(header + data + struct.pack(f"{order}H", len(tags)) + entries + bytes(4))


def write_png(path, pixels):
    height, width, bands = np.atleast_3d(pixels).shape
    header = struct.pack(">IIBBBBB", width, height, 8 * pixels.itemsize, (0, 4, 2, 6)[bands - 1], 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(row.dtype.newbyteorder(">")).tobytes() for row in pixels)
    chunks = (b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND")
    framed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))


def write_pnm(path, pixels):
    header = f"P{5 if pixels.ndim == 2 else 6} {pixels.shape[1]} {pixels.shape[0]} 65535\n"
    path.write_bytes(header.encode() + pixels.astype(">u2").tobytes())


def save(root, images, suffix=".tif", **layout):
    paths = [root / "ab"[row % 2] / f"{row:02}{suffix}" for row in range(len(images))]
    for path, pixels in zip(paths, images, strict=True):
        path.parent.mkdir(parents=True, exist_ok=True)
        {".tif": write_tiff, ".png": write_png}.get(suffix, write_pnm)(path, pixels, **layout)
    return paths


def options(root, **keys):
    return parse_data({"kind": "images", "path": str(root), **keys})


def model_input(source, schema, data):
    split = read_inputs(source, schema, data)[0]
    batch = {key: torch.as_tensor(column[np.arange(split.count_rows())]) for key, column in split.rows.items()}
    return (split.transform(batch, torch.zeros(0)) if split.transform else batch)["image"].numpy()


def assert_shows(inputs, scenes=SCENES, where=...):
    """The inputs follow the scenes closely, and are large enough to learn from."""
    inputs, scenes = inputs[:, 0][where].ravel(), scenes[where].ravel()
    assert np.corrcoef(inputs, scenes)[0, 1] > 0.99
    assert inputs.std() > 0.1
    assert len(np.unique(inputs)) > 70


def with_pixels(images, value, where):
    images = images.copy()
    images[where] = value
    return images


@pytest.mark.parametrize(
    ("images", "suffix"),
    [
        *(((SCENES * scale + low).astype(dtype), ".tif") for dtype, scale, low in [
            ("f4", 1, 0), ("f4", 1e-30, 0), ("f4", 1e35, 0), (">f4", 50, -80), ("i1", 250, -125), ("i2", 3000, -1000),
            (">i2", 64_000, -32_000), ("i4", 200, 2e9), ("u4", 4e9, 0), (">u2", 1023, 0),
        ]),
        *(((SCENES * scale + low).astype("u2"), ".png") for scale, low in [(4095, 0), (16_383, 0), (200, 40_000)]),
        (COUNTS, ".png"),
        (COUNTS, ".pgm"),
        (np.stack([COUNTS] * 3, -1), ".png"),
    ],
)  # fmt: skip
def test_images_of_any_depth_keep_their_content(tmp_path, caplog, images, suffix):
    paths, data = save(tmp_path, images, suffix), load_data(options(tmp_path))
    assert_shows(inputs := model_input(paths, data.schema, options(tmp_path)))
    with Image.open(paths[0]) as image:
        for source in ([image], list(images[:2]), images[:2]):
            assert np.allclose(model_input(source, data.schema, options(tmp_path))[0], inputs[0], atol=1e-5)
    assert "full depth" in data.notes[0]
    assert not caplog.text


@pytest.mark.parametrize(
    ("images", "value", "where"),
    [
        (COUNTS, 65_535, np.s_[:, 3, 3:5]),
        (COUNTS, [65_535, 40_000], np.s_[:, 3, 3:5]),
        (COUNTS, 65_535, np.s_[:, :2]),
        (COUNTS + 30_000, 0, np.s_[:, :2]),
        (COUNTS, FULL[4], np.s_[4]),
        (FLOATS, 1e30 * FLOATS[4], np.s_[4]),
        (FLOATS, -3.4e38, np.s_[:, 0]),
        (FLOATS, [np.nan, np.inf, -np.inf], np.s_[:, 0, :3]),
    ],
)
def test_extreme_pixels_and_images_do_not_hide_the_rest(tmp_path, images, value, where):
    paths = save(tmp_path, with_pixels(images, value, where))
    inputs = model_input(paths, load_data(options(tmp_path)).schema, options(tmp_path))
    assert np.isfinite(inputs).all()
    assert_shows(inputs, where=with_pixels(np.ones(SCENES.shape, bool), False, where))


def test_brightness_is_kept_between_images(tmp_path, caplog):
    scenes = np.linspace(0, 1, COUNT)[:, None, None] + NOISE / 100
    paths = save(tmp_path, (scenes * 4000).astype(np.uint16))
    assert_shows(model_input(paths, load_data(options(tmp_path)).schema, options(tmp_path)), scenes)
    assert not caplog.text


def test_a_folder_may_mix_depths(tmp_path, caplog):
    paths = save(tmp_path, [(BYTES, COUNTS * 16, FLOATS)[row % 3][row] for row in range(COUNT)])
    assert_shows(model_input(paths, load_data(options(tmp_path)).schema, options(tmp_path)))
    assert not caplog.text


def test_files_of_one_depth_may_mix_small_and_large_counts(tmp_path, caplog):
    is_small = np.arange(COUNT) % 4 < 2
    paths = save(tmp_path, np.where(is_small[:, None, None], COUNTS, FULL))
    inputs = model_input(paths, load_data(options(tmp_path)).schema, options(tmp_path))
    for rows in (is_small, ~is_small):
        assert inputs[rows, 0][HALVES[rows]].mean() - inputs[rows, 0][~HALVES[rows]].mean() > 0.3
    assert not caplog.text


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize(("dtype", "bands"), [("<u2", 3), (">u2", 3), (">i2", 1), (">i4", 1), (">f4", 1), ("<f4", 1)])
def test_tiffs_are_decoded_exactly(tmp_path, dtype, bands, compress):
    pixels = (NOISE[:bands].T * 30_000 - 9000 * (dtype[1] != "u")).astype(dtype)
    write_tiff(tmp_path / "a.tif", pixels, compress)
    with Image.open(tmp_path / "a.tif") as image:
        assert np.array_equal(full_pixels(image), pixels)


@pytest.mark.parametrize("bands", [[0, 1, 2], [0, 1, 2, 3], [0, 0, 0, 1]])
def test_colour_pngs_are_decoded_exactly(tmp_path, bands):
    write_png(tmp_path / "a.png", FULL[sorted(set(bands))].T)
    with Image.open(tmp_path / "a.png") as image:
        assert np.array_equal(full_pixels(image), FULL[bands].T)


def test_colours_that_pillow_cuts_get_a_warning_whose_advice_works(tmp_path, caplog):
    images = np.stack([COUNTS] * 3, -1)
    save(tmp_path / "ppm", images, ".ppm")
    load_data(options(tmp_path / "ppm"))
    assert "only 8 bits in this format. Save it as a 16-bit PNG" in caplog.text
    paths = save(tmp_path / "png", images, ".png")
    assert_shows(model_input(paths, load_data(options(tmp_path / "png")).schema, options(tmp_path)))


def test_tiffs_that_pillow_cannot_open_are_read_as_arrays(tmp_path):
    save(tmp_path, images := np.stack([SCENES] * 3, -1))
    with pytest.raises(UsageError, match=r"\.npy file, for data=arrays"):
        load_data(options(tmp_path))
    np.save(tmp_path / "x.npy", images)
    np.save(tmp_path / "y.npy", LABELS)
    data = parse_data({"kind": "arrays", "path": str(tmp_path / "x.npy"), "target_path": str(tmp_path / "y.npy")})
    assert_shows(model_input(images, load_data(data).schema, data))


@pytest.mark.parametrize(
    ("images", "expected"),
    [
        (FULL, FULL >> 8),
        (np.stack([FULL] * 3, -1), FULL >> 8),
        (FULL * (NOISE > 0.98), (FULL >> 8) * (NOISE > 0.98)),
        (np.pad(STARS, [(0, 0), (0, 20), (0, 20)], "edge"), np.pad(STARS, [(0, 0), (0, 20), (0, 20)], "edge") >> 8),
        ((BYTES // 8).astype(np.uint16) * 257, BYTES // 8),
        (FLOATS * 250, (FLOATS * 250).astype(np.uint8)),
    ],
)
def test_images_that_eight_bits_hold_are_read_as_8_bit_files_are(tmp_path, caplog, images, expected):
    paths = save(tmp_path / "deep", images)
    expected = np.stack([expected] * 3, -1) if images.ndim == 4 else expected
    plain = save(tmp_path / "plain", expected.astype(np.uint8))
    schema = load_data(data := options(tmp_path / "deep")).schema
    assert schema == load_data(options(tmp_path / "plain")).schema
    assert list(schema.columns[0].state) == ["shape", "mean", "std"]
    for source in [paths, images, list(images)] if images.dtype == np.uint16 else [paths]:
        assert np.array_equal(model_input(source, schema, data), model_input(plain, schema, data))
    assert not caplog.text


def test_a_fill_value_that_leaves_the_rest_coarse_gets_a_note_whose_advice_works(tmp_path):
    save(tmp_path, with_pixels(COUNTS * 20, 65_535, np.s_[:, :2]))
    assert "If those areas hold a fill value, replace it" in load_data(options(tmp_path)).notes[0]
    paths = save(tmp_path, with_pixels(COUNTS * 20, 100, np.s_[:, :2]))
    assert_shows(model_input(paths, load_data(options(tmp_path)).schema, options(tmp_path)), where=np.s_[:, 2:])


def test_a_float_mask_keeps_its_thin_lines_when_it_is_shrunk(tmp_path):
    paths = save(tmp_path, with_pixels(np.zeros_like(FLOATS), 1, np.s_[1::2, 2]))
    inputs = model_input(paths, load_data(data := options(tmp_path, size=3)).schema, data)
    assert inputs[1].max() - inputs[0].max() > 1


def test_only_the_training_images_are_fitted_and_large_folders_are_read_alike(tmp_path, monkeypatch):
    paths = save(tmp_path / "train", FLOATS)
    save(tmp_path / "test", FLOATS[:4])
    schema = load_data(data := options(tmp_path, size=8)).schema
    small = model_input(paths, schema, data)
    save(tmp_path / "test", FLOATS[:4] * 2)
    monkeypatch.setattr(examples, "SMALL_BYTES", 0)
    assert load_data(data).schema == schema
    assert np.array_equal(model_input(paths, schema, data), small)


@pytest.mark.parametrize(
    ("trained", "new"),
    [(COUNTS, FULL), (COUNTS * 16, FLOATS), (COUNTS, BYTES), (BYTES, COUNTS * 16), (BYTES, FLOATS), (FULL, COUNTS)],
)
def test_new_images_in_other_units_get_a_warning_until_they_are_converted(tmp_path, caplog, trained, new):
    save(tmp_path / "old", trained)
    schema = load_data(data := options(tmp_path / "old")).schema
    for source in (save(tmp_path / "new", new[:3]), *[new[:3]] * (trained is not FULL)):
        caplog.clear()
        model_input(source, schema, data)
        assert caplog.text.count("Give it the depth and the units of the training images") == 1
    caplog.clear()
    converted = (new * (float(trained.max()) / new.max())).astype(trained.dtype)
    assert (
        np.corrcoef(model_input(save(tmp_path / "new", converted), schema, data).ravel(), SCENES.ravel())[0, 1] > 0.99
    )
    assert not caplog.text


def test_a_tiff_that_pillow_garbles_is_read_in_full_or_gets_a_warning_whose_advice_works(tmp_path, caplog):
    paths = save(tmp_path, images := (FLOATS * 250).astype(">f4"), compress=True)
    assert_shows(model_input(paths, load_data(data := options(tmp_path)).schema, data))
    save(tmp_path, images)
    assert_shows(model_input(paths, schema := load_data(data).schema, data))
    assert not caplog.text
    inputs = model_input(save(tmp_path, images, compress=True), schema, data)
    with Image.open(paths[0]) as image:
        is_garbled = not np.array_equal(np.asarray(image), images[0])  # Pillow 13.1 reads it correctly.
    if is_garbled:
        assert "Save it uncompressed" in caplog.text
    else:
        assert not caplog.text
        assert np.array_equal(inputs, model_input(save(tmp_path, images), schema, data))


def test_a_stored_conversion_keeps_its_meaning():
    ranges = {"float": {"zero": 10, "one": 20, "low": 10, "high": 30, "contrast": 5}}
    pixels = np.array([10, 12.5, 20, 30, 0, 1e30, np.nan, np.inf])
    expected = [0, 0.25, 1, 1.7218177, -0.7218177, 8.600902, 0, 1.7218177]
    assert scale_pixels(pixels, ranges).tolist() == pytest.approx(expected)


def table_options(root, paths):
    (root / "t.csv").write_text("image,y\n" + "".join(f"{path},{path.parent.name}\n" for path in paths))
    return parse_data({"kind": "table", "path": str(root / "t.csv"), "target": "y"})


@pytest.mark.parametrize("kind", ["images", "table"])
def test_fine_tuning_keeps_a_conversion_that_suits_and_else_fits_one(tmp_path, kind):
    def load(name, images, inherit=None):
        paths = save(tmp_path / name, images)
        data = options(tmp_path / name) if kind == "images" else table_options(tmp_path / name, paths)
        fitted = load_data(data, inherit=inherit)
        assert_shows(model_input(paths if kind == "images" else data.path, fitted.schema, data), SCENES[: len(paths)])
        return fitted.schema.columns, any("fitted anew" in note for note in fitted.notes), fitted.schema

    columns, _, parent = load("parent", COUNTS)
    assert load("alike", COUNTS[:16] + 5, parent)[:2] == (columns, False)
    assert load("floats", FLOATS, parent)[1]
    _, is_refitted, plain = load("bytes", BYTES, parent)
    assert is_refitted
    assert load("floats", FLOATS, plain)[1]


@pytest.mark.parametrize(
    ("images", "is_converted"),
    [
        (COUNTS, False),
        (COUNTS.astype(np.int16) - 1000, False),
        (FLOATS * 1e-12, False),
        (SCENES + 1e9, True),
        (SCENES * 1e300, True),
        (SCENES * 1e-50, True),
        (with_pixels(COUNTS, 65_535, np.s_[:, 0, 0]), True),
        (with_pixels(FLOATS, -9999, np.s_[:, 0]), True),
    ],
)
def test_arrays_keep_their_content(tmp_path, caplog, images, is_converted):
    np.savez(tmp_path / "a.npz", x=images, y=LABELS)
    fitted = load_data(data := parse_data({"kind": "arrays", "path": str(tmp_path / "a.npz")}))
    assert_shows(model_input(images, fitted.schema, data), where=np.s_[:, 1:])
    assert ("conversion" in fitted.schema.columns[0].state) == is_converted
    assert any("by a logarithm" in note for note in fitted.notes) == is_converted
    assert not fitted.warnings
    assert not caplog.text


def load_arrays(path, images, inherit=None):
    np.savez(path, x=images, y=LABELS)
    return load_data(parse_data({"kind": "arrays", "path": str(path)}), inherit=inherit)


@pytest.mark.parametrize(
    "images",
    [
        np.tan(np.pi * (NOISE - 0.5)),
        NOISE**-1.5,
        np.exp(-2000 * NOISE),
        (NOISE > 0.99) + 1e-16 * NOISE,
        with_pixels(NOISE, 300 * NOISE[3], 3),
        np.stack([NOISE, np.full(NOISE.shape, 1e4)], 1),
        (NOISE + 1e6).astype(np.float32),
    ],
)
def test_sparse_and_heavy_tailed_arrays_are_only_standardized(tmp_path, images):
    fitted = load_arrays(tmp_path / "a.npz", images)
    assert list(fitted.schema.columns[0].state) == ["shape", "mean", "std"]
    assert not fitted.warnings


def test_fine_tuning_on_arrays_in_other_units_gets_a_warning(tmp_path):
    parent = load_arrays(tmp_path / "a.npz", BYTES).schema
    [warning] = load_arrays(tmp_path / "b.npz", FLOATS, parent).warnings
    assert "Give it the depth and the units of the training images" in warning
    assert not load_arrays(tmp_path / "c.npz", FLOATS * 255, parent).warnings


def test_a_run_without_a_conversion_keeps_its_own_and_warns_and_a_restart_learns(tmp_path, caplog, monkeypatch):
    paths = save(tmp_path / "data", FLOATS)
    command = ["data=images", f"data.path={tmp_path / 'data'}", f"run.root={tmp_path / 'runs'}", "train.epochs=8"]
    with monkeypatch.context() as patch:
        patch.setattr(folder, "ranges_for_files", lambda *_: None)  # as in release 1
        patch.setattr("runner.datasets.cache._entries", [])
        runner.run(command)
    [run] = (tmp_path / "runs").glob("*-*")
    caplog.clear()
    assert len({json.dumps(row) for row in runner.load(run).predict(paths)}) == 1
    assert "nearly blank" in caplog.text
    assert "run.resume=restart" in caplog.text

    caplog.clear()
    runner.run([*command, "run.resume=restart"])
    assert [json.loads((run / name).read_text())["format"] for name in ("model.json", "result.json")] == [4, 4]
    export(run, tmp_path / "model.safetensors")
    predictions = runner.load(tmp_path / "model.safetensors").predict(paths)
    assert [row["prediction"] for row in predictions] == ["a", "b"] * (COUNT // 2)
    assert "nearly blank" not in caplog.text
