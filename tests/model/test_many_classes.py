"""Sets whose probabilities are too many to hold get the same scores, in memory that does not grow with them."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import runner
from runner.data.joined_outputs import JoinedOutputs
from runner.data.schema import UNSEEN
from runner.model.many_classes import score_in_two_passes
from runner.model.metrics import classification
from tests.resuming import SMALL
from tests.runs import ENV, assert_same_run

ROWS = st.lists(st.tuples(st.sampled_from([UNSEEN, 0, 0, 0, 1, 2, 3]), st.tuples(*[st.integers(0, 2)] * 5)), min_size=1)


@given(ROWS, st.integers(1, 9))
def test_two_passes_give_the_bits_of_one_with_ties_unseen_labels_and_absent_classes(rows, batch_size):
    truth, logits = torch.tensor([label for label, _ in rows]), torch.tensor([row for _, row in rows]).float()
    batches = list(zip(logits.split(batch_size), truth.split(batch_size), strict=True))
    scores, (predicted, _) = score_in_two_passes(batches, batches, lambda output: output.softmax(1), 5, 0)
    np.testing.assert_equal(scores, classification(logits.double().softmax(1).numpy(), truth.numpy(), 0))
    assert torch.equal(predicted, logits.argmax(1))


@given(st.lists(st.integers(1, 2), max_size=70), st.booleans())
def test_outputs_are_joined_in_order_and_as_rows_if_their_shapes_differ(widths, ragged):
    parts = [torch.full((2, width if ragged else 1), index) for index, width in enumerate(widths)]
    for joined in JoinedOutputs((part,) for part in parts).pop():
        assert isinstance(joined, list) == (ragged and len(set(widths)) > 1)
        assert [row.tolist() for row in joined] == [row.tolist() for part in parts for row in part]


def test_a_run_is_the_same_with_two_passes_and_counts_each_row_once(project, monkeypatch, cli):
    job = [*SMALL, "run.eval_batch_size=50"]
    held = runner.run(job)
    monkeypatch.setattr("runner.model.supervised.MAX_HELD_VALUES", 700)
    assert_same_run(runner.run([*job, "run.root=twice"]), held)
    assert f'"rows": {held["rows"]["test"]},' in cli("evaluate", held["dir"], "--json").out


PEAKS = """
import resource, sys, runner
for rows in ("few", "many"):
    runner.run([*sys.argv[1:], "train.max_steps=1", "data.split.test=0", *open(rows).read().split()])
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the unit of the peak differs")
@pytest.mark.parametrize("kind", ["classes", "text"])
def test_more_validation_rows_take_hardly_more_memory(project, kind):
    if kind == "classes":
        for name, rows in ("train", 4000), ("few", 5000), ("many", 12_000):
            np.savez(name, x=np.random.default_rng(0).normal(size=(rows, 2)), y=np.arange(rows) % 4000)
            Path(name).write_text(f"data.val_path={name}.npz")
        job = ["data=arrays", "data.path=train.npz", "data.target_type=category", "model.width=4"]
    else:
        Path("text").write_text("".join(chr(0x100 + index % 500) for index in range(1_000_000)))
        Path("few").write_text("data.split.val=0.05")
        Path("many").write_text("data.split.val=0.5")
        job = ["data=text", "data.path=text", "model=gpt", "model.width=8", "model.heads=1", "model.depth=1"]
    few, many = map(int, subprocess.check_output([sys.executable, "-c", PEAKS, *job], env=ENV).split())
    assert many - few < 200, (few, many)
