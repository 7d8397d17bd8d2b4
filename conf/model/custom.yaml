# Your own nn.Module: model=custom model._target_=my_module.Net, with +model.<argument>=<value>.
_target_: ???
