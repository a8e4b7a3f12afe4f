"""Your own module and data, for weekly_job.py: MiniLM, of which the last layer and a head are trained."""

import csv
import random
from pathlib import Path

import lightning as L
import torch
from torch.utils.data import DataLoader
from transformers import AutoModel, AutoTokenizer

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
tokenizer = AutoTokenizer.from_pretrained(MODEL)


class Intents(L.LightningModule):
    def __init__(self, n_classes):
        super().__init__()
        self.body = AutoModel.from_pretrained(MODEL).requires_grad_(False)
        self.body.encoder.layer[-1].requires_grad_(True)
        self.head = torch.nn.Linear(self.body.config.hidden_size, n_classes)

    def forward(self, input_ids, attention_mask):
        tokens = self.body(input_ids, attention_mask).last_hidden_state
        return self.head((tokens * attention_mask[..., None]).sum(1) / attention_mask.sum(1, keepdim=True))

    def training_step(self, batch):
        scores = self(batch["input_ids"], batch["attention_mask"])
        return torch.nn.functional.cross_entropy(scores, batch["labels"])

    validation_step = training_step

    def configure_optimizers(self):
        last = {"params": self.body.encoder.layer[-1].parameters(), "lr": 2e-4}
        return torch.optim.AdamW([last, {"params": self.head.parameters(), "lr": 1e-2}])


def read(file):
    """The classes, and the shuffled (text, label) rows of a CSV file with the columns text and category."""
    with Path(file).open(newline="", encoding="utf-8") as lines:
        table = list(csv.DictReader(lines))
    random.Random(0).shuffle(table)
    classes = sorted({row["category"] for row in table})
    return classes, [(row["text"], classes.index(row["category"])) for row in table]


def loader(rows, shuffle=False):
    def collate(items):
        texts, labels = zip(*items, strict=True)
        tokens = tokenizer(list(texts), padding=True, truncation=True, max_length=24, return_tensors="pt")
        return {**tokens, "labels": torch.tensor(labels)}

    return DataLoader(rows, 32, shuffle=shuffle, collate_fn=collate)
