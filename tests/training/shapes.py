"""Modules in the shapes that public projects have. Each keeps the logits that its own validation judged."""

import copy
from collections import UserDict, namedtuple
from dataclasses import dataclass
from types import SimpleNamespace

import torch
import torchmetrics
from torch import nn
from torch.nn import functional
from torch.utils.data import default_collate

SHAPES = []


def shape(kind):
    SHAPES.append(kind)
    return kind


class Base:
    """A mixin, so that each shape can be a module of either package. Most shapes change only `judge`."""

    n_classes = 3
    #: Whether its batches are such that `torch.export` could trace its network.
    exports = True

    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, self.width()))
        self.seen = []

    def width(self):
        return self.n_classes

    @staticmethod
    def item(inputs, label):
        return inputs, label

    collate = staticmethod(default_collate)

    @staticmethod
    def inputs(batch):
        return batch[0]

    def forward(self, inputs):
        return self.net(inputs)

    def judge(self, batch):
        """The logits and the loss."""
        logits = self(batch[0])
        return logits, functional.cross_entropy(logits, batch[1])

    def training_step(self, batch, batch_idx):
        return self.judge(batch)[1]

    def on_validation_epoch_start(self):
        self.seen.clear()

    def validation_step(self, batch, batch_idx):
        logits, loss = self.judge(batch)
        self.seen.append(logits)
        self.log("val_loss", loss, batch_size=len(logits))

    def configure_optimizers(self):
        return torch.optim.Adam([weight for weight in self.parameters() if weight.requires_grad], 0.03)


def with_loss(logits, labels):
    return logits, functional.cross_entropy(logits, labels)


@shape
class Pair(Base):
    pass


@shape
class DictWithSpareKeys(Base):
    @staticmethod
    def item(inputs, label):
        return {"index": 7, "image": inputs, "path": "a.png", "target": label, "weight": 1.0}

    @staticmethod
    def inputs(batch):
        return batch["image"]

    def judge(self, batch):
        return with_loss(self(batch["image"]), batch["target"])


@shape
class LabelsFirstOfThree(Base):
    @staticmethod
    def item(inputs, label):
        return label, "name", inputs

    @staticmethod
    def inputs(batch):
        return batch[2]

    def judge(self, batch):
        labels, _, inputs = batch
        return with_loss(self(inputs), labels)


@shape
class TwoInputsAndAnIndex(Base):
    @staticmethod
    def item(inputs, label):
        return inputs[:2], inputs[2:], label, 2

    @staticmethod
    def inputs(batch):
        return batch[0], batch[1]

    def forward(self, left, right):
        return self.net(torch.cat([left, right], 1))

    def judge(self, batch):
        return with_loss(self(batch[0], right=batch[1]), batch[2])


@shape
class NestedLabels(Base):
    @staticmethod
    def item(inputs, label):
        return {"left": inputs[:3], "right": inputs[3:]}, {"site": 1, "diagnosis": label}

    def forward(self, parts):
        return self.net(torch.cat([parts["left"], parts["right"]], 1))

    def judge(self, batch):
        return with_loss(self(batch[0]), batch[1]["diagnosis"])


Sample = namedtuple("Sample", ["signal", "label"])


@shape
class NamedTuple(Base):
    item = staticmethod(Sample)

    def judge(self, batch):
        return with_loss(self(batch.signal * 2), batch.label)


@dataclass
class Holder:
    features: torch.Tensor
    classes: torch.Tensor


@shape
class Dataclass(Base):
    @staticmethod
    def collate(rows):
        return Holder(*default_collate(rows))

    @staticmethod
    def inputs(batch):
        return batch.features

    def forward(self, batch):
        return self.net(batch.features.tanh())

    def judge(self, batch):
        return with_loss(self(batch), batch.classes)


class Encoding(UserDict):
    @property
    def values_(self):
        return self["values"]


@shape
class OwnMapping(Base):
    exports = False

    @staticmethod
    def collate(rows):
        return Encoding(zip(("values", "y"), default_collate(rows), strict=True))

    @staticmethod
    def inputs(batch):
        return Encoding(values=batch["values"])

    def forward(self, batch):
        return self.net(batch.values_ + 1)

    def judge(self, batch):
        return with_loss(self(batch), batch["y"])


