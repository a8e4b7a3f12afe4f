# CIFAR-10 in a few minutes on one core: a complete chart, and a specialist for the animals that it confuses.
data: {name: cifar10, val: 10000, batch_size: 256, shift: 1, flip: true}
network: {name: fast, widths: [64, 128], depths: [2, 3], pools: [2, 2], mirror: true}
recipe: {optimizer: muon, lr: 0.02, muon_lr: 0.12, momentum: 0.7, warmup: 0.03, weight_decay: 0, label_smoothing: 0.1}
epochs: 4
charts:
  general: {}
  animals:
    targets: [bird, cat, deer, dog, frog, horse]
