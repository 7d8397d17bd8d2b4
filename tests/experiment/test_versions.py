"""A score belongs to the code and data that it names."""

import errno
import importlib
import json
import os
import random
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import runner
from runner import atomic
from runner.errors import RunError, UsageError
from runner.rundir import version
from runner.rundir.directory import RunDirectory
from runner.rundir.file_hashes import fingerprint_files
from runner.state.weights import save_weights
from runner.user_code.syntax import hash_bytes
from tests.editing import JOB, NET, OWN_ROWS, OWN_TABLE, ROWS, forget_imports, write, write_net, write_rows, write_table
from tests.resuming import Killed, at_step, kill_at, train
from tests.runs import assert_same_run, directory, result

FORK = "run.resume=fork"
EDITS = {
    "code": lambda undo=False: write_net("ReLU" if undo else "Tanh"),
    "data": lambda undo=False: write_table(not undo),
}


@pytest.fixture(autouse=True)
def _files(project):
    write_net()
    write_table()


def warnings_in(caplog):
    found = [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]
    caplog.clear()
    return "\n".join(found)


def test_a_comment_is_no_change_and_the_copy_stays_the_code_that_ran(caplog):
    train(*JOB, "run.pause_at=3")
    write_net(comment="# One.\n")
    first = train(*JOB)
    write_net(comment='"""Two."""\n')
    assert (train(*JOB), train(*JOB, FORK), warnings_in(caplog)) == (first, first, "")
    assert (directory(first) / "code/net.py").read_text() == NET


@pytest.mark.parametrize("pause", [3, "null"], ids=["paused", "finished"])
@pytest.mark.parametrize("kind", EDITS)
def test_an_edit_forks_and_undoing_it_finds_the_first_run_again(caplog, kind, pause):
    first = train(*JOB, f"run.pause_at={pause}")
    EDITS[kind]()
    forked = train(*JOB, FORK, "run.pause_at=2")
    assert directory(forked).name == f"d-custom-{forked['id']}" != directory(first).name
    assert result(first)["step"] == first["step"]
    forked, fresh = train(*JOB), train(*JOB, "run.root=fresh")  # `auto` finds the fork too.
    assert (forked["metrics"], forked["dir"] != first["dir"]) == (fresh["metrics"], True)
    EDITS[kind](undo=True)
    assert train(*JOB, FORK)["dir"] == train(*JOB)["dir"] == first["dir"]
    assert_same_run(first, train(*JOB, "run.root=undone"))
    assert (warnings_in(caplog), len(os.listdir("outputs"))) == ("", 2)


def test_a_larger_budget_offers_to_continue_only_a_run_of_the_present_code(cli):
    job = [*JOB, FORK, "run.share=false"]
    runs = {}
    for activation in "ReLU", "Tanh":
        write_net(activation)
        runs[activation] = train(*job)["dir"]
    for epochs, activation in enumerate(runs, start=3):
        write_net(activation)
        assert f"init.source={runs[activation]} " in cli(*job, f"train.epochs={epochs}").err
    write_net("ELU")
    said = cli(*job, "train.epochs=5").err
    assert ("other code or data, too: net.py has changed" in said, "init.source" in said) == (True, False)


def test_the_note_on_a_new_run_says_whether_the_code_differs_too(cli):
    train(*JOB)
    assert "other code or data" not in cli(*JOB, "optimizer.lr=0.1").err
    write_net("Tanh")
    assert "other code or data, too: net.py has changed" in cli(*JOB, "optimizer.lr=0.2").err


def test_a_fork_is_found_under_another_name_without_the_first_run_and_is_what_restart_restarts():
    first = train(*JOB)
    write_net("Tanh")
    forked = train(*JOB, FORK)
    shutil.rmtree(first["dir"])
    assert train(*JOB, "name=other") == forked
    assert train(*JOB, "run.resume=restart")["dir"] == forked["dir"]
    assert os.path.isdir(forked["dir"] + ".old-1")


def test_a_run_that_failed_before_its_first_checkpoint_is_reused_and_not_forked():
    kill_at(1, *JOB)
    write_net("Tanh")
    train(*JOB, FORK)
    assert len(os.listdir("outputs")) == 1


def test_a_run_that_is_starting_in_another_version_is_forked():
    found = []

    def start_another(_):
        write_net("Tanh")
        found.append(train(*JOB, FORK))

    assert train(*JOB, callbacks=[at_step(1, start_another)])["dir"] != found[0]["dir"]


@pytest.mark.parametrize("kind", EDITS)
def test_the_refusal_offers_a_fork_first_and_a_forced_result_is_never_printed_without_a_warning(cli, caplog, kind):
    first = train(*JOB)
    EDITS[kind]()
    refused = cli(*JOB)
    assert (refused.status, refused.err.split("run.resume=")[1][:4]) == (2, "fork")
    for resume in ("force", "auto"):
        assert train(*JOB, f"run.resume={resume}") == first
        assert "The result is from before that" in warnings_in(caplog)
    assert train(*JOB, FORK)["dir"] != first["dir"]
    EDITS[kind](undo=True)
    assert (train(*JOB), warnings_in(caplog)) == (first, "")


