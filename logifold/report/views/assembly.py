"""Every view of an evaluation, made once for the page, W&B and notebooks."""

from dataclasses import replace

from logifold.report.outcome import Outcome
from logifold.report.views.comparison import classes_view, levels_view, methods_view
from logifold.report.views.history import growth_view, lineage_view, with_ancestors
from logifold.report.views.input_map import map_view
from logifold.report.views.knowledge import atlas_view, contributions_view, tree_view
from logifold.report.views.mistakes import confusion_view, gallery_view, wrong_labels_view
from logifold.report.views.survey import Survey
from logifold.report.views.trust import answers_view, coverage_view, reliability_view
from logifold.report.views.view import View
from logifold.voting.outputs import CHUNK_VALUES

#: The validation rows that stand in for rows without labels: at least, and at most.
STAND_INS = (1000, 10_000)


def make_views(outcome: Outcome) -> dict[str, View]:
    """The views that apply. Without labels, those that need them are drawn from the validation rows."""
    panel, labelled = outcome.panel, outcome
    if outcome.labels is None:
        room = CHUNK_VALUES // sum(map(len, panel.evidence.atlas.charts.values()))
        sample = panel.evidence.at_most(min(max(room, STAND_INS[0]), STAND_INS[1]))
        labelled = Outcome(panel, panel.observe(sample.logits), sample.labels)
    survey = Survey.of(panel.evidence)
    society, voters = outcome.society, panel.evidence.atlas.charts
    family = panel.evidence if society is None else with_ancestors(society, voters)
    accuracy = {name: survey.accuracy.get(name) or family.accuracy(name) for name in family.atlas.charts}
    scored = {
        "methods": methods_view(labelled),
        "levels": levels_view(labelled),
        "classes": classes_view(labelled),
        "coverage": coverage_view(labelled),
        "reliability": reliability_view(labelled),
        "contributions": contributions_view(labelled, survey),
        "confusion": confusion_view(labelled),
    }
    if labelled is not outcome:
        scored = {
            key: view and replace(view, title=f"{view.title}, on validation") for key, view in scored.items()
        }
    views = {
        "answers": answers_view(outcome, labelled) if labelled is not outcome else None,
        **scored,
        "atlas": atlas_view(panel.evidence.atlas, survey),
        "tree": tree_view(panel, survey.accuracy),
        "map": map_view(outcome),
        "growth": growth_view(family, voters),
        "lineage": None if society is None else lineage_view(society.members, accuracy, voters),
        "gallery": gallery_view(outcome),
        "wrong_labels": wrong_labels_view(outcome),
    }
    return {key: view for key, view in views.items() if view is not None}
