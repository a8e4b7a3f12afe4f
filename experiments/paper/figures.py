"""What Jung and Lau report (arXiv 2405.05492), as accuracies in percent."""

from dataclasses import dataclass, field
from pathlib import Path

RESULTS = Path(__file__).resolve().parents[1] / "results"


@dataclass(frozen=True)
class Figures:
    """One experiment in the paper.

    Attributes:
        logifold: The figure to beat.
        best_chart: Its best single model, where it gives one.
        committees: The figures for parts of the society, by the names that our configs give them.
    """

    section: str
    logifold: float
    best_chart: float | None = None
    average: float | None = None
    committees: dict[str, float] = field(default_factory=dict)


PAPER = {
    "weak_and_strong": Figures("5.2", 84.86, average=62.55),
    "union_single": Figures("5.3.1", 75.86, 75.86),
    "union_specialists": Figures("5.3.2", 86.36, 75.48, 75.21),
    "union_generalists": Figures("5.3.3", 86.16, 78.06, 81.26),
    "unclassified": Figures("5.4", 84.28, committees={"classic": 79.55}),
    "migration": Figures(
        "A.2.1", 92.23, 83.16, None, {"alone": 83.16, "specialized": 89.23, "migrated": 92.23}
    ),
    "union_mature": Figures("5.3.4", 94.90),
    "evolved": Figures("A.2.2", 93.34, 85.72, 93.12, {"base": 87.50}),
}
