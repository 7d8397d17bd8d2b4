# Your own training step: task=custom task._target_=my_module.MyTask, with +task.<argument>=<value>.
_target_: ???
