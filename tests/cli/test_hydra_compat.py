"""One test for each difference between Hydra's versions. scripts/test_versions.sh runs them on both."""

import argparse
import sys
from pathlib import Path

import pytest

from runner.cli.composing import Composer
from tests.runs import shell

CUSTOM_OPTIMIZER = ["optimizer._target_=torch.optim.SGD", "+optimizer.momentum=0.5", "train.max_steps=1"]


def test_hydra_has_the_defaults_of_1_3_or_later_and_does_not_warn(project):
    assert Composer().compose([]).hydra.runtime.version_base in ("1.3", "1.4")
    done = shell("--cfg", "job")
    assert (done.returncode, done.stderr) == (0, "")


def test_hydras_parser_is_built_with_its_lazy_help_text(cli):
    assert "Install or Uninstall shell completion" in cli("--hydra-help").out


@pytest.mark.skipif(sys.version_info < (3, 14), reason="argparse checks help texts since Python 3.14")
def test_argparse_still_checks_the_help_texts_of_other_parsers(cli):
    assert cli("--help").status == 0
    with pytest.raises(ValueError, match="badly formed help"):
        argparse.ArgumentParser().add_argument("--flag", help="100%")


@pytest.mark.parametrize("flags", [[], ["-m"]])
def test_shorthands_apply_when_hydra_composes_the_config_again(cli, flags):
    """`env_set` makes a run go through `Hydra.run`, and a sweep through a launcher."""
    done = cli(*flags, *CUSTOM_OPTIMIZER, "scheduler=null", "+hydra.job.env_set.UNUSED=1")
    assert done.status == 0, done.err
    assert "already finished" in cli(*CUSTOM_OPTIMIZER, "scheduler=null").err
    assert len(list(Path("outputs").glob("*/result.json"))) == 1
