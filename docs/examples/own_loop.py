"""The state manager, a schedule and the loader in a loop of your own. Kill it and run it again: python own_loop.py"""

import torch
from torch import nn

from runner import Checkpoints, Loader, ParamScheduler, RandomState, StateManager

STEPS = 600

torch.manual_seed(0)
x = torch.randn(500, 4)
loader = Loader({"x": x, "y": x.sum(1, keepdim=True)}, batch_size=32, seed=0)
model = nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 1))
optimizer = torch.optim.AdamW(model.parameters())
rate = ParamScheduler(lambda lr: optimizer.param_groups[0].update(lr=lr), "cosine", initial_value=0.01, length=STEPS)

state = StateManager()
state.register("model", model)
state.register("optimizer", optimizer)
state.register("rng", RandomState())

checkpoints, step = Checkpoints("outputs/own_loop"), 0
if found := checkpoints.load():
    step, stored = found
    state.load_state_dict(stored)

# Neither the loader nor the schedule has state: both are functions of the step.
for batch in loader.starting_at(step, STEPS):
    rate.apply(step)
    optimizer.zero_grad()
    nn.functional.mse_loss(model(batch["x"]), batch["y"]).backward()
    optimizer.step()
    step += 1
    if step % 100 == 0:
        checkpoints.save(step, state.state_dict())

print("error:", nn.functional.mse_loss(model.eval()(x), x.sum(1, keepdim=True)).item())
