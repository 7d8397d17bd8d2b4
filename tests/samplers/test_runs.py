"""Samplers as a config chooses them."""

import itertools
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest

import runner
from runner.cli.composing import Composer
from runner.cli.inspection import dry_run
from runner.data.schema import Schema
from runner.datasets import custom, splits
from runner.datasets.registry import load_data
from runner.rundir.identity import run_id
from runner.rundir.json_files import read_json
from runner.samplers.options import BucketOptions
from runner.samplers.values import row_lengths
from tests.editing import forget_imports
from tests.runs import assert_same_run, directory

CODE = """
import itertools, os, random
import torch
from torch import nn

class Sentences:
    '''One row in ten is of class 1.'''
    def __init__(self, count=100):
        self.count = count
    def __len__(self):
        return self.count
    def __getitem__(self, row):
        length = 1 + row * 7 % 12
        ids = torch.randint(1, 9, [length])
        return {"uid": f"sentence-number-{row:09}", "row": row, "ids": ids, "label": int(row % 10 == 0), "w": row % 3}

class Listed(Sentences):
    def __init__(self, targets="right"):
        super().__init__()
        self.weights = [float(row < 5) for row in range(100)]
        self.targets = [int(row % 10 == 0) if targets == "right" else row % 2 for row in range(100)]

class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return (Sentences()[row] for row in range(100))
    def state_dict(self): return {}
    def load_state_dict(self, state): pass

def pad(examples):
    batch = {key: torch.tensor([example[key] for example in examples]) for key in ("row", "label")}
    return batch | {"ids": nn.utils.rnn.pad_sequence([example["ids"] for example in examples], batch_first=True)}

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.bag, self.drop = nn.EmbeddingBag(9, 2, padding_idx=0), nn.Dropout(0.2)
    def forward(self, ids):
        return self.drop(self.bag(ids))

def even(example): return example["row"] % 2 == 0
def below(example, limit): return example["row"] < limit
def negative(example): return -example["row"]
def dear(row): return row["price"] > 25 and row["w"] > 0

def half(dataset): return random.sample(range(len(dataset)), len(dataset) // 2)
def growing(epoch): return [[row, row + 1] for row in range([3, 5, 2][epoch])]
def by_targets(dataset): return [row for row, target in enumerate(dataset.targets) if target]
def shifted(dataset): return torch.arange(len(dataset)).roll(int(os.environ["SHIFT"]))
def given(rows): return rows
def endless(): return itertools.repeat([0] * 1000)

class Stateful(torch.utils.data.Sampler):
    def __init__(self, data_source):
        self.rows, self.calls = len(data_source), 0
    def set_epoch(self, epoch):
        self.epoch = epoch
    def __iter__(self):
        self.calls += 1
        return iter(torch.arange(self.rows).roll(self.epoch + 10 * self.calls))
"""
OWN = [
    *("data=custom", "data.train._target_=own.Sentences", "+data.collate._target_=own.pad"),
    *("model._target_=own.Net", "train.batch_size=10", "train.epochs=3", "run.workers=0"),
]
WHOLE = [*OWN, "data.split.val=0", "data.split.test=0"]
TABLE = ["data=table", "data.path=shop.csv", "data.target=price", "data.ignore=[w]", "model.width=4"]
TABLE += ["data.split.val=0", "data.split.test=0"]


@pytest.fixture(autouse=True)
def _project(project):
    (project / "own.py").write_text(CODE)
    rows = [
        f"{row},5;{'north' if row % 8 else 'south'};{row * 7 % 40},25;{'0,5' * (row < 10) or 0}" for row in range(40)
    ]
    (project / "shop.csv").write_text("\n".join(["size;region;price;w", "1;north;;9", *rows]))


def epochs(*overrides, count=1):
    """The batches of each epoch, as row numbers."""
    loader = dry_run(Composer().job(overrides).with_code()).loader
    blocks = [next(loader.sampler.blocks(epoch, 0, loader.steps_per_epoch)) for epoch in range(count)]
    return [[block.rows[start:end].tolist() for start, end in block.bounds()] for block in blocks]


def drawn(*overrides, count=1):
    return [row for batch in itertools.chain(*epochs(*overrides, count=count)) for row in batch]


