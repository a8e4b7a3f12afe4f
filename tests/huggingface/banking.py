"""MiniLM on banking77: `fit FOLDER TRAINING_ROWS EPOCHS`, and then `vote FOLDER TEST_ROWS`."""

import csv
import json
import random
import sys
from pathlib import Path

import transformers
from torch.utils.data import DataLoader

NAME = "sentence-transformers/all-MiniLM-L6-v2"
tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)


def read(file):
    """Its (text, class) pairs, shuffled."""
    with file.open(newline="", encoding="utf-8") as lines:
        rows = [(row["text"], row["category"]) for row in csv.DictReader(lines)]
    random.Random(0).shuffle(rows)
    return rows


def encoded(rows, classes):
    return [
        {**tokenizer(text, truncation=True, max_length=32), "label": classes.index(name)}
        for text, name in rows
    ]


def fit(folder, n_rows, epochs):
    from logifold.huggingface import HarvestCallback

    rows = read(folder / "train.csv")
    classes = sorted({name for _, name in rows})
    transformers.set_seed(0)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        NAME, id2label=dict(enumerate(classes))
    )
    model.base_model.embeddings.requires_grad_(False)
    arguments = transformers.TrainingArguments(
        "trainer",
        num_train_epochs=epochs,
        learning_rate=3e-4,
        warmup_steps=0.1,
        per_device_train_batch_size=32,
        per_device_eval_batch_size=64,
        train_sampling_strategy="group_by_length",
        save_strategy="no",
        disable_tqdm=True,
    )
    transformers.Trainer(
        model,
        arguments,
        train_dataset=encoded(rows[:n_rows], classes),
        eval_dataset=encoded(rows[n_rows:][: min(n_rows, 1000)], classes),
        processing_class=tokenizer,
        callbacks=[HarvestCallback("society", "first")],
    ).train()


def vote(folder, n_rows):
    import lightning

    from logifold import LogifoldModule, Society

    society = Society("society")
    rows = encoded(read(folder / "test.csv")[:n_rows], society.classes)
    test = DataLoader(rows, 64, collate_fn=transformers.DataCollatorWithPadding(tokenizer))
    trainer = lightning.Trainer(logger=False, enable_progress_bar=False)
    print(json.dumps(trainer.test(LogifoldModule(society), test, verbose=False)[0]))


if __name__ == "__main__":
    step, folder, *numbers = sys.argv[1:]
    {"fit": fit, "vote": vote}[step](Path(folder), *map(int, numbers))
