"""Three sites' models know different classes, in different orders, after different preprocessing.

They are combined from the models, and again from CSV files alone.
"""

import subprocess
import sys
from pathlib import Path

import pandas as pd
import torch
import yaml
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchvision.transforms import v2

from logifold import LogifoldModule, Society

# The digits of Alpaydin and Kaynak that come with scikit-learn.
classes = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
digits = load_digits()
images, labels = torch.tensor(digits.images / 16).float()[:, None], torch.tensor(digits.target)
torch.manual_seed(0)
train, val, test = torch.randperm(len(labels)).split([900, 450, 447])

sites = {
    "north": (["four", "zero", "two", "one", "three"], v2.Normalize([0.3], [0.4])),
    "south": (["nine", "eight", "seven", "six", "five", "four"], v2.Resize(6)),
    "coast": (["one", "seven", "three", "eight", "zero", "six"], v2.CenterCrop([8, 6])),
}


def train_at_site(own_classes, transform):
    """What each site did by itself."""
    own = torch.tensor([own_classes.index(name) if name in own_classes else -1 for name in classes])
    rows = train[own[labels[train]] >= 0]
    inputs, truth = transform(images[rows]), own[labels[rows]]
    model = nn.Sequential(
        nn.Flatten(), nn.Linear(inputs[0].numel(), 32), nn.ReLU(), nn.Linear(32, len(own_classes))
    )
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(100):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), truth).backward()
        optimizer.step()
    return model


models = {name: train_at_site(*site) for name, site in sites.items()}

# From the models.
society = Society("society", classes)
loader = DataLoader(TensorDataset(images[val], labels[val]), batch_size=128)
for name, (own_classes, transform) in sites.items():
    society.add(name, models[name], targets=own_classes, val=loader, transform=transform)
vote = LogifoldModule(society, build=models)(images[test])
print(f"From the models: {(vote.prediction == labels[test]).float().mean():.2%}")

# From CSV files, where a site cannot share its model.
charts = []
for name, (own_classes, transform) in sites.items():
    files = {"val": f"{name}.val.csv", "test": f"{name}.test.csv"}
    for split, rows in {"val": val, "test": test}.items():
        probabilities = models[name](transform(images[rows])).detach().double().softmax(1)
        pd.DataFrame(probabilities.numpy(), columns=own_classes).to_csv(files[split], index=False)
    charts.append({"name": name, "kind": "probs", "targets": own_classes, **files})
pd.DataFrame({"label": [classes[label] for label in labels[val]]}).to_csv("labels.csv", index=False)
pool = {"classes": classes, "labels": {"val": "labels.csv"}, "charts": charts}
Path("pool.yaml").write_text(yaml.safe_dump(pool))

subprocess.run([sys.executable, "-m", "logifold", "vote", "pool.yaml", "out=results"], check=True)
same = pd.read_csv("results/predictions.csv")["prediction"] == vote.names
print(f"From the files: the same answer on {same.sum()} of {len(same)} rows")
