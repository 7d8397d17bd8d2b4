"""A user's file, with code that hides state in each way that `verify` knows, and code that only seems to."""

import copy
import functools
import itertools
import os
import random
import subprocess
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import IterableDataset

from runner import Loss

CALLS = 0


class Net(nn.Module):
    """Correct, unless a subclass's `scale` hides something."""

    def __init__(self, in_features, out_features):
        super().__init__()
        self.head = nn.Linear(in_features, out_features)

    def forward(self, rows):
        return self.head(rows.flatten(1)) * self.scale()

    def scale(self):
        return 1.0


class LateCounter(Net):
    calls = 0

    def scale(self):
        self.calls += self.training
        return 0.5 if self.calls >= 20 else 1.0


class PlainTensor(Net):
    def __init__(self, in_features, out_features):
        super().__init__(in_features, out_features)
        self.average = torch.ones(())

    def scale(self):
        if self.training:
            self.average = 0.9 * self.average + 0.1 * self.head.weight.detach().norm()
        return self.average


class UnsavedBuffer(PlainTensor):
    def __init__(self, in_features, out_features):
        Net.__init__(self, in_features, out_features)
        self.register_buffer("average", torch.ones(()), persistent=False)


class Global(Net):
    def scale(self):
        global CALLS
        CALLS += 1
        return 1 + CALLS / 100


class SeededGenerator(Net):
    def __init__(self, in_features, out_features, seed=0):
        super().__init__(in_features, out_features)
        self.rng = np.random.default_rng(seed)

    def scale(self):
        return 1 + self.rng.random()


class UnseededGenerator(SeededGenerator):
    def __init__(self, in_features, out_features):
        super().__init__(in_features, out_features, seed=None)


class Clock(Net):
    def scale(self):
        return 1 + time.time() % 1


class HashOrder(Net):
    def scale(self):
        return 1 + sum(index * ord(name) for index, name in enumerate(set("abcdefgh"))) / 1000


class SetByValidation(Net):
    """What a validation sets lasts for a single step."""

    validated = False

    def scale(self):
        was_validated, self.validated = self.validated, not self.training and self.head.weight.grad is not None
        return 0.5 if self.training and was_validated else 1.0


class ResetByValidation(Net):
    since = 0

    def scale(self):
        self.since = self.since + 1 if self.training else 0
        return 1 + self.since / 10


@functools.cache
def set_up_once():
    return random.random()


class DrawsOnce(Net):
    def scale(self):
        if self.training:
            set_up_once()
        return 1 + random.random()


class Harmless(Net):
    calls = 0

    def scale(self):
        self.calls += 1
        return 1.0


class Broken(Net):
    def scale(self):
        return 1 / 0 if self.training and torch.is_grad_enabled() else 1.0


