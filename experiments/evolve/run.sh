#!/bin/sh
# Grow the `cifar10` config's society in four ways, and test them. Run it from the repository's root.
# The new class needs data/cifar100_sample.npz: 5,000 training and 1,000 test images of CIFAR-100.
set -eu
export OMP_NUM_THREADS=1
runs=runs/experiments

copy() {
    [ -d "$runs/$1" ] || { mkdir "$runs/$1" && cp -R "$runs/cifar10/society" "$runs/$1/"; }
}

logifold run cifar10 out=$runs/cifar10

# The same charts, then `evolve` for 30 minutes.
logifold run evolved

copy longer
python -m experiments.evolve.longer $runs/longer/society

logifold run experiments/evolve/fresh.yaml

copy extended
logifold grow $runs/extended/society extend \
    'data.parts=[{name: cifar10}, {name: cifar100_sample, collapse: unclassified, val: 600}]'
logifold grow $runs/extended/society filter 'targets=[unclassified]' frozen=false balance=true epochs=1 keep=last \
    'recipe={optimizer: muon, lr: 0.01, muon_lr: 0.04, momentum: 0.7, weight_decay: 0}'

python -m experiments.evolve $runs experiments/results/evolve "$@"
