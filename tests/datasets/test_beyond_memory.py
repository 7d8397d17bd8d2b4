"""Data too large to hold is trained on from its files."""

import os
import tracemalloc

import numpy as np
import pytest

import runner

ROWS, SHAPE = 1500, (3, 256, 256)
"""295 MB of pixels, which is more than the loader would copy into memory."""


@pytest.fixture
def arrays(project):
    np.lib.format.open_memmap("x.npy", "w+", np.uint8, (ROWS, *SHAPE))
    np.save("y.npy", np.arange(ROWS) % 2)
    return ["data=arrays", "data.path=x.npy", "data.target_path=y.npy"]


@pytest.fixture
def images(project):
    pillow = pytest.importorskip("PIL.Image")
    for label in ("black", "white"):
        os.makedirs(f"images/{label}")
        pillow.new("RGB", SHAPE[1:], label).save(f"{label}.png")
        for row in range(ROWS // 2):
            os.link(f"{label}.png", f"images/{label}/{row}.png")
    return ["data=images", "data.path=images", f"data.size={SHAPE[1]}"]


@pytest.mark.parametrize("source", ["arrays", "images"])
def test_a_run_holds_a_small_part_of_its_data(request, source):
    job = ["model.width=2", "train.max_steps=2", "train.batch_size=4", "data.split.val=0.002", "data.split.test=0.002"]
    runner.run(job)  # so that imports are not traced
    placements = []
    tracemalloc.start()  # It sees NumPy's memory. The placement tells of torch's.
    try:
        watch = [lambda run: placements.append(run.loader.placement)]
        result = runner.run([*request.getfixturevalue(source), *job], callbacks=watch)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (result["status"], sum(result["rows"].values()), placements) == ("finished", ROWS, ["host"] * 2)
    assert peak < ROWS * np.prod(SHAPE) / 4
