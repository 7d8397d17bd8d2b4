import copy

import pytest
import torch
from torch import nn

from runner.errors import UsageError
from runner.spec import registry
from runner.spec.network import NetworkSpec
from runner.spec.registry import register_layer

FIRST = {"layer": "Index", "index": 0}


def linear(size, **keys):
    return {"layer": "Linear", "out_features": size, **keys}


def build(layers, *shape, **options):
    return NetworkSpec.from_dict(layers).build({"x": torch.randn(2, *shape)}, **options)


@pytest.fixture(autouse=True)
def empty_registry(monkeypatch):
    monkeypatch.setattr(registry, "REGISTERED", {})


def test_a_chain_has_the_keys_weights_and_output_of_the_same_sequential():
    x = torch.randn(4, 5)
    torch.manual_seed(0)
    network = NetworkSpec.from_dict([linear(8), "BatchNorm1d", "ReLU", "Dropout", "Linear"]).build(
        {"x": x}, out_features=3
    )
    state = torch.get_rng_state()
    torch.manual_seed(0)
    expected = nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(), nn.Linear(8, 3))
    assert torch.equal(state, torch.get_rng_state())
    torch.testing.assert_close(network.state_dict(), expected.state_dict(), rtol=0, atol=0)
    assert all(module.training for module in network.modules())
    assert torch.equal(network.eval()(x), expected.eval()(x))
    assert torch.equal(network({"x": x, "target": None}), expected(x))


@pytest.mark.parametrize(
    ("layers", "shape", "output"),
    [
        ([{"layer": "Conv2d", "out_channels": 4, "kernel_size": [3, 1]}, "BatchNorm2d"], (3, 5, 5), (4, 3, 5)),
        ([{"layer": "ConvTranspose1d", "out_channels": 2, "kernel_size": 2.0}], (3, 5), (2, 6)),
        ([{"layer": "GroupNorm", "num_groups": 2}, "LayerNorm", "RMSNorm", "InstanceNorm1d"], (4, 5), (4, 5)),
        ([{"layer": "LSTM", "hidden_size": 3, "bidirectional": True}, FIRST], (7, 4), (7, 6)),
        ([{"layer": "RNN", "hidden_size": 3, "nonlinearity": "relu"}, FIRST, {"op": "Max", "dim": 1}], (7, 4), (3,)),
        ([{"layer": "GRUCell", "hidden_size": 3}], (4,), (3,)),
        (["AddPositions", {"layer": "MultiheadAttention", "num_heads": 2}, FIRST], (7, 4), (7, 4)),
        ([{"layer": "TransformerEncoderLayer", "nhead": 2, "dim_feedforward": 4}], (7, 4), (7, 4)),
        ([{"layer": "LazyLinear", "out_features": 3}, "LazyBatchNorm1d"], (4,), (3,)),
        ([linear(3, name="h"), {"layer": "Bilinear", "out_features": 6, "inputs": ["x", "h"]}], (4,), (6,)),
        ([linear(3, in_features=None), "Flatten"], (2, 4), (6,)),
        ([{"op": "Reshape", "shape": [-1, 2, 3]}, {"op": "Permute", "dims": [0, 2, 1]}], (6,), (3, 2)),
        ([{"op": "Slice", "dim": 1, "start": 1}, {"op": "Mean", "dim": [2, 3]}], (4, 2, 2), (3,)),
    ],
)
def test_sizes_are_inferred_and_rows_are_independent(layers, shape, output):
    network, x = build(layers, *shape).eval(), torch.randn(5, *shape)
    assert network(x).shape == (5, *output)
    torch.testing.assert_close(network(x)[:1], network(x[:1]))


def test_only_the_last_sized_layer_takes_the_output_size():
    assert build([linear(4), "Linear", "Sigmoid"], 5, out_features=3)[1].out_features == 3
    assert build([linear(1), "Sigmoid"], 5, out_features=2)[0].out_features == 1
    assert build([{"layers": ["Linear"]}, linear(9, when=False)], 5, out_features=3)[0][0].out_features == 3
    with pytest.raises(UsageError, match=r"layers\[0\]\.out_features: Linear needs"):
        build(["Linear", linear(2)], 5, out_features=3)


