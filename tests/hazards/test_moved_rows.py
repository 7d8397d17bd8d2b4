"""What a run has inherited from its source stays known, whatever becomes of the source."""

import csv
import shutil

import pytest

import runner
from tests.editing import JOB, write, write_net, write_table
from tests.resuming import train

TOO_GOOD, MOVED = "may be too good", "which trained on another d.csv"


@pytest.fixture
def start(cli, project):
    def start(name, *overrides):
        done = cli(*JOB, f"name={name}", *overrides)
        assert done.status == 0, done.err
        return done.out.rpartition("Directory: ")[2].strip(), done.err

    write_net()
    write_table()
    return start


@pytest.mark.parametrize("fate", ["stays", "is trained again", "is deleted"])
def test_each_score_of_a_run_whose_source_had_other_rows_comes_with_one_warning(cli, start, fate):
    source, _ = start("source")
    write_table(1)
    child, said = start("child", f"init.source={source}", "run.pause_at=2")
    assert said.count(TOO_GOOD) == 1
    if fate == "is trained again":
        start("source", "run.resume=restart")
    elif fate == "is deleted":
        shutil.rmtree(source)
    for _ in "resume", "finished":
        assert start("child", f"init.source={source}")[1].count(TOO_GOOD) == 1
    assert MOVED in cli("evaluate", child).err


@pytest.mark.parametrize("form", ["{}", "{}/weights/best.safetensors", "export"])
def test_later_generations_inherit_the_doubt_on_the_same_data_only(cli, start, form):
    source, _ = start("source")
    write_table(1)
    run, _ = start("child", f"init.source={source}")
    for name in "grandchild", "great-grandchild":
        path = f"{name}.safetensors" if form == "export" else form.format(run)
        assert cli("export", run, "--out", f"{name}.safetensors").status == 0
        for _ in "new", "finished":
            run, said = start(name, f"init.source={path}")
            assert said.count(TOO_GOOD) == 1
    shutil.copy("d.csv", "other.csv")
    assert TOO_GOOD not in start("other", f"init.source={path}", "data.path=other.csv")[1]


def test_a_source_that_was_forced_to_resume_on_other_rows_casts_doubt(start):
    start("source", "run.pause_at=2")
    write_table(1)
    source, _ = start("source", "run.resume=force")
    assert TOO_GOOD in start("child", f"init.source={source}")[1]


def test_list_names_the_runs_that_are_in_doubt(cli, start):
    source, _ = start("source")
    start("clean", f"init.source={source}", "seed=1")
    assert all("doubt" not in cli("list", *flag).out for flag in ([], ["--json"], ["--csv"]))
    write_table(1)
    child, _ = start("child", f"init.source={source}")
    doubt, runs = "init.source may have trained on validation or test rows", runner.list_runs()
    assert {run["dir"]: run["doubts"] for run in runs if "doubts" in run} == {child: [doubt]}
    rank = 1 + [run["dir"] for run in runs].index(child)
    assert f"The scores of #{rank} are in doubt: {doubt}." in cli("list").out
    table = csv.DictReader(cli("list", "--csv").out.splitlines())
    assert [row["doubts"] for row in table] == [doubt * (run["dir"] == child) for run in runs]


def test_a_source_that_is_later_trained_on_other_rows_casts_no_doubt(cli, start):
    source, _ = start("source")
    child, _ = start("child", f"init.source={source}")
    write_table(1)
    start("source", "run.resume=restart")
    write_table()
    assert cli("evaluate", child).err == ""
    assert TOO_GOOD not in start("child", f"init.source={source}")[1]


def test_a_run_that_takes_nothing_from_its_source_is_not_in_doubt(cli, start):
    source, _ = start("source")
    write_table(1)
    for _ in "new", "finished":
        child, said = start("child", f"init.source={source}", "init.parts=[]")
        assert TOO_GOOD not in said
    assert cli("evaluate", child).err == ""


def test_an_export_whose_data_has_an_infinite_argument_is_known_for_the_same_data(cli, project):
    code = "import torch\ndef rows(limit):\n    return [(torch.ones(2) * n, n % 2) for n in range(40)]\n"
    write({"rows.py": code})
    job = ["data=custom", "data.train._target_=rows.rows", "+data.train.limit=inf", "train.max_steps=1"]
    assert cli("export", train(*job)["dir"], "--out", "model").status == 0
    child = train(*job, "init.source=model", "data.split.seed=5")
    assert "which had another data.split.seed" in cli("evaluate", child["dir"]).err
