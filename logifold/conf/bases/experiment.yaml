# What all the paper's experiments have in common. docs/paper.md describes them.
profile: cpu
share: true
data: {name: cifar10}
profiles:
  paper:
    out: runs/paper/CONFIG
    data: {val: 10000, batch_size: 32, shift: 3, flip: true}
    network: {name: resnet_v1}
    recipe: {optimizer: adam, schedule: steps, weight_decay: 0.0002}
    epochs: 200
  cpu: &cpu
    out: runs/experiments/CONFIG
    data: {val: 10000, batch_size: 256, shift: 1, flip: true}
    recipe: {optimizer: muon, lr: 0.02, muon_lr: 0.12, momentum: 0.7, warmup: 0.03, weight_decay: 0, label_smoothing: 0.1}
    epochs: 4
  long:
    <<: *cpu
    out: runs/long/CONFIG
  smoke:
    out: runs/smoke/CONFIG
    data: {max_train: 300, max_val: 100, max_test: 100, batch_size: 32}
    network: {name: fast, widths: [8]}
    recipe: {lr: 0.01}
    epochs: 1
