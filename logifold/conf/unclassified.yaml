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
  cpu: &cpu
    include: [evolved]
    grow:
      - {operation: committee, name: classic, members: [evolved]}
      - operation: filter
        name: filter
        parent: evolved
        targets: [unclassified]
        frozen: false
        balance: true
        epochs: 3
        keep: last
        recipe: {optimizer: muon, lr: 0.01, muon_lr: 0.04, momentum: 0.7, weight_decay: 0}
  long: *cpu
  smoke:
    data:
      parts: [{name: cifar10}, {name: cifar100, collapse: unclassified, val: 0.2, max_train: 30, max_val: 10, max_test: 10}]
    charts:
      general: {targets: [airplane, automobile, bird, cat, deer, dog, frog, horse, ship, truck]}
    grow:
      - {operation: committee, name: classic, members: [general]}
      - {operation: filter, name: filter, parent: general, targets: [unclassified], epochs: 1}
