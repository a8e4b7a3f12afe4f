"""What an ImageNet model adds to a CIFAR-10 society: python -m experiments.pretrained SOCIETY."""

import argparse
import json
import shutil
import time
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from logifold import Society, Vote
from logifold.cli.config import RunSettings
from logifold.cli.data_record import settings_with_data
from logifold.data.load import load_data
from logifold.members.runner import Runner
from logifold.models.pretrained import load_pretrained
from logifold.voting.evidence import chart_accuracy
from logifold.voting.targets import resolve_targets

MODEL, NAME = "timm:resnet18.a1_in1k", "imagenet"
#: Read off ImageNet's label names. It has no deer and one breed of horse, so those two are left out.
MAPPING = {
    "airplane": ["airliner", "warplane"],
    "automobile": [
        "beach wagon",
        "cab",
        "convertible",
        "jeep",
        "limousine",
        "minivan",
        "racer",
        "sports car",
    ],
    "bird": ["7-24", "80-100", "127-146"],
    "cat": "281-285",
    "dog": "151-268",
    "frog": "30-32",
    "ship": ["aircraft carrier", "container ship", "fireboat", "lifeboat", "liner", "schooner", "speedboat"],
    "truck": ["fire engine", "garbage truck", "moving van", "tow truck", "trailer truck"],
}


def compare(before: Vote, after: Vote, labels: Tensor) -> dict[str, Any]:
    """Two votes on the same (rows,) labels, with the rows on which only one of them is right."""
    was, now = before.prediction == labels, after.prediction == labels
    return {
        "without": round(float(was.double().mean()), 4),
        "with": round(float(now.double().mean()), 4),
        "mended": int((now & ~was).sum()),
        "broken": int((was & ~now).sum()),
    }


def main(arguments: list[str] | None = None) -> None:
    """Add the model to a copy of the society, and write the test accuracies with and without it."""
    parser = argparse.ArgumentParser("python -m experiments.pretrained", description=__doc__)
    parser.add_argument("society", type=Path, help="made by `logifold run cifar10`; it is not changed")
    parser.add_argument("--size", type=int, default=224, help="the side in pixels that the model sees")
    parser.add_argument("--work", type=Path, default="results/pretrained", help="keeps the copy, to resume")
    parser.add_argument("--out", type=Path, default="results/pretrained.json")
    settings = parser.parse_args(arguments)

    original, work = Society(settings.society), settings.work / str(settings.size)
    data = load_data(settings_with_data(RunSettings, original, []).data)
    if not (work / "society").exists():
        shutil.copytree(original.path, work / "society")
    society, start = Society(work / "society"), time.process_time()
    network, transform = load_pretrained(MODEL, settings.size)
    if NAME not in society.members:
        society.add(NAME, network, MAPPING, val=data.val_dataloader(), transform=transform)
    members, networks = society.members, Runner(society, {NAME: network})
    if not (saved := work / "test.safetensors").exists():
        batches = [images for images, _ in data.test_dataloader()]
        save_file({name: networks.logits(members[name], batches).clone() for name in society.active}, saved)
    outputs, labels, own = load_file(saved), data.test.labels, [n for n in society.active if n != NAME]

    def accuracy(name: str) -> float:
        targets = resolve_targets(society.classes, members[name].targets, name)
        return round(chart_accuracy(outputs[name], targets, labels, len(society.classes)), 4)

    result = {
        "model": MODEL,
        "size": settings.size,
        "n_test": len(labels),
        "accuracy_in_flat_target": {name: accuracy(name) for name in society.active},
        "rules": {
            rule: compare(society.vote(outputs, rule, committee=own), society.vote(outputs, rule), labels)
            for rule in ("glued", "refined")
        },
    }
    settings.out.parent.mkdir(parents=True, exist_ok=True)
    settings.out.write_text(text := json.dumps(result, indent=1) + "\n", encoding="utf-8")
    print(f"{text}{time.process_time() - start:.0f} CPU seconds")


if __name__ == "__main__":
    torch.set_num_threads(1)
    main()
