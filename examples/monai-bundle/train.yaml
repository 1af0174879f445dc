# A bundle's training config, with made-up images. It knows nothing of trainhooks.
imports: [$import torch]
cases: "$[{'image': image, 'label': (image > 0).float()} for image in torch.randn(8, 1, 16, 16)]"
loader: {_target_: DataLoader, dataset: "@cases", batch_size: 2, shuffle: true}
network: {_target_: torch.nn.Conv2d, in_channels: 1, out_channels: 1, kernel_size: 3, padding: 1}
optimizer: {_target_: torch.optim.Adam, params: $@network.parameters(), lr: 0.1}
evaluator:
  _target_: SupervisedEvaluator
  device: cpu
  val_data_loader: "@loader"
  network: "@network"
  postprocessing: {_target_: AsDiscreted, keys: pred, threshold: 0}
  key_val_metric:
    dice: {_target_: MeanDice, output_transform: "$monai.handlers.from_engine(['pred', 'label'])"}
trainer:
  _target_: SupervisedTrainer
  device: cpu
  max_epochs: 2
  train_data_loader: "@loader"
  network: "@network"
  optimizer: "@optimizer"
  loss_function: {_target_: DiceLoss, sigmoid: true}
  train_handlers: [{_target_: ValidationHandler, interval: 1, validator: "@evaluator"}]
initialize: [$monai.utils.set_determinism(seed=0)]
run: [$@trainer.run()]