class Graphs:
    def __init__(self, rows):
        self.nodes = torch.cat([inputs.expand(2 + row % 3, 6) for row, (inputs, _) in enumerate(rows)])
        self.owner = torch.cat([torch.full((2 + row % 3,), row) for row in range(len(rows))])
        self.y = torch.stack([label for _, label in rows])

    def to(self, *_, **__):
        return self


@shape
class GraphBatch(Base):
    exports = False
    collate = Graphs

    @staticmethod
    def inputs(batch):
        return {"nodes": batch.nodes, "owner": batch.owner}

    def forward(self, nodes, owner):
        sums = nodes.new_zeros(int(owner.max()) + 1, 6).index_add(0, owner, nodes)
        return self.net(sums / owner.bincount()[:, None])

    def judge(self, batch):
        return with_loss(self(batch.nodes, batch.owner), batch.y)


@shape
class TimeFirst(Base):
    exports = False

    @staticmethod
    def collate(rows):
        inputs, labels = default_collate(rows)
        return inputs.T, labels

    def forward(self, steps):
        return self.net(steps.T)


@shape
class ReturnsATuple(Base):
    def forward(self, inputs):
        features = self.net[:2](inputs)
        return features, self.net[2](features)

    def judge(self, batch):
        return with_loss(self(batch[0])[1], batch[1])


@shape
class ReturnsADict(Base):
    def forward(self, inputs):
        return {"embedding": inputs, "scores": self.net(inputs)}

    def judge(self, batch):
        return with_loss(self.forward(batch[0])["scores"], batch[1])


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(40, 8)
        self.types = nn.Embedding(2, 8)
        self.classifier = nn.Linear(8, 3)

    def forward(self, input_ids, attention_mask, token_type_ids=None, labels=None):
        hidden = self.words(input_ids) + self.types(token_type_ids)
        logits = self.classifier((hidden * attention_mask[..., None]).sum(1))
        return SimpleNamespace(
            logits=logits, loss=None if labels is None else functional.cross_entropy(logits, labels)
        )


@shape
class LikeATransformer(Base):
    def __init__(self):
        super().__init__()
        self.net = Encoder()

    @staticmethod
    def item(inputs, label):
        ids = (inputs.clamp(-1, 3.9) + 1).long() + 6 * torch.arange(6)
        return {"input_ids": ids, "token_type_ids": 0 * ids, "attention_mask": 1 + 0 * ids, "labels": label}

    @staticmethod
    def inputs(batch):
        return {key: value for key, value in batch.items() if key != "labels"}

    def forward(self, **inputs):
        return self.net(**inputs)

    def judge(self, batch):
        outputs = self(**batch)
        return outputs.logits, outputs.loss


@shape
class PopsItsLabels(LikeATransformer):
    def judge(self, batch):
        labels = batch.pop("labels")
        return with_loss(self.net(**batch).logits, labels)


@shape
class ReturnsProbabilities(Base):
    def forward(self, inputs):
        return self.net(inputs).softmax(1)

    def judge(self, batch):
        logits = self(batch[0]).log()
        return logits, functional.nll_loss(logits, batch[1])


@shape
class MeanOfProbabilities(Base):
    def judge(self, batch):
        shares = (self(batch[0]).softmax(1) + self(batch[0] * 0.9).softmax(1)) / 2
        return shares.log(), functional.nll_loss(shares.log(), batch[1])


@shape
class NoForward(Base):
    forward = nn.Module.forward

    def judge(self, batch):
        return with_loss(self.net(batch[0]), batch[1])


@shape
class BackboneAndHeadInTheStep(Base):
    def forward(self, inputs):
        return self.net[1](self.net[0](inputs))

    def judge(self, batch):
        return with_loss(self.net[2](self(batch[0])), batch[1])


@shape
class ForwardGivesTheLoss(Base):
    def forward(self, batch):
        logits = self.net(batch[0] - 1)
        self.latest = logits
        return functional.cross_entropy(logits, batch[1])

    def judge(self, batch):
        loss = self(batch)
        return self.latest, loss


@shape
class StandardisesInPlace(Base):
    @staticmethod
    def item(inputs, label):
        return 100 + 10 * inputs, label

    def judge(self, batch):
        inputs, labels = batch
        inputs -= 100
        return with_loss(self(inputs / 10), labels)


@shape
class PermutesAndCrops(Base):
    @staticmethod
    def item(inputs, label):
        return (20 * torch.cat([inputs, inputs]).view(4, 3) + 100).byte(), label

    def judge(self, batch):
        return with_loss(self(batch[0].permute(0, 2, 1)[:, :, :2].flatten(1).float() / 20 - 5), batch[1])


