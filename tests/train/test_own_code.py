"""Modules, tasks and callbacks as researchers write them."""

import json
from pathlib import Path

import pytest
import torch

import runner
from runner import UsageError
from tests.runs import assert_same_run, history, result, weights

pytestmark = pytest.mark.usefixtures("project")

SHORT = ["train.epochs=2", "train.batch_size=256", "run.device=cpu"]
MODULE = [*SHORT, "model=custom", "model._target_=mine.Net"]
TASK = ["task=custom", "task._target_=mine.task"]
HEADER = "import torch, runner\nfrom torch import nn\nfrom torch.nn.functional import cross_entropy\n"


def write(source):
    Path("mine.py").write_text(HEADER + source)


def resumes_to_the_bit(*job, at=3):
    runner.run([*job, f"run.pause_at={at}"])
    resumed = runner.run(list(job))
    assert_same_run(resumed, runner.run([*job, "run.root=unbroken"]))
    return resumed


def test_lazy_layers_work_under_a_task_of_ones_own():
    write("""
def Net(): return nn.Sequential(nn.Flatten(), nn.LazyLinear(8), nn.LazyBatchNorm1d(), nn.LazyLinear(10))
def task(model, batch): return cross_entropy(model(batch["image"]), batch["target"])
""")
    assert weights(resumes_to_the_bit(*MODULE, *TASK, "train.ema=0.9"))["2.num_batches_tracked"] == 10


def test_a_lazy_layer_that_is_never_called_is_named():
    write("""
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.spare = nn.LazyLinear(10), nn.LazyLinear(3)
    def forward(self, image): return self.head(image.flatten(1))
""")
    with pytest.raises(runner.UsageError, match=r"model\.spare\.weight belongs to a lazy layer"):
        runner.run(MODULE)


def test_a_frozen_part_stays_in_eval_mode_and_a_trainable_one_does_not():
    write("""
def Net():
    frozen = nn.BatchNorm1d(64).eval().requires_grad_(False)
    return nn.Sequential(nn.Flatten(), frozen, nn.BatchNorm1d(64).eval(), nn.Linear(64, 10))
""")
    last = weights(runner.run(MODULE))
    assert (last["1.num_batches_tracked"], last["2.num_batches_tracked"]) == (0, 10)


def test_a_module_that_acts_on_a_change_of_mode_is_told_when_training_goes_on():
    write("""
class Net(nn.Linear):
    def __init__(self): super().__init__(64, 10)
    def forward(self, x): return super().forward(x.flatten(1))
    def train(self, mode=True):
        self.merged = not mode
        return super().train(mode)
""")
    merged = set()
    runner.run(MODULE, callbacks=[lambda run: merged.add(run.model.merged)])
    assert merged == {False}


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_sgd_takes_a_parameter_that_gets_its_first_gradient_late(precision):
    write("""
class Net(nn.Linear):
    def __init__(self):
        super().__init__(64, 10)
        self.late, self.calls = nn.Parameter(torch.zeros(10)), nn.Buffer(torch.tensor(0))
    def forward(self, x):
        self.calls += self.training
        return super().forward(x.flatten(1)) + (self.late if self.calls > 4 else 0)
""")
    assert weights(resumes_to_the_bit(*MODULE, "optimizer=sgd", f"train.precision={precision}"))["late"].any()


def test_an_operation_without_a_deterministic_kernel_stops_neither_a_model_nor_a_callback(caplog):
    write("""
class Net(nn.Linear):
    def __init__(self):
        super().__init__(64, 10)
        self.norm = nn.BatchNorm2d(1)
    def forward(self, x):
        x = nn.MaxUnpool2d(2)(*nn.MaxPool2d(2, return_indices=True)(self.norm(x)))
        return super().forward(x.flatten(1))
def look(run): torch.zeros(3).put_(torch.tensor([0]), torch.ones(1))
""")
    resumes_to_the_bit(*MODULE, "callbacks=[{_target_:mine.look}]")
    for name in ("max_unpooling2d_forward_out", "put_"):
        assert caplog.text.count(f"{name} has no deterministic kernel") == 3  # once in each attempt


HEAD = """
class task(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.head = nn.BatchNorm1d(10), nn.Linear(10, 10)
    def forward(self, model, batch):
        loss = cross_entropy(self.head(self.norm(model(batch))), batch["target"])
        own = {"bias": self.head.bias[0], "seen": self.norm.num_batches_tracked, "training": self.training}
        return runner.Loss(loss, metrics=own)
"""


def test_a_task_that_is_a_module_is_evaluated_in_eval_mode():
    write(HEAD)
    last = history(runner.run([*SHORT, *TASK]))[-1]
    assert (last["train/training"], last["val/training"], last["val/seen"]) == (1, 0, 10)


def test_a_metric_that_is_a_live_tensor_is_logged_as_it_was_at_its_step():
    write(HEAD)
    first = history(resumes_to_the_bit(*SHORT, *TASK))[0]
    assert first["train/seen"] == pytest.approx((256 * (1 + 2 + 3 + 4) + 234 * 5) / 1258)


def test_the_test_uses_the_parameters_that_the_task_had_at_the_best_validation(cli):
    write(HEAD)
    run = resumes_to_the_bit(*SHORT, *TASK, "train.ema=0.5", "train.monitor=val/seen", "train.monitor_mode=min", at=7)
    assert (run["best_step"], run["metrics"]["test/seen"]) == (5, 5)
    assert run["metrics"]["test/bias"] == run["metrics"]["val/bias"]
    scored = cli("evaluate", run["dir"], "--json")
    assert "loss" in json.loads(scored.out)
    assert "task has parameters of its own" in scored.err


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ("metrics={'each': output[:, 0]}", r"task: the metric 'each' must be one number.*\[256\]"),
        ("metrics={'note': 'good'}", "task: the metric 'note' must be one number"),
        ("metrics={'loss': output.sum()}", "task: 'loss' is the name"),
        ("weight=batch['target']", "task: the weight must be one number"),
        ("outputs=output", r"task: Loss.outputs must be a tuple of tensors"),
    ],
)
def test_a_loss_with_a_wrong_field_says_which(extra, message):
    write(f"def task(model, batch):\n    output = model(batch)\n    return runner.Loss(output.mean(), {extra})\n")
    with pytest.raises(UsageError, match=message):
        runner.run([*SHORT, *TASK])


def test_a_parameter_group_that_a_callback_adds_is_refused():
    def add(run):
        run.optimizers["main"].add_param_group({"params": [torch.zeros(1, requires_grad=True)]})

    with pytest.raises(UsageError, match="requires_grad"):
        runner.run(SHORT, callbacks=[add])


def test_what_is_logged_at_the_end_reaches_the_result():
    write("def last(run): run.log({'test/mine': 7})\n")
    run = runner.run([*SHORT, "callbacks=[{_target_:mine.last,event:end}]"])
    assert result(run)["metrics"]["test/mine"] == 7


def test_tied_weights_stay_tied_under_ema_and_across_a_resume():
    write("""
def Net():
    net = nn.Sequential(nn.Flatten(), nn.Linear(64, 64), nn.Linear(64, 64), nn.Linear(64, 10))
    net[2].weight = net[1].weight
    return net
""")
    best = weights(resumes_to_the_bit(*MODULE, "train.ema=0.9", "train.clip_norm=1"), "best")
    assert torch.equal(best["1.weight"], best["2.weight"])
