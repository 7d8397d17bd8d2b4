import json

import pytest
import torch
from omegaconf import OmegaConf

from runner.errors import UsageError
from runner.spec.fate import convert_job
from runner.spec.losses import LossSpec
from runner.spec.network import LayerSpec, NetworkSpec
from runner.spec.optimizers import OptimizerSpec

LINEAR = {"bias": True, "device": None, "in_features": 3, "out_features": 1, "layer": "Linear", "initializer": {}}
X = torch.arange(24.0).reshape(2, 3, 4)


def test_layers_are_ordered_by_their_number_or_else_as_in_the_file():
    define = {f"{index}-{index}": LINEAR | {"out_features": index + 1} for index in sorted(range(12), key=str)}
    assert [item.arguments["out_features"] for item in NetworkSpec.from_dict(define).layers] == list(range(1, 13))
    unnumbered = NetworkSpec.from_fate({"1-b": {"layer": "Tanh"}, "layers": {"layer": "ReLU"}, "0-a": LINEAR})
    assert [item.layer for item in unnumbered.layers] == ["Tanh", "ReLU", "Linear"]


def test_a_network_goes_back_as_it_came_unless_it_was_changed():
    define = {
        "0-first": LINEAR | {"initializer": {"bias": {"init_type": "bias", "init_func": "zeros", "param": {}}}},
        "1-1": {"input_size": 1, "hidden_size": 2, "layer": "LSTM", "initializer": {}},
        "2-2": {"op": "Flatten"},
        "3-3": {"layer": "CustModel", "module_name": "my.py", "class_name": "Net", "param": {"name": "a"}},
    }
    spec = NetworkSpec.from_fate(define)
    assert spec.to_fate() == define
    assert NetworkSpec.from_fate(NetworkSpec.from_json(spec.to_json()).to_fate()) == spec
    spec.layers[0].arguments["bias"] = False
    assert spec.to_fate()["0-first"]["bias"] is False


def test_our_defaults_are_spelt_out_for_fate_and_repeats_are_unrolled():
    spec = NetworkSpec.from_dict(["Flatten", {"layer": "GRU", "hidden_size": 2}])
    assert spec.to_fate() == {
        "0-0": {"op": "Flatten", "start_dim": 1},
        "1-1": {"layer": "GRU", "batch_first": True, "hidden_size": 2, "initializer": {}},
    }
    assert NetworkSpec.from_fate(spec.to_fate()) == spec
    assert list(NetworkSpec.from_dict([{"layers": ["ReLU"], "repeat": 2}]).to_fate()) == ["0-0", "1-1"]


@pytest.mark.parametrize("item", [{"layers": [], "residual": True}, {"layer": "ReLU", "inputs": ["x"]}, "Concat"])
def test_what_fate_cannot_hold_is_not_dropped(item):
    with pytest.raises(UsageError, match="FATE"):
        NetworkSpec.from_dict([item]).to_fate()


@pytest.mark.parametrize(
    ("operation", "expected"),
    [
        ({"op": "Astype", "cast_type": "int64"}, X.long()),
        ({"op": "Flatten"}, X.reshape(24)),
        ({"op": "Flatten", "start_dim": 1, "end_dim": -1}, X.reshape(2, 12)),
        ({"op": "Reshape", "shape": [-1, 6]}, X.reshape(4, 6)),
        ({"op": "Index", "index": 1}, X[1]),
        ({"op": "Select", "dim": 1, "index": -1}, X[:, 2]),
        ({"op": "Select", "dim": 2, "idx": 1}, X[:, :, 1]),
        ({"op": "SelectRange", "dim": 1, "start": 0, "end": 1}, X[0:1, 2]),
        ({"op": "Sum", "dim": 2}, X.sum(2)),
        ({"op": "Unsqueeze", "dim": 1}, X[:, None]),
        ({"op": "Squeeze"}, X),
    ],
)
def test_operations_mean_what_they_do_in_fate(operation, expected):
    torch.testing.assert_close(NetworkSpec.from_fate({"0-0": operation}).build({"x": X})(X), expected)


def test_flatten_in_our_own_spelling_is_torchs():
    assert NetworkSpec([LayerSpec.from_dict({"op": "Flatten"})]).build()(X).shape == (2, 12)


@pytest.fixture
def job(tmp_path):
    def write(encoding="utf-8", component="nn_0", **keys):
        settings = {
            "nn_define": {"0-0": LINEAR, "1-1": {"layer": "Sigmoid", "initializer": {}}},
            "loss": {"weight": None, "loss_fn": "BCELoss"},
            "optimizer": {"eps": 1e-8, "optimizer": "Adam", "config_type": "pytorch"},
            "trainer": {"trainer_name": "fedavg_trainer", "param": {"epochs": 7, "batch_size": -1, "early_stop": 2}},
            "torch_seed": 5,
        }
        path = tmp_path / "job.json"
        path.write_text(json.dumps({"component_parameters": {"common": {component: settings | keys}}}), encoding)
        return path

    return write


