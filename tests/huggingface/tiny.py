"""A tiny BERT with random weights, and texts that it can learn in a few steps."""

import sys
from pathlib import Path

import torch
import transformers
from torch.utils.data import DataLoader

from logifold.huggingface import HarvestCallback
from tests.helpers import CLASSES


def bert(**settings):
    torch.manual_seed(0)
    sizes = {"vocab_size": 40, "hidden_size": 16, "intermediate_size": 16, "max_position_embeddings": 16}
    settings = {"id2label": dict(enumerate(CLASSES)), **settings}
    config = transformers.BertConfig(num_hidden_layers=1, num_attention_heads=2, **sizes, **settings)
    return transformers.BertForSequenceClassification(config)


def texts(n_rows, seed):
    """Rows of any length, in which each class favours its own ten tokens."""
    generator = torch.Generator().manual_seed(seed)
    rows = []
    for row in range(n_rows):
        tokens = torch.randint(1, 14, (3 + row % 5,), generator=generator) + 10 * (row % 3)
        rows.append({"input_ids": tokens.tolist(), "labels": row % 3})
    return rows


def pad(rows):
    tokens = [torch.tensor(row["input_ids"]) for row in rows]
    ids = torch.nn.utils.rnn.pad_sequence(tokens, batch_first=True)
    labels = torch.tensor([row["labels"] for row in rows])
    return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": labels}


VAL = texts(101, 1)


def batches(rows):
    return DataLoader(rows, batch_size=16, collate_fn=pad)


def fitter(folder, *callbacks, model=None, val=VAL, **arguments):
    """A Trainer whose epoch has four steps."""
    quiet = {"disable_tqdm": True, "use_cpu": True, "learning_rate": 0.01}
    return transformers.Trainer(
        model or bert(),
        transformers.TrainingArguments(str(folder / "trainer"), **quiet | arguments),
        data_collator=pad,
        train_dataset=texts(32, 0),
        eval_dataset=val,
        callbacks=list(callbacks),
    )


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    harvest = HarvestCallback(folder / "society", "first", average=True)
    trainer = fitter(folder, harvest, eval_strategy="epoch", ddp_backend="gloo")
    trainer.train()
    seen = {"members": list(harvest.society.members), "logits": trainer.predict(VAL).predictions}
    try:
        fitter(folder, HarvestCallback(harvest.society), val=VAL[:50], ddp_backend="gloo").train()
    except Exception as error:
        seen["refusal"] = str(error)
    torch.save(seen, folder / f"rank{trainer.args.process_index}.pt")
