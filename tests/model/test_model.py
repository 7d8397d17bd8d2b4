import copy

import numpy as np
import pytest
import torch
from torch import nn

from runner.data.schema import PAD, Input, Schema, Target
from runner.datasets.options import parse_data
from runner.datasets.registry import load_data
from runner.errors import UsageError
from runner.model.dry_run import dummy_batch
from runner.model.model import build_model
from runner.model.options import parse_model
from runner.model.supervised import Supervised
from runner.spec import registry

DIGITS = {"kind": "digits"}
TARGET = Target("target", "label", "category", ("a", "b", "c"), (1, 1, 1))
NUMBERS = Input("numbers", "numbers", (3,), {"age": (0, 1), "place": (1, 3)})
CATEGORIES = Input("categories", "categories", (2,), {"sex": (0, 1), "zip": (1, 2)}, (3, 500))
FIRST, SECOND = Input("first", "text", (6,), sizes=(40,)), Input("second", "text", (9,), sizes=(40,))
PHOTO = Input("photo", "image", (3, 5, 4))


def build(config, *inputs):
    config = {"layers": config} if isinstance(config, list) else config
    model = build_model(parse_model(config), None, Schema(inputs, TARGET), None)
    model.module.eval()
    return model, dummy_batch(model.schema, 5)


def test_the_mlp_on_the_digits_is_64_128_128_10(job):
    module = job(DIGITS).module
    assert [tuple(param.shape) for param in module.parameters()][::2] == [(128, 64), (128, 128), (10, 128)]
    assert module.get_submodule("layers.hidden.1.dropout").p == 0.1
    assert list(module.state_dict())[-1] == "layers.head.bias"


@pytest.mark.parametrize(("name", "hparams"), [("mlp", {}), ("mlp", {"batch_norm": True, "depth": 3}), ("cnn", {})])
def test_a_built_in_model_learns_the_digits(job, name, hparams):
    trained = job(DIGITS, name, **hparams).train(80)
    assert trained.scores()["accuracy"] > 0.85
    assert trained.model.builtin


@pytest.mark.parametrize("name", ["mlp", "cnn", "text"])
def test_every_parameter_of_a_model_on_mixed_fields_is_trained(option, name):
    model, batch = build(option(name), NUMBERS, CATEGORIES, FIRST, SECOND, PHOTO)
    model.module(batch).square().sum().backward()
    assert all(param.grad is not None and param.grad.any() for param in model.module.parameters())


@pytest.mark.parametrize(
    ("shape", "end"), [((1, 28, 28), "64, 7, 7"), ((3, 32, 32), "128, 4, 4"), ((3, 1, 50), "128, 1, 7")]
)
def test_the_cnn_has_more_stages_for_a_larger_image(option, shape, end):
    model, _ = build(option("cnn"), Input("image", "image", shape))
    assert model.summary()[1][2] == f"[batch, {end}]"


@pytest.mark.parametrize("name", ["mlp", "text"])
def test_padding_does_not_change_a_texts_output(option, name):
    model, _ = build(option(name), FIRST)
    short, padded = (model.module({"first": torch.tensor([[4, 7, 9, *[PAD] * n]])}) for n in (0, 3))
    torch.testing.assert_close(short, padded)
    assert model.module({"first": torch.full((1, 6), PAD)}).isfinite().all()


def test_an_unseen_category_has_no_features(option):
    model, _ = build(["Identity"], CATEGORIES)
    features = model.module({"categories": torch.tensor([[0, 0], [2, 0], [0, 7]])})
    assert features.shape == (3, 64 + 2)
    assert [int(row.count_nonzero()) for row in features] == [0, 1, 64]


def test_a_gpt_does_not_see_the_future(job, text_data):
    module = job(text_data, "gpt", width=16, depth=2).module.eval()
    tokens = torch.randint(1, 10, (1, 16))
    torch.testing.assert_close(module({"text": tokens})[:, :5], module({"text": tokens[:, :5]}))


def test_layers_read_the_users_columns_by_name(caplog):
    layers = [
        {"layer": "Embedding", "embedding_dim": 4, "inputs": ["zip"], "name": "area"},
        {"layer": "Linear", "inputs": ["area", "place", "sex"], "name": "head"},
    ]
    model, _ = build(layers, NUMBERS, CATEGORIES, FIRST)
    shapes = {key: tuple(value.shape) for key, value in model.module.state_dict().items()}
    assert shapes == {"layers.area.weight": (500, 4), "layers.head.weight": (3, 4 + 2 + 2), "layers.head.bias": (3,)}
    assert "no layer reads the inputs ['first']" in caplog.text


def test_a_copy_of_the_module_uses_its_own_encoders(option):
    model, batch = build(option("mlp"), CATEGORIES, FIRST)
    before, copied = model.module(batch), copy.deepcopy(model.module)
    for param in model.module.parameters():
        nn.init.zeros_(param)
    assert torch.equal(copied(batch), before)


@pytest.mark.parametrize(("name", "message"), [("cnn", "has no image"), ("text", "has no text column")])
def test_a_model_for_other_data_says_so(option, name, message):
    with pytest.raises(UsageError, match=message):
        build(option(name), NUMBERS)


