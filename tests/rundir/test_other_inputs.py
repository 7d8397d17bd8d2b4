"""Files that a task or a dataset is given, and that every attempt reads."""

import sys
from pathlib import Path

import pytest

import runner
from runner.rundir.provenance import read_attempts
from tests.editing import JOB, OWN_NET, write, write_net, write_table
from tests.resuming import at_step, train

CODE = """
from pathlib import Path
import torch

class Task:
    def __init__(self, teacher_path=None, plot_path=None):
        self.gain, self.plot_path = float(Path(teacher_path).read_text()) if teacher_path else 1, plot_path
    def __call__(self, model, batch):
        output = model(batch["numbers"])
        if self.plot_path:
            Path(self.plot_path).write_text(str(output.sum()))
        return (output - self.gain).square().mean()

def rows(paths):
    gain = sum(float(Path(path).read_text()) for path in paths)
    return [(torch.tensor([gain * row / 40]), row % 2) for row in range(40)]
"""
TASK = [*JOB, "task=custom", "task._target_=own.Task"]
JOBS = {
    "task": [*TASK, "+task.teacher_path=b.txt"],
    "dataset": [
        *OWN_NET,
        "data=custom",
        "data.train._target_=own.rows",
        "+data.train.paths=[a.txt,b.txt]",
        "train.epochs=6",
    ],
}
FORK = "run.resume=fork"


@pytest.fixture(autouse=True)
def _files(project):
    write_net()
    write_table()
    write({"own.py": CODE, "a.txt": "1", "b.txt": "1"})


@pytest.mark.parametrize("job", JOBS.values(), ids=JOBS)
def test_a_changed_file_gets_a_warning_or_a_fork(job, caplog):
    first = train(*job)
    assert (train(*job), "WARNING" in caplog.text) == (first, False)
    write({"b.txt": "2"})
    assert (train(*job), "has changed" in caplog.text) == (first, True)
    assert caplog.text.count("WARNING") == 1
    assert train(*job, FORK)["metrics"] == train(*job, "run.root=fresh")["metrics"] != first["metrics"]
    write({"b.txt": "1"})
    assert train(*job, FORK) == first


@pytest.mark.parametrize("resume", ["auto", "fork"])
@pytest.mark.parametrize("job", [*JOBS.values(), [*JOBS["dataset"], "data.train.paths=['*.txt']"]], ids=[*JOBS, "glob"])
def test_a_finished_run_says_that_its_files_are_gone(job, resume, caplog):
    write({"own.py": CODE.replace("for path in paths", "for name in paths for path in Path().glob(name)")})
    first = train(*job)
    for name in "a.txt", "b.txt":
        Path(name).unlink()
    assert train(*job, f"run.resume={resume}") == first
    assert caplog.text.count("is gone. The result is from when it was there.") == 1


@pytest.mark.parametrize("is_live", [False, True])
def test_a_file_that_changes_before_the_run_has_finished_gets_a_warning_from_then_on(is_live, caplog):
    job, replace = [*JOBS["task"], FORK], at_step(1, lambda _: is_live and write({"b.txt": "2"}))
    paused = train(*job, "run.pause_at=2", callbacks=[replace])
    write({"b.txt": "2"})
    for _ in range(3):
        caplog.clear()
        assert train(*job)["dir"] == paused["dir"]
        assert "b.txt (task.teacher_path)" in caplog.text


def test_a_resume_across_a_change_stays_on_record_when_the_file_is_put_back(caplog):
    for text, pause in ("1", 2), ("2", 4), ("1", "null"), ("1", "null"):
        write({"b.txt": text})
        caplog.clear()
        train(*JOBS["task"], f"run.pause_at={pause}")
    assert "b.txt (task.teacher_path) changed before" in caplog.text


def test_a_run_that_writes_to_its_path_goes_on_after_a_kill_and_is_averaged_with_its_seeds():
    job = [*TASK, "+task.plot_path=plot.txt", FORK]
    train(*job, "seed=1")
    train(*job, "run.pause_at=2")
    Path("plot.txt").write_text("as if a killed attempt had written it")
    assert [attempt["step"] for attempt in read_attempts(train(*job)["dir"])] == [0, 2]
    train(*job)
    one, other = runner.list_runs("outputs")
    assert one["data_version"] == other["data_version"]


def test_a_file_that_the_run_wrote_is_not_missed(caplog):
    job = [*TASK, "+task.plot_path=plot.txt"]
    seeds = "seed=1", "seed=2"  # The first run makes the file, and the second finds it there and writes to it.
    first = [train(*job, seed) for seed in seeds]
    Path("plot.txt").unlink()
    assert [train(*job, seed) for seed in seeds] == first
    assert "is gone" not in caplog.text


