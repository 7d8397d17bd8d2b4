"""`run.checkpoint.frozen=once` gives the bits of `always`, and stores what does not train only once."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import runner
from runner.frozen import tensors
from runner.state.checkpoints import read_checkpoint
from runner.state.weights import load_weights
from tests import disk
from tests.adapters import ADAPTED, ONCE, assert_same_models, formats, whole_weights, write_project
from tests.resuming import SMALL, at_step, kill_at, train
from tests.runs import ENV, directory, weights


@pytest.fixture(autouse=True)
def _adapters(project):
    write_project(project)


def unbroken(*overrides, callbacks=()):
    return train(*overrides, "run.root=always", callbacks=callbacks)


def copies_of(tensor, run):
    data = tensor.numpy().tobytes()
    return sum(file.read_bytes().count(data) for file in directory(run).rglob("*") if file.is_file())


def test_a_frozen_tensor_is_on_the_disk_once_even_if_it_is_tied():
    kept = "train.ema=0.9", "run.checkpoint.keep_every=4"
    once, always = train(*ADAPTED, *kept, ONCE), unbroken(*ADAPTED, *kept)
    assert_same_models(once, always)
    assert (directory(once).name, formats(once), formats(always)) == (directory(always).name, {2}, {1})
    assert copies_of(torch.load("base.pt")["first.weight"], once) == 1
    assert {key.partition(".")[0] for key in weights(once, "best")} == {"adapter", "norm"}
    for run in once, always:
        _, state = runner.Checkpoints(directory(run) / "checkpoints").load(repair=False)
        assert state["model"]["base.first.weight"] is state["model"]["base.second.weight"]
        assert state["model"]["base.first.bias"] is not state["model"]["base.second.bias"]  # They are merely equal.
        torch.testing.assert_close(state["best"]["weights"], dict(weights(always, "best")), rtol=0, atol=0)
        assert state["model"]._metadata["norm"] == {"version": 2}


KEEPING = """
import adapters

class Keeping(adapters.Adapted):
    def _load_from_state_dict(self, state, prefix, *arguments):
        self.base.scale = state["base.scale"]
        super()._load_from_state_dict(state, prefix, *arguments)

def change(run):
    if run.step > 14:
        run.model.base.scale.mul_(30)
