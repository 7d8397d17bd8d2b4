"""The jobs that compare_release.py runs, and the user's project in which both versions of runner run them."""

import random
import re
import runpy
import shutil
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

RANDOM_CALLBACK = '''
from scripts.crash_subject import noise


class RandomStart:
    """Its constructor draws from every global generator, so it shows when in the build the callbacks are made."""

    def __init__(self):
        self.offset = noise()

    def on_after_step(self, run):
        next(run.model.parameters()).data.add_(1e-4 * self.offset)
        run.log({"offset": self.offset})
'''


@dataclass
class Case:
    name: str
    overrides: list[str] = field(default_factory=list)
    ranks: tuple[int, ...] = (1, 2)
    short_ranks: tuple[int, ...] = ()  # The rank counts on which --short runs it.
    pause: str = "run.pause_at=17"  # The override with which the release leaves the job for the work tree to finish.
    predict: str | None = None  # A file to predict, with the run and with the release's export.
    source: list[str] = field(default_factory=list)  # A job whose run becomes `init.source`.
    kind: str = "training"  # Which function of release_driver.py runs it.
    # A checkpoint holds only rank 0's callback state. Where that state differs by rank, the release itself does not
    # resume to the bits of its unbroken run, so the work tree's resumed run must equal the release's resumed run.
    state_differs_by_rank: bool = False


def write_project(project: Path, release: Path, penguins: Path) -> None:
    """The user's code and data. They are the release's, because a user's files do not change with an upgrade."""
    shutil.copytree(release / "docs" / "examples", project)
    (project / "scripts").mkdir()
    (project / "scripts" / "__init__.py").touch()  # This keeps either side's own scripts/ from being imported.
    shutil.copy(release / "scripts" / "crash_subject.py", project / "scripts")
    (project / "random_callback.py").write_text(RANDOM_CALLBACK)
    if penguins.exists():
        shutil.copy(penguins, project)
    np.save(project / "digits.npy", np.random.default_rng(0).integers(0, 17, (5, 8, 8)))
    rng, words = random.Random(0), ["red", "green", "blue", "small", "large", "round", "flat", "old", "new"]
    lines = ["size,colour,sold,note,price"]
    for _ in range(200):
        size, date = rng.uniform(1, 9), f"2024-{rng.randint(1, 12):02}-{rng.randint(1, 28):02}"
        cells = [f"{size:.2f}" if rng.random() > 0.1 else "", rng.choice(words[:3]), date]
        lines.append(",".join([*cells, " ".join(rng.choices(words, k=6)), f"{rng.gauss(3 * size, 1):.2f}"]))
    (project / "prices.csv").write_text("\n".join(lines) + "\n")
    (project / "words.txt").write_text(" ".join(rng.choices(words, k=1000)) + "\n")
    (project / "prompts.txt").write_text("red gr\n")


def make_cases(project: Path, release: Path, short: bool) -> list[Case]:
    def job(name: str, overrides: str, source: str = "", **options: object) -> Case:
        common = ["run.device=cpu", "run.log_every=3"]
        return Case(name, [*common, *overrides.split()], source=[*common, *source.split()] if source else [], **options)

    mlp = "model.width=16 train.batch_size=128 train.epochs=3"  # An epoch of the digits then has 10 steps.
    base = f"{mlp} model.batch_norm=true train.ema=0.9 train.epochs=2"
    groups = (
        "train.clip_norm=0.5 optimizer.groups=[{name:head,match:head,lr:0.01},{name:biases,match:'*.bias',lr:0.005}]"
    )
    weighted = f"{mlp} optimizer=sgd train.accumulate=3 +loss.weight=[0.1,1,5,1,2,1,0.5,1,3,1]"
    search = f"--multirun hydra/sweeper=search {mlp} train.eval_every=3 optimizer.lr=tag(log,interval(1e-4,1e-1))"
    search += f" model.dropout=0,0.2 hydra.sweeper.n_trials={4 if short else 10}"  # TPE chooses from the ninth on.
    gpt = "data=text data.path=words.txt data.context=16 model=gpt model.width=16 model.depth=1 model.dropout=0.1"
    config_groups = ("data", "model", "task", "optimizer", "scheduler", "experiment")
    options = [f"{group}={file.stem}" for group in config_groups for file in release.glob(f"conf/{group}/*.yaml")]

    cases = [Case("interface", [] if short else sorted(options), (1,), (1,), kind="interface")]
    for name, overrides in runpy.run_path(str(release / "scripts" / "crash_test.py"))["CONFIGS"].items():
        workers = 2 if "workers" in name else 0
        case = job(re.sub(r"\W+", "-", name.lower()), f"{overrides} run.workers={workers}")
        case.short_ranks = {"everything": (1,), "dropout, BatchNorm": (2,)}.get(name, ())
        case.state_differs_by_rank = "Drift" in overrides
        cases.append(case)
    cases += [
        job("spirals", "experiment=spirals train.epochs=3"),
        job("stream", "experiment=stream train.max_steps=60 train.eval_every=25"),
        job("mail", "experiment=mail", predict="mail.csv"),
        job("gan", "experiment=gan train.epochs=2 train.batch_size=64", ranks=(1, 2, 3)),
        Case("own-loop", ranks=(1,), kind="own_loop"),
        job("multistep", "scheduler=multistep", pause="run.pause_at=610", predict="digits.npy"),
        job("table", "data=table data.path=prices.csv data.target=price train.epochs=5", predict="prices.csv",
            short_ranks=(1,)),
        job("groups", f"{mlp} {groups} scheduler=cosine", ranks=(1, 2, 3), short_ranks=(1,)),
        # At this width the gradients fill more than one of DDP's buckets.
        job("custom-groups", f"experiment=spirals model.width=600 train.epochs=2 train.batch_size=64 {groups}",
            ranks=(1, 2, 3)),
        job("class-weights", weighted, ranks=(1, 2, 3), short_ranks=(2,)),
        job("init-freeze", f"{mlp} model.batch_norm=true init.freeze=[hidden.0] seed=1", base, ranks=(1, 2, 3)),
        job("init-all", f"{base} train.epochs=4 init.parts=all", base, pause="run.pause_at=27"),
        job("gpt", gpt, predict="prompts.txt"),
        job("random-callback", f"{mlp} callbacks=[{{_target_:random_callback.RandomStart}}]"),
        job("search", search, pause="hydra.sweeper.n_trials=2", short_ranks=(1,)),
    ]  # fmt: skip
    if (project / "penguins.csv").exists():
        cases.append(job("penguins", "data=table data.path=penguins.csv data.target=species", predict="penguins.csv"))
    return cases
