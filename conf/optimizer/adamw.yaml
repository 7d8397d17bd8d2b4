_target_: torch.optim.AdamW
lr: 0.002
betas: [0.9, 0.999]
eps: 1.0e-8
weight_decay: 0.01
groups: []  # [{name: biases, match: "*.bias", weight_decay: 0}]
