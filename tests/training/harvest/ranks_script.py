"""Run by test_same_member.py: two ranks that are forked, spawned, or started with a disk each."""

import json
import os
import sys
import warnings
from pathlib import Path

import torch

from logifold import LogifoldModule
from tests.helpers import trainer
from tests.training.projects import Manual, Normalising, batches, harvest, largest_gap

CASES = {
    "ddp_notebook": (Manual, "bf16-mixed", None, None),
    "ddp_spawn": (Normalising, "32-true", None, "swa"),
    "ddp": (Manual, "32-true", "part", "ema"),
}


def try_strategy(folder, strategy, first):
    options, kind = {"devices": 2, "strategy": strategy}, CASES[strategy][0]
    society, _ = harvest(folder, *CASES[strategy], max_steps=3, **options)
    module = LogifoldModule(society, build={"run": kind})
    trainer(**options).test(module, batches(kind, 33, 2), verbose=False)
    predicted = module.gather(trainer(**options).predict(module, batches(kind, 33, 2)))
    if first:
        assert sum(member.role == "epoch" for member in society.members.values()) == 2
        assert len(society) > 2
        assert largest_gap(society, kind, kind) < (0.02 if "bf16" in CASES[strategy][1] else 1e-5)
        alone = LogifoldModule(society, build={"run": kind})(
            next(iter(batches(kind, 33, 2, batch_size=33)))[0]
        )
        for vote in (module.evaluation.vote, predicted):
            torch.testing.assert_close(vote.probabilities, alone.probabilities, atol=0.02, rtol=0)
        assert "<table" in module.evaluation.html()
    else:
        assert not len(society)


if __name__ == "__main__":
    warnings.filterwarnings("error", "Harvest")
    root, rank = Path(sys.argv[1]), os.environ.get("LOCAL_RANK", "0")
    for strategy in sys.argv[2:] if rank == "0" else ["ddp"]:
        try_strategy(root / f"{strategy}-{rank}", strategy, rank == "0")
    if rank == "0":
        (root / "passed.json").write_text(json.dumps(sys.argv[2:]))
