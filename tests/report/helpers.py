"""Evaluations of made-up charts, and a reader of offline W&B runs."""

import json
import struct
from dataclasses import dataclass, field

import torch

from logifold.report.evaluation import Evaluation
from logifold.report.methods import Methods
from logifold.voting.evidence import Evidence, mark_calibration
from logifold.voting.rules import make_rule
from logifold.voting.targets import Atlas, owners, resolve_targets

ODD = ["<script>alert(1)</script>", "$x$", "_a", "靴", '"><img src=x>', "(not accepted)", "W" * 300]


def evaluation_of(classes, charts, rows=400, rule="glued", accuracy=None, labelled=True, seed=0):
    """``charts`` gives each one's targets by its name. Each chart is a little better than the one before."""
    generator, n_classes = torch.Generator().manual_seed(seed), len(classes)
    atlas = Atlas(tuple(classes), {name: resolve_targets(classes, own, name) for name, own in charts.items()})

    def split():
        labels, logits = torch.randint(n_classes, (rows,), generator=generator), {}
        # Hundreds of good, independent charts would never err, and leave nothing to draw.
        ease = 2 * torch.rand(rows, 1, generator=generator) * min(1, 50 / len(charts))
        for place, (name, targets) in enumerate(atlas.charts.items()):
            truth = owners(targets, n_classes)[labels, None] == torch.arange(len(targets))
            skill = 1 + place / len(charts) + len(targets) ** 0.15
            logits[name] = torch.randn(truth.shape, generator=generator) + skill * ease * truth
        return logits, labels

    evidence, (logits, labels) = Evidence(atlas, *split(), mark_calibration(rows)), split()
    fitted = make_rule(rule).fit(evidence, accuracy)
    methods = Methods.with_rivals(evidence, fitted)
    return Evaluation.of(methods, logits, labels if labelled else None), logits


def odd_evaluation(**options):
    """Awkward text in every place where a user's names appear."""
    charts = dict.fromkeys(ODD) | {"<b>coarse": [ODD[:3], ODD[3:]], "a&amp;b": ODD[:3], "pair": ODD[:2]}
    evaluation, _ = evaluation_of(ODD, charts, **options)
    evaluation.ids = [f"<i>{row}</i>" for row in range(len(evaluation.vote))]
    images = torch.rand(len(evaluation.vote), 3, 8, 8, generator=torch.Generator().manual_seed(0))
    evaluation.read_inputs = images.__getitem__
    return evaluation


@dataclass
class OfflineRun:
    """What W&B wrote. Its format is private, so only tests read it."""

    folder: object
    run: object = None
    config: dict = field(default_factory=dict)
    history: list = field(default_factory=list)
    artifacts: list = field(default_factory=list)

    def values(self, key):
        return [row[key] for row in self.history if key in row]

    def table(self, key):
        (path,) = self.values(f"{key}.path")
        table = json.loads((self.folder / "files" / path).read_text())
        return [dict(zip(table["columns"], row, strict=True)) for row in table["data"]]


def _records(path):
    from wandb.proto.wandb_internal_pb2 import Record

    data, position, pending = path.read_bytes(), 7, b""
    while position + 7 <= len(data):
        if (left := 32768 - position % 32768) < 7:
            position += left
            continue
        _, size, kind = struct.unpack_from("<IHB", data, position)
        pending += data[position + 7 : position + 7 + size]
        position += 7 + size
        # A whole record, or the last fragment of one.
        if kind in (1, 4):
            yield Record.FromString(pending)
            pending = b""


def _items(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def offline_runs(folder):
    """The runs under a folder, by name."""
    import wandb

    assert wandb.run is None
    # In older releases `finish` returns before the run's file is written.
    wandb.teardown()
    runs = {}
    for path in folder.glob("wandb/offline-run-*/run-*.wandb"):
        run = OfflineRun(path.parent)
        for record in _records(path):
            match record.WhichOneof("record_type"):
                case "run":
                    run.run = record.run
                    run.config |= _items(record.run.config.update)
                case "config":
                    run.config |= _items(record.config.update)
                case "history":
                    run.history.append(_items(record.history.item))
                case "artifact":
                    run.artifacts.append(record.artifact)
        assert run.run.display_name not in runs
        runs[run.run.display_name] = run
    return runs
