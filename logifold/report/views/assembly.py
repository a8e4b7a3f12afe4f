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


def make_views(outcome: Outcome) -> dict[str, View]:
    """The views that apply. Without labels, those that need them are cross-fitted on validation rows."""
    methods = outcome.methods
    labelled = outcome.cross_fitted if outcome.labels is None else outcome
    survey = Survey.of(methods.evidence)
    society = outcome.society
    voters = methods.evidence.atlas.charts
    family = methods.evidence if society is None else with_ancestors(society, voters)
    accuracy = {name: survey.accuracy.get(name) or family.accuracy(name) for name in family.atlas.charts}
    scored = {} if labelled is None else _scored_views(labelled, survey)
    if labelled is not None and labelled is not outcome:
        if methods.levelled is not methods.rule:
            del scored["levels"]
        titled = {
            key: view and replace(view, title=f"{view.title}, on validation") for key, view in scored.items()
        }
        scored = {"answers": answers_view(outcome, labelled), **titled}
    views = {
        **scored,
        "atlas": atlas_view(methods.evidence, survey),
        "tree": tree_view(methods, survey.accuracy),
        "map": map_view(outcome),
        "growth": growth_view(family, voters),
        "lineage": None if society is None else lineage_view(society.members, accuracy, voters),
        "gallery": gallery_view(outcome),
        "wrong_labels": wrong_labels_view(outcome),
    }
    return {key: view for key, view in views.items() if view is not None}


def _scored_views(labelled: Outcome, survey: Survey) -> dict[str, View | None]:
    return {
        "methods": methods_view(labelled),
        "levels": levels_view(labelled),
        "classes": classes_view(labelled),
        "coverage": coverage_view(labelled),
        "reliability": reliability_view(labelled),
        "contributions": contributions_view(labelled, survey),
        "confusion": confusion_view(labelled),
    }
