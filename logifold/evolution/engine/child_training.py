"""Training one child and storing it: once, resumably, and whole or not at all."""

import itertools
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from torch import Tensor
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from logifold.errors import LogifoldError, listing
from logifold.evolution.engine.child_module import ChildModule
from logifold.evolution.engine.domains import cover
from logifold.evolution.engine.parents import Child, choose_parent, inherited_recipe
from logifold.evolution.engine.training import Training
from logifold.evolution.registry import WANTED_ACCURACY, all_operations
from logifold.files import fingerprint
from logifold.members.loaders import like, sample_ids
from logifold.members.member import Lineage, Member, check_name
from logifold.members.precision import Precision
from logifold.models.composite import head_of
from logifold.models.state import weights_of
from logifold.society.admitting import Answers, admit
from logifold.society.premises import check_run
from logifold.society.society import Society
from logifold.training.ranks import on_rank_zero
from logifold.training.recipe import Recipe
from logifold.voting.metrics import chart_score, check_metric, metric_name
from logifold.voting.row_checks import require_home_rows
from logifold.voting.targets import owners, resolve_targets

#: The folder in a society that holds the checkpoints of unfinished children.
UNFINISHED = ".unfinished"
Change = Callable[[Child], Child]


class DivergedError(LogifoldError):
    """A child's training ended in outputs that are not numbers."""


