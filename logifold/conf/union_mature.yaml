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
  cpu: &cpu
    charts:
      digits: {keep: {every: 3}}
      clothes: {keep: {every: 5}}
  long: *cpu
