"""`run.graph=auto` captures the steps that run none of the user's code, in silence and with the bits of eager ones."""

import functools
import logging

import pytest
import torch
from torch.nn.modules.module import register_module_forward_hook
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

import runner
from runner.performance.graph_capture import GraphCapturer
from tests.devices import needs_real_gpu
from tests.runs import REPO, assert_same_run, weights_at_step

pytestmark = pytest.mark.cuda

SHORT = [
    "run.device=cuda",
    "train.max_steps=30",
    "train.batch_size=8",
    "train.eval_every=12",
    "train.limit_val_batches=2",
]
TICKETS = ["data=table", f"data.path={REPO / 'docs/examples/tickets.csv'}", "data.target=category"]
TEXT = ["data=text", f"data.path={REPO / 'README.md'}", "data.context=32", "model=gpt", "model.dropout=0.1"]
USER_CODE = """
import torch
from runner.model.supervised import Supervised
class Model(torch.nn.Sequential):
    def __init__(self): super().__init__(torch.nn.Flatten(), torch.nn.Linear(64, 10))
def optimizer(params, lr, fused=None, capturable=False):
    return torch.optim.AdamW(params, lr, fused=fused, capturable=capturable)
def task(model, batch): return model(batch).square().mean()
class Task(Supervised):
    def __init__(self, loss, schema): self.loss, self.target, self.names = loss, schema.target, ["loss"]
    def __call__(self, model, batch): return self.loss(model(batch), batch["target"])
    evaluate = __call__
    def score_batches(self, batches): return {}, ()
    def figures(self, *_): return {}
def setter(value, model): next(model.parameters()).data = next(model.parameters()).data.clamp(-value, value)
def loss(): return torch.nn.CrossEntropyLoss()
class Scheduler(torch.optim.lr_scheduler.ConstantLR): pass
def callback(run): run.model.train(run.step % 2 == 0)
"""


def stacked(layer):
    recurrent = f"{{layer:{layer},hidden_size:8,num_layers:2}},{{op:Index,index:0}}"
    layers = f"{{layer:Flatten,start_dim:1,end_dim:2}},{recurrent},{{layer:Flatten}},{{layer:Linear}}"
    return ["model=layers", f"model.layers=[{layers}]"]


@pytest.fixture
def replays(project, monkeypatch):
    calls, replay = [], GraphCapturer._replay
    monkeypatch.setattr(GraphCapturer, "_replay", lambda *arguments: calls.append(replay(*arguments)))
    return calls


def assert_silent(caplog):
    assert not [record for record in caplog.records if record.levelno > logging.DEBUG and "run.graph" in record.message]


@pytest.mark.parametrize(
    "job",
    [
        [],
        ["model=cnn", "data.augment.crop=1", "train.precision=bf16", "logger=histograms"],
        TICKETS,
        [*TICKETS, "model=text"],
        TEXT,
        stacked("RNN"),
        pytest.param(stacked("LSTM"), marks=needs_real_gpu),
        pytest.param([*TEXT, "train.precision=bf16", "train.clip_norm=1"], marks=needs_real_gpu),
        pytest.param(["run.compile=true"], marks=needs_real_gpu),
    ],
    ids=["mlp", "cnn", "table", "text", "gpt", "rnn", "lstm", "gpt-bf16", "compiled"],
)
def test_a_built_in_model_is_captured_and_continues_a_run_that_began_eagerly(replays, caplog, job):
    job = [*SHORT, "scheduler=cosine", *job]
    eager = runner.run([*job, "run.root=eager", "run.graph=false"])
    runner.run([*job, "run.graph=false", "run.pause_at=5"])
    assert not replays
    assert_same_run(runner.run(job), eager)
    assert len(replays) >= 25 - 2 * 3  # The short last batch has its own warm-up.
    assert_silent(caplog)


