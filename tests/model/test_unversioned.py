"""The model reads scale.json by itself, and the dataset reads d.csv."""

from pathlib import Path

import pytest

import runner
from tests.editing import NET, OWN_NET, forget_imports, write, write_table
from tests.hazards.test_opened_files import OWN_ROWS, ROWS
from tests.resuming import train

JOB = [*OWN_NET, *OWN_ROWS, "run.checkpoint.every_steps=2", "run.checkpoint.keep=all"]
READS = {
    "at import": f"RATE = float(open('scale.json').read())\n{NET.replace('0.1', 'RATE')}",
    "in the constructor": NET.replace("0.1", "float(open('./scale.json').read())"),
}
DOUBT = "a file of the model or the loss changed before a resume"


@pytest.fixture(autouse=True)
def _files(project):
    write_table()
    write({"rows.py": ROWS, "scale.json": "0.1", "net.py": READS["in the constructor"]})
    Path("new.csv").write_bytes(Path("d.csv").read_bytes())


@pytest.mark.parametrize("where", READS)
def test_each_use_of_the_model_warns_once_of_a_changed_file_that_it_opens(cli, caplog, where):
    write({"net.py": READS[where]})
    run = train(*JOB)["dir"]
    assert cli("export", run, "--out", "m.safetensors").status == 0
    commands = [["evaluate", run], ["evaluate", run, "--stored-code"], ["evaluate", "m.safetensors", "--trust-code"]]
    commands.append(["predict", run, "+data.test.csv_file=new.csv", "--out", "p.csv"])
    for rate, warnings in ("0.1", 0), ("0.2", 1):
        write({"scale.json": rate})
        for command in commands:
            forget_imports()
            outcome = cli(*command)
            assert (outcome.status, outcome.err.count("scale.json has changed")) == (0, warnings)
    forget_imports()
    caplog.clear()
    runner.load(run).predict([[1.0]])
    assert caplog.text.count("scale.json has changed") == 1


@pytest.mark.parametrize("first_use", ["load", "run"])
def test_what_a_module_has_read_at_its_import_counts_for_each_model_of_the_process(caplog, first_use):
    write({"net.py": READS["at import"]})
    old = train(*JOB)["dir"]
    forget_imports()
    write({"scale.json": "0.2"})
    new = train(*JOB, "seed=1")["dir"]
    if first_use == "load":
        forget_imports()
    write({"scale.json": "0.2" if first_use == "load" else "0.1"})  # A module that is imported already keeps its value.
    caplog.clear()
    runner.load(new)
    assert "has changed" not in caplog.text
    runner.load(old)
    assert f"not what {old} was trained with: scale.json has changed" in caplog.text


def test_the_files_of_the_new_rows_do_not_hide_a_changed_one(cli):
    folder = "def rows(path):\n    [file.read_text() for file in pathlib.Path(path).iterdir()]\n"
    write({"many.py": f"import pathlib, rows as table\n{folder}    return table.rows()"})
    write({f"{name}/{number}.csv": "" for name in ("old", "new") for number in range(12)})
    run = train(*JOB, "data.train._target_=many.rows", "+data.train.path=old")["dir"]
    write_table(rule=1)
    assert "d.csv has changed" in cli("evaluate", run, "new").err


def test_best_weights_from_before_a_resume_are_compared_with_the_file_that_they_had(cli):
    job = [*JOB, "train.eval_every=2", "optimizer.lr=0"]  # Of equal scores, the first is the best.
    train(*job, "run.pause_at=2")
    write({"scale.json": "0.2"})
    run = train(*job)["dir"]
    assert "scale.json has changed" in cli("evaluate", run).err
    write({"scale.json": "0.1"})
    assert cli("evaluate", run).err == ""


def test_a_changed_file_of_the_dataset_gets_a_warning_only_where_it_is_read(cli):
    run = train(*JOB)["dir"]
    write_table(rule=1)
    assert "d.csv has changed" in cli("evaluate", run).err
    for file in "new.csv", "d.csv":
        assert cli("evaluate", run, f"+data.test.csv_file={file}").err == ""


def test_a_changed_file_is_named_beside_the_error_that_it_causes(caplog):
    run = train(*JOB)["dir"]
    write({"scale.json": "2"})
    with pytest.raises(ValueError, match="dropout probability"):
        runner.load(run)
    assert "scale.json has changed" in caplog.text


def test_an_earlier_step_is_compared_with_the_file_that_it_had(cli):
    train(*JOB, "run.pause_at=2")
    write({"scale.json": "0.2"})
    run = train(*JOB)["dir"]
    assert ["scale.json has changed" in cli("evaluate", run, f"--step={step}").err for step in (2, 4)] == [True, False]


def test_a_resume_with_another_file_that_the_model_opens_puts_the_run_in_doubt(cli):
    doubt = "scale.json changed before a resume"
    train(*JOB, "run.pause_at=2")
    write({"scale.json": "0.2"})
    run = train(*JOB)["dir"]
    assert runner.list_runs()[0]["doubts"] == [doubt]
    assert [doubt in cli("evaluate", run, f"--step={step}").err for step in (2, 4)] == [False, True]
    assert doubt in cli(*JOB, "train.max_steps=6", f"init.source={run}", "init.step=4", "init.parts=all").err


def test_so_does_one_that_a_module_has_read_before_the_run_and_a_callback_reads_too():
    report = "class Report:\n    def __init__(self): open('scale.json').read()\n    def on_end(self, run): pass"
    write({"net.py": READS["at import"], "report.py": report})
    job = [*JOB, "seed=0,1", "callbacks=[{_target_:report.Report}]"]
    runner.multirun([*job, "run.pause_at=2"])
    write({"scale.json": "0.2"})
    forget_imports()
    runner.multirun(job)
    assert [run["doubts"] for run in runner.list_runs()] == [["scale.json changed before a resume"]] * 2


def test_a_file_that_a_callback_reads_and_updates_does_not():
    counter = """
import pathlib

class Counter:
    def __init__(self):
        self.starts = int(pathlib.Path("starts.txt").read_text())

    def on_start(self, run):
        pathlib.Path("starts.txt").write_text(str(self.starts + 1))
"""
    write({"counter.py": counter, "starts.txt": "0"})
    job = [*JOB, "callbacks=[{_target_:counter.Counter}]"]
    train(*job, "run.pause_at=2")
    provenance = Path(train(*job)["dir"], "provenance.json")
    assert Path("starts.txt").read_text() == "2"
    assert not runner.list_runs()[0].get("doubts")
    provenance.write_text(provenance.read_text().replace("callback_files", "unknown_to_an_older_run"))
    assert not runner.list_runs()[0].get("doubts")


def test_only_the_steps_after_a_resume_with_another_file_of_the_model_are_in_doubt(cli):
    write({"net.py": NET.replace("out_features)", "out_features, scale_path)", 1)})
    job = [*JOB, "+model.scale_path=scale.json"]
    train(*job, "run.pause_at=2")
    write({"scale.json": "0.2"})
    run = train(*job)["dir"]
    assert cli("export", run, "--step=4", "--out", "m.safetensors").status == 0
    for model in [run, "--step=4"], ["m.safetensors", "--trust-code"]:
        assert DOUBT in cli("evaluate", *model).err
    assert DOUBT not in cli("evaluate", run, "--step=2").err
    for step, is_in_doubt in (2, False), (4, True):
        branch = cli(*job, "train.max_steps=6", f"init.source={run}", f"init.step={step}", "init.parts=all")
        assert (branch.status, DOUBT in branch.err) == (0, is_in_doubt)
