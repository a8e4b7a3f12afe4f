"""Test the societies that experiments/evolve/run.sh grew: python -m experiments.evolve RUNS OUT."""

import argparse
import json
import os
from pathlib import Path
from typing import Any

from scipy.stats import binomtest
from torch import Tensor

from experiments.outputs import CachedOutputs
from logifold import Society
from logifold.data.load import load_data
from logifold.data.settings import DataSettings, Part
from logifold.members.runner import Runner
from logifold.voting.baselines import average
from logifold.voting.ranking import rank


def compare(right: Tensor, evolved: Tensor) -> dict[str, float]:
    """The accuracy of a (rows,) mask, and McNemar's exact test of its difference from the evolved vote."""
    wins, losses = int((evolved & ~right).sum()), int((right & ~evolved).sum())
    p_value = binomtest(wins, wins + losses).pvalue if wins + losses else 1.0
    return {"accuracy": int(right.sum()) / len(right), "p_value_against_evolved": round(float(p_value), 4)}


def main() -> None:
    """Write ``report.json``, and print it."""
    parser = argparse.ArgumentParser("python -m experiments.evolve", description=__doc__)
    parser.add_argument("runs", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--hardware", default=f"{os.cpu_count()} CPU cores")
    settings = parser.parse_args()
    parts = [Part("cifar10"), Part("cifar100_sample", collapse="unclassified")]
    data = load_data(DataSettings(parts=parts, batch_size=256))
    cached, old = CachedOutputs(data, settings.runs / "test-logits"), data.test.labels < 10
    labels = data.test.labels[old]
    base, evolved, longer, fresh, extended = (
        Society(settings.runs / name / "society")
        for name in ("cifar10", "evolved", "longer", "fresh", "extended")
    )

    def outputs(society: Society, names: list[str], rows: Tensor | slice) -> dict[str, Tensor]:
        networks, members = Runner(society), society.members
        return {name: cached(networks, members[name])[rows] for name in names}

    def vote(society: Society, names: list[str] | None = None) -> Tensor:
        names = names or society.active
        return society.vote(outputs(society, names, old), committee=names).prediction == labels

    def mean(society: Society, names: list[str]) -> Tensor:
        return average(society.evidence(names).atlas, outputs(society, names, old)).argmax(1) == labels

    finals = [fresh.select(f"fresh-{number}")[-1] for number in range(1, 6)]
    rights = {
        "start": vote(base),
        "evolved": vote(evolved),
        "evolved_best_chart": mean(evolved, [rank(evolved.evidence(), "score", all_rows=True)[0]]),
        "longer": mean(longer, ["longer"]),
        "longer_in_the_vote": vote(longer),
        "fresh_average": mean(fresh, finals),
        "fresh_average_with_first": mean(fresh, [*finals, fresh.select("general")[-1]]),
        "fresh_in_the_vote": vote(fresh, [*base.active, *finals]),
    }
    errors = {name: int((~right).sum()) for name, right in rights.items()}
    generations = evolved.read_note("evolution")["evolve"]
    prediction = extended.vote(outputs(extended, extended.active, slice(None))).prediction
    report: dict[str, Any] = {
        "hardware": settings.hardware,
        "n_test": len(labels),
        "methods": {
            name: compare(right, rights["evolved"])
            | {"errors_removed": round(1 - errors[name] / errors["start"], 4)}
            for name, right in rights.items()
        },
        "seconds": {
            "evolved": round(generations["seconds"]),
            "longer": round(longer.members["longer"].lineage.cost["seconds"]),
            "fresh": round(sum(fresh.members[name].lineage.cost["seconds"] for name in finals)),
        },
        "generations": [record["text"] for record in generations["generations"]],
        "unclassified": {
            "n_test": int((~old).sum()),
            "caught": int((prediction[~old] == 10).sum()) / int((~old).sum()),
            "old_classes_before": int(rights["start"].sum()) / len(labels),
            "old_classes_after": int((prediction[old] == labels).sum()) / len(labels),
        },
    }
    settings.out.mkdir(parents=True, exist_ok=True)
    (settings.out / "report.json").write_text(json.dumps(report, indent=1) + "\n")
    print(json.dumps(report, indent=1))


if __name__ == "__main__":
    main()
