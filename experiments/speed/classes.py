"""With 1,000 classes and 20,000 rows: `compress`, and a fit for macro F1, against the plain fit."""

import tempfile
import warnings
from argparse import ArgumentParser, Namespace

from experiments.speed.synthetic import Charts
from experiments.speed.timing import Record, in_turns, ratio, spread
from logifold import Glued, Society
from logifold.deploy import compress

CLASSES, ROWS = 1000, 20_000


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--charts", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=3)


def society_of(folder: str, n_charts: int) -> Society:
    charts = Charts(ROWS, CLASSES, 0)
    society = Society(folder, range(CLASSES))
    for number in range(n_charts):
        society.add(f"chart{number}", charts.logits(number), kind="logits", val=charts.labels)
    return society


def measure(settings: Namespace) -> Record:
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        society = society_of(folder, settings.charts)
        jobs = {
            "fit": lambda: Glued().fit(society.evidence()),
            "macro_f1": lambda: Glued(metric="macro_f1").fit(society.evidence()),
            "compress": lambda: compress(society, costs=dict.fromkeys(society.members, 1.0)),
        }
        seconds = in_turns(jobs, settings.rounds)
    ratios = {f"{name}_over_fit": ratio(seconds[name], seconds["fit"]) for name in ("macro_f1", "compress")}
    return {"charts": settings.charts, "fit_seconds": spread(seconds["fit"]), **ratios}
