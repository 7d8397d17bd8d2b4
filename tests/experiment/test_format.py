"""What a release has written, every later one reads. scripts/make_fixture.py says when the fixtures may change."""

import json
import re
import shutil

import pytest
import torch

import runner
from runner.cli.composing import Composer
from runner.rundir.directory import NEWEST_RUN_FORMAT
from runner.rundir.identity import flatten, run_id
from runner.state.checkpoints import Checkpoints
from scripts.crash_test import CONFIGS
from scripts.make_fixture import FIXTURES, options
from tests.resuming import train
from tests.runs import REPO, directory, history, weights

pytestmark = pytest.mark.usefixtures("project")

IDS = json.loads((FIXTURES / "run_ids.json").read_text())
each_format = pytest.mark.parametrize(
    "fixture", [FIXTURES / f"format-{n + 1}" for n in range(NEWEST_RUN_FORMAT)], ids=lambda path: path.name
)


def facts_of(fixture):
    if (fixture / "images").exists():
        pytest.importorskip("PIL")
    return json.loads((fixture / "expected" / "facts.json").read_text())


@each_format
def test_a_run_of_any_released_format_is_found_and_resumes(project, fixture):
    shutil.copytree(fixture, project, dirs_exist_ok=True)
    facts, steps = facts_of(fixture), []
    resumed = runner.run(facts["overrides"], callbacks=[lambda runner: steps.append(runner.step)])
    assert (resumed["dir"], steps) == (facts["result"]["dir"], list(range(11, facts["result"]["step"] + 1)))
    for which in ("last", "best"):
        torch.testing.assert_close(weights(resumed, which), weights("expected", which), rtol=1e-3, atol=1e-4)
    for line, expected in zip(history(resumed), history("expected"), strict=True):
        assert {key: line[key] for key in expected} == pytest.approx(expected, rel=1e-3)


@each_format
def test_an_export_of_any_released_format_predicts_the_same(project, fixture):
    shutil.copytree(fixture, project, dirs_exist_ok=True)
    facts = facts_of(fixture)
    predictions = runner.load("export.safetensors").predict(facts["rows"])
    for found, expected in zip(map(flatten, predictions), map(flatten, facts["predictions"]), strict=True):
        assert found.keys() == expected.keys()
        for key, value in expected.items():
            assert found[key] == (pytest.approx(value, rel=1e-5, abs=1e-5) if isinstance(value, float) else value)


@pytest.mark.parametrize(("overrides", "format"), [([], 4), (["data.target=label", "data.ignore=[scan]"], 1)])
def test_only_a_schema_that_earlier_releases_would_misread_has_format_4(project, overrides, format):
    shutil.copytree(FIXTURES / "format-4", project, dirs_exist_ok=True)
    frozen = ["init.freeze=[hidden]", "run.checkpoint.frozen=once"] * (format == 4)
    result = train(*facts_of(project)["overrides"], *overrides, *frozen, "train.epochs=1")
    assert json.loads((directory(result) / "model.json").read_text())["format"] == result["format"] == format
    assert runner.load(result["dir"]).description["format"] == format


@each_format
def test_a_fixture_is_small_and_holds_no_absolute_path(fixture):
    files = [file.read_bytes() for file in fixture.rglob("*") if file.is_file()]
    assert sum(map(len, files)) < 100_000
    assert not any(re.search(rb"""[\s"'=]/[a-z]{3,}/""", data) for data in files)


def test_each_built_in_option_keeps_its_id():
    composer = Composer()
    assert {overrides: run_id(composer.job(overrides.split()).raw) for overrides in IDS} == IDS


def test_each_built_in_option_has_a_golden_id():
    assert {overrides.split()[0] for overrides in IDS} == set(options()), "Run scripts/make_fixture.py --new-ids."


def test_each_entry_of_the_state_is_documented():
    paused = train(*CONFIGS["everything"].split(), "run.pause_at=1", "run.workers=0")
    _, state = Checkpoints(directory(paused) / "checkpoints").load()
    documented = re.findall(r"^\| `(\w+)` \|", (REPO / "docs" / "checkpoints.md").read_text(), re.MULTILINE)
    assert state.keys() <= set(documented)
