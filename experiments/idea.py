"""Draw the README's picture from a real pool: python -m experiments.idea POOLS/sites.yaml docs/idea.png

Every number in it is measured on the pool's test rows. The titles are written for the pool `sites`.
"""

import sys
from typing import Any

import matplotlib.pyplot as plt
import torch
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.patches import Rectangle
from matplotlib.ticker import PercentFormatter

from logifold import Evidence, Glued
from logifold.pools import Pool, read_pool
from logifold.report.evaluation import Evaluation
from logifold.report.methods import Methods
from logifold.report.views.survey import Survey
from logifold.report.views.trust import coverage_view
from logifold.report.views.view import Plot
from logifold.voting.baselines import overall_accuracy

PROMISE = 0.9
BLUE, AMBER, GREY, INK = "#1d5cb8", "#e08a12", "#5b6577", "#1b2230"
SHADES = LinearSegmentedColormap.from_list("atlas", ["#eaf0f9", BLUE])


def draw_atlas(axes: Axes, pool: Pool, evaluation: Evaluation) -> None:
    """A row for each chart, then the average and the vote, with each one's accuracy on all the classes."""
    atlas, labels = pool.evidence.atlas, evaluation.labels
    assert labels is not None
    test = Evidence(atlas, pool.test, labels, torch.zeros_like(labels, dtype=torch.bool))
    rows = [
        (place, f"model {place + 1}", recall, overall_accuracy(test, name))
        for place, (name, recall) in enumerate(zip(atlas.charts, Survey.of(test).recall, strict=True))
    ]
    for place, (method, name) in enumerate({"average": "their average", "glued": "logifold"}.items()):
        right = (evaluation.predictions[method] == labels).float()
        recall = labels.bincount(right) / labels.bincount()
        rows.append((len(atlas.charts) + place, name, recall, float(right.mean())))
    width = len(atlas.classes)
    for place, name, recall, accuracy in rows:
        y = place + 0.4 * (place >= len(atlas.charts))
        for x, value in enumerate(recall.tolist()):
            known = value >= 0
            axes.add_patch(
                Rectangle((x, y), 0.94, 0.92, color=SHADES(value**2) if known else "#f6f7f9", lw=0)
            )
            if known:
                colour = "white" if value > 0.82 else INK
                axes.text(
                    x + 0.47, y + 0.48, f"{100 * value:.0f}", ha="center", va="center", color=colour, size=10
                )
        style = {"weight": "bold", "color": BLUE, "size": 13} if name == "logifold" else {}
        axes.text(-0.2, y + 0.48, name, style, ha="right", va="center")
        axes.text(width + 1.5, y + 0.48, f"{accuracy:.1%}", style, ha="right", va="center")
    for x, heading in enumerate(atlas.classes):
        axes.text(x + 0.35, -0.15, str(heading), rotation=35, rotation_mode="anchor", color=GREY, size=10)
    axes.text(width + 1.5, -0.2, "overall", ha="right", color=GREY, size=10)
    axes.set(xlim=(-2.2, width + 1.6), ylim=(len(rows) + 0.4, -1.5))
    axes.axis("off")
    axes.set_title("No model knows every class. Together they do.", loc="left", weight="bold", pad=10)


def draw_coverage(axes: Axes, evaluation: Evaluation) -> None:
    """The vote and the best chart, with the point that the promise accepts."""
    view = coverage_view(evaluation)
    assert isinstance(view.picture, Plot)
    for method, name, colour in (
        ("glued vote", "logifold", BLUE),
        (evaluation.methods.best_chart, "best model", AMBER),
    ):
        xs, ys = (
            [row[key] for row in view.rows if row["method"] == method] for key in ("coverage", "accuracy")
        )
        axes.plot(xs, ys, color=colour, lw=2.6)
        axes.annotate(
            name, (1, ys[-1]), (-4, -12), textcoords="offset points", ha="right", color=colour, weight="bold"
        )
    _, point = view.picture.marks
    assert point.x is not None
    axes.plot(point.x, point.y, "o", ms=9, mfc="white", mec=INK, mew=2)
    text = f"asked for {PROMISE:.0%}: it answers\n{point.x:.0%}, and {point.y:.1%} are right"
    axes.annotate(text, (point.x, point.y), (8, 8), textcoords="offset points", size=10)
    axes.set(
        xlim=(0, 1), ylim=(0.35, 1.02), xlabel="images answered, surest first", ylabel="accuracy on them"
    )
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1, 0))
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(labelsize=10)
    axes.set_title("And they know when to abstain.", loc="left", weight="bold", pad=10)


def main(manifest: str, out: str) -> None:
    pool = read_pool(manifest)
    methods = Methods(pool.evidence, Glued().fit(pool.evidence, PROMISE))
    evaluation = Evaluation.of(methods, pool.test, pool.test_labels)
    greys: Any = dict.fromkeys(("axes.edgecolor", "axes.labelcolor", "xtick.color", "ytick.color"), GREY)
    with plt.rc_context({"font.size": 11, "text.color": INK, **greys}):
        figure, (left, right) = plt.subplots(
            1, 2, figsize=(11.5, 4.2), width_ratios=(3, 1.8), layout="constrained"
        )
        draw_atlas(left, pool, evaluation)
        draw_coverage(right, evaluation)
        caption = f"Percent right on {len(evaluation.vote):,} CIFAR-10 test images."
        left.text(0, -0.04, caption, transform=left.transAxes, va="top", color=GREY, size=10)
        figure.savefig(out, dpi=150, bbox_inches="tight", pad_inches=0.2)


if __name__ == "__main__":
    main(*sys.argv[1:])
