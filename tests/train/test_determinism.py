"""Exact resume where torch's deterministic mode is not enough."""

import copy
import random
from pathlib import Path

import pytest
import torch
from torch import nn

import runner
from runner.data.loader import StepBatch
from runner.train import torch_settings
from runner.train.determinism import DeterminismFallback, avoid_cudnn_dropout
from runner.train.undo import StepUndo
from tests.devices import DEVICES, needs_real_gpu
from tests.runs import assert_same_run, weights

MODELS = """
import torch
from torch import nn

class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.rnn, self.head = getattr(nn, kind)(8, 8, num_layers=2, dropout=0.5, batch_first=True), nn.Linear(8, 10)
    def forward(self, x):
        return self.head(self.rnn(x.reshape(-1, 8, 8))[0][:, -1])

class Pooled(nn.Module):
    def __init__(self):
        super().__init__()
        features = [nn.Conv2d(1, 4, 2), nn.BatchNorm2d(4), nn.Dropout(), nn.AdaptiveAvgPool2d(2)]
        self.layers = nn.Sequential(*features, nn.Flatten(), nn.Linear(16, 10))
        self.register_buffer("draws", torch.zeros(()))
    def forward(self, x):
        if self.training:
            self.draws += torch.rand((), device=x.device)
        return self.layers(x.reshape(-1, 1, 8, 8))
"""
SHORT = ["run.device=cuda", "model=custom", "train.max_steps=12", "train.eval_every=5"]


@pytest.fixture
def models(project):
    Path("mine.py").write_text(MODELS)


class Task:
    """It changes all that a forward pass can. From its call number `fails_from`, one operation has no kernel."""

    def __init__(self, device, fails_from):
        self.fails_from, self.calls, self.losses = fails_from, 0, []
        self.model = nn.Sequential(nn.BatchNorm1d(3), nn.Dropout()).to(device)
        self.total, self.large = torch.zeros((), device=device), torch.zeros(2**19, device=device)
        self.key, self.codebook = nn.Linear(1, 1).to(device).requires_grad_(False), nn.Linear(1, 1).to(device)
        self.constant = torch.ones(1, device=device).expand(3)

    def __call__(self, batch):
        self.calls += 1
        loss = self.model(batch.pop("x")).sum().detach() + random.random() + torch.rand(()).item()
        self.total += loss
        self.key.weight.add_(1)
        self.key.bias.data = self.key.bias.data + 1
        self.codebook.weight.data.add_(1)
        if self.calls == 1:
            self.large += 1
            self.losses.append(loss)
        if self.calls >= self.fails_from:
            torch.zeros(3).put_(torch.tensor([0]), torch.ones(1))

    def state_dict(self):
        return {"losses": self.losses}

    def load_state_dict(self, state):
        self.losses = state["losses"]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("fails_from", [1, 2])
def test_a_retry_leaves_no_trace_in_generators_parameters_buffers_the_task_or_the_batch(device, fails_from):
    def train(fails_from):
        random.seed(0)
        torch.manual_seed(0)
        task = Task(device, fails_from)
        fallback = DeterminismFallback(StepUndo([task], device))
        for _ in range(4):
            columns = {"x": torch.arange(12.0, device=device).view(4, 3)}
            fallback(lambda columns=columns: task(columns), "", StepBatch([(columns, 4)], 4))
        modules = [module.state_dict() for module in (task.model, task.key, task.codebook)]
        return fallback.fell_back, [task.calls, task.losses, task.total, task.large, modules]

    with torch_settings.applied(torch.device("cpu"), deterministic=True, tf32=False):
        (retried, state), (plain_retried, plain_state) = train(fails_from), train(99)
    assert (retried, plain_retried) == (True, False)
    torch.testing.assert_close(state, plain_state, rtol=0, atol=0)


