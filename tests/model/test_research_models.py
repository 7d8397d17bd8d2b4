"""Models and tasks whose batches and outputs are not rows of one tensor."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_model

import runner
from tests.runs import assert_same_run, history, weights

CODE = """
import torch
from torch import nn
from runner import Loss

def graphs():
    return [{"x": torch.full((1 + row % 4, 3), row % 2 - 0.5), "label": row % 2} for row in range(60)]

def join(examples):
    sizes = torch.tensor([len(example["x"]) for example in examples])
    batch = {"x": torch.cat([example["x"] for example in examples]), "graph": torch.repeat_interleave(sizes)}
    return batch | ({"label": torch.tensor([e["label"] for e in examples])} if "label" in examples[0] else {})

class Pool(nn.Linear):
    def __init__(self):
        super().__init__(3, 2)

    def forward(self, x, graph):
        return super().forward(torch.zeros(int(graph.max()) + 1, 3).index_add(0, graph, x))

def sentences():
    return [{"text": "word " * (1 + row % 2), "label": row % 2} for row in range(60)]

class Counter(torch.utils.data.IterableDataset):
    def __init__(self):
        self.rows = iter(sentences())

    def __iter__(self):
        return self.rows

class Reader(nn.Linear):
    def __init__(self):
        super().__init__(1, 2)

    def forward(self, text):
        assert isinstance(text, list)
        return super().forward(torch.tensor([[len(line) - 7.0] for line in text]))

class Tagger:
    def __call__(self, model, batch):
        loss = nn.functional.cross_entropy(model(batch["text"]), batch["label"])
        padded = torch.ones(len(batch["text"]), len(batch["text"]))
        return Loss(loss, outputs=(padded, batch["text"], batch["label"]))

    def score(self, padded, texts, labels):
        assert [len(text) // 5 - 1 for text in texts] == labels.tolist()
        return {"entity_f1": len(texts), "widths": len({len(row) for row in padded}), "rows": len(padded)}

class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.again, self.head = nn.Linear(64, 64), nn.Linear(64, 64), nn.Linear(64, 10)
        self.again.weight = self.first.weight

    def forward(self, images):
        return self.head(self.again(self.first(images.flatten(1))))
"""
TEXT = ["data=custom", "data.train._target_=mine.sentences", "model._target_=mine.Reader", "train.epochs=1"]


@pytest.fixture(autouse=True)
def mine(project):
    Path("mine.py").write_text(CODE)
    import mine

    return mine


def test_graphs_that_a_collate_function_joins_are_the_rows(mine, cli):
    overrides = ["data=custom", "data.train._target_=mine.graphs", "+data.collate._target_=mine.join"]
    overrides += ["model._target_=mine.Pool", "train.batch_size=8", "train.epochs=4", "optimizer.lr=0.1"]
    runner.run([*overrides, "run.pause_at=3"])
    result = runner.run(overrides)
    assert_same_run(result, runner.run([*overrides, "run.root=unbroken"]))
    assert result["metrics"]["test/accuracy"] == 1
    assert cli("evaluate", result["dir"]).status == 0
    predictor, graphs = runner.load(result["dir"]), [{"x": example["x"]} for example in mine.graphs()[:5]]
    together = predictor.predict(graphs)
    assert [row["prediction"] for row in together] == list("01010")
    for graph, row in zip(graphs, together, strict=True):  # The first has one node, so its batch looks like rows.
        assert predictor.predict([graph])[0]["probabilities"] == pytest.approx(row["probabilities"], abs=1e-6)


def test_forward_gets_a_raw_text_column_as_a_list():
    Path("notes.csv").write_text("text,age,kind\n" + "word word,1,long\nword,2,short\n" * 30)
    table = ["data=table", "data.path=notes.csv", "data.target=kind", "data.fields=[{column:text,type:raw}]", *TEXT[2:]]
    for overrides, expected in (TEXT, "0"), (table, "short"):
        result = runner.run([*overrides, "train.epochs=10", "optimizer.lr=0.1"])
        assert runner.load(result["dir"]).predict([{"text": "word", "age": 1}])[0]["prediction"] == expected


def test_outputs_of_varying_length_and_strings_reach_score_and_the_monitor_is_shown(cli):
    done = cli(*TEXT, "task._target_=mine.Tagger", "run.eval_batch_size=5", "train.monitor=val/entity_f1")
    (run,) = Path("outputs").iterdir()
    rows, line = json.loads((run / "result.json").read_text())["rows"]["val"], history(run)[-1]
    assert (line["val/entity_f1"], line["val/rows"], line["val/widths"]) == (rows, rows, 2)
    assert f"val/entity_f1 {rows}" in done.err


def test_a_file_that_stores_a_tied_tensor_once_is_a_source(mine):
    source = mine.Tied()
    save_model(source, "tied.safetensors")
    result = runner.run(
        ["model._target_=mine.Tied", "init.source=tied.safetensors", "optimizer.lr=0", "train.epochs=1"]
    )
    torch.testing.assert_close(weights(result), dict(source.state_dict()), rtol=0, atol=0)


def test_an_onnx_export_holds_no_local_paths(cli, project):
    pytest.importorskip("onnxscript")
    result = runner.run(["model._target_=mine.Tied", "train.max_steps=1"])
    assert cli("export", result["dir"], "--out", "model.onnx").status == 0
    content = Path("model.onnx").read_bytes()
    assert b"labels" in content
    for text in (str(project), "stack_trace", "mine.py"):
        assert text.encode() not in content


def test_evaluate_scores_every_row_of_a_stream_that_cannot_go_back(cli):
    result = runner.run([*TEXT, "+data.test._target_=mine.Counter"])
    assert "rows 60" in " ".join(cli("evaluate", result["dir"]).out.split())
