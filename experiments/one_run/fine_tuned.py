"""On fine-tuned models, the share of the best checkpoint's test errors that each way removes."""

import argparse
import csv
import json
import tempfile
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import mean
from typing import Any

import lightning as L
import torch
from sklearn.metrics import roc_auc_score
from torch import Tensor, nn
from torch.utils.data import DataLoader, RandomSampler, default_collate

from experiments import datasets
from experiments.one_run.__main__ import removed
from experiments.one_run.measure import Clock
from experiments.one_run.projects import trainer
from experiments.recording import print_table, record
from logifold import Harvest, Society
from logifold.members.chunk import Chunk, Voters
from logifold.members.runner import Runner
from logifold.members.sharing import count_passes, shares
from logifold.society import extras
from logifold.voting.baselines import class_probabilities

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
VAL_ROWS = 1000
WAYS = ("ema", "soup", "best_head", "epochs_and_means", "one_pass", "vote")
SCORES = ("strangeness", "energy", "confidence", "entropy")

Row = tuple[Any, int]


@dataclass(frozen=True)
class Setting:
    data: str
    model: str
    rows: int
    epochs: int
    test_rows: int = 2000
    strangers: int = 500
    #: The recipe that suits a sentence encoder: the mean of the tokens, and label smoothing.
    is_pooled: bool = False

    @property
    def is_text(self) -> bool:
        return not self.data.endswith(".npz")


#: The heads' constants were chosen on the first two, under another seed, and never on the others.
SETTINGS = {
    "clinc": Setting("clinc150", MINILM, 1500, 5),
    "cifar10": Setting("cifar10.npz", "resnet18.a1_in1k", 3000, 4),
    "banking": Setting("banking77", MINILM, 1500, 5),
    "banking_all": Setting("banking77", MINILM, 9003, 4, test_rows=3080),
    "cifar100": Setting("cifar100_sample.npz", "resnet18.a1_in1k", 3000, 4),
    "banking_e5": Setting("banking77", "intfloat/e5-small-v2", 1500, 4),
    "cifar10_resnet50": Setting("cifar10.npz", "resnet50.a1_in1k", 1500, 3),
    "banking_pooled": Setting("banking77", MINILM, 9003, 6, test_rows=3080, is_pooled=True),
    "clinc_all": Setting("clinc150", MINILM, 14_000, 2, test_rows=4500, strangers=1000),
}


def read(setting: Setting, images: Path, text: Path) -> tuple[list[Row], list[Row], list[Any]]:
    """The rows to train and validate on, the test rows, and inputs of no known class."""
    if not setting.is_text:
        other = "cifar100_sample.npz" if setting.data == "cifar10.npz" else "cifar10.npz"
        parts = [
            datasets.images(images / name, split)
            for name, split in ((setting.data, "train"), (setting.data, "test"), (other, "test"))
        ]
        train, test, strange = (
            list(zip(pixels, labels.flatten().tolist(), strict=True)) for pixels, labels in parts
        )
        return train, test, [pixels for pixels, _ in strange]
    clinc = json.loads((text / "clinc150.json").read_text("utf-8"))
    splits = [clinc["train"], clinc["test"]]
    if setting.data == "banking77":
        files = ((text / "banking77" / f"{split}.csv").read_text("utf-8") for split in ("train", "test"))
        splits = [list(csv.reader(file.splitlines(keepends=True)))[1:] for file in files]
    names = sorted({name for _, name in splits[0]})
    train, test = ([(sentence, names.index(name)) for sentence, name in split] for split in splits)
    return train, test, [sentence for sentence, _ in clinc["oos_test"]]


