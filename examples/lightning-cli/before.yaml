seed_everything: 0
trainer:
  max_epochs: 2
  log_every_n_steps: 4
  callbacks:
    - class_path: LearningRateMonitor
      init_args: {logging_interval: step}
    - class_path: ModelCheckpoint
      init_args: {dirpath: checkpoints, monitor: val/acc, mode: max, save_last: true}
  logger:
    class_path: lightning.pytorch.loggers.CometLogger
    init_args: {project: digits}
    dict_kwargs: {offline_directory: runs}
