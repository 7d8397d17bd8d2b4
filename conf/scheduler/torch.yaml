# One of torch's own schedulers: scheduler.lr._target_=torch.optim.lr_scheduler.StepLR scheduler.lr.step_size=100
lr:
  _target_: torch.optim.lr_scheduler.CosineAnnealingLR
  unit: step  # it is stepped after each update; or epoch
