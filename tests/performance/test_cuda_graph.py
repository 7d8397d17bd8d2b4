"""The decisions around CUDA graphs, with a capturer that freezes what a graph would; and the real thing, on a GPU."""

import gc
import json
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import runner
from runner.performance import cuda_graph, graph_capture
from tests.devices import DEVICES, needs_real_gpu
from tests.runs import assert_same_run, directory, history

SHORT = ["train.epochs=3", "train.batch_size=100", "model.width=16", "run.log_every=5"]
BY_EPOCH = "+scheduler.drop={target:model.*.p,type:linear,unit:epoch,initial_value:0.1,max_value:0.5}"
BY_STEP = BY_EPOCH.replace("epoch", "step")


class Tape(TorchDispatchMode):
    """Records operations with their host arguments, and replays them on the very same memory, without Python."""

    def __init__(self):
        super().__init__()
        self.operations, self.overwritten = [], []

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        keywords = keywords or {}
        if operation is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("operation not permitted when stream is capturing\nand more")
        if operation._schema.is_mutable or "batch_norm" in operation.name():  # Its schema hides what it changes.
            given = [leaf for leaf in tree_leaves((arguments, keywords)) if isinstance(leaf, torch.Tensor)]
            self.overwritten += [(tensor, tensor.clone()) for tensor in given]
        outcome = operation(*arguments, **keywords)
        if operation.namespace == "aten" and not operation.is_view:
            self.operations.append((operation, arguments, keywords, outcome))
        return outcome

    @torch.no_grad()
    def undo(self):
        for tensor, before in reversed(self.overwritten):
            tensor.data.copy_(before)

    @torch.no_grad()
    def replay(self):
        for operation, arguments, keywords, outcome in self.operations:
            again = operation(*arguments, **keywords)
            for old, new in zip(tree_leaves(outcome), tree_leaves(again), strict=True):
                if isinstance(old, torch.Tensor) and old is not new:
                    old.data.copy_(new)


class TapeCapturer:
    def __init__(self):
        self.captures = self.replays = 0

    def warm_up(self, work):
        return work()

    def capture(self, work):
        tape, rng = Tape(), torch.get_rng_state()
        try:
            with tape:
                work()
        finally:
            tape.undo()
            torch.set_rng_state(rng)
        self.captures += 1

        def replay():
            self.replays += 1
            tape.replay()

        return replay

    def release_pool(self):
        pass


@pytest.fixture
def capturer(project, monkeypatch):
    capturer = TapeCapturer()
    monkeypatch.setattr(cuda_graph, "GraphCapturer", lambda device: capturer)
    monkeypatch.setattr(cuda_graph, "unsupported_reason", lambda train_step, device: None)
    return capturer


@pytest.fixture(params=DEVICES)
def device(request, project):
    """On the CPU, the tape stands in for a graph."""
    if request.param == "cpu":
        request.getfixturevalue("capturer")
    return request.param


def both_ways(*overrides, device="cpu"):
    common = [*SHORT, f"run.device={device}", *overrides]
    eager = runner.run([*common, "run.root=eager", "run.graph=false"])
    graphed = runner.run([*common, "run.root=graphed", "run.graph=true"])
    assert_same_run(graphed, eager)
    return graphed


OPTIONS = [
    [],
    ["train.accumulate=3", "train.clip_norm=0.5", "train.ema=0.9"],
    ["model.batch_norm=true", "data.augment.crop=1", "data.augment.flip=true"],
    ["loss={loss_fn:CrossEntropyLoss,weight:[1,2,3,4,5,6,7,8,9,10]}", "train.accumulate=2"],
    ["run.placement=host", "run.workers=0"],
]


@pytest.mark.parametrize("options", OPTIONS)
def test_a_replayed_step_gives_the_bits_of_an_eager_one(capturer, options):
    both_ways(*options)
    assert (capturer.captures, capturer.replays) == (1, 3 * 12 - cuda_graph.WARM_UP_STEPS)


def test_the_short_last_batch_gets_a_graph_of_its_own(capturer):
    both_ways("train.epochs=6", "train.batch_size=500")
    assert (capturer.captures, capturer.replays) == (2, 18 - 2 * cuda_graph.WARM_UP_STEPS)


def test_metrics_survive_the_ring_buffers_wrapping_around(capturer, monkeypatch):
    monkeypatch.setattr(cuda_graph, "MAX_PENDING_STEPS", 7)
    monkeypatch.setattr("runner.train.meter.MAX_PENDING_STEPS", 7)
    both_ways("run.log_every=100")


def test_a_scheduled_dropout_is_captured_again_when_it_changes(capturer):
    run = both_ways(BY_EPOCH)
    assert capturer.captures == 3
    assert len({line["schedule/drop"] for line in history(run)}) == 3


def test_a_value_that_changes_at_every_step_runs_eagerly_and_says_so(capturer, caplog):
    both_ways(BY_STEP)
    assert capturer.captures == 0
    assert caplog.text.count("steps run eagerly") == 1