@pytest.mark.parametrize(
    "sampler",
    [
        ["sampler=balanced"],
        ["sampler=weighted", "sampler.column=w"],
        ["sampler=bucket"],
        ["sampler=bucket", "sampler.max_tokens=40", "train.accumulate=2"],
        ["sampler=large"],
        ["sampler._target_=own.half"],
        ["sampler=custom", "sampler._target_=torch.utils.data.RandomSampler"],
    ],
    ids=" ".join,
)
def test_a_run_resumes_to_the_bit(sampler):
    unbroken = runner.run([*OWN, *sampler, "run.root=a"])
    for step in (2, unbroken["step"] // 3, unbroken["step"] // 3 + 1):
        assert runner.run([*OWN, *sampler, "run.root=b", f"run.pause_at={step}"])["status"] == "paused"
    assert_same_run(unbroken, runner.run([*OWN, *sampler, "run.root=b"]))


def test_shuffle_has_the_id_of_a_config_without_a_sampler():
    lines = [[], ["sampler=shuffle"], ["sampler=null"], ["sampler=large"], ["+sampler=large"]]
    plain, shuffle, null, large, added = (run_id(Composer().job(line).raw) for line in lines)
    assert plain == shuffle == null != large == added


@pytest.mark.parametrize("entry", ["override /sampler", "/sampler"])
def test_an_experiment_chooses_one(project, entry):
    (project / "conf/experiment").mkdir(parents=True)
    text = f"# @package _global_\ndefaults:\n  - {entry}: bucket\nsampler: {{max_tokens: 99}}\n"
    (project / "conf/experiment/mine.yaml").write_text(text)
    assert Composer().job(["experiment=mine"]).config.sampler.max_tokens == 99
    assert Composer().job(["experiment=mine", "sampler.max_tokens=7"]).config.sampler.max_tokens == 7


def test_a_users_own_group_of_that_name_still_works(project):
    (project / "conf/sampler").mkdir(parents=True)
    (project / "conf/sampler/mine.yaml").write_text("# @package _global_\nseed: 7\n")
    assert Composer().job(["+sampler=mine"]).raw == Composer().job(["seed=7"]).raw


def test_a_sweep_compares_samplers_and_a_stored_config_runs_again(cli, project):
    done = cli("-m", "sampler=shuffle,balanced", "train.max_steps=2", "model.width=4")
    assert done.status == 0
    assert "balanced" in done.out
    for run in project.glob("outputs/digits-*"):
        assert cli("--config-path", run, "--config-name", "config").status == 0
    assert len(list(project.glob("outputs/digits-*"))) == 2


def test_an_edit_of_the_samplers_code_is_noticed(project, cli):
    (project / "order.py").write_text("def rows(): return range(64)")
    command = ["sampler._target_=order.rows", "train.epochs=1", "model.width=4"]
    assert cli(*command).status == 0
    (project / "order.py").write_text("def rows(): return range(1, 65)")
    forget_imports()
    assert "order.py" in (again := cli(*command)).err
    assert again.status == 2


@pytest.mark.parametrize(
    "data", [[], ["data.train._target_=own.Listed"], ["data.train._target_=own.Listed", "+data.train.targets=other"]]
)
def test_balanced_draws_a_rare_class_as_often_as_a_common_one(data):
    rows = drawn(*WHOLE, *data, "sampler=balanced", count=10)
    assert 470 < sum(row % 10 == 0 for row in rows) < 530
    assert len(set(rows)) == 100


def test_balanced_goes_by_a_tables_target_or_by_any_of_its_columns():
    assert 380 < sum(row % 8 == 0 for row in drawn(*TABLE, "sampler=balanced", "sampler.column=region", count=20)) < 420
    rows = drawn(*TABLE, "data.target=region", "data.ignore=[w,price]", "sampler=balanced", count=20)
    assert 390 < sum(row % 8 == 1 for row in rows) < 430  # The row without a price counts here.


def test_weights_come_from_a_key_a_list_or_a_function():
    weighted = [*WHOLE, "sampler=weighted"]
    counts = Counter(drawn(*weighted, "sampler.column=w"))
    assert all(abs(counts[row] - row % 3 * 100 / 99) < 1 for row in range(100))
    listed = drawn(*weighted, "data.train._target_=own.Listed", "sampler.column=weights")
    assert Counter(listed) == dict.fromkeys(range(5), 20)
    assert Counter(drawn(*weighted, "sampler.function=own.even")) == dict.fromkeys(range(0, 100, 2), 2)
    assert set(drawn(*weighted, "sampler.function._target_=own.below", "sampler.function.limit=4")) == {0, 1, 2, 3}


def test_a_datasets_list_of_weights_follows_its_rows_through_the_split():
    job = Composer().job([*OWN, "data.train._target_=own.Listed", "sampler=weighted", "sampler.column=weights"])
    batches = dry_run(job.with_code()).loader.starting_at(0, 7)
    assert {row for batch in batches for row in batch["row"].tolist()} <= set(range(5))


def test_a_tables_cells_are_read_as_training_reads_them():
    """The file has decimal commas, an ignored column of weights, and a first row that is dropped."""
    assert Counter(drawn(*TABLE, "sampler=weighted", "sampler.column=w")) == dict.fromkeys(range(10), 4)
    assert set(drawn(*TABLE, "sampler=weighted", "sampler.function=own.dear")) == {4, 5}


def test_buckets_go_by_the_tokens_and_not_by_a_longer_name():
    (batches,) = epochs(*WHOLE, "sampler=bucket")
    assert max(np.ptp([row * 7 % 12 for row in batch]) for batch in batches) <= 2
    assert epochs(*WHOLE, "sampler=bucket", "sampler.column=ids") == [batches]


def test_bucketing_that_saves_nothing_says_so(cli):
    assert "saves no work" in cli("inspect", "sampler=bucket").err
    assert "every row has the length 25" in cli("inspect", *OWN, "sampler=bucket", "sampler.column=uid").err
    assert "of up to 40 tokens" in cli("inspect", *OWN, "sampler=bucket", "sampler.max_tokens=40").out


def test_a_torch_sampler_is_told_the_epoch_and_keeps_no_state():
    assert [batches[0][0] for batches in epochs(*WHOLE, "sampler._target_=own.Stateful", count=3)] == [90, 89, 88]


def test_a_sampler_of_built_in_data_is_given_its_rows():
    assert sorted(drawn(*TABLE, "sampler._target_=torch.utils.data.RandomSampler")) == list(range(40))
    assert len(drawn("sampler._target_=torch.utils.data.RandomSampler")) == 1258


def test_a_batch_sampler_wraps_another():
    wrapped = ["sampler._target_=torch.utils.data.BatchSampler", "sampler.drop_last=true"]
    (batches,) = epochs(*WHOLE, *wrapped, "sampler.sampler._target_=own.Stateful", "train.batch_size=30")
    assert [batch[0] for batch in batches] == [90, 20, 50]


def test_a_sampler_finds_the_targets_of_the_training_rows():
    job = Composer().job([*OWN, "data.train._target_=own.Listed", "sampler._target_=own.by_targets"])
    (batch,) = dry_run(job.with_code()).loader
    assert batch["label"].tolist() == [1] * len(batch["label"]) != []


def test_a_resume_says_when_the_order_is_not_the_one_it_was(cli, monkeypatch):
    for step, shift, differs in [(2, 0, False), (3, 0, False), (4, 1, True)]:
        monkeypatch.setenv("SHIFT", str(shift))
        done = cli(*OWN, "sampler._target_=own.shifted", f"run.pause_at={step}")
        assert ("does not draw the order" in done.err, done.status) == (differs, 0)


def test_a_branch_under_another_budget_of_tokens_says_that_rows_shift(cli):
    command = [*OWN, "sampler=bucket", "train.max_steps=9"]
    source = runner.run([*command, "sampler.max_tokens=40", "run.pause_at=4"])["dir"]
    branch = [*command, f"init.source={source}", "init.parts=all", "init.weights=last"]
    for tokens, warns in [(40, False), (80, True)]:
        done = cli(*branch, f"sampler.max_tokens={tokens}")
        assert ("may repeat or skip rows" in done.err, done.status) == (warns, 0)


def test_a_budget_of_tokens_frees_accumulation_from_the_batch_size():
    assert Composer().job(["sampler=bucket", "sampler.max_tokens=9999", "train.accumulate=64"]).config.train.accumulate


def test_balancing_by_a_value_that_no_rows_share_says_so(cli):
    assert "little to balance" in cli("inspect", *TABLE, "sampler=balanced", "sampler.column=price").err
    assert "little to balance" not in cli("inspect", *TABLE, "sampler=balanced", "sampler.column=region").err


@pytest.mark.parametrize(
    "example",
    [
        [np.ones(7), 1],
        ([1] * 7, 1),
        [1] * 7,
        ["a word"] * 7,
        {"ids": np.ones([1, 7]), "label": np.ones([1, 1])},
        {"frames": np.ones([7, 80])},
        {"characters": [[1] * 20] * 7},
        ["7 signs", 1],
    ],
)
def test_an_examples_length_is_that_of_its_sequence(example):
    data = SimpleNamespace(read_table_rows=None, train=SimpleNamespace(rows=[example]))
    assert row_lengths(BucketOptions("bucket"), data, None).tolist() == [7]


def test_the_first_epoch_sets_the_length_of_all(caplog):
    first = [[0, 1], [1, 2], [2, 3]]
    assert epochs(*WHOLE, "sampler._target_=own.growing", count=3) == [first, first, [[0, 1], [1, 2], [0, 1]]]
    assert caplog.text.count("5 batches in epoch 1, but 3 in epoch 0") == 1


GIVEN = [*OWN, "sampler._target_=own.given"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["sampler=balance"], "Did you mean 'balanced'"),
        (["sampler=bucket", "sampler.max_token=9"], "Did you mean 'max_tokens'"),
        (["sampler.column=w"], "choose one of"),
        (["sampler=weighted"], "needs each row's weight"),
        (["sampler=custom"], "sampler._target_: this key needs a value"),
        ([*TABLE, "sampler=balanced"], "the target is not a class"),
        ([*TABLE, "sampler=weighted", "sampler.column=sise"], "Did you mean 'size'"),
        ([*TABLE, "sampler=weighted", "sampler.column=region"], "shop.csv, line 3, column 'region'"),
        ([*OWN, "sampler=weighted", "sampler.column=weight"], "has no key 'weight'"),
        ([*OWN, "sampler=weighted", "sampler.column=uid"], "but a weight is a number"),
        ([*WHOLE, "sampler=weighted", "sampler.function=own.negative"], "example 1 of data.train gives -1"),
        ([*OWN, "sampler=weighted", "sampler.function={_target_:own.below,limit:0}"], "has the weight 0"),
        ([*OWN, "sampler=balanced", "sampler.column=ids"], "a class is a single value"),
        ([*OWN, "sampler=bucket", "sampler.max_tokens=11"], "has the length 12"),
        (["model.batch_norm=true", "sampler._target_=own.given", "sampler.rows=[[0,1],[2]]"], "normalise a single row"),
        ([*OWN, "data.train._target_=own.Stream", "sampler=large"], "is a stream"),
        ([*GIVEN, "sampler.rows=[0,70]"], "gives row 70 in epoch 0, but the training rows are numbered from 0 to 69"),
        ([*GIVEN, "sampler.rows=[0.5]"], "neither a row number nor a list"),
        ([*GIVEN, "sampler.rows=[]"], "gives no rows"),
        ([*GIVEN, "sampler.rows=[[1],[]]"], "an empty batch"),
        ([*GIVEN, "sampler.rows=[[1],2]"], "Give only one kind"),
        ([*GIVEN, "sampler.rows=3"], "to iterate over"),
        ([*OWN, "sampler._target_=own.endless"], "must stop after one epoch"),
        ([*GIVEN, "sampler.rows=[true,false]"], "gives a mask"),
        (["sampler._target_=torch.utils.data.DistributedSampler"], "drop the DistributedSampler"),
        (["sampler=bucket", "sampler._target_=torch.utils.data.RandomSampler"], "Add sampler=custom"),
        (["sampler=large", "sampler.max_tokens=9"], "add '~sampler.max_tokens'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_is_named_and_leaves_no_run(cli, project, overrides, message):
    done = cli(*overrides)
    assert message in done.err
    assert done.status == 2
    assert not list(project.glob("outputs/*-*"))


def test_a_billion_rows_train_resume_and_keep_their_split(cli):
    large = [*OWN, "+data.train.count=1000000000", "sampler=large", "train.max_steps=4"]
    large += ["data.split.val=2e-8", "data.split.test=3e-8"]
    unbroken = runner.run([*large, "run.root=a"])
    assert "The classes are those of 2,000 random examples" in cli(*large, "run.pause_at=2").err
    assert_same_run(unbroken, runner.run(large))
    assert unbroken["rows"] == {"train": 999_999_950, "val": 20, "test": 30}
    assert f"{unbroken['metrics']['test/loss']:.4f}" in cli("evaluate", unbroken["dir"]).out
    assert read_json(directory(unbroken) / "model.json")["schema"]["reading"] == {"permuted_split": True}


def test_a_split_by_permutation_has_every_row_once_and_is_inherited(monkeypatch):
    options = Composer().job(OWN).config.data
    usual = load_data(options)
    assert load_data(options, sampler="large").val.rows.indices == usual.val.rows.indices
    monkeypatch.setattr(custom, "MAX_LISTED_ROWS", 50)
    data = load_data(options, sampler="large")
    parts = [list(split.rows.indices) for split in (data.train, data.val, data.test)]
    assert [len(part) for part in parts] == [70, 15, 15]
    assert sorted(itertools.chain(*parts)) == list(range(100))
    stored = Schema.from_dict(data.schema.to_dict())
    assert list(load_data(options, stored).val.rows.indices) == parts[1]
    assert list(load_data(options, inherit=stored).val.rows.indices) == parts[1]
    assert "in another way" in load_data(options, inherit=usual.schema, sampler="large").warnings[0]


@pytest.mark.parametrize("data", [[], OWN])
def test_a_large_dataset_under_shuffle_gets_a_hint(cli, monkeypatch, data):
    assert "sampler=large" not in cli("inspect", *data).err
    monkeypatch.setattr(splits, "HINT_ROWS", 50)
    assert cli("inspect", *data).err.count("sampler=large") == 1
    for sampler in ("sampler=large", "sampler=balanced"):
        assert "sampler=large" not in cli("inspect", *data, sampler).err
