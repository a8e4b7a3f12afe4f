# Section 5.3.2 of the paper: a generalist, a filter made from it, and a specialist for each data set.
base: [bases/generalist.yaml, bases/grey_specialists.yaml]
profiles:
  paper:
    charts:
      resnet20-v1: {targets: &cifar10 [airplane, automobile, bird, cat, deer, dog, frog, horse, ship, truck], keep: 1}
  cpu: &cpu
    charts:
      # The chart of this name in the `cifar10` config, which is a specialist here.
      general:
        targets: *cifar10
        network: {widths: [64, 128], depths: [2, 3], pools: [2, 2], mirror: true}
        training: {shift: 1, flip: true}
  long: *cpu
  smoke:
    charts:
      general: {targets: *cifar10}
