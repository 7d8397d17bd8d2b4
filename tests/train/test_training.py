"""The loop, as a user meets it through `runner.run`."""

import json
import math
import shutil
from pathlib import Path

import pytest
import torch

import runner
from runner import RunError, UsageError
from runner.performance.compile import compile_loss
from tests.runs import REPO, assert_same_run, directory, history, weights

pytestmark = pytest.mark.usefixtures("project")

SHORT = ["train.epochs=3", "train.batch_size=128", "model.width=16", "run.device=cpu"]
SCHEDULERS = sorted(path.stem for path in (REPO / "conf" / "scheduler").glob("*.yaml"))


def write(source):
    Path("mine.py").write_text("import torch\nimport runner\n" + source)


@pytest.mark.parametrize(
    "option", [*(f"scheduler={name}" for name in SCHEDULERS), "model=cnn", "experiment=digits_cnn"]
)
def test_the_default_job_reaches_95_percent(option):
    run = runner.run([option])
    assert run["status"] == "finished"
    assert sum(run["rows"].values()) == 1797
    assert run["metrics"]["test/accuracy"] >= 0.95


@pytest.mark.parametrize(
    "option", ["optimizer=sgd", "optimizer=adam", "train.precision=bf16", "train.precision=fp16", "train.ema=0.999"]
)
def test_each_way_of_training_learns(option):
    assert runner.run([option, "train.epochs=6"])["metrics"]["test/accuracy"] >= 0.9


def test_penguins_reach_their_pass_mark(shared_data):
    table = ["data=table", f"data.path={shared_data}/penguins/penguins.csv", "data.target=species"]
    runs = [runner.run([*table, f"seed={seed}", f"data.split.seed={seed}"]) for seed in range(3)]
    assert sum(run["metrics"]["test/accuracy"] for run in runs) / 3 >= 0.96


def test_a_regression_is_scored_in_the_targets_own_units():
    Path("line.csv").write_text("x,y\n" + "".join(f"{x / 7},{1000 + 50 * x}\n" for x in range(300)))
    metrics = runner.run(["data=table", "data.path=line.csv", "data.target=y"])["metrics"]
    assert metrics["test/r2"] > 0.98
    assert 1 < metrics["test/rmse"] < 600 < metrics["test/baseline_rmse"]


