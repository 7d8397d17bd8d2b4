"""What does and does not change the hash of a passed object."""

import collections
import dataclasses
import enum
import functools
import random
import re
import shutil
import sqlite3
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader, IterableDataset, Subset, TensorDataset

import runner
from runner.errors import UsageError
from runner.objects import content
from runner.objects.passed import PassedDataset, PassedModule

Pair = collections.namedtuple("Pair", "x y")
Mode = enum.Enum("Mode", "A B")


@dataclasses.dataclass(slots=True)
class Slotted:
    size: int


class Holder:
    def __init__(self, **attributes):
        vars(self).update(attributes)

    def __len__(self):
        return 2

    def __getitem__(self, row):
        return self.read(self, row) if hasattr(self, "read") else (torch.zeros(2), row)


class Stream(IterableDataset):
    def __iter__(self):
        return iter(())


def dataset_hash(dataset):
    return PassedDataset(dataset, "train").node["hash"]


def scaling(factor):
    return lambda x: x * factor


def local_class(factor):
    class Scale:
        def __call__(self, x):
            return x * factor

    return Scale()


def values():
    """Each differs from all the others."""
    return [
        *(None, 0, 1, 1.0, True, "1", b"1", [1], (1,), {1}, {2}, {1: 2}, {2: 1}, [[1], 2], [1, [2]], range(2)),
        *(Pair(1, 2), Pair(1, 3), Mode.A, Mode.B, Slotted(1), Slotted(2), re.compile("a"), re.compile("b")),
        *(collections.OrderedDict(a=1), collections.defaultdict(list, a=1), collections.deque([1]), Path("a/b")),
        *(torch.zeros(2, 3), torch.zeros(3, 2), torch.ones(2, 3), torch.zeros(2, 3, dtype=torch.bfloat16)),
        *(torch.tensor(1), torch.tensor(True), torch.zeros(0), torch.eye(2).to_sparse(), torch.ones(2, 2).to_sparse()),
        *(np.zeros(2), np.ones(2), np.zeros(2, int), np.array(["a"]), np.array(["b"]), np.array([[1], 2], object)),
        *(np.float32(1), np.float32(2), np.ma.array([1, 2], mask=[0, 1]), np.ma.array([1, 2], mask=[1, 0])),
        *(random.Random(0), random.Random(1), np.random.default_rng(0), np.random.default_rng(1)),
        *(torch.Generator().manual_seed(0), torch.Generator().manual_seed(1), threading.Lock(), np, torch),
        *(torch.relu, torch.tanh, nn.functional.relu, np.sin, np.cos, len, torch.float16, nn.ReLU, nn.ReLU()),
        *(lambda x: x, lambda x: -x, lambda x, shift=1: x + shift, scaling(2), scaling(3), scaling, dataset_hash),
        *(local_class(2), local_class(3), functools.partial(scaling, 2), functools.partial(scaling, 3)),
        *(Holder(_private=1), Holder(_private=2), Holder(a=1).__len__, Holder(a=2).__len__),
    ]


def test_equal_values_have_one_hash_and_all_others_their_own(project):
    first, again = ([dataset_hash(Holder(value=value)) for value in values()] for _ in range(2))
    assert first == again
    assert [value for value, found in zip(values(), first, strict=True) if first.count(found) > 1] == []


def test_the_hashes_are_the_same_on_every_python(project):
    layer = nn.Linear(2, 2)
    layer.load_state_dict({"weight": torch.eye(2), "bias": torch.ones(2)})
    node = PassedModule(nn.Sequential(layer, nn.Dropout(0.5))).node
    assert (node["_target_"], node["hash"], node["weights"]) == (
        "runner.objects.registry.lookup",
        "bdaf449eccac0853",
        "9c334ad8a46185c6",
    )
    example = {"x": np.arange(3.0), "path": Path("a"), "words": {"b", "c"}, "f": lambda x: [y + 1 for y in x]}
    assert dataset_hash([example, Subset(TensorDataset(torch.arange(3)), [1]), random.Random(0)]) == "9401e1cfae491d8a"


