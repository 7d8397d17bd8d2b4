"""A run's config.yaml is not trusted once it is damaged, and a rerun writes it again."""

import math

import pytest
import yaml

import runner
from runner.model.lost_keys import lost_keys, warn_of_lost_keys
from runner.model.views import GROUPS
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


def sort_keys(text):
    return yaml.safe_dump(yaml.safe_load(text))


@pytest.mark.parametrize(
    "edit",
    [
        lambda text: text.replace("epochs: ", "epochs: 1"),
        lambda text: text.replace("kind: Tanh", "kind: ReLU"),
        lambda text: text.partition("\nscheduler:")[0],
        sort_keys,
    ],
    ids=["other group", "same group", "cut short", "sorted"],
)
def test_keys_that_are_not_strings_outlast_an_edit_elsewhere_in_the_config(edit, caplog):
    run = RunDirectory(directory(train(*OWN, "+model.gains=[{2: .5, 1: .25}]")))
    expected = run.read_config()
    run.config.write_text(edit(run.config.read_text()))
    assert repr(run.read_config()) != repr(expected) == repr(run.read_any_config())
    assert repr(runner.load(run.path).description["model"]["gains"]) == "[{2: 0.5, 1: 0.25}]"
    assert "WARNING" not in caplog.text


@pytest.mark.parametrize("last_line", ["", "    2: 0.5\n"], ids=["empty", "cut inside"])
def test_keys_that_the_config_has_lost_are_warned_of_until_the_rerun(last_line, caplog):
    run = directory(train(*(job := [*OWN, "+model.gains={2: .5, 1: .25}"])))
    text = (run / "config.yaml").read_text()
    (run / "config.yaml").write_text(text[: text.index(last_line) + len(last_line)])
    runner.load(run)
    assert "the keys of model.gains are taken as strings" in caplog.text
    train(*job)
    caplog.clear()
    assert (runner.load(run).description["model"]["gains"], "WARNING" in caplog.text) == ({2: 0.5, 1: 0.25}, False)


def test_an_export_keeps_the_warning_of_lost_keys(cli):
    run = directory(train(*OWN, "+model.gains={2: .5}"))
    cli("export", run, "--out", "intact.safetensors")
    (run / "config.yaml").unlink()
    cli("export", run, "--out", "lost.safetensors")
    cli("export", "lost.safetensors", "--out", "copy.safetensors")
    errors = [cli("evaluate", f"{name}.safetensors", "--trust-code").err for name in ("intact", "lost", "copy")]
    assert [error.count("the keys of model.gains are taken as strings") for error in errors] == [0, 1, 1]


@pytest.mark.parametrize("step", [1, 6], ids=["replayed", "saved"])
def test_lost_keys_are_warned_of_once_for_a_step(step, cli):
    run = directory(train(*OWN, "+model.gains={2: .5}"))
    (run / "config.yaml").unlink()
    assert cli("evaluate", run, "--step", str(step)).err.count("the keys of model.gains are taken as strings") == 1


SLOWER = """
class Slower:
    def __init__(self, factors):
        self.factors = factors

    def on_before_step(self, runner):
        for param in runner.model.parameters():
            param.data *= self.factors.get(runner.step, 1)
"""


def test_a_replay_that_departs_for_lost_keys_names_them(cli):
    write({"slower.py": SLOWER})
    run = directory(train(*OWN, "+callbacks=[{_target_: slower.Slower, factors: {0: .5}}]"))
    assert cli("evaluate", run, "--step", "1").status == 0
    (run / "config.yaml").unlink()
    refused = cli("evaluate", run, "--step", "1")
    assert (refused.status, "the keys of callbacks[0].factors are taken as strings" in refused.err) == (2, True)


@pytest.mark.parametrize("key", [2, -0.5, True, None])
def test_each_kind_of_key_is_known_as_the_json_copy_spells_it(key, project):
    (run := RunDirectory(project)).write_config({"model": {"gains": {key: 0.5}}})
    run.config.unlink()
    assert lost_keys(run, run.read_any_config(), ["model"]) == "model.gains"


def test_a_key_that_was_always_a_string_is_not_warned_of(project, caplog):
    config = {"model": {"gains": {"2": 0.5}}, **dict.fromkeys(set(GROUPS) - {"model"})}
    (run := RunDirectory(project)).write_config(config)
    warn_of_lost_keys(run, config)
    assert "WARNING" not in caplog.text


@pytest.mark.parametrize("tags", [[], ["tags=[new]"]])
def test_a_config_that_a_script_has_sorted_does_not_replace_the_order_of_the_run(tags, caplog):
    first = train(*(job := [*OWN, "+model.initializer={weight: normal, bias: normal}"]))
    config = directory(first) / "config.yaml"
    config.write_text(sort_keys(config.read_text()))
    assert (train(*job, *tags), train(*job), "WARNING" in caplog.text) == (first, first, False)


def test_text_that_yaml_cannot_read_back_is_no_damage(caplog):
    first = train(*(job := [*OWN, "notes='caf\udce9'"]))
    assert (train(*job), "WARNING" in caplog.text) == (first, False)


def test_a_config_that_holds_itself_is_written_again():
    config = directory(first := train(*OWN)) / "config.yaml"
    config.write_text((text := config.read_text()) + "a: &x [*x]\n")
    assert (train(*OWN), config.read_text()) == (first, text)
