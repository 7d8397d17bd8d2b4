"""The user's code opens a file that no `path` argument names."""

import importlib
import shutil
import sys
from pathlib import Path

import pytest

from runner.rundir.provenance import read_attempts
from tests.editing import JOB, NET, forget_imports, write, write_table
from tests.resuming import train
from tests.runs import directory

ROWS = """
import numpy as np, torch

def rows(csv_file="d.csv"):
    table = torch.tensor(np.loadtxt(csv_file, delimiter=",", skiprows=1)).float()
    return torch.utils.data.TensorDataset(table[:, :1], table[:, 1].long())
"""
OWN_ROWS = ["data=custom", "data.train._target_=rows.rows", "train.max_steps=4"]
READS_AT_IMPORT = "import json, pathlib\nRATE = json.loads(pathlib.Path(__file__).with_name('rate.json').read_text())\n"
WARNING = "that have changed since:"


@pytest.fixture(autouse=True)
def _files(project):
    write_table()
    write({"rows.py": ROWS, "rate.json": "0.1", "net.py": READS_AT_IMPORT + NET.replace("0.1", "RATE")})


def opened(result):
    return sorted(read_attempts(directory(result))[-1].get("opened_files", ()))


@pytest.mark.parametrize("first", [[], ["run.pause_at=2"]], ids=["finished", "paused"])
def test_a_replaced_file_is_warned_of_each_time(caplog, first):
    train(*OWN_ROWS, *first)
    write_table(rule=1)
    for _ in range(2):
        caplog.clear()
        train(*OWN_ROWS)
        assert f"{WARNING} d.csv" in caplog.text


def test_a_file_that_is_saved_again_restored_or_deleted_gets_no_warning(caplog):
    train(*OWN_ROWS)
    write_table(rule=1)
    write_table()
    train(*OWN_ROWS)
    Path("d.csv").unlink()
    train(*OWN_ROWS)
    assert WARNING not in caplog.text


def test_list_says_if_runs_of_one_version_have_read_other_content(cli):
    for seed in 0, 1:
        train(*OWN_ROWS, f"seed={seed}")
    assert "did not all have the same" not in cli("list").out
    write_table(rule=1)
    train(*OWN_ROWS, "seed=2")
    for filters in [], ["--best", "1"]:  # The mean is over all the seeds.
        assert "did not all have the same d.csv" in cli("list", *filters).out
    assert "did not all have the same" not in cli("list", "--where", "seed=2").out


def test_list_does_not_repeat_what_the_versions_already_tell_apart(cli):
    train(*OWN_ROWS)
    write_table(rule=1)
    write({"rows.py": ROWS.replace(".float()", ".float() * 2")})
    forget_imports()
    train(*OWN_ROWS, "seed=1")
    listed = cli("list").out
    assert "code_version" in listed
    assert "did not all have the same" not in listed


def test_list_expects_a_dataset_with_other_arguments_to_read_other_content(cli):
    write({"rows.py": ROWS.replace('"d.csv"', '"d.csv", rule=0')})
    for rule in 0, 1:
        write_table(rule)  # As a dataset would that keeps one cache, and rebuilds it for each setting.
        assert opened(train(*OWN_ROWS, f"+data.train.rule={rule}")) == ["d.csv"]
    assert "did not all have the same" not in cli("list").out


def test_list_names_the_file_if_the_datasets_arguments_only_follow_the_seed(cli):
    write({"rows.py": ROWS.replace('"d.csv"', '"d.csv", seed=0')})
    write({"conf/data/mine.yaml": "defaults: [custom]\ntrain: {_target_: rows.rows, seed: '${seed}'}\n"})
    for seed in 0, 1:
        write_table(rule=seed)
        assert cli("data=mine", "train.max_steps=2", f"seed={seed}").status == 0
    listed = cli("list").out
    assert "Mean" in listed
    assert "did not all have the same d.csv" in listed


def test_list_leaves_out_a_file_that_only_a_callback_reads(cli):
    write(
        {"notes.py": "class Notes:\n    def __init__(self): open('notes.txt').read()\n    def on_end(self, run): ..."}
    )
    for seed in 0, 1:
        write({"notes.txt": str(seed)})
        assert "notes.txt" in opened(train(*OWN_ROWS, "callbacks=[{_target_:notes.Notes}]", f"seed={seed}"))
    assert "did not all have the same" not in cli("list").out


def test_a_restart_trains_on_the_present_file(caplog):
    first = train(*OWN_ROWS)
    write_table(rule=1)
    train(*OWN_ROWS, "run.resume=restart")
    assert train(*OWN_ROWS)["metrics"] != first["metrics"]
    assert WARNING not in caplog.text


