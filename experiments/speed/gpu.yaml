# A CIFAR-10 society for a minute of one large GPU. The widths are those of Keller Jordan's airbench95.
data: {name: cifar10, val: 2000, batch_size: 1000, shift: 4, flip: true, cutout: 8}
network: {name: fast, widths: [128, 384, 384], depths: [3, 3, 3], pools: [2, 2, 2], patch: 2, stride: 1, components: 12}
recipe: {optimizer: muon, lr: 0.01, muon_lr: 0.12, momentum: 0.7, warmup: 0.03, weight_decay: 0, label_smoothing: 0.2}
epochs: 32
views: [mirror, shift]
trainer: {benchmark: true, check_val_every_n_epoch: 8, enable_progress_bar: false}
charts:
  general: {}
