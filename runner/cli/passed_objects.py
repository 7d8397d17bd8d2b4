"""Composing a config around the module and the datasets that were passed from Python."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict

from runner.cli import launchers
from runner.cli.composing import Composer
from runner.distributed.context import init_distributed
from runner.distributed.world import World
from runner.errors import UsageError
from runner.objects import registry
from runner.objects.checks import are_named_datasets
from runner.objects.passed import PassedDataset, PassedModule
from runner.overrides import override_key


class ObjectComposer(Composer):
    """Its configs have a node for each object, in place of any that a config file gives."""

    def __init__(self, arguments: Mapping[str, Any], sweep_advice: str) -> None:
        super().__init__(sweep_advice=sweep_advice)
        self._model: PassedModule | None = None
        self._datasets: list[PassedDataset] = []
        self._nodes: dict[str, Any] = {}
        distributed = init_distributed(World.from_environment())
        with distributed.propagating_failures():
            with distributed.run_on_all_ranks():
                for argument, value in arguments.items():
                    self._nodes[argument if argument == "model" else f"data.{argument}"] = self._node(argument, value)
            by_rank = distributed.all_gather(self._nodes)
        if unequal := [key for key in by_rank[0] if any(nodes.get(key) != by_rank[0][key] for nodes in by_rank)]:
            raise UsageError(
                f"{unequal[0].removeprefix('data.')}=: the ranks passed different objects. Call torch.manual_seed with "
                "one seed on all of them before you build it, and pass the whole dataset, since runner shares it out."
            )

    def compose(self, overrides: Sequence[str], mode: RunMode = RunMode.RUN) -> DictConfig:
        self._refuse_conflicts(overrides)
        groups = {key.partition(".")[0] for key in self._nodes} - set(map(override_key, overrides))
        config = super().compose([*(f"{group}=custom" for group in sorted(groups)), *overrides], mode)
        if self._datasets and mode == RunMode.RUN and config.data.get("kind", "custom") != "custom":
            raise UsageError(f"data: a dataset that is passed needs data=custom, and this is data={config.data.kind}.")
        if mode == RunMode.MULTIRUN and not launchers.is_in_process(config):
            raise UsageError(
                "hydra/launcher: passed objects exist only in this process. Leave the launcher out, or give _target_s."
            )
        with open_dict(config):
            for key, node in self._nodes.items():
                OmegaConf.update(config, key, node, merge=False, force_add=True)
        if self._datasets and mode == RunMode.RUN and not OmegaConf.select(config, "data.train._target_"):
            raise UsageError("train=: val= and test= need training data too. Pass it, or set data.train._target_.")
        return config

    def offering_objects(self) -> AbstractContextManager[None]:
        objects: list[PassedDataset | PassedModule] = [*self._datasets, *filter(None, [self._model])]
        return registry.offering([(passed.node, passed.copy) for passed in objects])

    def _node(self, argument: str, value: Any) -> dict[str, Any]:
        if argument == "model":
            self._model = PassedModule(value)
            self._model.remember_architecture()
            return self._model.node
        if argument == "val" and are_named_datasets(value):
            return {name: self._dataset_node(dataset, argument, name) for name, dataset in value.items()}
        return self._dataset_node(value, argument)

    def _dataset_node(self, dataset: Any, argument: str, name: str | None = None) -> dict[str, Any]:
        self._datasets.append(PassedDataset(dataset, argument, name))
        return self._datasets[-1].node

    def _refuse_conflicts(self, overrides: Sequence[str]) -> None:
        for override in overrides:
            for key in self._nodes:
                if f"{override_key(override)}.".startswith(f"{key}.") and override != "model=custom":
                    argument = key.removeprefix("data.")
                    raise UsageError(
                        f"{override}: {argument}= already gives {key}, built as it is. Leave out one or the other."
                    )
