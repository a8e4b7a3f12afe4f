"""Run by test_withholding.py, once per rank. Only rank 0 is dealt changed rows."""

import sys
from pathlib import Path

import torch
from torch.utils.data import DataLoader, TensorDataset

from logifold import LogifoldModule
from tests.helpers import trainer

if __name__ == "__main__":
    folder = Path(sys.argv[1])
    module = LogifoldModule(folder / "society", accuracy=0.98, build={"net": torch.nn.Identity()})
    voting = trainer(devices=2, strategy="ddp")
    batches = voting.predict(module, DataLoader(TensorDataset(torch.load(folder / "inputs.pt")), 100))
    accepted = sum(int(batch.accepted.sum()) for batch in batches)
    (folder / f"rank{voting.global_rank}.txt").write_text(str(accepted))
