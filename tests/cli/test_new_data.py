"""`evaluate` and `predict` on new data, for a dataset of the user's."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest

import runner
from tests.editing import write

CODE = """
import glob, os, torch
from torch import nn
import runner

class Lines:
    def __init__(self, path, flip=False):
        self.rows, self.flip = [line.split() for line in open(path)], flip
    def __len__(self):
        return len(self.rows)
    def __getitem__(self, row):
        x, *label = self.rows[row]
        return {"x": torch.tensor([-float(x) if self.flip else float(x)])} | ({"label": label[0]} if label else {})

class Numbered(Lines):
    def __init__(self, path):
        super().__init__(path)
        self.classes = sorted({label for _, label in self.rows})
    def __getitem__(self, row):
        return super().__getitem__(row) | {"label": self.classes.index(self.rows[row][1])}

def from_file(file):
    return Lines(file)

def matching(path=None, paths=(), inner=None, skip=None):
    patterns = [path or inner["path"]] if path or inner else paths
    files = [file for pattern in patterns for file in sorted(glob.glob(os.path.expanduser(pattern)))]
    return torch.utils.data.ConcatDataset(map(Lines, files))

def listed(path, vocabulary):
    open(vocabulary).close()
    return matching(path + "/*.txt" * os.path.isdir(path))

def streamed(path):
    lines = Lines(path)
    class Stream(torch.utils.data.IterableDataset):
        at = 0
        def __iter__(self):
            while self.at < len(lines):
                self.at += 1
                yield lines[self.at - 1]
        def state_dict(self):
            return self.at
        def load_state_dict(self, state):
            self.at = state
    return Stream()

class Words:
    def __init__(self, path):
        self.rows = [torch.tensor([len(word) for word in line.split()]) for line in open(path)]
    def __len__(self):
        return len(self.rows)
    def __getitem__(self, row):
        return self.rows[row]

def pad(examples):
    return {"lengths": nn.utils.rnn.pad_sequence(examples, batch_first=True)}

class Tagger(nn.Embedding):
    def __init__(self):
        super().__init__(20, 2)
    def forward(self, lengths):
        return super().forward(lengths)

class Tagging:
    def __call__(self, model, batch):
        lengths = batch["lengths"]
        return nn.functional.cross_entropy(model(lengths).flatten(0, 1), (lengths > 3).long().flatten())

class Naming(Tagging):
    def predict_step(self, model, batch):
        rows = zip(model(batch["lengths"]).argmax(2).tolist(), (batch["lengths"] > 0).sum(1))
        return [{"tags": [("short", "long")[tag] for tag in tags[:n]], "words": n, "note": "=1"} for tags, n in rows]