def test_a_weight_decay_that_a_callback_sets_is_not_frozen(capturer, project):
    (project / "mine.py").write_text(
        "def decay(run):\n    run.optimizers['main'].param_groups[0]['weight_decay'] += 1\n"
    )
    both_ways("callbacks=[{_target_:mine.decay,event:after_epoch}]")
    assert capturer.captures == 3


def test_a_momentum_that_cycles_under_a_flat_learning_rate_is_not_frozen(capturer):
    one_cycle = ["scheduler.lr._target_=torch.optim.lr_scheduler.OneCycleLR", "+scheduler.lr.div_factor=1"]
    both_ways("scheduler=torch", *one_cycle, "+scheduler.lr.max_lr=0.01", "+scheduler.lr.pct_start=0.5")


def test_a_float64_loss_is_not_rounded(capturer, project, caplog):
    (project / "mine.py").write_text("def task(model, batch): return model(batch).double().square().mean()")
    both_ways("task=custom", "task._target_=mine.task")
    assert "a metric is a float64" in caplog.text


RECORDS = """
import torch
def rows():
    pairs = [[("x", x), ("y", 2 * x + 1)] for x in torch.linspace(-1, 1, 200)[:, None]]
    return [dict(pair[:: 1 if row % 2 else -1]) for row, pair in enumerate(pairs)]
"""


def test_columns_of_one_shape_keep_their_names_in_whatever_order_they_come(capturer, project):
    (project / "mine.py").write_text(RECORDS)
    both_ways("data=custom", "data.train._target_=mine.rows", "data.target=y", "train.batch_size=10", "run.workers=0")
    assert capturer.captures == 2


def test_a_resumed_captured_run_has_the_bits_of_an_unbroken_eager_one(capturer):
    runner.run([*SHORT, "run.device=cpu", BY_EPOCH, "run.root=graphed", "run.graph=true", "run.pause_at=19"])
    both_ways(BY_EPOCH)


def test_a_step_that_waits_for_the_device_says_so_in_one_line_and_trains_eagerly(capturer, project, caplog):
    (project / "mine.py").write_text(
        "def task(model, batch):\n    loss = model(batch).square().mean()\n    return loss * loss.item()\n"
    )
    both_ways("task=custom", "task._target_=mine.task")
    (warning,) = [record.getMessage() for record in caplog.records if "run.graph" in record.getMessage()]
    assert warning.endswith("cannot be captured: operation not permitted when stream is capturing")
    assert capturer.replays == 0


GRADIENT_LOGGER = """
def log(run):
    run.log({f"gradient/{run.step}": sum(param.grad.abs().sum() for param in run.model.parameters())})
    if run.step % 5 == 0:
        run.model.zero_grad()
"""


def test_a_callback_reads_this_steps_gradients_after_eager_steps_and_other_graphs(device, project, caplog):
    (project / "mine.py").write_text(GRADIENT_LOGGER)
    run = both_ways("train.epochs=6", "train.batch_size=500", "callbacks=[{_target_:mine.log}]", device=device)
    assert len({value for line in history(run) for key, value in line.items() if key.startswith("gradient/")}) == 18
    assert "training eagerly" not in caplog.text


def test_a_parameter_that_a_callback_freezes_stops_training(device, project):
    (project / "mine.py").write_text("def freeze(run): next(run.model.parameters()).requires_grad_(run.step < 9)")
    both_ways("callbacks=[{_target_:mine.freeze,event:before_step}]", device=device)


COUNTING_TASK = """
import random
class Task:
    calls = 0
    def __call__(self, model, batch):
        self.calls += 1
        loss = model(batch).square().mean() * (self.calls + random.random())
        return loss * loss.item()
"""


def test_a_failed_capture_leaves_no_trace_in_the_task_or_the_hosts_generators(device, project, caplog):
    (project / "mine.py").write_text(COUNTING_TASK)
    both_ways("task=custom", "task._target_=mine.Task", device=device)
    assert caplog.text.count("cannot be captured") == 1


class QueueingStream:
    """Stands in for the streams of a device that finishes steps only when the host waits for them."""

    def __init__(self):
        self.queued = self.marked = self.done = 0
        self.backlog = []

    def replay(self):
        self.queued += 1
        self.backlog.append(self.queued - self.done)

    def wait_stream(self, _):
        self.marked = self.queued

    def synchronize(self):
        self.done = self.marked


def test_the_host_runs_only_a_few_replays_ahead_and_never_lets_the_device_idle(monkeypatch):
    stream = QueueingStream()
    monkeypatch.setattr(torch.cuda, "Stream", lambda _: stream)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: stream)
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda _: 0)
    graph = SimpleNamespace(replay=stream.replay, pool=lambda: 1)
    monkeypatch.setattr(graph_capture.GraphCapturer, "_record", lambda *_, **__: graph)
    replay = graph_capture.GraphCapturer(torch.device("cpu")).capture(print)
    for _ in range(50):
        replay()
    assert max(stream.backlog) == graph_capture.MAX_QUEUED_REPLAYS
    assert min(stream.backlog[1:]) > 1


