"""A society with a member for each way of being run. Each format's fixture is what its release made of this.

Run it with that release's package: python -m tests.society.storage.stored_calls FOLDER
"""

import json
import shutil
import sys
from pathlib import Path

import lightning as L
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader

from logifold import Folds, Harvest, LogifoldModule, Society
from logifold.evolution import Training, fine_tune, marry, specialize, widen

CLASSES = ["cat", "dog", "fox"]
INPUTS = torch.linspace(-2, 3, 36).view(6, 6).flip(1).sin() * 2
QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}


class Plain(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(6, 4), nn.Tanh(), nn.Linear(4, 3))

    def forward(self, inputs):
        return self.body(inputs)

    def training_step(self, batch, _):
        return functional.cross_entropy(self.body(batch[0]), batch[1])

    def validation_step(self, batch, _):
        pass

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.05)


class Hooked(Plain):
    def on_after_batch_transfer(self, batch, _):
        return batch[0] / 2 - 1, batch[1]


class Keyed(Plain):
    def forward(self, inputs):
        return {"shares": self.body(inputs).softmax(1)}


def halved(inputs):
    return inputs / 2


BUILD = {"hooked": Hooked, "keyed": Keyed, "folded": Hooked, "added": (Plain, halved), "halved": halved}


def rows(count):
    labels = torch.arange(count) % 3
    return list(zip(torch.randn(count, 6) + 2 * torch.eye(6)[labels], labels, strict=True))


def fit(module, harvest, train, val):
    trainer = L.Trainer(max_epochs=2, callbacks=[harvest], enable_checkpointing=False, **QUIET)
    trainer.fit(module, DataLoader(train, 16), DataLoader(val, 16))
    return module


def make(folder):
    torch.manual_seed(0)
    train, val = rows(96), rows(48)
    society = Society(folder / "held-out", CLASSES)
    fit(Hooked(), Harvest(society, "hooked", average=True, views={"halved": halved}), train, val)
    keyed = fit(Keyed(), Harvest(society, "keyed", outputs="shares", kind="probs", keep=1), train, val)
    (plain := Plain()).load_state_dict(keyed.state_dict())
    society.add("added", plain, {"cat": 0, ("dog", "fox"): [1, 2]}, val=DataLoader(val, 16), transform=halved)
    training = Training(DataLoader(train, 16), DataLoader(val, 16), epochs=1, build=BUILD, trainer=QUIET)
    marry(society, training, ["hooked", "keyed"])
    specialize(society, training, ["cat", "dog"], "keyed")
    widen(society, training, "hooked/epoch-001")
    fine_tune(society, training, "added")

    folded = Society(folder / "folded", CLASSES)
    for fold in Folds(folded, train, k=2):
        fit(Hooked(), Harvest(folded, "folded", fold=fold), fold.train, fold.val)
    folded.revalidate(DataLoader(val, 16), BUILD)
    marry(folded, training, ["folded/epoch-000", "folded/epoch-001"])
    for path in (society.path, folded.path):
        for unneeded in ("folds", "rules", ".unfinished"):
            shutil.rmtree(path / unneeded, ignore_errors=True)
        (path / ".lock").unlink()


def answers(folder):
    """Per society and member, the target that it names on each input and its certainty."""
    found = {}
    for path in (folder / "held-out", folder / "folded"):
        reasons = LogifoldModule(path, "refined", build=BUILD).reasons(INPUTS)
        for name, said, certainty in zip(
            reasons.atlas.charts, reasons.said.T, reasons.certainty.T, strict=True
        ):
            found[f"{path.name}: {name}"] = (said + certainty).tolist()
    return found


if __name__ == "__main__":
    make(folder := Path(sys.argv[1]))
    expected = answers(folder)
    shutil.rmtree(folder / "held-out" / "rules")
    shutil.rmtree(folder / "folded" / "rules")
    for lock in folder.glob("*/.lock"):
        lock.unlink()
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")
