"""Run by test_two_machines.py, once for each machine, in a folder that the other cannot see."""

import sys

import torch
from torch.utils.data import DataLoader

from logifold import Harvest, LogifoldModule
from tests.helpers import trainer
from tests.training.plain_project import Small, loaders, pictures

VIEWS = {"flipped": lambda images: images.flip(-2)}


class Counted(Small):
    """Counts the rows that its copies run, which are all that the end of a fit runs."""

    rows = 0

    def forward(self, inputs):
        Counted.rows += len(inputs) * (self._trainer is None)
        return super().forward(inputs)


def main(machines):
    options = {"num_nodes": machines, "strategy": "ddp"}
    torch.manual_seed(0)
    harvest = Harvest("society", "run", classes=range(3), views=VIEWS)
    trainer(harvest, **options).fit(Counted(), *loaders())
    results = {"rows": Counted.rows}
    module = LogifoldModule("society", build={"run": Counted, **VIEWS})
    test = DataLoader(pictures(101, 2), 16)
    (results["metrics"],) = trainer(**options).test(module, test, verbose=False)
    results["vote"] = module.gather(trainer(**options).predict(module, test))
    torch.save(results, "results.pt")


if __name__ == "__main__":
    main(int(sys.argv[1]))
