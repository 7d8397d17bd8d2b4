"""Labels and column names that some library would expand, through the commands that a user types."""

import csv
import json

import pytest

import runner

LABELS = ["${oc.env:HOME}", "[bold]", "<b>", "=1+1", "???", "[/]"]
NAMES = ["${oc.env:USER}", "[red]", "<i>", "=2+2"]


@pytest.fixture
def trained(cli, project):
    with open("rows.csv", "w", newline="") as file:
        rows = [[f"-{row % 6}.{row % 7}", LABELS[row % 6], LABELS[row % 5], LABELS[row % 6]] for row in range(120)]
        csv.writer(file).writerows([[*NAMES[1:], NAMES[0]], *rows])
    done = cli("data=table", "data.path=rows.csv", "data.target=-1", "train.epochs=8", "optimizer.lr=0.01")
    assert done.status == 0, done.err
    return next(project.glob("outputs/*/model.json")).parent, done


def test_labels_and_names_reach_the_terminal_and_an_export_as_written(cli, trained):
    run, done = trained
    assert all(text in done.err for text in [*NAMES, *LABELS[:4]])
    assert cli("export", run, "--out", "model").status == 0
    rows = [{"[red]": -index - 0.3, "<i>": label, "=2+2": "<b>"} for index, label in enumerate(LABELS)]
    assert [row["prediction"] for row in runner.load("model").predict(rows)] == LABELS
    assert json.loads(cli("evaluate", "model", "rows.csv", "--json").out)["accuracy"] == 1


def test_no_prediction_is_a_spreadsheet_formula(cli, trained):
    assert cli("predict", trained[0], "rows.csv", "--out", "out.csv").status == 0
    with open("out.csv", newline="") as file:
        header, *rows = csv.reader(file)
    assert header[:5] == ["[red]", "<i>", "'=2+2", "${oc.env:USER}", "prediction"]
    assert [row[4] for row in rows[:6]] == [label.replace("=", "'=") for label in LABELS]
    assert [row[0] for row in rows[:3]] == ["-0.0", "-1.1", "-2.2"]


def test_a_name_that_looks_like_an_interpolation_can_be_the_target(cli, trained):
    done = cli("data=table", "data.path=rows.csv", r"data.target='\${oc.env:USER}'", "train.max_steps=2")
    assert done.status == 0, done.err
    run = done.out.rpartition("Directory: ")[2].strip()
    assert json.loads(cli("evaluate", run, "--json").out)["rows"] == 18
