"""Every reader of a run gets its frozen tensors, and rebuilds those that are lost if their source still has them."""

import copy
import importlib
import shutil
from pathlib import Path

import pytest
import torch

import runner
from tests import disk
from tests.adapters import ADAPTED, ONCE, assert_same_models, formats, whole_weights, write_base, write_project
from tests.resuming import SMALL, train
from tests.runs import directory, weights, weights_at_step

PLAIN = [*ADAPTED, "model._target_=adapters.Plain"]
"""Its base is random, unless `init.source` gives it one."""


@pytest.fixture(autouse=True)
def _adapters(project):
    write_project(project)


def largest(run):
    return max(directory(run).glob("frozen/*"), key=lambda file: file.stat().st_size)


def flip(run):
    data = bytearray(largest(run).read_bytes())
    data[-5] ^= 1
    largest(run).write_bytes(data)


def truncate(run):
    file = largest(run)
    file.write_bytes(file.read_bytes()[:-1])


def remove(run):
    shutil.rmtree(directory(run) / "frozen")


def assert_equal(one, other):
    torch.testing.assert_close(dict(one), dict(other), rtol=0, atol=0)


@pytest.mark.parametrize("damage", [None, flip])
def test_readers_get_the_whole_model_from_a_moved_run_and_write_nothing(cli, damage):
    always, once = directory(train(*ADAPTED, "run.root=always")), directory(train(*ADAPTED, ONCE)).rename("moved")
    if damage:
        damage(once)
    before = disk.contents(once)
    assert_equal(runner.load(once).model.module.state_dict(), weights(always, "best"))
    for flags in [], ["--step", 13]:
        scored = cli("evaluate", once, *flags)
        assert (scored.status, scored.out) == (0, cli("evaluate", always, *flags).out)
    exported = cli("export", once, "--out", "once.safetensors")
    assert ("It was rebuilt" in exported.err) == bool(damage)
    cli("export", always, "--out", "always.safetensors")
    assert Path("once.safetensors").read_bytes() == Path("always.safetensors").read_bytes()
    assert disk.contents(once) == before


@pytest.mark.parametrize("damage", [flip, truncate, remove])
def test_a_resume_rebuilds_them_from_the_pretrained_model(caplog, damage):
    paused = directory(train(*ADAPTED, ONCE, "run.pause_at=12"))
    before = disk.contents(paused / "frozen")
    damage(paused)
    assert_same_models(train(*ADAPTED, ONCE), train(*ADAPTED, "run.root=always"))
    assert caplog.text.count("It was rebuilt from the model that the config") == 1
    assert disk.contents(paused / "frozen") == before


def test_a_rerun_of_a_finished_run_repairs_them_together_with_its_views():
    run = directory(train(*ADAPTED, ONCE))
    before = disk.contents(run)
    for lost in [], ["weights/best.safetensors", "weights/last.safetensors", "model.json"]:
        remove(run)
        for view in lost:
            (run / view).unlink()
        train(*ADAPTED)
        assert disk.contents(run) == before


def test_they_are_rebuilt_after_the_checkpoints_were_deleted_to_save_space():
    run = directory(train(*SMALL, "init.freeze=[hidden]", ONCE))
    expected = whole_weights(run, "best")
    shutil.rmtree(run / "checkpoints")
    remove(run)
    assert_equal(runner.load(run).model.module.state_dict(), expected)  # Here the source is the seed.


@pytest.mark.parametrize("source", ["another base", "no base"])
def test_if_the_source_does_not_have_them_the_error_says_so_and_nothing_is_lost(cli, source):
    paused = directory(train(*ADAPTED, ONCE, "run.pause_at=12"))
    flip(paused)
    write_base(seed=1) if source == "another base" else Path("base.pt").unlink()
    before = {folder: disk.contents(paused / folder) for folder in ("checkpoints", "weights", "frozen")}
    for command in [*ADAPTED, ONCE], ["evaluate", paused]:
        ended = cli(*command)
        assert (ended.status, "Traceback" in ended.err) == (1, False)
        assert f"model.base.first.weight in {largest(paused).absolute()} is damaged" in ended.err
        assert "cannot be rebuilt from its source" in ended.err
        assert ("builds: the hash does not agree" if source == "another base" else "base.pt") in ended.err
    assert before == {folder: disk.contents(paused / folder) for folder in before}
    write_base()
    assert_same_models(train(*ADAPTED, ONCE), train(*ADAPTED, "run.root=always"))


def test_a_finished_run_that_cannot_be_repaired_still_gives_its_result(caplog):
    finished = train(*ADAPTED, ONCE)
    flip(finished)
    write_base(seed=1)
    assert train(*ADAPTED, ONCE) == finished
    assert "cannot be rebuilt from its source" in caplog.text


