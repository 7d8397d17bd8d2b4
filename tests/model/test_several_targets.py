"""Training on several targets and on multi-label targets, and using the model."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn import functional

import runner
from runner.cli.output import format_metrics
from runner.data.schema import UNSEEN, Target
from runner.errors import UsageError
from runner.metric_mode import metric_mode
from runner.model import target_scores
from runner.model.loss import MixedLoss
from runner.model.metrics import multilabel
from runner.model.stored import export
from tests.resuming import kill_at, train
from tests.runs import assert_same_run

pytestmark = pytest.mark.usefixtures("project")

X = np.random.default_rng(0).normal(size=(300, 3)).astype(np.float32)
FLAGS = (X > [0, 0.5, -0.5]).astype(int)
NAMES = ["red", "=big", "old"]
COLUMNS = {
    **{f"x{at}": X[:, at] for at in range(3)},
    "cost": 1000 + 100 * X[:, 0].astype(float),
    "tiny": 0.001 * X[:, 1].astype(float),
    "kind": np.array(list("abc"))[X.argmax(1)],
    **{f"f{at}": FLAGS[:, at] for at in range(3)},
    "flags": FLAGS,
}
ROWS = [
    {name: cells[row].tolist() for name, cells in COLUMNS.items()}
    | {"tags": [name for name, flag in zip(NAMES, FLAGS[row], strict=True) if flag]}
    for row in range(len(X))
]
QUICK = ["model.width=32", "model.depth=1", "model.dropout=0", "train.epochs=20", "optimizer.lr=0.03"]
MIXED = ["cost", "kind", "f1"]


def table(*targets):
    rows = ({name: row[name] for name in ("x0", "x1", "x2", *targets)} for row in ROWS)
    Path("t.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return ["data=table", "data.path=t.jsonl", f"data.target=[{','.join(targets)}]"], "t.jsonl"


def arrays(*targets):
    np.savez("a.npz", x=X, **{name: COLUMNS[name] for name in targets})
    return ["data=arrays", "data.path=a.npz", f"data.target=[{','.join(targets)}]"], "a.npz"


def custom(*targets):
    np.savez("a.npz", x=X, **{name: COLUMNS[name] for name in targets})
    Path("mine.py").write_text(
        "import numpy as np\n"
        "def examples(path):\n"
        "    arrays = dict(np.load(path))\n"
        "    rows = [dict(zip(arrays, row)) for row in zip(*arrays.values())]\n"
        "    return [{k: str(v) if isinstance(v, str) else v for k, v in row.items()} for row in rows]\n"
        "def floats():\n"
        "    arrays = np.load('a.npz')\n"
        "    return list(zip(arrays['x'], arrays['flags'].astype('float32')))\n"
        "def highest(predictions, targets):\n"
        "    return predictions.max()\n"
    )
    data = ["data=custom", "data.train._target_=mine.examples", "+data.train.path=a.npz"]
    return [*data, f"data.target=[{','.join(targets)}]"], "a.npz"


def written(model, file):
    model.write_predictions(file, "out.csv")
    with open("out.csv") as stream:
        return list(csv.DictReader(stream))


def share_right(predicted, truth):
    return np.mean(np.array(predicted) == truth)


@pytest.mark.parametrize("source", [table, arrays, custom])
def test_targets_of_mixed_kinds_are_learnt_scored_exported_and_predicted(source, cli):
    data, file = source(*MIXED)
    result = train(*data, *QUICK)
    scores = result["metrics"]
    assert min(scores["test/cost/r2"], scores["test/kind/accuracy"], scores["test/f1/f1"]) > 0.85
    assert scores["test/accuracy"] == pytest.approx((scores["test/kind/accuracy"] + scores["test/f1/accuracy"]) / 2)
    assert 1 < scores["test/cost/rmse"] < 30
    assert "test/rmse" not in scores
    export(result["dir"], "model.safetensors")
    again = json.loads(cli("evaluate", "model.safetensors", "--json", "--trust-code", "--batch-size", 7).out)
    assert {f"test/{name}": value for name, value in again.items() if name != "rows"} == pytest.approx(
        {name: value for name, value in scores.items() if name.startswith("test/")}, rel=1e-5
    )
    assert json.loads(cli("evaluate", result["dir"], file, "--json").out)["rows"] == len(X)
    model = runner.load("model.safetensors", trust_code=True)
    rows, lines = model.predict(file), written(model, file)
    assert np.abs([row["prediction"]["cost"] for row in rows] - COLUMNS["cost"]).mean() < 20
    assert share_right([row["prediction"]["kind"] for row in rows], COLUMNS["kind"]) > 0.85
    assert share_right([row["prediction"]["f1"] for row in rows], COLUMNS["f1"]) > 0.9
    for row, line in zip(rows, lines, strict=True):
        assert [str(row["prediction"][name]) for name in MIXED[1:]] == [line[f"prediction_{n}"] for n in MIXED[1:]]
        assert float(line["prediction_cost"]) == row["prediction"]["cost"]
        assert float(line["probability_kind_b"]) == pytest.approx(row["probabilities"]["kind"]["b"], abs=1e-6)
        assert float(line["probability_f1"]) == pytest.approx(row["probabilities"]["f1"], abs=1e-6)


def test_each_number_is_scored_in_its_own_units_and_can_be_monitored():
    data, file = table("cost", "tiny")
    result = train(*data, *QUICK, "loss=HuberLoss", "train.monitor=val/cost/r2")
    assert result["monitor_mode"] == "max"
    scores, rows = result["metrics"], runner.load(result["dir"]).predict(file)
    assert scores["test/r2"] == pytest.approx((scores["test/cost/r2"] + scores["test/tiny/r2"]) / 2)
    assert scores["test/tiny/rmse"] < 0.0002 < 0.2 < scores["test/cost/rmse"] < 20
    assert rows[0] == {"prediction": pytest.approx({name: COLUMNS[name][0] for name in ("cost", "tiny")}, abs=30)}


@pytest.mark.parametrize(
    ("source", "target", "given", "labels"),
    [
        (table, "flags", ["loss=BCEWithLogitsLoss"], "012"),
        (table, "tags", ["data.target_type=multilabel", "+loss.pos_weight=[1,2,1]"], sorted(NAMES)),
        (arrays, "flags", ["loss=MultiLabelSoftMarginLoss"], "012"),
        (custom, "flags", [], "012"),
        (custom, "flags", ["loss=BCEWithLogitsLoss"], "012"),
    ],
)
def test_a_multi_label_model_predicts_the_labels_above_one_half(source, target, given, labels):
    data, file = source(target)
    result = train(*data, *QUICK, *given)
    scores = result["metrics"]
    assert scores["test/f1"] == pytest.approx(np.mean([scores[f"test/{label}/f1"] for label in labels]))
    assert scores["test/subset_accuracy"] > 0.8 > 0.5 > scores["test/baseline_subset_accuracy"]
    model = runner.load(result["dir"])
    rows, lines = model.predict(file), written(model, file)
    truth = [set(row["tags"]) if target == "tags" else set(map(str, np.flatnonzero(row["flags"]))) for row in ROWS]
    assert share_right([set(row["prediction"]) for row in rows], truth) > 0.8
    for row, line in zip(rows, lines, strict=True):
        assert row["prediction"] == [label for label in labels if float(line[f"probability_{label}"]) > 0.5]
        assert json.loads(line["prediction"]) == row["prediction"]


def test_a_dataset_that_release_1_trained_keeps_its_weights_and_predictions_and_gains_scores():
    custom("flags")
    common = ["data=custom", "data.train._target_=mine.floats", "loss=BCEWithLogitsLoss", "train.epochs=2"]
    common += [
        "model=layers",
        "model.layers=[{layer:Linear,out_features:3}]",
        "+task.metrics.top._target_=mine.highest",
    ]
    raw, new = train(*common, "data.target_type=raw"), train(*common)
    assert raw["metrics"].items() < new["metrics"].items()
    assert "test/micro_f1" in new["metrics"]
    before, after = (runner.load(result["dir"]).predict(torch.tensor(X[:2])) for result in (raw, new))
    assert [row["prediction"] for row in after] == [row["prediction"] for row in before]
    assert list(after[0]["probabilities"].values()) == pytest.approx(torch.tensor(before[0]["prediction"]).sigmoid())


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("targets", [(*MIXED, "tags"), ("f0", "f1")])
def test_it_resumes_to_the_bit(targets, device, caplog):
    options = [*table(*targets)[0], "model.width=8", "train.epochs=2", f"run.device={device}"]
    options += ["run.checkpoint.every_steps=3", "run.graph=true" if device == "cuda" else "train.accumulate=2"]
    kill_at(10, *options)
    assert_same_run(train(*options), train(*options, "run.root=unbroken"))
    assert "training eagerly" not in caplog.text


@pytest.mark.parametrize(
    ("targets", "outputs"),
    [(MIXED, ["prediction_cost", "probabilities_kind", "probabilities_f1"]), (["f0", "f1"], ["probabilities"])],
)
def test_onnx_gives_the_predictors_answers(targets, outputs):
    runtime = pytest.importorskip("onnxruntime")
    data, file = arrays(*targets)
    result = train(*data, "model.width=4", "model.depth=1", "train.epochs=1", "data.input_type=raw")
    export(result["dir"], "model.onnx")
    session = runtime.InferenceSession("model.onnx")
    assert [output.name for output in session.get_outputs()] == outputs
    assert json.loads(session.get_modelmeta().custom_metadata_map["targets"]) == targets
    lines = written(runner.load(result["dir"]), file)
    numbers = [name for name in lines[0] if name.startswith(("prediction_cost", "probability"))]
    expected = [[float(line[name]) for name in numbers] for line in lines]
    np.testing.assert_allclose(np.hstack(session.run(None, {"input": X})), expected, rtol=1e-4)


@pytest.mark.parametrize(
    ("targets", "wrong", "message", "advised"),
    [
        (["flags"], ["loss=CrossEntropyLoss"], "Choose from MSELoss", ["loss=MSELoss"]),
        (["f0", "f1"], ["loss=CrossEntropyLoss"], "multi-label. Choose from BCEWith", ["loss=BCEWithLogitsLoss"]),
        (["f0", "f1"], ["+loss.pos_weight=[1,2,3]"], r"in this order: \['f0', 'f1'\]", ["+loss.pos_weight=[1,2]"]),
        (["kind"], ["loss=BCEWithLogitsLoss"], "multilabel", ["loss=BCEWithLogitsLoss", "data.target_type=multilabel"]),
        (MIXED, ["loss=L1Loss"], "'cost' is a number, 'kind' is a category.*Leave it out", []),
        (MIXED, ["+loss.label_smoothing=0.1"], "a default loss without arguments", []),
        (MIXED, ["+data.val_path={kind:t.jsonl}"], "Rename the set", ["+data.val_path={other:t.jsonl}"]),
    ],
)
def test_the_advice_of_a_refusal_works(targets, wrong, message, advised):
    options = [*table(*targets)[0], "model.width=4", "train.max_steps=1"]
    with pytest.raises(UsageError, match=message):
        train(*options, *wrong)
    assert train(*options, *advised)["status"] == "finished"


def test_the_mixed_loss_is_the_mean_of_each_targets_own():
    number, flags = Target("", "n", "number", center=(0, 0)), Target("", "f", "multilabel", ("a", "b"))
    loss = MixedLoss(Target("", "", "mixed", parts=(number, Target("", "c", "category", ("x", "y", "z")), flags)))
    output = torch.randn(2, 7, generator=torch.Generator().manual_seed(0))
    truth = torch.tensor([[0.5, -1, 2, 1, 0], [2, 0, UNSEEN, 1, 1]])
    own = [
        functional.mse_loss(output[:, :2], truth[:, :2]),
        -output[0, 2:5].log_softmax(0)[2] / 2,
        functional.binary_cross_entropy_with_logits(output[:, 5:], truth[:, 3:]),
    ]
    assert loss(output, truth) == pytest.approx(sum(own) / 3)


def test_multi_label_scores_match_a_worked_example():
    probabilities = np.array([[0.9, 0.6, 0.1], [0.4, 0.6, 0.2], [0.7, 0.2, 0.3], [0.1, 0.8, 0.4]])
    truth = np.array([[1, 0, 0], [1, 1, 0], [0, 0, 0], [0, 1, 0]])
    expected = {"accuracy": 9 / 12, "subset_accuracy": 1 / 4, "f1": (2 / 4 + 4 / 5) / 2, "micro_f1": 6 / 9}
    expected |= {"auc": (3 / 4 + 3.5 / 4) / 2, "average_precision": (1 + 2 / 3) / 2}
    expected |= {"baseline_accuracy": 8 / 12, "baseline_subset_accuracy": 1 / 4}
    expected |= {"baseline_f1": (4 / 6 + 0) / 2, "baseline_micro_f1": 4 / 8}
    assert multilabel(probabilities, truth, np.array([0.6, 0.3, 0.1])) == pytest.approx(expected)


@pytest.mark.parametrize("joined", [False, True])
def test_each_label_counts_the_same_in_the_overall_scores(joined):
    random, shares = np.random.default_rng(0), (0.6, 0.3, 0.1)
    probabilities, truth = random.random((50, 3)), random.random((50, 3)) < shares
    flag = Target("", "a", "multilabel", ("a",), center=shares[:1])
    tags = Target("", "tags", "multilabel", ("b", "c"), center=shares[1:])
    target = Target("", "y", "multilabel", ("a", "b", "c"), center=shares, parts=(flag, tags) if joined else ())
    expected = multilabel(probabilities, truth, np.array(shares))
    assert expected.items() <= target_scores.score_target(target, probabilities, truth).items()


@pytest.mark.parametrize(("width", "scored"), [(100, 100), (101, 0)])
def test_very_many_labels_get_only_overall_scores(width, scored):
    target = Target("", "y", "multilabel", tuple(map(str, range(width))), center=(0.5,) * width)
    scores = target_scores.score_target(target, np.eye(width), np.eye(width))
    assert sorted(scores) == sorted(target_scores.metric_names(target))
    assert sum(name.endswith("/auc") for name in scores) == scored


def test_a_targets_name_does_not_decide_whether_its_metric_is_better_high():
    names = ["val/cost/r2", "val/error/auc", "val/accuracy/rmse"]
    assert list(map(metric_mode, names)) == ["max", "max", "min"]


def test_the_scores_of_many_targets_are_printed_as_a_table():
    metrics = {"val/f1": 0.5} | {f"val/baseline_{at}/{name}": at / 100 for at in range(20) for name in ("f1", "auc")}
    lines = [line.split() for line in format_metrics(metrics).splitlines()]
    assert lines[:4] == [["val/f1", "0.5000"], [], ["f1", "auc"], ["val/baseline_0", "0.0000", "0.0000"]]
    assert len(lines) == 23
