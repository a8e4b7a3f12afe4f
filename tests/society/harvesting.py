"""A harvest for a process of its own."""

from logifold import Harvest, Society
from tests.helpers import CLASSES, chart, loader, trainer


def harvest(path, seed, epochs, reports=None):
    class Reporting(Harvest):
        def on_validation_end(self, trainer, module):
            if reports is not None:
                members = self.society.members.values()
                reports.send([member.name for member in members if member.run_id == self.run_id][-1])

    callback = Reporting(Society(path, CLASSES), "run", average=False, heads=False)
    fitting = trainer(callback, max_epochs=epochs, num_sanity_val_steps=0)
    fitting.fit(chart(seed=seed), loader(16, 0), loader(120, 1, batch_size=120))