@pytest.mark.parametrize("part", ["", "checkpoints/step-000000020", "weights/best.safetensors"])
def test_such_a_run_is_an_init_source_and_its_child_is_rebuilt_from_it(caplog, part):
    parents = [directory(train(*ADAPTED, ONCE)), directory(train(*ADAPTED, "run.root=always"))]
    options = [[*PLAIN, f"init.source={parent / part}", "name=child", ONCE] for parent in parents]
    children = [train(*child) for child in options]
    assert_equal(*(whole_weights(child, "last") for child in children))
    Path("base.pt").unlink()
    for child in children:
        expected = whole_weights(child, "best")
        remove(child)
        assert_equal(runner.load(child["dir"]).model.module.state_dict(), expected)
    assert caplog.text.count("rebuilt from init.source") == 2


def test_a_module_that_was_passed_from_python_is_a_source(caplog):
    model = importlib.import_module("adapters").Adapted()
    options = ["train.batch_size=128", "train.epochs=1", ONCE]
    remove(runner.run([*options, "run.pause_at=3"], model=copy.deepcopy(model)))
    Path("base.pt").unlink()
    resumed = runner.run(options, model=copy.deepcopy(model))
    assert "It was rebuilt" in caplog.text
    assert torch.equal(whole_weights(resumed, "best")["base.first.weight"], model.base.first.weight)


def test_a_weights_file_of_another_dtype_is_a_source():
    pretrained = {f"base.{key}": value.half() for key, value in torch.load("base.pt").items()}
    torch.save(pretrained, "half.pt")
    options = *PLAIN, "init.source=half.pt", "init.strict=false"
    remove(train(*options, ONCE, "run.pause_at=3"))
    assert_same_models(train(*options, ONCE), train(*options, "run.root=always"))


def test_a_step_of_the_source_that_has_no_checkpoint_is_replayed_for_them(caplog):
    parent = train(*SMALL)["dir"]
    options = *SMALL, f"init.source={parent}", "init.step=7", "init.freeze=[hidden]", ONCE
    remove(train(*options, "run.pause_at=3"))
    last = whole_weights(train(*options), "last")
    assert f"rebuilt from a replay of {parent}" in caplog.text
    assert torch.equal(
        last["layers.hidden.0.linear.weight"], weights_at_step(parent, 7)["layers.hidden.0.linear.weight"]
    )


def test_a_branch_with_the_whole_state_ends_with_its_sources_bits_and_does_not_need_it():
    parent = directory(train(*ADAPTED, ONCE, "train.ema=0.9"))
    branch = train(*ADAPTED, ONCE, "train.ema=0.9", f"init.source={parent}", "init.step=13", "init.parts=all")
    expected = whole_weights(parent, "best")
    shutil.rmtree(parent)
    assert_equal(whole_weights(branch, "best"), expected)


def test_an_init_source_is_rebuilt_only_with_code_that_the_new_config_names():
    parent = directory(train(*ADAPTED, ONCE))
    remove(parent)
    train(*ADAPTED, f"init.source={parent}", "run.pause_at=1")
    with pytest.raises(runner.RunError, match=r"names code that this config does not \(adapters.Adapted\)"):
        train(*PLAIN, f"init.source={parent}")
    assert not (parent / "frozen").exists()


@pytest.mark.parametrize("part", ["checkpoints/step-000000020", "weights/best.safetensors"])
def test_a_copy_of_a_part_of_the_run_needs_the_folder_beside_it(part):
    run = directory(train(*ADAPTED, ONCE))
    Path("copied").mkdir()
    options = *PLAIN, f"init.source={(run / part).rename(Path('copied', Path(part).name))}", "run.pause_at=1"
    with pytest.raises(runner.RunError, match=r"copied/frozen/\w+.safetensors is missing"):
        train(*options)
    shutil.copytree(run / "frozen", "copied/frozen")
    assert torch.equal(weights(train(*options))["base.first.weight"], torch.load("base.pt")["first.weight"])


def test_the_public_class_says_how_to_repair_them_and_sets_no_checkpoint_aside():
    run = directory(train(*ADAPTED, ONCE))
    flip(run)
    before = disk.contents(run)
    with pytest.raises(runner.RunError, match=r"does not match its checksum\. Run the training command"):
        runner.Checkpoints(run / "checkpoints").load()
    assert disk.contents(run) == before


def test_a_restart_leaves_the_old_run_whole_and_starts_at_format_1():
    old = directory(train(*ADAPTED, ONCE))
    new = train(*ADAPTED, "run.resume=restart")
    assert formats(new) == {1}
    assert_same_models(f"{old}.old-1", new)
