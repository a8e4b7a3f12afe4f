"""Lightning projects as strangers write them: raw inputs far from zero, and hooks that bring them back."""

import lightning as L
import torch
from lightning.pytorch.callbacks import EMAWeightAveraging, StochasticWeightAveraging
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader

from logifold import Harvest, Society
from logifold.members.runner import Runner
from tests.helpers import CLASSES, blobs, network, trainer


class Plain(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.body = network()

    def forward(self, inputs):
        return self.body(inputs)

    def read(self, batch):
        return self(batch[0]), batch[1]

    def training_step(self, batch, _):
        return functional.cross_entropy(*self.read(batch))

    def validation_step(self, batch, _):
        self.log("val/loss", functional.cross_entropy(*self.read(batch)), sync_dist=True, batch_size=1)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.02)

    @staticmethod
    def item(inputs, label):
        """One row of its data set."""
        return inputs, label

    @staticmethod
    def inputs(batch):
        """What its society is called on."""
        return batch[0]

    unpack = None


class Normalising(Plain):
    """As in Lightning's manual: it augments when training, and normalises always."""

    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.tensor(8.0))

    def on_after_batch_transfer(self, batch, _):
        inputs, labels = batch
        if self.trainer.training:
            inputs = inputs + 0.1 * torch.randn_like(inputs)
        return (inputs - self.centre) / 4, labels

    @staticmethod
    def item(inputs, label):
        return 4 * inputs + 8, label


class InPlace(Normalising):
    def on_after_batch_transfer(self, batch, _):
        batch[0].sub_(self.centre).div_(4)
        return batch


class Reshaping(Plain):
    def on_before_batch_transfer(self, batch, _):
        return batch["pixels"].flatten(1), batch["target"]

    def transfer_batch_to_device(self, batch, device, _):
        return -batch[0].to(device), batch[1].to(device)

    @staticmethod
    def item(inputs, label):
        return {"target": label, "pixels": -inputs.view(2, 3)}

    @staticmethod
    def inputs(batch):
        return batch["pixels"]


class TwoInputs(Plain):
    """Its batches also hold a file name, and only one input is normalised."""

    def forward(self, left, right=None):
        return self.body(torch.cat([left.flatten(1), right], 1))

    def on_after_batch_transfer(self, batch, _):
        names, right, left, labels = batch
        return names, right, left - 8, labels

    def read(self, batch):
        return self(batch[2], batch[1]), batch[3]

    @staticmethod
    def item(inputs, label):
        return "a.png", inputs[2:], inputs[:2] + 8, label

    @staticmethod
    def inputs(batch):
        return batch[2], batch[1]

    @staticmethod
    def unpack(batch):
        return (batch[2], batch[1]), batch[3]


class Manual(Normalising):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, _):
        (optimizer := self.optimizers()).zero_grad()
        self.manual_backward(functional.cross_entropy(*self.read(batch)))
        optimizer.step()


class Closure(Plain):
    def __init__(self):
        super().__init__()
        self.answer = lambda inputs: self.body(inputs)

    def forward(self, inputs):
        self.latest = self.answer(inputs)
        return self.latest


class WithoutBatchNorm(Plain):
    def __init__(self):
        super().__init__()
        self.body = nn.Linear(6, 3)


def batches(kind, rows, seed, **options):
    return DataLoader([kind.item(*row) for row in blobs(rows, seed)], **{"batch_size": 16, **options})


def compiled(module, how):
    if how == "whole":
        return torch.compile(module, backend="eager")
    if how == "part":
        module.body = torch.compile(module.body, backend="eager")
    if how == "method":
        module.forward = torch.compile(module.forward, backend="eager")
    if how == "in place":
        module.compile(backend="eager")
    return module


def harvest(folder, kind, precision="32-true", how=None, averaging=None, **options):
    """A society of two epochs, and the module that trained them."""
    callbacks = {
        "ema": [EMAWeightAveraging(decay=0.7)],
        "swa": [StochasticWeightAveraging(0.01, 1)],
        None: [],
    }
    society, module = Society(folder, CLASSES), compiled(kind(), how)
    trainer(
        Harvest(society, "run", unpack=kind.unpack),
        *callbacks[averaging],
        **{"precision": precision, "max_epochs": 2, **options},
    ).fit(module, batches(kind, 64, 0), batches(kind, 41, 1))
    return society, module


def largest_gap(society, kind, given):
    """How far any member, when it is run, lies from the logits that it stored."""
    networks, stored = Runner(society, {"run": given}), society.evidence().logits
    inputs = [kind.inputs(batch) for batch in batches(kind, 41, 1)]
    return max(
        float((networks.logits(member, inputs).double() - stored[name].double()).abs().max())
        for name, member in society.members.items()
    )
