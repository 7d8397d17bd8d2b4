"""Write tests/fixtures/: a paused run and an export in each format, and the id of each built-in option.

A released format's fixture is never regenerated: it stands for what users have on their disks. If a test of it fails,
fix the code. --new-ids adds the ids of new options and leaves all else alone.
A new format gets an entry in FORMATS, and --format N writes its fixture alone.
"""

import argparse
import contextlib
import csv
import json
import random
import shutil
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from omegaconf import OmegaConf

import runner
from runner.cli.composing import BUILT_IN, Composer
from runner.model.stored import export
from runner.rundir.identity import run_id

FIXTURES = Path(__file__).resolve().parents[1] / "tests" / "fixtures"

# No dropout, since torch draws its masks differently on other processors; and an eps that keeps Adam from magnifying
# the rounding noise that is all the gradient of a bias before BatchNorm.
OVERRIDES = [
    *["data=table", "data.path=rows.csv", "data.target=label"],
    *["model.width=4", "model.depth=1", "model.embedding=2", "model.batch_norm=true", "model.dropout=0"],
    *["optimizer.lr=0.05", "optimizer.eps=0.001", "scheduler=plateau", "scheduler.lr.patience=1"],
    *["scheduler.lr.threshold=0.9", "train.epochs=5", "train.batch_size=16", "train.ema=0.8"],
    *["run.root=runs", "run.log_every=3", "run.device=cpu"],
]
FORMATS = {
    1: OVERRIDES,
    2: [*OVERRIDES, "init.freeze=[hidden]", "run.checkpoint.frozen=once"],
    4: [*OVERRIDES, "data.target=[label,area,tags]"],
}
STAND_INS = {"_target_": "mine.Thing", "lr": "0.1", "layers": "[{layer:Linear}]", "path": "data", "target": "y"}
CHOICES = {"sampler=weighted": ["sampler.column=w"]}
"""For an option that needs one of several keys, so that none of them is marked as missing."""


def options() -> list[str]:
    files = (file.relative_to(BUILT_IN) for file in sorted(BUILT_IN.glob("*/*.yaml")))
    return [f"{file.parent}={file.stem}" for file in files if file.parent.name != "hydra"]


def write_ids(known: dict[str, str]) -> None:
    composer, covered = Composer(), {overrides.partition(" ")[0] for overrides in known}
    for option in (name for name in options() if name not in covered):
        config = OmegaConf.to_container(composer.compose([option]))
        needed = [f"{key}={STAND_INS[key.rpartition('.')[2]]}" for key in missing({**config, "hydra": None})]
        needed += CHOICES.get(option, [])
        known[" ".join([option, *needed])] = run_id(composer.job([option, *needed]).raw)
    (FIXTURES / "run_ids.json").write_text(json.dumps(known, indent=2) + "\n")


def missing(node: object, key: str = "") -> list[str]:
    if isinstance(node, dict):
        return [found for name, item in node.items() for found in missing(item, f"{key}.{name}".lstrip("."))]
    return [key] if node == "???" else []


def write_table(with_images: bool) -> list[dict[str, Any]]:
    """Returns the rows' inputs. With images come a number and a set of labels as further targets."""
    rng = random.Random(0)
    rows: list[dict[str, Any]] = [
        {"size": round(rng.gauss(5, 2), 2), "colour": rng.choice(["red", "green", "blue"])} for _ in range(80)
    ]
    targets: list[dict[str, Any]] = [
        {"label": "yes" if row["size"] + len(row["colour"]) + rng.gauss(0, 1) > 9 else "no"} for row in rows
    ]
    if with_images:
        from PIL import Image

        Path("images").mkdir()
        for number in range(8):
            pixels = [[rng.gauss(number, 1) / 1000 for _ in range(2)] for _ in range(2)]
            Image.fromarray(np.array(pixels, np.float32)).save(f"images/{number}.tif")
        for row, target in zip(rows, targets, strict=True):
            row["scan"] = f"images/{(number := rng.randrange(8))}.tif"
            tags = ["bright"] * (number > 3) + ["small"] * (row["size"] < 5)
            target |= {"area": round(row["size"] ** 2, 2), "tags": json.dumps(tags)}
    with open("rows.csv", "w") as file:
        writer = csv.DictWriter(file, [*rows[0], *targets[0]], lineterminator="\n")
        writer.writeheader()
        writer.writerows(row | target for row, target in zip(rows, targets, strict=True))
    return rows


def write_run(fixture: Path, overrides: list[str], with_images: bool = False) -> None:
    shutil.rmtree(fixture, ignore_errors=True)
    rows = write_table(with_images)
    paused = Path(runner.run([*overrides, "run.pause_at=10", "run.checkpoint.keep=1"])["dir"])
    shutil.copytree(".", fixture, ignore=shutil.ignore_patterns(".lock", ".gitignore"))
    provenance = fixture / paused / "provenance.json"
    private = {"command": "python -m runner", "host": "host", "platform": "Linux", "git": None}
    attempts = [attempt | private for attempt in json.loads(provenance.read_text())["attempts"]]
    provenance.write_text(json.dumps({"attempts": attempts}, indent=2) + "\n")

    shutil.rmtree(paused)
    result = runner.run(overrides)
    shutil.copytree(paused / "weights", fixture / "expected" / "weights")
    shutil.copy(paused / "metrics.jsonl", fixture / "expected")
    export(paused, fixture / "export.safetensors")
    predictions = runner.load(fixture / "export.safetensors").predict(rows[:5])
    facts = {"overrides": overrides, "result": result, "rows": rows[:5], "predictions": predictions}
    (fixture / "expected" / "facts.json").write_text(json.dumps(facts, indent=1) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    what = parser.add_mutually_exclusive_group(required=True)
    what.add_argument("--new-ids", action="store_true")
    what.add_argument("--format", type=int, choices=FORMATS)
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        if flags.new_ids:
            write_ids(json.loads((FIXTURES / "run_ids.json").read_text()))
        else:
            write_run(FIXTURES / f"format-{flags.format}", FORMATS[flags.format], with_images=flags.format == 4)


if __name__ == "__main__":
    main()
