"""Three small societies, and their members' outputs on clean and on changed inputs."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TypeVar

import lightning as L
import torch
from torch import Tensor, nn

from experiments import datasets
from experiments.one_run.projects import PROJECTS, Model, Project, Rows, cnn, loader, trainer
from experiments.shift.changes import IMAGES, TEXT
from logifold import Evidence, Harvest, Society
from logifold.members.runner import Runner

SHIFTED_ROWS = 2000
#: Fashion-MNIST's first six classes are known, and the others are held out.
KNOWN = 6

#: Each member's (rows, classes) logits, and the (rows,) labels. An unknown class is -1.
Answered = tuple[dict[str, Tensor], Tensor]
T = TypeVar("T")


@dataclass
class Outputs:
    """All that is measured of a society.

    Attributes:
        clean: On held-out rows of the split that the validation rows are from.
        strange: On inputs of unknown classes.
        changed: By the name of the change.
        test_split: For Fashion-MNIST, on the known classes of its test split.
    """

    evidence: Evidence
    clean: Answered
    strange: dict[str, Tensor]
    changed: dict[str, Answered]
    test_split: Answered | None


def six_classes() -> nn.Module:
    return nn.Sequential(*list(cnn(1, True).children())[:-1], nn.Linear(576, KNOWN))


def train(name: str, images: Path, folder: str) -> tuple[Society, Runner, Rows, Tensor]:
    """A society of two runs with their means, its test rows, and inputs of unknown classes."""
    project = PROJECTS[name]
    if name == "fashion":
        project = replace(project, network=six_classes, rows=(10_000, 3500, 10_000))
    splits = project.splits(images, datasets.MLBENCH, 0)
    if name == "fashion":
        strangers = splits[2].inputs[splits[2].labels >= KNOWN]
        splits = [Rows(own.inputs[own.labels < KNOWN], own.labels[own.labels < KNOWN]) for own in splits]
    elif name == "cifar":
        strangers = (datasets.images(images / "cifar100_sample.npz")[0] / 255 - 0.45) / 0.25
    else:
        strangers = datasets.fortunes(("art", "law", "linux", "men-women", "work"))[0]
    society, networks = _harvest(project, splits, folder)
    return society, networks, splits[2], strangers[torch.randperm(len(strangers))[:SHIFTED_ROWS]]


def _harvest(project: Project, splits: list[Rows], folder: str) -> tuple[Society, Runner]:
    society = Society(folder, range(int(splits[0].labels.max()) + 1))
    L.seed_everything(0, verbose=False)
    for run in "ab":
        harvest = Harvest(society, run, keep=2, heads=False)
        trainer(harvest, epochs=15).fit(Model(project), loader(splits[0], True), loader(splits[1]))
    return society, Runner(society, dict.fromkeys("ab", partial(Model, project)))


def _cached(file: Path, make: Callable[[str], T]) -> T:
    """What ``make`` gives for a temporary folder, unless the file holds it."""
    if not file.exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory() as folder:
            torch.save(make(folder), file)
    return torch.load(file, weights_only=False)


def ten_classes(images: Path, cache: Path) -> tuple[Evidence, Answered]:
    """All of Fashion-MNIST's classes on its test split. So many validation rows show even a slight shift."""

    def run(folder: str) -> tuple[Evidence, Answered]:
        project = replace(PROJECTS["fashion"], rows=(20_000, 10_000, 1))
        society, networks = _harvest(project, project.splits(images, datasets.MLBENCH, 0), folder)
        pixels, labels = datasets.images(images / "fashion_mnist.npz", "test")
        batches = ((pixels / 255 - 0.45) / 0.25).split(128)
        logits = {name: networks.logits(member, batches) for name, member in society.members.items()}
        evidence = society.evidence()
        return replace(evidence, logits=dict(evidence.logits)), (logits, labels)

    return _cached(cache / "ten-classes.pt", run)


def outputs_of(name: str, images: Path, cache: Path) -> Outputs:
    """Train and run a society, unless the cache holds its outputs."""
    return _cached(cache / f"{name}.pt", partial(_run, name, images))


def _run(name: str, images: Path, folder: str) -> Outputs:
    society, networks, test, strangers = train(name, images, folder)

    def answer(inputs: Tensor) -> dict[str, Tensor]:
        return {key: networks.logits(member, inputs.split(128)) for key, member in society.members.items()}

    inputs = test.inputs[:SHIFTED_ROWS]
    labels = test.labels[:SHIFTED_ROWS]
    shifts = {key: (change(inputs), labels) for key, change in (TEXT if name == "text" else IMAGES).items()}
    for share in (0.1, 0.3):
        n_new = int(share * len(labels))
        shifts[f"{share:.0%} unknown classes"] = (
            torch.cat([strangers[:n_new], inputs[n_new:]]),
            labels.index_fill(0, torch.arange(n_new), -1),
        )
    tail = torch.rand(len(test)) < 0.1 ** (test.labels / test.labels.max())
    shifts |= {"another mix": (test.inputs[tail], test.labels[tail]), "none": (inputs, labels)}
    test_split = None
    if name == "fashion":
        pixels, truth = datasets.images(images / "fashion_mnist.npz", "test")
        test_split = answer((pixels[truth < KNOWN] / 255 - 0.45) / 0.25), truth[truth < KNOWN]
    evidence = society.evidence()
    return Outputs(
        replace(evidence, logits=dict(evidence.logits)),
        (answer(test.inputs), test.labels),
        answer(strangers),
        {key: (answer(changed), truth) for key, (changed, truth) in shifts.items()},
        test_split,
    )
