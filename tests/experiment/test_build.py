import copy
import dataclasses
from pathlib import Path

import pytest

from runner.cli.composing import Composer
from runner.cli.inspection import dry_run
from runner.experiment.launch import launch
from runner.rundir.identity import run_id

pytestmark = pytest.mark.usefixtures("project")

BUSY = [
    "train.max_steps=3",
    "scheduler=cosine",
    "+optimizer.groups=[{name:head,match:head,lr:0.1}]",
    "loss={loss_fn:CrossEntropyLoss,weight:[1,2,3,4,5,6,7,8,9,10]}",
    "callbacks=[{_target_:builtins.id,event:end}]",
]


@pytest.mark.parametrize("model", ["mlp", "cnn"])
def test_a_run_leaves_its_job_as_it_was_parsed(model):
    job = Composer().job([f"model={model}", *BUSY])
    before = copy.deepcopy(job)
    assert launch(job)["status"] == "finished"
    assert job == before
    with pytest.raises(dataclasses.FrozenInstanceError):
        job.config.name = "another"


def test_other_run_options_give_a_new_job_with_the_same_id():
    job = Composer().job(["run.resume=restart"])
    other = job.with_run_options(resume="auto")
    assert (other.config.run.resume, other.raw["run"]["resume"], run_id(other.raw)) == ("auto", "auto", run_id(job.raw))
    assert job.config.run.resume == job.raw["run"]["resume"] == "restart"


def test_the_components_can_take_a_step_without_a_run_directory():
    components = dry_run(Composer().job(BUSY))
    weight = next(components.model.module.parameters())
    before = weight.detach().clone()
    (loss,) = components.train_step(next(components.loader.step_batches(0)))
    assert (loss.name, loss.mean.item() > 0, weight.equal(before)) == ("loss", True, False)
    assert list(Path().iterdir()) == []


def test_inspect_does_not_warn_that_its_cpu_build_cannot_use_the_fast_paths(cli):
    done = cli(
        "inspect",
        "run.graph=true",
        "run.compile=true",
        "+scheduler.p={target:model.*.p,type:constant,initial_value:0.1}",
    )
    assert (done.status, done.err) == (0, "")
