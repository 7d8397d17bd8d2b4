"""The steps of a run that was resumed across an edit, from ReLU to Tanh at step 16."""

import importlib
import shutil
import sys

import pytest

import runner
from runner.replay import plan
from runner.rundir.directory import RunDirectory
from tests.editing import NET, OWN_NET, OWN_TABLE, forget_imports, write, write_net, write_table
from tests.resuming import train
from tests.runs import weights

pytestmark = pytest.mark.usefixtures("project")

JOB = [*OWN_NET, *OWN_TABLE, "train.max_steps=30", "train.batch_size=14", "train.eval_every=5", "run.log_every=5"]
JOB += ["scheduler=plateau", "scheduler.lr.threshold=0.5", "scheduler.lr.patience=0", "run.checkpoint.keep=1"]
MIXED = "belong to no single version of its code and data: net.py has changed at step 16"


@pytest.fixture
def source():
    plan._replayed.clear()
    write_net()
    write_table()
    train(*JOB, "run.pause_at=16")
    write_net("Tanh")
    return train(*JOB)["dir"]


def branch(source, step):
    return [*JOB, f"init.source={source}", f"init.step={step}", "init.parts=all"]


@pytest.mark.parametrize("step", [7, 15, 16])
def test_undoing_the_edit_and_branching_before_it_gives_the_run_that_was_never_edited(cli, caplog, source, step):
    refused = cli(*branch(source, step))
    assert (refused.status, f"The code of that step is in {source}/code-until-16." in refused.err) == (2, True)
    write_net()
    caplog.clear()
    child = train(*branch(source, step))
    assert "WARNING" not in caplog.text
    assert "left out" not in caplog.text
    unedited = train(*JOB, "run.root=fresh")
    assert (child["metrics"], child["best_step"]) == (unedited["metrics"], unedited["best_step"])
    assert all(tensor.equal(weights(unedited)[name]) for name, tensor in weights(child).items())


def test_a_preview_of_such_a_branch_is_judged_at_its_own_step(cli, source):
    write_net()
    for done in cli("inspect", *branch(source, 8)), cli("-m", *branch(source, "7,15")):
        assert (done.status, "Warning" in done.err, "left out" in done.err) == (0, False, False), done.err


@pytest.mark.parametrize("source_is_edited", [False, True])
@pytest.mark.parametrize("where", ["a late import", "a constant"])
def test_best_is_left_out_under_other_code_that_no_import_statement_shows(caplog, where, source_is_edited):
    forward = "    def forward(self, x):\n        return super().forward(x) * SCALE * __import__('ga' + 'in').GAIN\n"
    write({"net.py": f"SCALE = 1\n{NET}{forward}", "gain.py": "GAIN = 1"})
    write_table()
    job = [*JOB, "run.checkpoint.keep_every=5"]
    source = train(*job, "run.pause_at=16")["dir"]
    assert train(*branch(source, 15), "train.max_steps=16", "run.root=same")["status"] == "finished"
    assert "best is left out" not in caplog.text
    if where == "a constant":
        sys.modules["net"].SCALE = -3
    else:
        write({"gain.py": "GAIN = -3"})
        forget_imports()
    if source_is_edited:
        assert runner.run(job)["changes"]
    child = runner.run([*branch(source, 15), "train.max_steps=16"])
    assert ("best is left out" in caplog.text, child["best_step"]) == (True, 16)


def test_a_constant_of_a_callback_that_only_one_of_the_runs_has_leaves_best_alone(cli, caplog):
    write({"says.py": "LOUD = False\nclass Say:\n    def __call__(self, run):\n        return LOUD\n"})
    write_net()
    write_table()
    importlib.import_module("says").LOUD = True
    callback = ["+callbacks.say._target_=says.Say"]
    for root, in_source, in_branch in ("added", [], callback), ("removed", callback, []):
        source = runner.run([*JOB, "run.checkpoint.keep_every=5", f"run.root={root}", *in_source])
        child = runner.run([*branch(source["dir"], 25), f"run.root={root}", *in_branch])
        assert child["metrics"] == source["metrics"]
        assert "other code" not in cli("evaluate", child["dir"], "--step=25").err
    assert "left out" not in caplog.text


