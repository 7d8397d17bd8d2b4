"""Two processes stand for two nodes, of which the second has a stale copy of the project. One job makes all runs."""

import json
import re
import shlex
import sys

import pytest

import runner
from runner.cli.composing import Composer
from runner.rundir.directory import RunDirectory
from runner.sharing.donors import objection
from scripts.elastic_test import Job, free_port
from tests.editing import JOB
from tests.runs import assert_same_run

REFUSED = {
    "budget": r"differ from rank 0 in train.epochs on \S+ \(rank 1\)\.",
    "more rows": r"have other numbers of rows: rank 0 would take 6 steps .* \(rank 1\) would take 12 ",
}
WARNED = {
    "data": "d.csv",
    "one part": "parts/b.csv",
    "images": "the table's images (0.png, ...)",
    "shared value": "node",
    "early import": "net.py",
    "import by name": "zoo.py",
    "dataset's file": "rows.txt",
    "dataset's other folder": "data.train.path",
}
SILENT = ["equal", "path", "plain import", "comment", "dataset's folder"]


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    node = shlex.join([sys.executable, "-m", "tests.hazards.two_nodes", *REFUSED, *WARNED, *SILENT])
    env = {"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    with Job(["bash", "-c", f"RANK=1 {node} & {node} && wait $!"], tmp_path_factory.mktemp("nodes"), env) as job:
        job.succeed()
    job.folder = job.log.parent
    job.outcomes = [json.loads((job.folder / f"outcomes-{rank}.json").read_text()) for rank in range(2)]
    return job


def run_of(job, case):
    return RunDirectory(job.folder / case / "0" / job.outcomes[0][case][0]["result"]["dir"])


@pytest.mark.parametrize("case", REFUSED)
def test_a_node_that_cannot_train_the_same_run_is_refused_on_all_ranks(job, case):
    for outcomes in job.outcomes:
        error = outcomes[case][0]["error"]
        assert re.match(f"UsageError: The nodes {REFUSED[case]}", error)
    assert not list((job.folder / case).glob("*/outputs/*"))


@pytest.mark.parametrize("case", WARNED)
def test_any_other_difference_gets_a_warning_which_the_result_repeats(job, case):
    for outcome in job.outcomes[0][case]:
        assert outcome["result"]["status"] == "finished"
        assert re.search(rf"differed from rank 0 in {re.escape(WARNED[case])} on \S+ \(rank 1\)\.", outcome["said"])
    assert runner.list_runs(run_of(job, case))[0]["doubts"] == ["the nodes had other code or data than rank 0"]


@pytest.mark.parametrize("case", SILENT)
def test_a_difference_that_changes_nothing_gets_none(job, case):
    for outcome in job.outcomes[0][case]:
        assert outcome["result"]["status"] == "finished"
        assert "differ" not in outcome["said"]
    if "dataset" not in case:
        assert_same_run(run_of(job, case).path, run_of(job, "equal").path)


def test_no_other_run_takes_the_steps_of_such_a_run(job, project, monkeypatch):
    monkeypatch.chdir(job.folder / "early import" / "0")
    assert "nodes differed in net.py" in objection(run_of(job, "early import"), Composer().job(JOB).version())
