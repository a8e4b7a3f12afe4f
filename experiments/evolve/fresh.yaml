# The `cifar10` config, then about 15 minutes of freshly trained charts: a control for `logifold evolve`.
# `small` is no part of the control. It gives the society a cheap chart for `logifold compress`.
data: {name: cifar10, val: 10000, batch_size: 256, shift: 1, flip: true}
network: {name: fast, widths: [64, 128], depths: [2, 3], pools: [2, 2], mirror: true}
recipe: {optimizer: muon, lr: 0.02, muon_lr: 0.12, momentum: 0.7, warmup: 0.03, weight_decay: 0, label_smoothing: 0.1}
epochs: 4
charts:
  general: {}
  animals:
    targets: [bird, cat, deer, dog, frog, horse]
  fresh-1: {epochs: 6}
  fresh-2: {epochs: 6}
  fresh-3: {epochs: 6}
  small:
    network: {name: fast, widths: [32, 64], pools: [2, 2]}
