"""Grows the society at the given path on two ranks, and writes what each rank saw."""

import json
import os
import sys
from datetime import timedelta
from pathlib import Path

import torch
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.strategies import DDPStrategy

from logifold import Society
from logifold.evolution import evolve, migrate, scale, specialize
from tests.evolution.helpers import QUIET, training


def main():
    torch.manual_seed(0)
    society, seen = Society(sys.argv[1]), []
    note = LambdaCallback(
        on_train_batch_start=lambda trainer, module, batch, index: seen.append(len(batch[1]))
    )
    strategy = DDPStrategy(timeout=timedelta(seconds=120))
    given = training(
        recipe={"lr": 0.02}, trainer={**QUIET, "devices": 2, "strategy": strategy, "callbacks": [note]}
    )

    children = [specialize(society, given, ["cat", ["dog", "fox"]], "base")]
    rows = sum(seen)
    children += [
        specialize(society, given, ["fox", "owl"], "base", frozen=False),
        migrate(society, given, "base"),
    ]
    children += [scale(society, given, "base")]
    records = evolve(society, given, epochs=3)
    result = {"children": [child.to_document() for child in children], "rows": rows, "records": records}
    Path(sys.argv[1], f"../rank-{os.environ.get('LOCAL_RANK', 0)}.json").resolve().write_text(
        json.dumps(result)
    )


if __name__ == "__main__":
    main()