def test_the_hashes_of_runners_own_objects_stay_what_stored_runs_have(project):
    def held(value):
        module = nn.Linear(1, 1)
        module.held = value
        return PassedModule(module).node["hash"]

    loaders = [runner.Loader({"x": torch.arange(8.0)}, 2, shuffle=shuffle) for shuffle in (True, False)]
    assert list(map(held, loaders)) == ["096584a96d8be7df", "ab23fb2c753517dc"]
    fixtures = Path(__file__).parents[1] / "fixtures"
    teachers = [runner.load(fixtures / name / "export.safetensors").model for name in ("format-1", "format-4")]
    assert list(map(held, teachers)) == ["15270c156a2cbbee", "a08d01ce42f76dbb"]
    shutil.copy(fixtures / "format-1" / "export.safetensors", "teacher.safetensors")
    assert held(runner.load("teacher.safetensors")) == "1f4533894f6ae3cb"


def test_an_array_counts_by_its_values_wherever_and_however_they_lie(project, monkeypatch):
    array = np.arange(600.0).reshape(30, 20)
    np.save("a.npy", array)
    whole = dataset_hash(Holder(x=array, y=torch.tensor(array)))
    monkeypatch.setattr(content, "_CHUNK_BYTES", 500)
    mapped, strided = np.load("a.npy", mmap_mode="r+"), torch.tensor(array.T.copy()).T
    assert dataset_hash(Holder(x=mapped, y=strided)) == whole
    assert PassedDataset(Holder(x=mapped), "train").copy().x is mapped
    mapped[-1, -1] = 0
    assert dataset_hash(Holder(x=mapped, y=strided)) != whole


@pytest.mark.parametrize(
    "attributes",
    [
        {"paths": ["data/0.txt", "data/1.txt"]},
        {"samples": [(Path("data/1.txt"), "cat")]},
        {"names": np.array(["data/1.txt"] + [f"data/{row}.txt" for row in range(2, 300)])},
        {"root": "data"},
        {"root": ".", "read": lambda self, row: Path(self.root, f"data/{row}.txt").read_text()},
    ],
    ids=["list", "tuples", "many", "folder", "project"],
)
def test_the_files_that_a_dataset_names_count_and_others_do_not(project, attributes):
    Path("data").mkdir()
    for row in range(300):
        Path(f"data/{row}.txt").write_text("old")
    dataset = Holder(**attributes, cache_dir="cache", words=[".", "/", "a"], texts=["notes", *map(str, range(200))])
    before = dataset_hash(dataset)
    Path("notes").write_text("unrelated")
    Path("cache").mkdir()
    assert dataset_hash(dataset) == before
    Path("data/1.txt").write_text("new")
    assert dataset_hash(dataset) != before


def test_paths_that_are_overlooked_among_other_strings_get_a_warning(project, caplog):
    Path("data").mkdir()
    rows = [(f"patient {row}", f"data/{row}.txt") for row in range(200)]
    for _, path in rows:
        Path(path).touch()
    dataset_hash(Holder(rows=rows, root="data"))
    dataset_hash(Holder(ids=[name for name, _ in rows], paths=[path for _, path in rows]))
    assert not caplog.text
    dataset_hash(Holder(rows=rows))
    assert "Holder.rows has paths among other strings" in caplog.text


def test_a_dataset_with_a_connection_counts_by_its_examples(project):
    database = sqlite3.connect(":memory:")
    database.execute("create table t as select 1 as x")
    dataset = Holder(database=database, read=lambda self, row: self.database.execute("select x from t").fetchone())
    before = dataset_hash(dataset)
    assert dataset_hash(dataset) == before
    database.execute("update t set x = 2")
    assert dataset_hash(dataset) != before
    stream = Stream()
    stream.database = database
    with pytest.raises(UsageError, match=r"train=: Stream\.database holds a Connection.* Open it in __iter__"):
        dataset_hash(stream)
    database.close()


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(2, 2), nn.Dropout(0.1), nn.BatchNorm1d(2), nn.Linear(2, 2), nn.LSTM(2, 2))


@pytest.mark.parametrize(
    "change",
    [
        lambda net: net[0].bias.data.add_(1e-6),
        lambda net: setattr(net[1], "p", 0.2),
        lambda net: net[0].requires_grad_(False),
        lambda net: net[2].running_mean.add_(1),
        lambda net: net.insert(1, nn.ReLU()),
        lambda net: net.double(),
        lambda net: net.register_buffer("scale", torch.ones(1), persistent=False),
        lambda net: net[0].register_forward_hook(lambda module, args, output: output * 2),
        lambda net: net[0].weight.register_hook(lambda grad: grad * 0),
        lambda net: nn.utils.parametrizations.weight_norm(net[0]),
    ],
)
def test_a_change_to_a_module_changes_its_hash_in_the_same_way_each_time(change):
    one, other = network(), network()
    change(one), change(other)
    assert PassedModule(one).node == PassedModule(other).node != PassedModule(network()).node
    assert PassedModule(PassedModule(one).copy()).node == PassedModule(one).node


