# Four sites share no data, and each has seen only some of the handwritten digits that come with scikit-learn.
# No site's chart can name all ten, and an average lets each one guess at digits that it has never seen.
data: {name: digits, val: 0.25, batch_size: 32}
network: {name: fast, widths: [16, 32], stride: 1}
recipe: {lr: 0.01}
epochs: 6
charts:
  north: {targets: ["0", "1", "2", "3"], training: {rows: 200}}
  east: {targets: ["3", "4", "5", "6"], training: {rows: 200}}
  south: {targets: ["6", "7", "8", "9"], training: {rows: 200}}
  west: {targets: ["1", "5", "8", "9"], training: {rows: 200}}
