"""Machines, as folders that each have an output root of their own."""

from pathlib import Path

import runner
from runner.mirror.remote import runs_below
from runner.mirror.store import open_store

SMALL = ["model.width=8", "model.dropout=0.1", "train.batch_size=256", "train.max_steps=12", "run.log_every=2"]
SMALL += ["run.checkpoint.every_seconds=null"]


def on(machine, url, *overrides):
    return [*SMALL, f"run.root={machine}", *([f"run.mirror='{url}'"] if url else []), *overrides]


def train(machine, url, *overrides, **options):
    return runner.run(on(machine, url, *overrides), **options)


def only_run(url):
    (run,) = runs_below(open_store(url))
    return run


def head(url):
    return only_run(url).read().head


def log_of(run):
    return Path(run["dir"], "run.log").read_text()