def test_tying_equal_weights_counts():
    tied, untied = network(), network()
    tied[3].weight, untied[3].weight = tied[0].weight, nn.Parameter(untied[0].weight.detach().clone())
    assert PassedModule(tied).node != PassedModule(untied).node


def test_using_a_module_is_no_change_but_the_mode_of_a_frozen_layer_is():
    net = network()
    before = PassedModule(net).node
    net.eval()(torch.ones(2, 2))[0].sum().backward()
    assert PassedModule(net).node == before
    net[2].requires_grad_(False)
    assert PassedModule(net).node != PassedModule(net.train()).node


class Closing(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = layer = nn.Linear(2, 2)
        inner = layer.forward
        self.steps = [lambda x: self.layer(x), lambda x, layer=layer: layer(x)]
        self.last = lambda x: inner(x)
        self.kept = layer(torch.ones(2))
        layer.weight.no_decay = True

    def forward(self, x):
        return self.last(sum(step(x) for step in self.steps))


def test_the_closures_in_a_copy_use_the_copys_layers():
    module = Closing()
    copied = PassedModule(module).copy()
    copied(torch.ones(2)).sum().backward()
    assert module.layer.weight.grad is None
    assert copied.layer.weight.grad is not None
    assert copied.layer.weight.no_decay


def test_a_module_whose_copy_would_train_the_original_is_refused():
    module = nn.Linear(2, 2)
    hidden = [module.weight]
    module.extra = functools.cache(lambda: hidden[0])
    with pytest.raises(UsageError, match="copy still refers to the original's weight"):
        PassedModule(module).copy()


def test_small_arrays_are_copied_and_large_ones_shared(project):
    dataset = ConcatDataset([Holder(order=np.arange(3), x=torch.zeros(2**24 + 1))])
    (copied,) = PassedDataset(dataset, "train").copy().datasets
    assert copied.x is dataset.datasets[0].x
    assert copied.order is not dataset.datasets[0].order


@pytest.mark.parametrize(
    ("value", "advice"),
    [
        (DataLoader([1]), "a DataLoader. Pass its `dataset`"),
        (Holder, "the class Holder. Pass an instance"),
        ("a.csv", "data=table"),
        ((torch.zeros(3, 2), torch.zeros(3)), "TensorDataset"),
        ({"x": torch.zeros(3)}, "TensorDataset"),
        (zip([1], [2], strict=True), "Make a list"),
        (3, "__len__ and __getitem__"),
    ],
)
def test_what_is_no_dataset_is_refused(value, advice):
    with pytest.raises(UsageError, match=f"^train=: expected a dataset.*{advice}"):
        PassedDataset(value, "train")


@pytest.mark.parametrize(
    ("value", "advice"),
    [
        (nn.Linear, "Pass an instance"),
        ("mlp", "'model=mlp' among the overrides"),
        (nn.DataParallel(nn.ReLU()), "Pass its `module`"),
        (nn.Linear(2, 2, device="meta"), "meta device"),
    ],
)
def test_what_is_no_trainable_module_is_refused(value, advice):
    with pytest.raises(UsageError, match=advice):
        PassedModule(value)


def test_files_that_a_pattern_names_count_through_the_examples(project):
    def read(dataset, row):
        return next(Path().glob(dataset.pattern)).read_text(), row

    nodes = []
    for text in "old", "new", "new":
        Path("a.txt").write_text(text)
        nodes.append(PassedDataset(Holder(pattern="*.txt", read=read), "train").node)
    assert nodes[0] != nodes[1] == nodes[2]


def test_using_a_tokenizer_does_not_change_its_dataset():
    from transformers import AutoTokenizer

    def read(dataset, row):
        return dataset.tokenizer("good day", padding="max_length", truncation=True, max_length=8)["input_ids"], row

    dataset = Holder(tokenizer=AutoTokenizer.from_pretrained("sentence-transformers/all-MiniLM-L6-v2"), read=read)
    before = PassedDataset(dataset, "train").node
    dataset[0]
    assert PassedDataset(dataset, "train").node == before


def test_a_list_of_datasets_is_refused_with_the_way_to_name_them():
    with pytest.raises(UsageError, match="mapping of names"):
        PassedDataset([TensorDataset(torch.zeros(3))] * 2, "val")
