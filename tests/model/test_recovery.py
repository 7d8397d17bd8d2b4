"""A run's weights/ and model.json are checked before they are used, and a rerun restores them."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import runner
from runner.experiment import repair
from runner.model.recovery import Recovery
from runner.model.views import BEST, DESCRIPTION, LAST, Condition, check_view
from runner.rundir.directory import RunDirectory
from runner.state.checkpoints import Checkpoints
from runner.state.raw_safetensors import CHECKSUM_KEY
from runner.state.tensor_file import read_tensors, serialize
from runner.state.weights import load_weights, save_weights
from scripts.make_fixture import FIXTURES
from tests.resuming import SMALL, train
from tests.runs import ENV, directory, result

pytestmark = pytest.mark.usefixtures("project")


def zero_half(path):
    content = path.read_bytes()
    path.write_bytes(content[: len(content) // 2].ljust(len(content), b"\0"))


def zero_end(path):
    path.write_bytes(path.read_bytes()[:-8] + bytes(8))


def replacing(old, new):
    def edit(path):
        assert old in path.read_text()
        path.write_text(path.read_text().replace(old, new, 1))

    return edit


def drop_checksums(run):
    """Write the weights as release 1 did, whose best weights had no versions of their layers either."""
    save_weights(run / BEST, dict(load_weights(run / BEST)))
    for view in BEST, LAST:
        tensors, metadata = read_tensors(run / view)
        del metadata[CHECKSUM_KEY]
        (run / view).write_bytes(b"".join(serialize(tensors, metadata)))


def files(run):
    return {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}


@pytest.fixture(params=["with checksums", "as release 1"])
def run(request):
    run = directory(train(*SMALL))
    shutil.copytree(run, Path("as-trained", run.name))
    if request.param == "as release 1":
        drop_checksums(run)
    return run


@pytest.mark.parametrize(
    ("run", "view", "damage"),
    [
        ("with checksums", BEST, zero_half),
        ("as release 1", BEST, zero_half),
        ("with checksums", BEST, Path.unlink),
        ("with checksums", DESCRIPTION, Path.unlink),
        ("with checksums", DESCRIPTION, zero_half),
        ("with checksums", DESCRIPTION, replacing('"layer": "ReLU"', '"layer": "SiLU"')),
        ("with checksums", DESCRIPTION, replacing('"7"', '"x"')),
    ],
    indirect=["run"],
)
def test_a_damaged_view_is_taken_from_the_checkpoint_and_restored_by_a_rerun(cli, caplog, run, view, damage):
    score, best = cli("evaluate", run), load_weights(run / BEST)
    intact = cli("export", Path("as-trained", run.name), "--out", "intact")  # The checkpoint has the layers' versions.
    assert score.err == intact.err == ""
    damage(run / view)
    damaged = files(run)
    for used in cli("export", run, "--out", "later"), (again := cli("evaluate", run)):
        assert (used.status, f"Warning: {run / view}" in used.err) == (0, True)
    assert (again.out, Path("later").read_bytes(), files(run)) == (score.out, Path("intact").read_bytes(), damaged)
    train(*SMALL)
    assert "restored from the checkpoint" in caplog.text
    assert vars(cli("evaluate", run)) == vars(score)
    torch.testing.assert_close(load_weights(run / BEST), best, rtol=0, atol=0)
    assert files(run).get(run / f"{view}.damaged") == damaged.get(run / view)


def test_a_rerun_restores_the_last_weights_too(cli, run):
    expected = load_weights(run / LAST)
    zero_end(run / LAST)
    assert "last.safetensors" in cli(*SMALL).err
    torch.testing.assert_close(load_weights(run / LAST), expected, rtol=0, atol=0)


@pytest.mark.parametrize(("view", "damage"), [(BEST, zero_half), (BEST, Path.unlink), (DESCRIPTION, Path.unlink)])
def test_without_a_checkpoint_damage_is_an_error_and_is_not_exported(cli, view, damage):
    run = directory(train(*SMALL))
    shutil.rmtree(run / "checkpoints")
    assert cli("evaluate", run).err == ""
    damage(run / view)
    for refused in cli("evaluate", run), cli("export", run, "--out", "model"):
        assert (refused.status, f"{run / view} is" in refused.err, "backup" in refused.err) == (2, True, True)
    assert (Path("model").exists(), cli(*SMALL).status) == (False, 0)


def test_older_weights_never_stand_in_for_those_of_a_damaged_checkpoint(cli):
    config = [*SMALL, "run.checkpoint.every_steps=10"]
    run = directory(train(*config))
    assert result(run)["best_step"] == 30
    score = cli("evaluate", run).out
    zero_half(next(run.glob("checkpoints/step-*30/tensors*")))
    zero_end(run / BEST)
    assert cli("evaluate", run).status == 2
    assert (cli(*config).status, check_view(RunDirectory(run), BEST)) == (0, Condition.DAMAGED)
    run = directory(train(*config, "run.root=old"))
    drop_checksums(run)
    next(run.glob("checkpoints/step-*30/tensors*")).unlink()
    unchecked = cli("evaluate", run)
    assert (unchecked.out, "not checked" in unchecked.err) == (score, True)


@pytest.mark.parametrize("keep", [1, 2])
def test_views_that_lag_a_live_runs_checkpoint_are_no_damage(cli, keep):
    config = [*SMALL, f"run.checkpoint.keep={keep}"]
    run = directory(train(*config, "run.pause_at=10"))
    drop_checksums(run)
    earlier = {view: (run / view).read_bytes() for view in (BEST, LAST)}
    running = json.dumps(result(run) | {"status": "running"}).encode()
    train(*config, "run.pause_at=20")
    for name, content in (earlier | {"result.json": running}).items():
        (run / name).write_bytes(content)
    used = cli("evaluate", run)
    assert (used.status, used.err) == (0, f"{run} has not finished, so these are its best weights so far.\n")


def test_a_run_of_release_1_is_checked_against_its_checkpoint(project, caplog):
    shutil.copytree(FIXTURES / "format-1", project, dirs_exist_ok=True)
    (run,) = project.glob("runs/*")
    expected = runner.load(run).model.module.state_dict()
    assert (caplog.text, check_view(RunDirectory(run), LAST)) == ("", Condition.INTACT)
    zero_end(run / BEST)
    torch.testing.assert_close(runner.load(run).model.module.state_dict(), expected, rtol=0, atol=0)
    assert "does not match the checkpoint" in caplog.text


def test_any_damaged_byte_of_unusual_weights_leaves_the_right_ones_to_be_read(project):
    tied, run = torch.randn(2, 3), RunDirectory(project)
    state = {"a": tied, "b": tied, "t": torch.randn(2, 3).T, "extra": {"n": 3, "z": torch.randn(2, dtype=torch.cfloat)}}
    Checkpoints(run.checkpoints).save(1, {"model": state, "best": {"weights": None}})
    for view in BEST, LAST:
        save_weights(project / view, state)
    for prepare in lambda _: None, drop_checksums:
        prepare(project)
        intact = (project / BEST).read_bytes()
        assert check_view(run, BEST) is Condition.INTACT
        for index, byte in enumerate(intact):
            (project / BEST).write_bytes(intact[:index] + bytes([byte ^ 1]) + intact[index + 1 :])
            torch.testing.assert_close(dict(Recovery(run).read(BEST)), state, rtol=0, atol=0)
        (project / BEST).write_bytes(intact)


def test_an_intact_finished_run_prints_its_result_without_torch_and_writes_nothing(run):
    before = files(run)
    code = "import sys, runner; print(runner.run(sys.argv[1:])['status'], 'torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code, *SMALL], env=ENV, text=True) == "finished False\n"
    assert files(run) == before


def test_a_damaged_run_that_cannot_be_written_still_prints_its_result(cli, run, monkeypatch):
    def refuse(*_):
        raise PermissionError(13, "Permission denied")

    zero_end(run / BEST)
    monkeypatch.setattr(os, "replace", refuse)
    monkeypatch.setattr(Path, "replace", refuse)
    rerun = cli(*SMALL)
    assert (rerun.status, "was not restored" in rerun.err, "Finished" in rerun.out) == (0, True, True)


def test_large_views_are_read_by_a_rerun_only_once_until_they_change(cli, project, monkeypatch):
    run, checked = directory(train(*SMALL)), []
    monkeypatch.setenv("XDG_CACHE_HOME", str(project / "cache"))
    monkeypatch.setattr(repair, "MANY_BYTES", 0)
    monkeypatch.setattr("runner.rundir.file_hashes.MIN_CACHE_AGE_SECONDS", 0)
    monkeypatch.setattr(repair, "check_view", lambda *arguments: checked.append(1) or check_view(*arguments))
    train(*SMALL), train(*SMALL)
    assert len(checked) == 3
    zero_end(run / BEST)
    assert "restored" in cli(*SMALL).err


def test_fine_tuning_from_a_damaged_weights_file_warns(cli):
    run = directory(train(*SMALL))
    zero_end(run / BEST)
    assert "does not match its checksum" in cli(*SMALL, f"init.source={run / BEST}", "run.pause_at=1").err
