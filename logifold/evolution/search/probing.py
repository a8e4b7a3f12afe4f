"""Short trials on a copy of a member: how fast it trains, and how well it fits its training rows."""

import time
from statistics import median

import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch import Tensor

from logifold.evolution.engine.parents import Child, inherited_recipe
from logifold.evolution.engine.training import Training
from logifold.members.member import Member
from logifold.society.society import Society
from logifold.voting.evidence import own_order

#: Steps that are timed to learn a network's pace.
_STEPS = 6
#: Training rows on which its error is counted.
_ROWS = 1000


def seconds_per_pass(society: Society, member: Member, training: Training, labels: Tensor) -> float:
    """What a pass over training rows with these (rows,) labels would take."""
    stamps = list[float]()
    stamp = LambdaCallback(on_train_batch_end=lambda *_: stamps.append(time.monotonic()))
    child = Child.of(society, member, training)
    module = child.module(training, training.recipe_over(inherited_recipe(member)))
    # Rows of the flat target only, so that a partial chart is timed on whole batches.
    rows = (module.owner[labels] >= 0).nonzero().squeeze(1)
    trainer = training.make_trainer(max_epochs=-1, max_steps=_STEPS, callbacks=[stamp])
    with torch.random.fork_rng(devices=[]):
        module.train().fit(trainer, training.loader(rows, shuffle=True))
    steps = torch.tensor(stamps, dtype=torch.float64).diff().tolist()
    size = training.batching(len(rows), shuffle=True)["batch_size"] * trainer.world_size
    return median(steps) * max(1, len(labels) / size)


def training_error(society: Society, member: Member, training: Training, labels: Tensor) -> float:
    """The member's error on some of the training rows in its flat target, or 0 if there are none."""
    module = Child.of(society, member, training).module(training)
    truth = module.owner[labels]
    if not len(rows := (truth >= 0).nonzero().squeeze(1)):
        return 0.0
    rows = rows[own_order(len(rows))[:_ROWS]]
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        training.make_trainer().validate(module, training.loader(rows), verbose=False)
    return float((module.answers.argmax(1) != truth[rows]).double().mean())


def takes_images(society: Society, training: Training) -> bool:
    """Whether a batch's inputs are one tensor of grey or colour images."""
    inputs = training.some_inputs(society)
    return isinstance(inputs, Tensor) and inputs.ndim == 4 and inputs.shape[1] in (1, 3)
