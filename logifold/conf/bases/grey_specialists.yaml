# The union's specialists for MNIST and Fashion-MNIST, and the filter that sends each input to its data set.
charts:
  digits: {targets: &digits ["0", "1", "2", "3", "4", "5", "6", "7", "8", "9"]}
  clothes: {targets: &clothes [t-shirt, trouser, pullover, dress, coat, sandal, shirt, sneaker, bag, ankle-boot]}
grow:
  - {operation: filter, name: filter, parent: generalist, targets: [*digits, *clothes], training: {rows: 12000}}
profiles:
  paper:
    charts:
      digits: {keep: 1}
      clothes: {keep: 1}
  cpu: &cpu
    charts:
      digits:
        network: {widths: [32, 64], pools: [2, 2], components: 8}
        epochs: 3
        training: {shift: 1}
      clothes:
        network: {widths: [64, 96], pools: [2, 2], components: 12, mirror: true}
        epochs: 5
        recipe: {muon_lr: 0.1}
        training: {flip: true}
  long: *cpu