def test_a_resume_under_edited_code_is_on_record_with_both_versions(caplog):
    train(*JOB, "run.pause_at=3")
    write_net("Tanh")
    mixed = train(*JOB)
    assert result(mixed)["changes"] == [{"step": 3, "kind": "code", "what": "net.py has changed"}]
    assert (directory(mixed) / "code-until-3/net.py").read_text() == NET
    assert "Tanh" in (directory(mixed) / "code/net.py").read_text()
    caplog.clear()
    assert train(*JOB) == mixed
    assert "net.py has changed at step 3" in warnings_in(caplog)
    runner.load(mixed["dir"], stored_code=True)
    assert f"The code of the steps before is in {directory(mixed) / 'code-until-3'}" in warnings_in(caplog)
    assert train(*JOB, FORK)["metrics"] == train(*JOB, "run.root=fresh")["metrics"] != mixed["metrics"]


def test_an_edit_that_crashes_before_a_commit_and_is_undone_leaves_no_trace():
    train(*JOB, "run.pause_at=2")
    write_net("Tanh")
    kill_at(3, *JOB)
    write_net()
    assert_same_run(train(*JOB), train(*JOB, "run.root=unbroken"))


def test_a_file_that_is_saved_during_a_run_is_not_recorded_as_what_ran():
    run = train(*JOB, callbacks=[at_step(1, lambda _: write_net("Tanh"))])
    assert (directory(run) / "code/net.py").read_text() == NET
    with pytest.raises(UsageError, match=r"net\.py has changed"):
        train(*JOB)


def test_data_that_is_replaced_while_a_run_starts_is_not_trained_on_under_the_old_hash():
    write({"net.py": NET + "open('d.csv', 'a').write('1,1\\n')"})
    with pytest.raises(RunError, match=r"d\.csv changed while the run was starting"):
        train(*JOB)


def test_a_module_that_is_loaded_by_name_counts_too():
    def save(activation):
        forget_imports()
        write({"plugins/act.py": "from base import *", "base.py": f"from torch.nn import {activation} as Layer"})

    write({"net.py": "import importlib\n" + NET.replace("nn.ReLU", "importlib.import_module('plugins.act').Layer")})
    runs = {}
    for activation in ("ReLU", "Tanh", "ELU") * 2:
        save(activation)
        run = train(*JOB, FORK)
        assert runs.setdefault(activation, run) == run
        assert activation in (directory(run) / "code/base.py").read_text()
    assert (directory(train(*JOB, "seed=1")) / "code/base.py").exists()  # This run finds it already imported.
    save("GELU")
    with pytest.raises(UsageError, match=r"base\.py has changed"):
        train(*JOB)


@pytest.mark.parametrize("pause", [3, "null"], ids=["paused", "finished"])
def test_release_1s_byte_hashes_are_honoured_and_then_upgraded(caplog, project, pause):
    write({"libs/library.py": "", "libs/library-1.dist-info/RECORD": "library.py,,"})
    sys.path.insert(0, str(project / "libs"))
    run = RunDirectory(train(*JOB, f"run.pause_at={pause}")["dir"])
    shutil.rmtree(run.code)
    code = {"net.py": hash_bytes(NET.encode()), "library.py": hash_bytes(b"")}
    run.fingerprints.write_text(json.dumps({"data": json.loads(run.fingerprints.read_text())["data"], "code": code}))
    write_net("Tanh")
    assert train(*JOB, FORK)["dir"] != str(run)
    write_net()
    assert train(*JOB)["dir"] == str(run)
    write_net(comment="# Now this is no change.\n")
    assert (train(*JOB)["dir"], warnings_in(caplog), (run.code / "net.py").read_text()) == (str(run), "", NET)


def test_a_finished_run_outlives_its_data_and_needs_no_write_access(caplog, monkeypatch):
    def refuse(*arguments):
        raise OSError(errno.EROFS, "Read-only file system")

    first = train(*JOB)
    monkeypatch.setattr(atomic, "write_text", refuse)
    os.remove("d.csv")
    assert train(*JOB) == train(*JOB, FORK) == first
    assert "d.csv is gone" in warnings_in(caplog)
    write_table(1)
    assert train(*JOB, "run.resume=force") == first


def test_a_fork_is_found_without_its_data_though_its_config_has_numbers_for_keys(caplog):
    write({"net.py": NET.replace("out_features):", "out_features, names):")})
    job = [*JOB, FORK, "+model.names={0:cat,1:dog}"]
    first = train(*job)
    write_table(1)
    fork = train(*job)
    os.remove("d.csv")
    assert train(*job) == fork != first
    assert "it is not known which version is meant" in warnings_in(caplog)


