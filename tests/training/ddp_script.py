"""Run by test_ddp.py, once per rank: train and harvest, add a model, then test and predict."""

import sys
from pathlib import Path

import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader, TensorDataset

from logifold import LogifoldError, LogifoldModule, Society
from tests.helpers import CLASSES, blobs, chart, loader, network, only_epochs, trainer


def main(folder, ranks):
    options = {"devices": ranks, "strategy": "ddp"}
    society = Society(folder / "society", CLASSES)
    coarse = chart(["cat", ["dog", "fox"]])
    fitting = trainer(
        only_epochs(society, name="coarse"), ModelCheckpoint(folder, "at"), max_epochs=1, **options
    )
    fitting.fit(coarse, loader(192, 0, shuffle=True), loader(121, 1))
    checkpoint = fitting.strategy.broadcast(fitting.checkpoint_callback.best_model_path)
    fitting = trainer(only_epochs(society, name="coarse"), max_epochs=2, **options)
    fitting.fit(coarse, loader(192, 0, shuffle=True), loader(121, 1), ckpt_path=checkpoint)
    results = {"val/accuracy": float(fitting.callback_metrics["val/accuracy"])}

    # Rank 0 is dealt nothing but cats, which this chart does not know.
    inputs, labels = blobs(96, 0).tensors
    cats_first = TensorDataset(inputs, torch.where(torch.arange(96) % ranks == 0, 0, labels))
    dealt = torch.utils.data.DistributedSampler(cats_first, ranks, fitting.global_rank, shuffle=False)
    pair = chart(["dog", "fox"])
    trainer(only_epochs(society, name="pair"), max_epochs=1, **options).fit(
        pair, DataLoader(cats_first, 8, sampler=dealt), loader(121, 1, shuffle=True)
    )

    society.add("legacy", network(2), targets=["dog", "fox"], kind="logits", val=loader(121, 1))
    for rule in ("glued", "refined"):
        build = {"coarse": coarse.net, "pair": pair.net, "legacy": network(2)}
        module = LogifoldModule(society, rule, build=build)
        (metrics,) = trainer(**options).test(module, loader(101, 2), verbose=False)
        predicted = module.gather(trainer(**options).predict(module, loader(101, 2)))
        results[rule] = metrics, module.evaluation.vote, predicted
    try:
        trainer(only_epochs(society, name="cut"), limit_val_batches=1, **options).fit(
            chart(), loader(64, 0), loader(121, 1)
        )
    except LogifoldError as error:
        results["refusal"] = str(error)
    torch.save(results, folder / f"rank{fitting.global_rank}.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
