# Fashion-MNIST in a few minutes on one core: a complete chart, and a specialist for the tops that it confuses.
data: {name: fashion_mnist, val: 10000, batch_size: 256, flip: true}
network: {name: fast, widths: [48, 96], pools: [2, 1], patch: 3, components: 8, mirror: true}
recipe: {optimizer: muon, lr: 0.02, muon_lr: 0.14, momentum: 0.7, warmup: 0.03, weight_decay: 0, label_smoothing: 0.1}
epochs: 4
charts:
  general: {}
  tops:
    targets: [t-shirt, pullover, dress, coat, shirt]