class Muon(torch.optim.Optimizer):
    """A wrapper that inherits `state_dict`, which knows nothing of the optimizer inside."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})
        self.inner = torch.optim.SGD([param for group in self.param_groups for param in group["params"]], lr, 0.9)

    def step(self):
        self.inner.step()


class SavingMuon(Muon):
    def state_dict(self):
        return super().state_dict() | {"inner": self.inner.state_dict()}

    def load_state_dict(self, state):
        self.inner.load_state_dict(state.pop("inner"))
        super().load_state_dict(state)


class CountingLoss(nn.CrossEntropyLoss):
    calls = 0

    def forward(self, logits, labels):
        self.calls += self.training
        return super().forward(logits, labels) * min(1, self.calls / 10)


class CountingTask:
    def __init__(self):
        self.counter = itertools.count(1)

    def __call__(self, model, batch):
        return model(batch["image"]).square().mean() / next(self.counter)


class CountingCurve:
    def __init__(self):
        self.calls = 0

    def __call__(self, n):
        self.calls += 1
        return 0.1 / self.calls


class CountsEpochs:
    def __init__(self):
        self.epochs = 0

    def on_after_epoch(self, run):
        self.epochs += 1
        run.model.head.weight.data.mul_(1 - self.epochs / 10)


class DerivesEpochs(CountsEpochs):
    def on_start(self, run):
        self.epochs = run.epoch


class SavesATimer:
    def __init__(self):
        self.state = {"seconds": 0.0}

    def on_after_step(self, run):
        self.state["seconds"] = time.perf_counter()
        run.log({"time/clock": self.state["seconds"]})

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


class CannotLoad(SavesATimer):
    def load_state_dict(self, state):
        self.state = state["timer"]


class ReportsItsCount:
    steps = 0

    def on_after_step(self, run):
        self.steps += 1

    def on_end(self, run):
        run.log({"steps": self.steps})


def freezes_once(run):
    if run.step == 2:
        run.model.head.bias.requires_grad_(False)


class UnfreezesLate:
    def on_start(self, run):
        run.model.head.bias.requires_grad_(False)

    def on_after_epoch(self, run):
        if run.epoch == 2:
            run.model.head.bias.requires_grad_(True)


class AveragesLate:
    total = None

    def on_after_step(self, run):
        if run.step > 20:
            self.total = run.model.head.bias.detach() + (0 if self.total is None else self.total)

    def on_end(self, run):
        run.log({"total": self.total.sum()})


class ReportsTheLastEpoch:
    def on_after_epoch(self, run):
        self.norm = run.model.head.weight.norm().item()

    def on_end(self, run):
        run.log({"norm": self.norm})


class MakesAFolder:
    def on_start(self, run):
        (run.dir / "samples").mkdir()


def pauses(run):
    run.pause()


def stops(run):
    if run.step == 5:
        run.stop()


def notes_the_lr(run):
    with open("lr.txt", "a") as file:
        print(run.step, run.optimizers["main"].param_groups[0]["lr"], file=file)


def edits_the_model(run):
    Path(__file__).write_text(Path(__file__).read_text().replace("return 1.0", "return 2.0"))


def starts_a_process(run, note):
    with open(note, "a") as file:
        print(subprocess.Popen(["sleep", "300"]).pid, file=file)


def hangs(run, note):
    Path(note).write_text(str(os.getpid()))
    time.sleep(300)


class Rows:
    classes = (0, 1)

    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, row):
        return torch.tensor([row % 7, row % 5]) + torch.randn(2), row % 2


class RowsWithAGenerator(Rows):
    def __init__(self, size):
        self.size, self.rng = size, random.Random(0)

    def __getitem__(self, row):
        return torch.tensor([self.rng.random(), row % 5]), row % 2


class ReadOnlyInPart(Rows):
    def __getitem__(self, row):
        assert row < 64, "the whole validation set is being read"
        return super().__getitem__(row)


class ForgetsItsPasses(IterableDataset):
    """Its position is saved, but not how often it has started over."""

    def __init__(self):
        self.position = self.passes = 0

    def __iter__(self):
        while self.position < 300:
            self.position += 1
            yield torch.tensor([self.position / 300, self.passes]), float(self.position % 3)
        self.position, self.passes = 0, self.passes + 1

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class Wrapper(torch.optim.Optimizer):
    def __init__(self, params, lr):
        self.inner = torch.optim.SGD(params, lr=lr)
        super().__init__(self.inner.param_groups, {"lr": lr})

    def step(self, closure=None):
        self.inner.step()

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.inner.param_groups = self.param_groups


class UnsharingWrapper(Wrapper):
    def load_state_dict(self, state):
        torch.optim.Optimizer.load_state_dict(self, state)


class SecondLoader:
    def __init__(self):
        self.extra = iter(torch.utils.data.DataLoader(torch.linspace(1, 2, 1000)))

    def __call__(self, model, batch):
        weight = next(self.extra).item() if model.training else 1
        return weight * nn.functional.cross_entropy(model(batch["image"]), batch["target"])


class Cycling(SecondLoader):
    def __init__(self):
        self.extra = itertools.cycle(torch.utils.data.DataLoader(torch.linspace(1, 2, 10)))


class LazyTeacher:
    teacher = None

    def __call__(self, model, batch):
        self.teacher = self.teacher or copy.deepcopy(model).eval().requires_grad_(False)
        return nn.functional.mse_loss(model(batch["image"]), self.teacher(batch["image"]) + 1)


class BreaksOnLoad(torch.optim.SGD):
    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.__class__ = type("BreaksOnLoad", (torch.optim.SGD,), {"step": lambda _: 1 / 0})


class CollateWithAGenerator:
    def __init__(self):
        self.rng = random.Random(0)

    def __call__(self, rows):
        inputs, targets = torch.utils.data.default_collate(rows)
        return inputs * self.rng.random(), targets


class SavesWhatItLacks:
    average = None

    def on_after_validation(self, run):
        self.average = copy.deepcopy(run.model)

    def state_dict(self):
        return self.average.state_dict()

    def load_state_dict(self, state):
        pass


class Freezes:
    def on_before_step(self, run):
        run.model.head.bias.requires_grad_(run.step < 2)


class ReadsTheBest:
    def on_end(self, run):
        assert "best" in (run.dir / "retention.json").read_text()


class HoldsReferences:
    def __call__(self, model, batch):
        return nn.functional.cross_entropy(model(batch["input"]), batch["target"])

    def evaluate(self, model, batch):
        return Loss(self(model, batch), outputs=(model(batch["input"]).argmax(1),))

    def score(self, predictions):
        return {"match": (predictions == torch.zeros(300)).float().mean().item()}


class LogsAtTheConfigsInterval:
    def on_after_step(self, run):
        if run.step % run.config["train"]["eval_every"] == 0:
            run.log({"fid": 1 / run.step})


ORDERS = np.random.default_rng(0)


def sampler_with_a_generator(dataset):
    return ORDERS.permutation(len(dataset)).tolist()


class WrapperWithoutState:
    def __init__(self, params, lr):
        inner = torch.optim.SGD(params, lr)
        self.param_groups, self.defaults, self.step = inner.param_groups, inner.defaults, inner.step
