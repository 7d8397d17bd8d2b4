import pytest
import torch
from torch import nn

from runner.errors import UsageError
from runner.spec.network import NetworkSpec

HIDDEN = {"layer": "Linear", "out_features": 4}
ENCODER = {"_target_": "torch.nn.TransformerEncoderLayer", "d_model": 4, "nhead": 2, "dim_feedforward": 4}
CODES = {"codes:a": torch.tensor([[0], [2]]), "codes:b": torch.tensor([[1], [2]])}
SIZES = {"codes:a": 3, "codes:b": 7}

pytestmark = pytest.mark.filterwarnings("ignore:Implicit dimension", "ignore:enable_nested_tensor")


class Masked(nn.Module):
    def __init__(self, persistent=True):
        super().__init__()
        self.register_buffer("mask", torch.ones(4), persistent=persistent)

    def forward(self, x):
        return x * self.mask


def build(layers, *shape, **options):
    return NetworkSpec.from_dict(layers).build({"x": torch.randn(2, *shape)}, **options)


def encoder(layer):
    return {"layer": "TransformerEncoder", "num_layers": 1, "encoder_layer": layer}


@pytest.mark.parametrize(
    ("layers", "shape", "warning"),
    [
        ([encoder(ENCODER)], (3, 4), "model.layers[0].encoder_layer has torch's default of batch_first=False"),
        ([encoder(ENCODER | {"_target_": "torch.nn.modules.TransformerEncoderLayer"})], (3, 4), "batch_first=False"),
        (["LogSoftmax"], (3, 4), "model.layers[0] (LogSoftmax) has no dim"),
        (["Dropout1d"], (4,), "model.layers[0] (Dropout1d) gets only 2 axes, and so drops whole rows"),
        (["Dropout3d"], (3, 4, 4), "model.layers[0] (Dropout3d) gets only 4 axes"),
        ([HIDDEN | {"name": "skip"}, "ReLU", HIDDEN, {"op": "Add", "inputs": ["skip"]}], (4,), "[2]: no later layer"),
        ([{"repeat": 3, "layers": [HIDDEN | {"inputs": ["x"]}, "ReLU"]}], (4,), "model.layers[0]: no later layer"),
    ],
)
def test_a_layer_that_is_probably_a_mistake_gets_one_warning_at_the_first_start(layers, shape, warning, caplog):
    for initialize in (False, "draws", True):
        assert not caplog.messages
        build(layers, *shape, initialize=initialize)
    assert len(caplog.messages) == 1
    assert warning in caplog.messages[0]


@pytest.mark.parametrize(
    ("layers", "shape"),
    [
        ([encoder(ENCODER | {"batch_first": False})], (3, 4)),
        ([encoder({"layer": "TransformerEncoderLayer", "nhead": 2, "dim_feedforward": 4})], (3, 4)),
        ([{"layer": "LogSoftmax", "dim": -1}, "Dropout1d"], (3, 4)),
        (["Softmax", "Dropout", {"layer": "Dropout1d", "p": 0}], (4,)),
        ([HIDDEN | {"name": "a"}, HIDDEN | {"name": "b"}, {"op": "Add", "inputs": ["a", "b"]}], (4,)),
        ([HIDDEN | {"name": "a"}, HIDDEN | {"name": "b", "inputs": ["x"]}, HIDDEN | {"inputs": ["a", "b"]}], (4,)),
        ([HIDDEN | {"name": "a"}, "ReLU", {"residual": True, "layers": [HIDDEN | {"inputs": ["a"]}]}], (4,)),
        ([HIDDEN, {"repeat": 0, "layers": [HIDDEN]}, {"repeat": 2, "residual": True, "layers": [HIDDEN]}], (4,)),
        ([{"_target_": f"{__name__}.Masked"}, HIDDEN | {"inputs": ["x"]}], (4,)),
    ],
)
def test_the_right_way_to_write_it_gets_none(layers, shape, caplog):
    build(layers, *shape)
    assert not caplog.messages


@pytest.mark.parametrize("is_joined_first", [False, True])
def test_an_embedding_of_two_columns_has_room_for_both_and_warns_that_they_share_it(is_joined_first, caplog):
    embedding, inputs = {"layer": "Embedding", "embedding_dim": 2}, {"inputs": list(CODES)}
    layers = [{"op": "Concat"} | inputs, embedding] if is_joined_first else [embedding | inputs]
    assert NetworkSpec.from_dict(layers).build(CODES, sizes=SIZES)[-1].num_embeddings == 7
    assert "has one table for the columns ['a', 'b']" in caplog.text


@pytest.mark.parametrize("persistent", [True, False])
def test_an_initializer_warns_of_a_buffer_that_no_checkpoint_holds(persistent, caplog):
    build([{"_target_": f"{__name__}.Masked", "persistent": persistent, "initializer": {"mask": "zeros"}}], 4)
    assert ("sets the buffer mask, which has persistent=False" in caplog.text) != persistent


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ([{"layer": "ReLU", "name": "a", "when": False}, HIDDEN | {"inputs": ["a"]}], "'a' is left out, because its"),
        ([encoder(ENCODER) | {"norm": "LayerNorm"}], r"\[0\].norm: 'LayerNorm' is only text here.*{layer: LayerNorm}"),
        ([{"layer": "RNN", "hidden_size": 4, "nonlinearity": "Tanh"}], "Select from 'tanh' or 'relu'"),
    ],
)
def test_a_mistake_that_cannot_be_built_names_its_cause(layers, message):
    with pytest.raises(UsageError, match=message):
        build(layers, 3, 4)
