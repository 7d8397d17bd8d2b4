"""A part of benchmark.py: what a LoRA run on distilgpt2 takes on the disk, and what one of its later saves writes."""

import argparse
import importlib.util
import shutil
import statistics
import time
from pathlib import Path
from typing import Any

import torch
from benchmark_figures import print_target

import runner

BASE = "distilbert/distilgpt2"


def adapted() -> torch.nn.Module:
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    lora = LoraConfig(task_type="CAUSAL_LM", r=8, fan_in_fan_out=True)
    return get_peft_model(AutoModelForCausalLM.from_pretrained(BASE), lora)


def token_rows() -> list[dict[str, torch.Tensor]]:
    return [{"input_ids": row} for row in torch.randint(50_000, (40, 16), generator=torch.Generator().manual_seed(0))]


def next_token(model: torch.nn.Module, batch: dict[str, torch.Tensor]) -> torch.Tensor:
    return model(input_ids=batch["input_ids"], labels=batch["input_ids"]).loss


class SaveProbe:
    """In a run that saves after each step, it measures what happens between one step and the next."""

    def __init__(self) -> None:
        self.written: list[int] = []
        self.seconds: list[float] = []
        self._before: dict[Path, tuple[int, int]] | None = None

    def on_after_step(self, run: Any) -> None:
        params = list(run.model.parameters())
        self.base, self.adapter = (sum(p.nbytes for p in params if p.requires_grad is own) for own in (False, True))
        self._before, self._began = _files(run.dir), time.perf_counter()

    def on_before_step(self, run: Any) -> None:
        if self._before is not None:
            run.checkpointer.wait()
            self.seconds.append(time.perf_counter() - self._began)
            changed = _files(run.dir).items() - self._before.items()
            self.written.append(sum(size for _, (size, _) in changed))


def _files(folder: Path) -> dict[Path, tuple[int, int]]:
    return {path: (path.stat().st_size, path.stat().st_mtime_ns) for path in folder.rglob("*") if path.is_file()}


def measure_frozen(flags: argparse.Namespace, folder: Path) -> None:
    if not all(map(importlib.util.find_spec, ("transformers", "peft"))):
        print("\nThe LoRA run is left out, as it needs transformers and peft.")
        return
    overrides = [f"{group}=custom" for group in ("data", "model", "task")]
    overrides += [f"data.train._target_={__name__}.token_rows", f"model._target_={__name__}.adapted"]
    overrides += [f"task._target_={__name__}.next_token", "train.batch_size=2", "train.max_steps=8"]
    overrides += ["train.eval_every=4", "run.checkpoint.every_steps=1", f"run.device={flags.device}"]
    print(f"\nLoRA of rank 8 on {BASE}, with AdamW: MB on the disk, and the MB and seconds of a later save")
    for key in "always", "once":
        probe = SaveProbe()
        result = runner.run([*overrides, f"run.root={folder}", f"run.checkpoint.frozen={key}"], callbacks=[probe])
        total, later = sum(size for size, _ in _files(Path(result["dir"])).values()), max(probe.written[1:])
        print(f"  frozen={key:8}{total / 1e6:9.1f}{later / 1e6:9.2f}{statistics.median(probe.seconds[1:]):7.2f}")
        shutil.rmtree(result["dir"])
    print(f"  The base model has {probe.base / 1e6:.1f} MB, and the adapter {probe.adapter / 1e6:.2f} MB.")
    print_target("the run's size over the base model's", [total / probe.base], 1.2, at_most=True, judged=True)
    print_target("the largest later save over the adapter", [later / probe.adapter], 10, at_most=True, judged=True)