@pytest.mark.parametrize("damage", ["", '{"data": 1, "code": {}}', '{"data": {}, "code": {}, "changes": [{}]}'])
def test_a_run_whose_fingerprints_were_lost_vouches_for_nothing(caplog, damage):
    run = RunDirectory(train(*JOB, "run.pause_at=3")["dir"])
    run.fingerprints.write_text(damage)
    for _ in range(2):
        assert train(*JOB)["dir"] == str(run)
        assert "fingerprints.json" in warnings_in(caplog)
    assert train(*JOB, FORK)["dir"] != str(run)


def test_a_file_that_is_taken_out_of_a_data_folder_is_a_change():
    write({"d/a": "", "d/b": ""})
    job = ["data=custom", "data.train._target_=rows.rows", "+data.train.path=d", "train.epochs=1", "run.workers=0"]
    write({"rows.py": "import torch\ndef rows(path): return [(torch.ones(2) * n, n % 2) for n in range(20)]"})
    first = train(*job)
    os.remove("d/a")
    with pytest.raises(UsageError, match="d/a is gone"):
        train(*job)
    assert train(*job, FORK)["dir"] != first["dir"]


def assigned(value):
    np.save("w.npy", [[0.0], [value]])  # With equal weights for both classes, the value would change no score.
    return [*OWN_TABLE, "model.layers=[{layer:Linear,initializer:{weight:{init_func:assign,param:{file:w.npy}}}}]"]


def pretrained(value):
    from safetensors.numpy import save_file

    save_file({"0.bias": np.full(8, value, np.float32)}, "w.safetensors")
    return [*JOB, "init.source=w.safetensors", "init.strict=false"]


def pictured(value):
    image = pytest.importorskip("PIL.Image")
    for row in range(20):
        image.new("L", (4, 4), 100 * (row % 2) + row + 50 * value * (row < 9)).save(f"{row}.png")
    write({"p.csv": "picture,y\n" + "".join(f"{row}.png,{row % 2}\n" for row in range(20))})
    return ["data=table", "data.path=p.csv", "data.target=y", "run.workers=0"]


def parent(value):
    source = train(*JOB, "run.root=parents", f"run.pause_at={2 + 2 * value}")
    return [*JOB, f"init.source={source['dir']}", "init.weights=last"]


@pytest.mark.parametrize(
    ("prepare", "named"),
    [(assigned, "w.npy"), (pretrained, "w.safetensors"), (pictured, "an image"), (parent, "now at step 4")],
)
def test_a_rerun_warns_of_any_other_input_that_has_changed_and_can_fork(caplog, prepare, named):
    job = [*prepare(0), "train.epochs=1"]
    first = train(*job)
    caplog.clear()
    assert (train(*job), warnings_in(caplog)) == (first, "")
    prepare(1)
    assert train(*job) == first
    assert named in warnings_in(caplog)
    forked = train(*job, FORK)
    assert forked["metrics"] == train(*job, "run.root=fresh")["metrics"] != first["metrics"]
    caplog.clear()
    assert (train(*job), warnings_in(caplog)) == (forked, "")


@pytest.mark.parametrize("prepare", [assigned, pictured])
def test_a_fork_is_found_although_an_earlier_one_was_deleted(prepare):
    runs = [train(*prepare(value), "train.epochs=1", FORK) for value in range(3)]
    shutil.rmtree(runs[1]["dir"])
    assert train(*prepare(2), "train.epochs=1") == train(*prepare(2), "train.epochs=1", FORK) == runs[2]


def test_undoing_a_change_to_a_datasets_files_finds_their_run_and_not_an_unfinished_fork():
    write({"rows.py": ROWS})
    runs = []
    for seed, pause in (0, "null"), (1, "null"), (2, "1"):
        write_rows(seed)
        runs.append(train(*OWN_ROWS, FORK, f"run.pause_at={pause}"))
    for seed in 0, 1:
        write_rows(seed)
        assert train(*OWN_ROWS, FORK) == runs[seed]


def test_past_a_deleted_fork_the_run_that_fits_exactly_is_taken_and_not_a_later_unfinished_one():
    write({"rows.py": ROWS})
    runs = []
    for seed, pause in enumerate(["null", "null", "null", "1"]):
        write_rows(seed)
        runs.append(train(*OWN_ROWS, FORK, f"run.pause_at={pause}"))
    shutil.rmtree(runs[1]["dir"])
    write_rows(2)
    assert train(*OWN_ROWS, FORK) == runs[2]


def test_a_deleted_fork_is_trained_again_and_does_not_spoil_a_later_unfinished_one():
    write({"rows.py": ROWS})
    runs = []
    for seed, pause in enumerate(["null", "null", "1"]):
        write_rows(seed)
        runs.append(train(*OWN_ROWS, FORK, f"run.pause_at={pause}"))
    shutil.rmtree(runs[1]["dir"])
    write_rows(1)
    assert train(*OWN_ROWS, FORK)["metrics"] == runs[1]["metrics"]


