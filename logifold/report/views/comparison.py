"""Does the vote help? Every method on the same rows, and the paper's table."""

from logifold.report.outcome import Outcome
from logifold.report.views.view import Column, Row, Table, View
from logifold.report.words import count, method_name, percent, points
from logifold.voting.scores import paired_interval


def verdict(outcome: Outcome) -> str | None:
    """Which method won, and whether by more than noise. ``None`` without labels."""
    if not (accuracy := outcome.accuracy()):
        return None
    if outcome.fitted_rows:
        return f"No method is named the winner. {outcome.alarms()[-1]}"
    right = {method: outcome.is_right(said) for method, said in outcome.predictions.items()}
    own, rules = outcome.panel.rule.name, outcome.panel.rules

    def compare(first: str, second: str, verb: str) -> str:
        if accuracy[first] == accuracy[second]:
            return (
                f"The {method_name(first)} ties with the {method_name(second)} at {percent(accuracy[first])}."
            )
        difference, low, high = paired_interval(right[first], right[second])
        return (
            f"The {method_name(first)} {verb} {percent(accuracy[first])}, {100 * difference:.2f} points "
            f"ahead of the {method_name(second)}. That is {'beyond' if low > 0 else 'within'} noise "
            f"(95% interval {points(low)} to {points(high)})."
        )

    baseline = max((method for method in accuracy if method not in rules), key=accuracy.__getitem__)
    winner = max([own, *accuracy], key=accuracy.__getitem__)
    if winner == own:
        return compare(own, baseline, "wins with")
    sentence = compare(winner, own, "wins with")
    if winner != baseline and accuracy[own] != accuracy[baseline]:
        ahead, behind = sorted([own, baseline], key=lambda method: -accuracy[method])
        sentence += " " + compare(ahead, behind, "has")
    return sentence


def methods_view(outcome: Outcome) -> View:
    """Each method's accuracy, and its paired difference from the chosen rule's."""
    accuracy, own = outcome.accuracy(), outcome.panel.rule.name
    right = {method: outcome.is_right(said) for method, said in outcome.predictions.items()}
    order = sorted(accuracy, key=lambda method: -accuracy[method])
    rows: list[Row] = []
    for method in order:
        interval = (None,) * 3 if method == own else paired_interval(right[method], right[own])
        chart = outcome.panel.best_chart if method == "best_chart" else None
        rows.append({"method": method_name(method), "chart": chart, "accuracy": accuracy[method]})
        rows[-1].update(zip(("difference", "low", "high"), interval, strict=True))
    columns = [
        Column("method", "Method", remark="chart"),
        Column("accuracy", "Accuracy", "percent"),
        Column("difference", f"Points against the {method_name(own)}", "difference"),
    ]
    note = (
        f"All on the same {count(len(outcome.vote), 'row')}; the best chart is chosen on validation. "
        "A line is the 95% interval of the paired difference. A grey one reaches zero, and may be noise."
    )
    return View("The vote and the baselines", note, rows, Table(columns, stress=order.index(own)))


def levels_view(outcome: Outcome) -> View | None:
    """The paper's table, where the refined vote applies."""
    if not (levels := outcome.levels()):
        return None
    accuracy, rule = outcome.accuracy(), outcome.panel.levelled
    names = {method: method_name(method) for method in ("complete_average", "majority", rule.name)}
    if rule.accuracy is None:
        names[rule.name] += " by history"
    footer = {name: accuracy[method] for method, name in names.items() if method in accuracy}
    columns = [
        Column("level", "Level", "level"),
        Column("accuracy", "Accuracy", "percent"),
        Column("certain_accuracy", "In the certain part", "percent"),
        Column("coverage", "Certain part", "bar"),
    ]
    note = (
        "The table of Jung and Lau. A level is a wanted accuracy: a chart is certain of an input above the "
        "cutoff at which it reaches that accuracy on validation."
    )
    return View(f"The {method_name(rule.name)} by level", note, list(levels), Table(columns, footer=footer))
