"""Methods, numbers and lists as a report words them."""

from typing import Any

from logifold.voting.metrics import METRICS

SHARES = frozenset(METRICS) - {"log_loss"}
METRIC_WORDS = {
    "balanced_accuracy": "balanced accuracy",
    "macro_f1": "macro-F1",
    "roc_auc": "ROC AUC",
    "average_precision": "average precision",
    "log_loss": "log loss",
    "cost": "mean cost",
}
BASELINES = {
    "best_chart": "best single model",
    "average": "plain average",
    "complete_average": "average of complete charts",
    "majority": "majority of complete charts",
}


def percent(fraction: float | None, places: int = 2) -> str:
    """A fraction for a table."""
    return "-" if fraction is None else f"{100 * fraction:.{places}f}%"


def points(difference: float) -> str:
    """A difference of two fractions, in percentage points with its sign.

    >>> points(0.0123), points(-0.00001)
    ('+1.23', '0.00')
    """
    return f"{100 * difference:+.2f}".replace("-", "\N{MINUS SIGN}") if abs(difference) >= 5e-5 else "0.00"


def count(number: int, noun: str) -> str:
    """A number of things.

    >>> count(1, "class"), count(1000, "class"), count(2, "chart")
    ('1 class', '1,000 classes', '2 charts')
    """
    return f"{number:,} {noun}" + ("" if number == 1 else "es" if noun.endswith("s") else "s")


def some(names: list[Any], most: int = 6) -> str:
    """A list in words, cut short if it is long.

    >>> some(["a", "b", "c", "d"], 2)
    'a, b and 2 more'
    """
    if len(names) <= most + 1:
        return ", ".join(map(str, names))
    return f"{', '.join(map(str, names[:most]))} and {len(names) - most:,} more"


def method_name(method: str) -> str:
    """A baseline or a rule in words."""
    return BASELINES.get(method, f"{method} vote")


def metric_words(metric: str) -> str:
    """A metric's key in words."""
    return METRIC_WORDS.get(metric, metric)


def figure(metric: str, value: float | None) -> str:
    """A metric's value, by its key. It is a percentage, unless it is a loss or the user's own function.

    >>> figure("roc_auc", 0.9), figure("log_loss", 0.31234)
    ('90.00%', '0.3123')
    """
    return percent(value) if value is None or metric in SHARES else f"{value:.4g}"


def mix_words(prior: dict[Any, float]) -> str:
    """An estimated mix of classes, commonest first."""
    shares = [f"{name} {percent(prior[name], 1)}" for name in sorted(prior, key=lambda name: -prior[name])]
    return f"The mix of classes is estimated as {some(shares, 10)}. To reuse it, set `prior` to prior.json."