class Model(L.LightningModule):
    """An ordinary fine-tuning."""

    def __init__(self, setting: Setting, n_classes: int) -> None:
        super().__init__()
        self.setting = setting
        if setting.is_text:
            from transformers import AutoModelForSequenceClassification

            self.net = AutoModelForSequenceClassification.from_pretrained(
                setting.model, num_labels=n_classes
            ).train()
            self.net.base_model.embeddings.requires_grad_(False)
        else:
            import timm

            self.net = timm.create_model(setting.model, pretrained=True, num_classes=n_classes)

    def forward(self, inputs: Any) -> Tensor:
        if self.setting.is_pooled:
            tokens = self.net.base_model(**inputs).last_hidden_state
            mask = inputs["attention_mask"][..., None]
            return self.net.classifier((tokens * mask).sum(1) / mask.sum(1))
        if self.setting.is_text:
            return self.net(**inputs).logits
        pixels = nn.functional.interpolate((inputs / 255 - 0.45) / 0.25, size=64, mode="bilinear")
        return self.net(pixels.contiguous(memory_format=torch.channels_last))

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        inputs, labels = batch
        if not self.setting.is_text:
            inputs = inputs.where(torch.rand(len(inputs), 1, 1, 1) < 0.5, inputs.flip(-1))
        return nn.functional.cross_entropy(self(inputs), labels, label_smoothing=0.1 * self.setting.is_pooled)

    def validation_step(self, batch: Any, batch_idx: int) -> None:
        self.log(
            "val_accuracy", (self(batch[0]).argmax(1) == batch[1]).float().mean(), batch_size=len(batch[1])
        )

    def configure_optimizers(self) -> Any:
        named = [(name, weight) for name, weight in self.net.named_parameters() if weight.requires_grad]
        is_new = {name: any(word in name for word in ("classifier", "pooler", "fc.")) for name, _ in named}
        groups = [
            {"params": [weight for name, weight in named if is_new[name] == new]} for new in (False, True)
        ]
        rates = [1e-4 if self.setting.is_text else 5e-4, 3e-3]
        optimizer = torch.optim.AdamW(groups, fused=True)
        steps = int(self.trainer.estimated_stepping_batches)
        schedule = torch.optim.lr_scheduler.OneCycleLR(
            optimizer, rates, steps, pct_start=0.15, anneal_strategy="linear", cycle_momentum=False
        )
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


class ShadowEma(L.pytorch.callbacks.EMAWeightAveraging):
    """Lightning's EMA, which leaves the run as it would be."""

    def on_validation_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        pass

    on_validation_epoch_end = on_train_end = on_validation_epoch_start


def collator(setting: Setting) -> Any:
    if not setting.is_text:
        return default_collate
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(setting.model)

    def collate(rows: list[Row]) -> Any:
        sentences, labels = zip(*rows, strict=True)
        tokens = tokenizer(list(sentences), padding=True, truncation=True, max_length=64, return_tensors="pt")
        return dict(tokens), torch.tensor(labels)

    return collate


def sampler(setting: Setting, rows: list[Row]) -> Any:
    if not setting.is_text:
        return RandomSampler(rows)
    from transformers.trainer_pt_utils import LengthGroupedSampler

    return LengthGroupedSampler(32, lengths=[len(sentence) for sentence, _ in rows])


