# No experiment of the paper's: the unions' charts in one society of 30 members, for benchmarks. Use profile=cpu.
base: [union_specialists, union_generalists]
charts:
  animals:
    targets: [bird, cat, deer, dog, frog, horse]
    network: &network {widths: [64, 128], depths: [2, 3], pools: [2, 2], mirror: true}
    training: &training {shift: 1, flip: true}
  fresh-1:
    targets: [airplane, automobile, bird, cat, deer, dog, frog, horse, ship, truck]
    network: *network
    training: *training
    epochs: 6
    keep: {every: 2}
