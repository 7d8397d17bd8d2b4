"""The manual is true: its `bash` and `python` blocks run, page by page, and its links lead somewhere."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from runner.cli.composing import Composer
from runner.config import Job
from runner.experiment.launch import launch
from runner.rundir.identity import flatten
from tests.editing import forget_imports
from tests.runs import ENV, REPO, history

PAGES = [REPO / "README.md", *sorted((REPO / "docs").glob("*.md"))]
RUNNER = "python -m runner"


def blocks(page):
    return re.findall(r"^```(\w*)\n(.*?)^```$", page.read_text(), re.DOTALL | re.MULTILINE)


def bash(code):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    command = ["bash", "-euo", "pipefail", "-c", code]
    done = subprocess.run(command, env=ENV | {"PATH": path}, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, f"{code}\n{done.stderr}"
    return done.stdout


def stands_alone(command):
    """Whether a command is a runner command without plumbing, or one that can affect later ones only through files."""
    outside = re.sub(r"'[^']*'|\"[^\"$]*\"|\$\([^()]*\)| #.*", "", command.partition("\n")[0])
    if command.startswith(RUNNER):
        return not re.search(r"[$|<>&;]", outside) and "hydra/launcher" not in command
    return re.match(r"(cat|cp|echo|ls|mkdir|mv|python -c|sed) [^$|&;]*$", outside)


def run_in_shell(code, cli):
    """Where it can, bash only expands a runner command, which then runs here and so is spared an import of torch."""
    commands = re.findall(r"^[ \t]*[^#\s](?:.*<<'END'\n(?s:.*?)^END$|(?:.*\\\n)*.*)", code, re.MULTILINE)
    commands = [command if "<<" in command else command.replace("\\\n", " ") for command in commands]
    if not all(map(stands_alone, commands)):
        bash(code)
        return
    for command in commands:
        if command.startswith(RUNNER):
            done = cli(*bash(f"printf '%s\\0' {command}").split("\0")[3:-1])
            assert done.status == 0, f"{command}\n{done.err}"
        else:
            bash(command)
            forget_imports()  # The command may have edited a module.


@pytest.mark.parametrize(
    "page", [page for page in PAGES if {"bash", "python"} & dict(blocks(page)).keys()], ids=lambda page: page.name
)
def test_a_pages_commands_work(page, cli, project):
    if page.name == "extending.md":
        shutil.copytree(REPO / "docs" / "examples", project, dirs_exist_ok=True)
    names = {"__name__": "__main__"}
    for language, code in blocks(page):
        if language == "bash":
            run_in_shell(code, cli)
        elif language == "python":
            exec(compile(code, str(page), "exec"), names)
    if page.name == "tutorial.md":  # Its comparison would also pass if the kill had come too late.
        (crashed,) = project.glob("outputs/crash-*")
        assert "Resuming" in (crashed / "run.log").read_text()
        assert history(crashed) == history(*project.glob("unbroken/mine-*"))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()] == []


def test_every_key_outside_the_groups_is_documented(project):
    config, text = Composer().job([]).raw, (REPO / "docs" / "configuration.md").read_text()
    keys = flatten({key: config[key] for key in config.keys() - {"data", "model", "task", "optimizer", "scheduler"}})
    assert [key for key in keys if f"`{key}`" not in text] == []


def test_the_port_from_lightning_composes_and_its_table_names_real_keys(project):
    """torchvision and MNIST are not here, so this trains the port's other parts on the digits."""
    page = REPO / "docs" / "lightning.md"
    Path("conf/experiment").mkdir(parents=True)
    Path("conf/experiment/mnist.yaml").write_text(dict(blocks(page))["yaml"])
    job = Composer().job(["experiment=mnist"])
    assert job.config.data.test == job.config.data.train | {"train": False}
    digits = job.raw | {group: Composer().job([]).raw[group] for group in ("data", "model")}
    scores = launch(Job.parse(digits | {"train": job.raw["train"] | {"epochs": 1}}, [], {}))["metrics"]
    assert scores["val/acc"] == pytest.approx(scores["val/accuracy"])
    named = re.findall(r"`((?:train|run)\.[\w.]+)", page.read_text().partition("## A port")[0])
    assert set(named) <= flatten(job.raw).keys()
