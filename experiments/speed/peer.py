"""torchensemble's soft vote of a society's members."""

import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

from torch import Tensor, nn

from logifold.members.member import Member
from logifold.members.runner import Runner
from logifold.voting.targets import owners, resolve_targets

REQUIREMENT = "torchensemble==0.2.0"


class _OverAllClasses(nn.Module):
    """A partial or coarse member's logits for every class, since the peer takes nothing else."""

    def __init__(self, network: nn.Module, owner: Tensor) -> None:
        super().__init__()
        self.network, self.output = network, owner.clamp(min=0)
        self.offset = (-owner[owner >= 0].bincount()[self.output].log()).masked_fill(owner < 0, -1e4)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.network(inputs)[:, self.output] + self.offset


def voting_classifier(networks: Runner, members: Iterable[Member], folder: Path) -> nn.Module:
    """Maps inputs to (rows, classes) probabilities. The package is installed into ``folder`` once."""
    if not (folder / "torchensemble").is_dir():
        install = ["pip", "install", "--quiet", "--no-deps", "--target", str(folder), REQUIREMENT]
        subprocess.run([sys.executable, "-m", *install], check=True)
    sys.path.append(str(folder))
    from torchensemble import VotingClassifier

    classes = networks.society.classes  # type: ignore[attr-defined]
    estimators = []
    for member in members:
        network, complete = networks.copy(member), member.targets == [[name] for name in classes]
        owner = owners(resolve_targets(classes, member.targets, member.name), len(classes))
        estimators.append(network if complete else _OverAllClasses(network, owner))
    ensemble = VotingClassifier(estimator=estimators[0], n_estimators=len(estimators), cuda=False)
    ensemble.estimators_.extend(estimators)
    return ensemble.eval()
