"""Four situations from which a society may grow, each small enough for a minute of one core."""

import shutil
import time
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any

import lightning as L
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch import Tensor, nn

from logifold import Chart, Harvest, Society
from logifold.cli.trainers import make_trainer
from logifold.data.images import ImageData, Images
from logifold.data.load import load_data
from logifold.data.settings import DataSettings, Part
from logifold.evolution import Training
from logifold.members.runner import Runner
from logifold.models import build_network, prime_network
from logifold.training.recipe import Recipe

NETWORK = {"name": "fast", "widths": [32, 64], "pools": [2, 2]}
RECIPE = Recipe("muon", 0.02, 0.12, momentum=0.7, weight_decay=0, warmup=0.03, label_smoothing=0.1)
TRAINER = {"accelerator": "cpu", "precision": "32-true", "enable_progress_bar": False}
VAL_ROWS, TEST_ROWS = 2000, 4000
SEEDS = (0, 1, 2)
SITES = ((0, 1, 2, 3), (2, 4, 6, 8), (3, 5, 7, 9), (0, 1, 8, 9))


@dataclass(frozen=True)
class Case:
    """A start, and the ``rows`` to grow on.

    Attributes:
        epochs: Of the chart or charts at the start.
        noise: The share of the training and validation labels that are drawn at random.
        site_rows: If set, each of `SITES` trains on so many rows of its classes, which nobody else sees.
    """

    parts: tuple[str, ...]
    rows: int
    epochs: int
    noise: float = 0.0
    site_rows: int = 0


REPORTED = {
    "converged": Case(("cifar10",), 4000, 16),
    "noisy": Case(("fashion_mnist",), 6000, 8, noise=0.4),
    "many": Case(("mnist", "fashion_mnist", "cifar10"), 6000, 8),
    "sites": Case(("cifar10",), 1000, 6, site_rows=2500),
}
#: The moves of `evolve` were chosen on these, and never on the reported ones.
TUNED_ON = {
    "converged": Case(("fashion_mnist",), 4000, 16),
    "noisy": Case(("cifar10",), 6000, 8, noise=0.4),
    "many": Case(("cifar100_sample",), 3500, 12),
    "sites": Case(("fashion_mnist",), 1000, 6, site_rows=2500),
}


class Start:
    """A case's data and first society. The society is trained once, and kept in ``folder``."""

    def __init__(self, case: Case, seed: int, images: Path, folder: Path) -> None:
        self.case, self.seed, self.folder, share = case, seed, folder, len(case.parts)
        settings = DataSettings(root=str(images), max_test=TEST_ROWS // share, seed=seed, shift=2)
        settings.val, settings.flip = min(VAL_ROWS // share, case.rows * 3 // 7), "mnist" not in case.parts
        settings.max_train = (case.rows + 3 * len(SITES) * case.site_rows) // share
        data = load_data(replace(settings, parts=[Part(name) for name in case.parts]))
        L.seed_everything(seed, verbose=False)
        own, self._others = torch.randperm(len(data.train)).tensor_split([case.rows])
        self._all, train = data.train, data.train.select(own)
        self.data = data.replace(train=self._spoilt(train), val=self._spoilt(data.val))
        self.seconds = 0.0
        self._known: dict[str, Tensor] = {}
        if not (folder / "start").exists():
            shutil.rmtree(folder / "unfinished", ignore_errors=True)
            self._found(Society(folder / "unfinished", data.classes, seed=seed))
            (folder / "unfinished").rename(folder / "start")

    def _spoilt(self, rows: Images) -> Images:
        drawn = torch.randint(len(rows.classes), rows.labels.shape)
        labels = drawn.where(torch.rand(len(rows)) < self.case.noise, rows.labels)
        return Images(rows.images, labels, rows.classes, rows.sample_ids)

    def _found(self, society: Society) -> None:
        if not self.case.site_rows:
            self.fit(self.fresh(), Harvest(society, "first", average=False, heads=False), self.case.epochs)
            return
        for number, (site, rows) in enumerate(zip(SITES, self._others.chunk(len(SITES)), strict=True)):
            rows = rows[torch.isin(self._all.labels[rows], torch.tensor(site))][: self.case.site_rows]
            data, targets = (
                self.data.replace(train=self._all.select(rows)),
                [society.classes[n] for n in site],
            )
            harvest = Harvest(society, f"site{number}", keep=1, average=False, heads=False)
            self.fit(self.fresh(outputs=len(site)), harvest, self.case.epochs, data=data, targets=targets)

    def fresh(self, **network: Any) -> nn.Module:
        """A new network, by default of the case's shape."""
        shape = {"outputs": len(self.data.classes), "shape": self.data.shape}
        net = build_network({**({} if "name" in network else NETWORK), **shape, **network})
        prime_network(net, self.data.train.images[:1000])
        return net

    def fit(self, net: nn.Module, harvest: Harvest, epochs: int, **given: Any) -> None:
        """Train and harvest, perhaps with other ``targets``, ``data`` or ``recipe``."""
        chart = Chart(net, self.data.classes, given.get("targets"), recipe=given.get("recipe", RECIPE))
        trainer = make_trainer(TRAINER, max_epochs=epochs, callbacks=[harvest])
        trainer.fit(chart.train(), datamodule=given.get("data", self.data))

    def seconds_per_epoch(self, net: nn.Module) -> float:
        """Of the training steps alone."""
        stamps: list[float] = []
        clock = LambdaCallback(on_train_batch_end=lambda *_: stamps.append(time.monotonic()))
        trainer = make_trainer(TRAINER, max_epochs=-1, max_steps=12, limit_val_batches=0, callbacks=[clock])
        trainer.fit(Chart(net, self.data.classes, recipe=RECIPE).train(), datamodule=self.data)
        return median(later - earlier for earlier, later in pairwise(stamps)) * trainer.num_training_batches

    def society(self, name: str) -> Society:
        """A new copy of the first society."""
        shutil.rmtree(self.folder / name, ignore_errors=True)
        return Society(shutil.copytree(self.folder / "start", self.folder / name))

    def training(self, **options: Any) -> Training:
        data: ImageData = self.data
        return Training(data, **{"recipe": RECIPE, "trainer": TRAINER, "seed": self.seed, **options})

    def logits(self, society: Society, name: str) -> Tensor:
        """A member's (rows, targets) test logits."""
        member = society.members[name]
        if (key := repr((member.weights, member.body.steps))) not in self._known:
            self._known[key] = Runner(society).logits(member, (self.data.test.images / 255).split(128))
        return self._known[key]

    def right(self, society: Society, committee: Any = None) -> Tensor:
        """The (rows,) mask of the test rows on which the glued vote is right."""
        vote = society.fit(committee=committee).vote_lazily(
            lambda name, rows: self.logits(society, name)[rows], len(self.data.test)
        )
        return vote.prediction == self.data.test.labels