def test_only_a_phases_first_steps_and_first_shapes_pay_for_a_snapshot(monkeypatch):
    fallback, taken = DeterminismFallback(), []
    monkeypatch.setattr(fallback.step_undo, "snapshot", lambda batch: taken.append(batch.rows))
    with torch_settings.applied(torch.device("cpu"), deterministic=True, tf32=False):
        for step, width in enumerate([1, 1, 1, 2, 1, 2, 3, 4, 5, 6]):
            for phase in "ab":
                fallback(lambda: None, phase, StepBatch([({"x": torch.zeros(width), "names": []}, 1)], step))
    assert taken == [0, 0, 1, 1, 3, 3, 6, 6, 7, 7]


@pytest.mark.parametrize(("rows", "calls"), [(4, 5), (2, 4)], ids=["known shape", "new shape"])
def test_a_late_retry_is_undone_for_a_new_shape_and_otherwise_warns(caplog, rows, calls):
    task = Task("cpu", fails_from=4)
    fallback = DeterminismFallback(StepUndo([task]))
    with torch_settings.applied(torch.device("cpu"), deterministic=True, tf32=False):
        for size in (4, 4, 4, rows):
            columns = {"x": torch.rand(size, 3)}
            fallback(lambda columns=columns: task(columns), "", StepBatch([(columns, size)], size))
    assert task.calls == calls
    assert ("may leave a trace" in caplog.text) == (calls == 5)


def test_a_task_that_has_no_state_before_its_first_step_is_rolled_back_all_the_same():
    task = Task("cpu", fails_from=99)
    del task.losses
    undo = StepUndo([task]).snapshot(StepBatch([], 0))
    task.losses = [1.0]
    undo()
    assert not hasattr(task, "losses")


@pytest.mark.cuda
@pytest.mark.parametrize("graph", ["false", "true"])
def test_a_pool_without_a_deterministic_kernel_draws_and_counts_once_in_each_attempt(models, caplog, graph):
    job = [*SHORT, "model._target_=mine.Pooled", f"run.graph={graph}"]
    runner.run([*job, "run.pause_at=6"])
    resumed, plain = weights(runner.run(job)), weights(runner.run([*job, "run.root=plain", "run.deterministic=false"]))
    assert resumed["layers.1.num_batches_tracked"] == 12
    assert resumed["draws"] == plain["draws"]  # The weights may differ, as that kernel adds in any order.
    assert "training eagerly" not in caplog.text


@pytest.mark.parametrize(
    ("layers", "dropout", "training", "cudnn"),
    [(2, 0.5, True, False), (2, 0.5, False, True), (2, 0.0, True, True), (1, 0.5, True, True)],
)
@pytest.mark.parametrize("kind", [nn.RNN, nn.LSTM, nn.GRU])
def test_only_recurrent_dropout_runs_without_cudnn(kind, layers, dropout, training, cudnn):
    class Spy(kind):
        def forward(self, x):
            return self, torch.backends.cudnn.enabled

    layer = Spy(2, 2, num_layers=layers)
    avoid_cudnn_dropout([layer])
    layer = copy.deepcopy(layer).train(training)
    layer.dropout = dropout  # As a schedule would.
    assert layer(None) == (layer, cudnn)
    assert torch.backends.cudnn.enabled


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("kind", "option"),
    [
        ("RNN", "run.graph=false"),
        pytest.param("GRU", "run.graph=false", marks=needs_real_gpu),
        pytest.param("LSTM", "run.graph=false", marks=needs_real_gpu),
        pytest.param("LSTM", "run.graph=true", marks=needs_real_gpu),
        pytest.param("LSTM", "train.precision=bf16", marks=needs_real_gpu),
    ],
)
def test_stacked_recurrent_layers_with_dropout_resume_to_the_bit(models, kind, option):
    def watch(run):
        if run.step == 1:
            run.model.rnn.register_forward_hook(lambda *call: nodes.add(type(call[2][0].grad_fn).__name__))

    job, nodes = [*SHORT, "model._target_=mine.Recurrent", f"+model.kind={kind}", option], set()
    runner.run([*job, "run.pause_at=7"])
    assert_same_run(runner.run(job), runner.run([*job, "run.root=unbroken"], callbacks=[watch]))
    assert nodes
    assert not [name for name in nodes if "Cudnn" in name]
