import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from runner.errors import UsageError
from runner.spec.initializers import FUNCTIONS, Assign
from runner.spec.network import NetworkSpec

NAMES = "float16 bfloat16 float32 float64 uint8 uint16 uint32 uint64 int8 int16 int32 int64 bool complex64"


def assign(**param):
    return {"init_func": "assign", "param": param}


def linear(**initializer):
    return NetworkSpec.from_dict([{"layer": "Linear", "in_features": 2, "out_features": 1, "initializer": initializer}])


def test_assigned_weights_give_the_published_output():
    assert linear(weight=assign(value=[2, 2]), bias=assign(value=[2])).build()(torch.ones(2)).item() == 6


@pytest.mark.parametrize("dtype", [getattr(torch, name) for name in NAMES.split()])
def test_a_parameter_keeps_its_dtype_whatever_the_source(dtype):
    sources = [1, 0], (True, False), np.array([1.0, 0], ">f8"), np.array([0, 1])[::-1], torch.tensor([1, 0]).bfloat16()
    for value in sources:
        parameter = nn.Parameter(torch.zeros(1, 2, dtype=dtype), requires_grad=False)
        Assign(value)(parameter)
        assert (parameter.dtype, parameter.tolist()) == (dtype, [[1, 0]])


@pytest.mark.parametrize(
    ("value", "dtype"),
    [([0.1, 1e300], torch.float64), ([2**63 - 1, -(2**63)], torch.int64), ([2**64 - 1, 1], torch.uint64)],
)
def test_wide_values_keep_every_digit(value, dtype):
    assert Assign(value)(torch.zeros(2, dtype=dtype)).tolist() == value


@pytest.mark.parametrize("source", [np.ones(2, np.float32), torch.ones(2)])
def test_the_source_is_copied(source):
    initializer, parameter = Assign(source), torch.zeros(2)
    source[0] = 5
    initializer(parameter).add_(1)
    assert initializer(torch.zeros(2)).tolist() == [1, 1]


@pytest.mark.parametrize("value", [None, 3, 2.5, "12", {"a": 1}, {1}, range(2)])
def test_a_value_that_is_no_array_is_a_type_error(value):
    with pytest.raises(TypeError, match="Assign takes an array"):
        Assign(value)


@pytest.mark.parametrize(
    ("value", "dtype", "message"),
    [
        (["1", "2"], torch.float32, "strings or objects"),
        ([None, 1], torch.float32, "strings or objects"),
        ([[1], [1, 2]], torch.float32, "not a regular array"),
        ([1j, 1], torch.float32, "complex"),
        ([1, 2, 3], torch.float32, r"shape \[3\], but the parameter has shape \[2\]"),
        ([1e6, 1], torch.float16, "do not fit float16"),
        ([1.5, 1], torch.int32, "does not fit int32"),
        ([float("nan"), 1], torch.int32, "does not fit int32"),
        ([2.0**63, 1], torch.int64, "does not fit int64"),
        ([-1, 1], torch.uint8, "from 0 to 255"),
        ([2, 1], torch.bool, "from 0 to 1"),
        (np.broadcast_to(0.0, 2**30 + 1), torch.float32, "in a file"),
        ([[0] * 2**15] * 2**16, torch.float32, "in a file"),
    ],
)
def test_a_value_that_does_not_fit_is_refused(value, dtype, message):
    with pytest.raises(ValueError, match=message):
        Assign(value)(torch.zeros(2, dtype=dtype))


def test_a_transposed_matrix_is_refused():
    with pytest.raises(ValueError, match="shape"):
        Assign(np.ones((2, 3)))(torch.zeros(3, 2))


@pytest.fixture
def files(tmp_path):
    np.save(tmp_path / "w.npy", [3, 4])
    np.savez(tmp_path / "w.npz", weight=[3, 4], bias=[0])
    save_file({"weight": torch.tensor([3, 4]).bfloat16()}, tmp_path / "w.safetensors")
    np.save(tmp_path / "pickled.npy", np.array([{}, {}]))
    (tmp_path / "cut.safetensors").write_bytes(b"abc")
    return tmp_path


