"""A run's config.yaml is not trusted once it is damaged, and a rerun writes it again."""

import math

import pytest

import runner
from runner.rundir.directory import RunDirectory
from tests.editing import JOB, NET, write, write_table
from tests.resuming import train
from tests.runs import directory

OWN = [*JOB, "+model.kind=Tanh"]
ROWS = [{"x": x} for x in range(6)]


@pytest.fixture(autouse=True)
def _files(project):
    net = NET.replace("out_features):", "out_features, kind='ReLU', **_):").replace("nn.ReLU", "getattr(nn, kind)")
    write({"net.py": net})
    write_table()


def cut_short(run):
    (run / "config.yaml").write_text((run / "config.yaml").read_text().partition("  kind: Tanh")[0])


@pytest.mark.parametrize("lost", [[], ["model.json"], [".config.json"], ["model.json", ".config.json"]])
def test_a_config_that_is_cut_short_is_written_again_and_gives_no_other_model(lost, caplog):
    run = directory(first := train(*OWN))
    text, expected = (run / "config.yaml").read_text(), runner.load(run).predict(ROWS)
    cut_short(run)
    damaged = (run / "config.yaml").read_text()
    for name in lost:
        (run / name).unlink()
    assert train(*OWN) == first
    assert [(run / name).read_text() for name in ("config.yaml", "config.yaml.damaged")] == [text, damaged]
    assert ("config.yaml is damaged" in caplog.text, "model.json" in caplog.text) == (True, "model.json" in lost)
    caplog.clear()
    assert (train(*OWN), runner.load(run).predict(ROWS), "WARNING" in caplog.text) == (first, expected, False)


def test_until_the_rerun_the_json_copy_serves_a_replay_and_a_lost_description(cli):
    run = directory(train(*OWN))
    expected = cli("evaluate", run, "--step", "1").out, runner.load(run).predict(ROWS)
    cut_short(run)
    (run / "model.json").unlink()
    assert (cli("evaluate", run, "--step", "1").out, runner.load(run).predict(ROWS)) == expected


def test_the_command_stands_in_for_both_copies(cli, caplog):
    run = directory(train(*OWN))
    expected = cli("evaluate", run, "--step", "1").out
    for name in "config.yaml", ".config.json", "model.json":
        (run / name).unlink()
    assert "config.yaml is missing, so it was written again." in cli(*OWN).err
    assert cli("evaluate", run, "--step", "1").out == expected


def test_the_run_keeps_its_own_name_and_tags():
    run = RunDirectory(directory(train(*OWN, "name=first", "tags=[kept]")))
    expected = run.read_config()
    run.config.unlink()
    train(*OWN, "name=second")
    assert run.read_config() == expected


def test_values_that_json_cannot_hold_are_no_damage_and_are_restored(caplog):
    job = [*OWN, "+model.gains={0: .5}", "+model.limit=inf", "+model.unknown=nan", "+model.text='1e3 ${seed}\\${a}'"]
    run = RunDirectory(directory(train(*job)))
    train(*job)
    assert (run.read_any_config()["model"]["gains"], "WARNING" in caplog.text) == ({0: 0.5}, False)
    run.config.unlink()
    train(*job)
    assert (run.read_config()["model"]["gains"], run.read_config()["model"]["limit"]) == ({0: 0.5}, math.inf)


def test_a_wrong_json_copy_is_written_again():
    run = RunDirectory(directory(train(*OWN)))
    copy = run.path / ".config.json"
    copy.write_text((text := copy.read_text()).replace("Tanh", "ReLU"))
    train(*OWN)
    assert copy.read_text() == text
