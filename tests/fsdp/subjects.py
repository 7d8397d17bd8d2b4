"""A user's modules, tasks, optimizers and callbacks, for the sharded jobs of these tests."""

import contextlib
import os
import random

import torch
from torch import nn
from torch.nn import functional

from runner.state.shards import local

RANK = int(os.environ.get("RANK", 0))


class Stack(nn.Module):
    """Its blocks give views, which are then changed in place. Two blocks share a weight, and one row cannot be cut."""

    def __init__(self):
        super().__init__()
        self.first, self.head = nn.Linear(5, 6), nn.Linear(6, 3)
        self.blocks = nn.ModuleList(nn.Linear(6, 6) for _ in range(4))
        self.blocks[3].weight = self.blocks[2].weight
        self.scale = nn.Parameter(torch.ones(1))
        # gloo has neither dtype. torch 2.11 cannot shard integers, for which there is `IntegerParameter`.
        shift = torch.arange(5, dtype=torch.int16)
        self.shift = nn.Buffer(shift) if torch.__version__ < "2.12" else nn.Parameter(shift, requires_grad=False)
        self.register_buffer("divisor", torch.tensor(9, dtype=torch.uint16))

    def forward(self, x):
        x = self.first(x + self.shift / self.divisor.float())[:, None]
        for block in self.blocks:
            x = block(x).relu_() + x
        return self.scale * self.head(x[:, 0])


class IntegerParameter(nn.Linear):
    def __init__(self):
        super().__init__(5, 3)
        self.codes = nn.Parameter(torch.arange(5), requires_grad=False)


class Noisy(nn.Module):
    """A block that reads a buffer that it changes, and draws from torch's generator and from Python's."""

    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(5, 5), nn.BatchNorm1d(5)
        self.register_buffer("gain", torch.ones(5))

    def forward(self, x):
        if self.training:
            self.gain.mul_(0.99)
            x = functional.dropout(x, 0.2) * random.uniform(0.5, 1.5)
        return self.norm(self.linear(x * self.gain.clone())).tanh()


def noisy_stack():
    return nn.Sequential(Noisy(), Noisy(), nn.Linear(5, 3))


def linear(bias_is_buffer):
    layer = nn.Linear(5, 3)
    if bias_is_buffer:
        del layer.bias
        layer.register_buffer("bias", torch.zeros(3))
    return layer


class LanguageModel(nn.Module):
    """A tiny GPT-2, whose embedding is tied to its head, with LoRA adapters if asked."""

    def __init__(self, lora=False):
        import peft
        import transformers

        super().__init__()
        dropouts = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
        config = transformers.GPT2Config(
            vocab_size=7, n_positions=5, n_embd=8, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0, **dropouts
        )
        self.gpt = transformers.GPT2LMHeadModel(config)
        if lora:
            self.gpt = peft.get_peft_model(self.gpt, peft.LoraConfig(r=2, fan_in_fan_out=True))

    def forward(self, x):
        return self.gpt(input_ids=(x * 2 + 3).long().clamp(0, 6)).logits[:, -1, :3]


class Tempered(nn.Module):
    """A task with a parameter of its own."""

    def __init__(self, schema):
        super().__init__()
        self.input, self.target = schema.inputs[0].key, schema.target.key
        self.gains = nn.Parameter(torch.ones(3))

    def forward(self, model, batch):
        return functional.cross_entropy(model(batch[self.input]) * self.gains, batch[self.target])


class Flawed(nn.Module):
    def __init__(self, flaw):
        super().__init__()
        self.flaw, self.head = flaw, nn.Linear(5, 3)
        self.blocks = nn.ModuleList(nn.Linear(5, 5) for _ in range(2))
        self.scale = nn.Parameter(torch.ones(() if flaw == "scalar" else 1))
        if flaw == "hook":
            self.scale.register_hook(lambda grad: 2 * grad)

    def forward(self, x):
        if self.flaw == "writes" and self.training:
            self.scale.data.mul_(0.9)
        if self.flaw == "reaches" and self.training:
            x = x @ self.blocks[0].weight
        outputs = [block(x) for block in (self.blocks[::-1] if self.flaw == "order" and RANK else self.blocks)]
        return self.scale * self.head(outputs[RANK if self.flaw == "choice" else 0])


