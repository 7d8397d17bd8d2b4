"""What the user is told after the usual slips with `init.source`."""

import shlex
import shutil
from pathlib import Path

import pytest

from tests.editing import JOB, write, write_net, write_table
from tests.resuming import train

COUNTERS = """
class Old:
    def on_after_step(self, run): pass
    def state_dict(self): return {"count": 1}
    def load_state_dict(self, state): pass
class New(Old): pass
"""


@pytest.fixture
def source(project):
    write_net()
    write_table()
    write({"counters.py": COUNTERS})
    return train(*JOB, "callbacks=[{_target_:counters.Old}]", "run.checkpoint.keep=all")["dir"]


def test_each_wrong_way_to_name_the_source_gets_the_right_one(cli, source):
    for arguments, advice in [
        ([f"init.source={source}", source], "If a pattern has matched several, name one"),
        (["init.source=outputs/d-*"], "write init.source=$(echo outputs/d-*)"),
        (["init.source=outputs/other-*"], "does not exist. Give a run's directory"),
        ([f"init.source={source}/checkpoints"], f"or their run, {source}."),
    ]:
        refused = cli(*JOB, *arguments)
        assert (refused.status, advice in refused.err) == (2, True)


def test_a_step_before_a_branch_from_a_checkpoint_is_referred_to_that_checkpoints_run(cli, source):
    child = train(*JOB, f"init.source={source}/checkpoints/step-000000004", "init.parts=all")["dir"]
    assert f"Name {source} instead" in cli("evaluate", child, "--step=2").err


@pytest.mark.parametrize(("order", "warns"), [(["New", "Old"], True), (["Old", "New"], False)])
def test_a_callback_that_loses_its_state_to_a_new_one_before_it_gets_a_warning(cli, source, order, warns):
    callbacks = ",".join(f"{{_target_:counters.{name}}}" for name in order)
    done = cli(*JOB, f"callbacks=[{callbacks}]", f"init.source={source}", "init.parts=all", "init.step=2")
    assert (done.status, "Old has another place among the callbacks" in done.err) == (0, warns)


def test_the_parts_that_a_message_names_can_be_given_as_they_are(cli, source):
    job = [*JOB, f"init.source={source}", "train.batch_size=7"]
    refused = cli(*job, "init.parts=[model,scaler,ema]").err
    assert "has no 'scaler' or 'ema'" in refused
    warned = cli(*job, f"init.parts={refused.partition('It has ')[2].strip().removesuffix('.')}").err
    (afresh,) = shlex.split(warned.partition("To start a new count, use ")[2].splitlines()[0].removesuffix("."))
    done = cli(*job, afresh)
    assert (done.status, "Warning" in done.err, "optimizer" in afresh, "best" in afresh) == (0, False, True, False)


def test_a_branch_that_has_no_budget_left_fails_alone_in_its_sweep(cli, source):
    done = cli("-m", *JOB, f"init.source={source}", "init.parts=all", "train.max_steps=2,8")
    assert (done.status, "1 of 2 trials failed" in done.err, "its budget is 2 steps" in done.err) == (1, True, True)


def test_a_run_that_diverged_gets_advice_that_applies_to_it(cli, source):
    job = [*JOB, "name=lost", "optimizer=sgd", "optimizer.lr=1e30", "run.checkpoint.every_steps=null"]
    assert "diverged" in cli(*job).err
    rollback = [*JOB, f"init.source={next(Path('outputs').glob('lost-*'))}"]
    for parts in "all", "[model]":
        assert "has no checkpoint. Set init.step" in cli(*rollback, f"init.parts={parts}").err
    assert cli(*rollback, "init.parts=all", "init.step=0").status == 0
    write_net("Tanh")
    refused = cli(*job)
    assert (refused.status, "It diverged at step" in refused.err, "force" in refused.err) == (2, True, False)


def test_a_source_that_was_thinned_out_to_save_space_gets_advice_that_works(cli, source):
    for file in Path(source).glob("checkpoints/*/*.safetensors"):
        file.unlink()
    job = [*JOB, f"init.source={source}"]
    refused = cli(*job)
    assert (refused.status, "restart" in refused.err) == (1, False)
    assert ("Set init.step" in refused.err, f"name a file in {source}/weights" in refused.err) == (True, True)
    assert cli(*job, "init.step=6").status == 0
    assert cli(*JOB, f"init.source={source}/weights/best.safetensors").status == 0
    shutil.rmtree(Path(source, "checkpoints"))
    Path(source, "weights/last.safetensors").unlink()
    assert "no last.safetensors. It has best.safetensors" in cli(*job, "init.weights=last").err
