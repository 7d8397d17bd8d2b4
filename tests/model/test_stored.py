import json
import random
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from runner.data.loader import Loader
from runner.errors import UsageError
from runner.model.stored import export, is_export, load, named_code, read_export
from runner.state.weights import load_weights

ROWS = [{"x": 0.5, "colour": "red"}, {"x": -1, "colour": "blue"}]


@pytest.fixture
def run(job, table, tmp_path):
    return job(table(), width=4).save(tmp_path / "run")


def edit(run, change):
    description = json.loads((run / "model.json").read_text())
    (run / "model.json").write_text(json.dumps(description | change))


def test_an_export_needs_neither_the_run_nor_the_data_nor_an_initializers_file(job, table, tmp_path):
    data, array, out = table(), tmp_path / "bias.npy", tmp_path / "model.pt"
    np.save(array, [1.0, 2.0, 3.0])
    saved = job(
        data, [{"layer": "Linear", "initializer": {"bias": {"init_func": "assign", "param": {"file": str(array)}}}}]
    )
    assert saved.module.layers[0].bias.tolist() == [1.0, 2.0, 3.0]
    run = saved.train(3).save(tmp_path / "run")
    expected = load(run).predict(ROWS)
    export(run, out)
    assert (is_export(out), is_export(run / "weights/best.safetensors"), is_export(run)) == (True, False, False)
    shutil.rmtree(run)
    array.unlink()
    Path(data["path"]).unlink()
    assert load(out).predict(ROWS) == expected
    export(out, tmp_path / "copy")
    assert (tmp_path / "copy").read_bytes() == out.read_bytes()
    for weights in read_export(out)[1], load_weights(out):
        torch.testing.assert_close(dict(weights), dict(saved.module.state_dict()), rtol=0, atol=0)


def test_opening_and_predicting_leave_the_global_generators_alone(run):
    def states():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    before = states()
    load(run).predict(ROWS)
    assert states() == before


@pytest.mark.parametrize(
    "change",
    [
        {"model": {"_target_": "CODE.f"}},
        {"model": {"_target_": "torch.nn.Linear", "bias": {"_target_": "CODE.f"}}},
        {"model": {"imports": ["CODE"], "layers": ["Mine"]}},
        {"model": {"layers": [{"layers": [{"_target_": "CODE.f"}]}]}},
        {"model": {"layers": [{"layer": "CustModel", "module_name": "CODE", "class_name": "f", "param": {}}]}},
        {"loss": {"_target_": "CODE.f"}},
        {"loss": {"loss_fn": "CustLoss", "loss_module_name": "CODE", "class_name": "f", "param": {}}},
        {"task": {"metrics": {"mine": {"_target_": "CODE.f"}}}},
        {"task": {"_target_": "CODE.f"}},
        {"data": {"path": "a.csv", "target": "y", "fields": [{"column": "x", "type": "CODE.f"}]}},
        {"data": {"train": {"_target_": "CODE.f"}}},
        {
            "schema": {
                "inputs": [],
                "target": None,
                "columns": [{"name": "x", "type": "CODE.f"}],
                "vocabulary": [],
                "reading": {},
            }
        },
    ],
)
def test_an_export_that_names_code_is_refused_before_any_is_imported(run, tmp_path, user_code, change):
    name = user_code("def f(): pass")
    edit(run, json.loads(json.dumps(change).replace("CODE", name)))
    export(run, tmp_path / "model")
    with pytest.raises(UsageError, match=f"names Python code.*{name}.*--trust-code"):
        load(tmp_path / "model")
    with pytest.raises(UsageError, match="--trust-code"):
        export(tmp_path / "model", tmp_path / "model.onnx")
    assert name not in sys.modules


def test_only_torchs_own_layers_and_losses_and_ours_are_not_code(run, option):
    description = json.loads((run / "model.json").read_text()) | {"loss": {"_target_": "torch.nn.NLLLoss"}}
    for model in option("gpt"), option("cnn"), option("text"), {"_target_": "torch.nn.Linear"}:
        assert named_code(description | {"model": model}) == []
    for name in "torch.load", "torch.nn.modules.module.torch.load", "runner.imports.instantiate":
        assert named_code(description | {"model": {"_target_": name}}) == [name]


def test_the_users_module_opens_from_its_run_or_with_trust(job, table, tmp_path, user_code):
    name = user_code(
        "import torch\ndef net(in_features, out_features): return torch.nn.Linear(in_features, out_features)"
    )
    run = job(table(), {"_target_": f"{name}.net"}).save(tmp_path / "run")
    export(run, tmp_path / "model")
    assert load(tmp_path / "model", trust_code=True).predict(ROWS) == load(run).predict(ROWS)
    assert list(load_weights(tmp_path / "model")) == ["bias", "weight"]


def test_a_damaged_byte_anywhere_in_an_export_is_noticed(run, tmp_path):
    out = tmp_path / "model"
    export(run, out)
    intact = out.read_bytes()
    flipped = [intact[:index] + bytes([intact[index] ^ 1]) + intact[index + 1 :] for index in range(0, len(intact), 13)]
    for content in [*flipped, intact[:-1], b""]:
        out.write_bytes(content)
        with pytest.raises(UsageError, match=r"damaged|Upgrade"):
            load(out)


def test_what_cannot_be_opened_gets_a_clear_message(run, tmp_path):
    def refused(path, message):
        with pytest.raises(UsageError, match=message):
            load(path)

    refused(tmp_path / "absent", "No such file")
    refused(tmp_path, "not a run directory")
    refused(run / "weights/best.safetensors", "no description")
    with pytest.raises(UsageError, match="also an input"):
        export(run, run / "weights/best.safetensors")
    edit(run, {"model": {"layers": ["Linear"]}})
    refused(run, "the weights do not fit")
    edit(run, {"format": 99})
    refused(run, "has format 99.*Upgrade")
    (run / "model.json").write_text("{")
    refused(run, "damaged")
    (run / "weights/best.safetensors").unlink()
    refused(run, "has no weights/best.safetensors yet")


@pytest.mark.parametrize(("name", "target"), [("text", "label"), ("mlp", "price")])
def test_onnxruntime_gives_the_predictors_answers(job, table, tmp_path, name, target):
    runtime = pytest.importorskip("onnxruntime")
    saved = job(table(target, text=True), name, width=8, depth=1).train(3)
    export(saved.save(tmp_path / "run"), tmp_path / "model.onnx")
    session = runtime.InferenceSession(tmp_path / "model.onnx")
    batch = next(iter(Loader(saved.data.val, 11, shuffle=False)))
    [actual] = session.run(None, {input.name: batch[input.name].numpy() for input in session.get_inputs()})
    expected = saved.model.decode(saved.module.eval()(batch)).detach()
    np.testing.assert_allclose(actual, expected, rtol=1e-4)
    metadata = session.get_modelmeta().custom_metadata_map
    assert json.loads(metadata["labels"]) == (["a", "b", "c"] if target == "label" else [])
    assert json.loads(metadata["schema"]) == saved.data.schema.to_dict()
