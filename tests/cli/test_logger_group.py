import pytest

from runner.cli.composing import BUILT_IN, Composer
from runner.errors import UsageError
from runner.rundir.identity import run_id

LIGHTNING = {"wandb": {"_target_": "lightning.pytorch.loggers.WandbLogger"}}
MINE = {"_target_": "mine.Mine"}


def write(project, name, text):
    (path := project / "conf" / name).parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def compose(*overrides):
    """runner's loggers, and the user's own `logger`, which alone may change the id."""
    job = Composer().job(overrides)
    return job.config.run.loggers, job.raw.get("logger", "absent")


def test_loggers_are_no_part_of_the_id(project):
    job = Composer().job(["logger=[mlflow,wandb,histograms,custom]", "logger.wandb.project=p", "logger._target_=a.B"])
    assert job.config.run.loggers == {
        "mlflow": {"experiment": None},
        "wandb": {"project": "p", "entity": None, "group": None},
        "histograms": {"every": None},
        "custom": {"_target_": "a.B"},
    }
    assert run_id(job.raw) == run_id(Composer().job([]).raw)


def test_every_way_to_choose_a_logger(project):
    write(project, "experiment/a.yaml", "# @package _global_\ndefaults: [override /logger: mlflow]\n")
    assert compose("experiment=a") == compose("+logger=mlflow") == ({"mlflow": {"experiment": None}}, "absent")
    assert compose("experiment=a", "logger=null") == compose("logger=null") == ({}, "absent")
    assert compose("logger._target_=mine.Mine", "+logger.a=1") == ({"custom": MINE | {"a": 1}}, "absent")
    write(project, "logger/mine.yaml", "_target_: mine.Mine\n")
    assert compose("logger=[mine,histograms]") == ({"custom": MINE, "histograms": {"every": None}}, "absent")


@pytest.mark.parametrize(
    ("overrides", "value"),
    [
        (["+logger=csv"], "csv"),
        (["+logger=null"], None),
        (["+logger=[a,b]", "logger.0=c"], ["c", "b"]),
        (["++logger=wandb"], "wandb"),
        (["+logger=wandb", "+backend=${logger}"], "wandb"),
        (["+logger._target_=mine.Mine"], MINE),
        (["experiment=own", "logger=wandb", "sampler=balanced"], "wandb"),
        (["experiment=own", "~logger"], "absent"),
    ],
)
def test_a_key_of_that_name_stays_the_users(project, overrides, value):
    write(project, "experiment/own.yaml", "# @package _global_\nlogger: csv\n")
    assert compose(*overrides) == ({}, value)


def test_a_group_of_that_name_stays_the_users(project):
    write(project, "logger/wandb.yaml", repr(LIGHTNING))
    assert compose("+logger=wandb") == ({}, LIGHTNING)
    primary = (BUILT_IN / "config.yaml").read_text()
    write(project, "config.yaml", primary.replace("  - experiment:", "  - logger: null\n  - experiment:"))
    assert compose("logger=wandb") == ({}, LIGHTNING)
    assert compose("logger=[wandb,mlflow]") == ({"mlflow": {"experiment": None}}, LIGHTNING)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["logger=mlfow"], "Did you mean 'mlflow'"),
        (["logger=wandb", "+logger.wandb.api_key=a"], "logger.wandb.api_key"),
        (["logger=histograms", "logger.histograms.every=0"], "logger.histograms.every"),
        (["logger=custom"], r"Add logger\._target_="),
    ],
)
def test_a_mistake_names_its_key(project, overrides, message):
    with pytest.raises(UsageError, match=message):
        compose(*overrides)
