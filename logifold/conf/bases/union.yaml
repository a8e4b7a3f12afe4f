# MNIST, Fashion-MNIST and CIFAR-10 as one data set of 30 classes. The sizes are those of each part.
base: experiment.yaml
data:
  parts: [{name: mnist}, {name: fashion_mnist}, {name: cifar10}]
profiles:
  paper:
    data: {max_train: 40000, max_val: 3333}
  cpu: &cpu
    # A mirrored digit is another digit or none, so each chart chooses its own augmentation.
    data: {max_train: 40000, max_val: 3333, shift: 0, flip: false}
  long: *cpu