def test_an_edit_to_another_trials_model_leaves_best_alone(cli):
    zoo = "import importlib\ndef build(name, in_features, out_features):\n"
    zoo += "    return importlib.import_module(name).Net(in_features, out_features)\n"
    write({"net.py": zoo, "one.py": NET, "two.py": NET})
    write_table()
    job = ["model._target_=net.build", "run.checkpoint.keep_every=5"]
    runner.run([*JOB, *job, "+model.name=one"])
    source = runner.run([*JOB, *job, "+model.name=two"])
    write({"one.py": NET.replace("ReLU", "Tanh")})
    forget_imports()
    done = cli(*branch(source["dir"], 25), *job, "+model.name=two", "run.root=branches")
    (child,) = runner.list_runs("branches")
    assert ("left out" in done.err, child["metrics"]) == (False, source["metrics"])
    assert "other code" not in cli("evaluate", child["dir"], "--step=25").err


def test_a_replay_cannot_cross_the_edit(cli, source):
    for activation in "Tanh", "ReLU":
        write_net(activation)
        refused = cli("evaluate", source, "--step=17")
        assert (refused.status, "resumed across a change (net.py has changed at step 16)" in refused.err) == (2, True)


def test_each_score_of_a_run_that_goes_on_from_mixed_steps_comes_with_one_warning(cli, source):
    for steps in 33, 36:
        for _ in "new", "finished":
            done = cli(*JOB, f"train.max_steps={steps}", f"init.source={source}", "init.parts=all")
            assert done.err.count(MIXED) == 1
        source = done.out.rpartition("Directory: ")[2].strip()
        assert runner.list_runs(source)[0]["doubts"] == ["the steps taken from init.source span a change"]
        assert "the steps taken from init.source span a change" in cli("evaluate", source, "d.csv").err


def test_an_export_of_an_early_step_names_the_folder_of_its_code(cli, source):
    write_net()
    for flags in [], ["--stored-code"]:
        assert f"which is in {source}/code-until-16," in cli("export", source, "--step=7", "--out=e", *flags).err


def test_the_stored_code_is_that_of_an_early_step_once_the_edit_is_undone(cli):
    write_table()
    for activation, more in ("ReLU", ["run.pause_at=8"]), ("Tanh", ["run.pause_at=16"]), ("ReLU", []):
        write_net(activation)
        run = train(*JOB, *more)["dir"]
    scored = cli("evaluate", run, "--step=7", "--stored-code")
    assert (scored.status, "Warning" in scored.err) == (0, False), scored.err


def test_the_earlier_data_of_a_forced_run_is_refused_for_want_of_its_hash(cli):
    write_net()
    for seed, more in (0, "run.pause_at=8"), (1, "run.resume=force"):
        write_table(seed)
        run = train(*JOB, more, "run.checkpoint.keep=all")["dir"]
    write_table()
    assert "keeps no hash of its data before step 8" in cli("evaluate", run, "--step=8").err


def test_a_branch_is_the_same_run_after_its_source_has_gone_on_with_the_edit(caplog):
    write_net()
    write_table()
    source = train(*JOB, "run.pause_at=16")["dir"]
    write_net("Tanh")
    tried = train(*branch(source, 16), "run.resume=fork")
    assert train(*JOB)["changes"]
    caplog.clear()
    assert train(*branch(source, 16), "run.resume=fork") == tried
    assert "WARNING" not in caplog.text


def test_a_branch_from_before_the_edit_forks_once_its_source_has_been_trained_again_with_it():
    write_net()
    write_table()
    job = [*JOB, "run.checkpoint.keep=all"]
    source = train(*job, "run.pause_at=16")["dir"]
    write_net("Tanh")
    train(*job)
    first = train(*branch(source, 16), "run.resume=fork")
    train(*job, "run.resume=restart")
    again = train(*branch(source, 16), "run.resume=fork")
    assert again["metrics"] == train(*branch(source, 16), "run.root=fresh")["metrics"] != first["metrics"]


