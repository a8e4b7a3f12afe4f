"""Folds with means and views on two ranks, then a prior that is adapted there under a lambda metric."""

import json
import sys
from pathlib import Path

import lightning as L
from torch.utils.data import DataLoader

from logifold import Folds, Glued, LogifoldModule, Society
from tests.helpers import only_epochs, trainer
from tests.training.plain_project import Small, pictures

RULE = Glued(prior="adapt", metric=lambda labels, answers: (labels == answers).mean())

if __name__ == "__main__":
    folder, ddp = Path(sys.argv[1]), {"devices": 2, "strategy": "ddp"}
    L.seed_everything(0)
    society = Society(folder / "society", range(3))
    for fold in Folds(society, pictures(301, 0), k=2):
        harvest = only_epochs(society, "run", fold=fold, average=True, views=["mirror"])
        trainer(harvest, **ddp).fit(
            Small(), DataLoader(fold.train, 32, shuffle=True), DataLoader(fold.val, 32)
        )
    module, ranks = LogifoldModule(society, RULE, build={"run": Small}), trainer(**ddp)
    vote = module.gather(ranks.predict(module, DataLoader(pictures(101, 2), 16)))
    if ranks.is_global_zero:
        (folder / "vote.json").write_text(json.dumps([vote.names, list(vote.prior.values())]))