def test_a_first_run_that_has_mixed_two_versions_of_a_file_does_not_hide_a_fork():
    write({"rows.py": ROWS})
    runs = []
    for seed, options in (0, []), (1, []), (0, ["run.resume=restart", "run.pause_at=1"]), (2, []), (1, []):
        write_rows(seed)
        runs.append(train(*OWN_ROWS, FORK, *options))
    assert (runs[3]["dir"], runs[4]) == (runs[0]["dir"], runs[1])


WRITING_TASK = """
import torch

class Task:
    def __init__(self, preds_path): self.preds_path = preds_path
    def __call__(self, model, batch):
        with open(self.preds_path, "a") as file: file.write("step\\n")
        return torch.nn.functional.cross_entropy(model(batch), batch["target"])
"""


def task_that_writes(seed):
    write_rows(seed)
    if not Path("preds.txt").exists():
        write({"rows.py": ROWS, "writes.py": WRITING_TASK, "preds.txt": "begin"})
    return [*OWN_ROWS, "task=custom", "task._target_=writes.Task", "+task.preds_path=preds.txt"]


@pytest.mark.parametrize("resume", ["auto", "fork"])
def test_a_task_that_writes_to_its_file_does_not_make_an_unfinished_fork_stand_for_the_first_run(resume):
    first = train(*task_that_writes(0))
    paused = train(*task_that_writes(1), FORK, "run.pause_at=1")
    assert train(*task_that_writes(0), f"run.resume={resume}") == first
    resumed = train(*task_that_writes(1), f"run.resume={resume}")
    assert resumed["dir"] == paused["dir"] != first["dir"]
    assert resumed["metrics"] == train(*task_that_writes(1), "run.root=fresh")["metrics"]


@pytest.mark.parametrize("left", ["nothing", "an empty directory"])
def test_runs_whose_task_writes_to_its_file_are_found_whatever_is_left_of_another_fork(left):
    runs = [train(*task_that_writes(seed), FORK) for seed in range(3)]
    shutil.rmtree(runs[1]["dir"])
    if left != "nothing":
        os.mkdir(runs[1]["dir"])
    assert [train(*task_that_writes(seed), FORK) for seed in (0, 2)] == [runs[0], runs[2]]


def test_a_fork_that_crashed_at_once_does_not_hide_a_first_run_whose_task_writes_to_its_file():
    assigned_layers = assigned(0)[-1]

    def job(value):
        np.save("w.npy", np.full((2, 3), value, np.float32))
        return [*task_that_writes(0), assigned_layers, FORK]

    first = train(*job(0))
    kill_at(1, *job(1))
    assert train(*job(0)) == first


def test_on_an_empty_disk_a_mirrors_unfinished_fork_does_not_stand_for_the_first_run(project):
    write({"rows.py": ROWS})
    runs = []
    for machine, seed, pause in ("a", 0, "null"), ("b", 1, "1"), ("c", 0, "null"):
        write_rows(seed)
        options = [f"run.root={machine}", f"run.mirror=file://{project}/mirror", f"run.pause_at={pause}"]
        runs.append(train(*OWN_ROWS, FORK, *options))
    assert runs[2]["id"] == runs[0]["id"] != runs[1]["id"]


def test_on_an_empty_disk_a_search_is_not_steered_by_a_mirrors_study_of_other_files(project):
    write({"rows.py": ROWS})
    search = [*OWN_ROWS, FORK, "hydra/sweeper=search", "hydra.sweeper.n_trials=1", "optimizer.lr=interval(0.001,0.1)"]
    studies = []
    for machine, seed in zip("abcd", [0, 1, 2, 1], strict=True):
        write_rows(seed)
        runner.multirun([*search, f"run.root={machine}", f"run.mirror=file://{project}/mirror"])
        studies.append(len(list(Path("mirror/.sweeps").glob("search-*"))))
    assert studies == [1, 2, 3, 3]


def test_a_rerun_looks_at_a_tables_images_once(monkeypatch):
    runs = [train(*pictured(value), "train.epochs=1", FORK) for value in range(3)]
    job, calls = pictured(2), []
    monkeypatch.setattr(version, "fingerprint_files", lambda paths: calls.append(paths) or fingerprint_files(paths))
    assert train(*job, "train.epochs=1", FORK) == runs[2]
    assert [len(paths) for paths in calls if paths] == [20]


def test_a_search_on_other_files_does_not_resume_the_trials_that_the_first_has_pruned():
    write({"rows.py": ROWS})
    search = ["hydra/sweeper=search", "hydra.sweeper.n_trials=4", "optimizer.lr=interval(0.001,0.1)"]
    searches = []
    for seed in 0, 1, 0:
        write_rows(seed)
        trials = runner.multirun([*OWN_ROWS, "train.max_steps=8", "train.eval_every=1", FORK, *search])
        searches.append({trial["dir"]: trial["state"] for trial in trials})
    assert "pruned" in searches[0].values()
    assert (searches[0].keys() & searches[1].keys(), searches[2]) == (set(), searches[0])


