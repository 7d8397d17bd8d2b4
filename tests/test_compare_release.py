"""What scripts/compare_release.py counts as a difference from the release. CI runs the script itself."""

import itertools
import json
import math
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest

from scripts import compare_release
from scripts.release_diff import differences, read_outputs, signature_differences
from scripts.release_driver import describe_api

RUNS = Path(__file__).parent / "fixtures" / "format-1" / "runs"


@pytest.fixture
def run(tmp_path: Path) -> Path:
    """A copy of a run of release 1, for a test to change."""
    [copy] = shutil.copytree(RUNS, tmp_path / "runs").glob("*-*")
    return copy


def changes(run: Path) -> list[str]:
    return list(differences(read_outputs(RUNS), read_outputs(run.parent)))


def edit_history(run: Path, edit: Callable[[dict[str, Any]], dict[str, Any]]) -> None:
    *lines, last = (run / "metrics.jsonl").read_text().splitlines()
    (run / "metrics.jsonl").write_text("\n".join([*lines, json.dumps(edit(json.loads(last)))]))


def api_changes(old: Any, new: Any) -> list[str]:
    return list(signature_differences(describe_api({"f": old}), describe_api({"f": new})))


@pytest.mark.parametrize("pattern", ["weights/last.safetensors", "checkpoints/*/*.safetensors"])
def test_one_flipped_bit_in_a_tensor_is_found(run: Path, pattern: str) -> None:
    [file] = run.glob(pattern)
    data = file.read_bytes()
    file.write_bytes(data[:-4] + bytes([data[-4] ^ 1]) + data[-3:])
    [change] = changes(run)
    assert file.parent.name in change
    assert "differs in 1 of" in change


def test_the_last_bit_of_a_logged_loss_is_found(run: Path) -> None:
    edit_history(run, lambda line: line | {"train/loss": math.nextafter(line["train/loss"], 1)})
    [change] = changes(run)
    assert "metrics.jsonl[4]['train/loss'] was" in change


def test_added_keys_and_files_and_other_timings_are_allowed(run: Path) -> None:
    edit_history(run, lambda line: line | {"train/grad_norm": 1.0, "time/rows_per_second": 1.0})
    shutil.copy(run / "weights" / "last.safetensors", run / "weights" / "added.safetensors")
    assert changes(run) == []


@pytest.mark.parametrize("key", ["train/loss", "time/data_wait"])
def test_a_key_that_is_gone_from_the_history_is_found(run: Path, key: str) -> None:
    edit_history(run, lambda line: {name: value for name, value in line.items() if name != key})
    assert changes(run) == [f"{run.name}/metrics.jsonl[4][{key!r}] is missing"]


def test_a_renamed_key_of_the_checkpoint_is_found(run: Path) -> None:
    [file] = run.glob("checkpoints/*/state.json")
    file.write_text(file.read_text().replace('["skips",', '["skipped",'))
    assert changes(run) == [f"{run.name}/checkpoints/step-000000010['meter']['skips'] is missing"]


def test_doubled_tensorboard_points_are_found(run: Path) -> None:
    [file] = (run / "tensorboard").iterdir()
    shutil.copy(file, f"{file}.again")
    assert any("tensorboard['val/loss'] had" in change for change in changes(run))


def test_another_run_id_is_found(run: Path) -> None:
    assert changes(run.rename(run.with_name("rows-mlp-000000000000")))[0].startswith("run directories[0] was")


@pytest.mark.parametrize(("old", "new"), [(0.0, -0.0), (1, 1.0), (1, True), (None, math.nan), ([1], [1, 2]), ({}, [])])
def test_values_that_are_nearly_the_same_differ(old: Any, new: Any) -> None:
    assert list(differences({"key": old}, {"key": new}))


def test_nan_equals_nan() -> None:
    assert not list(differences([float("nan")], [float("nan")]))


@pytest.mark.parametrize(
    ("new", "expected"),
    [
        (lambda file, keep=2, *, strict=True: 0, "['path'] is missing"),
        (lambda path, keep=3, *, strict=True: 0, "['keep']['default'] was '2', and is now '3'"),
        (lambda path, keep, *, strict=True: 0, "['keep']['default'] is missing"),
        (lambda path, *, keep=2, strict=True: 0, "['keep']['kind'] was"),
        (lambda path, added=0, keep=2, *, strict=True: 0, "['keep']['position'] was 1, and is now 2"),
        (lambda path, keep=2, *, strict=True, added: 0, "new required parameter 'added'"),
    ],
)
def test_a_signature_that_breaks_an_old_call_is_found(new: Any, expected: str) -> None:
    assert expected in api_changes(lambda path, keep=2, *, strict=True: 0, new)[0]


def test_new_optional_parameters_and_annotations_are_allowed() -> None:
    def new(path: Path, keep: int = 2, added: int = 0, *, other: int = 0, strict: bool = True, **rest: Any) -> None: ...

    assert api_changes(lambda path, keep=2, *, strict=True: 0, new) == []


def test_a_class_keeps_its_module_and_its_public_members() -> None:
    class Old:
        size = property(lambda self: 0)

        def load(self) -> None: ...
        def _private(self) -> None: ...

    class New:
        __module__ = "elsewhere"

    moved, *missing = api_changes(Old, New)
    assert moved.endswith("is now 'elsewhere'")
    assert missing == ["f.load is missing", "f.size is missing"]


def test_a_side_that_stalls_is_killed_with_the_processes_that_it_started(tmp_path, monkeypatch):
    monkeypatch.setattr(compare_release, "STALL_SECONDS", 0.2)
    os.mkfifo(tmp_path / "held")
    held, log, calls = os.open(tmp_path / "held", os.O_RDONLY | os.O_NONBLOCK), tmp_path / "log", itertools.count(1)
    command = ["sh", "-c", "trap '' TERM; exec 3> held; sleep 600 & echo started; wait"]
    ending = compare_release.run_until_stalled(
        command, {**os.environ}, log, lambda: 0 if log.read_text() else next(calls)
    )
    assert ending == "finished no case for 0.2 seconds, and was killed"
    os.set_blocking(held, True)
    with open(held) as pipe:
        assert pipe.read() == ""  # This returns only when no process has the pipe open.
