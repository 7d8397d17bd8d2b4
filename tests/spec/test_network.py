import functools
import inspect

import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from runner.errors import UsageError
from runner.spec import registry
from runner.spec.network import LayerSpec, NetworkSpec, OptimizerSpec

shared = {
    "name": st.sampled_from(["a", "two words"]),
    "inputs": st.lists(st.text(max_size=3), max_size=2),
    "when": st.booleans(),
    "initializer": st.just({"weight": {"init_func": "normal", "param": {"std": 0.1}}}),
}
layers = st.one_of(
    st.sampled_from(["ReLU", "Flatten", "Concat"]),
    st.fixed_dictionaries({"layer": st.just("Linear"), "out_features": st.integers(1, 9)}, optional=shared),
    st.fixed_dictionaries({"_target_": st.just("my.Block"), "layers": st.just(3), "arguments": st.just({"name": 1})}),
)
items = st.recursive(
    layers,
    lambda inner: st.fixed_dictionaries(
        {"layers": st.lists(inner, max_size=3)},
        optional=shared | {"repeat": st.integers(0, 3), "residual": st.booleans()},
    ),
    max_leaves=6,
)


@given(st.lists(items, max_size=3))
def test_any_network_goes_to_a_dict_or_json_and_back_unchanged(raw):
    spec = NetworkSpec.from_dict(raw)
    assert NetworkSpec.from_dict(spec.to_dict()) == spec
    assert NetworkSpec.from_json(spec.to_json()).to_dict() == spec.to_dict()


def test_specs_differ_by_their_arguments_and_not_by_their_spelling():
    spec = LayerSpec("Conv1d", {"kernel_size": (3,), "out_channels": 2})
    assert spec == LayerSpec.from_dict({"op": "Conv1d", "out_channels": 2, "kernel_size": [3]})
    assert spec == LayerSpec.from_dict({"_target_": "torch.nn.Conv1d", "out_channels": 2, "kernel_size": [3]})
    assert spec != LayerSpec.from_dict({"layer": "Conv1d", "out_channels": 2, "kernel_size": [5]})


def test_every_built_in_layer_accepts_its_own_defaults():
    for name in registry.BUILTIN:
        declared = inspect.signature(registry.constructor(name)).parameters.values()
        defaults = {
            param.name: param.default
            for param in declared
            if isinstance(param.default, int | float | str | tuple | None)
        }
        if all(param.default is not param.empty for param in declared):
            assert LayerSpec.from_dict({"layer": name, **defaults}).arguments.keys() == defaults.keys()


def test_append_takes_layers_and_networks_and_adopts_the_first_optimizer():
    adam, sgd = OptimizerSpec("Adam"), OptimizerSpec("SGD")
    network = NetworkSpec().append(LayerSpec("ReLU"))
    network.append(NetworkSpec([LayerSpec("Tanh")], optimizer=adam)).append(LayerSpec("GELU", optimizer=sgd))
    network.append(network)
    assert [item.layer for item in network.layers] == ["ReLU", "Tanh", "GELU"] * 2
    assert network.optimizer == adam
    assert NetworkSpec.from_json(network.to_json()) == network
    block = NetworkSpec([LayerSpec("ReLU")], residual=True)
    assert NetworkSpec().append(block).layers == [block]


@pytest.mark.parametrize("item", [nn.ReLU(), "ReLU", {"layer": "ReLU"}, None, OptimizerSpec("SGD")])
def test_append_refuses_anything_else(item):
    with pytest.raises(ValueError, match="can be appended"):
        NetworkSpec().append(item)


def encoder(**keys):
    return {"layer": "TransformerEncoder", "num_layers": 1, **keys}


@pytest.mark.parametrize(
    "item",
    [
        {"_target_": "my.Code"},
        {"layers": [{"layers": [{"_target_": "my.Code"}]}]},
        {"layer": "CustModel", "module_name": "my.py", "class_name": "Code"},
        {"layer": "Identity", "anything": [{"deep": {"_target_": "my.Code"}}]},
        {"layer": "Identity", "arguments": {"name": {"_target_": "my.Code"}}},
        encoder(encoder_layer={"_target_": "my.Code"}),
        encoder(encoder_layer={"layer": "CustModel", "module_name": "my", "class_name": "Code"}),
        encoder(encoder_layer={"layer": "TransformerEncoderLayer", "nhead": 1, "activation": {"_target_": "my.Code"}}),
    ],
)
def test_code_is_noticed_wherever_it_is_named(item):
    spec = NetworkSpec.from_dict(["ReLU", item])
    assert spec.named_code() == ["my.Code"]
    assert not spec.builtin


