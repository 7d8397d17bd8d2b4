from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

import runner
from runner import RunError, UsageError
from runner.train.ddp import wrap_in_ddp
from runner.train.device_errors import may_have_broken_cuda
from runner.train.gradients import GradientAccumulator, PhaseLoss
from tests.devices import needs_real_gpu
from tests.editing import OWN_NET, OWN_TABLE, write_net, write_table

pytestmark = pytest.mark.usefixtures("project")

NO_MEMORY = [
    "CUDA out of memory. Tried to allocate 2.00 MiB.",
    "CUDA error: out of memory\nCUDA kernel errors might be asynchronously reported at some other API call",
    "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
    "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
]
BUSY = "CUDA error: CUDA-capable device(s) is/are busy or unavailable"


def failing(message):
    def fail(*_, **__):
        raise RuntimeError(message)

    return fail


@pytest.mark.parametrize("message", NO_MEMORY)
def test_a_library_that_finds_no_memory_in_a_step_names_the_remedy(message):
    with pytest.raises(RunError, match=r"^Out of memory.*train\.accumulate"):
        runner.run([], callbacks=[failing(message)])
    assert not may_have_broken_cuda(RuntimeError(message))


@pytest.mark.parametrize(
    ("device", "overrides", "is_named"),
    [
        ("cpu", [], False),
        pytest.param("cuda", [], True, marks=pytest.mark.cuda),
        pytest.param("cuda", ["run.graph=false"], False, marks=pytest.mark.cuda),
        pytest.param("cuda", OWN_NET + OWN_TABLE, False, marks=pytest.mark.cuda),
    ],
)
def test_a_graph_s_memory_is_named_only_where_there_may_be_a_graph(device, overrides, is_named):
    write_net()
    write_table()
    with pytest.raises(RunError, match=r"^Out of memory") as caught:
        runner.run([f"run.device={device}", *overrides], callbacks=[failing(NO_MEMORY[0])])
    assert ("run.graph=false frees" in str(caught.value)) == is_named


@pytest.mark.parametrize("message", [*NO_MEMORY, BUSY])
def test_a_gpu_that_is_full_before_the_first_batch_is_not_blamed_on_the_batch(monkeypatch, message):
    monkeypatch.setattr("runner.model.preparation.prepare_model", failing(message))
    with pytest.raises(RunError, match=r"^There is no room.*nvidia-smi") as caught:
        runner.run([])
    assert str(caught.value).endswith(message.splitlines()[0])


@pytest.mark.cuda
def test_a_gpu_without_room_for_a_context_gives_a_message_and_leaves_no_run(cli, monkeypatch):
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", failing(NO_MEMORY[1]))
    done = cli("run.device=cuda")
    assert done.status == 1
    assert "Error: There is no room on cuda:0" in done.err
    assert not list(Path().glob("outputs/[!.]*"))


@pytest.mark.cuda
@needs_real_gpu
def test_a_model_that_does_not_fit_on_the_gpu_is_not_blamed_on_the_batch():
    Path("mine.py").write_text(
        "import torch\nclass Huge(torch.nn.Module):\n    def __init__(self):\n        super().__init__()\n"
        "        torch.empty(2**42, dtype=torch.uint8, device='cuda')\n"
    )
    with pytest.raises(RunError, match=r"^There is no room on cuda:0.*smaller model"):
        runner.run(["run.device=cuda", "model=custom", "model._target_=mine.Huge"])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=[pytest.mark.cuda, needs_real_gpu])])
def test_sparse_gradients_under_nccl_are_refused_with_the_remedy(monkeypatch, request, device):
    if device == "cpu":
        monkeypatch.setattr(dist, "get_backend_config", lambda: "cpu:nccl")
    else:
        dist.init_process_group("cuda:nccl", store=dist.HashStore(), rank=0, world_size=1)
        request.addfinalizer(dist.destroy_process_group)
    table = nn.Embedding(8, 4, sparse=True).to(device)
    loss, example = PhaseLoss(lambda batch: table(batch["x"]).sum()), {"x": torch.arange(2, device=device)}
    with pytest.raises(UsageError, match=r"^model: .*\[8, 4\] has sparse gradients.*NCCL.*sparse=false"):
        wrap_in_ddp(loss, [table.weight], GradientAccumulator(), example, [])
