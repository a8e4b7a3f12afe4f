# Handwritten digits that come with scikit-learn: a complete chart, a filter and two specialists.
data: {name: digits, val: 0.25, batch_size: 32}
network: {name: fast, widths: [16, 32], stride: 1}
recipe: {lr: 0.01}
epochs: 6
charts:
  general: {}
  filter:
    targets: [&round ["0", "3", "6", "8", "9"], &straight ["1", "2", "4", "5", "7"]]
  round: {targets: *round}
  straight: {targets: *straight}
