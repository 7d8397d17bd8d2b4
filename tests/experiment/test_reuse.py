"""What a run takes from a cache, from another run or from its own earlier steps belongs to the present files."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import runner
from runner.datasets.cache import cached_data
from runner.datasets.options import parse_data
from tests.editing import forget_imports, write
from tests.resuming import SMALL, train
from tests.runs import assert_same_run, directory

pytestmark = pytest.mark.usefixtures("project")

MINE = """
import functools, pathlib, torch

def read(path):
    return float(pathlib.Path(path).read_text())

cached = functools.cache(read)

class Smooth:
    def __init__(self, amount_path, cache=False):
        self.amount = (cached if cache else read)(amount_path)
    def __call__(self, output, target):
        return torch.nn.functional.cross_entropy(output, target, label_smoothing=self.amount)

def rows(path=None, paths=None):
    x = torch.linspace(-1, 1, 60)[:, None]
    return torch.utils.data.TensorDataset(x * cached(path or paths[0]), (x[:, 0] > 0).long())

def parts(path):
    return torch.utils.data.ConcatDataset([rows(str(file)) for file in sorted(pathlib.Path().glob(path))])

def order(dataset, path):
    return list(range(int(read(path))))

class Mask:
    def __init__(self, path):
        self.keep = read(path)
    def on_start(self, run):
        pass
"""
SMOOTH = [*SMALL, "loss={_target_:mine.Smooth,amount_path:n.txt}"]
ROWS = ["train.max_steps=2", "data=custom", "data.train._target_=mine.rows"]


@pytest.mark.parametrize(
    "job", [[*SMOOTH, "+loss.cache=true"], [*ROWS, "+data.train.paths=[n.txt]"], [*ROWS, "+data.train.path=n.txt"]]
)
def test_a_cache_is_emptied_even_if_a_run_with_other_code_sees_the_change_first(job):
    write({"mine.py": MINE, "other.py": MINE, "n.txt": "0.1"})
    train(*job)
    write({"n.txt": "0.9"})
    train(*(override.replace("mine.", "other.") for override in job))
    forked = train(*job, "run.resume=fork")
    forget_imports()
    assert forked["metrics"] == train(*job, "run.root=fresh")["metrics"]


def test_a_run_that_was_resumed_with_another_file_of_its_loss_warns_and_gives_no_steps(caplog):
    write({"mine.py": MINE, "n.txt": "0.1"})
    train(*SMOOTH, "run.pause_at=5")
    train(*SMOOTH, "run.pause_at=8")
    assert "was resumed after a change" not in caplog.text
    write({"n.txt": "0.9"})
    train(*SMOOTH)
    write({"n.txt": "0.1"})
    caplog.clear()
    train(*SMOOTH)
    assert "was resumed after a change to n.txt (loss.amount_path)" in caplog.text
    assert runner.list_runs()[0]["doubts"] == ["a file of the model or the loss changed before a resume"]
    assert train(*SMOOTH, "train.epochs=4")["metrics"] == train(*SMOOTH, "train.epochs=4", "run.root=fresh")["metrics"]


def test_a_paused_run_takes_no_steps_from_a_run_with_other_first_weights():
    first, second = (directory(train(*SMALL, f"seed={seed}")) / "weights/best.safetensors" for seed in (1, 2))
    job = [*SMALL, "init.source=w.safetensors"]
    shutil.copy(first, "w.safetensors")
    unbroken = train(*job, "run.root=fresh")
    train(*job, "run.pause_at=5")
    shutil.copy(second, "w.safetensors")
    train(*job, "train.epochs=2")
    assert_same_run(train(*job), unbroken)


def test_the_data_cache_does_not_outlive_the_file_that_it_has_mapped():
    np.save("x.npy", np.eye(20, dtype="f4"))
    np.save("y.npy", np.arange(20) % 2)
    options = parse_data({"kind": "arrays", "path": "x.npy", "target_path": "y.npy"})
    first = cached_data(options, None, None)
    assert cached_data(options, None, None) is first
    Path(shutil.copy("x.npy", "backup.npy")).replace("x.npy")
    assert cached_data(options, None, None) is not first


def test_a_restart_finds_the_images_that_a_table_lacked_at_first():
    images = pytest.importorskip("PIL.Image")
    write({"t.csv": "pic,z,y\n" + "".join(f"{row}.png,{row / 7},{'ab'[row % 2]}\n" for row in range(40))})
    job = ["data=table", "data.path=t.csv", "data.target=y", "train.max_steps=1"]
    before = runner.load(train(*job)["dir"]).model.schema
    for row in range(40):
        images.new("L", (8, 8), row).save(f"{row}.png")
    after = runner.load(train(*job, "run.resume=restart")["dir"]).model.schema
    assert (before.columns[0].type, after.columns[0].type) == ("left out", "image")


@pytest.mark.parametrize(
    "job", [["sampler._target_=mine.order", "+sampler.path=n.txt"], ["callbacks=[{_target_:mine.Mask,path:n.txt}]"]]
)
def test_a_rerun_warns_of_a_file_that_a_sampler_or_a_callback_has_read(job, caplog):
    write({"mine.py": MINE, "n.txt": "20"})
    train(*SMALL, *job)
    train(*SMALL, *job)
    assert "have changed since" not in caplog.text
    write({"n.txt": "30"})
    train(*SMALL, *job)
    assert "have changed since: n.txt" in caplog.text


def test_a_new_match_of_a_datasets_glob_is_another_version(caplog):
    write({"mine.py": MINE, "parts/a.txt": "1"})
    job = ["train.max_steps=2", "data=custom", "data.train._target_=mine.parts", "+data.train.path='parts/*.txt'"]
    first = train(*job)
    write({"parts/b.txt": "2"})
    train(*job)
    assert "parts/*.txt (data.train.path) has changed" in caplog.text
    assert train(*job, "run.resume=fork")["metrics"] == train(*job, "run.root=fresh")["metrics"] != first["metrics"]


@pytest.mark.parametrize("argument", ["path=n.txt", "paths=[n.txt]"])
def test_without_its_own_datasets_file_a_rerun_takes_the_run_that_was_trained_last(argument):
    job = [*ROWS, f"+data.train.{argument}", "run.resume=fork"]
    for number in "1", "2", "3":
        write({"mine.py": MINE, "n.txt": number})
        last = train(*job)
    Path("n.txt").unlink()
    assert train(*job)["dir"] == last["dir"]


def test_a_file_that_a_callback_is_to_write_gets_no_warning(caplog):
    write({"mine.py": f"{MINE}\nclass Scores(Mask):\n    def __init__(self, out_path): read(out_path)", "n.txt": "1"})
    job = [*SMALL, "callbacks=[{_target_:mine.Scores,out_path:n.txt}]"]
    train(*job)
    write({"n.txt": "2"})
    train(*job)
    assert "have changed since" not in caplog.text
