import subprocess
import sys

import pytest

from runner.errors import UsageError
from runner.model.options import HYPERPARAMETERS, parse_model


@pytest.mark.parametrize("name", ["mlp", "cnn", "text", "gpt"])
def test_a_built_in_option_has_only_known_hyperparameters(option, name):
    assert parse_model(option(name)).layers
    assert option(name).keys() - {"layers"} <= HYPERPARAMETERS.keys()


@pytest.mark.parametrize(
    ("raw", "message"),
    [
        ({"layers": [], "width": 0}, "model.width: must be at least 1"),
        ({"layers": [], "dropout": 1}, "model.dropout: must be at least 0 and below 1"),
        ({"layers": [], "batch_norm": "yes"}, "model.batch_norm: expected true or false"),
        ({"layers": [], "imports": ["my/layers.py"]}, r"model.imports\[0\]: must be a module's name"),
        ({"width": 3}, "model.layers: expected a list"),
        ({"_target_": "a.B", "layers": [{"layer": "Linear"}]}, "choose model=custom"),
        ("mlp", "model: expected a mapping"),
    ],
)
def test_a_mistake_names_its_key(raw, message):
    with pytest.raises(UsageError, match=message):
        parse_model(raw)


def test_a_module_keeps_arguments_that_look_like_hyperparameters():
    arguments = {"_target_": "a.B", "width": 0.5, "layers": [2, 2]}
    options = parse_model(arguments | {"imports": ["c"]})
    assert (options.target, options.imports) == (arguments, ["c"])


def test_options_import_no_torch():
    code = "import sys, runner.model.options; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
