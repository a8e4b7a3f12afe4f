# Section 5.3.4 of the paper: a filter and specialists, the evolved CIFAR-10 society among them, and no complete chart.
base: [bases/generalist.yaml, bases/grey_specialists.yaml]
include: [evolved]
grow:
  - operation: filter
    name: filter
    parent: generalist
    targets:
      - &digits ["0", "1", "2", "3", "4", "5", "6", "7", "8", "9"]
      - &clothes [t-shirt, trouser, pullover, dress, coat, sandal, shirt, sneaker, bag, ankle-boot]
    training: {rows: 12000}
  - {operation: deactivate, members: [generalist]}
profiles:
  paper:
    charts:
      digits-2: {targets: *digits, network: {name: resnet_v2, depth: 20}, keep: 1}
      digits-3: {targets: *digits, network: {name: resnet_v1, depth: 56}, keep: 1}
      digits-4: {targets: *digits, network: {name: resnet_v2, depth: 56}, keep: 1}
      clothes-2: {targets: *clothes, network: {name: resnet_v2, depth: 20}, keep: 1}
      clothes-3: {targets: *clothes, network: {name: resnet_v1, depth: 56}, keep: 1}
      clothes-4: {targets: *clothes, network: {name: resnet_v2, depth: 56}, keep: 1}
  cpu:
    charts:
      digits: {keep: {every: 3}}
      clothes: {keep: {every: 5}}
      clothes-2:
        targets: *clothes
        network: {widths: [64, 128], depths: [2, 3], pools: [2, 1], components: 12, mirror: true}
        epochs: 9
        recipe: {muon_lr: 0.09}
        training: {shift: 1, flip: true}
        keep: {every: 9}
      fresh-1: &fresh
        targets: [airplane, automobile, bird, cat, deer, dog, frog, horse, ship, truck]
        network: {widths: [64, 128], depths: [2, 3], pools: [2, 2], mirror: true}
        epochs: 6
        training: {shift: 1, flip: true}
        keep: {every: 6}
      fresh-2: *fresh
      fresh-3: *fresh
