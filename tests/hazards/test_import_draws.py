"""Code that moves a global generator when it is imported makes a sweep's trial differ from the same run alone."""

import pytest

from tests.editing import JOB, NET, forget_imports, write, write_table
from tests.resuming import train

pytestmark = pytest.mark.usefixtures("project")

WARNING = "Importing net.py seeds or draws"


@pytest.mark.parametrize(
    ("top", "warns"),
    [
        ("import torch; torch.manual_seed(42)", True),
        ("import torch; PROJECTION = torch.randn(3)", True),
        ("import seeding", True),
        ("import numpy, random; numpy.random.seed(0); random.random()", False),
        ("import torch; FIXED = torch.randn(3, generator=torch.Generator().manual_seed(0))", False),
    ],
)
def test_it_warns_exactly_if_importing_first_would_change_the_run(caplog, top, warns):
    write({"net.py": f"{top}\n{NET}", "seeding.py": "import torch; torch.manual_seed(0)"})
    write_table()
    alone = train(*JOB)
    assert (WARNING in caplog.text) == warns
    assert (train(*JOB, "run.root=imported")["metrics"] != alone["metrics"]) == warns


def test_a_sweep_warns_once(cli):
    write({"net.py": f"import torch; torch.manual_seed(42)\n{NET}"})
    write_table()
    forget_imports()
    assert cli("-m", *JOB, "seed=0,1").err.count(WARNING) == 1


def test_a_datasets_file_is_watched_too(caplog):
    rows = "def rows():\n    return torch.utils.data.TensorDataset(torch.randn(60, 2), torch.arange(60) % 2)"
    write({"rows.py": f"import torch\ntorch.manual_seed(42)\n{rows}"})
    train("data=custom", "data.train._target_=rows.rows", "train.max_steps=2")
    assert "Importing rows.py seeds or draws" in caplog.text