@pytest.mark.parametrize(("ended", "routing"), [(False, True), (False, False), (True, False)])
def test_a_pool_is_released_only_if_torch_left_the_capture_open(monkeypatch, ended, routing):
    def refuse(*_):
        raise RuntimeError

    released, graph = [], SimpleNamespace(pool=tuple if ended else refuse)
    monkeypatch.setattr(graph_capture, "_broken_graphs", [])
    monkeypatch.setattr(torch._C, "_cuda_endAllocateToPool", (lambda *_: None) if routing else refuse, raising=False)
    monkeypatch.setattr(torch._C, "_cuda_releasePool", lambda *pool: released.append(pool), raising=False)
    graph_capture._abandon_capture(graph, 0, (7, 0))
    assert (released, graph_capture._broken_graphs) == (([(0, (7, 0))], [graph]) if routing else ([], []))


@pytest.mark.parametrize(("option", "reason"), [("run.device=cpu", "not a CUDA one"), ("train.precision=fp16", "fp16")])
def test_what_cannot_be_captured_says_why(project, caplog, option, reason):
    run = runner.run([*SHORT, option, "run.graph=true"])
    assert reason in caplog.text
    assert json.loads((directory(run) / "provenance.json").read_text())["attempts"][0]["graph"] is False


@pytest.mark.cuda
@pytest.mark.parametrize(
    "options", [*OPTIONS, [BY_EPOCH], [BY_STEP], ["model=cnn", "train.precision=bf16"], ["optimizer=sgd"]]
)
def test_a_cuda_graph_gives_the_bits_of_eager_steps_across_a_resume(project, caplog, options):
    options = ["scheduler=cosine", *options]
    runner.run([*SHORT, "run.device=cuda", *options, "run.root=graphed", "run.graph=true", "run.pause_at=19"])
    both_ways(*options, device="cuda")
    assert "training eagerly" not in caplog.text


@pytest.mark.cuda
@pytest.mark.parametrize("wait", ["loss.item()", "torch.cuda.synchronize()"])
def test_after_a_failed_capture_on_cuda_dropout_goes_on_as_in_an_eager_run(project, caplog, wait):
    (project / "mine.py").write_text(
        f"import torch\ndef task(model, batch):\n    loss = model(batch).square().mean()\n    {wait}\n    return loss\n"
    )
    both_ways("task=custom", "task._target_=mine.task", device="cuda")
    assert caplog.text.count("cannot be captured") == 1


@pytest.mark.cuda
def test_a_capturer_takes_the_stream_of_one_that_is_gone_and_never_that_of_one_in_use():
    device = torch.device("cuda", 0)
    first, second = graph_capture.GraphCapturer(device), graph_capture.GraphCapturer(device)
    stream = first.stream
    assert second.stream is not stream
    del first
    assert graph_capture.GraphCapturer(device).stream is stream


@pytest.mark.cuda
@needs_real_gpu
def test_runs_in_one_process_leave_no_more_memory_behind_than_the_first(project):
    left = []
    for seed in range(4):
        runner.run([*SHORT, "run.device=cuda", "run.graph=true", f"seed={seed}"])
        gc.collect()
        left.append(torch.cuda.memory_allocated())
    assert left[-1] <= left[0]


@pytest.mark.cuda
@needs_real_gpu
def test_slow_replays_do_not_pile_up_on_cuda():
    done, matrix = torch.zeros((), device="cuda"), torch.ones(4096, 4096, device="cuda")
    seen = torch.zeros(()).pin_memory()

    def step():
        matrix @ matrix  # This takes the device far longer than a replay takes the host.
        done.add_(1)

    capturer = graph_capture.GraphCapturer(done.device)
    capturer.warm_up(step)
    replay, backlog = capturer.capture(step), []
    done.zero_()
    for queued in range(1, 61):
        replay()
        seen.copy_(done, non_blocking=True)
        backlog.append(queued - int(seen))
    torch.cuda.synchronize()
    assert int(seen) == 60
    assert max(backlog) <= graph_capture.MAX_QUEUED_REPLAYS


@pytest.mark.cuda
@needs_real_gpu
def test_after_cuda_breaks_off_a_capture_memory_is_freed_and_the_next_capture_works():
    count = torch.zeros((), device="cuda")
    capturer = graph_capture.GraphCapturer(count.device)

    def broken():
        count.add_(1)
        torch.cuda.set_sync_debug_mode("default")  # So that the wait reaches CUDA.
        count.item()

    with pytest.raises(RuntimeError, match="captur"):
        capturer.capture(broken)
    capturer.release_pool()
    torch.cuda.empty_cache()
    reserved = torch.cuda.memory_reserved()
    block = torch.empty(2**28, dtype=torch.uint8, device="cuda")
    block.record_stream(capturer.stream)  # An allocator in capture state puts off freeing such a block for ever.
    del block
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() <= reserved
    capturer.capture(lambda: count.add_(1))()
    assert count.item() == 1
