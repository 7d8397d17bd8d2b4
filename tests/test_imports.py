import sys

import pytest

from runner import imports
from runner.errors import UsageError


def stack(*sizes, gain=1, in_features=None):
    return sizes, gain, in_features


def sized_stack(*sizes, in_features):
    return sizes, in_features


def score(*tensors, k):
    return tensors, k


@pytest.mark.parametrize("sizes", [[], [4], [4, 8], [4, 8, 16]])
def test_a_target_that_takes_any_number_of_arguments_takes_its_keywords_too(sizes):
    node = {"_target_": f"{__name__}.stack", "_args_": sizes}
    assert imports.instantiate(node | {"gain": 2}, "model") == (tuple(sizes), 2, None)
    with pytest.raises(UsageError, match=r"model.gian: stack has no argument 'gian'. Did you mean 'gain'"):
        imports.instantiate(node | {"gian": 2}, "model")
    node = {"_target_": f"{__name__}.sized_stack", "_args_": sizes}
    assert imports.instantiate(node, "model", in_features=3) == (tuple(sizes), 3)
    with pytest.raises(UsageError, match=r"model.in_features: sized_stack needs this argument"):
        imports.instantiate(node, "model")


def test_an_inferred_value_still_passes_by_a_default_that_stored_runs_were_trained_with():
    node = {"_target_": f"{__name__}.stack", "_args_": [4, 8, 16]}
    assert imports.instantiate(node, "model", in_features=3)[2] is None


def test_a_function_that_takes_any_number_of_arguments_is_bound_to_its_keywords():
    assert imports.bind({"_target_": f"{__name__}.score", "k": 3}, "metric", 2)("a", "b") == (("a", "b"), 3)


def test_a_module_that_was_renamed_is_suggested_by_its_package(project, monkeypatch):
    monkeypatch.syspath_prepend(project)
    (project / "shelf").mkdir()
    (project / "shelf" / "nets.py").touch()
    with pytest.raises(UsageError, match=r"shelf has no 'net'\. Did you mean 'nets'"):
        imports.locate("shelf.net.Net", "model")


@pytest.mark.skipif(sys.version_info < (3, 14), reason="Earlier Pythons evaluate annotations at once.")
def test_an_annotation_that_only_a_type_checker_can_resolve_is_no_error():
    scope = {}
    exec("def forward(x: Missing, gain: float = 1.0): pass", scope)
    declared = imports.parameters(scope["forward"])
    assert (list(declared), declared["gain"].annotation) == (["x", "gain"], float)