def test_registered_layers_are_user_code_and_torchs_are_not(monkeypatch):
    monkeypatch.setitem(registry.REGISTERED, "Mine", nn.Identity)
    assert NetworkSpec.from_dict([encoder(encoder_layer={"layer": "Mine"})]).named_code() == ["Mine"]
    assert NetworkSpec.from_dict(["Add", {"_target_": "torch.nn.ReLU"}, {"layer": "Mine", "when": False}]).builtin


@pytest.mark.parametrize(
    ("raw", "message"),
    [
        (["Relu"], "at[0]: there is no layer 'Relu'. Did you mean 'ReLU'?"),
        (["os.system"], "there is no layer"),
        ([{"op": "__import__('os')"}], "there is no layer"),
        ([{"layer": "Identity", "arguments": {"_target_": "my.Code"}}], "cannot be the name of an argument"),
        ([{"layer": "Linear", "out_feature": 2}], "at[0].out_feature: Linear has no argument"),
        ([{"layer": "LSTM", "hiden_size": 2}], "Did you mean 'hidden_size'?"),
        ([{"layer": "Sigmoid", "dim": 2}], "at[0].dim: Sigmoid has no argument"),
        ([{"layer": "Conv2d", "out_channels": 2}], "at[0].kernel_size"),
        ([{"layer": "Linear", "out_features": 2.5}], "at[0].out_features: expected a whole number"),
        ([{"layer": "Linear", "bias": "no"}], "at[0].bias: expected true or false"),
        ([{"layer": "Linear", "device": "cuda"}], "run.device"),
        ([{"layer": "ReLU", "when": "yes"}], "at[0].when"),
        ([{"layer": "ReLU", "name": "a.b"}], "at[0].name"),
        ([{"out_features": 2}], "needs exactly one of"),
        ([{"layers": [], "repeats": 2}], "Did you mean 'repeat'?"),
        ([{"layers": [], "repeat": -1}], "at[0].repeat"),
        ([{"layers": "ReLU"}], "at[0].layers: expected a list"),
        ([None], "at[0]: expected"),
        ("ReLU", "at: expected a list"),
        ({"layer": "ReLU"}, "at: expected a list"),
    ],
)
def test_a_mistake_gives_its_key(raw, message):
    with pytest.raises(UsageError) as caught:
        NetworkSpec.from_dict(raw, where="at")
    assert message in str(caught.value)


def nest(wrap, times):
    return functools.reduce(lambda inner, _: wrap(inner), range(times), ["ReLU"])


@pytest.mark.parametrize(
    "raw",
    [
        [{"layers": ["ReLU"], "repeat": 10**9}],
        nest(lambda inner: [{"layers": inner, "repeat": 1000}], 3),
        [{"layers": [{"layers": [], "repeat": 1000}], "repeat": 1000}],
        [{"layer": "LSTM", "hidden_size": 1, "num_layers": 10**9}],
        nest(lambda inner: [{"layers": inner}], 2000),
        nest(lambda inner: [{"layers": inner}] * 10, 12),
    ],
)
def test_a_spec_beyond_the_limits_is_refused(raw):
    with pytest.raises(UsageError, match="limit"):
        NetworkSpec.from_dict(raw)


def test_a_spec_within_the_limits_builds():
    assert len(NetworkSpec.from_dict(nest(lambda inner: [{"layers": inner}], 30)).build().summary) == 1
    assert len(NetworkSpec.from_dict([{"layers": ["ReLU"], "repeat": 1000}]).build().summary) == 1000
    arguments = nest(lambda inner: [{"layer": "Identity", "inner": {"layers": inner}}], 20)
    assert len(NetworkSpec.from_dict(arguments).build().summary) == 1


def test_json_that_is_nested_too_deeply_is_refused():
    with pytest.raises(UsageError, match="limit"):
        NetworkSpec.from_json("[" * 100_000)


@pytest.mark.parametrize("layers", [["ReLU"], LayerSpec("ReLU"), [nn.ReLU()]])
def test_a_network_is_made_only_from_a_list_of_specs(layers):
    with pytest.raises(ValueError, match="from_dict"):
        NetworkSpec(layers)
