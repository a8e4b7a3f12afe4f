# The `cifar10` config, then about 30 minutes of freshly trained charts: a control for `logifold evolve`.
# `small` is no part of the control. It gives the society a cheap chart for `logifold compress`.
base: cifar10
out: runs/experiments/fresh
share: true
charts:
  fresh-1: &fresh {epochs: 6}
  fresh-2: *fresh
  fresh-3: *fresh
  fresh-4: *fresh
  fresh-5: *fresh
  small:
    network: {name: fast, widths: [32, 64], pools: [2, 2]}
