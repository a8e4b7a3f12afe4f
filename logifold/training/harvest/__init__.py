"""The callback that keeps a run's epochs."""

from logifold.training.harvest.callback import Harvest as Harvest
