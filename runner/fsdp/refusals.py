"""What cannot be sharded, found before the first step."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.optim import SGD, Adam, AdamW, Optimizer

from runner.errors import UsageError, first_line
from runner.fsdp.loading import as_dtensor
from runner.fsdp.units import Unit, differentiable
from runner.spec.combined_optimizer import parts_of
from runner.state.codec import encode, is_dense
from runner.state.rng import fork_rng, seed_all
from runner.state.shards import gathered
from runner.state.tensor_file import DTYPES, checksum
from runner.train.parallel import NamedParameters


def refusal(problem: str, advice: str) -> UsageError:
    return UsageError(f"run.parallel=fsdp: {problem}. {advice}. run.parallel=ddp has no such limit.")


def check_parameters(root: nn.Module) -> None:
    for path, layer in root.named_modules():
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.sparse:
            raise refusal(f"{path} has sparse gradients, which cannot be sharded", "Give it sparse=false")
    for name, param in root.named_parameters():
        if not is_dense(param) or param.dtype not in DTYPES:
            kind = f"{type(param).__name__} of {param.dtype}"
            raise refusal(f"{name} is a {kind}, which cannot be sharded", "Give runner a model with plain parameters")
        if not param.ndim:
            raise refusal(f"{name} is a scalar, and parameters are sharded by rows", "Give it the shape [1]")
        if param._backward_hooks or param._post_accumulate_grad_hooks:
            raise refusal(f"{name} has a hook, which sharding would drop", "Put the hook on its layer's output")


def refuse_second_derivatives(block: Unit) -> None:
    """FSDP frees a block's parameters after its backward pass, although the graph of that pass still needs them."""

    def check(_: torch.Tensor) -> None:
        if torch.is_grad_enabled():
            problem = f"a backward pass with create_graph=True, as for a gradient penalty, goes through {block.path}"
            raise refusal(problem, "Leave that layer out of run.blocks, or set run.blocks=[]")

    def watch(_: nn.Module, __: object, output: object) -> None:
        for tensor in differentiable(output):
            tensor.register_hook(check)

    block.module.register_forward_hook(watch, prepend=True)


@contextlib.contextmanager
def watching_for_changes(units: Sequence[Unit]) -> Iterator[list[str]]:
    """Collects the parameters that a forward pass changes. It changes a gathered copy, so that would be lost."""
    changed: list[str] = []

    def watch(unit: Unit) -> Iterator[torch.utils.hooks.RemovableHandle]:
        before: dict[str, object] = {}

        def stamps() -> dict[str, object]:
            # A checksum of the parameter itself would share its memory with NumPy, and FSDP could not free that.
            return {name: (param._version, checksum(param.detach().clone())) for name, param in unit.parameters()}

        def compare(*_: object) -> None:
            changed.extend(name for name, stamp in stamps().items() if stamp != before[name])

        yield unit.module.register_forward_pre_hook(lambda *_: before.update(stamps()))
        yield unit.module.register_forward_hook(compare, prepend=True)

    with contextlib.ExitStack() as hooks:
        for unit in units:
            for handle in watch(unit):
                hooks.enter_context(handle)
        yield changed


def optimizer_problem(
    optimizer: Optimizer, params: NamedParameters, build: Callable[[NamedParameters], Optimizer], mesh: DeviceMesh
) -> str | None:
    """Try an optimizer that is not known to work on small parameters, whole and sharded. Every rank calls this."""
    if all(type(part) in (SGD, Adam, AdamW) for part in parts_of(optimizer)):
        return None

    def train(place: Callable[[torch.Tensor], torch.Tensor]) -> list[torch.Tensor]:
        def draw(param: nn.Parameter) -> torch.Tensor:
            shape = (2 * mesh.size() + 1, 4, *[1] * param.ndim)[: param.ndim]
            return place(torch.randn(shape, generator=generator).to(param.device))

        generator = torch.Generator().manual_seed(0)
        seed_all(0)
        small = [(name, nn.Parameter(draw(param), param.requires_grad)) for name, param in params]
        starts = [gathered(param.detach()).clone() for _, param in small]
        trial = build(small)
        for _ in range(3):
            for _, param in small:
                param.grad = draw(param) if param.requires_grad else None
            trial.step()
        encode([part.state_dict() for part in parts_of(trial)], "its state", sharded=True)
        return [gathered(param.detach()) - start for (_, param), start in zip(small, starts, strict=True)]

    with fork_rng(params[0][1].device if params else "cpu"):
        whole = train(lambda tensor: tensor)
        try:
            sharded = train(lambda tensor: as_dtensor(tensor, mesh))
        except Exception as error:
            return f"fails on sharded parameters ({first_line(error)})"
    # The tolerance allows for an optimizer that computes in bfloat16, as Muon does.
    if not all((one - other).norm() <= 0.05 * one.norm() + 1e-6 for one, other in zip(whole, sharded, strict=True)):
        return "takes other steps on sharded parameters than on whole ones"
    return None
