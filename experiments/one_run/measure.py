"""Train one project, and score every way of using the run on its test rows."""

import tempfile
import time
from collections.abc import Callable
from copy import deepcopy
from pathlib import Path
from typing import Any

import lightning as L
import torch
from lightning.pytorch.callbacks import EMAWeightAveraging, StochasticWeightAveraging
from torch import Tensor

from experiments.one_run.projects import EPOCHS, PROJECTS, Model, Rows, loader, trainer
from logifold import Harvest, Society
from logifold.deploy import compress
from logifold.members.runner import Runner
from logifold.society.views import viewed
from logifold.voting.scores import paired_interval

VIEWS = ["mirror", "shift"]
#: Lightning's default for SWA.
SWA_FROM = int(0.8 * EPOCHS)


class Clock:
    """Adds up the CPU seconds spent in some methods."""

    def __init__(self, owner: Any, *names: str) -> None:
        self.seconds = 0.0
        for name in names:
            setattr(owner, name, self._timed(getattr(owner, name)))

    def _timed(self, method: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*arguments: Any, **keywords: Any) -> Any:
            start, result = time.process_time(), method(*arguments, **keywords)
            self.seconds += time.process_time() - start
            return result

        return timed


class ShadowEma(EMAWeightAveraging):
    """Lightning's EMA, checkpointed by its own validation accuracy while the run goes on as it would."""

    def __init__(self, val: Rows, decay: float) -> None:
        super().__init__(decay=decay)
        self.val, self.best, self.model = val, -1.0, None

    def on_validation_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        pass

    def on_validation_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        model: Any = getattr(self._average_model, "module", None)
        if not trainer.sanity_checking and (own := accuracy(answer(model, self.val), self.val)) > self.best:
            self.best, self.model = own, deepcopy(model)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        pass

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: Any) -> None:
        pass


@torch.no_grad()
def answer(model: Any, rows: Rows, view: Any = None) -> Tensor:
    return torch.cat([model.eval()(view(x) if view else x) for x in rows.inputs.split(128)]).softmax(1)


def accuracy(scores: Tensor, rows: Rows) -> float:
    return float((scores.argmax(1) == rows.labels).double().mean())


def measure(name: str, seed: int, images: Path, tables: Path) -> dict[str, Any]:
    """Each way's test accuracy and its passes through the network, and what the two options cost."""
    project, folder = PROJECTS[name], tempfile.TemporaryDirectory()
    train, val, test = project.splits(images, tables, seed)
    society = Society(f"{folder.name}/society", range(int(train.labels.max()) + 1))
    L.seed_everything(seed, verbose=False)
    model, views, fork = Model(project), VIEWS if project.has_images else None, f"{folder.name}/fork.ckpt"
    harvest = Harvest(society, "run", views=views, heads=False)
    # Its horizon is two epochs, as that of the running mean is by the end.
    ema = ShadowEma(val, 1 - 1 / (2 * len(loader(train, True))))
    options = Clock(harvest, "on_train_batch_end", "_finish")
    control = Clock(ema, "on_train_batch_end", "on_validation_epoch_end")
    saver = L.pytorch.callbacks.LambdaCallback(
        on_train_epoch_end=lambda own, _: own.current_epoch == SWA_FROM - 2 and own.save_checkpoint(fork)
    )
    start = time.process_time()
    trainer(harvest, ema, saver).fit(model, loader(train, True), loader(val))
    plain = time.process_time() - start - options.seconds - control.seconds
    swa = Model(project)
    rate = project.rate * (0.1 if project.annealed else 1)
    trainer(StochasticWeightAveraging(rate, SWA_FROM, annealing_epochs=1, device=None)).fit(
        swa, loader(train, True), loader(val), ckpt_path=fork
    )

    members, evidence, networks = society.members, society.evidence(), Runner(society, {"run": model})
    known: dict[str, Tensor] = {}

    def logits(member: str) -> Tensor:
        if member not in known:
            known[member] = networks.logits(members[member], test.inputs.split(128))
        return known[member]

    def vote(committee: Any) -> tuple[Tensor, float]:
        asked = []

        def ask(member: str, rows: Tensor) -> Tensor:
            asked.append(len(rows) / len(test))
            return logits(member)[rows]

        return society.fit(committee=committee).vote_lazily(ask, len(test)).probabilities, sum(asked)

    def through_views(network: Any) -> tuple[Tensor, float]:
        """The mean over the views, or over the shifts alone if the validation rows prefer that."""

        def mean(rows: Rows, names: list[str]) -> tuple[Tensor, float]:
            functions = [None, *map(networks.transform, viewed(society, members[best[0]], names).values())]
            return torch.stack([answer(network, rows, view) for view in functions]).mean(0), len(functions)

        return mean(test, max([VIEWS, ["shift"]], key=lambda names: accuracy(mean(val, names)[0], val)))

    epochs = [member for member in members if not members[member].is_derived]
    best = sorted(epochs, key=lambda member: -evidence.accuracy(member))
    ways = {
        "checkpoint": (logits(best[0]), 1.0),
        "last": (logits(epochs[-1]), 1.0),
        "best_three": (torch.stack([logits(member).softmax(1) for member in best[:3]]).mean(0), 3.0),
        "swa": (answer(swa, test), 1.0),
        "ema": (answer(ema.model, test), 1.0),
        "network": (logits(society.best_network().name), 1.0),
        "vote": vote(None),
    }
    if views:
        ways |= {
            "views": through_views(networks.copy(members[best[0]])),
            "ema_views": through_views(ema.model),
        }
    compress(society, costs={"run": 1.0}, budget=2.0)
    ways["compressed"] = vote("fast")
    right = {way: scores.argmax(1) == test.labels for way, (scores, _) in ways.items()}
    return {
        "accuracy": {way: round(float(mask.double().mean()), 5) for way, mask in right.items()},
        "passes": {way: round(passes, 2) for way, (_, passes) in ways.items()},
        "vote_against_checkpoint": [round(x, 5) for x in paired_interval(right["vote"], right["checkpoint"])],
        "seconds": {"run": round(plain, 2), "options": round(options.seconds, 2)},
    }
