import contextlib
import tracemalloc

import numpy as np
import pytest

from runner.data.schema import Input, Schema, Target
from runner.datasets.arrays.memory_map import open_arrays, read_columns
from runner.datasets.options import parse_data
from runner.datasets.registry import load_data, load_split, read_inputs
from runner.errors import UsageError

RNG = np.random.default_rng(0)
X, Y, EXTRA = RNG.normal(size=(400, 5)), np.arange(400) % 2, RNG.normal(size=(400, 5))
SAVERS = pytest.mark.parametrize("save", [np.savez, np.savez_compressed])


def options(path):
    return parse_data({"kind": "arrays", "path": str(path)})


def damage(path, name, offset=8000):
    content = bytearray(path.read_bytes())
    content[content.index(f"{name}.npy".encode()) + offset] ^= 1
    path.write_bytes(content)


@SAVERS
def test_members_that_are_not_used_may_be_pickled_or_damaged(tmp_path, save):
    save(path := tmp_path / "a.npz", meta={"by": "me"}, extra=EXTRA, x=X, y=Y)
    damage(path, "extra")
    data = load_data(options(path))
    assert sum(data.counts.values()) == 400
    assert load_split(path, data.schema, options(path)).count_rows() == 400
    assert read_inputs(path, data.schema, options(path))[0].count_rows() == 400


@SAVERS
def test_a_pickled_member_that_is_used_is_named_and_the_advice_works(tmp_path, save):
    labels = np.array(["a", "b"], object)[Y]
    save(path := tmp_path / "a.npz", x=X, y=labels)
    with pytest.raises(UsageError, match=r"array 'y' of .*a\.npz .*pickled.*astype\(str\)"):
        load_data(options(path))
    save(path, x=X, y=labels.astype(str))
    assert load_data(options(path)).schema.target.labels == ("a", "b")


@SAVERS
def test_a_damaged_member_that_is_used_is_an_error_until_it_is_saved_again(tmp_path, save):
    save(path := tmp_path / "a.npz", x=X, y=Y)
    schema = load_data(options(path)).schema
    damage(path, "x")
    for read in (load_split, read_inputs, lambda *_: load_data(options(path))):
        with pytest.raises(UsageError, match=r"array 'x' of .*a\.npz .*damaged.*save the file again"):
            read(path, schema, options(path))
    save(path, x=X, y=Y)
    assert load_data(options(path)).schema == schema


@SAVERS
def test_no_flipped_bit_in_a_header_gives_other_values(tmp_path, save):
    for offset in range(25, 150):
        save(path := tmp_path / "a.npz", x=X)
        damage(path, "x", offset)
        with contextlib.suppress(UsageError):
            assert np.array_equal(open_arrays(path, "FILE")["x"][:], X)


def test_checking_a_member_does_not_load_it(tmp_path):
    np.savez(path := tmp_path / "a.npz", x=np.zeros(4 << 20))
    tracemalloc.start()
    try:
        assert open_arrays(path, "FILE")["x"].shape == (4 << 20,)
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()


def test_a_file_of_columns_keeps_the_other_arrays_that_have_a_value_for_each_row(tmp_path):
    np.savez(path := tmp_path / "a.npz", meta={"by": "me"}, version=3, weight=Y, input=X)
    warnings = []
    assert list(read_columns(path, "FILE", ["input"], warnings)) == ["weight", "input"]
    assert "'meta' is left out" in warnings[0]
    with pytest.raises(UsageError, match=r"'meta'.*pickled"):
        read_columns(path, "FILE", ["input", "meta"], [])


def test_a_model_of_a_users_dataset_reads_only_the_members_that_it_can_use(tmp_path):
    np.savez(path := tmp_path / "a.npz", meta={"by": "me"}, input=X, target=Y)
    custom = parse_data({"kind": "custom", "train": {"_target_": "builtins.list"}})
    schema = Schema((Input("input", "tensor", (5,)),), Target("target", "target", "category", ("0", "1")))
    assert load_split(path, schema, custom).count_rows() == 400
    damage(path, "input")
    with pytest.raises(UsageError, match=r"'input'.*damaged"):
        read_inputs(path, schema, custom)
