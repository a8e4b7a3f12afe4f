# The `long` profile's CIFAR-10 chart, which has the shape of Keller Jordan's airbench94.
trainer: {check_val_every_n_epoch: 4}
charts:
  strong:
    network: {widths: [64, 256, 256], pools: [2, 2, 2], patch: 2, stride: 1, components: 12, mirror: true}
    epochs: 16
    recipe: {lr: 0.01, muon_lr: 0.11, label_smoothing: 0.2}
    training: {batch_size: 500, shift: 3}
    keep: 1
