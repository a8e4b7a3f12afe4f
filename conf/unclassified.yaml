# Section 5.4 of the paper: CIFAR-10 with images of CIFAR-100 as one more class, and filters that look for them.
base: bases/experiment.yaml
data:
  parts:
    - {name: cifar10}
    - {name: cifar100, collapse: unclassified, val: 0.2, max_train: 4000, max_val: 1000, max_test: 1000}
profiles:
  paper:
    base: bases/resnets.yaml
    grow:
      - {operation: committee, name: classic, members: [resnet20-v1, resnet20-v2, resnet56-v1, resnet56-v2]}
      - {operation: filter, name: filter-1, parent: resnet20-v1, targets: [unclassified], epochs: 200}
      - {operation: filter, name: filter-2, parent: resnet20-v2, targets: [unclassified], epochs: 200}
      - {operation: filter, name: filter-3, parent: resnet56-v1, targets: [unclassified], epochs: 200}
      - {operation: filter, name: filter-4, parent: resnet56-v2, targets: [unclassified], epochs: 200}
  cpu:
    charts:
      complete:
        network: {widths: [96, 192], depths: [3, 3], pools: [2, 2], mirror: true}
        epochs: 10
        recipe: {muon_lr: 0.095}
        training: {shift: 2}
  smoke:
    data:
      parts: [{name: cifar10}, {name: cifar100, collapse: unclassified, val: 0.2, max_train: 30, max_val: 10, max_test: 10}]
    charts:
      general: {targets: [airplane, automobile, bird, cat, deer, dog, frog, horse, ship, truck]}
    grow:
      - {operation: committee, name: classic, members: [general]}
      - {operation: filter, name: filter, parent: general, targets: [unclassified], epochs: 1}
