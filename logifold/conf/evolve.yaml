# Three small charts on scikit-learn's digits, trained briefly, which the society then improves on by itself.
data: {name: digits, val: 0.3, batch_size: 32}
network: {name: fast, widths: [8, 16], patch: 2, stride: 1}
recipe: {lr: 0.005}
epochs: 2
trainer: {enable_progress_bar: false}
charts:
  convolutional: {keep: 1}
  dense: {network: {name: mlp, widths: [32]}, keep: 1}
  simple: {network: {name: simple_cnn, widths: [8], hidden: 32}, keep: 1}
grow:
  - {operation: evolve, name: evolve, minutes: 1.5}
