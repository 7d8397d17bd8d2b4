"""Two processes with srun's variables become ranks, and end together whichever of them asks. One job makes all runs."""

import json
import re
import sys

import pytest

from runner.rundir.provenance import read_attempts
from scripts.elastic_test import Job
from tests.distributed.two_tasks import STOPS
from tests.runs import assert_same_run

STEP = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_NTASKS": "2", "SLURM_PROCID": "0", "RUNNER_SRUN_WAIT": "200"}


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    task = f'"{sys.executable}" -m tests.distributed.two_tasks'
    with Job(["bash", "-c", f"SLURM_PROCID=1 {task} & {task} && wait $!"], tmp_path_factory.mktemp("two"), STEP) as job:
        job.succeed()
    job.folder = job.log.parent
    job.outcomes = [json.loads((job.folder / f"outcomes-{rank}.json").read_text()) for rank in range(2)]
    return job


def test_the_tasks_are_the_ranks_of_a_python_call_and_of_the_command(job):
    sizes = [[attempt["world_size"] for attempt in read_attempts(run)] for run in (job.folder / "outputs").iterdir()]
    assert sizes == [[2], [2]]
    assert (job.output.count("Finished at step 2"), job.output.count("Training in outputs")) == (1, 2 + len(STOPS))


@pytest.mark.parametrize("name", STOPS)
def test_all_ranks_finish_the_same_step_whichever_call_stop(job, name):
    first, second = (outcomes[name] for outcomes in job.outcomes)
    assert first == second
    assert (first["status"], first["reason"], first["step"]) == ("finished", "enough", STOPS[name][-1])


@pytest.mark.skipif(sys.platform != "linux", reason="only forked workers inherit the fault")
def test_all_ranks_save_when_one_loses_a_loader_worker(job):
    (message,) = {outcomes["killed worker"] for outcomes in job.outcomes}
    step = int(re.findall(r"lack of memory.*saved at step (\d+)", message)[0])
    (run,) = (job.folder / "broken").iterdir()
    assert [attempt["step"] for attempt in read_attempts(run)] == [0, step]
    assert_same_run(run, job.folder / "unbroken" / run.name)
