# Section 5.2 of the paper: six simple CNNs and one strong chart on CIFAR-10.
base: bases/experiment.yaml
charts:
  simple-1: {network: {name: simple_cnn, widths: [8], hidden: 32}, keep: 1}
  simple-2: {network: {name: simple_cnn, widths: [16], hidden: 32}, keep: 1}
  simple-3: {network: {name: simple_cnn, widths: [8, 16], hidden: 64}, keep: 1}
  simple-4: {network: {name: simple_cnn, widths: [16, 16], hidden: 32}, keep: 1}
  simple-5: {network: {name: simple_cnn, widths: [16, 32], hidden: 64}, keep: 1}
  simple-6: {network: {name: simple_cnn, widths: [16, 16, 32], hidden: 64}, keep: 1}
profiles:
  paper:
    charts:
      resnet20-v1: {keep: 1}
  cpu: &cpu
    charts:
      simple-1: &brief {epochs: 1, recipe: {label_smoothing: 0}}
      simple-2: *brief
      simple-3: *brief
      simple-4: *brief
      simple-5: *brief
      simple-6: *brief
      fresh-1:
        network: {widths: [64, 128], depths: [2, 3], pools: [2, 2], mirror: true}
        epochs: 6
        keep: {every: 6}
  long: *cpu
  smoke:
    charts:
      strong: {}
