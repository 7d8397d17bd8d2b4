"""`run.activation_checkpointing` and `run.blocks`, in one process."""

import copy

import pytest
import torch
from torch import nn

import runner
from runner.errors import UsageError
from runner.model.blocks import find_blocks
from runner.performance.activation_checkpointing import checkpoint_activations
from tests.distributed.cases import BASE, MLP, write_data
from tests.runs import assert_same_run

NOISY = [*BASE, "model=custom", "model._target_=tests.fsdp.subjects.noisy_stack"]


@pytest.mark.parametrize("case", [[*MLP, "model.dropout=0.3", "model.batch_norm=true"], NOISY], ids=["built-in", "own"])
def test_recomputing_changes_no_bit_of_dropout_or_of_buffers(project, case):
    write_data(project)
    assert_same_run(runner.run([*case, "run.root=on", "run.activation_checkpointing=true"]), runner.run(case))


def test_a_block_keeps_only_its_input_for_the_backward_pass():
    def saved_values(model):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: sizes.append(tensor.numel()), lambda _: None):
            model(torch.ones(100, 2, requires_grad=True))
        return sum(sizes)

    model = nn.Sequential(*(nn.Sequential(nn.Linear(2, 50), nn.Tanh(), nn.Linear(50, 2)) for _ in range(2)))
    assert saved_values(model) > 2 * 100 * 50
    checkpoint_activations(model, find_blocks(model, "auto").values())
    assert saved_values(model) == 2 * 100 * 2


def test_running_out_of_memory_names_the_options_that_save_it(project):
    def allocate(run):
        raise MemoryError

    write_data(project)
    with pytest.raises(runner.RunError, match=r"run\.activation_checkpointing=true.*run\.parallel=fsdp"):
        runner.run(MLP, callbacks=[allocate])


def encoder():
    layers = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 2)
    return nn.ModuleDict({"embed": nn.Linear(3, 4), "encoder": layers, "head": nn.Linear(4, 3)})


@pytest.mark.parametrize(
    ("patterns", "paths"),
    [
        ("auto", ["encoder.layers.0", "encoder.layers.1"]),
        ("encoder.layers", ["encoder.layers.0", "encoder.layers.1"]),
        (["head", "encoder", "*.linear1"], ["encoder", "head"]),
        (["*.linear1"], ["encoder.layers.0.linear1", "encoder.layers.1.linear1"]),
        ([], []),
    ],
)
def test_blocks_are_the_outermost_layers_that_repeat_or_match(patterns, paths):
    assert list(find_blocks(encoder(), patterns)) == paths


def test_a_pattern_that_matches_nothing_is_refused():
    with pytest.raises(UsageError, match=r"run\.blocks: no layer with parameters matches 'haed'.*head"):
        find_blocks(encoder(), ["haed"])


class OwnDropout(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.generator = torch.Generator().manual_seed(0)

    def forward(self, x):
        return (super().forward(x) * torch.rand(x.shape, generator=self.generator)).tanh()


def test_a_blocks_own_generator_draws_the_same_numbers_again():
    plain = nn.Sequential(OwnDropout(), OwnDropout())
    checkpointed = copy.deepcopy(plain)
    checkpoint_activations(checkpointed, checkpointed.children())
    for model in plain, plain, checkpointed, checkpointed:
        model(torch.ones(3, 4)).sum().backward()
    assert torch.equal(plain[0].weight.grad, checkpointed[0].weight.grad)