def test_the_run_that_was_trained_last_is_known_whatever_a_copy_has_done_to_the_times_of_files():
    first, last = (train(*pretrained(value), FORK) for value in (0, 1))
    provenance = directory(first) / "provenance.json"
    provenance.write_text(re.sub(r'"time": "\d{4}', '"time": "2001', provenance.read_text()))
    job = pretrained(0)
    os.remove("w.safetensors")
    assert train(*job, FORK) == last


def test_a_copy_of_a_run_is_not_resumed_in_its_place():
    paused = train(*JOB, "name=long", "run.pause_at=2")
    shutil.copytree(paused["dir"], paused["dir"].replace("long-", "backup-"))
    assert train(*JOB, "name=long")["dir"] == paused["dir"]


def pictured_with_number(value, rows=30):
    """The table can be trained without its images, which are left out if the first 20 are missing."""
    job, image = pictured(value), pytest.importorskip("PIL.Image")
    for row in range(20, rows):
        image.new("L", (4, 4), row).save(f"{row}.png")
    write({"p.csv": "picture,x,y\n" + "".join(f"{row}.png,{row % 7 / 7},{row % 2}\n" for row in range(rows))})
    return [*job, "train.epochs=2", FORK]


def remove_images(count):
    for row in range(count):
        os.remove(f"{row}.png")


def test_images_that_are_all_gone_are_missing_data_and_no_other_version(caplog):
    train(*pictured_with_number(0))
    latest = train(*(job := pictured_with_number(1)))
    train(*job, "seed=1", "run.pause_at=1")
    remove_images(30)
    assert train(*job) == latest
    assert "Every image that the table names is gone, so it is not known which version" in warnings_in(caplog)
    with pytest.raises(UsageError, match=r"every image that the table names is gone.*choose: run.resume=force"):
        train(*job, "seed=1")


def test_a_fork_that_has_left_missing_images_out_does_not_hide_the_first_run():
    first = train(*(job := pictured_with_number(0)))
    remove_images(20)
    assert train(*job)["dir"] != first["dir"]
    assert train(*pictured_with_number(0)) == first


def test_other_rows_of_images_that_are_forced_and_undone_before_a_commit_leave_no_trace(caplog):
    paused = train(*(job := pictured_with_number(0)), "train.batch_size=4", "run.pause_at=2")
    pictured_with_number(0, rows=29)
    kill_at(3, *job, "train.batch_size=4", "run.resume=force")
    pictured_with_number(0)
    caplog.clear()
    assert (train(*job, "train.batch_size=4")["dir"], warnings_in(caplog)) == (paused["dir"], "")


def test_a_run_that_has_started_does_not_need_its_first_weights(caplog):
    job = pretrained(1)
    train(*job, "run.pause_at=2")
    os.remove("w.safetensors")
    assert ("changes" in train(*job), warnings_in(caplog)) == (False, "")


@pytest.mark.parametrize(
    ("one", "other", "status"),
    [
        ("'*': zeros", "weight: ones", 2),
        ("weight: normal", "bias: uniform", 2),
        ("weight: normal", "bias: zeros", 0),
    ],
)
def test_an_initializer_in_another_order_never_gets_the_other_orders_result(cli, one, other, status):
    def run(first, second, *more):
        layers = f"model: {{layers: [{{layer: Linear, out_features: 4, initializer: {{{first}, {second}}}}}, Linear]}}"
        write({"conf/experiment/e.yaml": f"# @package _global_\n{layers}"})
        return cli(*OWN_TABLE, "experiment=e", "train.epochs=1", *more)

    first, swapped = run(one, other), run(other, one)
    assert (swapped.status, "model.layers[0].initializer has the order" in swapped.err) == (status, bool(status))
    scores = run(other, one, "run.root=fresh").out.partition("Directory")[0]
    assert run(other, one, FORK).out.startswith(scores)
    assert first.out.startswith(scores) == (status == 0)
    assert os.listdir("fresh")[0] in first.out  # The id is the same.


def test_layers_as_a_mapping_and_mappings_for_the_users_code_have_an_order_too(caplog):
    layers = ["a:{layer:Linear,out_features:2}", "b:{layer:Tanh}"]
    train(*OWN_TABLE, "train.epochs=1", "~model.layers", f"+model.layers={{{','.join(layers)}}}")
    with pytest.raises(UsageError, match=r"model\.layers has the order b, a"):
        train(*OWN_TABLE, "train.epochs=1", "~model.layers", f"+model.layers={{{','.join(layers[::-1])}}}")
    write({"net.py": NET.replace("out_features):", "out_features, heads, other):")})
    train(*JOB, "+model.heads={a:1,b:2}", "+model.other=1")
    caplog.clear()
    train(*JOB, "+model.other=1", "+model.heads={a:1,b:2}")
    assert not warnings_in(caplog)
    train(*JOB, "+model.heads={b:2,a:1}", "+model.other=1")
    assert "model.heads has the order b, a" in warnings_in(caplog)


