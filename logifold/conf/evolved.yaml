# Appendix A.2.2 of the paper: base charts for CIFAR-10, and the society that grows from them.
base: bases/experiment.yaml
profiles:
  paper:
    base: bases/resnets.yaml
    # The paper does not list its operations, so the society chooses them.
    grow:
      - {operation: committee, name: base, members: [resnet20-v1, resnet20-v2, resnet56-v1, resnet56-v2]}
      - {operation: evolve, name: evolve, epochs: 800}
  cpu:
    base: cifar10
    grow:
      - {operation: committee, name: base, members: [general, animals]}
      - {operation: evolve, name: evolve, minutes: 30, training: {shift: 2}}
  long:
    base: bases/strong.yaml
    grow:
      - {operation: committee, name: base, members: [strong]}
      - {operation: evolve, name: evolve, minutes: 6}
  smoke:
    charts:
      general: {}
    grow:
      - {operation: committee, name: base, members: [general]}
      - {operation: evolve, name: evolve, epochs: 1}
