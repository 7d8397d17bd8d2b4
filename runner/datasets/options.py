"""The config group `data`, validated. It imports no heavy library, so that rerunning a finished run is quick."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, TypeAlias, get_args

from runner import imports, typed
from runner.datasets.readers.options import Encoding, ReadOptions
from runner.errors import UsageError, suggest
from runner.typed import Count, Fraction, Natural, Rule
from runner.urls import DOWNLOAD_IT, refuse_url

COLUMN_TYPES = ("number", "category", "boolean", "date", "text", "vector", "image", "raw", "multilabel")

ColumnName: TypeAlias = str | int
"""A name, or a position: 0 is the first column and -1 the last."""
Paths: TypeAlias = str | dict[str, str | None]
"""One validation set's path, or those of several by name."""
LossKind: TypeAlias = Literal["default", "binary", "number", "other"]
Side = Annotated[int, Rule("from 1 to 4096", lambda side: 1 <= side <= 4096)]
Size = Side | Annotated[list[Side], Rule("[height, width]", lambda sides: len(sides) == 2)]

FOLD_KEYS = ("data.split.folds", "data.split.fold")
"""No data option lists these, so that a run without folds stores a config that earlier releases can read."""


@dataclass(frozen=True, kw_only=True)
class FoldOptions:
    """Cross-validation: the rows outside the test split are cut into `folds` parts, and part `fold` validates."""

    folds: Annotated[int, Rule("at least 2", lambda folds: folds >= 2)] | None = None
    fold: Natural | None = None

    def __post_init__(self) -> None:
        if self.folds is None:
            if self.fold is not None:
                raise UsageError("data.split.fold: a fold of how many? Add data.split.folds=5, say.")
            return
        sweep = f"To train them all, sweep: -m data.split.folds={self.folds} 'data.split.fold=range({self.folds})'"
        if self.fold is None:
            raise UsageError(f"data.split.fold: say which fold validates, from 0 to {self.folds - 1}. {sweep}")
        if self.fold >= self.folds:
            raise UsageError(f"data.split.fold: must be from 0 to {self.folds - 1}, but is {self.fold}. {sweep}")

    def fold_range(self, count: int, unit: str) -> range:
        """This fold's part of `count` things in a row. `unit` names them."""
        assert self.folds is not None
        assert self.fold is not None
        self.check_enough(count, unit)
        return range(count * self.fold // self.folds, count * (self.fold + 1) // self.folds)

    def check_enough(self, count: int, unit: str) -> None:
        if self.folds and count < self.folds:
            raise UsageError(
                f"data.split.folds: {self.folds} folds need as many {unit} outside the test split, but there are "
                f"{count}. Use fewer folds, or a smaller data.split.test."
            )


@dataclass(frozen=True)
class SplitOptions(FoldOptions):
    val: Fraction = 0.15
    test: Fraction = 0.15
    seed: int = 0
    stratify: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.val + self.test >= 1:
            raise UsageError(f"data.split: val={self.val} and test={self.test} leave no rows for training.")


@dataclass(frozen=True)
class TableSplitOptions(SplitOptions):
    time: ColumnName | None = None
    group: ColumnName | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.time is not None and self.group is not None:
            raise UsageError("data.split: set time or group, not both.")
        if self.time is not None and self.folds:
            raise UsageError(
                "data.split.folds: a fold would train on rows later than those that it validates on, which "
                "data.split.time is there to prevent. Leave one of the two out."
            )


@dataclass(frozen=True)
class TextSplitOptions(FoldOptions):
    val: Fraction = 0.05
    test: Fraction = 0.05
    seed: int = 0  # has no effect on a split by position, but lets one override serve every source


@dataclass(frozen=True)
class AugmentOptions:
    crop: Natural = 0
    flip: bool = False


@dataclass(frozen=True)
class FieldOptions:
    column: ColumnName
    type: str


@dataclass(frozen=True)
class Relabel:
    old: str | int | float | bool
    new: str | int | float | bool


@dataclass(frozen=True, kw_only=True)
class _Options:
    loss_kind: LossKind = field(default="other", metadata={typed.NO_KEY: True})
    """What the built-in task's loss says about a target that could be read in two ways."""
    infers_output_size: bool = field(default=False, metadata={typed.NO_KEY: True})
    """Whether the model takes its output's size from the target, which then cannot be raw."""

    @property
    def keeps_flags_raw(self) -> bool:
        """Whether release 1 could train this loss and model on flags of no declared type, which it left raw."""
        return self.loss_kind == "binary" and not self.infers_output_size

    def paths(self) -> list[str]:
        """The files and folders that the data's fingerprint covers."""
        keys = [key for key in vars(self) if is_path_argument(key)]
        return [path for key in keys for path in _parts("val", getattr(self, key), f"data.{key}").values()]

    def held_out_paths(self, suffix: str = "path") -> dict[str, str]:
        """The paths of the splits that have their own, by part: `test`, and `val` or each `val/NAME`."""
        keys = {part: f"{part}_{suffix}" for part in ("val", "test")}
        found = (_parts(part, getattr(self, key), f"data.{key}") for part, key in keys.items())
        return {part: path for paths in found for part, path in paths.items() if path}

    def named_code(self) -> list[str]:
        """The dotted names of the user's code that loading this data runs."""
        return []


@dataclass(frozen=True, kw_only=True)
class DigitsOptions(_Options):
    kind: Literal["digits"] = "digits"
    split: SplitOptions = SplitOptions()
    augment: AugmentOptions = AugmentOptions()


@dataclass(frozen=True, kw_only=True)
class TableOptions(_Options):
    kind: Literal["table"] = "table"
    path: str
    target: ColumnName | list[ColumnName]
    val_path: Paths | None = None
    test_path: str | None = None
    ignore: list[ColumnName] = field(default_factory=list)
    fields: list[FieldOptions] = field(default_factory=list)
    relabel: list[Relabel] = field(default_factory=list)
    input_type: Literal["number"] | None = None
    target_type: Literal["number", "category", "multilabel"] | None = None
    size: Size | None = None
    split: TableSplitOptions = TableSplitOptions()
    read: ReadOptions = field(default_factory=ReadOptions)

    def __post_init__(self) -> None:
        for index, option in enumerate(self.fields):
            if option.type not in COLUMN_TYPES and "." not in option.type:
                hint = suggest(option.type, COLUMN_TYPES)
                raise UsageError(f"data.fields[{index}].type: there is no type {option.type!r}. {hint}")

    def named_code(self) -> list[str]:
        return [option.type for option in self.fields if "." in option.type]


@dataclass(frozen=True, kw_only=True)
class ImagesOptions(_Options):
    kind: Literal["images"] = "images"
    path: str
    val_path: Paths | None = None
    test_path: str | None = None
    size: Size | None = None
    split: SplitOptions = SplitOptions()
    augment: AugmentOptions = AugmentOptions()


@dataclass(frozen=True, kw_only=True)
class ArraysOptions(_Options):
    kind: Literal["arrays"] = "arrays"
    path: str
    input: str | None = None
    target: str | list[str] | None = None
    target_path: str | None = None
    val_path: Paths | None = None
    val_target_path: Paths | None = None
    test_path: str | None = None
    test_target_path: str | None = None
    input_type: Literal["vector", "image", "raw"] | None = None
    target_type: Literal["number", "category", "multilabel", "raw"] | None = None
    split: SplitOptions = SplitOptions()
    augment: AugmentOptions = AugmentOptions()


@dataclass(frozen=True, kw_only=True)
class TextOptions(_Options):
    kind: Literal["text"] = "text"
    path: str
    context: Count = 64
    encoding: Encoding | None = None
    split: TextSplitOptions = TextSplitOptions()


@dataclass(frozen=True, kw_only=True)
class CustomOptions(_Options):
    kind: Literal["custom"] = "custom"
    train: dict[str, Any]
    val: dict[str, Any] | None = None
    test: dict[str, Any] | None = None
    collate: dict[str, Any] | None = None
    target: str | list[str] | None = None
    target_type: Literal["number", "category", "multilabel", "raw"] | None = None
    classes: Count | list[str | int] | None = None
    split: SplitOptions = SplitOptions()

    def __post_init__(self) -> None:
        for part, node in (self.datasets() | {"collate": self.collate}).items():
            if node is not None and (not isinstance(node, Mapping) or "_target_" not in node):
                raise UsageError(f"{config_key(part)}: needs a _target_, the dotted name of a class or a function.")

    def datasets(self) -> dict[str, Any]:
        """The `_target_` nodes by part: `train`, `test`, and `val` or each `val/NAME`."""
        val, test = self.val, {} if self.test is None else {"test": self.test}
        is_named = val and "_target_" not in val and all(isinstance(node, Mapping | None) for node in val.values())
        sets = _parts("val", val, "data.val") if is_named or val is None else {"val": val}
        return {"train": self.train, **sets, **test}

    def paths(self) -> list[str]:
        """The datasets' `path` and `*_path` arguments that exist on disk. Others may be names, as on a model hub."""
        return list(dict.fromkeys(existing_paths([self.train, self.val, self.test])))

    def named_code(self) -> list[str]:
        return list(imports.named_code([self.train, self.val, self.test, self.collate]))


def _parts(split: str, given: Any, where: str) -> dict[str, Any]:
    """Named sets are sorted, since a run's id does not see their order. One that is null is left out."""
    if not isinstance(given, Mapping):
        return {} if given is None else {split: given}
    for name in given:
        if not re.fullmatch(r"[\w-]+", name):
            raise UsageError(f"{where}: {name!r} becomes part of metrics' names, so use only letters, digits, _ and -.")
    return {f"{split}/{name}": given[name] for name in sorted(given) if given[name] is not None}


def target_keys(target: ColumnName | Sequence[ColumnName] | None) -> dict[str, Any]:
    """The one target or each of several, by its config key."""
    if not isinstance(target, list):
        return {"data.target": target}
    return {f"data.target[{index}]": name for index, name in enumerate(target)}


def config_key(part: str, suffix: str = "") -> str:
    """The key that gives a part, such as data.val_path.news for `val/news`."""
    split, _, name = part.partition("/")
    return ".".join(filter(None, ["data", f"{split}_{suffix}" if suffix else split, name]))


def is_path_argument(key: str) -> bool:
    return key == "path" or key.endswith("_path")


def text_arguments(node: Any, key: str = "") -> Iterator[tuple[str, str]]:
    """The name and the value of each argument that is text, at any depth. A list is given once for each item."""
    if isinstance(node, Mapping | list):
        for name, item in node.items() if isinstance(node, Mapping) else ((key, item) for item in node):
            yield from text_arguments(item, str(name))
    elif isinstance(node, str):
        yield key, node


def path_arguments(node: Any) -> Iterator[tuple[str, str]]:
    return ((key, value) for key, value in text_arguments(node) if is_path_argument(key))


def existing_paths(node: Any) -> list[str]:
    return [path for _, path in path_arguments(node) if os.path.exists(os.path.expanduser(path))]


DataOptions: TypeAlias = DigitsOptions | TableOptions | ImagesOptions | ArraysOptions | TextOptions | CustomOptions

_KINDS: dict[str, type[DataOptions]] = {options.kind: options for options in get_args(DataOptions)}


def parse_data(raw: Any) -> DataOptions:
    """Validate the `data` group. Without a `kind` it is a table, or custom if it names a dataset."""
    if not isinstance(raw, Mapping):
        raise UsageError(f"data: expected a mapping, but got {raw!r}. Choose a source with, say, data=table.")
    if "_target_" in raw:
        raise UsageError("data._target_: a dataset of your own goes in data.train._target_, with data=custom.")
    if raw.get("kind") == "digits" and "path" in raw:
        raise UsageError(
            "data.path: the default, data=digits, reads no file. Choose data=table, images, arrays or text; "
            "in an experiment file, with `defaults: [override /data: table]`."
        )
    kind = raw.get("kind", "custom" if "train" in raw else "table")
    if not isinstance(kind, str) or kind not in _KINDS:
        raise UsageError(f"data.kind: there is no kind {kind!r}. {suggest(kind, _KINDS)}")
    for key, value in raw.items() if kind != "custom" else ():  # A dataset of the user's may well read a URL.
        if is_path_argument(str(key)):
            for path in value.values() if isinstance(value, Mapping) else [value]:
                refuse_url(path, f"data.{key}", DOWNLOAD_IT)
    if isinstance(target := raw.get("target"), list):
        if not target:
            raise UsageError("data.target: the list is empty. Name what to predict, as in data.target=[a,b].")
        if repeated := [name for name, count in Counter(map(str, target)).items() if count > 1]:
            raise UsageError(f"data.target: {repeated[0]!r} is listed twice.")
        if len(target) > 1 and raw.get("target_type") == "raw":
            raise UsageError("data.target_type: only a single target can be raw. Leave this out, or name one target.")
    return typed.parse(_KINDS[kind], raw, "data")
