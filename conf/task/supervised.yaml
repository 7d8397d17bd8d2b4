# The loss follows from the target. Add metrics of your own: {name: {_target_: my_module.function}}
metrics: {}