@shape
class TemperatureAndLossModule(Base):
    def __init__(self):
        super().__init__()
        self.loss = nn.CrossEntropyLoss()

    def judge(self, batch):
        logits = self(batch[0]) / 0.5
        return logits, self.loss(logits, batch[1])


@shape
class HandWrittenLoss(Base):
    def judge(self, batch):
        logits = self(batch[0])
        right = (logits - logits.logsumexp(1, keepdim=True)).gather(1, batch[1][:, None])
        return logits, -((1 - right.exp()) ** 2 * right).mean()


@shape
class OneHotLabels(Base):
    @staticmethod
    def item(inputs, label):
        return inputs, torch.eye(3)[label]

    def judge(self, batch):
        logits = self(batch[0])
        return logits, -(logits.log_softmax(1) * batch[1]).sum(1).mean()


@shape
class LabelsFromOne(Base):
    @staticmethod
    def item(inputs, label):
        return inputs, label + 1

    def judge(self, batch):
        return with_loss(self(batch[0]), batch[1] - 1)


@shape
class HookReversesTheLabels(Base):
    @staticmethod
    def item(inputs, label):
        return inputs, 2 - label

    def on_before_batch_transfer(self, batch, _):
        return batch[0], 2 - batch[1]


@shape
class AuxiliaryLossFirst(Base):
    def __init__(self):
        super().__init__()
        self.auxiliary = nn.Linear(6, 3)

    def forward(self, inputs):
        return self.net(inputs), self.auxiliary(inputs)

    def judge(self, batch):
        main, auxiliary = self(batch[0])
        return main, 0.3 * functional.cross_entropy(auxiliary, batch[1]) + functional.cross_entropy(
            main, batch[1]
        )


@shape
class SecondTaskOfAnotherWidth(Base):
    def __init__(self):
        super().__init__()
        self.other = nn.Linear(6, 5)

    @staticmethod
    def item(inputs, label):
        return inputs, int(inputs[0] > 0), label

    def judge(self, batch):
        first = functional.cross_entropy(self.other(batch[0]), batch[1])
        logits, loss = with_loss(self(batch[0]), batch[2])
        return logits, first + loss


@shape
class CategoryAsAnInput(Base):
    def __init__(self):
        super().__init__()
        self.bias = nn.Embedding(3, 3)

    @staticmethod
    def item(inputs, label):
        return {"numbers": inputs, "category": inputs[:3].argmax(), "outcome": label}

    @staticmethod
    def inputs(batch):
        return {"category": batch["category"], "numbers": batch["numbers"]}

    def judge(self, batch):
        return with_loss(self(batch["numbers"]) + self.bias(batch["category"]), batch["outcome"])


@shape
class OnlyAMetric(Base):
    def __init__(self):
        super().__init__()
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)

    def validation_step(self, batch, batch_idx):
        self.seen.append(self(batch[0] + 0.1))
        self.accuracy.update(self.seen[-1].softmax(1), batch[1])

    def on_validation_epoch_end(self):
        self.counted = int(self.accuracy.tp + self.accuracy.fn)
        self.accuracy.reset()


@shape
class KeepsOutputsForTheEpochsEnd(DictWithSpareKeys):
    def validation_step(self, batch, batch_idx):
        self.seen.append(self(batch["image"]).cpu())


@shape
class BinaryLogitUnderAuroc(Base):
    n_classes = 2

    def __init__(self):
        super().__init__()
        self.auroc = torchmetrics.AUROC("binary")

    def width(self):
        return 1

    @staticmethod
    def item(inputs, label):
        return inputs, label.float()

    def judge(self, batch):
        logit = self(batch[0]).squeeze(1)
        self.auroc.update(logit.sigmoid().detach(), batch[1].long())
        return functional.pad(logit[:, None], (1, 0)), functional.binary_cross_entropy_with_logits(
            logit, batch[1]
        )


@shape
class BinarySigmoid(BinaryLogitUnderAuroc):
    def forward(self, inputs):
        return torch.sigmoid(self.net(inputs))

    def judge(self, batch):
        share = self(batch[0])
        self.log("accuracy", ((share[:, 0] > 0.5).float() == batch[1]).float().mean())
        return torch.cat([1 - share, share], 1).log(), functional.binary_cross_entropy(
            share, batch[1][:, None]
        )


