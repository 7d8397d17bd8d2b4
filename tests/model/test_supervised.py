import math

import pytest
import torch
from torch.nn import functional

from runner.data.schema import UNSEEN, Input, Schema, Target
from runner.errors import UsageError
from runner.model.model import build_model
from runner.model.options import parse_model
from runner.model.supervised import Supervised

THREE = Target("target", "label", "category", ("a", "b", "c"), (1, 5, 1))
TWO = Target("target", "label", "category", ("no", "yes"), (1, 5))
PRICE = Target("target", "price", "number", center=(100.0,), scale=(10.0,))
CLASSIFIERS = [
    (THREE, ["Linear"], None),
    (THREE, ["Linear"], {"loss_fn": "CrossEntropyLoss", "weight": [1, 2, 5], "label_smoothing": 0.1}),
    (THREE, ["Linear"], {"loss_fn": "CrossEntropyLoss", "ignore_index": 1}),
    (THREE, ["Linear", {"layer": "LogSoftmax", "dim": 1}], {"loss_fn": "NLLLoss", "weight": [1, 2, 5]}),
    (THREE, ["Linear"], {"_target_": "torch.nn.functional.multi_margin_loss"}),
    (TWO, ["Linear", "Sigmoid"], "BCELoss"),
    (TWO, ["Linear"], {"loss_fn": "BCEWithLogitsLoss", "pos_weight": [2]}),
]


def make(target, layers=("Linear",), loss=None, metrics=None, width=3):
    torch.manual_seed(0)
    schema = Schema((Input("numbers", "numbers", (width,)),), target)
    model = build_model(parse_model({"layers": list(layers)}), loss, schema, None)
    truth = torch.arange(10) % len(target.labels) if target and target.labels else torch.randn(10, 1)
    return Supervised(model, metrics), model.module, {"numbers": torch.randn(10, width), "target": truth}


def rows(batch, part):
    return {key: column[part] for key, column in batch.items()}


@pytest.mark.parametrize(("target", "layers", "loss"), [*CLASSIFIERS, (PRICE, ["Linear"], "HuberLoss")])
def test_uneven_micro_batches_add_up_to_the_loss_of_the_whole_batch(target, layers, loss):
    task, module, batch = make(target, layers, loss)
    output = module(batch)
    truth = batch["target"][:, None].float() if target is TWO else batch["target"]
    whole = task.model.loss(output, truth)
    parts = [(task(module, rows(batch, part)), count) for part, count in ((slice(3), 3), (slice(3, None), 7))]
    weights = [count if result.weight is None else result.weight for result, count in parts]
    total = sum(result.value * weight for (result, _), weight in zip(parts, weights, strict=True)) / sum(weights)
    torch.testing.assert_close(total, whole)
    torch.testing.assert_close(*(torch.autograd.grad(value, list(module.parameters())) for value in (total, whole)))


@pytest.mark.parametrize(("target", "layers", "loss"), [*CLASSIFIERS, (PRICE, ["Linear"], None)])
def test_the_loss_is_float32_under_autocast(target, layers, loss):
    task, module, batch = make(target, layers, loss)
    with torch.autocast("cpu", torch.bfloat16):
        value = task(module, batch).value
    assert value.dtype == torch.float32
    torch.testing.assert_close(value, task(module, batch).value, rtol=0.03, atol=0)


# A meta tensor has no values to read. It has no autocast either, which the binary losses switch off.
@pytest.mark.parametrize(("target", "layers", "loss"), [*CLASSIFIERS[:-2], (PRICE, ["Linear"], None)])
def test_a_training_step_reads_no_value_on_the_host(target, layers, loss):
    task, module, batch = make(target, layers, loss)
    task.model.to("meta")
    assert task(module, {key: column.to("meta") for key, column in batch.items()}).value.shape == ()


@pytest.mark.parametrize("option", [{"weight": [0, 1, 1]}, {"ignore_index": 0}])
def test_a_micro_batch_without_weight_gives_zero_and_no_nan(option):
    task, module, batch = make(THREE, loss={"loss_fn": "CrossEntropyLoss", "label_smoothing": 0.1} | option)
    loss = task(module, rows(batch, batch["target"] == 0))
    loss.value.backward()
    assert (loss.value, loss.weight) == (0, 0)
    assert not any(param.grad.any() for param in module.parameters())


@pytest.mark.parametrize(("target", "layers", "loss"), CLASSIFIERS)
def test_unseen_labels_are_left_out_of_the_loss_and_count_as_wrong(target, layers, loss):
    task, module, batch = make(target, layers, loss)
    batch["target"][6:] = UNSEEN
    whole, seen, unseen = (task.evaluate(module, rows(batch, part)) for part in (slice(10), slice(6), slice(6, 10)))
    torch.testing.assert_close((whole.value, whole.weight), (seen.value, seen.weight))
    assert (unseen.value, unseen.weight) == (0, 0)
    assert task.score(*whole.outputs)["accuracy"] == pytest.approx(0.6 * task.score(*seen.outputs)["accuracy"])


def test_a_schedule_can_set_attributes_of_the_loss():
    task, module, batch = make(THREE)
    task.model.loss.label_smoothing = 0.5
    expected = functional.cross_entropy(module(batch), batch["target"], label_smoothing=0.5)
    torch.testing.assert_close((task(module, batch).value, task.evaluate(module, batch).value), (expected, expected))


