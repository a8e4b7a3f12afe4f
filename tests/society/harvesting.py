"""A harvest for a process of its own."""

from logifold import Harvest, Society
from logifold.society import writer
from tests.helpers import CLASSES, chart, loader, trainer


def harvest(path, seed, epochs, reports=None):
    writer.BACKGROUND_BYTES = 0

    class Reporting(Harvest):
        def on_validation_end(self, trainer, module):
            if reports is not None:
                own = [name for name, each in self.society.members.items() if each.run_id == self.run_id]
                # Only the latest epoch may still be on its way.
                assert len(own) >= trainer.current_epoch
                for name in own[-1:]:
                    reports.send(name)

    callback = Reporting(Society(path, CLASSES), "run", average=False, heads=False)
    fitting = trainer(callback, max_epochs=epochs, num_sanity_val_steps=0)
    fitting.fit(chart(seed=seed), loader(16, 0), loader(120, 1, batch_size=120))
