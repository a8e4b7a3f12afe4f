# The paper's four base models for CIFAR-10.
charts:
  resnet20-v1:
    targets: &cifar10 [airplane, automobile, bird, cat, deer, dog, frog, horse, ship, truck]
    network: {name: resnet_v1, depth: 20}
    keep: 1
  resnet20-v2: {targets: *cifar10, network: {name: resnet_v2, depth: 20}, keep: 1}
  resnet56-v1: {targets: *cifar10, network: {name: resnet_v1, depth: 56}, keep: 1}
  resnet56-v2: {targets: *cifar10, network: {name: resnet_v2, depth: 56}, keep: 1}
