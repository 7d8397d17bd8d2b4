# null heeds WANDB_PROJECT, WANDB_ENTITY and WANDB_RUN_GROUP. The project is otherwise runner.
wandb:
  _logger_: true
  project: null
  entity: null
  group: null