def test_a_step_from_before_a_constant_was_dropped_is_replayed_once_that_is_set_again(cli, caplog):
    write({"net.py": "class CFG:\n    p = 0.1\n" + NET.replace("0.1", "CFG.p")})
    write_table()
    settings = importlib.import_module("net").CFG
    settings.p = 0.5
    unbroken = runner.run([*JOB, "run.root=fresh"])
    runner.run([*JOB, "run.pause_at=16"])
    settings.p = 0.1
    source = runner.run(JOB)["dir"]
    refused = cli(*branch(source, 7))
    assert (refused.status, "net.CFG.p has changed" in refused.err, "code-until" in refused.err) == (2, True, False)
    settings.p = 0.5
    caplog.clear()
    assert runner.run(branch(source, 7))["metrics"] == unbroken["metrics"]
    assert "WARNING" not in caplog.text
    assert "Warning" not in cli("evaluate", source, "--step=7").err


def test_a_branch_forks_whenever_other_code_has_trained_the_first_steps_of_its_source():
    write_table()
    runs = []
    for first_steps in "ReLU", "Tanh", "ELU", "ReLU":
        write_net(first_steps)
        train(*JOB, "run.resume=restart", "run.pause_at=16")
        write_net()
        job = [*JOB, f"init.source={train(*JOB)['dir']}", "init.step=30"]
        runs.append(train(*job, "run.resume=fork"))
        assert runs[-1]["metrics"] == train(*job, f"run.root=fresh{len(runs)}")["metrics"]
    assert (len({str(run["metrics"]) for run in runs}), runs[0]) == (3, runs[-1])


KEEPING = [*JOB, "run.checkpoint.keep=all", "run.checkpoint.every_steps=5"]


def assert_forks_after_restart(source, step, *restart):
    job = [*JOB, f"init.source={source}", f"init.step={step}"]
    first = train(*job, "run.resume=fork")
    assert train(*restart, "run.resume=restart")["dir"] == source
    assert train(*job, "run.resume=fork")["metrics"] == train(*job, "run.root=fresh")["metrics"] != first["metrics"]


def fall_back_across_an_edit():
    """ReLU trains to step 20 and Tanh to 25, and then Tanh trains again from step 10."""
    write_net()
    write_table()
    run = RunDirectory(train(*KEEPING, "run.pause_at=20")["dir"])
    write_net("Tanh")
    train(*KEEPING, "run.pause_at=25")
    for checkpoint in run.checkpoints_newest_first()[:3]:
        shutil.rmtree(checkpoint)
    return train(*KEEPING)["dir"]


def test_a_branch_forks_once_a_source_that_fell_back_across_an_edit_is_restarted():
    assert_forks_after_restart(fall_back_across_an_edit(), 15, *KEEPING)


def test_a_step_that_was_not_trained_again_after_falling_back_is_still_replayed(caplog):
    source = fall_back_across_an_edit()
    write_net()
    caplog.clear()
    assert train(*branch(source, 7))["metrics"] == train(*JOB, "run.root=fresh")["metrics"]
    assert "WARNING" not in caplog.text


def test_a_branch_from_before_a_change_of_data_forks_once_its_source_is_restarted():
    write_net()
    write_table()
    train(*KEEPING, "run.pause_at=20")
    write_table(1)
    assert_forks_after_restart(train(*KEEPING, "run.resume=force")["dir"], 15, *KEEPING)


def test_a_branch_forks_once_its_source_is_restarted_with_its_parts_in_another_order(cli):
    write_table()
    write({"net.py": "from torch import nn\ndef Net(body, head): return nn.Sequential(body, head)"})
    body, head = (
        f"+model.{name}={{_target_:torch.nn.Linear,in_features:{one},out_features:{other}}}"
        for name, one, other in [("body", 1, 4), ("head", 4, 2)]
    )
    job = [*JOB, body, head, f"init.source={train(*JOB, body, head)['dir']}", "init.step=30"]
    first = train(*job, "run.resume=fork")
    train(*JOB, head, body, "run.resume=restart")
    fork = train(*job, "run.resume=fork")
    assert fork["metrics"] == train(*job, "run.root=fresh")["metrics"] != first["metrics"]
    orders = {run["dir"]: run["key_order"] for run in runner.list_runs()}
    assert orders[first["dir"]] != orders[fork["dir"]]
    assert "was trained with another order of keys" in cli("diff", first["dir"], fork["dir"]).out
