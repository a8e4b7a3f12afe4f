"""Linear heads on frozen MiniLM: saved outputs on banking77, and rows for a person on CLINC150."""

import argparse
import csv
import json
import random
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from experiments.recording import print_table, record
from logifold import Society
from logifold.voting.shift import Reference

NAME = "sentence-transformers/all-MiniLM-L6-v2"
Pairs = list[tuple[str, str]]


@torch.no_grad()
def embed(pairs: Pairs, classes: list[str]) -> tuple[Tensor, Tensor]:
    """The (rows, width) mean embeddings of (text, class) pairs, of unit length, and the (rows,) labels."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    model = transformers.AutoModel.from_pretrained(NAME).eval()
    lengths = [len(ids) for ids in tokenizer([text for text, _ in pairs])["input_ids"]]
    embeddings = torch.empty(len(pairs), model.config.hidden_size)
    for rows in torch.tensor(lengths).argsort().split(64):
        batch = tokenizer([pairs[row][0] for row in rows.tolist()], padding=True, return_tensors="pt")
        embeddings[rows] = (model(**batch).last_hidden_state * batch["attention_mask"][..., None]).sum(1)
    return nn.functional.normalize(embeddings), torch.tensor([classes.index(name) for _, name in pairs])


def train_head(inputs: Tensor, labels: Tensor) -> nn.Linear:
    """Thirty epochs on (rows, width) and (rows,)."""
    torch.manual_seed(0)
    head = nn.Linear(inputs.shape[1], int(labels.max()) + 1)
    optimizer = torch.optim.Adam(head.parameters(), 0.02)
    for _ in range(30):
        for rows in torch.randperm(len(labels)).split(64):
            optimizer.zero_grad()
            nn.functional.cross_entropy(head(inputs[rows]), labels[rows]).backward()
            optimizer.step()
    return head.requires_grad_(False)


def shuffled(pairs: Pairs) -> Pairs:
    random.Random(0).shuffle(pairs)
    return pairs


def save_banking(folder: Path, n_rows: int, out: Path) -> None:
    """Train on so many rows, and save the outputs on the test rows and on 5,000 other training rows."""

    def read(name: str) -> Pairs:
        with (folder / name).open(newline="", encoding="utf-8") as lines:
            return shuffled([(row["text"], row["category"]) for row in csv.DictReader(lines)])

    train = read("train.csv")
    classes = sorted({name for _, name in train})
    head = train_head(*embed(train[:-5000][:n_rows], classes))
    inputs, labels = embed(read("test.csv") + train[-5000:], classes)
    torch.save({"logits": {"head": head(inputs)}, "labels": labels, "classes": classes}, out)


def out_of_scope(file: Path, accuracy: float = 0.97) -> dict[str, Any]:
    """What is accepted of each kind of test row, before and after `extend` with 200 examples."""
    data = json.loads(file.read_bytes())
    classes = sorted({name for _, name in data["train"]})
    everything = [*classes, "oos"]
    head = train_head(*embed(shuffled(data["train"])[:3000], classes))
    val = embed(shuffled(data["val"])[:1000], classes)
    examples = embed(data["oos_train"] + data["oos_val"], everything)
    inputs, labels = embed(shuffled(data["test"])[:2000] + data["oos_test"], everything)
    inside = labels < len(classes)

    def figures(society: Society) -> dict[str, float]:
        rule = society.fit(accuracy=accuracy)
        vote = rule.vote({"head": head(inputs)})
        reference = Reference(rule, society.evidence())
        return {
            "in scope, accepted": float(vote.accepted[inside].double().mean()),
            "right among those": float((vote.prediction == labels)[vote.accepted & inside].double().mean()),
            "out of scope, accepted": float(vote.accepted[~inside].double().mean()),
            "alarm in scope": float(reference.compare(reference.totals(vote[inside])).alarm),
            "alarm on both": float(reference.compare(reference.totals(vote)).alarm),
        }

    with tempfile.TemporaryDirectory() as folder:
        society = Society(folder, classes)
        society.add("head", head, val=DataLoader(TensorDataset(*val), 500))
        before = figures(society)
        society.extend(["unclassified"], DataLoader(TensorDataset(*examples), 500), {"head": head})
        return {"before": before, "after": figures(society)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=["banking77", "clinc150"])
    parser.add_argument("data", type=Path, help="banking77's folder, or CLINC150's data_full.json")
    parser.add_argument("--rows", type=int, default=2000, help="banking77's training rows")
    parser.add_argument("--out", type=Path, help="the file of the outputs, or of the figures")
    given = parser.parse_args()
    if given.task == "banking77":
        save_banking(given.data, given.rows, given.out or Path("banking77_frozen.pt"))
        return
    out = given.out or Path("experiments/results/out_of_scope.json")
    found = record(out, {"clinc150": partial(out_of_scope, given.data)})["clinc150"]
    print_table(("", *found["before"]), ((when, *row.values()) for when, row in found.items()))


if __name__ == "__main__":
    main()