def measure(setting: Setting, seed: int, images: Path, text: Path) -> dict[str, Any]:
    """Each way's test accuracy, each score's AUROC on strangers, and the seconds that the heads took."""
    L.seed_everything(seed, verbose=False)
    pool, test, strange = read(setting, images, text)
    pool, test = ([rows[place] for place in torch.randperm(len(rows))] for rows in (pool, test))
    train = pool[: setting.rows]
    val = pool[setting.rows :][:VAL_ROWS]
    test = test[: setting.test_rows]
    new = [*test, *((each, 0) for each in strange[: setting.strangers])]
    if setting.is_text:
        val.sort(key=lambda row: len(row[0]))
    # Sentences of like length share a batch, which saves most of the padding.
    order = sorted(range(len(new)), key=lambda row: len(new[row][0]))
    batched: Any = partial(DataLoader, batch_size=32, collate_fn=collator(setting))
    inputs = [batch[0] for batch in batched([new[row] for row in order])]
    back = torch.tensor(order).argsort()

    folder = tempfile.TemporaryDirectory()
    society = Society(folder.name, range(1 + max(label for _, label in pool)))
    model = Model(setting, len(society.classes))
    harvest = Harvest(society, "run")
    ema = ShadowEma(decay=1 - 32 / len(train))
    heads_clock = Clock(extras, "add_heads")
    start = time.process_time()
    extras_clock = Clock(harvest, "_finish")
    shuffled = batched(train, sampler=sampler(setting, train))
    trainer(harvest, ema, epochs=setting.epochs).fit(model, shuffled, batched(val))
    epoch_seconds = (time.process_time() - start - extras_clock.seconds) / setting.epochs

    members = society.members
    evidence = society.evidence()
    runner = Runner(society, {"run": model})
    by_accuracy = sorted(members, key=lambda name: -evidence.accuracy(name))
    epochs = [name for name in by_accuracy if members[name].role == "epoch"]
    heads = [name for name in by_accuracy if members[name].role == "head"]
    shared = shares({name: member.body for name, member in members.items()})
    best = shared["run/head-means"].key
    rules: dict[str, Any] = {
        "epochs_and_means": society.fit(committee=[name for name in members if name not in heads]),
        "one_pass": society.fit(committee=[name for name, share in shared.items() if share.key == best]),
        "vote": society.fit(),
    }
    needed = {epochs[0], heads[0], *(name for rule in rules.values() for name in rule.voters)}
    logits = Chunk(Voters(runner, {name: members[name] for name in sorted(needed)}), inputs).logits(
        torch.device("cpu")
    )
    logits = {name: values[back] for name, values in logits.items()}
    votes = {way: rule.vote(logits) for way, rule in rules.items()}

    @torch.no_grad()
    def with_weights(weights: dict[str, Tensor]) -> Tensor:
        model.load_state_dict(weights)
        return torch.cat(list(map(model.eval(), inputs)))[back]

    three = [society.weights(members[name]) for name in epochs[:3]]
    soup = {
        key: torch.stack([each[key] for each in three]).double().mean(0).to(value)
        for key, value in three[0].items()
    }
    answers = {
        "checkpoint": logits[epochs[0]],
        "ema": with_weights(ema._average_model.module.state_dict()),  # type: ignore[union-attr]
        "soup": with_weights(soup),
        # A head leaves out the classes that have too few training rows.
        "best_head": class_probabilities(evidence.atlas, heads[0], logits[heads[0]]),
    } | {way: vote.probabilities for way, vote in votes.items()}
    labels = torch.tensor([label for _, label in test])
    plain = logits[epochs[0]]
    scores = {
        "strangeness": votes["vote"].strangeness,
        "energy": -plain.logsumexp(1),
        "confidence": -plain.softmax(1).amax(1),
        "entropy": torch.special.entr(plain.softmax(1)).sum(1),
    }
    is_strange = torch.arange(len(new)) >= len(test)
    return {
        "accuracy": {
            way: float((values[: len(test)].argmax(1) == labels).double().mean())
            for way, values in answers.items()
        },
        "auroc": {name: roc_auc_score(is_strange, values) for name, values in scores.items()},
        "passes": count_passes([members[name] for name in rules["vote"].voters]),
        "seconds": {"epoch": epoch_seconds, "heads": heads_clock.seconds},
    }


def main() -> None:
    parser = argparse.ArgumentParser("python -m experiments.one_run.fine_tuned", description=__doc__)
    parser.add_argument("images", type=Path, help="the folder of cifar10.npz and cifar100_sample.npz")
    parser.add_argument("text", type=Path, help="the folder of clinc150.json and banking77/")
    parser.add_argument("--settings", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--out", type=Path, default="results/fine_tuned.json")
    given = parser.parse_args()
    jobs = {
        f"{name}/{seed}": partial(measure, SETTINGS[name], seed, given.images, given.text)
        for seed in range(given.seeds)
        for name in given.settings
    }
    done = record(given.out, jobs)
    errors = []
    strangers = []
    for name in given.settings:
        runs = [run for key, run in done.items() if key.partition("/")[0] == name]
        start = 100 * mean(run["accuracy"]["checkpoint"] for run in runs)
        added = mean(run["seconds"]["heads"] / run["seconds"]["epoch"] for run in runs)
        errors.append(
            [name, start, *(removed(runs, way) for way in WAYS), mean(run["passes"] for run in runs), added]
        )
        strangers.append([name, *(100 * mean(run["auroc"][score] for run in runs) for score in SCORES)])
    print_table(["setting", "checkpoint", *WAYS, "passes", "heads' time in epochs"], errors)
    print_table(["AUROC on strangers", *SCORES], strangers)


if __name__ == "__main__":
    main()
