"""Finding the tokenizer, or the processor of images or sound, that a model was trained with."""

import contextlib
import copy
import functools
import importlib
import inspect
import logging
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from runner.config_nodes import walk_mappings
from runner.datasets.seeding import seeded
from runner.errors import first_line
from runner.imports import bind, instantiate, locate, named_code
from runner.model.huggingface.pretrained import quiet_transformers
from runner.model.model import Model

log = logging.getLogger(__name__)

_CLASSES = ("PreTrainedTokenizerBase", "ProcessorMixin", "ImageProcessingMixin", "FeatureExtractionMixin")
_LIBRARIES = ("builtins", "numpy", "peft", "pyarrow", "runner", "torch", "transformers")
"""These make no tokenizer of their own, so their classes and globals are not searched."""
_MAX_DEPTH, _MAX_ITEMS = 5, 100
_CACHED_FUNCTION: Any = type(functools.cache(len))


class Tokenizers:
    """The user's own object comes first, since it may have added tokens or belong to another model's name."""

    def __init__(self, model: Model, description: Mapping[str, Any]) -> None:
        self.model, self.description = model, description

    def of(self, pretrained: Any) -> list[Any]:
        """At most one tokenizer and one processor. They are copies, since a call leaves its padding in a tokenizer."""
        if encoded := [input.key for input in self.model.schema.inputs if input.kind != "tensor"]:
            log.warning(
                "data: runner itself encoded the inputs %s, and the export does not. The run's model.json has their "
                "vocabulary and scales. To use a pretrained tokenizer on a column, give the column the type raw.",
                encoded,
            )
        name = pretrained.name_or_path
        found = [item for item in self._found if getattr(item, "name_or_path", name) == name] or self._found
        if not found and not encoded:
            found = _load_by_name(pretrained)
        by_kind = {hasattr(item, "get_vocab"): item for item in reversed(found)}
        if len(names := {item.name_or_path for item in found if hasattr(item, "get_vocab")}) > 1:
            log.warning("Of the tokenizers %s, the export has %r.", sorted(names), by_kind[True].name_or_path)
        return copy.deepcopy(list(by_kind.values()))

    @functools.cached_property
    def _found(self) -> list[Any]:
        transformers = importlib.import_module("transformers")
        classes = tuple(getattr(transformers, name) for name in _CLASSES)
        with seeded(0):
            return next(filter(None, (_search(holders, classes) for holders in self._holders())), [])

    def _holders(self) -> Iterator[Iterable[Any]]:
        """The user's objects, the cheapest to build first. A dataset is built only if all before it have none."""
        description, schema, data = self.description, self.model.schema, self.description["data"]
        yield self.model.module.modules()
        builders: dict[str, Any] = {}
        if data.get("collate"):
            builders["data.collate"] = lambda where: bind(data["collate"], where, 1)
        if "_target_" in (task := description["task"] or {}):
            builders["task"] = lambda where: bind(task, where, 2, loss=self.model.loss, schema=schema)
        if schema.named_code():
            builders["data.fields"] = lambda where: [locate(name, where)() for name in schema.named_code()]
        if data.get("train"):
            builders["data.train"] = lambda where: instantiate(data["train"], where)
        # A dataset may tokenize all its texts at once, and then drop the tokenizer that the config gave it.
        for where, node in walk_mappings(data, "data"):
            if str(node.get("_target_")).endswith(("Tokenizer.from_pretrained", "Processor.from_pretrained")):
                builders[where] = functools.partial(instantiate, node)
        builders["model"] = lambda where: [locate(name, where) for name in named_code([description["model"], data])]
        for where, build in builders.items():
            try:
                yield [build(where)]
            except Exception as error:  # An export must work without the training files, however their loss shows.
                log.warning("%s: cannot be built to look for a tokenizer in it (%s).", where, first_line(error))


def _search(holders: Iterable[Any], classes: tuple[type, ...]) -> list[Any]:
    """The instances of `classes` that are nearest to the holders."""
    level = list(holders)
    seen: dict[int, Any] = {}
    for _ in range(_MAX_DEPTH + 1):
        if found := [item for item in level if issubclass(type(item), classes)]:
            return found
        seen |= {id(item): item for item in level}
        level = list({id(part): part for item in level for part in _parts(item) if id(part) not in seen}.values())
    return []


def _parts(holder: Any) -> Iterable[Any]:
    """What an object refers to: its items, its attributes, or the variables that its code uses."""
    if isinstance(holder, list | tuple | dict):
        return () if len(holder) > _MAX_ITEMS else holder.values() if isinstance(holder, dict) else holder
    if isinstance(holder, functools.partial):
        return holder.func, *holder.args, *holder.keywords.values()
    if isinstance(holder, _CACHED_FUNCTION) and re.search("tokenizer|processor", holder.__name__, re.IGNORECASE):
        with contextlib.suppress(TypeError):  # It may need arguments.
            return [holder()]
    if inspect.ismethod(holder):
        return holder.__self__, holder.__func__
    if inspect.isfunction(holder):
        if not _is_users(holder):
            return ()
        used = inspect.getclosurevars(holder)
        return *used.nonlocals.values(), *used.globals.values(), *(holder.__defaults__ or ())
    if inspect.isclass(holder):
        return [value for owner in holder.__mro__ if _is_users(owner) for value in vars(owner).values()]
    return () if inspect.ismodule(holder) else (*getattr(holder, "__dict__", {}).values(), type(holder))


def _is_users(code: Any) -> bool:
    return str(code.__module__).partition(".")[0] not in _LIBRARIES


def _load_by_name(pretrained: Any) -> list[Any]:
    transformers, name = importlib.import_module("transformers"), pretrained.name_or_path
    reads_text = pretrained.main_input_name == "input_ids"
    loader = transformers.AutoTokenizer if reads_text else transformers.AutoProcessor
    try:
        with quiet_transformers():
            found = loader.from_pretrained(name, trust_remote_code=False) if name else None
    except (ImportError, OSError, TypeError, ValueError):
        found = None
    # For a folder without a tokenizer's files, transformers makes one that has only its special tokens.
    if found is None or (reads_text and len(found) <= len(found.all_special_ids)):
        log.warning("No tokenizer was found, so the export has none. Add yours with its save_pretrained.")
        return []
    if reads_text and found.pad_token is None and getattr(pretrained.config, "pad_token_id", None) is not None:
        found.pad_token_id = pretrained.config.pad_token_id
    log.info("Your code keeps no tokenizer, so the export has that of %s.", name)
    return [found]
