from pathlib import Path

import pytest
import torch

import runner
from runner.state.tf32 import set_tf32, using_tf32
from tests.runs import assert_same_run, history

SWITCHES = [
    "pass",
    "torch.set_float32_matmul_precision('high')",
    "torch.set_float32_matmul_precision('medium')",
    "torch.backends.cuda.matmul.allow_tf32 = True",
    "torch.backends.cudnn.allow_tf32 = False",
    "torch.backends.fp32_precision = 'tf32'",
    "torch.backends.fp32_precision = 'ieee'",
    "torch.backends.cudnn.fp32_precision = 'tf32'",
    "torch.backends.cuda.matmul.fp32_precision = 'tf32'",
    "torch.backends.cudnn.conv.fp32_precision = 'ieee'",
]
OPERATIONS = (torch.backends.cuda.matmul, torch.backends.cudnn.conv, torch.backends.cudnn.rnn)


@pytest.fixture(autouse=True)
def _restoring_the_switches():
    with using_tf32(False):
        torch.backends.cudnn.allow_tf32 = True  # As in a new process.
        torch.backends.cuda.matmul.fp32_precision = torch.backends.mkldnn.matmul.fp32_precision = "none"
        yield


def read_switches():
    def old(read):
        try:
            return read()
        except RuntimeError:
            return "refused"

    owners = (*OPERATIONS, torch.backends, torch.backends.cudnn, torch.backends.mkldnn.matmul)
    reads = (
        lambda: torch.backends.cuda.matmul.allow_tf32,
        lambda: torch.backends.cudnn.allow_tf32,
        torch.get_float32_matmul_precision,
    )
    return [*map(old, reads), *(owner.fp32_precision for owner in owners)]


@pytest.mark.parametrize("enabled", [False, True])
@pytest.mark.parametrize("switch", SWITCHES)
def test_both_interfaces_agree_in_the_block_and_the_callers_switches_come_back(switch, enabled):
    exec(switch)
    before = read_switches()
    with using_tf32(enabled):
        inside = read_switches()
        exec(switch)
        set_tf32(enabled)
        assert read_switches() == inside
    assert inside[:3] == [enabled, enabled, "high" if enabled else "highest"]
    assert [precision == "tf32" for precision in inside[3:6]] == [enabled] * 3
    assert read_switches() == before


MODULE = """
import torch
{switch}
torch.backends.cudnn.benchmark = True

def log(run):
    backends = torch.backends
    tf32 = [backends.cuda.matmul.allow_tf32, backends.cudnn.allow_tf32, backends.cudnn.conv.fp32_precision == "tf32"]
    run.log({{"tf32": sum(tf32), "benchmark": backends.cudnn.benchmark}})
"""


@pytest.mark.cuda
@pytest.mark.parametrize(("switch", "precision"), [(SWITCHES[1], "fp32"), (SWITCHES[5], "fp32"), (SWITCHES[6], "tf32")])
def test_train_precision_decides_alone_and_in_a_sweep(cli, monkeypatch, switch, precision):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
    Path("mine.py").write_text(MODULE.format(switch=switch))
    job = ["run.device=cuda", "train.max_steps=4", f"train.precision={precision}", "callbacks=[{_target_:mine.log}]"]
    alone = runner.run(job)
    assert (history(alone)[-1]["tf32"], history(alone)[-1]["benchmark"]) == (3 * (precision == "tf32"), 0)
    exec(switch)
    assert cli("-m", *job, "run.root=swept").status == 0
    assert_same_run(alone, Path("swept", Path(alone["dir"]).name))
