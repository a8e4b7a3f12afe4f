"""Steps that grow a society, as `logifold grow` and a config's ``grow`` list give them."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

import torch

from logifold.cli.charts import check_class_names
from logifold.cli.config import RunSettings, Step
from logifold.cli.loggers import open_logger
from logifold.cli.settings import read_settings
from logifold.cli.sharing import Sharing, mark_finished
from logifold.cli.trainers import TrainerSettings, make_trainer, trainer_arguments
from logifold.data.images import ImageData
from logifold.errors import LogifoldError, listing, suggestion
from logifold.evolution.engine.training import Training
from logifold.evolution.registry import all_operations
from logifold.files import fingerprint
from logifold.members.member import Member, check_name
from logifold.society.society import Society
from logifold.training.recipe import Recipe
from logifold.voting.targets import Atlas, resolve_targets


def check_step(step: Step, classes: Sequence[Any]) -> None:
    """Make every check that needs no member."""
    operations = all_operations()
    given = step.given()
    asked = step.operation
    if (operation := operations.get(asked)) is None:
        raise LogifoldError(f"There is no operation {asked!r}. {suggestion(asked, operations)}")
    taken = [*operation.parameters, *(operation.training_settings if operation.trains else ())]
    if unused := [key for key in given if key not in taken]:
        raise LogifoldError(f"{operation.name} takes no {listing(unused)}, only {listing(taken, 20)}.")
    for key, parameter in operation.parameters.items():
        if parameter.default is parameter.empty and given.get(key) in (None, "", []):
            raise LogifoldError(f"{operation.name} needs the setting `{key}`.")
    operation.check(step)
    operation.check_numbers(**given)
    check_class_names(step.members, "members")
    if classes and isinstance(classes[0], str):
        check_class_names(step.targets, "targets")
    name = check_name(step.name or operation.name)
    resolve_targets(classes, operation.targets(classes, step.targets), name)
    read_settings(Recipe, [], step.recipe)
    if wrong := [name for name, weight in step.emphasis.items() if name not in classes or not weight > 0]:
        raise LogifoldError(f"`emphasis` maps classes to positive weights, which {listing(wrong)} breaks.")


def check_steps(
    steps: Sequence[Step], charts: Mapping[str, Any], data: ImageData, settings: TrainerSettings
) -> None:
    """Check a config's steps, and name the unnamed, so that no mistake waits for the charts to train.

    ``charts`` gives the targets of each run that the steps will find, by its name.
    """
    names = set(charts)
    atlas = {name: resolve_targets(data.classes, targets, name) for name, targets in charts.items()}
    for number, step in enumerate(steps, 1):
        try:
            check_step(step, data.classes)
            for name in filter(None, [step.parent, *(step.members or [])]):
                if not {name, name.rpartition("/")[0]} & names:
                    raise LogifoldError(
                        f"No earlier chart or step is named {name!r}. {suggestion(name, sorted(names))}"
                    )
            if (operation := all_operations()[step.operation]).trains:
                step.name = step.name or f"{step.operation}-{number}"
                _training(step, data, settings)
            if step.name in names and operation.sentence:
                raise LogifoldError(f"The name {step.name!r} is used twice. Choose another.")
        except LogifoldError as error:
            raise LogifoldError(f"Step {number} of `grow`: {error}") from error
        names |= {step.name or "", *operation.names(step)}
        if targets := operation.targets(data.classes, step.targets):
            atlas[f"step {number}"] = resolve_targets(data.classes, targets, "")
    Atlas(tuple(data.classes), atlas).require_cover()


def take_steps(society: Society, data: ImageData, settings: RunSettings) -> None:
    """Take a config's steps in order, leaving out those that an earlier run has finished."""
    key = ""
    agree = Sharing(society, data, settings).agree
    for step in settings.grow:
        # A step is the same one only after the same steps.
        key = fingerprint([key, step.operation, {**_keyed(step), "seed": settings.seed}])
        if key in society.read_note("finished"):
            continue
        if all_operations()[step.operation].trains:
            train_step(step, society, data, settings)
        else:
            agree(partial(choose_step, step, society))
        agree(partial(mark_finished, society, key, step.name or step.operation))


def _keyed(step: Step) -> dict[str, Any]:
    """Only the settings that are given, so that a new operation changes the key of no finished step."""
    plain = asdict(step)
    return {key: plain[key] for key in step.given()}


def train_step(step: Step, society: Society, data: ImageData, settings: TrainerSettings) -> None:
    """Carry out an operation that runs networks, and say what came of it."""
    with open_logger(settings, step.name or step.operation) as logger:
        training = _training(step, data, settings, logger)
        outcome = all_operations()[step.operation](society, training, **step.given())
        if isinstance(child := outcome, Member):
            accuracy = society.evidence([child.name]).accuracy(child.name)
            seconds = child.lineage.cost["seconds"]
            outcome = f"{child.name}: {accuracy:.2%} on validation after {seconds:.0f} s"
        elif isinstance(outcome, list):
            outcome = f"{listing(member.name for member in outcome) or 'No member'} joined."
        training.on_rank_zero(lambda: print(outcome, flush=True))


def choose_step(step: Step, society: Society) -> None:
    """Carry out an operation that only chooses among the members."""
    print(all_operations()[step.operation](society, **step.given()), flush=True)


def _training(step: Step, data: ImageData, settings: TrainerSettings, logger: Any = False) -> Training:
    make_trainer(settings.trainer)
    data = step.training.batching(data)
    if (rows := step.training.rows) is not None:
        order = torch.randperm(len(data.train), generator=torch.Generator().manual_seed(settings.seed))
        data = data.replace(train=data.train.select(order[: max(rows, 0)]))
    # An operation with `epochs` of its own spends them as it likes.
    budgeted = "epochs" in all_operations()[step.operation].parameters
    return Training(
        data,
        epochs=None if budgeted else step.epochs,
        recipe={key: getattr(read_settings(Recipe, [], step.recipe), key) for key in step.recipe},
        trainer={**trainer_arguments(settings.trainer), "logger": logger},
        keep=step.keep or "best",
        emphasis=dict(step.emphasis.items()),
        seed=settings.seed,
        metric=settings.metric,
    )