@pytest.mark.parametrize(
    "options",
    [
        ["model=custom", "model._target_=mine.Model"],
        ["task=custom", "task._target_=mine.task"],
        ["task=custom", "task._target_=mine.Task"],
        ["optimizer=custom", "optimizer._target_=mine.optimizer", "optimizer.lr=0.1"],
        ["callbacks=[{_target_:mine.callback}]"],
        ["loss={_target_:mine.loss}"],
        ["loss={loss_fn:CustLoss,loss_module_name:mine,class_name:loss,param:{}}"],
        ["+scheduler.clip={target:{_target_:mine.setter},type:constant,initial_value:1}"],
        ["scheduler=torch", "scheduler.lr._target_=mine.Scheduler"],
        ["+model.imports=[mine]"],
        ["run.profile=true"],
        ["train.precision=fp16"],
        ["+scheduler.drop={target:model.*.p,type:linear,unit:step,initial_value:0.1,max_value:0.5}"],
    ],
    ids=[
        "model",
        "task",
        "subclass",
        "optimizer",
        "callback",
        "loss",
        "fate",
        "setter",
        "scheduler",
        "imports",
        "profile",
        "fp16",
        "schedule",
    ],
)
def test_the_users_code_and_what_a_graph_cannot_hold_train_eagerly(replays, project, caplog, options):
    (project / "mine.py").write_text(USER_CODE)
    assert runner.run([*SHORT, *options])["step"] == 30
    assert not replays
    assert_silent(caplog)


@pytest.mark.parametrize(
    "register", [register_module_forward_hook, register_optimizer_step_pre_hook, register_optimizer_step_post_hook]
)
def test_a_global_hook_is_called_at_every_step(replays, register):
    calls = []
    with register(lambda *_: calls.append(1)):
        runner.run(SHORT)
    assert len(calls) >= 30
    assert not replays


def test_a_patched_layer_is_called_at_every_step(replays, monkeypatch):
    forward = torch.nn.Linear.forward
    monkeypatch.setattr(torch.nn.Linear, "forward", functools.wraps(forward)(lambda layer, x: forward(layer, x)))
    assert runner.run(SHORT)["step"] == 30
    assert not replays


def test_a_mode_of_torch_sees_every_step(replays):
    with torch.overrides.BaseTorchFunctionMode():
        assert runner.run(SHORT)["step"] == 30
    assert not replays


def test_a_replay_of_a_stored_run_is_captured_too(replays):
    run = runner.run(SHORT)
    replays.clear()
    weights_at_step(run, 8)
    assert len(replays) == 12 - 3  # It goes on to the next line of metrics, against which it is checked.


def test_anomaly_detection_sees_every_step(replays, recwarn):
    with torch.autograd.set_detect_anomaly(True):
        runner.run(SHORT)
    assert not [warning for warning in recwarn if "Error detected" in str(warning.message)]
    assert not replays


@pytest.mark.parametrize(("every", "expected"), [(10, 7), (60, 57 + 10)])
def test_a_value_that_has_changed_must_last_before_the_step_is_captured_again(replays, every, expected):
    decay = f"target:optimizer.weight_decay,type:step,unit:step,initial_value:0.1,step_size:{every},gamma:0.5"
    runner.run([*SHORT, "train.max_steps=120", f"+scheduler.decay={{{decay}}}"])
    assert len(replays) == expected


def test_a_built_in_layer_that_waits_for_the_device_falls_back(replays, caplog):
    job = [*SHORT, "model=layers", "model.layers=[{layer:Flatten},{layer:BatchNorm1d,momentum:null},{layer:Linear}]"]
    run = runner.run(job)
    assert_same_run(run, runner.run([*job, "run.root=eager", "run.graph=false"]))
    weights_at_step(run, 8)
    assert not replays
    assert_silent(caplog)


@pytest.mark.parametrize(("graph", "captured"), [("auto", False), ("true", True)])
def test_a_step_that_needs_much_of_the_free_memory_is_captured_only_on_request(replays, monkeypatch, graph, captured):
    peaks = iter([2**20])
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda *_: next(peaks, 2**30))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda *_: (2**31, 2**32))
    runner.run([*SHORT, f"run.graph={graph}"])
    assert bool(replays) == captured


def test_a_graph_is_kept_when_there_is_no_room_for_that_of_the_last_batch(replays, monkeypatch):
    monkeypatch.setattr(GraphCapturer, "has_room", lambda _: not replays)
    runner.run(["run.device=cuda", "train.epochs=5", "train.batch_size=200"])
    assert len(replays) == 5 * 6 - 3