def test_each_line_holds_the_learning_rate_that_its_update_used():
    run = runner.run(
        [
            *SHORT,
            "scheduler=multistep",
            "scheduler.lr.milestones=[1,2]",
            "scheduler.lr.gamma=0.5",
            "optimizer.lr=0.01",
            "run.log_every=1",
        ]
    )
    lines = history(run)
    assert [(line["step"], line["epoch"]) for line in lines] == [(step + 1, step // 10) for step in range(30)]
    assert [line["schedule/lr"] for line in lines] == [0.01] * 10 + [0.005] * 10 + [0.0025] * 10
    assert [line["step"] for line in lines if "val/loss" in line] == [10, 20, 30]


def test_a_logged_loss_is_the_mean_over_the_rows_since_the_last_line():
    losses = [line["train/loss"] for line in history(runner.run([*SHORT, "run.log_every=1", "run.root=a"]))]
    by_epoch = history(runner.run([*SHORT, "run.root=b"]))
    rows = [128] * 9 + [1258 - 9 * 128]
    assert by_epoch[0]["train/loss"] == pytest.approx(
        sum(map(math.prod, zip(losses, rows, strict=False))) / 1258, rel=1e-12
    )


def test_max_steps_replaces_epochs_and_the_last_step_is_validated():
    run = runner.run([*SHORT, "train.max_steps=47", "train.eval_every=20"])
    assert [line["step"] for line in history(run) if "val/loss" in line] == [20, 40, 47]


@pytest.mark.parametrize(
    "how",
    ["run.log_every=1", "run.placement=host", "run.checkpoint.every_steps=2", "run.profile=true", "train.eval_every=3"],
)
def test_watching_a_run_does_not_change_its_weights(how):
    torch.testing.assert_close(
        weights(runner.run([*SHORT, how, "run.root=a"])), weights(runner.run(SHORT)), rtol=0, atol=0
    )


def test_accumulation_trains_as_the_whole_batch_does():
    plain = [*SHORT, "model.dropout=0", "optimizer=sgd"]
    torch.testing.assert_close(weights(runner.run([*plain, "train.accumulate=3"])), weights(runner.run(plain)))


def test_batch_norm_is_never_given_a_micro_batch_of_one_row():
    run = runner.run([*SHORT, "model.batch_norm=true", "train.batch_size=251", "train.accumulate=4"])  # 3 rows are left
    assert run["step"] == 18


def test_early_stopping_keeps_and_tests_the_best_weights(cli):
    run = runner.run(["optimizer.lr=0.02", "train.patience=2"])
    losses = {line["step"]: line["val/loss"] for line in history(run) if "val/loss" in line}
    assert run["reason"] == "early_stop"
    assert run["best_step"] == min(losses, key=losses.get) == list(losses)[-3]
    assert run["metrics"]["val/loss"] == min(losses.values())
    assert json.loads(cli("evaluate", run["dir"], "--json").out)["loss"] == pytest.approx(
        run["metrics"]["test/loss"], rel=1e-5
    )


def test_a_monitored_accuracy_is_best_when_highest():
    run = runner.run([*SHORT, "train.monitor=val/accuracy"])
    assert run["metrics"]["val/accuracy"] == max(line["val/accuracy"] for line in history(run))


def test_the_best_weights_are_the_ema_while_training_goes_on_with_the_plain_ones():
    plain, with_ema = runner.run(SHORT), runner.run([*SHORT, "train.ema=0.9"])
    torch.testing.assert_close(weights(with_ema), weights(plain), rtol=0, atol=0)
    assert all(not torch.equal(tensor, weights(with_ema)[key]) for key, tensor in weights(with_ema, "best").items())


def test_without_validation_rows_the_last_weights_are_the_best():
    run = runner.run([*SHORT, "data.split.val=0"])
    torch.testing.assert_close(weights(run, "best"), weights(run), rtol=0, atol=0)
    assert "test/accuracy" in run["metrics"]


def test_a_model_without_parameters_is_still_evaluated():
    Path("t.csv").write_text("x,y\n" + "".join(f"{x / 3},{x / 3 + 0.1}\n" for x in range(100)))
    run = runner.run(
        ["data=table", "data.path=t.csv", "data.target=y", "model=layers", "model.layers=[Identity]", "train.epochs=1"]
    )
    assert run["metrics"]["test/r2"] > 0.5


def test_schedules_run_side_by_side_on_groups_layers_losses_and_setters():
    write("seen = []\ndef setter(value): seen.append(value)\ndef curve(n, scale): return n * scale\n")
    found = []

    def look(run):
        groups = {group["name"]: group for group in run.optimizers["main"].param_groups}
        dropouts = {module.p for module in run.model.modules() if isinstance(module, torch.nn.Dropout)}
        found.append((groups["default"]["lr"], groups["head"]["lr"], groups["head"]["weight_decay"], dropouts))

    ramp = "type:mine.curve,unit:epoch,scale"
    overrides = [
        "optimizer.lr=0.01",
        "optimizer.groups=[{name:head,match:head,lr:0.1}]",
        "scheduler=exponential",
        "scheduler.lr.gamma=0.5",
        f"+scheduler.decay={{target:optimizer.head.weight_decay,{ramp}:0.25}}",
        f"+scheduler.drop={{target:model.*.p,{ramp}:0.125}}",
        f"+scheduler.smooth={{target:loss.label_smoothing,{ramp}:0.25}}",
        f"+scheduler.own={{target:{{_target_:mine.setter}},{ramp}:7}}",
    ]
    run = runner.run([*SHORT, *overrides], callbacks=[look])
    assert found[-1] == (pytest.approx(0.0025), pytest.approx(0.025), 0.5, {0.25})
    assert history(run)[-1]["schedule/smooth"] == 0.5
    assert __import__("mine").seen == [0] * 10 + [7] * 10 + [14] * 10


def test_events_come_in_order():
    seen = []
    events = ("start", "before_step", "after_step", "after_validation", "after_epoch", "end")
    callback = type(
        "Spy", (), {f"on_{name}": lambda _, run, name=name: seen.append((name, run.step)) for name in events}
    )
    runner.run(["train.batch_size=629", "train.epochs=1"], callbacks=[callback()])
    steps = [("before_step", 0), ("after_step", 1), ("before_step", 1), ("after_step", 2)]
    assert seen == [("start", 0), *steps, ("after_validation", 2), ("after_epoch", 2), ("end", 2)]


def test_a_callbacks_state_and_what_it_logged_survive_a_pause():
    write(
        "class Count:\n"
        "    total = 0.0\n"
        "    def on_start(self, run): torch.rand(1)\n"
        "    def on_after_step(self, run):\n"
        "        self.total += torch.rand(()).item() + run.metrics.get('val/loss', 0)\n"
        "        if run.step % 10 == 2: run.log({'my/total': self.total})\n"
        "    def state_dict(self): return self.total\n"
        "    def load_state_dict(self, state): self.total = state\n"
    )
    job = [*SHORT, "callbacks=[{_target_:mine.Count}]"]
    assert runner.run([*job, "run.pause_at=13"])["status"] == "paused"
    resumed = runner.run(job)
    assert_same_run(resumed, runner.run([*job, "run.root=unbroken"]))
    assert all("my/total" in line for line in history(resumed))


@pytest.mark.parametrize(("event", "step"), [("after_step", 1), ("after_epoch", 10), ("start", 1)])
def test_a_function_can_end_the_run(event, step):
    write("def halt(run, reason): run.stop(reason)\n")
    run = runner.run([*SHORT, "train.eval_every=7", f"callbacks=[{{_target_:mine.halt,event:{event},reason:enough}}]"])
    assert (run["status"], run["reason"], run["step"]) == ("finished", "enough", step)
    assert "val/loss" in history(run)[-1]


def test_a_misspelt_event_method_is_refused():
    callback = type("Mine", (), {"on_after_epoc": lambda self, run: None})()
    with pytest.raises(UsageError, match="Did you mean 'on_after_epoch'"):
        runner.run(SHORT, callbacks=[callback])


def test_a_run_leaves_the_callers_torch_as_it_was():
    before = torch.get_rng_state().tolist(), torch.get_num_threads(), torch.are_deterministic_algorithms_enabled()
    runner.run([*SHORT, "run.threads=2"])
    assert (
        torch.get_rng_state().tolist(),
        torch.get_num_threads(),
        torch.are_deterministic_algorithms_enabled(),
    ) == before


def test_an_ordinary_step_never_reads_a_value_back(monkeypatch):
    reads, step = set(), [0]
    for name in ("item", "tolist", "__float__", "__bool__", "cpu", "numpy"):
        original = getattr(torch.Tensor, name)
        monkeypatch.setattr(torch.Tensor, name, lambda *a, _f=original, **k: reads.add(step[0]) or _f(*a, **k))
    options = [
        "train.ema=0.9",
        "train.clip_norm=1",
        "train.accumulate=2",
        "scheduler=cosine",
        "run.checkpoint.every_seconds=null",
    ]
    runner.run([*SHORT, *options], callbacks=[lambda run: step.__setitem__(0, run.step)])
    assert reads - {0} == {10, 20, 30}


@pytest.mark.cuda
@pytest.mark.parametrize("option", ["run.graph=false", "run.placement=host", "train.precision=bf16", "optimizer=sgd"])
def test_an_ordinary_step_on_cuda_neither_waits_nor_warns(option, recwarn):
    def forbid_waiting(run):
        torch.cuda.set_sync_debug_mode("error" if 3 <= run.step < 25 else "default")  # across two epochs' ends

    quiet = ["run.device=cuda", "train.eval_every=30", "run.checkpoint.every_seconds=null", "scheduler=cosine"]
    try:
        assert runner.run([*SHORT, *quiet, option], callbacks=[forbid_waiting])["step"] == 30
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not [warning for warning in recwarn if "capturable" in str(warning.message)]


def test_running_out_of_memory_names_the_remedy():
    write("def task(model, batch): return torch.empty(2**60, dtype=torch.uint8).sum()\n")
    with pytest.raises(RunError, match=r"Out of memory.*train\.accumulate"):
        runner.run([*SHORT, "task=custom", "task._target_=mine.task"])


def test_a_profile_is_a_trace_of_real_steps():
    (trace,) = (directory(runner.run([*SHORT, "run.profile=true"])) / "profile").glob("*.json")
    names = [event.get("name", "") for event in json.loads(trace.read_text())["traceEvents"]]
    assert names.count("aten::cross_entropy_loss") >= names.count("aten::_fused_adamw_") == 10


@pytest.mark.parametrize("first", ["true", "false"])
def test_a_checkpoint_loads_with_or_without_channels_last(first, caplog):
    job = ["model=cnn", "model.width=4", "model.dropout=0", "train.max_steps=6", "optimizer=sgd", "run.device=cpu"]
    runner.run([*job, f"run.channels_last={first}", "run.pause_at=3"])
    resumed = runner.run([*job, f"run.channels_last={first == 'false'}"])
    assert "the bits may differ: run.channels_last" in caplog.text
    torch.testing.assert_close(weights(resumed), weights(runner.run([*job, "run.root=unbroken"])), rtol=1e-3, atol=1e-4)


@pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs a C++ compiler")
def test_a_run_that_was_compiled_resumes_uncompiled(caplog):
    job = ["train.max_steps=8", "model.dropout=0", "model.depth=1", "optimizer=sgd", "run.device=cpu"]
    runner.run([*job, "run.compile=true", "run.pause_at=4"])
    resumed = runner.run(job)
    assert "run.compile True -> False" in caplog.text
    assert "uncompiled" not in caplog.text.replace("test_a_run_that_was_compiled_resumes_uncompiled", "")
    torch.testing.assert_close(weights(resumed), weights(runner.run([*job, "run.root=unbroken"])))


def test_the_compiler_knows_the_option_against_timing_its_kernels():
    assert compile_loss(lambda batch: batch["n"] + 1, deterministic=True)({"n": 1}) == 2  # torch refuses unknown ones.


def test_more_shapes_than_torch_compiles_get_one_warning(monkeypatch, caplog):
    monkeypatch.setattr(torch, "compile", lambda loss, **_: lambda batch: loss(batch))
    loss = compile_loss(lambda batch: batch["x"].sum(), deterministic=False)
    for lengths, warnings in (range(8), 0), (range(8), 0), (range(20), 1):
        assert [loss({"x": torch.ones(length)}) for length in lengths] == list(lengths)
        assert caplog.text.count("a resume may differ in the last bits") == warnings


def test_a_compiler_that_fails_gives_one_line_and_a_plain_run(monkeypatch, caplog):
    def broken(graph, inputs):
        raise OSError("no compiler")

    real = torch.compile
    monkeypatch.setattr(torch, "compile", lambda function, **options: real(function, backend=broken, **options))
    assert_same_run(runner.run([*SHORT, "run.compile=true"]), runner.run([*SHORT, "run.root=plain"]))
    assert caplog.text.count("training uncompiled, because compiling failed") == 1