@pytest.mark.parametrize("step", [3, 6])
def test_a_live_run_that_is_renamed_stops_whole_and_can_go_on(step):
    def rename(runner):
        runner.checkpointer.wait()
        (run,) = Path("outputs").iterdir()
        run.rename(run.with_name(f"renamed-{run.name}"))

    with pytest.raises(RunError, match="was moved, renamed or deleted while the run was training"):
        train(*JOB, callbacks=[at_step(step, rename)])
    (name,) = os.listdir("outputs")
    assert name.startswith("renamed-")
    assert_same_run(train(*JOB), train(*JOB, "run.root=unbroken"))


@pytest.mark.parametrize(
    ("overrides", "warns"),
    [
        (["run.root=out/${now:%H%M%S}"], True),
        (["name=${now:%H}", "run.root=out/${name}"], True),
        (["name=${now:%H}", "run.root=out/${..name}"], True),
        (["name=${now:%H}", "run.root=out/${seed}"], False),
    ],
)
def test_a_root_that_follows_the_clock_gets_a_warning(cli, overrides, warns):
    assert ("cannot resume" in cli("inspect", *overrides).err) == warns


@pytest.mark.parametrize("seed", range(4))
def test_every_score_that_is_printed_without_a_warning_is_that_of_a_fresh_root(caplog, seed):
    def fresh_scores():
        if (key := (activation, rule)) not in expected:
            expected[key] = train(*JOB, f"run.root=fresh-{len(expected)}")["metrics"]
        return expected[key]

    def kill(_):
        raise Killed

    def save_another_version(_):
        nonlocal saved
        write_net(saved := draw.choice(["ReLU", "Tanh", "ELU"]), f"# {draw.random()}\n")

    draw, expected, saved, rule, checked = random.Random(seed), {}, "ReLU", 0, set()
    refusals = set()
    for _ in range(40):
        if draw.random() < 0.4:
            save_another_version(None)  # This may be an edit, an undo, or only another comment.
        if draw.random() < 0.2:
            write_table(rule := 1 - rule)
        activation = saved
        fresh = fresh_scores()
        resume = draw.choice(["auto", "auto", "auto", "fork", "fork", "force", "restart"])
        action = draw.choice([kill, kill, lambda runner: runner.pause(), save_another_version, lambda _: None])
        caplog.clear()
        try:
            ended = train(*JOB, f"run.resume={resume}", callbacks=[at_step(draw.randint(1, 6), action)])
        except Killed:
            continue
        except UsageError as error:
            refusals.add((resume, FORK in str(error)))
            continue
        warned = warnings_in(caplog)
        assert not (warned and resume in ("fork", "restart"))
        if ended["status"] == "finished" and not warned:
            assert ended["metrics"] == fresh
            checked.add((activation, rule))
    assert len(checked) >= 3
    assert refusals <= {("auto", True)}
    assert len({str(scores) for scores in expected.values()}) == len(expected)


def test_a_child_of_a_parent_whose_newest_checkpoint_is_damaged_is_found_again(caplog):
    job = [*parent(1), FORK]
    file = max(Path("parents").glob("*/checkpoints/*/tensors*"))
    file.write_bytes(bytes(file.stat().st_size))
    first = train(*job)
    caplog.clear()
    assert (train(*job), warnings_in(caplog)) == (first, "")


def test_forking_can_be_set_once_for_a_project(cli):
    first = cli(*JOB)
    write({"conf/project_defaults.yaml": "run:\n  resume: fork\n"})
    assert cli(*JOB).out == first.out
    write_net("Tanh")
    assert (cli(*JOB).status, cli(*JOB, "seed=1").status, len(os.listdir("outputs"))) == (0, 0, 3)


def test_a_file_that_the_model_writes_is_not_one_of_its_inputs(caplog):
    writes = "out_features, log_path):\n        open(log_path, 'a').write('x')"
    write({"net.py": NET.replace("out_features):", writes), "model.log": ""})
    job = [*JOB, "+model.log_path=model.log", FORK]
    assert (train(*job, "run.pause_at=2")["dir"], warnings_in(caplog)) == (train(*job)["dir"], "")


def test_using_a_model_warns_of_a_module_that_became_a_package_and_of_a_constant_that_was_set(cli):
    write({"net.py": NET + "SCALE = 1"})
    importlib.import_module("net").SCALE = 2
    run = train(*JOB)["dir"]
    for flags in [], ["--stored-code"]:
        forget_imports()
        assert "net.SCALE had another value in training" in cli("evaluate", run, *flags).err
    forget_imports()
    os.remove("net.py")
    write({"net/__init__.py": NET})
    assert "net/__init__.py is new" in cli("evaluate", run).err


def test_a_rename_during_a_commit_leaves_no_second_directory(monkeypatch):
    def rename_then_save(path, *arguments, **options):
        for run in Path("outputs").glob("d-*"):
            run.rename(run.with_name(f"renamed-{run.name}"))
        save_weights(path, *arguments, **options)

    monkeypatch.setattr("runner.train.checkpointer.save_weights", rename_then_save)
    with pytest.raises(RunError, match="was moved, renamed or deleted"):
        train(*JOB)
    assert len(os.listdir("outputs")) == 1


