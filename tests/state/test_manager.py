from collections import defaultdict
from types import SimpleNamespace

import pytest
import torch

from runner.errors import RunError, UsageError
from runner.state.manager import AttributeWrapper, StateDictSource, StateManager, WriteOnlyWrapper


def managed(**values):
    owner, manager = SimpleNamespace(**values), StateManager()
    for name in values:
        manager.register(name, AttributeWrapper(owner, name))
    return owner, manager


def test_anything_with_the_two_methods_is_a_source():
    assert isinstance(torch.nn.Linear(1, 1), StateDictSource)
    assert isinstance(StateManager(), StateDictSource)
    with pytest.raises(TypeError, match="AttributeWrapper"):
        StateManager().register("history", [])


def test_a_repeated_name_is_refused():
    owner, manager = managed(a=1, b=2)
    with pytest.raises(ValueError, match="'a'"):
        manager.register("a", AttributeWrapper(owner, "b"))
    assert manager.names == ["a", "b"]


def test_lists_and_dicts_are_restored_in_place_and_other_values_assigned():
    history, table = [1], {"old": 1}
    owner, manager = managed(history=history, table=table, count=0, maybe=[1])
    manager.load_state_dict({"history": [2, 3], "table": {4: 5}, "count": 6, "maybe": None})
    assert (history, table, owner.count, owner.maybe) == ([2, 3], {4: 5}, 6, None)
    assert owner.history is history
    assert owner.table is table


def test_loading_the_live_state_loses_nothing():
    owner, manager = managed(history=[1], table={"a": 1})
    manager.load_state_dict(manager.state_dict())
    assert vars(owner) == {"history": [1], "table": {"a": 1}}


def test_a_defaultdict_is_saved_plain_and_keeps_its_factory():
    owner, manager = managed(table=defaultdict(list, a=[1]))
    state = manager.state_dict()
    assert type(state["table"]) is dict
    manager.load_state_dict(state)
    assert (owner.table["a"], owner.table["new"]) == ([1], [])


def test_a_stateful_attribute_is_delegated_to_and_a_parameter_keeps_its_identity():
    layer, scale = torch.nn.Linear(1, 1, bias=False), torch.nn.Parameter(torch.zeros(1))
    owner, manager = managed(layer=layer, scale=scale, total=torch.zeros(1))
    manager.load_state_dict({"layer": {"weight": torch.ones(1, 1)}, "scale": torch.ones(1), "total": torch.ones(2)})
    assert (layer.weight.item(), scale.item(), owner.total.tolist()) == (1, 1, [1, 1])
    assert owner.scale is scale


def test_a_write_only_source_is_saved_and_neither_loaded_nor_required():
    owner, manager = SimpleNamespace(a=1, b=2), StateManager()
    manager.register("a", AttributeWrapper(owner, "a"), write_only=True)
    manager.register("b", WriteOnlyWrapper(AttributeWrapper(owner, "b")))
    assert manager.state_dict() == {"a": 1, "b": 2}
    assert manager.load_state_dict({"a": 5}) == ([], [])
    assert owner.a == 1


@pytest.mark.parametrize("wrapped", [False, True])
def test_strict_loading_names_every_nested_mismatch_before_it_changes_anything(wrapped):
    owner, outer = managed(first=0, lost=0)
    inner_owner, inner = managed(kept=0, gone=0)
    outer.register("inner", AttributeWrapper(SimpleNamespace(inner=inner), "inner") if wrapped else inner)
    state = {"first": 1, "extra": 1, "inner": {"kept": 1, "odd": 1}}
    with pytest.raises(RunError, match=r"missing: lost, inner\.gone; unexpected: extra, inner\.odd"):
        outer.load_state_dict(state)
    assert owner.first == inner_owner.kept == 0
    assert outer.load_state_dict(state, strict=False) == (["lost", "inner.gone"], ["extra", "inner.odd"])
    assert owner.first == inner_owner.kept == 1


def test_only_the_named_sources_are_loaded_and_checked():
    owner, manager = managed(model=0, optimizer=0, other=0)
    assert manager.load_state_dict({"model": 1, "optimizer": 1, "extra": 1}, only=["model"]) == ([], [])
    assert (owner.model, owner.optimizer) == (1, 0)
    with pytest.raises(RunError, match="missing: other"):
        manager.load_state_dict({"model": 1}, only=["other"])
    with pytest.raises(UsageError, match="Did you mean 'model'"):
        manager.load_state_dict({}, only=["modle"])


def test_a_plain_tensor_that_is_trained_is_restored_in_place():
    owner, manager = managed(log_alpha=(trained := torch.zeros(1, requires_grad=True)))
    manager.load_state_dict({"log_alpha": torch.ones(1)})
    assert (owner.log_alpha is trained, trained.item(), trained.requires_grad) == (True, 1, True)