def test_what_a_module_read_at_import_counts_for_the_later_runs_of_its_process(caplog):
    assert [opened(train(*JOB, f"seed={seed}")) for seed in (0, 1)] == [["rate.json"], ["rate.json"]]
    write({"rate.json": "0.5"})
    train(*JOB, "seed=2")  # The module still has the old rate.
    assert f"{WARNING} rate.json" in caplog.text
    caplog.clear()
    forget_imports()
    train(*JOB, "seed=3")
    assert WARNING not in caplog.text


def test_a_reload_reads_a_modules_files_again(caplog):
    train(*JOB)
    write({"rate.json": "0.5"})
    importlib.reload(sys.modules["net"])
    train(*JOB, "run.resume=restart")
    assert WARNING not in caplog.text
    write({"rate.json": "0.1"})
    train(*JOB)
    assert f"{WARNING} rate.json" in caplog.text


def test_what_another_trial_has_read_does_not_count():
    shutil.copy("d.csv", "other.csv")
    train(*OWN_ROWS)
    assert opened(train(*OWN_ROWS, "+data.train.csv_file=other.csv")) == ["other.csv"]


def test_a_longer_run_takes_no_steps_that_were_trained_with_an_earlier_file():
    train(*OWN_ROWS, "train.eval_every=2")
    table = Path("d.csv").read_text()
    write({"d.csv": table.replace("\n2.1,", "\n2.2,")})  # The number of rows and the first ones stay the same.
    shared = [
        "shared_from" in read_attempts(directory(train(*OWN_ROWS, "train.eval_every=2", f"train.max_steps={steps}")))[0]
        for steps in (6, 8)
    ]
    assert shared == [False, True]


def test_a_child_does_not_inherit_a_best_score_on_an_earlier_file():
    source = train(*OWN_ROWS)
    child = [*OWN_ROWS, f"init.source={source['dir']}", "init.parts=all", "train.max_steps=5", "optimizer.lr=9"]
    assert train(*child)["best_step"] <= 4
    write_table(rule=1)
    assert train(*child, "run.root=other")["best_step"] == 5


def test_only_the_projects_own_inputs_are_recorded(tmp_path_factory):
    outside = tmp_path_factory.mktemp("data") / "far.txt"
    images = {f"images/{number}.png": "" for number in range(30)}
    write({outside: "", ".env": "", "named.txt": "", "own.egg-info/PKG-INFO": "", **images})
    reads = [str(outside), ".env", "named.txt", "own.egg-info/PKG-INFO", *images, "/proc/self/stat", "made.txt"]
    code = f"""
def busy(extra_path):
    open("made.txt", "w").close()
    for path in {reads!r}:
        open(path).close()
    return rows()
"""
    write({"rows.py": ROWS + code})
    result = train(*OWN_ROWS, "data.train._target_=rows.busy", "+data.train.extra_path=named.txt")
    assert opened(result) == sorted([str(outside), "d.csv", *list(images)[:10]])


CACHED = ROWS.replace("def rows", "import functools\n@functools.cache\ndef rows")
AT_IMPORT = f"{ROWS}\nREAD = rows()\ndef rows(): return READ"


@pytest.mark.parametrize("code", [AT_IMPORT, CACHED], ids=["at import", "cached"])
def test_a_sweep_knows_what_was_read_only_once_as_its_configs_were_checked(cli, code):
    write({"rows.py": code})
    sweep = ["-m", *OWN_ROWS, "seed=0,1"]
    assert WARNING not in cli(*sweep).err
    write_table(rule=1)
    assert cli(*sweep).err.count(f"{WARNING} d.csv") == 2


def test_memory_maps_and_reads_in_threads_count_and_what_the_run_keeps_itself_does_not():
    code = """
import concurrent.futures, contextlib, logging.config, time

def busy():
    np.memmap("tokens.bin", dtype="uint8")
    concurrent.futures.ThreadPoolExecutor().submit(lambda: open("rate.json").close()).result()
    open("history.txt", "a+").close()
    with contextlib.suppress(Exception):
        logging.config.fileConfig("logging.ini")  # It has no sections, and so sets nothing.
    time.sleep(0.02)  # The clock that stamps files lags by a tick.
    torch.save(torch.ones(1), "processed.pt")
    torch.load("processed.pt")
    return rows()

class Keeper:
    def __init__(self): open("history.txt").close()
    def on_end(self, run): open("history.txt", "a").write("more")
"""
    write({"rows.py": ROWS + code, "tokens.bin": "abc", "history.txt": "", "logging.ini": "# Empty."})
    result = train(*OWN_ROWS, "data.train._target_=rows.busy", "callbacks=[{_target_:rows.Keeper}]")
    assert opened(result) == ["d.csv", "rate.json", "tokens.bin"]