@pytest.mark.parametrize("kind", EDITS)
def test_a_fork_is_still_found_when_its_data_is_gone(caplog, kind):
    first = train(*JOB)
    EDITS[kind]()
    forked = train(*JOB, FORK)
    Path("d.csv").unlink()
    assert train(*JOB, FORK) == train(*JOB) == forked
    assert (f"trained last, and not {first['dir']}" in warnings_in(caplog)) == (kind == "data")


def test_the_latest_fork_resumes_when_its_source_is_gone(caplog):
    source = train(*JOB, "run.root=sources", "run.pause_at=2")["dir"]
    child = [*JOB, f"init.source={source}", FORK]
    first = train(*child)
    train(*JOB, "run.root=sources")
    paused = train(*child, "run.pause_at=2")
    shutil.rmtree(source)
    assert train(*child)["dir"] == paused["dir"] != first["dir"]
    assert "init.source is gone" in warnings_in(caplog)


@pytest.mark.parametrize("kind", EDITS)
def test_a_child_does_not_inherit_a_best_score_from_before_its_source_was_changed(kind):
    source = [*JOB, "train.eval_every=3"]
    train(*source, "run.pause_at=3")
    EDITS[kind]()
    paused = train(*source, "run.resume=force", "run.pause_at=5")
    assert paused["best_step"] == 3
    child = train(*source, f"init.source={paused['dir']}", "init.parts=all", "optimizer.lr=9")
    assert child["best_step"] == 6


def test_a_branch_forks_once_its_mixed_source_has_been_trained_again():
    train(*JOB, "run.pause_at=2")
    write_net("Tanh")
    source = train(*JOB, "run.checkpoint.keep=all")
    branch = [*JOB, f"init.source={source['dir']}", "init.step=4", "init.parts=all", "train.epochs=3", FORK]
    first = train(*branch)
    assert train(*branch) == first
    train(*JOB, "run.resume=restart")
    assert train(*branch)["metrics"] == train(*branch, "run.root=fresh")["metrics"] != first["metrics"]


def test_the_advice_after_a_restart_does_not_lead_to_another(cli):
    paused = cli(*JOB, "run.resume=restart", "run.pause_at=2")
    assert "Run the same command without run.resume=restart to continue." in paused.out
    assert "Run the same command to continue." in cli(*JOB, "run.pause_at=3").out


def test_parts_of_a_model_that_are_built_in_another_order_are_another_version(caplog):
    write({"net.py": "from torch import nn\ndef Net(body, head, gain): return nn.Sequential(body, head)"})
    body, head = (
        f"+model.{name}={{_target_:torch.nn.Linear,in_features:{one},out_features:{other}}}"
        for name, one, other in [("body", 1, 4), ("head", 4, 2)]
    )
    first = train(*JOB, "+model.gain=1", body, head)
    assert (train(*JOB, body, "+model.gain=1", head), warnings_in(caplog)) == (first, "")
    train(*JOB, "+model.gain=1", head, body)
    assert "model has the order head, body" in warnings_in(caplog)
    assert train(*JOB, "+model.gain=1", head, body, FORK)["metrics"] != first["metrics"]


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_text("")], ids=["gone", "empty"])
def test_a_lost_result_is_not_written_again_by_other_code(damage):
    first = train(*JOB)
    damage(directory(first) / "result.json")
    write_net("Tanh")
    with pytest.raises(UsageError, match=r"net.py has changed. Undo the change"):
        train(*JOB)
    write_net()
    assert train(*JOB) == first


@pytest.mark.parametrize("key", ["reason", "step", "steps", "best_step", "monitor", "monitor_mode", "metrics"])
def test_a_result_that_lacks_a_key_is_named_as_damaged_and_can_be_written_again(cli, key):
    first = train(*JOB)
    path = directory(first) / "result.json"
    path.write_text(json.dumps({name: value for name, value in first.items() if name != key}))
    for refused in cli(*JOB), cli("-m", *JOB):
        assert (refused.status, f"{path} is damaged: it lacks {key}." in refused.err) == (1, True), refused.err
    assert cli("list").status == 0
    path.unlink()
    assert train(*JOB) == first


def test_the_user_is_not_told_to_delete_a_result_that_cannot_be_written_again(cli):
    run = directory(train(*JOB))
    (run / "result.json").write_text('{"status": "finished"}')
    assert "or delete it" in cli(*JOB).err
    shutil.rmtree(run / "checkpoints")
    assert cli(*JOB).err.endswith("metrics. Restore it.\n")