@pytest.mark.parametrize(("fetched", "is_mixed"), [("1", False), ("2", True), (None, True)])
def test_a_file_that_is_gone_at_a_resume_has_changed_unless_the_same_one_is_fetched(fetched, is_mixed, caplog):
    fetching = f"""
class Fetching(Task):
    def __init__(self, teacher_path):
        if not Path(teacher_path).exists() and {fetched!r}:
            Path(teacher_path).write_text({fetched!r})
        super().__init__(Path(teacher_path).exists() and teacher_path)
"""
    write({"own.py": CODE + fetching})
    job = [*JOBS["task"], "task._target_=own.Fetching"]
    train(*job, "run.pause_at=3")
    Path("b.txt").unlink()
    train(*job)
    assert ("no single version" in caplog.text) == is_mixed
    caplog.clear()
    write({"b.txt": "1"})
    train(*job, FORK)
    assert ("no single version" in caplog.text, "WARNING" in caplog.text) == (is_mixed, is_mixed)


@pytest.mark.parametrize("paths", ["[a.txt,t.txt]", "['t*.txt']"])
def test_a_list_or_glob_that_the_first_attempt_has_fetched_is_watched_from_the_second(paths, caplog):
    fetching = """
class Fetching(Task):
    def __init__(self, teacher_paths):
        if not Path("t.txt").exists():
            Path("a.txt").write_text("1")
            Path("t.txt").write_text("1")
        super().__init__("t.txt")
"""
    write({"own.py": CODE + fetching})
    Path("a.txt").unlink()
    job = [*JOB, "task=custom", "task._target_=own.Fetching", f"+task.teacher_paths={paths}"]
    train(*job, "run.pause_at=3")
    first = train(*job)
    assert (train(*job), "WARNING" in caplog.text) == (first, False)
    write({"t.txt": "2"})
    train(*job)
    assert "have changed since: t.txt" in caplog.text


CACHING = """
import functools

@functools.cache
def read(path):
    return Path(path).read_text()

class Caching(Task):
    def __init__(self, teacher_paths):
        if not Path("t.txt").exists():
            Path("t.txt").write_text("1")
        super().__init__()
        self.gain = float(read("t.txt"))
"""


@pytest.mark.parametrize("is_fetched", [False, True])
def test_a_sweep_warns_once_of_a_listed_file_that_a_cached_function_reads(is_fetched, cli):
    write({"own.py": CODE + CACHING})
    job = [*JOB, "task=custom", "task._target_=own.Caching", "+task.teacher_paths=['t*.txt']"]
    if is_fetched:
        train(*job, "run.pause_at=3")
        sys.modules["own"].read.cache_clear()
    else:
        write({"t.txt": "1"})
    assert cli("-m", *job).status == 0
    write({"t.txt": "2"})
    rerun = cli("-m", *job)
    shown = rerun.out + rerun.err
    assert (shown.count("have changed since: t.txt"), shown.count("has changed")) == (is_fetched, not is_fetched)


def test_evaluate_names_a_file_of_the_task_that_changed_during_the_run(cli):
    train(*JOBS["task"], "run.pause_at=3")
    write({"b.txt": "2"})
    run = train(*JOBS["task"])["dir"]
    cli("export", run, "--out", "model.safetensors")
    for model in run, "model.safetensors":
        assert f"b.txt changed while {model} was trained" in cli("evaluate", model, "--trust-code").err
        assert cli("predict", model, "d.csv", "--out", "out.csv", "--trust-code").err == ""  # It builds no task.


FETCHING = """
import glob

def fetch(paths):
    paths = [paths] if isinstance(paths, str) else paths
    if not Path("new/t.txt").exists():
        Path("new").mkdir(exist_ok=True)
        Path("new/t.txt").write_text("1")
    return [file for path in paths for file in glob.glob(path + "/*" * Path(path).is_dir())]

class Fetching(Task):
    def __init__(self, **arguments):
        super().__init__(fetch(*arguments.values())[-1])

def fetched_rows(**arguments):
    return rows(fetch(*arguments.values()))
"""
FETCHING_TASK = [*TASK, "task._target_=own.Fetching"]
FETCHING_DATA = [*OWN_NET, "data=custom", "data.train._target_=own.fetched_rows", "train.epochs=6"]
FETCHES = {
    "a task's file": [*FETCHING_TASK, "+task.teacher_path=new/t.txt"],
    "a task's list": [*FETCHING_TASK, "+task.teacher_paths=[new/t.txt]"],
    "a task's glob": [*FETCHING_TASK, "+task.teacher_paths=['new/*.txt']"],
    "a dataset's file": [*FETCHING_DATA, "+data.train.path=new/t.txt"],
    "a dataset's folder": [*FETCHING_DATA, "+data.train.path=new"],
    "a dataset's glob": [*FETCHING_DATA, "+data.train.path='new/*.txt'"],
}