"""


def test_a_module_that_keeps_a_loaded_tensor_loses_no_later_change_to_it():
    Path("keeping.py").write_text(KEEPING)
    job = *ADAPTED, "model._target_=keeping.Keeping", "callbacks=[{_target_:keeping.change}]", "train.max_steps=16"
    train(*job, ONCE, "run.pause_at=12")
    once = train(*job, ONCE)
    assert whole_weights(once, "last")["base.scale"].tolist() == [900] * 3
    assert whole_weights(once, "best")["base.scale"].tolist() == [1] * 3


def test_a_state_that_was_read_goes_through_torch_save():
    _, state = runner.Checkpoints(directory(train(*ADAPTED, ONCE)) / "checkpoints").load(repair=False)
    torch.save(state["model"], "model.pt")
    torch.testing.assert_close(torch.load("model.pt"), state["model"])


def test_stored_code_rebuilds_frozen_tensors_without_the_projects_file(cli):
    run = train(*ADAPTED, ONCE)
    shutil.rmtree(directory(run) / "frozen")
    Path("adapters.py").unlink()
    del sys.modules["adapters"]
    scores = json.loads(cli("evaluate", directory(run), "--stored-code", "--json").out)
    assert scores["accuracy"] == run["metrics"]["test/accuracy"]


def test_the_best_weights_and_the_saver_hold_no_copy_of_their_own():
    seen = []

    def look(run):
        held = run.checkpointer.frozen.share(run.model.state_dict())["base.first.weight"]
        shapes = [buffer.shape for buffer in run.checkpointer.saver._buffers.values()]
        seen.append((run.validation.best.weights["base.first.weight"] is held, held.shape in shapes))

    train(*ADAPTED, "run.pause_at=10")
    train(*ADAPTED, ONCE, "run.checkpoint.every_steps=1", callbacks=[at_step(12, look)])
    assert seen == [(True, False)]


def test_with_nothing_frozen_the_run_keeps_format_1_and_its_bytes():
    once, always = train(*ADAPTED, "+model.train_base=true", ONCE), unbroken(*ADAPTED, "+model.train_base=true")
    assert formats(once) == {1}
    assert list(disk.contents(directory(once) / "weights").values()) == list(
        disk.contents(directory(always) / "weights").values()
    )


def test_init_freeze_counts_and_so_do_the_statistics_of_a_frozen_batch_norm():
    options = *SMALL, "model.batch_norm=true", "init.freeze=[hidden]"
    kill_at(17, *options, ONCE, "run.checkpoint.every_steps=5")
    once = train(*options, ONCE)
    assert_same_models(once, unbroken(*options))
    assert list(weights(once)) == ["layers.head.bias", "layers.head.weight"]


def test_a_frozen_teacher_in_the_task_is_stored_once():
    options = *ADAPTED, "task=custom", "task._target_=adapters.Distil"
    train(*options, ONCE, "run.pause_at=12")
    once = train(*options, ONCE)
    assert_same_models(once, unbroken(*options))
    _, state = runner.Checkpoints(directory(once) / "checkpoints").load(repair=False)
    assert copies_of(state["task"]["teacher.weight"], once) == 1


CHANGES = {
    "through .data": lambda base: base.first.weight.data.mul_(1.001),
    "a new .data": lambda base: setattr(base.first.weight, "data", base.first.weight * 1.001),
    "a new parameter": lambda base: setattr(base.first, "bias", torch.nn.Parameter(base.first.bias + 0.001, False)),
    "the sign of a zero": lambda base: base.first.bias.data.neg_(),
    "a buffer": lambda base: base.scale.mul_(1.001),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_frozen_tensor_that_changes_is_saved_and_the_best_weights_keep_the_old_one(change):
    options = *ADAPTED, "train.monitor=val/loss", "train.monitor_mode=max", "run.checkpoint.every_steps=2"
    callbacks = [at_step(11, lambda run: CHANGES[change](run.model.base))]
    always = unbroken(*options, callbacks=callbacks)
    train(*options, ONCE, "run.pause_at=14", callbacks=callbacks)
    resumed, once = train(*options, ONCE), train(*options, ONCE, "run.root=once", callbacks=callbacks)
    assert_same_models(resumed, always)
    assert resumed["best_step"] < 11
    for which in "best", "last":  # What is stored where does not depend on the pause either.
        files = (directory(run) / "weights" / f"{which}.safetensors" for run in (resumed, once))
        assert len({file.read_bytes() for file in files}) == 1


def test_a_layer_that_a_callback_freezes_and_later_unfreezes_loses_nothing():
    class Thaw:
        def on_before_step(self, run):
            run.model.base.requires_grad_(run.step >= 12)

    options = *ADAPTED, "+model.train_base=true"
    paused = train(*options, ONCE, "run.pause_at=11", callbacks=[Thaw()])
    assert "base.first.weight" not in weights(paused)
    assert_same_models(train(*options, ONCE, callbacks=[Thaw()]), unbroken(*options, callbacks=[Thaw()]))


@pytest.mark.parametrize(("keys", "format"), [("once always", 1), ("always once", 2), ("once always once", 2)])
def test_the_key_can_change_between_attempts(keys, format):
    *earlier, last = (f"run.checkpoint.frozen={key}" for key in keys.split())
    for number, key in enumerate(earlier, start=1):
        train(*ADAPTED, key, f"run.pause_at={6 * number}")
    run = train(*ADAPTED, last, "run.checkpoint.every_steps=2")
    assert_same_models(run, unbroken(*ADAPTED))
    assert (formats(run), (directory(run) / "frozen").exists()) == ({format}, format == 2)


def test_a_checkpoint_that_is_kept_keeps_its_frozen_tensors():
    train(*ADAPTED, ONCE, "run.checkpoint.keep_every=4", "run.pause_at=4")
    run = directory(train(*ADAPTED, "run.checkpoint.every_steps=2"))
    kept = read_checkpoint(run / "checkpoints/step-000000004", 4)
    assert torch.equal(kept["model"]["base.first.weight"], torch.load("base.pt")["first.weight"])


def test_a_kill_at_any_operation_of_the_first_and_the_last_save_loses_nothing(monkeypatch):
    options = *ADAPTED, "train.max_steps=2", "run.checkpoint.every_steps=1", "run.checkpoint.keep=1"
    always, operations = unbroken(*options), []

    def keep_a_copy(name, target):
        """A kill leaves what is on the disk at that instant."""
        is_wanted = name in ("replace", "rename", "unlink", "rmdir", "mkdir") and "outputs/" in str(target)
        if is_wanted and any(Path("outputs").glob("*/model.json")):
            operations.append(name)
            shutil.copytree("outputs", f"killed-{len(operations)}")

    with monkeypatch.context() as patch:
        disk.intercept(patch, keep_a_copy)
        train(*options, ONCE)
    states = {}
    for number in range(1, len(operations) + 1):
        root = Path(f"killed-{number}")
        states.setdefault(frozenset(path.relative_to(root) for path in root.rglob("*")), root)
    assert len(states) > 10
    for root in states.values():
        shutil.rmtree("outputs")
        root.rename("outputs")
        (run,) = Path("outputs").glob("*-*")
        if (run / "weights/best.safetensors").exists():
            assert json.loads((run / "model.json").read_text())["format"] == 2
            load_weights(run / "weights/best.safetensors")
        assert_same_models(train(*options, ONCE), always)
        assert not list(run.rglob("*.partial"))


def test_a_file_that_is_lost_while_the_run_trains_is_written_again(caplog):
    def remove(run):
        run.checkpointer.wait()
        shutil.rmtree(run.dir / "frozen")

    once = train(*ADAPTED, ONCE, "run.checkpoint.every_steps=5", callbacks=[at_step(7, remove)])
    assert "written again from memory" in caplog.text
    assert_same_models(once, unbroken(*ADAPTED))


def test_two_ranks_resume_to_the_bits_of_always(project):
    script = f"""
import runner, shutil, os
options = {[*ADAPTED, "train.ema=0.9"]!r}
runner.run([*options, "run.root=always"])
paused = runner.run([*options, {ONCE!r}, "run.pause_at=12"])
if os.environ["RANK"] == "0":
    shutil.rmtree(paused["dir"] + "/frozen")
runner.run([*options, {ONCE!r}])
"""
    (project / "both.py").write_text(script)
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2", "both.py"]
    done = subprocess.run(command, env=ENV, capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stderr.count("It was rebuilt")) == (0, 1), done.stderr
    assert_same_models(*project.glob("outputs/*-*"), *project.glob("always/*-*"))


def test_a_run_that_would_gain_much_says_so(monkeypatch, caplog):
    def hints(*overrides):
        caplog.clear()
        train(*ADAPTED, "run.resume=restart", "run.pause_at=1", *overrides)
        return caplog.text.count("run.checkpoint.frozen=once")

    assert hints() == 0
    monkeypatch.setattr(tensors, "_HINT_BYTES", 10_000)
    assert (hints(), hints(ONCE), hints("+model.train_base=true")) == (1, 0, 0)
