"""W&B's real client in offline mode. Its service is never reached."""

import json
import struct
from importlib.util import find_spec

import numpy as np
import pytest

import runner
from scripts.environment import child_environment
from tests.runs import directory, shell

pytestmark = pytest.mark.skipif(not find_spec("wandb"), reason="needs wandb")

JOB = ["train.max_steps=6", "train.eval_every=3", "run.log_every=1", "run.checkpoint.every_steps=2", "logger=wandb"]


def records(file):
    """A .wandb file is a header and then records, which are cut where they cross a block of 32 KiB."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, parts = file.read_bytes(), 7, b""
    while at + 7 <= len(data):
        length, kind = struct.unpack_from("<HB", data, at + 4)
        parts += data[at + 7 : (at := at + 7 + length)]
        if kind in (1, 4):
            yield Record.FromString(parts)
            parts = b""
        at += -at % 32768 if -at % 32768 < 7 else 0


def values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


class Media:
    def __init__(self, crash_at=None):
        self.crash_at = crash_at

    def on_after_step(self, run):
        if run.step == self.crash_at:
            raise RuntimeError("crash")
        run.log({"_step": 7})
        run.log_figures({"../../sound": runner.Audio(np.zeros(8), 800), "spread": runner.Histogram([1, 2])})


def test_a_run_that_crashed_is_one_offline_run_with_each_step_once(project):
    with pytest.raises(RuntimeError, match="crash"):
        runner.run(JOB, callbacks=[Media(4)])
    (file,) = project.rglob("run-*.wandb")
    assert [record.exit.exit_code for record in records(file) if record.HasField("exit")] == [1]
    done = runner.run([*JOB, f"tags=['<a>/b',{'c' * 99}]", "notes=why"], callbacks=[Media()])

    assert list(project.rglob("run-*.wandb")) == [file]
    held = list(records(file))
    rows = [values(record.history.item) for record in held if record.HasField("history")]
    lines = list(map(json.loads, (directory(done) / "metrics.jsonl").read_text().splitlines()))
    assert [row["_step"] for row in rows] == [line.pop("step") for line in lines] == [1, 2, 3, 4, 5, 6]
    for row, line in zip(rows, lines, strict=True):
        assert row["user/_step"] == line.pop("_step")
        assert line.items() <= row.items()
        assert sum(row["spread.values"]) == 2
        (sound,) = (value for key, value in row.items() if "sound" in key and key.endswith(".path"))
        assert (file.parent / "files" / sound).resolve().is_relative_to(file.parent / "files")
        assert (file.parent / "files" / sound).read_bytes().startswith(b"RIFF")
    runs = [record.run for record in held if record.HasField("run")]
    assert (runs[-1].project, runs[-1].display_name, runs[-1].notes) == ("runner", directory(done).name, "why")
    assert [tag[:5] for tag in runs[-1].tags] == ["<a>/b", "ccccc"]
    assert values(runs[0].config.update)["optimizer.lr"] == 0.002
    summary = values(item for record in held for item in record.summary.update)
    assert (summary["runner/status"], summary["test/accuracy"]) == ("finished", done["metrics"]["test/accuracy"])
    assert any("test/confusion_matrix" in key for row in (summary, rows[-1]) for key in row)

    before = file.read_bytes()
    assert "wandb: up to date" in shell("sync", env=child_environment()).stdout
    assert file.read_bytes() == before