@pytest.mark.parametrize(("name", "key"), [("w.npy", None), ("w.npz", "weight"), ("w.safetensors", None)])
def test_a_file_is_read_and_is_not_needed_to_resume(files, name, key):
    spec = linear(weight=assign(file=files / name, key=key))
    assert spec.files() == [str(files / name)]
    assert spec.build()[0].weight.tolist() == [[3, 4]]
    (files / name).unlink()
    assert spec.build(initialize=False)[0].weight.shape == (1, 2)


@pytest.mark.parametrize(
    ("name", "key", "message"),
    [
        ("w.npz", None, "a key is needed"),
        ("w.npz", "wieght", "Did you mean 'weight'"),
        ("w.pt", None, "is not a .npy"),
        ("gone.npy", None, "cannot be read"),
        ("pickled.npy", None, "cannot be read"),
        ("cut.safetensors", None, "cannot be read"),
    ],
)
def test_a_bad_file_is_reported_with_its_layer(files, name, key, message):
    with pytest.raises(UsageError, match=rf"layers\[0\]\.initializer\.weight.*{message}"):
        linear(weight=assign(file=files / name, key=key)).build()


@pytest.mark.parametrize("name", FUNCTIONS)
def test_each_function_is_torchs(name):
    param = {"constant": {"val": 2}, "sparse": {"sparsity": 0.5}, "uniform": {"a": -1, "b": 0}}.get(name, {})
    layer, sizes = ("Conv1d", {"in_channels": 3, "out_channels": 4, "kernel_size": 3})
    if name != "dirac":
        layer, sizes = "Linear", {"in_features": 3, "out_features": 4}
    initializer = {"weight": {"init_func": name, "param": param, "init_type": "weight"}}
    torch.manual_seed(0)
    built = NetworkSpec.from_dict([{"layer": layer, **sizes, "initializer": initializer}]).build()
    torch.manual_seed(0)
    assert torch.equal(built[0].weight, getattr(nn.init, f"{name}_")(getattr(nn, layer)(**sizes).weight, **param))


def test_a_blocks_initializer_skips_norms_and_is_overridden_by_a_layers_own():
    layers = [
        {"layer": "LSTMCell", "input_size": 2, "hidden_size": 2},
        {"layer": "LayerNorm", "normalized_shape": 2},
        {"layer": "Linear", "in_features": 2, "out_features": 2, "initializer": {"weight": "eye"}},
    ]
    network = NetworkSpec.from_dict({"layers": layers, "initializer": {"weight": "zeros", "bias": "ones"}}).build()
    assert (network[0].weight_hh.sum(), network[0].bias_ih.sum()) == (0, 8)
    assert network[1].weight.tolist() == [1, 1]
    assert network[2].weight.tolist() == [[1, 0], [0, 1]]


def test_an_initializer_without_effect_gets_a_warning(caplog):
    NetworkSpec.from_dict([{"layer": "ReLU", "initializer": {"weight": "zeros"}}]).build()
    assert "model.layers[0].initializer.weight has no effect" in caplog.text


@pytest.mark.parametrize(
    ("initializer", "message"),
    [
        ({"weight": "xavier_unifrom"}, "Did you mean 'xavier_uniform'"),
        ({"wieght": "zeros"}, "Did you mean 'weight'"),
        ({"weight": {"init_func": "normal", "param": {"sd": 1}}}, r"weight\.param\.sd"),
        ({"weight": {"init_func": "normal", "std": 1}}, "go under param"),
        ({"weight": "constant"}, r"param\.val"),
        ({"weight": "assign"}, "a value or a file"),
        ({"bias": "xavier_normal"}, r"initializer\.bias \(xavier_normal\)"),
    ],
)
def test_a_mistaken_initializer_gives_its_key(initializer, message):
    with pytest.raises(UsageError, match=message):
        linear(**initializer).build()


def test_a_function_that_needs_a_matrix_passes_over_a_normalization_layer(caplog):
    initializer = {"weight": {"init_func": "xavier_normal_", "param": {"gain": 100}}}
    layers = [{"layer": "Linear", "in_features": 4, "out_features": 4}, {"layer": "BatchNorm1d", "num_features": 4}]
    network = NetworkSpec.from_dict([layer | {"initializer": initializer} for layer in layers]).build()
    linear, _, norm, _ = network.parameters()
    assert linear.std() > 10
    assert norm.eq(1).all()
    assert "xavier_normal needs a matrix, and BatchNorm1d has none" in caplog.text