class Penalised:
    def __init__(self, schema):
        self.input, self.target = schema.inputs[0].key, schema.target.key

    def __call__(self, model, batch):
        loss = functional.cross_entropy(model(batch[self.input]), batch[self.target])
        return loss + sum(param.square().sum() for param in model.blocks.parameters())


class GradientPenalised(Penalised):
    def __call__(self, model, batch):
        x = batch[self.input].clone().requires_grad_()
        with torch.enable_grad():
            (gradient,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        return gradient.square().mean()


class LocalNorm(torch.optim.Optimizer):
    """It scales each gradient by the norm of what this rank has of it."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for param in group["params"]:
                local(param).sub_(group["lr"] * local(param.grad) / local(param.grad).norm())


class Averaging:
    """It keeps copies of the sharded parameters, and uses the model on every rank as it would use a whole one."""

    def __init__(self):
        self.sums = {}

    def on_after_step(self, run):
        for name, param in run.model.named_parameters():
            self.sums[name] = self.sums.get(name, 0) + param.detach()

    def on_after_validation(self, run):
        model, x = run.model, torch.ones(2, 5, requires_grad=True)
        with torch.no_grad():
            run.log({"output": model(x).sum(), "features": model.blocks[0](model.first(x)).sum()})
        model(x).sum().backward()
        run.log({"saliency": x.grad.sum(), "sum": self.sums["head.weight"].sum()})
        run.log({"norm": model.blocks[0].weight.norm().item()})

    def state_dict(self):
        return self.sums

    def load_state_dict(self, state):
        self.sums = state


class Sizes:
    """Logs the share of the parameters and of the best weights that this rank holds."""

    def on_end(self, run):
        params, best = list(run.model.parameters()), run.validation.best.weights.values()
        whole = sum(param.numel() for param in params)
        with torch.no_grad():
            run.log({"held": sum(local(param).numel() for param in params) / whole})
        run.log({"held_best": sum(shard.rows.numel() for shard in best) / whole})


def spoil_a_shard(run):
    """The save of step 12 meets a NaN on rank 1 alone."""
    if run.step == 12 and run.rank == 1:
        with torch.no_grad():
            local(next(iter(run.optimizers["main"].state.values()))["momentum_buffer"]).fill_(torch.nan)


def fail_in_a_save(run):
    """Rank 1 fails as it begins the save of step 12, so rank 0's thread waits for a shard that never comes."""
    from runner.fsdp import saving

    def fail(*_, **__):
        raise ValueError("out of cheese")

    saving.GRACE_SECONDS = 0.2
    if run.step == 12 and run.rank == 1:
        run.checkpointer.saver.save = fail


class OwnDisks:
    """For this one run, each rank looks for the run's directory in a folder of its own."""

    def __init__(self):
        from runner.fsdp.strategy import FullySharded

        def check_elsewhere(strategy, directory):
            FullySharded.check_directory = check
            os.makedirs(folder := f"disk-{RANK}" if RANK else ".", exist_ok=True)
            with contextlib.chdir(folder):
                check(strategy, directory)

        check, FullySharded.check_directory = FullySharded.check_directory, check_elsewhere

    def on_start(self, run):
        pass


def replace_data(run):
    run.model.head.weight.data = 0.5 * run.model.head.weight.data


def call_on_rank_zero(run):
    from runner.fsdp import lockstep

    if run.rank == 0:
        waited, lockstep.MAX_WAIT_SECONDS = lockstep.MAX_WAIT_SECONDS, 0.1
        try:
            run.model(torch.ones(2, 5))
        finally:
            lockstep.MAX_WAIT_SECONDS = waited
