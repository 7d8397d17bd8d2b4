import enum
import json
import random
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from omegaconf import OmegaConf
from safetensors.torch import load

from runner.errors import UsageError
from runner.state.checkpoints import Checkpoints
from runner.state.codec import decode, encode
from runner.state.tensor_file import serialize

DTYPES = {dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype) and ".q" not in str(dtype)}


def round_trip(state):
    tree, tensors = encode(state)
    return decode(json.loads(json.dumps(tree, allow_nan=False)), load(b"".join(serialize(tensors))))


def describe(value):
    """Something that compares equal only for the same types and bits."""
    if isinstance(value, torch.Tensor):
        return value.dtype, value.shape, value.contiguous().flatten().view(torch.uint8).tolist()
    if isinstance(value, np.ndarray | np.generic):
        return type(value), value.dtype, value.shape, value.tobytes()
    if isinstance(value, dict):
        return type(value), [describe(item) for item in value.items()]
    if isinstance(value, set | frozenset):
        return type(value), sorted(map(repr, value))
    if isinstance(value, list | tuple | deque):
        return type(value), getattr(value, "maxlen", None), [describe(item) for item in value]
    return type(value), repr(value)


keys = st.recursive(st.integers() | st.text(max_size=3) | st.booleans() | st.none(), st.tuples, max_leaves=3)
array_types = st.sampled_from(["?", "i1", ">i4", "u8", "f2", "f8", "c16", "S3", "U2", "M8[s]", "i4,f8"])
leaves = st.one_of(
    keys,
    st.floats(),
    st.binary(max_size=5),
    arrays.arrays(array_types, arrays.array_shapes(min_dims=0, min_side=0, max_side=3)),
    st.lists(st.floats(width=32), max_size=4).map(torch.tensor),
    st.sets(keys, max_size=3),
)
states = st.recursive(
    leaves,
    lambda inner: st.one_of(
        st.lists(inner, max_size=3),
        st.tuples(inner, inner),
        st.lists(inner, max_size=3).map(lambda items: deque(items, 5)),
        st.dictionaries(keys, inner, max_size=3),
        st.dictionaries(keys, inner, max_size=3).map(OrderedDict),
    ),
    max_leaves=8,
)


@given(states)
def test_any_nested_state_round_trips(state):
    assert describe(round_trip(state)) == describe(state)


def test_awkward_values_round_trip_through_the_disk(tmp_path):
    frozen = np.arange(3.0)
    frozen.flags.writeable = False
    state = {
        "floats": [float("nan"), float("inf"), -float("inf"), -0.0, 5e-324, 1.0],
        "ints": [2**53 + 1, -(2**200), True, 1],
        "text": ["é", chr(0xD83D) + chr(0xDE00), "\0", ""],
        "looks like a node": {"type": "tensor", "name": "x"},
        chr(0xD800): torch.ones(1),
        "counter": Counter({(1, 2): 3, 4: 0}),
        "kinds": [frozenset({1}), torch.Size([2, 3]), deque([1]), (), b""],
        "scalars": [
            np.float32(1.5),
            np.float64("nan"),
            np.int8(-1),
            np.bool_(True),
            np.str_("a"),
            np.datetime64(1, "D"),
        ],
        "arrays": [frozen, np.arange(6).reshape(2, 3).T, np.arange(4)[::-1], np.array(1), np.zeros((0, 2))],
        "generators": [random.getstate(), np.random.get_state(), np.random.default_rng(1).bit_generator.state],
        "torch generator": torch.get_rng_state(),
    }
    Checkpoints(tmp_path).save(1, state)
    assert describe(Checkpoints(tmp_path).load()[1]) == describe(state)


def test_an_integer_too_long_for_decimal_text_round_trips():
    assert round_trip([10**5000]) == [10**5000]


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_tensors_of_every_dtype_round_trip():
    state = {}
    for dtype in DTYPES:
        full = torch.randint(2, (2, 3 * dtype.itemsize), dtype=torch.uint8).view(dtype)
        state[str(dtype)] = [full, full[0, 0], full[:0]]
    assert describe(round_trip(state)) == describe(state)


def test_views_round_trip():
    grid, waves = torch.arange(12.0).reshape(3, 4), torch.randn(2, 3, dtype=torch.complex128)
    state = [grid, grid.T, grid[:, ::2], grid[1], grid[:1, 2], grid[0].expand(2, 4), waves, waves.T, waves.conj()]
    for restored, original in zip(round_trip(state), state, strict=True):
        assert torch.equal(restored, original)


def test_channels_last_tensors_keep_their_layout():
    tensor = torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last)
    restored = round_trip(tensor)
    assert restored.stride() == tensor.stride()
    assert torch.equal(restored, tensor)


def test_tied_weights_are_stored_once_and_layer_versions_survive():
    model = torch.nn.Sequential(torch.nn.Embedding(3, 2), torch.nn.Linear(2, 3), torch.nn.BatchNorm1d(3))
    model[1].weight = model[0].weight
    state = model.state_dict()
    assert len(encode(state)[1]) == len(state) - 1
    restored = round_trip(state)
    assert restored["0.weight"] is restored["1.weight"]
    assert restored._metadata == state._metadata


def test_a_sparse_tensor_round_trips():
    tensor = torch.sparse_coo_tensor([[0, 0, 2]], [1.0, 2.0, 3.0], (4,), check_invariants=True)
    restored = round_trip(tensor)
    assert not restored.is_coalesced()
    assert restored.to_dense().tolist() == [3, 0, 3, 0]


def test_a_config_comes_back_as_plain_data():
    config = OmegaConf.create({"width": 4, "sizes": [1, "${width}"]})
    assert describe(round_trip([config, config.sizes])) == describe([{"width": 4, "sizes": [1, 4]}, [1, 4]])


@pytest.mark.parametrize(
    "value",
    [
        object(),
        len,
        namedtuple("Pair", "a b")(1, 2),
        enum.IntEnum("Colour", "red").red,
        defaultdict(list),
        np.array([None]),
        torch.empty(1, device="meta"),
    ],
)
def test_anything_else_is_refused_with_its_path(value):
    with pytest.raises(UsageError, match=r"state\['callback'\]\[1\] cannot be saved"):
        encode({"callback": [0, value]})


def test_a_state_that_contains_itself_is_refused():
    state = []
    state.append(state)
    with pytest.raises(UsageError, match="contains itself"):
        encode(state)


@pytest.mark.filterwarnings("ignore:Sparse .* tensor support is in beta")
@pytest.mark.parametrize("name", ["csr", "csc", "bsr", "bsc"])
def test_a_compressed_sparse_tensor_is_refused_with_advice(name):
    tensor = torch.eye(4).to_sparse(layout=getattr(torch, f"sparse_{name}"), blocksize=(2, 2) if "b" in name else None)
    with pytest.raises(UsageError, match=rf"'links'.*sparse_{name}.*to_sparse_coo"):
        encode({"links": tensor})
