app_name: runner
header: ""
footer: ""
template: |
  Train a model. Run the same command again, and it continues where it was, to the bit.

  python -m runner [OVERRIDES]                        train, resume, or print a finished run's result
  python -m runner -m a=1,2 b=x,y                     sweep
  python -m runner inspect [OVERRIDES]                show the data, layers and schedules, without training
  python -m runner verify [OVERRIDES]                 check on a few steps that a config resumes exactly
  python -m runner find-lr [OVERRIDES]                suggest a learning rate, by a range test
  python -m runner board [ROOT]                       start TensorBoard, with runs labelled by what differs
  python -m runner sync ROOT [logger=NAME]            send existing runs to MLflow or W&B
  python -m runner list [ROOT] [--sort METRIC]        rank the runs under a folder (--json, --csv)
  python -m runner diff A B                           show how two runs differ: config, code, data, versions
  python -m runner evaluate RUN [FILE]                score the best weights on the test split, or on a file
  python -m runner predict RUN FILE --out OUT.csv     predict each row of a file
  python -m runner export RUN --out PATH              write a model that stands alone (.onnx for ONNX)
  python -m runner convert JOB.json                   print a FATE job as an experiment

  With --step N, evaluate, predict and export use the weights of that step, and with --stored-code the run's own
  copy of your code.
  With run.resume=fork, edited code or other data gets a run of its own.
  With run.mirror=s3://bucket/project, a run continues on any machine.

  Choose an option with group=option. A conf/ in the working directory adds your own.

  $APP_CONFIG_GROUPS
  Change a value with key=value, or add one with +key=value.

  $CONFIG
  --hydra-help lists Hydra's own flags.
