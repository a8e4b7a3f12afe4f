"""DistilBERT is harvested for five epochs with its body frozen, in about the disk space of one copy.

It needs `pip install '.[huggingface]'`, and downloads the model. The sentences are generated from the
templates below, so the accuracy says nothing about real text.
"""

import itertools
import random
from pathlib import Path

import lightning as L
import torch
from torch.utils.data import DataLoader
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from logifold import Harvest, LogifoldModule, Society

MODEL = "distilbert/distilbert-base-uncased"
subjects = {
    "billing": ["invoice", "refund", "payment", "receipt", "monthly fee", "credit card"],
    "delivery": ["parcel", "courier", "shipment", "package", "tracking number", "delivery date"],
    "software": ["app", "password", "login page", "update", "browser", "download"],
}
openings = ["", "Hello, ", "Sorry, but ", "Once again, "]
complaints = ["my {} is wrong", "I have a question about the {}", "please check the {}", "what about my {}?"]
rows = [
    (opening + complaint.format(subject), label)
    for label, topic in enumerate(subjects.values())
    for opening, complaint, subject in itertools.product(openings, complaints, topic)
]
random.Random(0).shuffle(rows)

tokenizer = AutoTokenizer.from_pretrained(MODEL)


def collate(items):
    texts, labels = zip(*items, strict=True)
    return {**tokenizer(list(texts), padding=True, return_tensors="pt"), "labels": torch.tensor(labels)}


train = DataLoader(rows[:160], batch_size=16, shuffle=True, collate_fn=collate)
val = DataLoader(rows[160:224], batch_size=32, collate_fn=collate)
test = DataLoader(rows[224:], batch_size=32, collate_fn=collate)


class TextClassifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = AutoModelForSequenceClassification.from_pretrained(MODEL, num_labels=len(subjects))
        self.model.base_model.requires_grad_(False)

    def forward(self, **batch):
        return self.model(**batch)

    def training_step(self, batch, batch_idx):
        return self(**batch).loss

    def validation_step(self, batch, batch_idx):
        return {"logits": self(**batch).logits}

    def configure_optimizers(self):
        return torch.optim.AdamW([weight for weight in self.parameters() if weight.requires_grad], 0.002)


L.seed_everything(0)
society, classifier = Society("society", classes=list(subjects)), TextClassifier()
harvest = Harvest(society, name="distilbert", average=False, heads=False)
trainer = L.Trainer(max_epochs=5, callbacks=[harvest], enable_checkpointing=False)
trainer.fit(classifier, train, val)
(scores,) = trainer.test(LogifoldModule(society, build={"distilbert": classifier}), test)

one_copy = sum(weight.nbytes for weight in classifier.state_dict().values())
on_disk = sum(file.stat().st_size for file in Path("society").rglob("*") if file.is_file())
print(f"{len(society)} members take {on_disk / 1e6:.0f} MB, and one copy {one_copy / 1e6:.0f} MB")