"""
TRAIN = ["data=custom", "optimizer.lr=0.1", "train.epochs=8"]


@pytest.fixture(autouse=True)
def files(project):
    Path("mine.py").write_text(CODE)
    Path("train.txt").write_text("-1 low\n1 high\n" * 30)
    Path("new.txt").write_text("-1 odd\n-1 low\n1 high\n1 low\n1 high\n")
    Path("bare.txt").write_text("1\n-1\n")


@pytest.fixture
def run():
    return runner.run([*TRAIN, "model.width=8", "data.train._target_=mine.Lines", "+data.train.path=train.txt"])["dir"]


def rows_of(path):
    with open(path) as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize(
    ("arguments", "accuracy"),
    [
        (["new.txt"], 0.6),
        (["new.txt", "--batch-size", "2"], 0.6),
        (["data.test.path=new.txt", "+data.test.flip=true"], 0.2),
        (["data.test={_target_:mine.from_file,file:new.txt}"], 0.6),
        (["data.test._target_=mine.streamed", "data.test.path=new.txt"], 0.6),
    ],
)
def test_evaluate_gives_the_users_dataset_the_new_file(run, cli, arguments, accuracy):
    Path("train.txt").unlink()
    scores = json.loads(cli("evaluate", run, *arguments, "--json").out)
    assert (scores["rows"], scores["accuracy"]) == (5, accuracy)


def test_a_dataset_that_numbers_its_classes_in_another_way_is_matched_by_name(cli):
    Path("low.txt").write_text("-1 low\n" * 3 + "1 odd\n")
    job = [*TRAIN, "model.width=8", "data.train._target_=mine.Numbered", "+data.train.path=train.txt"]
    result = runner.run([*job, "+data.val={_target_:mine.Numbered,path:low.txt}"])
    assert result["metrics"]["val/accuracy"] == 0.75
    assert json.loads(cli("evaluate", result["dir"], "low.txt", "--json").out)["accuracy"] == 0.75


def test_predict_needs_no_labels_and_works_from_an_export_and_from_python(run, cli):
    cli("export", run, "--out", "model.safetensors")
    assert cli("predict", "model.safetensors", "bare.txt", "--out", "out.csv", "--trust-code").status == 0
    assert [row["prediction"] for row in rows_of("out.csv")] == ["high", "low"]
    cli("predict", run, "data.test.path=bare.txt", "--out", "out.csv", "data.test.flip=true")
    assert [row["prediction"] for row in rows_of("out.csv")] == ["low", "high"]
    assert [row["prediction"] for row in runner.load(run).predict("bare.txt")] == ["high", "low"]


def test_a_numpy_file_with_the_models_keys_is_still_read_as_it_is(run, cli):
    np.savez("rows.npz", x=np.array([[1.0], [-1.0]]), label=np.array(["high", "high"]))
    assert json.loads(cli("evaluate", run, "rows.npz", "--json").out)["accuracy"] == 0.5


def test_a_warning_says_when_a_numpy_file_bypasses_a_dataset_that_reads_such_files(cli):
    Path("arrays.py").write_text(
        "import numpy, torch\ndef read(path):\n    file = numpy.load(path)\n"
        "    return list(zip(-torch.tensor(file['input']), file['target']))"
    )
    np.savez("rows.npz", input=np.float32([[1], [-1]] * 20), target=np.array([0, 1] * 20))
    run = runner.run([*TRAIN, "model.width=8", "data.train._target_=arrays.read", "+data.train.path=rows.npz"])["dir"]
    assert "write data.test.path=rows.npz" in cli("evaluate", run, "rows.npz").err
    assert json.loads(cli("evaluate", run, "data.test.path=rows.npz", "--json").out)["accuracy"] == 1


def test_mistakes_are_named_and_nothing_is_lost(run, cli):
    for arguments, message in [
        (["evaluate", run, "bare.txt"], "no 'label' to score against"),
        (["evaluate", run, "gone.txt"], "cannot read gone.txt"),
        (["evaluate", run, "data.test.pth=new.txt"], "Did you mean 'path'"),
        (["evaluate", run, "data.train.path=new.txt"], "only the arguments of data.test"),
        (["evaluate", run, "data.test.path=a,b"], "give one value"),
        (["evaluate", run, "new.txt", "bare.txt"], "Give one FILE"),
        (["predict", run, "data.test.path=bare.txt", "--out", "bare.txt"], "is also an input"),
    ]:
        refused = cli(*arguments)
        assert (refused.status, message in refused.err) == (2, True), refused.err
    assert Path("bare.txt").read_text() == "1\n-1\n"


@pytest.fixture
def run_on_glob():
    return runner.run([*TRAIN, "model.width=8", "data.train._target_=mine.matching", "+data.train.path=tr*.txt"])["dir"]


def test_a_dataset_that_was_trained_on_a_glob_is_given_another(run, run_on_glob, cli):
    Path("new.2.dat").write_text("1 high\n" * 5)
    cli("export", run_on_glob, "--out", "model.safetensors")
    for model in run_on_glob, "model.safetensors":
        scored = cli("evaluate", model, "new.*", "--json", "--trust-code")
        assert (json.loads(scored.out)["rows"], json.loads(scored.out)["accuracy"], scored.err) == (10, 0.8, "")
    assert [row["prediction"] for row in runner.load(run_on_glob).predict("ba*.txt")] == ["high", "low"]
    for model, file in (run_on_glob, "gone*.txt"), (run, "new.*"):
        refused = cli("evaluate", model, file)
        assert (refused.status, f"cannot read {file}" in refused.err) == (2, True), refused.err


@pytest.mark.parametrize(
    "source",
    [
        ["bare.*"],
        ["data.test.path=ba*.txt"],
        ["data.test.path='~/bare.txt'"],
        ["data.test.path=null", "data.test.paths=[bare.txt]"],
        ["data.test.path=null", "data.test.inner.path=bare.txt"],
    ],
)
def test_predictions_never_replace_a_file_that_the_dataset_is_given(run_on_glob, cli, monkeypatch, source):
    monkeypatch.setenv("HOME", str(Path.cwd()))
    Path("bare.csv").write_text("1\n")
    refused = cli("predict", run_on_glob, *source, "--out", "bare.txt")
    assert (refused.status, "is also an input" in refused.err) == (2, True), refused.err
    assert Path("bare.txt").read_text() == "1\n-1\n"


def test_predictions_never_replace_a_table_in_a_folder_that_the_dataset_is_given(run, cli):
    Path("new").mkdir()
    Path("new/a.csv").write_text("1\n")
    for source in "new", "data.test.path=new":
        assert "is also an input" in cli("predict", run, source, "--out", "new/a.csv").err


@pytest.mark.parametrize("flags", [[], ["--stored-code"]])
def test_predictions_never_replace_a_file_that_the_dataset_opens(cli, flags):
    texts = {"new/a.txt": "1\n", "new/b.csv": "x\n", "words.csv": "high\n", "new/earlier.out": ""}
    write(texts)
    Path("link.csv").symlink_to("words.csv")
    dataset = ["data.train._target_=mine.listed", "+data.train.path=train.txt", "+data.train.vocabulary=link.csv"]
    run = runner.run([*TRAIN, "model.width=8", *dataset])["dir"]
    for out in "new/a.txt", "words.csv":
        refused = cli("predict", run, "new", "--out", out, *flags)
        assert (refused.status, "is also an input" in refused.err, Path(out).read_text()) == (2, True, texts[out])
    cli("predict", run, "new", "--out", "new/earlier.out", *flags)
    assert [row["prediction"] for row in rows_of("new/earlier.out")] == ["high"]


def test_a_pattern_that_is_no_path_does_not_protect_earlier_predictions(run_on_glob, cli):
    Path("out.csv").touch()
    cli("predict", run_on_glob, "data.test.path=bare.txt", "data.test.skip=*.csv", "--out", "out.csv")
    assert [row["prediction"] for row in rows_of("out.csv")] == ["high", "low"]


def test_a_dataset_without_a_path_gets_advice_that_works(cli):
    job = [*TRAIN, "model.width=8", "data.train._target_=mine.from_file", "+data.train.file=train.txt"]
    run = runner.run(job)["dir"]
    advice = cli("evaluate", run, "new.txt").err.split()[-1].rstrip(".")
    assert json.loads(cli("evaluate", run, advice, "--json").out)["accuracy"] == 0.6


def test_a_task_can_make_the_predictions(cli):
    Path("words.txt").write_text("a longer word\nto be\n" * 20)
    Path("text.txt").write_text("to be\n" * 130 + "a longer word\n")
    job = [*TRAIN, "data.train._target_=mine.Words", "+data.train.path=words.txt", "+data.collate._target_=mine.pad"]
    job += ["model._target_=mine.Tagger", "train.batch_size=4"]
    refused = cli("predict", runner.run([*job, "task._target_=mine.Tagging"])["dir"], "text.txt", "--out", "out.csv")
    assert (refused.status, "predict_step" in refused.err) == (2, True)
    run = runner.run([*job, "task._target_=mine.Naming"])["dir"]
    assert cli("predict", run, "text.txt", "--out", "out.csv").status == 0
    assert rows_of("out.csv")[130:] == [{"tags": '["short", "long", "long"]', "words": "3", "note": "'=1"}]
    assert runner.load(run).predict("text.txt")[0] == {"tags": ["short", "short"], "words": 2, "note": "=1"}
    assert json.loads(cli("evaluate", run, "text.txt", "--json").out)["rows"] == 131