@shape
class MovingAverageTakesOver(Base):
    def __init__(self):
        super().__init__()
        self.average = copy.deepcopy(self.net).requires_grad_(False)

    def on_train_batch_end(self, *_):
        for mean, weight in zip(self.average.parameters(), self.net.parameters(), strict=True):
            mean.lerp_(weight.detach(), 0.5)

    def validation_step(self, batch, batch_idx):
        self.seen.append((self.average if self.current_epoch else self.net)(batch[0]))
        self.log("accuracy", (self.seen[-1].argmax(1) == batch[1]).float().mean())


@shape
class StartsAtZeroAndScales(StandardisesInPlace):
    def __init__(self):
        super().__init__()
        nn.init.zeros_(self.net[2].weight)
        nn.init.zeros_(self.net[2].bias)

    def judge(self, batch):
        return with_loss(self(batch[0].sub_(100).div_(10)), batch[1])


@shape
class TokenisesInTheStep(Base):
    exports = False

    @staticmethod
    def item(inputs, label):
        return {"text": " ".join(f"{value:.2f}" for value in inputs), "id": "a", "label": label}

    @staticmethod
    def inputs(batch):
        return batch["text"]

    def judge(self, batch):
        numbers = torch.tensor([[float(word) for word in text.split()] for text in batch["text"]])
        return with_loss(self(numbers), batch["label"])


@shape
class ConfiguresItsModel(Base):
    def __init__(self):
        super().__init__()
        self.net = None

    def configure_model(self):
        self.net = self.net or nn.Sequential(nn.Linear(6, 3))


@shape
class MakesItsHeadInSetup(Base):
    def setup(self, stage):
        self.head = nn.Linear(3, 3)

    def forward(self, inputs):
        return self.head(self.net(inputs))


@shape
class ListOfSequences(Base):
    exports = False

    @staticmethod
    def collate(rows):
        sequences = [inputs.expand(2 + row % 3, 6) for row, (inputs, _) in enumerate(rows)]
        return {"sequences": sequences, "label": torch.stack([label for _, label in rows])}

    @staticmethod
    def inputs(batch):
        return batch["sequences"]

    def judge(self, batch):
        return with_loss(self(torch.stack([each.mean(0) for each in batch["sequences"]])), batch["label"])


@shape
class MeanOfCrops(Base):
    @staticmethod
    def item(inputs, label):
        return torch.stack([inputs, 0.9 * inputs]), label[None]

    def judge(self, batch):
        rows, crops, _ = batch[0].shape
        return with_loss(self(batch[0].view(-1, 6)).view(rows, crops, -1).mean(1), batch[1].squeeze(1))


@shape
class PackedSequences(Base):
    exports = False

    def __init__(self):
        super().__init__()
        self.recurrent = nn.GRU(6, 6, batch_first=True)

    @staticmethod
    def item(inputs, label):
        return inputs.expand(3, 6), 1 + int(inputs[5] > 0), label

    @staticmethod
    def inputs(batch):
        return batch[0], batch[1]

    def forward(self, steps, lengths):
        packed = nn.utils.rnn.pack_padded_sequence(
            steps, lengths.tolist(), batch_first=True, enforce_sorted=False
        )
        return self.net(self.recurrent(packed)[1][0])

    def judge(self, batch):
        return with_loss(self(*batch[:2]), batch[2])


@shape
class Lazy(Base):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.LazyLinear(8), nn.LazyBatchNorm1d(), nn.Linear(8, 3))


@shape
class GrowingBuffer(Base):
    def __init__(self):
        super().__init__()
        self.register_buffer("memory", torch.zeros(1, 6))
        self.register_buffer("late", None)

    def on_train_epoch_start(self):
        self.memory = torch.cat([self.memory, torch.ones(1, 6)])
        self.late = torch.full((6,), 0.1 * self.current_epoch)

    def forward(self, inputs):
        return self.net(inputs - self.memory.mean(0) + (0 if self.late is None else self.late))


@shape
class SparseBuffer(Base):
    exports = False

    def __init__(self):
        super().__init__()
        self.register_buffer("mixing", (torch.eye(6) + 0.2 * (torch.rand(6, 6) > 0.7)).to_sparse())

    def forward(self, inputs):
        return self.net(torch.sparse.mm(self.mixing, inputs.T).T)


@shape
class Scripted(Base):
    exports = False

    def __init__(self):
        super().__init__()
        self.net = torch.jit.script(self.net)

    def judge(self, batch):
        return with_loss(self(batch[0] / 2), batch[1])
