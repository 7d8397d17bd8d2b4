"""The package as someone gets it who has no checkout."""

import os
import shutil
import subprocess
import sys

import pytest

import runner
from tests.runs import REPO

PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
OFFLINE = ["--no-deps", "--no-build-isolation", "--no-index", "--no-cache-dir"]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """The working tree as a repository of its own, so that what is tested is not only what was committed."""
    folder = tmp_path_factory.mktemp("source")
    for name in ("runner", "conf"):
        shutil.copytree(REPO / name, folder / name)
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(REPO / name, folder)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for arguments in (["init"], ["add", "."], [*identity, "commit", "-m", "test"]):
        subprocess.run(["git", *arguments], cwd=folder, check=True, capture_output=True)
    return folder


@pytest.mark.parametrize("way", ["wheel", "git"])
def test_the_main_job_runs_in_an_empty_directory(source, tmp_path, way):
    package, site, empty = f"git+file://{source}", tmp_path / "site", tmp_path / "empty"
    if way == "wheel":
        subprocess.run([*PIP, "wheel", *OFFLINE, "--wheel-dir", tmp_path, source], check=True)
        (package,) = tmp_path.glob("*.whl")
    subprocess.run([*PIP, "install", *OFFLINE, "--target", site, package], check=True)
    empty.mkdir()
    options = {"cwd": empty, "env": os.environ | {"PYTHONPATH": str(site)}, "text": True}
    program = [sys.executable, "-m", "runner"] if way == "wheel" else [site / "bin" / "runner"]
    assert str(site / "runner" / "conf") in subprocess.check_output([*program, "--info", "searchpath"], **options)
    assert "Finished at step 1200" in subprocess.check_output([*program, "scheduler=multistep"], **options)
    assert "val/loss" in subprocess.check_output([*program, "-m", "scheduler=multistep"], **options)


def test_the_public_api_is_what_was_promised():
    promised = """
        Assign AttributeWrapper Audio BatchBuilder Checkpoints Histogram Image LabelField LayerSpec Loader Logger Loss
        LossSpec NetworkSpec OptimizerSpec ParamScheduler Phase RandomState RawField RunError StateDictSource
        StateManager TokenField UsageError WriteOnlyWrapper has_tensor list_runs load move_to_device
        multirun register_layer run
    """
    assert runner.__all__ == promised.split()
    assert all(callable(getattr(runner, name)) for name in runner.__all__)
