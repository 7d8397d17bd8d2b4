"""A seeded day of edits, undos, kills, branches and reruns, in which every score is checked against a fresh root."""

import importlib
import itertools
import json
import random

import pytest

import runner
from runner.replay import plan
from tests.editing import JOB, NET, forget_imports, write, write_table
from tests.resuming import Killed, at_step

FORWARD = """
    def forward(self, x):
        return super().forward(x) * importlib.import_module("gain").GAIN * settings.CFG.scale
"""
CHOICES = {
    "activation": ["ReLU", "Tanh"],
    "gain_in_file": [1.0, 2.0],
    "gain_as_set": [None, 3.0],
    "scale_as_set": [None, 0.5],
    "rule": [0, 1],
}


def kill(_):
    raise Killed


class Day:
    def __init__(self, seed, cli, caplog):
        self.draw, self.cli, self.caplog = random.Random(seed), cli, caplog
        self.version = {name: values[0] for name, values in CHOICES.items()}
        self.earlier_versions, self.commands, self.runs = [self.version], [JOB], {}
        self.fresh_roots = (f"run.root=fresh/{number}" for number in itertools.count())
        self.last_command, self.checked = JOB, 0

    def edit(self):
        name = self.draw.choice(list(CHOICES))
        self.version = self.version | {name: next(value for value in CHOICES[name] if value != self.version[name])}
        self.earlier_versions.append(self.version)

    def undo(self):
        self.version = self.draw.choice(self.earlier_versions[-3:])

    def add_command(self):
        command = [*JOB, f"train.epochs={self.draw.choice([2, 3])}"]
        if self.runs and self.draw.random() < 0.8:
            command += [f"init.source={self.draw.choice([*self.runs])}", *self.draw.choice([[], ["init.parts=all"]])]
            command += self.draw.choice([[], ["init.step=2"], ["init.step=3"], ["init.step=4"]])
        self.commands.append(command)

    def train(self):
        # Often it is the command from before the edit, which is the likeliest to find a stale run.
        command = self.last_command = self.draw.choice([self.last_command, self.draw.choice(self.commands)])
        resume = self.draw.choice(["auto", "auto", "fork", "fork", "fork", "force", "restart"])
        action = self.draw.choice([kill, lambda run: run.pause(), *[lambda _: None] * 3])
        result = self._run([*command, f"run.resume={resume}"], [at_step(self.draw.randint(1, 6), action)])
        self.runs |= {result["dir"]: command} if result else {}
        if result and result["status"] == "finished" and "WARNING" not in self.caplog.text:
            self._compare(result, command)
            if resume == "fork":  # The same command must now find that run, and have nothing to warn of.
                assert (self._run([*command, "run.resume=fork"]), "WARNING" in self.caplog.text) == (result, False)

    def sweep(self):
        command, resume = self.draw.choice(self.commands), self.draw.choice(["auto", "fork"])
        self._start_process()
        try:
            trials = runner.multirun([*command, "train.epochs=2,3", f"run.resume={resume}"])
        except runner.UsageError:
            return
        for trial in trials if "WARNING" not in self.caplog.text else ():
            if trial["status"] == "finished":
                self._compare(trial, [*command, f"train.epochs={trial['params']['train.epochs']}"])

    def evaluate(self):
        """A branch's first steps are its source's, so only the other runs have a counterpart in a fresh root."""
        if not (runs := [run for run, command in self.runs.items() if "init.source" not in str(command)]):
            return
        run, flags = self.draw.choice(runs), self.draw.choice([[], ["--step=2"], ["--step=5"]])
        self._start_process()
        scored = self.cli("evaluate", run, "--json", *flags)
        if scored.status or "Warning" in scored.err:
            return
        if flags or runner.list_runs(run)[0]["status"] == "finished":
            fresh = self._run([*self.runs[run], next(self.fresh_roots)])
            assert json.loads(scored.out) == json.loads(self.cli("evaluate", fresh["dir"], "--json", *flags).out)
            self.checked += 1

    def _compare(self, result, command):
        """A fresh root is refused if the source's step can no longer be replayed."""
        if fresh := self._run([*command, next(self.fresh_roots)]):
            assert result["metrics"] == fresh["metrics"]
            self.checked += 1

    def _run(self, overrides, callbacks=()):
        self._start_process()
        try:
            return runner.run(overrides, callbacks=callbacks)
        except (Killed, runner.UsageError):
            return None

    def _start_process(self):
        version = self.version
        net = f"import importlib, settings\n{NET}{FORWARD}".replace("ReLU", version["activation"])
        write({"net.py": net, "gain.py": f"GAIN = {version['gain_in_file']}", "settings.py": "class CFG: scale = 1.0"})
        write_table(version["rule"])
        forget_imports()
        plan._replayed.clear()
        self.caplog.clear()
        if version["gain_as_set"]:
            importlib.import_module("gain").GAIN = version["gain_as_set"]
        if version["scale_as_set"]:
            importlib.import_module("settings").CFG.scale = version["scale_as_set"]


@pytest.mark.parametrize("seed", range(3))
def test_every_score_that_comes_without_a_warning_is_that_of_a_fresh_root(cli, caplog, seed):
    day = Day(seed, cli, caplog)
    for act in day.draw.choices(
        [day.edit, day.undo, day.add_command, day.train, day.sweep, day.evaluate], [4, 2, 1, 10, 1, 2], k=80
    ):
        act()
    assert day.checked >= 5
