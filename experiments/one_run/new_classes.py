"""Ten new intents from ten examples each, learnt by the heads of a MiniLM fine-tuned on 120 others."""

import argparse
import shutil
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import lightning as L
import torch
from torch.utils.data import DataLoader

from experiments.one_run.fine_tuned import MINILM, Model, Row, Setting, collator, read, sampler
from experiments.one_run.projects import trainer
from experiments.recording import record
from logifold import Harvest, LogifoldModule, Society

SETTING = Setting("clinc150", MINILM, 1200, 5)
KNOWN, NEW = 120, 10
#: For each class: the examples or training rows, the validation rows, and the test rows of a known one.
EXAMPLES, VAL_ROWS, TEST_ROWS = 10, 7, 12


def measure(text: Path, seed: int) -> dict[str, Any]:
    """One fit, and three draws of ten other intents, each learnt by a copy of its society."""
    L.seed_everything(seed, verbose=False)
    pool, test, _ = read(SETTING, text, text)
    renamed = torch.randperm(150).tolist()
    pool, test = (
        [(rows[row][0], renamed[rows[row][1]]) for row in torch.randperm(len(rows))] for rows in (pool, test)
    )
    batched: Any = partial(DataLoader, batch_size=32, collate_fn=collator(SETTING))

    def of(rows: list[Row], classes: range, start: int, stop: int) -> list[Row]:
        chosen = (row for label in classes for row in [row for row in rows if row[1] == label][start:stop])
        return sorted(chosen, key=lambda row: len(row[0]))

    def accuracy(society: Society, rows: list[Row]) -> float:
        module = LogifoldModule(society, build=build)
        names = [name for inputs, _ in batched(rows) for name in module(inputs).names]
        return sum(name == label for name, (_, label) in zip(names, rows, strict=True)) / len(rows)

    train = of(pool, range(KNOWN), 0, EXAMPLES)
    val = of(pool, range(KNOWN), EXAMPLES, EXAMPLES + VAL_ROWS)
    old = of(test, range(KNOWN), 0, TEST_ROWS)
    build = {"run": Model(SETTING, KNOWN)}
    with tempfile.TemporaryDirectory() as folder:
        first = Society(f"{folder}/first", range(KNOWN))
        shuffled = batched(train, sampler=sampler(SETTING, train))
        trainer(Harvest(first, "run"), epochs=SETTING.epochs).fit(build["run"], shuffled, batched(val))
        draws = []
        for start in range(KNOWN, 150, NEW):
            new = range(start, start + NEW)
            society = Society(shutil.copytree(first.path, f"{folder}/{start}"))
            # Labels that are integers are names here, so the new classes are numbered on from the old.
            examples, more, tested = (
                [(sentence, label - start + KNOWN) for sentence, label in rows]
                for rows in (
                    of(pool, new, 0, EXAMPLES),
                    of(pool, new, EXAMPLES, EXAMPLES + VAL_ROWS),
                    of(test, new, 0, 30),
                )
            )
            began = time.process_time()
            society.learn_classes(batched(examples), batched(val + more), build)
            seconds = time.process_time() - began
            draws.append(
                {"recall": accuracy(society, tested), "old": accuracy(society, old), "seconds": seconds}
            )
        return {"old_before": accuracy(first, old), "draws": draws}


def main() -> None:
    parser = argparse.ArgumentParser("python -m experiments.one_run.new_classes", description=__doc__)
    parser.add_argument("text", type=Path, help="the folder of clinc150.json")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default="results/new_classes.json")
    given = parser.parse_args()
    print(record(given.out, {f"clinc/{given.seed}": partial(measure, given.text, given.seed)}))


if __name__ == "__main__":
    main()
