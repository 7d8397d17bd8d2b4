"""The user's dataset parses its data once, and from then on reads a cache of its own."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.editing import NET, OWN_NET, write, write_table
from tests.resuming import train
from tests.runs import assert_same_run

ROWS = """
import os
import numpy, pyarrow.csv, torch

def dataset(table):
    return torch.utils.data.TensorDataset(table[:, :1].float(), table[:, 1].long())

def parse(path):
    return torch.tensor(numpy.loadtxt(path + "/d.csv" * os.path.isdir(path), delimiter=",", skiprows=1))

def cached(path, file):
    if os.path.exists(file):
        return dataset(torch.load(file))
    os.makedirs(os.path.dirname(file) or ".", exist_ok=True)
    torch.save(table := parse(path), file)
    return dataset(table)

def named(path=None, paths=None, file=None, cache_path=None):
    return cached((path or paths[0]).replace("*", ""), file or cache_path)

def labelled(path, labels_path):
    if not os.path.exists("cache/d.pt"):
        open(labels_path).close()
    return cached(path, "cache/d.pt")

class Lazy:
    def __init__(self, path, labels):
        self.path, self.labels = path, open(labels).read()
    def __len__(self):
        return 2
    def __getitem__(self, row):
        return torch.tensor([float(open(self.path + "/0.txt").read())]), torch.tensor(row)

def parsed(path, file):
    open(file).close()
    return dataset(parse(path))

def compiled(path, file):
    open(file).close()
    return dataset(torch.tensor([list(row.values()) for row in pyarrow.csv.read_csv(path).to_pylist()]))
"""
FETCHING = """
def fetching(path, file):
    if not os.path.exists(path):
        if not path.endswith(".csv"):
            os.mkdir(path)
        with open(path + "/d.csv" * os.path.isdir(path), "w") as fetched:
            fetched.write(open("source.txt").read())
    return cached(path, file)
