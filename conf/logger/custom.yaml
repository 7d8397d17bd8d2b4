# Your own subclass of runner.Logger.
_logger_: true
_target_: ???