@pytest.mark.parametrize("job", FETCHES.values(), ids=FETCHES)
def test_an_edit_to_a_file_that_the_run_has_fetched_is_warned_of(job, caplog, cli):
    write({"own.py": CODE + FETCHING})
    first = train(*job)
    Path("new/t.txt").unlink()
    assert (train(*job), cli("evaluate", first["dir"]).err, train(*job)) == (first, "", first)
    assert "WARNING" not in caplog.text
    write({"new/t.txt": "2"})
    assert "new/t.txt has changed" in cli("evaluate", first["dir"]).err
    caplog.clear()
    assert (train(*job), "fetched files for it that have changed since: new/t.txt" in caplog.text) == (first, True)
    caplog.clear()
    assert train(*job, "run.resume=restart")["metrics"] != first["metrics"]
    assert "WARNING" not in caplog.text


@pytest.mark.parametrize("job", FETCHES.values(), ids=FETCHES)
def test_a_resume_across_an_edit_to_a_fetched_file_stays_in_doubt_once_that_is_undone(job, caplog, cli):
    write({"own.py": CODE + FETCHING})
    train(*job, "run.pause_at=3")
    write({"new/t.txt": "2"})
    train(*job)
    for text in "2", "1":
        write({"new/t.txt": text})
        assert "new/t.txt" in cli(*job).err
    assert "are in doubt" in cli("list").out


@pytest.mark.parametrize("job", FETCHES.values(), ids=FETCHES)
def test_a_fetched_file_that_stays_the_same_gets_no_warning(job, caplog):
    write({"own.py": CODE + FETCHING})
    for pause in 2, 4, "null", "null":
        train(*job, f"run.pause_at={pause}")
    assert "WARNING" not in caplog.text


@pytest.mark.parametrize("first_write", [1, 5])
def test_a_record_that_a_task_creates_reads_and_updates_is_no_input(caplog, cli, first_write):
    keeping = """
class Keeping(Task):
    def __init__(self, plot_path):
        Path(plot_path).touch()
        self.before, self.file = Path(plot_path).read_text(), plot_path
        super().__init__()
    def __call__(self, model, batch):
        self.plot_path = self.file if Path("step").exists() else None
        return super().__call__(model, batch)
"""
    write({"own.py": CODE + keeping})
    job = [*TASK, "task._target_=own.Keeping", "+task.plot_path=plot.txt"]
    for pause in 3, "null", "null":
        train(*job, f"run.pause_at={pause}", callbacks=[at_step(first_write, lambda _: write({"step": ""}))])
    assert (Path("plot.txt").read_text() != "", "WARNING" in caplog.text) == (True, False)
    assert "in doubt" not in cli("list").out


def test_a_file_that_a_task_writes_and_reads_back_at_a_resume_is_no_input(caplog):
    reading = """
class Reading(Task):
    def __init__(self, plot_path):
        self.before = Path(plot_path).exists() and Path(plot_path).read_text()
        super().__init__(plot_path=plot_path)
"""
    write({"own.py": CODE + reading})
    job = [*TASK, "task._target_=own.Reading", "+task.plot_path=plot.txt"]
    train(*job, "run.pause_at=3")
    assert (train(*job) == train(*job), "WARNING" in caplog.text) == (True, False)


def test_a_replay_that_departs_names_the_file_that_changed_during_the_run(cli):
    job = [*JOBS["task"], "run.log_every=1", "run.checkpoint.keep=1"]
    train(*job, "run.pause_at=4")
    write({"b.txt": "2"})
    refused = cli("evaluate", train(*job)["dir"], "--step", "1")
    assert (refused.status, "b.txt (task.teacher_path) changed before the run had finished" in refused.err) == (2, True)


def test_evaluate_does_not_say_that_rows_have_moved_into_a_test_set_with_its_own_files(cli):
    write({"c.txt": "1"})
    run = train(*JOBS["dataset"], "+data.test._target_=own.rows", "+data.test.paths=[c.txt]")["dir"]
    write({"c.txt": "2"})
    warning = cli("evaluate", run).err
    assert ("may not be the run's, because c.txt" in warning, "have moved" in warning) == (True, False)


def test_evaluate_names_a_dataset_s_files_that_are_all_gone(cli):
    write({"own.py": CODE.replace("for path in paths", "for name in paths for path in Path().glob(name)")})
    run = train(*JOBS["dataset"], "data.train.paths=['*.txt']")["dir"]
    assert cli("evaluate", run).err == ""
    for name in "a.txt", "b.txt":
        Path(name).unlink()
    assert "*.txt is gone" in cli("evaluate", run).err
