"""`list` tells versions of the code and the data apart."""

import csv
import io
import json
import os
import shlex
import time
from pathlib import Path

import pytest
from torch import nn

import runner
from runner.sweep.leaderboard import list_runs
from tests.editing import OWN_ROWS, ROWS, write, write_rows
from tests.experiment.test_changes import CODED, COUNTER, TABLE, write_code, write_table
from tests.resuming import SMALL, train
from tests.runs import directory

pytestmark = pytest.mark.usefixtures("project")


def seed_counts():
    """The size of each group in the table of means, or None if no runs were averaged."""
    _, found, rest = list_runs("outputs").partition("Mean ±")
    return sorted(int(line.split()[-1]) for line in rest.split("\n\n")[0].splitlines()[2:]) if found else None


def column(name):
    """By directory. JSON and CSV must agree, and the text must show it too."""
    from_csv = {row["dir"]: row[name] for row in csv.DictReader(io.StringIO(list_runs("outputs", None, "csv")))}
    assert {row["dir"]: row.get(name, "") for row in json.loads(list_runs("outputs", None, "json"))} == from_csv
    lines = list_runs("outputs").splitlines()
    assert all(any(path in line and value in line for line in lines) for path, value in from_csv.items())
    return from_csv


def test_seeds_on_a_replaced_file_are_kept_apart_and_those_on_one_file_are_averaged():
    write_table(40)
    first = train(*TABLE)["dir"]
    write_table(41)
    second = train(*TABLE, "seed=1")["dir"]
    assert seed_counts() is None
    third, versions = train(*TABLE, "seed=2")["dir"], column("data_version")
    assert versions[first] != versions[second] == versions[third]
    assert seed_counts() == [1, 2]


def test_a_seed_that_was_trained_in_two_places_counts_once():
    write_table(40)
    for more in "seed=0", "run.root=outputs/again", "seed=1":
        train(*TABLE, more)
    assert seed_counts() == [2]


def test_a_comment_keeps_the_version_and_release_1_shares_it_where_the_bytes_agree():
    write_code(COUNTER)
    old, _ = directory(train(*CODED)), train(*CODED, "seed=1")
    recorded = json.loads((old / "fingerprints.json").read_text())
    (old / "fingerprints.json").write_text(json.dumps({key: recorded[key] for key in ("data", "code")}))
    write_code(f"# Hello.{COUNTER}")
    train(*CODED, "seed=2")
    assert (seed_counts(), len(set(column("code_version").values()))) == ([3], 1)
    assert "run.resume" not in list_runs("outputs")
    write_code(f"{COUNTER}FIXED = True\n")
    train(*CODED, "seed=3")
    assert seed_counts() == [1, 3]


def test_seeds_that_started_from_different_steps_of_a_parent_are_kept_apart():
    parent = train(*SMALL, "run.root=parents", "run.pause_at=10")["dir"]
    train(*SMALL, f"init.source={parent}")
    train(*SMALL, "run.root=parents")
    for seed in (1, 2):
        train(*SMALL, f"init.source={parent}", f"seed={seed}")
    assert seed_counts() == [1, 2]


def test_runs_that_were_resumed_under_edited_code_show_it_and_are_never_averaged():
    write_code(COUNTER)
    for seed in (0, 1):
        train(*CODED, f"seed={seed}", "run.pause_at=5")
    write_code(f"{COUNTER}FIXED = True\n")
    for seed in (0, 1, 2):
        train(*CODED, f"seed={seed}")
    assert (
        list_runs("outputs").count("code at step 5") == list_runs("outputs", None, "csv").count("code at step 5") == 2
    )
    assert sum("changes" in row for row in json.loads(list_runs("outputs", None, "json"))) == 2
    assert seed_counts() is None


def test_runs_that_have_lost_their_fingerprints_are_not_averaged():
    write_table(40)
    for seed in (0, 1):
        (directory(train(*TABLE, f"seed={seed}")) / "fingerprints.json").write_text("{")
    assert (seed_counts(), set(column("data_version").values())) == (None, {"unknown"})


def test_the_printed_commands_say_which_version_is_best_and_never_give_anothers_result(cli):
    config = ["train.epochs=1", "model=custom", "model._target_=mine.net"]
    net = "from torch import nn\ndef net(): return nn.Sequential(nn.Flatten(), nn.Linear(64, 10), nn.{}())\n"
    write_code(net.format("Identity"))
    best = train(*config)["dir"]
    write_code(net.format("Sigmoid"))
    swept = cli("-m", *config, "seed=0,1", "run.resume=fork").out
    assert ("code_version" in swept, "run.resume" in swept) == (True, False)
    shown = list_runs("outputs")
    assert f"The best score belongs to code_version {column('code_version')[best]}." in shown
    rerun, predict = (shlex.split(line)[3:] for line in shown.splitlines() if "python -m runner" in line)
    assert predict == ["predict", best, "FILE", "--out", "predictions.csv", "--stored-code"]
    write_code(net.format("Tanh"))
    assert (cli(*rerun).status, len(list(Path("outputs").glob("*/result.json")))) == (0, 4)