USER_MODULE = """
import types
import torch
from torch import nn
from runner.spec.registry import register_layer

class Net(nn.Module):
    def __init__(self, in_features, num_classes, in_channels=None):
        super().__init__()
        self.linear, self.in_channels = nn.Linear(in_features, num_classes), in_channels
        self.register_buffer("calls", torch.zeros(()))
    def forward(self, x):
        self.calls += 1 + torch.rand(())
        return self.linear(x.flatten(1))

class Keywords(nn.Module):
    def forward(self, first, numbers, target=None):
        assert target is None
        return types.SimpleNamespace(logits=numbers + first[:, :1])

class Masked(nn.Module):
    def forward(self, input_ids, attention_mask=None):
        return {"logits": attention_mask[:, :3].float()}

class Whole(nn.Module):
    def forward(self, batch):
        return batch["numbers"]

class Pair(nn.Module):
    pass

@register_layer
class Twice(nn.Module):
    def forward(self, x):
        return 2 * x
"""


@pytest.fixture
def user_module(user_code):
    yield user_code(USER_MODULE)
    registry.REGISTERED.pop("Twice", None)


def test_a_users_module_is_not_wrapped_and_gets_inferred_sizes(user_module):
    model, batch = build({"_target_": f"{user_module}.Net"}, PHOTO)
    assert (type(model.module).__name__, model.module.in_channels, model.builtin) == ("Net", 3, False)
    assert model.output(model.module, batch).shape == (5, 3)
    assert model.summary()[1] == ["linear", "Linear", "", "183"]


def test_a_users_module_gets_a_table_as_flat_features():
    model, batch = build({"_target_": "torch.nn.Linear"}, NUMBERS, CATEGORIES)
    assert model.module.in_features == 3 + 2 + 499
    assert model.output(model.module, batch).shape == (5, 3)


def test_a_users_module_gets_what_its_signature_asks_for(user_module):
    model, batch = build({"_target_": f"{user_module}.Keywords"}, NUMBERS, FIRST)
    assert torch.equal(model.output(model.module, batch | {"target": 1}), batch["numbers"] + batch["first"][:, :1])
    model, batch = build({"_target_": f"{user_module}.Whole"}, NUMBERS, FIRST)
    assert model.output(model.module, batch) is batch["numbers"]
    model, _ = build({"_target_": f"{user_module}.Masked"}, FIRST)
    assert model.output(model.module, {"first": torch.tensor([[5, 6, PAD]])}).tolist() == [[1, 1, 0]]


def test_building_runs_no_forward_pass_and_the_check_leaves_no_trace(user_module):
    assert build({"_target_": f"{user_module}.Pair"}, PHOTO)[0].summary()[-1] == ["total", "", "", "0"]
    model, _ = build({"_target_": f"{user_module}.Net"}, PHOTO)
    model.module.train().linear.eval()
    before = torch.get_rng_state()
    Supervised(model)
    assert (model.module.calls, model.module.training, model.module.linear.training) == (0, True, False)
    assert torch.equal(torch.get_rng_state(), before)


def test_imports_register_the_users_layers(user_module):
    model, batch = build({"imports": [user_module], "layers": ["Twice"]}, NUMBERS)
    assert torch.equal(model.module(batch), 2 * batch["numbers"])
    assert not model.builtin


@pytest.mark.parametrize(
    ("config", "inputs", "message"),
    [
        ([{"layer": "Linear", "out_features": 7}], [NUMBERS], r"gives \[2, 7\] for 2 rows.*needs \[2, 3\]"),
        ([{"layer": "Linear", "inputs": "photo"}], [PHOTO], r"gives \[2, 3, 5, 3\].*flatten"),
        ({"_target_": "torch.nn.Linear"}, [PHOTO], r"Linear fails on a batch of {'photo': \['batch', 3, 5, 4\]}"),
        ({"_target_": "torch.nn.Linear"}, [NUMBERS, FIRST], "cannot be joined into one tensor"),
        ({"_target_": "collections.OrderedDict"}, [NUMBERS], "not an nn.Module"),
        ({"layers": ["Linear"], "imports": ["no_such_module"]}, [NUMBERS], "model.imports: No module named"),
    ],
)
def test_a_model_that_does_not_fit_is_refused_before_training(config, inputs, message):
    with pytest.raises(UsageError, match=message):
        Supervised(build(config, *inputs)[0])


@pytest.mark.parametrize("kind", ["arrays", "table"])
def test_a_dummy_batch_has_the_dtypes_of_a_real_one(kind, tmp_path):
    np.savez(tmp_path / "a.npz", x=np.ones((40, 3), np.int16), y=np.arange(40) % 2)
    (tmp_path / "a.csv").write_text("x,y\n" + "".join(f"{row},{row % 2}\n" for row in range(40)))
    options = {
        "arrays": {"path": str(tmp_path / "a.npz"), "input_type": "raw"},
        "table": {"path": str(tmp_path / "a.csv"), "target": "y", "fields": [{"column": "x", "type": "raw"}]},
    }
    data = load_data(parse_data({"kind": kind, **options[kind]}))
    key, stored = data.schema.inputs[0].key, Schema.from_dict(data.schema.to_dict())
    assert dummy_batch(stored)[key].dtype == data.example()[key].dtype == torch.int64


def test_a_built_in_model_that_is_given_a_tensor_says_that_it_takes_the_batch():
    model, batch = build([{"layer": "Linear"}], NUMBERS)
    with pytest.raises(TypeError, match=r"Call model\(batch\)"):
        model.module(batch["numbers"])