"""
FORK, RESTART = "run.resume=fork", "run.resume=restart"
WARNING = "may be those of earlier data"


def job(function="cached", file="d.pt", path="d.csv"):
    dataset = [f"data.train._target_=rows.{function}", f"+data.train.path={path}", f"+data.train.file={file}"]
    return ["data=custom", *dataset, "train.max_steps=4"]


@pytest.fixture(autouse=True)
def _files(project):
    write_table()
    write({"rows.py": ROWS})


@pytest.mark.parametrize("file", ["d.pt", "processed/d_v2.pt", "cache/0123.pt"])
@pytest.mark.parametrize("again", [FORK, RESTART, "seed=1"])
def test_a_run_on_the_cache_of_earlier_data_is_warned_of_until_it_is_trained_again(caplog, file, again):
    command = job(file=file)
    train(*command)
    write_table(rule=1)
    for overrides in [again], [] if again == RESTART else [again]:
        caplog.clear()
        stale = train(*command, *overrides)
        assert (WARNING in caplog.text, f"{file} (for d.csv)" in caplog.text) == (True, True)
    Path(file).unlink()
    caplog.clear()
    fixed = [train(*command, again, option)["metrics"] for option in (RESTART, "run.root=fresh")]
    assert ("WARNING" in caplog.text, fixed[0] == fixed[1] != stale["metrics"]) == (False, True)


def test_the_doubt_outlasts_the_cache_and_goes_with_the_model(cli):
    train(*job())
    write_table(rule=1)
    run = train(*job(), FORK)["dir"]
    Path("d.pt").unlink()
    assert WARNING in cli(*job(), FORK).err
    cli("export", run, "--out", "model.safetensors")
    said = cli("list").out, cli("evaluate", run).err, cli("evaluate", "model.safetensors", "--trust-code").err
    assert all("the dataset may have read a cache of earlier data" in text for text in said), said


def test_a_longer_run_takes_no_steps_that_were_trained_on_the_cache():
    write({"rows.py": ROWS.replace("torch.save(table := parse(path), file)", "table = parse(path)")})
    command = [*job(), "scheduler=constant", "train.eval_every=2"]
    torch.save(torch.tensor(np.loadtxt("d.csv", delimiter=",", skiprows=1)), "d.pt")
    train(*command)
    write({"d.csv": Path("d.csv").read_text().replace("5.", "9.")})  # The first rows stay as they were.
    train(*command, FORK)
    Path("d.pt").unlink()
    assert_same_run(*(train(*command, "train.max_steps=8", f"run.root={root}") for root in ("outputs", "fresh")))


def test_each_trial_of_a_sweep_is_warned_of(cli):
    train(*job())
    write_table(rule=1)
    assert cli("-m", *job(), "seed=1,2").err.count(WARNING) == 2


@pytest.mark.parametrize(
    "arguments",
    ["path:d.csv,cache_path:d.pt", "paths:[d.csv],file:d.pt", "path:'d*.csv',file:d.pt", "path:d,file:cache/rows.pkl"],
)
def test_any_way_to_name_the_data_and_the_cache_is_covered(caplog, arguments):
    command = ["data=custom", f"++data.train={{_target_:rows.named,{arguments}}}", "train.max_steps=4"]
    Path("d").mkdir()
    shutil.copy("d.csv", "d")
    for seed in 0, 1:
        train(*command, f"seed={seed}")
    assert "WARNING" not in caplog.text
    write_table(rule=1)
    shutil.copy("d.csv", "d")
    for seed in 0, 1:
        caplog.clear()
        train(*command, f"seed={seed}", FORK)
        assert WARNING in caplog.text


def test_a_copy_of_the_project_gets_no_warning(caplog, monkeypatch, tmp_path_factory):
    train(*job())
    write_table(rule=1)
    Path("d.pt").unlink()
    train(*job(), FORK, "run.pause_at=2")
    monkeypatch.chdir(shutil.copytree(".", tmp_path_factory.mktemp("copy"), dirs_exist_ok=True))
    train(*job(), FORK)
    assert "WARNING" not in caplog.text


def test_data_that_is_saved_again_as_it_was_gets_no_warning(caplog):
    train(*job())
    write_table()
    train(*job(), "seed=1")
    assert "WARNING" not in caplog.text


def test_undoing_the_change_makes_the_cache_right_again(caplog):
    train(*job(), "run.pause_at=1")
    train(*job(), "run.pause_at=2")
    write_table(rule=1)
    train(*job(), FORK)
    write_table()
    caplog.clear()
    train(*job(), FORK)
    train(*job(), "seed=1")
    assert "WARNING" not in caplog.text


def test_the_run_that_wrote_the_cache_shows_that_it_fits_the_restored_data(cli):
    cli(*job())
    write_table(rule=1)
    assert WARNING in cli(*job(), FORK).err
    write_table()
    assert "Warning" not in cli(*job(), "seed=1").err


@pytest.mark.parametrize(("path", "file"), [("d.csv", "d.csv"), ("{}/d.csv", "d.csv"), ("raw", "raw/d.csv")])
def test_a_cache_of_data_that_the_first_run_has_fetched_is_warned_of(cli, path, file):
    os.rename("d.csv", "source.txt")
    write({"rows.py": ROWS + FETCHING})
    cli(*(command := job("fetching", "cache/rows.pt", path.format(Path.cwd()))))
    write({file: Path("source.txt").read_text().replace("5.", "9.")})
    assert WARNING in cli(*command, RESTART).err
    shutil.copy("source.txt", file)
    assert "Warning" not in cli(*command, "seed=1").err


def test_a_run_that_has_opened_only_some_of_a_fetched_folder_does_not_vouch_for_the_rest(cli):
    os.rename("d.csv", "source.txt")
    write({"rows.py": ROWS + FETCHING})
    cli(*(command := job("fetching", "cache/rows.pt", "raw")))
    write({"raw/more.csv": "1"})
    cli(*command, "seed=1")
    write({"raw/more.csv": "2"})
    assert WARNING in cli(*command, "seed=2").err


def test_a_cache_that_has_the_name_of_another_file_of_its_dataset_is_warned_of(caplog):
    write({"labels.csv": "0"})
    command = ["data=custom", "++data.train={_target_:rows.labelled,path:d.csv,labels_path:labels.csv}"]
    train(*command, "train.max_steps=4")
    write({"labels.csv": "1"})
    train(*command, "train.max_steps=4", FORK)
    assert "cache/d.pt (for labels.csv)" in caplog.text


def test_a_fresh_cache_of_one_file_does_not_hide_the_stale_one_of_another(caplog):
    both = "def both(path, labels_path):\n    cached(labels_path, 'cache/y.pt')\n    return cached(path, 'cache/d.pt')"
    write({"rows.py": ROWS + both, "labels.csv": Path("d.csv").read_text()})
    command = ["data=custom", "++data.train={_target_:rows.both,path:d.csv,labels_path:labels.csv}"]
    train(*command, "train.max_steps=4")
    write_table(rule=1)
    shutil.copy("d.csv", "labels.csv")
    Path("cache/d.pt").unlink()
    for seed in 1, 2:
        caplog.clear()
        train(*command, "train.max_steps=4", f"seed={seed}")
        assert "cache/y.pt (for labels.csv)" in caplog.text


def test_a_cache_of_the_training_file_is_not_taken_for_that_of_a_validation_file(caplog):
    write({"rows.py": ROWS + "def unread(path):\n    return Lazy('val', 'rows.py')", "val/0.txt": "1", "val.h5": "1"})
    command = [*job(file="cache/d.pt"), "+data.val={_target_:rows.unread,path:val.h5}"]
    train(*command)
    write({"val.h5": "2"})
    train(*command, FORK)
    assert "WARNING" not in caplog.text


def test_an_attempt_that_wrote_the_cache_and_crashed_does_not_vouch_for_later_data(cli):
    write({"crash.py": "import os\nclass Crash:\n    def on_before_step(self, runner):\n        os.stat('fixed')"})
    command = [*job(), "+callbacks=[{_target_:crash.Crash}]"]
    with pytest.raises(FileNotFoundError):
        train(*command)
    write_table(rule=1)
    write({"fixed": ""})
    assert all(WARNING in cli(*command, f"seed={seed}").err for seed in (0, 1))


def test_the_cache_of_another_split_is_not_taken_for_a_folders_own(caplog):
    write({"val/0.txt": "1"})
    command = [*job(file="d.cache"), "+data.val={_target_:rows.Lazy,path:val,labels:rows.py}"]
    train(*command)
    write({"val/0.txt": "2"})
    train(*command, FORK)
    assert "WARNING" not in caplog.text


def test_a_cache_that_was_built_again_gets_no_warning(caplog):
    train(*job())
    write_table(rule=1)
    Path("d.pt").unlink()
    for seed in 1, 2:
        train(*job(), f"seed={seed}")
    assert "WARNING" not in caplog.text


@pytest.mark.parametrize(
    ("function", "file"), [("parsed", "d.pkl"), ("compiled", "vocabulary.pkl"), ("compiled", "d.json")]
)
def test_an_older_file_that_is_read_besides_the_data_gets_no_warning(caplog, function, file):
    write({file: "a"})
    train(*job(function, file))
    write_table(rule=1)
    train(*job(function, file), FORK)
    assert "WARNING" not in caplog.text


@pytest.mark.parametrize("labels", ["val.csv", "val.npy"])
def test_the_labels_of_a_folder_that_is_read_row_by_row_get_no_warning(caplog, labels):
    write({labels: "", "val/0.txt": "1"})
    command = [*job("parsed", "rows.py"), f"+data.val={{_target_:rows.Lazy,path:val,labels:{labels}}}"]
    train(*command)
    write({"val/0.txt": "2"})
    train(*command, FORK)
    assert "WARNING" not in caplog.text


def test_a_file_that_the_model_reads_is_no_cache_of_the_data(caplog):
    write({"net.py": NET + "        open('cache/d.pt').close()\n", "cache/d.pt": ""})
    command = [*job("compiled", "rows.py"), *OWN_NET]
    train(*command)
    write_table(rule=1)
    train(*command, FORK)
    assert "WARNING" not in caplog.text
