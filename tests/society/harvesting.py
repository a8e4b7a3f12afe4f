"""A harvest for a process of its own."""

from logifold import Harvest, Society
from tests.helpers import CLASSES, chart, loader, trainer


def harvest(path, seed, epochs, reports=None):
    class Reporting(Harvest):
        def on_validation_end(self, trainer, module):
            if reports is not None:
                reports.send(f"{self._label}/epoch-{trainer.current_epoch:03d}")

    callback = Reporting(Society(path, CLASSES), "run")
    fitting = trainer(callback, max_epochs=epochs, num_sanity_val_steps=0)
    fitting.fit(chart(seed=seed), loader(16, 0), loader(120, 1, batch_size=120))