def load(text):
    return OmegaConf.to_container(OmegaConf.create(text), resolve=True, throw_on_missing=True)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_job_becomes_an_experiment(job, encoding):
    text = convert_job(job(encoding))
    assert text.startswith("# @package _global_\n")
    assert '# Not carried over: ["early_stop"].' in text
    assert load(text) == {
        "defaults": [{"override /data": "table"}, {"override /model": "layers"}, {"override /optimizer": "custom"}],
        "seed": 5,
        "data": {"input_type": "number", "target_type": "category"},
        "model": {
            "layers": [{"layer": "Linear", "bias": True, "in_features": 3, "out_features": 1}, {"layer": "Sigmoid"}]
        },
        "loss": {"loss_fn": "BCELoss", "weight": None},
        "optimizer": {"_target_": "torch.optim.Adam", "lr": 0.001, "eps": 1e-8},
        "train": {"epochs": 7, "batch_size": -1},
    }


def test_a_jobs_strings_stay_as_they_are(job):
    texts = ["${oc.env:HOME}", "\\${seed}", "a\\\\${seed}\\", "${", "1e-3", "null", "a\nb: c"]
    custom = {"layer": "CustModel", "module_name": "my", "class_name": "Net", "param": {"texts": texts}}
    config = load(convert_job(job(nn_define={"0-${seed}": custom}, **{"odd\nseed: 9": 1})))
    assert config["model"]["layers"] == [{"_target_": "my.Net", "texts": texts, "name": "${seed}"}]
    assert config["seed"] == 5


def test_softmax_before_cross_entropy_gets_a_warning(job, caplog):
    convert_job(job(nn_define={"0-0": {"layer": "Softmax", "dim": 1}}, loss={"loss_fn": "CrossEntropyLoss"}))
    assert "Softmax comes before CrossEntropyLoss" in caplog.text


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"component": "hetero_nn_0"}, "hetero job"),
        ({"nn_define": {"class_name": "Sequential", "keras_version": "2.11.0"}}, "Keras job"),
        ({"nn_define": [LINEAR]}, "before FATE 1.10"),
        ({"nn_define": None}, "no component_parameters"),
        ({"nn_define": {}}, "no component_parameters"),
        ({"nn_define": {"0-0": {"layer": "Liner"}}}, r"job\.json: .*nn_define\.0-0: there is no layer"),
        ({"optimizer": {"optimizer": "SGD", "lr": float("nan")}}, r"optimizer\.lr: expected a finite number"),
        ({"loss": None}, r"nn_0\.loss"),
        ({"trainer": {"param": {"batch_size": 0}}}, r"trainer\.param\.batch_size"),
    ],
)
def test_a_job_that_cannot_be_converted_says_why(job, keys, message):
    with pytest.raises(UsageError, match=message):
        convert_job(job(**keys))


@pytest.mark.parametrize(
    ("content", "message"),
    [(b'{\n"a": }', "line 2, column 6"), (b'{"a": 1, "a": 2}', "twice"), (b'"\xe9"', "UTF-8"), (b"[]", "no component")],
)
def test_a_file_that_is_no_job_says_why(tmp_path, content, message):
    (tmp_path / "job.json").write_bytes(content)
    with pytest.raises(UsageError, match=message):
        convert_job(tmp_path / "job.json")


@pytest.mark.parametrize(("name", "columns", "target"), [("binary", 30, "category"), ("regression", 13, "number")])
def test_fates_own_jobs_convert_and_go_back_unchanged(shared_data, name, columns, target):
    path = shared_data / "fate" / f"v1.11.4_homo_nn_train_{name}_conf.json"
    config, source = load(convert_job(path)), json.loads(path.read_text())["component_parameters"]["common"]["nn_0"]
    assert (config["seed"], config["data"]["target_type"]) == (100, target)
    assert NetworkSpec.from_dict(config["model"]["layers"]).build()(torch.ones(2, columns)).shape == (2, 1)
    for key, cls in {"nn_define": NetworkSpec, "loss": LossSpec, "optimizer": OptimizerSpec}.items():
        assert cls.from_dict(source[key]).to_fate() == source[key]


@pytest.mark.parametrize(("name", "message"), [("*ftl*", "Keras"), ("*hetero_nn*", "hetero"), ("*mnist*", "before")])
def test_fates_other_jobs_are_refused(shared_data, name, message):
    with pytest.raises(UsageError, match=f"this is .*{message}"):
        convert_job(next((shared_data / "fate").glob(name)))
