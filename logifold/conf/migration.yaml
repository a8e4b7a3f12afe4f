# Appendix A.2.1 of the paper: one CIFAR-10 chart, with its migrants, and with its specialists.
base: bases/experiment.yaml
profiles:
  paper:
    charts:
      resnet20-v1: {keep: 1}
    grow:
      - {operation: migrate, name: migrant, parent: resnet20-v1, times: 3, epochs: 200}
      - {operation: specialize, name: specialist, parent: resnet20-v1, epochs: 200}
      - {operation: committee, name: alone, members: [resnet20-v1]}
      - {operation: committee, name: specialized, members: [resnet20-v1, specialist]}
      - {operation: committee, name: migrated, members: [resnet20-v1, migrant-1, migrant-2, migrant]}
  cpu:
    charts:
      general:
        network: {widths: [64, 128], depths: [2, 3], pools: [2, 2], mirror: true}
        keep: {every: 4}
    grow: &steps
      - operation: migrate
        name: migrant
        parent: general
        times: 2
        epochs: 1
        keep: last
        recipe: &gentle {optimizer: muon, lr: 0.004, muon_lr: 0.025, momentum: 0.7, weight_decay: 0, label_smoothing: 0.1}
      - {operation: specialize, name: specialist, parent: general, frozen: false, epochs: 2, keep: last, recipe: *gentle}
      - {operation: committee, name: alone, members: [general]}
      - {operation: committee, name: specialized, members: [general, specialist]}
      - {operation: committee, name: migrated, members: [general, migrant-1, migrant]}
  long:
    base: bases/strong.yaml
    grow:
      - operation: migrate
        name: migrant
        parent: strong
        times: 2
        epochs: 1
        keep: last
        recipe: &faint {<<: *gentle, lr: 0.0005, muon_lr: 0.005, label_smoothing: 0.2}
        training: {rows: 8000}
      - {operation: specialize, name: specialist, parent: strong, frozen: false, epochs: 1, keep: last, recipe: *faint, training: {rows: 16000}}
      - {operation: committee, name: alone, members: [strong]}
      - {operation: committee, name: specialized, members: [strong, specialist]}
      - {operation: committee, name: migrated, members: [strong, migrant-1, migrant]}
  smoke:
    charts:
      general: {}
    grow: *steps