def test_a_model_without_parameters_is_scored_over_the_whole_set():
    task, module, batch = make(THREE, ["Identity"])
    batch["numbers"] = torch.eye(3)[batch["target"]]
    batch["numbers"][8:] = batch["numbers"][8:].roll(1, 1)
    parts = [task.evaluate(module, rows(batch, part)).outputs for part in (slice(8), slice(8, 10))]
    scores = task.score(*map(torch.cat, zip(*parts, strict=True)))
    assert (scores["accuracy"], scores["baseline_accuracy"]) == (0.8, 0.3)
    assert ["loss", *scores] == task.names


def test_regression_is_scored_in_the_targets_own_units():
    task, module, _ = make(PRICE, ["Identity"], metrics={"top": lambda found, truth: truth.max()}, width=1)
    batch = {"numbers": torch.tensor([[0.5], [1.5]]), "target": torch.tensor([[1.0], [1.0]])}
    scores = task.score(*task.evaluate(module, batch).outputs)
    assert scores == {"rmse": 5, "mae": 5, "baseline_rmse": 10, "baseline_mae": 10, "top": 110}


def test_a_diverged_model_has_no_accuracy():
    assert make(THREE)[0].score(torch.full((2, 3), math.nan), torch.tensor([0, 0])) == {}


def test_a_users_metric_gets_probabilities_and_labels(user_code):
    name = user_code("def top(predictions, targets, k):\n    return (predictions.topk(k)[0].sum(1)).mean()")
    task, module, batch = make(THREE, metrics={"mass": {"_target_": f"{name}.top", "k": 3}})
    assert task.score(*task.evaluate(module, batch).outputs)["mass"] == pytest.approx(1)
    assert task.names[-1] == "mass"


def test_softmax_before_cross_entropy_gets_a_warning_and_is_not_applied_twice(caplog):
    task, module, batch = make(THREE, ["Linear", {"layer": "Softmax", "dim": 1}])
    assert "Remove that last layer" in caplog.text
    assert torch.equal(task.model.decode(module(batch)), module(batch))


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        (THREE, {"loss": {"loss_fn": "CrossEntropyLoss", "reduction": "sum"}}, "loss.reduction"),
        (PRICE, {"loss": {"loss_fn": "MSELoss", "reduction": "none"}}, "loss.reduction"),
        (PRICE, {"loss": {"_target_": "torch.nn.functional.mse_loss", "reduction": "none"}}, "must give one number"),
        (TWO, {"loss": {"loss_fn": "BCEWithLogitsLoss", "pos_weight": [1, 5]}}, "has one output for both labels"),
        (THREE, {"layers": ["ReLU", {"op": "Reshape", "shape": [-1, 1]}, "Linear"]}, r"batch, but layer 1 \(Reshape"),
        (THREE, {"loss": "MSELoss"}, "MSELoss does not suit 'label'"),
        (PRICE, {"loss": "BCELoss"}, "BCELoss does not suit 'price'"),
        (THREE, {"loss": "BCEWithLogitsLoss"}, "tells two labels apart"),
        (TWO, {"loss": "BCELoss"}, "End the model in Sigmoid"),
        (THREE, {"loss": "NLLLoss"}, "End the model in LogSoftmax"),
        (THREE, {"loss": {"loss_fn": "CrossEntropyLoss", "weight": [1, 2]}}, "one for each of the 3 labels"),
        (THREE, {"metrics": {"accuracy": max}}, "a built-in metric has this name"),
        (None, {"layers": ["Identity"]}, "no target"),
        (Target("target", "mask", "tensor"), {"layers": ["Identity"]}, "loss: none can be chosen"),
    ],
)
def test_a_task_that_cannot_work_is_refused(target, options, message):
    with pytest.raises(UsageError, match=message):
        make(target, **options)


def test_a_gpt_is_scored_by_token_and_samples_without_the_global_generator(job, text_data):
    trained = job(text_data, "gpt", width=32, depth=1, dropout=0.1).train(120)
    assert trained.task(trained.module, trained.data.example()).weight == 2 * 16
    assert trained.outputs()[0].dtype == torch.int64
    assert trained.scores()["accuracy"] > 0.9 > trained.scores()["baseline_accuracy"]
    before = torch.get_rng_state()
    sample = trained.task.figures(trained.module.train())["sample"]
    assert "brown" in sample
    assert trained.task.figures(trained.module) == {"sample": sample}
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.cuda
@pytest.mark.parametrize(("target", "layers", "loss"), CLASSIFIERS)
def test_the_loss_can_be_captured_in_a_cuda_graph(target, layers, loss):
    task, module, batch = make(target, layers, loss)
    task.model.to("cuda")
    batch = {key: column.cuda() for key, column in batch.items()}
    graph = torch.cuda.CUDAGraph()
    with torch.no_grad():
        expected = task(module, batch).value
        with torch.cuda.graph(graph):
            value = task(module, batch).value
    graph.replay()
    torch.testing.assert_close(value, expected)


@pytest.mark.parametrize("more", [{}, {"weight": [1, 2, 5]}])
def test_a_loss_function_that_sums_gets_a_warning(more, caplog):
    for reduction in "mean", "sum":
        assert not caplog.messages
        make(THREE, loss={"_target_": "torch.nn.functional.cross_entropy", "reduction": reduction} | more)
    assert "loss.reduction: is 'sum'" in caplog.text
