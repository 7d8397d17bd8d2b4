import shlex

import pytest
from hydra import compose, initialize_config_dir
from hydra.core.override_parser.overrides_parser import OverridesParser
from hypothesis import example, given
from hypothesis import strategies as st
from omegaconf import OmegaConf

from runner.metric_mode import metric_mode
from runner.overrides import as_override, shell_command
from runner.rundir import identity
from runner.rundir.directory import RunDirectory
from runner.rundir.identity import ABSENT, config_diff, flatten, run_id

AWKWARD = ["1e3", "1_000", "007", "null", "True", "no", "inf", ".5", "", " a ", "a,b", "${x}", r"\${x}", "a\\", '\\"']
AWKWARD += ["${", r"\\${a}\b", "it's", "2024-01-01", "1:30", "a\nb\n", "größe", "~", "=", "#", "./a.csv", "a=[1]"]
texts = st.sampled_from(AWKWARD) | st.text("\\\"'${} a1.e,:\n\té") | st.text().filter(lambda text: text != "???")
leaves = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | texts
keys = st.sampled_from(["a", "_target_", "a b", "x:y", 3])
values = st.recursive(leaves, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner), max_leaves=6)


def test_an_id_never_changes_between_releases():
    config = {"seed": 0, "data": {"path": "a.csv"}, "x": [1e-3, None, True, "é", {"b": 2.0, 1: float("inf")}]}
    assert run_id(config) == "8cda417b3b03"


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ({"a": 1, "b": {"c": 2, "d": 3}}, {"b": {"d": 3, "c": 2}, "a": 1}),
        ({"a": [0.0, 1e3, -0.0, (1,)]}, {"a": [0, 1000, 0, [1.0]]}),
        ({"a": float("nan"), "name": "x", "run": {"root": "y"}}, {"a": float("nan")}),
        (
            {"data": {"path": "./a//b/", "x": {"val_path": ["./c"]}}},
            {"data": {"path": "a/b", "x": {"val_path": ["c"]}}},
        ),
        ({"init": {"source": "./outputs/a/"}}, {"init": {"source": "outputs/a"}}),
        ({"m": [{"initializer": {"bias": {"file": "./w"}}}]}, {"m": [{"initializer": {"bias": {"file": "w"}}}]}),
    ],
)
def test_other_spellings_of_a_config_have_its_id(a, b):
    assert run_id(a) == run_id(b)
    assert config_diff(a, b) == {}


@pytest.mark.parametrize(
    ("a", "b"),
    [
        (True, 1),
        ("1", 1),
        (None, "None"),
        ([1, 2], [2, 1]),
        ({}, []),
        (2**53, 2**53 + 1),
        ("./a", "a"),
        ({"name": "a"}, {"name": "b"}),
        ([{1: 0}], [{"1": 0}]),
        (["a,b"], ["a", "b"]),
    ],
)
def test_values_that_mean_something_else_have_another_id(a, b):
    assert run_id({"x": a}) != run_id({"x": b})
    assert config_diff({"x": a}, {"x": b})


def test_a_key_added_later_counts_only_when_it_is_not_neutral(monkeypatch):
    old = {"train": {"epochs": 2}, "loss": {}}
    before = run_id(old)
    monkeypatch.setattr(identity, "ADDED_KEYS", {"train.noise": 0, "extra.on": False})
    new = {"train": {"epochs": 2, "noise": 0.0}, "loss": {}, "extra": {"on": False}}
    assert run_id(old) == run_id(new) == before
    assert config_diff(old, new) == {}
    assert run_id(new | {"extra": {"on": 0}}) != before
    assert run_id(new | {"train": {"epochs": 2, "noise": 0.1}}) != before


def test_differences_tell_an_absent_key_from_null():
    assert flatten({"a": {"b": [1], "c": {}}}) == {"a.b": [1], "a.c": {}}
    assert config_diff({"a": {"b": 1}}, {"a": {"b": 2, "c": None}}) == {"a.b": (1, 2), "a.c": (ABSENT, None)}


@given(values)
@example([*AWKWARD, 1e-5, 1e22, float("-inf")])
def test_hydra_reads_an_override_back_from_a_shell_command(value):
    override = shlex.split(shell_command([as_override("a.b", value)]))[-1]
    parsed = OverridesParser.create().parse_override(override)
    assert not parsed.is_sweep_override()
    assert repr(OmegaConf.to_container(OmegaConf.create({"b": parsed.value()}), resolve=True)["b"]) == repr(value)


@given(value=values)
@example(value=[*AWKWARD, 1e-5, 1e22, {"1e3": 1}])
def test_the_stored_config_reads_back_the_same(tmp_path_factory, value):
    run = RunDirectory(tmp_path_factory.mktemp("run"))
    config = {"z": value, "a": value}
    run.write_config(config)
    assert repr(run.read_config()) == repr(config)
    assert repr(OmegaConf.to_container(OmegaConf.load(run.config), resolve=True)) == repr(config)


def test_hydra_composes_the_stored_config(tmp_path):
    RunDirectory(tmp_path).write_config({"labels": AWKWARD})
    with initialize_config_dir(str(tmp_path), version_base=None):
        assert OmegaConf.to_container(compose("config"), resolve=True) == {"labels": AWKWARD}


def test_a_metrics_direction_comes_from_its_name():
    low = ["val/loss", "test/RMSE", "val/mae", "top5_error", "val/perplexity", "val/logloss", "val/d_loss2"]
    high = ["val/accuracy", "test/r2", "val/auc", "val/f1", "dice", "val/recall", "val/lossless_rate"]
    assert {metric_mode(name) for name in low} == {"min"}
    assert {metric_mode(name) for name in high} == {"max"}
