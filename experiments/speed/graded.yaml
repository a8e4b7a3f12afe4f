# The fresh charts, with two that skip the mirrored pass and so cost half as much: members of three costs.
base: ../evolve/fresh.yaml
out: runs/experiments/graded
charts:
  medium-1: &medium
    epochs: 6
    network: {name: fast, widths: [64, 128], depths: [2, 3], pools: [2, 2]}
  medium-2: *medium
