"""Small societies whose best cascades are known, made without training."""

from collections import Counter

import torch
from torch.utils.data import DataLoader, TensorDataset

from logifold import Society
from logifold.members.runner import Runner
from logifold.models import build_network
from logifold.voting.evidence import Evidence, mark_calibration
from logifold.voting.targets import Atlas, owners

CLASSES = list("abcdef")
THIN = tuple((position,) for position in range(6))
HALVES = (0, 1, 2), (3, 4, 5)


def chart_logits(labels, targets, strength, generator):
    """Calibrated logits of a chart with evidence of its own, and noise outside its flat target."""
    truth = owners(targets, 6)[labels]
    signal = (truth[:, None] == torch.arange(len(targets))) * strength
    return strength * (signal + torch.randn(signal.shape, generator=generator))


def pool(charts, rows, seed):
    """The evidence of independent charts, given as {name: (targets, strength)}."""
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(6, (rows,), generator=generator)
    logits = {name: chart_logits(labels, *chart, generator) for name, chart in charts.items()}
    atlas = Atlas(tuple(CLASSES), {name: targets for name, (targets, _) in charts.items()})
    return Evidence(atlas, logits, labels, mark_calibration(rows))


def society_of(path, evidence):
    society = Society(path, CLASSES)
    for name, targets in evidence.atlas.charts.items():
        named = [[CLASSES[position] for position in target] for target in targets]
        society.add(name, evidence.logits[name], named, "logits", evidence.labels)
    return society


def images(rows, seed):
    """(rows, 1, 4, 6) images. Each line is a noisy sign of the label, and the first two tell its half."""
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(6, (rows,), generator=generator)
    lines = 1.3 * torch.eye(6)[labels][:, None] + torch.randn(rows, 4, 6, generator=generator)
    lines[:, :2] += 1.5 * (torch.arange(6) // 3 == labels[:, None] // 3)[:, None]
    return lines[:, None] / 4 + 0.5, labels


def reader(lines, targets):
    """An MLP whose body keeps some lines of the image, and whose head adds them up for each target."""
    net = build_network({"name": "mlp", "outputs": len(targets), "shape": [1, 4, 6], "widths": [48]})
    kept = torch.zeros(4, 6).index_fill(0, torch.tensor(lines), 1).flatten().diag()
    head = torch.stack([torch.eye(6)[list(target)].mean(0).repeat(4) for target in targets])
    net.body[2].weight.data, net.body[2].bias.data = torch.cat([kept, -kept]), torch.zeros(48)
    net.head.weight.data, net.head.bias.data = torch.cat([head, -head], dim=1), torch.zeros(len(targets))
    return net


def society_with_networks(path):
    """A filter, a complete chart, and two specialists that share a body."""
    society, val = Society(path, CLASSES), DataLoader(TensorDataset(*images(1200, 0)), 600)
    for name, lines, targets in (
        ("filter", [0, 1], HALVES),
        ("general", [0, 1], THIN),
        ("left", [2, 3], THIN[:3]),
        ("right", [2, 3], THIN[3:]),
    ):
        named = [[CLASSES[position] for position in target] for target in targets]
        society.add(name, reader(lines, targets), named, val=val)
    return society


def all_outputs(society, inputs, build=None):
    networks = Runner(society, build)
    return {name: networks.logits(member, [inputs]) for name, member in society.members.items()}


def count_rows_run(monkeypatch):
    """Per member, the sizes of the batches that its whole network runs on from now."""
    sizes, run = {}, Runner._run

    def counting(self, member, network, batches):
        for outputs in run(self, member, network, batches):
            sizes.setdefault(member.name, []).append(len(outputs))
            yield outputs

    monkeypatch.setattr(Runner, "_run", counting)
    return sizes


def counting_ask(logits):
    """An `ask` for `Rule.vote_lazily`, and how many rows each chart has been asked about."""
    asked = Counter()

    def ask(name, rows):
        asked[name] += len(rows)
        return logits[name][rows]

    return ask, asked
