"""Does the vote help? Every method on the same rows, and the paper's table."""

from logifold.report.outcome import Outcome
from logifold.report.views.view import Column, Row, Table, View
from logifold.report.words import SHARES, count, figure, method_name, metric_words, percent, points
from logifold.voting.scores import paired_metric_interval

MOST_CLASSES = 200


def judged(outcome: Outcome) -> dict[str, float]:
    """Each method's score by the rule's goal. Higher is better, so a loss has its sign turned."""
    goal = outcome.methods.rule.goal
    scored = outcome.scores.items()
    return {method: goal.sign * scores[goal.name] for method, scores in scored if goal.name in scores}


def _difference(outcome: Outcome, first: str, second: str) -> tuple[float, float, float]:
    assert outcome.labels is not None
    goal = outcome.methods.rule.goal
    read = outcome.probabilities if goal.reads_probabilities else outcome.predictions.get
    one = read(first)
    other = read(second)
    assert one is not None and other is not None
    return paired_metric_interval(goal, outcome.labels, one, other, outcome.vote.classes)


def verdict(outcome: Outcome) -> str | None:
    """Which method won, and whether by more than noise. ``None`` without labels."""
    if not (scores := judged(outcome)):
        return None
    if outcome.fitted_rows:
        return f"No method is named the winner. {outcome.alarms()[-1]}"
    chosen = outcome.methods.rule.name
    rules = outcome.methods.rules
    goal = outcome.methods.rule.goal

    def compare(first: str, second: str, verb: str) -> str:
        value = figure(goal.name, outcome.scores[first][goal.name])
        value += f" in {metric_words(goal.name)}" * (goal.name != "accuracy")
        if scores[first] == scores[second]:
            return f"The {method_name(first)} ties with the {method_name(second)} at {value}."
        difference, low, high = _difference(outcome, first, second)
        lead = f"{difference:.3g}"
        ends = f"{low:+.3g} to {high:+.3g}"
        if goal.name in SHARES:
            lead = f"{100 * difference:.2f} points"
            ends = f"{points(low)} to {points(high)}"
        return (
            f"The {method_name(first)} {verb} {value}, {lead} ahead of the {method_name(second)}. That is "
            f"{'beyond' if low > 0 else 'within'} noise (95% interval {ends})."
        )

    baseline = max((method for method in scores if method not in rules), key=scores.__getitem__)
    winner = max([chosen, *scores], key=scores.__getitem__)
    if winner == chosen:
        return compare(chosen, baseline, "wins with")
    sentence = compare(winner, chosen, "wins with")
    if winner != baseline and scores[chosen] != scores[baseline]:
        ahead, behind = sorted([chosen, baseline], key=lambda method: -scores[method])
        sentence += " " + compare(ahead, behind, "has")
    return sentence


def methods_view(outcome: Outcome) -> View:
    """Each method's scores, and its paired difference from the chosen rule's."""
    scores = judged(outcome)
    chosen = outcome.methods.rule.name
    goal = outcome.methods.rule.goal
    order = sorted(scores, key=lambda method: -scores[method])
    rows: list[Row] = []
    for method in order:
        interval = (None,) * 3 if method == chosen else _difference(outcome, method, chosen)
        chart = outcome.methods.best_chart if method == "best_chart" else None
        rows.append({"method": method_name(method), "chart": chart, **outcome.scores[method]})
        rows[-1].update(zip(("difference", "low", "high"), interval, strict=True))
    is_share = goal.name in SHARES
    words = metric_words(goal.name)
    columns = [
        Column("method", "Method", remark="chart"),
        Column(goal.name, words[0].upper() + words[1:], "percent" if is_share else "level"),
        Column(
            "difference",
            f"{'Points' if is_share else 'Hundredths'} against the {method_name(chosen)}",
            "difference",
        ),
    ]
    note = (
        f"All on the same {count(len(outcome.vote), 'row')}; the best single model is chosen on validation. "
        "A line is the 95% interval of the paired difference. A grey one reaches zero, and may be noise."
    )
    if goal.sign < 0:
        note += f" A lower {words} is better, and counts as a positive difference."
    if outcome.methods.tuned:
        note += " The best single model and the plain average are calibrated and tuned as the vote is."
    return View("The vote and the baselines", note, rows, Table(columns, stress=order.index(chosen)))


def classes_view(outcome: Outcome) -> View:
    """The vote's recall, precision and F1 on each class, weakest first."""
    rows = sorted((row for row in outcome.per_class() if row["rows"]), key=lambda row: row["f1"])[
        :MOST_CLASSES
    ]
    rows = [row | {"class": str(row["class"]), "size": count(row["rows"], "row")} for row in rows]
    columns = [Column("class", "Class", remark="size")]
    columns += [Column(key, key.capitalize(), "share") for key in ("recall", "precision", "f1")]
    scalars = outcome.scalars()
    note = (
        f"Balanced accuracy {percent(scalars['balanced_accuracy'])}, macro-F1 "
        f"{percent(scalars['macro_f1'])}, log loss {scalars['log_loss']:.4f}"
        + (f", AUROC {scalars['auroc']:.4f}." if "auroc" in scalars else ".")
    )
    return View("Each class", note, rows, Table(columns))


def levels_view(outcome: Outcome) -> View | None:
    """The paper's table, where the refined vote applies."""
    if not (levels := outcome.levels()):
        return None
    accuracy = outcome.accuracy()
    rule = outcome.methods.levelled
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