def test_layers_keep_their_position_when_others_are_left_out():
    layers = [linear(4), {"layer": "BatchNorm1d", "when": False}, {"layer": "Dropout", "name": "drop"}, linear(2)]
    network = build(layers, 3)
    assert list(network.state_dict()) == ["0.weight", "0.bias", "3.weight", "3.bias"]
    assert network.drop.p == 0.5
    rows = [(row.path, row.layer, row.shape, row.parameters) for row in network.summary]
    assert rows == [
        ("0", "Linear", "[batch, 4]", 16),
        ("drop", "Dropout", "[batch, 4]", 0),
        ("3", "Linear", "[batch, 2]", 10),
    ]


def test_each_repeat_has_its_own_weights_and_residual_connection():
    network, x = build([{"layers": [linear(3)], "repeat": 2, "residual": True, "name": "body"}], 3), torch.randn(4, 3)
    first, second = network.body[0][0], network.body[1][0]
    assert not torch.equal(first.weight, second.weight)
    middle = x + first(x)
    assert torch.equal(network(x), middle + second(middle))


def test_no_repeats_and_no_layers_pass_the_input_on():
    x = torch.randn(2, 3)
    assert build([{"layers": [linear(9)], "repeat": 0}], 3)(x) is x
    assert build([], 3)({"x": x}) is x


def test_a_whole_network_can_be_a_block():
    x = torch.tensor([[-1.0, 2.0]])
    assert build({"layers": ["ReLU"], "repeat": 2, "residual": True}, 2)(x).tolist() == [[-1, 8]]


def test_an_activation_in_place_does_not_overwrite_a_skip_connection():
    network = build([{"layers": [{"layer": "ReLU", "inplace": True}], "residual": True}], 2)
    assert network(torch.tensor([[-1.0, 2.0]])).tolist() == [[-1, 4]]


@pytest.fixture
def branched():
    words = [
        {"layer": "Embedding", "embedding_dim": 4, "name": "vectors"},
        {"layer": "MaskedMean", "inputs": ["vectors", "the text.${x}"]},
    ]
    layers = [
        {"layers": words, "inputs": ["the text.${x}"], "name": "words"},
        linear(4, inputs=["words", "age"], name="hidden"),
        {"layers": [linear(4), {"op": "Multiply", "inputs": ["hidden", "words"]}], "repeat": 2, "residual": True},
        "Linear",
    ]
    batch = {"unused": torch.randn(3, 9), "age": torch.randn(3), "the text.${x}": torch.tensor([[3, 1, 0]] * 3)}
    return NetworkSpec.from_dict(layers).build(batch, out_features=2, sizes={"the text.${x}": 6}), batch


def test_layers_read_fields_and_earlier_layers_from_any_depth(branched):
    network, batch = branched
    assert network.reads == ("the text.${x}", "age")
    assert network.words.vectors.num_embeddings == 6
    words = network.words.vectors.weight[[3, 1]].mean(0).expand(3, 4)
    hidden = network.hidden(torch.cat([words, batch["age"][:, None]], 1))
    expected = network[3](hidden + 2 * hidden * words)
    torch.testing.assert_close(network({key: batch[key] for key in network.reads}), expected)
    torch.testing.assert_close(copy.deepcopy(network)(batch), expected)
    with pytest.raises(UsageError, match="Pass a mapping"):
        network(batch["age"])


def test_a_branched_network_compiles_to_one_graph(branched):
    network, batch = branched
    assert torch.equal(torch.compile(network, backend="eager", fullgraph=True)(batch), network(batch))


def test_images_are_joined_along_their_channels():
    convolution = {"layer": "Conv2d", "out_channels": 2, "kernel_size": 1}
    network = build([convolution | {"name": "a"}, convolution | {"inputs": ["x", "a"]}], 3, 4, 4)
    assert network[1].in_channels == 5


def test_a_layer_can_be_an_argument_with_its_own_initializer():
    inner = {"layer": "TransformerEncoderLayer", "nhead": 2, "dim_feedforward": 4, "initializer": {"bias": "ones"}}
    encoder = {"layer": "TransformerEncoder", "encoder_layer": inner, "num_layers": 2, "norm": {"layer": "LayerNorm"}}
    built = build([encoder], 5, 6)[0]
    assert built.norm.normalized_shape == (6,)
    assert built.layers[1].self_attn.batch_first
    assert built.layers[1].linear1.bias.tolist() == [1] * 4
    assert build([encoder | {"norm": {"layer": "LayerNorm", "when": False}}], 5, 6)[0].norm is None


