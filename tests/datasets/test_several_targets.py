"""Several targets and multi-label targets, from the file to the batch."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from runner.data.schema import TARGET, UNSEEN, Schema
from runner.datasets.options import parse_data
from runner.datasets.registry import load_data, load_split
from runner.datasets.tabular import label_lists
from runner.errors import UsageError
from runner.samplers.options import ValueOptions
from runner.samplers.values import balancing_weights

ROWS = 40
X = np.arange(ROWS) + 0.5
FLAGS = np.stack([X % 2 < 1, X % 3 < 1, X % 5 < 1], 1).astype(int)
NAMES = ["Sci-Fi", "film noir", "war"]
SETS = [[name for name, flag in zip(NAMES, row, strict=True) if flag] for row in FLAGS]
NO_SPLIT = {"split": {"val": 0, "test": 0}}


def load(loss="default", schema=None, inherit=None, **raw):
    options = parse_data(NO_SPLIT | raw)
    options = type(options)(**vars(options) | {"loss_kind": loss})
    data = load_data(options, schema, inherit=inherit)
    assert Schema.from_dict(json.loads(json.dumps(data.schema.to_dict()))) == data.schema
    return data


def write(path, **columns):
    columns = {"x": X.tolist()} | {
        name: np.asarray(cells).tolist() if hasattr(cells, "shape") else cells for name, cells in columns.items()
    }
    rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    if path.endswith(".parquet"):
        pq.write_table(pa.table(columns), path)
        return path
    quoted = (
        ",".join('"' + str("" if cell is None else cell).replace('"', '""') + '"' for cell in row.values())
        for row in rows
    )
    lines = map(json.dumps, rows) if path.endswith(".jsonl") else [",".join(columns), *quoted]
    with open(path, "w") as file:
        file.write("\n".join(lines) + "\n")
    return path


def targets(data):
    if data.train.collate:
        return data.train.collate([data.train.rows[row] for row in range(ROWS)])[data.schema.target.key].numpy()
    return data.train.rows[TARGET]


def standardised(*columns):
    values = np.stack(columns, 1)
    return (values - values.mean(0)) / values.std(0)


@pytest.mark.usefixtures("project")
class TestTables:
    @pytest.mark.parametrize("target", [["b", "a"], [-1, 1]])
    def test_numbers_are_scaled_apart_in_the_order_given_and_are_no_inputs(self, target):
        data = load(path=write("t.csv", a=X**2, b=1e6 * X + 0.5), target=target)
        assert (data.schema.target.kind, data.schema.target.sources) == ("number", ("b", "a"))
        assert targets(data) == pytest.approx(standardised(X, X**2), abs=1e-5)
        assert [column.name for column in data.schema.columns] == ["x"]

    def test_a_list_of_one_is_that_target(self):
        path = write("t.csv", a=X**2)
        assert load(path=path, target=["a"]).schema == load(path=path, target="a").schema

    @pytest.mark.parametrize(
        ("words", "given"),
        [
            ((0, 1), {}),
            (("0.0", "1.0"), {}),
            (("False", "True"), {}),
            (("no", "Yes"), {"target_type": "multilabel"}),
            (("n", "y"), {"loss": "binary"}),
        ],
    )
    def test_columns_of_flags_are_one_multi_label_target(self, words, given):
        path = write("t.csv", **{name: [words[flag] for flag in FLAGS[:, at]] for at, name in enumerate("abc")})
        data = load(path=path, target=list("abc"), **given)
        assert (data.schema.target.kind, data.schema.target.labels) == ("multilabel", ("a", "b", "c"))
        assert targets(data).tolist() == FLAGS.tolist()
        assert targets(load(path=path, target=list("abc"), schema=data.schema)).tolist() == FLAGS.tolist()

    @pytest.mark.parametrize(
        ("path", "cells", "labels"),
        [
            ("t.jsonl", FLAGS, "012"),
            ("t.parquet", FLAGS.astype(float), "012"),
            ("t.parquet", FLAGS.astype(bool), "012"),
            ("t.csv", FLAGS, "012"),
            ("t.csv", [str(row) for row in FLAGS.astype(float)], "012"),
            ("t.jsonl", SETS, NAMES),
            ("t.parquet", SETS, NAMES),
            ("t.csv", SETS, NAMES),
            ("t.csv", [str(np.array(names)) for names in SETS], NAMES),
            ("t.csv", [str(np.array(["a", "b's", "c, d"])[row == 1]) for row in FLAGS], ["a", "b's", "c, d"]),
            ("t.csv", [str([*row]) for row in FLAGS], "012"),
            ("t.csv", [str([*row]) for row in FLAGS == 1], "012"),
            ("t.csv", [str([*np.array(names)]) for names in SETS], NAMES),
            ("t.jsonl", [[*np.array(["25", "25.00", "V1"])[row == 1]] for row in FLAGS], ["25", "25.00", "V1"]),
            ("t.jsonl", [(np.flatnonzero(row) * 5).tolist() for row in FLAGS], ["0", "5", "10"]),
        ],
    )
    @pytest.mark.parametrize("given", [{"loss": "binary"}, {"target_type": "multilabel"}])
    def test_a_column_of_lists_is_multi_label_by_the_loss_or_the_type(self, path, cells, labels, given):
        data = load(path=write(path, y=cells), target="y", **given)
        assert (data.schema.target.kind, data.schema.target.labels) == ("multilabel", tuple(labels))
        assert targets(data).tolist() == FLAGS.tolist()
        again = load_split(path, data.schema, parse_data({"path": path, "target": "y"}))
        assert again.rows[TARGET].tolist() == FLAGS.tolist()

    @pytest.mark.parametrize(("mark", "names"), [("|", NAMES), (", ", NAMES), (";", NAMES), (",", "127"), (" ", "127")])
    def test_labels_may_have_a_mark_between_them_and_an_empty_cell_has_none(self, mark, names):
        cells = [mark.join(np.array(list(names))[row == 1]) for row in FLAGS]
        data = load(path=write("t.csv", y=cells), target="y", fields=[{"column": "y", "type": "multilabel"}])
        assert data.schema.target.labels == tuple(names)
        assert targets(data).tolist() == FLAGS.tolist()

    @pytest.mark.parametrize(("cells", "kind"), [(FLAGS, "number"), (SETS, "category")])
    def test_lists_alone_are_read_as_in_release_1_with_a_note(self, cells, kind):
        data = load(path=write("t.jsonl", y=cells), target="y")
        assert data.schema.target.kind == kind
        assert "parts" not in data.schema.to_dict()["target"]
        assert any("data.target_type=multilabel" in note for note in data.notes)

    @pytest.mark.parametrize("cells", [[set(names) for names in SETS], [*map(torch.tensor, FLAGS)]])
    def test_sets_and_tensors_are_read_as_python_prints_them(self, cells):
        data = load(path=write("t.csv", y=[*map(str, cells)]), target="y", target_type="multilabel")
        assert targets(data).tolist() == FLAGS.tolist()

    @pytest.mark.parametrize(
        ("cell", "message"),
        [
            ("[0 0 1 ... 0 1 0]", "cut short"),
            ("[[0, 1], [1, 0]]", "no flat list"),
            ("{'war': 1}", "no flat list"),
            ("[0, -1, 1]", "-1 is neither"),
            ("[0.0, nan, 1.0]", "nan is neither"),
            ("[0, 0.9, 1]", "0.9 is neither"),
        ],
    )
    def test_a_list_that_holds_neither_flags_nor_labels_is_refused(self, cell, message):
        with pytest.raises(UsageError, match=f"line 41.*{message}"):
            load(path=write("t.csv", y=[*FLAGS[1:].tolist(), cell]), target="y", target_type="multilabel")

    def test_flags_may_have_a_decimal_comma(self):
        lines = (f"{x};{a}.0;{b}.0".replace(".", ",") for x, (a, b, _) in zip(X, FLAGS, strict=True))
        with open("t.csv", "w") as file:
            file.write("\n".join(["x;a;b", *lines]))
        data = load(path="t.csv", target=["a", "b"], target_type="multilabel")
        assert targets(data).tolist() == FLAGS[:, :2].tolist()

    def test_cells_without_a_mark_between_their_labels_get_a_note(self):
        data = load(path=write("t.csv", y=[*map(" ".join, SETS)]), target="y", target_type="multilabel")
        assert any("put , ; or | between them" in note for note in data.notes)

    @pytest.mark.parametrize("cell", [[1], [0, 1]])
    def test_new_rows_that_list_only_the_labels_0_and_1_are_no_flags(self, cell):
        path = write("t.jsonl", y=[np.flatnonzero(row).tolist() for row in FLAGS])
        data = load("binary", path=path, test_path=write("test.jsonl", y=[cell] * ROWS), target="y")
        assert data.test.rows[TARGET].tolist() == [[0 in cell, 1, 0]] * ROWS

    def test_many_flags_become_floats_only_as_they_are_read(self, monkeypatch):
        monkeypatch.setattr("runner.datasets.targets.SMALL_BYTES", 0)
        flags = targets(load("binary", path=write("t.jsonl", y=FLAGS), target="y"))
        assert (flags.array.dtype, flags[:].dtype, flags[:].tolist()) == (bool, np.float32, FLAGS.tolist())

    def test_two_labels_in_brackets_are_the_two_classes_of_a_binary_loss(self):
        path = write("t.csv", y=[["[low]", "[high]"][flag] for flag in FLAGS[:, 0]])
        assert load("binary", path=path, target="y").schema.target.kind == "category"

    def test_a_binary_loss_makes_no_labels_of_measurements(self):
        assert load("binary", path=write("t.jsonl", y=FLAGS * 0.5), target="y").schema.target.kind == "number"

    def test_kinds_may_be_mixed(self):
        path = write("t.jsonl", size=X**2, kind=["ab"[flag] for flag in FLAGS[:, 0]], sold=FLAGS[:, 1], tags=SETS)
        data = load(path=path, target=["size", "kind", "sold", "tags"])
        assert [part.kind for part in data.schema.target.parts] == ["number", "category", "multilabel", "multilabel"]
        assert targets(data) == pytest.approx(np.hstack([standardised(X**2), FLAGS[:, :2], FLAGS]), abs=1e-5)

    @pytest.mark.parametrize("given", [{"loss": "number"}, {"target_type": "number"}])
    def test_few_whole_numbers_are_numbers_by_the_loss_or_the_type(self, given):
        path = write("t.csv", a=FLAGS[:, 0], b=FLAGS.sum(1))
        assert load(path=path, target=["a", "b"]).schema.target.kind == "mixed"
        assert load(path=path, target=["a", "b"], **given).schema.target.kind == "number"

    def test_a_row_that_lacks_any_target_is_dropped_with_a_note(self):
        path = write("t.jsonl", a=[None, *X[1:]], tags=[*SETS[:-1], None])
        data = load(path=path, target=["a", "tags"])
        assert targets(data)[:, 1:].tolist() == FLAGS[1:-1].tolist()
        assert "t.jsonl: dropped 2 of 40 rows for having no 'a' or 'tags' (first: line 1)." in data.notes

    def test_labels_that_training_lacks_get_a_warning(self):
        write("test.jsonl", kind=["new"] * ROWS, tags=[["war", "peace"]] * ROWS)
        path = write("t.jsonl", kind=["ab"[flag] for flag in FLAGS[:, 0]], tags=SETS)
        data = load(path=path, test_path="test.jsonl", target=["kind", "tags"])
        assert data.test.rows[TARGET].tolist() == [[UNSEEN, 0, 0, 1]] * ROWS
        assert ["(new)" in data.warnings[-2], "(peace)" in data.warnings[-1]] == [True, True]

    def test_relabel_renames_the_labels_of_a_set(self):
        data = load("binary", path=write("t.jsonl", y=SETS), target="y", relabel=[{"old": "war", "new": "Sci-Fi"}])
        assert targets(data).tolist() == np.stack([FLAGS[:, 0] | FLAGS[:, 2], FLAGS[:, 1]], 1).tolist()

    def test_a_misspelt_label_of_a_set_gets_a_note_whose_advice_works(self):
        path = write("t.jsonl", y=[["War"], *SETS[1:]])
        assert any(
            "data.relabel=[{old:'War',new:'war'}]" in note for note in load("binary", path=path, target="y").notes
        )
        fixed = load("binary", path=path, target="y", relabel=[{"old": "War", "new": "war"}])
        assert (fixed.schema.target.labels, fixed.notes) == (tuple(NAMES), [])

    def test_the_split_keeps_a_rare_label_in_every_part(self):
        path = write("t.csv", common=FLAGS[:, 0], rare=(X % 10 < 1) * 1)
        for seed in range(5):
            data = load(path=path, target=["common", "rare"], split={"val": 0.25, "test": 0.25, "seed": seed})
            assert [split.rows[TARGET][:, 1].sum() for split in (data.train, data.val, data.test)] == [2, 1, 1]

    def test_a_fine_tuned_run_keeps_its_parents_labels_and_scales(self):
        parent = load(path=write("t.jsonl", a=X, tags=SETS), target=["a", "tags"]).schema
        child = load(path=write("u.jsonl", a=X * 9, tags=[["war"]] * ROWS), target=["a", "tags"], inherit=parent)
        assert child.schema.target.parts[0] == parent.target.parts[0]
        assert targets(child)[:, 1:].tolist() == [[0, 0, 1]] * ROWS
        swapped = load(path="t.jsonl", target=["tags", "a"], inherit=parent)
        assert any("outputs go by position" in note for note in swapped.notes)

    @pytest.mark.parametrize(
        ("given", "message"),
        [
            ({"target": []}, "data.target: the list is empty"),
            ({"target": ["a", "a"]}, "'a' is listed twice"),
            ({"target": ["a", 1]}, r"data.target\[1\]: column 'a' is listed twice"),
            ({"target": ["a", "bb"]}, r"data.target\[1\]: t.jsonl has no column 'bb'"),
            ({"target": ["a", "b"], "ignore": ["b"]}, "'b' is the target"),
            ({"target": ["a", "b"], "target_type": "multilabel"}, "line 40.*'b'.*2 is neither true nor false"),
            ({"target": "y", "target_type": "multilabel"}, "line 40.*'y'.*has 4 flags, and most rows have 3"),
            ({"target": "a", "fields": [{"column": "y", "type": "multilabel"}]}, "only a target is multilabel"),
            ({"target": "a", "loss_kind": "binary"}, "data.loss_kind: there is no such key"),
        ],
    )
    def test_a_mistake_is_named(self, given, message):
        path = write("t.jsonl", a=FLAGS[:, 0], b=[*FLAGS[1:, 1].tolist(), 2], y=[*FLAGS[1:].tolist(), [0, 1, 0, 1]])
        with pytest.raises(UsageError, match=message):
            load(path=path, **given)

    def test_too_many_labels_are_refused_before_they_take_memory(self, monkeypatch):
        monkeypatch.setattr(label_lists, "MAX_FLAGS", 3 * ROWS - 1)
        with pytest.raises(UsageError, match="has 3 labels in 40 rows"):
            load("binary", path=write("t.jsonl", y=SETS), target="y")


@pytest.mark.usefixtures("project")
class TestArrays:
    def load(self, loss="default", given=None, **arrays):
        np.savez("a.npz", x=X, **arrays)
        return load(loss, kind="arrays", path="a.npz", **(given or {}))

    @pytest.mark.parametrize(
        ("y", "loss", "given", "kind"),
        [
            (FLAGS, "binary", {}, "multilabel"),
            (FLAGS * 1.0, "other", {"target_type": "multilabel"}, "multilabel"),
            (FLAGS == 1, "default", {}, "multilabel"),
            (np.eye(3)[FLAGS[:, :2].sum(1)], "binary", {}, "multilabel"),
            # Release 1 trained on each of these, so they stay as they were.
            (FLAGS, "default", {}, "number"),
            (FLAGS == 1, "other", {}, "tensor"),
            (np.eye(2)[FLAGS[:, 0]], "binary", {}, "category"),
            (FLAGS, "binary", {"target_type": "raw"}, "tensor"),
        ],
    )
    def test_rows_of_flags_are_multi_label_where_release_1_refused_them(self, y, loss, given, kind):
        data = self.load(loss, given, y=y)
        assert data.schema.target.kind == kind
        assert kind != "multilabel" or targets(data).tolist() == y.tolist()
        assert any("target_type=multilabel" in note for note in data.notes) == (kind == "number")

    def test_several_arrays_are_named_in_a_list_and_found_for_each_split(self):
        arrays = {"size": X**2, "kind": np.array(list("ab"))[FLAGS[:, 0]], "tags": FLAGS}
        held_out = {f"{name}_test": array[:5] for name, array in (arrays | {"x": X}).items()}
        data = self.load(given={"target": list(arrays)}, **arrays, **held_out)
        expected = np.hstack([standardised(X**2), FLAGS[:, :1], FLAGS])
        assert targets(data) == pytest.approx(expected, abs=1e-5)
        assert data.test.rows[TARGET] == pytest.approx(expected[:5], abs=1e-5)

    def test_a_table_to_evaluate_has_a_column_for_each(self):
        data = self.load(given={"target": ["a", "b"]}, a=X**2, b=FLAGS[:, 0])
        options = parse_data({"kind": "arrays", "path": "a.npz", "target": ["a", "b"]})
        split = load_split(write("t.csv", b=FLAGS[:, 0], a=X**2), data.schema, options)
        assert split.rows[TARGET].tolist() == targets(data).tolist()

    def test_other_values_than_flags_are_refused(self):
        with pytest.raises(UsageError, match=r"row 0 of a.npz is \[2, 2, 2\]"):
            self.load(given={"target_type": "multilabel"}, y=FLAGS * 2)


EXAMPLES = {
    "floats": lambda row: (X[row], torch.tensor(FLAGS[row]).float()),
    "ints": lambda row: (X[row], FLAGS[row]),
    "list": lambda row: (X[row], FLAGS[row].tolist()),
    "late_numbers": lambda row: (X[row], torch.tensor([0.0, row // 20 * 7.0])),
    "soft": lambda row: (X[row], FLAGS[row] * 0.75),
    "gaps": lambda row: (X[row], {"a": X[row], "b": np.nan if row == 30 else 0.5}),
    "tuple": lambda row: (X[row], (X[row], "ab"[FLAGS[row, 0]])),
    "keys": lambda row: {
        "x": X[row],
        "target": 1.0,
        "size": X[row] ** 2,
        "kind": "ab"[FLAGS[row, 0]],
        "tags": FLAGS[row],
    },
    "nested": lambda row: (X[row], {"size": X[row] ** 2, "kind": "ab"[FLAGS[row, 0]], "tags": FLAGS[row].tolist()}),
}


def dataset(form):
    return [EXAMPLES[form](row) for row in range(ROWS)]


class TestDatasets:
    def load(self, form, loss="default", **given):
        return load(loss, train={"_target_": f"{__name__}.dataset", "form": form}, **given)

    @pytest.mark.parametrize("loss", ["default", "binary"])
    @pytest.mark.parametrize("form", ["floats", "ints", "list"])
    def test_rows_of_flags_are_multi_label(self, form, loss):
        data = self.load(form, loss, classes=NAMES)
        assert (data.schema.target.kind, data.schema.target.labels) == ("multilabel", tuple(NAMES))
        assert targets(data).tolist() == FLAGS.tolist()
        assert data.schema.target.raw_output == (loss == "binary" and form != "list")

    def test_they_stay_raw_for_a_loss_or_a_task_of_the_users(self):
        assert self.load("floats", "other").schema.target.kind == "tensor"
        assert self.load("floats", "other", target_type="multilabel").schema.target.kind == "multilabel"

    def test_soft_labels_are_multi_label_by_the_loss(self):
        assert targets(self.load("soft", "binary")).tolist() == (FLAGS * 0.75).tolist()

    def test_parts_without_names_are_refused_with_the_form_that_works(self):
        with pytest.raises(UsageError, match="Name its parts in a dict"):
            self.load("tuple")
        assert self.load("tuple", "other").schema.target.kind == "tensor"

    @pytest.mark.parametrize("source", ["dataset", "arrays"])
    def test_a_sampler_balances_by_one_of_the_targets(self, source, project):
        np.savez("a.npz", x=X, size=X**2, kind=FLAGS[:, 0])
        given = {"kind": "arrays", "path": "a.npz"}
        if source == "dataset":
            given = {"train": {"_target_": f"{__name__}.dataset", "form": "nested"}}
        weights = balancing_weights(
            ValueOptions(kind="balanced", column="kind"), load(target=["size", "kind"], **given)
        )
        assert weights.tolist() == [1 / 20] * ROWS

    def test_a_missing_number_is_refused(self):
        with pytest.raises(UsageError, match="'b' is NaN or infinite"):
            self.load("gaps")

    def test_numbers_that_begin_like_flags_are_numbers(self):
        assert self.load("late_numbers").schema.target.center == (0, 3.5)
        with pytest.raises(UsageError, match="a value from 0 to 1 for each label"):
            self.load("late_numbers", target_type="multilabel")

    @pytest.mark.parametrize(
        ("form", "target", "inputs"),
        [
            ("keys", ["size", "kind", "tags"], ["x", "target"]),
            ("nested", ["size", "kind", "tags"], ["input"]),
            ("nested", None, ["input"]),
        ],
    )
    def test_several_keys_are_joined_and_hidden_from_the_model(self, form, target, inputs):
        data = self.load(form, target=target)
        assert targets(data) == pytest.approx(np.hstack([standardised(X**2), FLAGS[:, :1], FLAGS]), abs=1e-5)
        assert [spec.key for spec in data.schema.inputs] == inputs
        assert set(data.example()) == {*inputs, data.schema.target.key}

    def test_a_missing_key_is_named(self):
        with pytest.raises(
            UsageError, match=r"data.target\[1\]: the examples have no key 'kinds'. Did you mean 'kind'"
        ):
            self.load("keys", target=["size", "kinds"])
