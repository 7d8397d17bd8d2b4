import sys

import pytest
import torch

from tests.editing import JOB, NET, write, write_table
from tests.resuming import train


@pytest.fixture(autouse=True)
def _files(project):
    write_table()
    yield
    torch.set_default_dtype(torch.float32)


SETTING = """
import torch

class Setting(Net):
    def __init__(self, in_features, out_features, double):
        if double:
            torch.set_default_dtype(torch.float64)
            torch.autograd.set_detect_anomaly(True)
            torch.backends.mkldnn.enabled = False
        super().__init__(in_features, out_features)
        self.float()

def no_gradients(run):
    torch.set_grad_enabled(False)
"""


def test_what_a_constructor_or_a_callback_sets_does_not_reach_the_next_run():
    write({"net.py": NET + SETTING})
    job = [*JOB, "model._target_=net.Setting", "callbacks=[{_target_:net.no_gradients,event:end}]"]
    first = train(*job, "+model.double=false")
    assert train(*job, "+model.double=true")["metrics"] != first["metrics"]
    assert train(*job, "+model.double=false", "run.root=later")["metrics"] == first["metrics"]
    assert (torch.is_anomaly_enabled(), torch.backends.mkldnn.enabled) == (False, True)


@pytest.mark.parametrize("folder", [".", "site-packages"])
def test_what_an_import_sets_stays_for_the_next_run(project, folder):
    write({f"{folder}/net.py": f"import torch\ntorch.set_default_dtype(torch.float64)\n{NET}        self.float()"})
    sys.path.insert(0, str(project / folder))
    assert train(*JOB)["metrics"] == train(*JOB, "run.root=later")["metrics"]
    assert torch.get_default_dtype() is torch.float64


def test_so_does_what_a_library_sets_when_a_constructor_imports_it(project):
    net = NET.replace("        super()", "        import doubling\n        super()") + "        self.float()"
    write({"net.py": net, "site-packages/doubling.py": "import torch\ntorch.set_default_dtype(torch.float64)"})
    sys.path.insert(0, str(project / "site-packages"))
    assert train(*JOB)["metrics"] == train(*JOB, "run.root=later")["metrics"]
