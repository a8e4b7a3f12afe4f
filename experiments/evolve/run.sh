#!/bin/sh
# Grow the `cifar10` config's society in four ways, and test them. Run it from the repository's root.
# The new class needs data/cifar100_sample.npz: 5,000 training and 1,000 test images of CIFAR-100.
set -eu
export OMP_NUM_THREADS=1

copy() {
    [ -d "runs/$2" ] || { mkdir "runs/$2" && cp -R "runs/$1/society" "runs/$2/"; }
}

logifold run cifar10

copy cifar10 evolved
logifold evolve runs/evolved/society minutes=15 data.shift=2

copy cifar10 longer
python -m experiments.evolve.longer runs/longer/society

copy cifar10 fresh
logifold run experiments/evolve/fresh.yaml out=runs/fresh

copy cifar10 extended
logifold grow runs/extended/society extend \
    'data.parts=[{name: cifar10}, {name: cifar100_sample, collapse: unclassified, val: 600}]'
logifold grow runs/extended/society filter 'targets=[unclassified]' frozen=false balance=true epochs=1 keep=last \
    'recipe={optimizer: muon, lr: 0.01, muon_lr: 0.04, momentum: 0.7, weight_decay: 0}'

python -m experiments.evolve runs experiments/results/evolve