class ChildTraining:
    """One call of an operation. The same call again finds its member, or its checkpoint.

    ``epochs`` and ``recipe`` hold unless ``training`` gives others. ``settings`` go into the lineage.

    Attributes:
        done: The member, if this call was made before.
        labels: (rows,) the classes of the training rows.
    """

    def __init__(
        self,
        society: Society,
        training: Training,
        operation: str,
        *,
        parents: Sequence[str | None],
        name: str | None,
        epochs: int = 3,
        recipe: Recipe | None = None,
        needs_labels: bool = True,
        **settings: Any,
    ) -> None:
        self.society = society
        self.training = training
        self.operation = operation
        self.settings = settings
        self.epochs = epochs if training.epochs is None else training.epochs
        all_operations()[operation].check_numbers(**settings)
        given = training.recipe
        self.recipe = training.recipe_over(recipe or Recipe())
        self.labels = training.read_labels(society, not needs_labels)
        self._start = time.monotonic()
        # Starting the ranks may seed the program again, so it comes before `seeded`.
        self._ranks = training.ranks
        settings |= {"keep": training.keep, "seed": training.seed}
        if training.metric not in (None, "accuracy"):
            settings["metric"] = metric_name(check_metric(training.metric))
        if training.emphasis:
            settings["emphasis"] = {str(key): value for key, value in training.emphasis.items()}
        asked = asdict(given) if isinstance(given, Recipe) else dict(given or {})
        rows = sample_ids(training.train_loader.dataset) or self.labels.tolist()
        # Parents count as they were asked for: "the best chart" may be this very child by the second call.
        self.key = fingerprint([operation, list(parents), name, settings, self.epochs, asked, rows])
        members = society.members
        self.done = next((member for member in members.values() if member.run_id == self.key), None)
        if self.done is None and name is not None and check_name(name) in members:
            raise LogifoldError(
                f"The society already has a different member named {name!r}, and nothing is overwritten. "
                "Choose another name, or remove that member first."
            )
        numbered = (f"{operation}-{number}" for number in itertools.count(1))
        self.name = name or next(name for name in numbered if name not in members)

    @contextmanager
    def seeded(self) -> Iterator[None]:
        """Random numbers that all ranks share, and that leave the caller's stream alone."""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(int(fingerprint([self.name, self.training.seed])[:12], 16))
            yield

    def home_rows(self, child: Child) -> Tensor:
        """The positions of the training rows in the child's flat target, which must show every target."""
        classes = self.society.classes
        member = child.member
        validation = self.society.validation
        assert validation is not None
        targets = resolve_targets(classes, member.targets, self.name)
        require_home_rows(self.name, targets, validation.labels, len(classes))
        truth = owners(targets, len(classes))[self.labels]
        present = set(truth.tolist())
        if missing := [target for output, target in enumerate(member.targets) if output not in present]:
            raise LogifoldError(f"{self.name!r} has no training row for {listing(missing)}. Add some.")
        return (truth >= 0).nonzero().squeeze(1)

    def answers(self, module: ChildModule, loader: DataLoader[Any]) -> Tensor:
        """The module's outputs on every row of a loader, in order and on every rank."""
        self.training.make_trainer().validate(module, loader, verbose=False)
        return module.answers

    def train(
        self,
        child: Child,
        parents: Sequence[Member],
        rows: Tensor | None = None,
        judged: Tensor | None = None,
        adjust: Callable[[ChildModule], tuple[DataLoader[Any], DataLoader[Any]] | None] | None = None,
    ) -> Member:
        """Train the child on some training rows, and store the epoch that is best on the ``judged`` rows.

        ``judged`` masks the validation rows that may choose. ``adjust`` may change the module, and may
        return the loaders to use in place of the user's.
        """
        training = self.training
        rows = self.home_rows(child) if rows is None else rows
        premises = self.name, self.key, training.train_loader, training.val_loader, parents
        is_trained = training.on_rank_zero(lambda: check_run(self.society, *premises))
        module = child.module(training, self.recipe)
        module.train()
        loaders = adjust(module) if adjust else None
        if self._ranks.world_size > 1:
            module.seed = int(torch.randint(2**31, ()))
        train, val = loaders or (training.loader(rows, shuffle=True), training.val_loader)
        if module.seed is not None:
            train = _dealt(train, self._ranks, module.seed)
        epochs = 0.0
        folder = self.society.path / UNFINISHED / fingerprint([self.key, [p.weights for p in parents]])
        if self.epochs:
            module.limit = training.time_limit
            if training.keep != "last":
                module.score = self._scorer(child.member, judged)
            callbacks = training.trainer.get("callbacks") or []
            callbacks = [*(callbacks if isinstance(callbacks, list) else [callbacks]), _Checkpoint(folder)]
            trainer = training.make_trainer(fitting=True, max_epochs=self.epochs, callbacks=callbacks)
            resume = folder / "latest.ckpt" if (folder / "latest.ckpt").exists() else None
            module.fit(trainer, train, None if module.score is None else val, resume)
            epochs = min(self.epochs, module.batches / len(train))
        best = module.best
        module.score = None
        if not best:
            best = {"logits": self.answers(module, val), "weights": weights_of(child.net)}
        if not best["logits"].isfinite().all():
            training.on_rank_zero(lambda: shutil.rmtree(folder, ignore_errors=True))
            raise DivergedError(f"{self.name!r} diverged: its outputs hold NaN. Lower the recipe's `lr`.")
        # The clock of a resumed run includes the time before it was stopped.
        seconds = max(time.monotonic() - self._start, module.seconds)
        settings = self.settings | ({"recipe": asdict(self.recipe), "rows": len(rows)} if self.epochs else {})
        cost = {"seconds": round(seconds, 3), "epochs": round(epochs, 2)}
        precision = Precision.on(module.trainer.strategy.root_device, module.trainer.precision)
        member = replace(
            child.member.with_body(precision=precision),
            name=self.name,
            # A name such as "grown/first" asks for a place in a run.
            run=self.name.rpartition("/")[0] or self.name,
            role="child",
            run_id=self.key,
            label=None,
            tag=None,
            epoch=best.get("epoch"),
            step=None,
            recipe=asdict(self.recipe) | {"epochs": cost["epochs"]}
            if child.is_fresh
            else child.member.recipe,
            lineage=Lineage(self.operation, [parent.name for parent in parents], settings, cost),
        )

        def store() -> Member:
            labels = self.society.labels
            assert labels is not None
            inputs = training.feed(self.society, training.val_loader).first_inputs()
            proved = child.runner.proved(member, inputs, best["weights"])
            answers = Answers(best["logits"], labels, is_trained=is_trained)
            joined = admit(self.society, proved, answers, [best["weights"]], quiet=True)
            shutil.rmtree(folder, ignore_errors=True)
            return joined

        return on_rank_zero(module.trainer, store)

    def freeze(self, module: ChildModule, path: str, is_table: bool, rows: Tensor) -> Any:
        """Let only the layer at ``path`` train: on features computed once, if it reads a table of them."""
        head = head_of(module.eval().net, path)
        module.net.requires_grad_(False)
        head.requires_grad_(True)
        if not is_table:
            return None
        caught: list[Tensor] = []

        def features(inputs: Any) -> Tensor:
            module.logits(inputs)
            return caught.pop().to(head.weight.dtype)

        hook = head.register_forward_pre_hook(lambda _, inputs: caught.append(inputs[0]))
        module.read = features
        distinct, repeats = rows.unique(return_inverse=True)
        train = self.answers(module, self.training.loader(distinct))[repeats]
        val = self.answers(module, self.training.val_loader)
        hook.remove()
        module.read = head.forward
        module.source = module.unpack = module.reader = None
        # Labels are read as users give them: by name where the names are integers.
        classes = self.society.classes
        names = torch.tensor(classes) if isinstance(classes[0], int) else torch.arange(len(classes))
        table = TensorDataset(train, names[self.labels[rows]])
        val_loader = DataLoader(TensorDataset(val, torch.zeros(len(val))), batch_size=4096)
        return DataLoader(table, **self.training.batching(len(rows), shuffle=True)), val_loader

    def _scorer(self, member: Member, judged: Tensor | None) -> Callable[[Tensor], float]:
        validation = self.society.validation
        classes = self.society.classes
        assert validation is not None
        targets = resolve_targets(classes, member.targets, self.name)
        rows = (~validation.calibration).nonzero().squeeze(1)
        rows = rows if judged is None else rows[judged]
        labels = validation.labels[rows]
        if self.training.keep == "best":
            metric = check_metric(self.training.metric)
            return lambda logits: chart_score(metric, logits[rows], targets, labels, classes)
        accuracy = self.settings.get("accuracy", WANTED_ACCURACY)
        return lambda logits: float(
            cover(logits[rows], targets, labels, len(classes), accuracy).float().mean()
        )


def train_copy(
    society: Society, training: Training, operation: str, parent: str | None, change: Change, **options: Any
) -> Member:
    """Train what ``change`` makes of a copy of a parent, by default with that parent's recipe.

    The ``options`` are the keywords of `ChildTraining`.
    """
    source = choose_parent(society, parent, training)
    options["recipe"] = options.get("recipe") or inherited_recipe(source)
    if (job := ChildTraining(society, training, operation, parents=[parent], **options)).done:
        return job.done
    with job.seeded():
        return job.train(torch.no_grad()(change)(Child.of(society, source, training)), [source])


def _dealt(loader: DataLoader[Any], trainer: Trainer, seed: int) -> DataLoader[Any]:
    """This rank's share of a loader. Lightning's own sampler would shuffle by the program's one seed."""
    sampler: Any = DistributedSampler(loader.dataset, trainer.world_size, trainer.global_rank, seed=seed)
    return like(loader, sampler=sampler, drop_last=loader.drop_last)


class _Checkpoint(Callback):
    """Saves after each epoch. Lightning's own would displace the user's, or validate again on resuming."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / "latest.ckpt"

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.should_stop:
            trainer.save_checkpoint(self.path, weights_only=False)
