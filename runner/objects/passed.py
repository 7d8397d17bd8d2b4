"""A passed module or dataset: the config node that identifies it, and the copies that runs get."""

import copy
import functools
import logging
from typing import Any

import torch
from torch import nn

from runner.data.feeds import is_stream
from runner.datasets.seeding import seeded
from runner.errors import UsageError
from runner.objects import registry
from runner.objects.checks import check_dataset, check_module
from runner.objects.code import Code
from runner.objects.content import Content
from runner.objects.copies import copy_module, shared_parts
from runner.objects.files import NamedFiles
from runner.objects.nodes import make_node
from runner.user_code.snapshot import CodeReader

log = logging.getLogger(__name__)

_DIGITS = 16
_SAMPLED_EXAMPLES = 16


class PassedModule:
    def __init__(self, module: Any) -> None:
        check_module(module)
        self._module, self._content = module, _read(module, "model=")
        _refuse_handles(self._content, "model=", "Keep it outside the module")
        structure, weights = self._content.structure.hexdigest(), self._content.values.hexdigest()
        hashes = {"hash": structure[:_DIGITS], "weights": weights[:_DIGITS]}
        self.node = make_node("model", module, hashes, self._content.code.names)
        if torch.initial_seed() >= 2**32:  # torch draws 64 bits for a process that sets no seed.
            log.info(
                "torch has no seed here. If the module's first weights are random, building it again gives another "
                "run. To find this one again, call torch.manual_seed(0) before you build it."
            )

    def remember_architecture(self) -> None:
        """Keep a copy without weights for `runner.load`. It takes little memory, and the original may change or go."""
        template = self.copy(weights=False)
        make_copy = functools.partial(copy_module, template, Content(Code(), read_arrays=False).add(template, ""))
        registry.remember_architecture(self.node, CodeReader().snapshot(self._content.code.names).hashes, make_copy)

    def copy(self, *, weights: bool = True) -> nn.Module:
        try:
            copied = copy_module(self._module, self._content, weights=weights)
        except Exception as error:
            raise _copy_error(self._module, "model=", error) from error
        reached = Content(Code(), read_arrays=False).add(copied, "model=").seen
        for name, param in self._module.named_parameters():
            if id(param) in reached:
                problem = f"its copy still refers to the original's {name}, as through a closure or a weak reference"
                raise _copy_error(self._module, "model=", problem)
        return copied


class PassedDataset:
    """`name` is that of one of several validation sets."""

    def __init__(self, dataset: Any, argument: str, name: str | None = None) -> None:
        self._dataset, self._where = dataset, f"{argument}=" if name is None else f"{argument}[{name!r}]"
        check_dataset(dataset, self._where)
        content = _read(dataset, self._where)
        self._shared, files = shared_parts(content), NamedFiles(content.strings)
        content.add(files.hashes(), "")
        for attribute in files.overlooked:
            log.warning(
                "%s: %s has paths among other strings, so a change to those files will not be noticed. "
                "Keep the paths in a list of their own.",
                *(self._where, attribute),
            )
        if is_stream(dataset):
            _refuse_handles(content, self._where, "Open it in __iter__")
        elif content.handles or files.names_project:  # Its attributes do not show what it will read.
            content.add(self._hash_examples(content.code, range(len(dataset))), "")
        elif files.hints_at_more:
            rows = range(0, len(dataset), max(1, -(-len(dataset) // _SAMPLED_EXAMPLES)))
            first, again = (self._hash_examples(content.code, rows) for _ in range(2))
            content.add(first if first == again else None, "")  # An unseeded dataset must still find its run.
        self.node = make_node(argument, dataset, {"hash": content.hexdigest()[:_DIGITS]}, content.code.names)

    def copy(self) -> Any:
        try:
            return copy.deepcopy(self._dataset, dict(self._shared))
        except Exception as error:
            raise _copy_error(self._dataset, self._where, error) from error

    def _hash_examples(self, code: Code, rows: range) -> list[str]:
        dataset = self.copy()
        with seeded(0):
            return [Content(code).add(dataset[row], self._where).hexdigest() for row in rows]


def _read(value: Any, where: str) -> Content:
    try:
        content = Content(Code(_is_same_definition)).add(value, type(value).__name__)
    except RecursionError as error:
        raise UsageError(f"{where}: the {type(value).__name__} is nested too deeply to be hashed.") from error
    for name in sorted(content.code.outdated):
        log.warning("%s has a %s from before that was defined anew. To use the new one, build it again.", where, name)
    return content


def _is_same_definition(one: Any, other: Any) -> bool:
    code = Code(by_name=False)
    return Content(code).add(one, "").hexdigest() == Content(code).add(other, "").hexdigest()


def _refuse_handles(content: Content, where: str, advice: str) -> None:
    for attribute, kind in content.handles.items():
        raise UsageError(
            f"{where}: {attribute} holds a {kind}, which can be neither hashed nor copied. "
            f"{advice}, or name a function that builds the object as a _target_."
        )


def _copy_error(value: Any, where: str, problem: object) -> UsageError:
    return UsageError(
        f"{where}: a run trains with a copy, but the {type(value).__name__} cannot be copied: {problem}. "
        "Name a function that builds it as a _target_ instead."
    )
