"""A process parses each text and merges each choice of files once, and no later config may show it."""

import os
from dataclasses import dataclass
from pathlib import Path

import pytest
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra.core.config_store import ConfigStore
from omegaconf import OmegaConf

from runner.cli import pickle_cache
from runner.cli.composing import Composer
from tests.editing import write

pytestmark = pytest.mark.usefixtures("project")

MINE = "conf/experiment/mine.yaml"
GLOBAL = "# @package _global_\n"


def compose(*overrides):
    return Composer().compose(["experiment=mine", *overrides])


def test_the_same_files_are_neither_parsed_nor_merged_again(monkeypatch):
    write({MINE: GLOBAL + "seed: 1"})
    first = compose()
    monkeypatch.delattr(OmegaConf, "load")
    monkeypatch.delattr(ConfigLoaderImpl, "_compose_config_from_defaults_list")
    assert OmegaConf.to_container(compose()) == OmegaConf.to_container(first)
    assert compose("seed=2").seed == 2


def test_an_edit_is_seen_although_the_files_size_and_time_are_the_same():
    for seed in (1, 2, 1):
        write({MINE: f"{GLOBAL}seed: {seed}"})
        os.utime(MINE, (0, 0))
        assert compose().seed == seed


def test_a_file_that_comes_to_shadow_another_is_seen_and_so_is_its_removal():
    write({MINE: GLOBAL + "seed: 1"})
    built_in = compose("optimizer=sgd").optimizer.lr
    write({"conf/optimizer/sgd.yaml": "lr: 123"})
    assert compose("optimizer=sgd").optimizer.lr == 123
    Path("conf/optimizer/sgd.yaml").unlink()
    assert compose("optimizer=sgd").optimizer.lr == built_in


def test_an_edit_while_a_file_is_parsed_is_not_kept_under_the_earlier_text(monkeypatch):
    def load(file, real=OmegaConf.load):
        if file.name.endswith("mine.yaml"):
            write({MINE: GLOBAL + "seed: 2"})
            return OmegaConf.create({"seed": 2})
        return real(file)

    write({MINE: GLOBAL + "seed: 1"})
    with monkeypatch.context() as patch:
        patch.setattr(OmegaConf, "load", load)
        assert compose().seed == 2
    write({MINE: GLOBAL + "seed: 1"})
    assert compose().seed == 1


def test_neither_overrides_nor_changes_to_a_config_reach_the_next():
    write({MINE: GLOBAL + "mine: {sizes: [1]}"})
    for _ in range(3):
        config = compose("+mine.more=1")
        assert config.mine == {"sizes": [1], "more": 1}
        config.mine.sizes.append(2)


def test_a_resolver_whose_value_is_merged_into_is_asked_again(monkeypatch):
    base = GLOBAL + "mine: ${oc.create:${oc.decode:${oc.env:MINE}}}"
    write({"conf/experiment/base.yaml": base, MINE: GLOBAL + "defaults: [base, _self_]\nmine: {b: 0}"})
    for value in (1, 2):
        monkeypatch.setenv("MINE", f"{{a: {value}}}")
        assert compose().mine == {"a": value, "b": 0}


def test_a_structured_config_is_seen_as_it_is_now_even_if_it_cannot_be_pickled(monkeypatch):
    @dataclass
    class Local:
        size: int = 3

    write({MINE: GLOBAL + "seed: 1"})
    for node, size in ({"size": 1}, 1), ({"size": 2}, 2), (Local, 3):
        monkeypatch.setitem(ConfigStore.instance().repo, "stored", {})
        ConfigStore.instance().store("one", node, group="stored")
        assert compose("+stored=one").stored.size == size


@pytest.mark.parametrize("entry", ["extra: ${optimizer}", "extra/${optimizer}"])
def test_a_defaults_list_may_interpolate_a_choice(entry):
    write({"conf/top.yaml": f"defaults:\n  - config\n  - {entry}"})
    write({"conf/extra/sgd.yaml": "a: 1", "conf/extra/adamw.yaml": "a: 2"})
    composer = Composer(config_name="top")
    assert [composer.compose(overrides).extra.a for overrides in (["optimizer=sgd"], [])] == [1, 2]


def test_the_cache_is_bounded(monkeypatch):
    monkeypatch.setattr(pickle_cache, "MAX_ENTRIES", 2)
    cache = pickle_cache.PickleCache()
    for key in "abc":
        cache.put(key, [key])
    assert [cache.get(key) for key in "abc"] == [None, None, ["c"]]