def test_forks_that_differ_in_the_order_of_their_layers_are_kept_apart(cli):
    layers = ["hidden: {layer: Linear, out_features: 8}", "act: {layer: Sigmoid}"]
    runs = []
    for middle in layers, layers[::-1]:
        lines = ["flat: {layer: Flatten}", *middle, "head: {layer: Linear}"]
        write({"conf/model/mine.yaml": "\n  ".join(["layers:", *lines])})
        job = ["model=mine", "train.max_steps=2", "run.resume=fork"]
        runs += [runner.run([*job, f"seed={seed}"])["dir"] for seed in (0, 1)]
    assert (seed_counts(), len(set(column("key_order").values()))) == ([2, 2], 2)
    assert "belongs to key_order" in list_runs("outputs")
    assert "model.layers has the order flat, act, hidden, head" in cli("diff", runs[0], runs[-1]).out


def test_runs_whose_datasets_file_was_replaced_before_they_finished_are_not_averaged():
    write({"rows.py": ROWS})
    for seed in 0, 1:
        write_rows(seed)
        train(*OWN_ROWS, f"seed={seed}", "run.pause_at=1")
        write_rows(seed + 2)
        train(*OWN_ROWS, f"seed={seed}")
    assert seed_counts() is None
    assert list_runs("outputs").count("a.npy") >= 2


@pytest.mark.parametrize(("values", "counts"), [(["false", "true"], None), (["${seed}"] * 2, [2])])
def test_a_copy_of_the_seed_is_averaged_over_and_a_flag_is_no_such_copy(values, counts):
    write({"net.py": "from torch import nn\ndef net(**_): return nn.Sequential(nn.Flatten(), nn.Linear(64, 10))"})
    for seed, value in enumerate(values):
        write({"conf/model/mine.yaml": f"_target_: net.net\nbias: {value}"})
        runner.run(["model=mine", "train.max_steps=2", f"seed={seed}"])
    assert seed_counts() == counts


def test_the_mean_and_the_commands_do_not_depend_on_how_many_runs_are_shown(cli):
    for rows, seed in (40, 0), (40, 1), (40, 2), (41, 0):
        write_table(rows)
        train(*TABLE, f"seed={seed}", "run.resume=fork")
    whole, best = (cli("list", *more).out.partition("Mean ±")[2] for more in ([], ["--best", "2"]))
    assert (best, "run.resume=fork" in best) == (whole, True)


def test_the_command_with_a_stored_config_neither_restarts_nor_pauses_its_run(cli):
    for lr, more in (0.0001, []), (0.01, ["run.resume=restart", "run.max_time=1000"]):
        write({"conf/experiment/e.yaml": f"# @package _global_\noptimizer: {{lr: {lr}}}"})
        train("experiment=e", *SMALL, *more)
    command = shlex.split(list_runs("outputs").partition("Run the best config:")[2].splitlines()[1])
    assert {"--config-path", "run.max_time=null"} < set(command)
    assert "already finished" in cli(*command[3:]).err


def save_again(name, text):
    write({f"conf/{name}.yaml": text})
    os.utime(f"conf/{name}.yaml", (later := time.time() + 1, later))


@pytest.mark.parametrize("edited", ["experiment/big", "experiment/base", "project_defaults"])
def test_the_best_command_names_the_stored_config_once_one_of_its_files_is_edited(cli, edited):
    files = {"experiment/big": "defaults: [base, _self_]", "experiment/base": "name: a", "project_defaults": "seed: 0"}
    write({f"conf/{name}.yaml": f"# @package _global_\n{text}" for name, text in files.items()})
    cli("experiment=big", "train.max_steps=2")
    save_again("experiment/unrelated", "seed: 1")
    assert "runner experiment=big" in cli("list").out
    save_again(edited, "# @package _global_\nseed: 1")
    command = shlex.split(cli("list").out.partition("best config:\n")[2].splitlines()[0])
    assert "already finished" in cli(*command[3:]).err


def test_so_it_does_if_the_file_is_edited_before_the_trial_begins(cli):
    edit = "    def on_job_start(self, **_): pathlib.Path('conf/project_defaults.yaml').write_text('seed: 1')"
    hook = f"import pathlib\nfrom hydra.experimental.callback import Callback\nclass Edit(Callback):\n{edit}"
    write({"conf/project_defaults.yaml": "seed: 0", "hook.py": hook})
    swept = cli("-m", "train.max_steps=2", "+hydra.callbacks.edit._target_=hook.Edit")
    command = shlex.split(swept.out.partition("best config:\n")[2].splitlines()[0])
    assert "already finished" in cli(*command[3:]).err


def test_the_best_call_with_passed_objects_keeps_its_overrides_after_an_edit():
    write({"conf/project_defaults.yaml": "seed: 0"})
    runner.run(["train.max_steps=2"], model=nn.Sequential(nn.Flatten(), nn.Linear(64, 10)))
    save_again("project_defaults", "seed: 0  # A comment")
    assert "'train.max_steps=2'], model=...)" in list_runs("outputs")