@pytest.mark.parametrize("edit", [lambda: write_net("Tanh"), lambda: write_table(1)], ids=["code", "data"])
def test_a_paused_run_whose_checkpoints_are_gone_keeps_its_version(cli, edit):
    run = directory(train(*JOB, "run.pause_at=3"))
    shutil.rmtree(run / "checkpoints")
    recorded = (run / "fingerprints.json").read_text()
    edit()
    assert "checkpoints are gone" in cli(*JOB).err
    assert directory(train(*JOB, FORK)) != run
    assert (run / "fingerprints.json").read_text() == recorded
    assert "has changed" in cli("evaluate", run).err


def test_a_paused_run_that_has_lost_its_result_still_resumes_under_edited_code():
    (directory(train(*JOB, "run.pause_at=3")) / "result.json").unlink()
    write_net("Tanh")
    assert train(*JOB)["changes"] == [{"step": 3, "kind": "code", "what": "net.py has changed"}]


def test_a_step_from_before_an_edit_is_compared_with_the_code_that_trained_it(cli):
    job = [*JOB, "run.checkpoint.keep=all"]
    run = train(*job, "run.pause_at=4")["dir"]
    before = cli("evaluate", run, "--step=2")
    write_net("Tanh")
    train(*job)
    for flags in [], ["--stored-code"]:
        said = cli("evaluate", run, "--step=4", *flags).err
        assert "is not what trained" in said
        assert "net.py has changed" in said
        assert f"files from {run}/code-until-4 into the project" in said
    assert "No single version" in cli("evaluate", run, "--step=6").err
    assert cli("export", run, "--step=2", "--out", "early").status == 0
    assert "net.py has changed" in cli("evaluate", "early", "--trust-code").err
    write_net()
    assert cli("evaluate", run, "--step=2") == cli("evaluate", "early", "--trust-code") == before
    assert before.err == ""


def test_a_finished_runs_history_that_was_cut_short_is_reported_by_a_rerun_and_a_branch(caplog):
    run = RunDirectory(train(*JOB)["dir"])
    run.metrics.write_bytes(run.metrics.read_bytes()[:-20])
    for branch in [], [f"init.source={run}", "init.step=4", "init.parts=all"]:
        train(*JOB, *branch)
        assert "metrics.jsonl is damaged: it is cut short in line 2" in warnings_in(caplog)


def test_a_step_from_before_an_edit_is_not_compared_with_the_test_that_the_later_code_ran(cli):
    job = [*JOB, "run.checkpoint.keep=all", "train.eval_every=2"]
    train(*job, "run.pause_at=4")
    write({"net.py": NET + "    def forward(self, x):\n        return -3 * super().forward(x)\n"})
    forget_imports()
    run = train(*job)
    write_net()
    assert run["best_step"] <= 4
    assert cli("evaluate", run["dir"], "--step", run["best_step"]).err == ""


def test_a_module_that_only_the_code_before_an_edit_imported_by_name_is_compared_too(cli):
    job = [*JOB, "run.checkpoint.keep=all"]
    late = NET + "    def forward(self, x):\n        return super().forward(x) * __import__('ga' + 'in').GAIN\n"
    write({"net.py": late, "gain.py": "GAIN = 1"})
    run = train(*job, "run.pause_at=4")["dir"]
    os.remove("gain.py")
    write_net()
    forget_imports()
    train(*job)
    for gain, is_changed in (1, False), (20, True):
        write({"net.py": late, "gain.py": f"GAIN = {gain}"})
        forget_imports()
        importlib.invalidate_caches()
        assert ("gain.py has changed" in cli("evaluate", run, "--step=2").err) == is_changed


@pytest.mark.parametrize("doubt", ["fell back", "has no record"])
def test_a_step_whose_code_is_not_known_for_sure_keeps_its_warning(cli, doubt):
    job = [*JOB, "run.checkpoint.keep=all"]
    run = RunDirectory(train(*job, "run.pause_at=4")["dir"])
    write_net("Tanh")
    train(*job, "run.pause_at=5")
    if doubt == "fell back":
        for checkpoint in run.checkpoints_newest_first()[:2]:
            shutil.rmtree(checkpoint)
    else:
        (run.code_until(4) / "fingerprints.json").unlink()
    train(*job)
    write_net()
    assert "No single version" in cli("evaluate", run, "--step=4").err


def test_an_early_step_is_judged_by_its_record_and_not_by_the_copy_also_in_a_mirror(cli, tmp_path):
    job = [*JOB, "run.checkpoint.keep=all", f"run.mirror={(bucket := (tmp_path / 'bucket').as_uri())}"]
    run = RunDirectory(train(*job, "run.pause_at=4")["dir"])
    write_net("Tanh")
    train(*job)
    write_net()
    (run.code_until(4) / "net.py").write_text("")
    for source in run, f"{bucket}/{run.path.name}":
        done = cli("evaluate", source, "--step=4", "--trust-code")
        assert (done.status, "Warning" in done.err) == (0, False), done.err


def test_a_refusal_names_each_kind_of_change(cli):
    run = train(*JOB)["dir"]
    write_net("Tanh")
    write_table(rule=1)
    assert f"The data and code of {run} are not what they were" in cli(*JOB).err