def test_without_examples_it_builds_when_all_sizes_are_given():
    network = NetworkSpec.from_dict([linear(2, in_features=3), "ReLU"]).build()
    assert network(torch.ones(4, 3)).shape == (4, 2)
    with pytest.raises(UsageError, match=r"layers\[0\]\.in_features"):
        NetworkSpec.from_dict([linear(2)]).build()


class Counting(nn.Module):
    def __init__(self, in_features, name="", residual=False):
        super().__init__()
        self.given = in_features, name, residual
        self.register_buffer("calls", torch.zeros(()))
        self.frozen = nn.Dropout().eval()

    def forward(self, x, gate=None):
        self.calls += 1
        return x if gate is None else x * gate


def test_a_users_layer_gets_its_size_and_keeps_no_trace_of_the_examples():
    register_layer(Counting)
    network = build([{"layer": "Counting", "residual": True, "arguments": {"name": "a"}, "inputs": ["x", "x"]}], 3)
    assert network[0].given == (3, "a", True)
    assert network[0].calls == 0
    assert network[0].training
    assert not network[0].frozen.training
    assert network(torch.full((1, 3), 3.0)).tolist() == [[9, 9, 9]]


def test_a_layer_is_registered_in_three_ways_and_never_over_a_built_in_one():
    assert register_layer("One")(Counting) is register_layer("Two", Counting) is register_layer(Counting) is Counting
    assert [type(layer) for layer in build(["One", "Two", "Counting"], 3)] == [Counting] * 3
    with pytest.raises(UsageError, match="built-in"):
        register_layer("Linear", Counting)


def test_a_target_is_imported_only_by_build(tmp_path, monkeypatch):
    spec = NetworkSpec.from_dict([{"_target_": "spec_test_heads.head"}])
    (tmp_path / "spec_test_heads.py").write_text(
        "import torch\ndef head(in_features, out_features):\n    return torch.nn.Linear(in_features, out_features)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    assert spec.build({"x": torch.ones(2, 5)}, out_features=3)[0].weight.shape == (3, 5)


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        (
            [linear(128), linear(2, in_features=64)],
            "model.layers[1] (Linear) takes 64 features, but layer 0 gives [batch, 128]. Leave in_features out to",
        ),
        ([{"layers": ["ReLU", linear(2, in_features=1)]}], "model.layers[0].layers[1] (Linear) takes 1 features"),
        ([{"layer": "LSTM", "hidden_size": 2}], "(LSTM) takes [batch, length, features], but field 'x' gives"),
        ([{"layer": "Conv1d", "out_channels": 2, "kernel_size": 1}], "takes [batch, channels, length]"),
        ([{"layer": "LSTMCell", "hidden_size": 2}, linear(2)], "{layer: Index, index: 0}"),
        ([{"layer": "LSTMCell", "hidden_size": 2}], "must end in one tensor"),
        ([{"layers": [linear(1)], "residual": True}], "model.layers[0] is residual"),
        ([{"op": "Reshape", "shape": [-1, 7]}], "model.layers[0] (Reshape) fails when field 'x' gives [batch, 5]"),
        ([linear(2, name="hidden"), linear(2, inputs=["hiden"])], "Did you mean 'hidden'?"),
        ([linear(2, inputs=["later"]), linear(2, name="later")], "no field or earlier layer 'later'"),
        ([linear(2, name="a"), linear(2, name="a")], "model.layers[1].name: 'a' is the name of an earlier layer"),
        ([linear(2, name="forward")], "an attribute of every network"),
        ([{"layer": "Bilinear", "out_features": 2}], "takes 2 inputs, but is given 1"),
        ([{"layer": "Dropout", "p": 2}], "model.layers[0] (Dropout) cannot be built"),
        ([{"layer": "Embedding", "embedding_dim": 2, "num_embeddings": 3}], "has 9 codes"),
        ([{"op": "Unsqueeze", "dim": 1, "name": "a"}, linear(2, inputs=["a", "x"])], "cannot join its inputs"),
        ([{"op": "Astype", "cast_type": "flot"}], "Did you mean 'float'?"),
        ([{"_target_": "builtins.dict"}], "must make a torch.nn.Module"),
    ],
)
def test_a_mistake_names_its_layer(layers, message):
    with pytest.raises(UsageError) as caught:
        build(layers, 5, out_features=2, sizes={"x": 9})
    assert message in str(caught.value)
