"""The refined vote on cases worked out by hand, and against a plain reference."""

import csv
import json

import numpy as np
import pytest
import torch
from scipy.special import softmax

from logifold import LogifoldError, Refined
from logifold.cli import main
from logifold.pools import read_pool
from logifold.voting.baselines import baseline_predictions
from logifold.voting.domains import LEVELS, FuzzyDomain
from logifold.voting.outputs import to_logits
from logifold.voting.ranking import rank
from logifold.voting.refined.tree import target_tree
from logifold.voting.targets import Atlas
from tests.voting import plain_refined
from tests.voting.made_pools import manifest_of, with_real_pools
from tests.voting.refined_helpers import evidence, random_pool

THIN = ((0,), (1,), (2,))


def says(targets, certainty, width=3):
    """Logits that predict each given target with the given certainty."""
    certainty = torch.as_tensor(certainty, dtype=torch.float64).expand(len(targets))
    probabilities = ((1 - certainty) / (width - 1))[:, None].repeat(1, width)
    probabilities[range(len(targets)), targets] = certainty
    return to_logits(probabilities, "probs", width, "test")


def test_levels_are_the_papers():
    expected = [0, 0.5, 0.7311, 0.8808, 0.9526, 0.9820, 0.9933, 0.9975, 0.9991, 0.9997, 0.9999]
    assert LEVELS.tolist() == pytest.approx(expected, abs=5e-5)


def test_fuzzy_domain_by_hand():
    # The last row's label is outside the flat target, and the third is at the cutoff 0.5, not above it.
    logits = says([0, 0, 0, 1, 1], [0.7, 0.6, 0.5, 0.7, 0.99], width=2)
    domain = FuzzyDomain.measure(logits, ((0,), (1,)), torch.tensor([0, 1, 0, 1, 2]), 3)
    assert domain.cutoffs.tolist() == pytest.approx([0, 0.5, 0.62246], abs=1e-5)
    assert domain.accuracy.tolist() == [3 / 4, 2 / 3, 1]
    assert domain.coverage.tolist() == [1, 3 / 4, 1 / 2]
    assert domain.precision.tolist() == [[2 / 3, 1], [1 / 2, 1], [1, 1]]
    assert domain.target_coverage.tolist() == [[1, 1], [1 / 2, 1], [1 / 2, 1 / 2]]


@pytest.mark.parametrize(("sure", "last_cutoff"), [(2, 0.5), (3, 0.8808)])
def test_cutoffs_end_where_one_percent_is_left(sure, last_cutoff):
    logits = says([0] * 200, [0.9] * sure + [0.6] * (200 - sure))
    domain = FuzzyDomain.measure(logits, THIN, torch.zeros(200, dtype=torch.long), 3)
    assert float(domain.cutoffs[-1]) == pytest.approx(last_cutoff, abs=1e-4)


def test_one_certain_chart_outvotes_two_uncertain_ones():
    labels = [0, 1, 2] * 4
    sloppy = says([0, 1, 2] * 3 + [1, 2, 0], 0.99)
    charts = {"sure": (THIN, says(labels, 0.9)), "a": (THIN, sloppy), "b": (THIN, sloppy)}
    test = {"sure": says([2], 0.9), "a": says([0], 0.99), "b": says([0], 0.99)}
    rule = Refined().fit(evidence(charts, labels))
    # The sloppy charts are 75% right: certain, and weighing 1.5 against 1, up to the level 0.7311.
    assert rule.by_level(test).prediction.tolist() == [[0] * 3 + [2] * 8]
    assert rule.history.tolist() == [[0.75] * 3 + [1.0] * 8]
    vote = rule.vote(test)
    assert (vote.prediction.item(), vote.confidence.item()) == (2, 1.0)
    assert [reason["chart"] for reason in rule.reasons(test).describe(0)] == ["sure"]
    low = Refined().fit(evidence(charts, labels), accuracy=0.7).vote(test)
    assert low.probabilities.tolist() == [pytest.approx([0.6, 0, 0.4])]


def test_ties_go_to_the_first_output_and_the_lowest_class():
    labels, backward = [0, 1, 2], ((2,), (1,), (0,))
    charts = {"a": (THIN, says(labels, 0.9)), "b": (backward, says([2, 1, 0], 0.9))}
    rule = Refined().fit(evidence(charts, labels))
    # "b" ties its outputs 0 and 1, so it names class 2; "a" names class 1 with the same weight.
    vote = rule.vote({"a": says([1], 0.9), "b": torch.tensor([[4.0, 4.0, 0.0]])})
    assert vote.probabilities.tolist() == [[0, 0.5, 0.5]]
    assert vote.prediction.tolist() == [1]


def test_a_thick_answer_is_split_is_never_certain_and_routes():
    labels, coarse, pair = [0, 1, 2], ((0,), (1, 2)), ((1,), (2,))
    alone = {"filter": (coarse, says([0, 1, 1], 0.99, 2))}
    test = {"filter": says([0, 1], 0.99, 2), "pair": says([1, 1], 0.99, 2)}
    vote = Refined().fit(evidence(alone, labels), accuracy=0.9).vote(test)
    assert vote.probabilities.tolist() == [[1, 0, 0], [0, 0.5, 0.5]]
    assert vote.accepted.tolist() == [True, False]

    rule = Refined().fit(evidence({**alone, "pair": (pair, says([0, 0, 1], 0.99, 2))}, labels), accuracy=0.9)
    vote = rule.vote(test)
    assert vote.probabilities.tolist() == [[1, 0, 0], [0, 0.25, 0.75]]
    assert vote.accepted.tolist() == [True, True]
    assert rule.reasons(test).weight.tolist() == [[1, 0], [0.5, 0.5]]


def test_a_chart_under_two_parents_is_reached_through_either():
    labels = [0, 1, 2, 3]
    charts = {
        "a-left": (((0,), (1, 2)), says([0, 1, 1, 0], 0.99, 2)),
        "b-right": (((3,), (1, 2)), says([0, 1, 1, 0], 0.99, 2)),
        "middle": (((1,), (2,)), says([0, 0, 1, 0], 0.99, 2)),
        "root": (((0, 1), (2, 3)), says([0, 0, 1, 1], 0.99, 2)),
    }
    rule = Refined().fit(evidence(charts, labels, 4), accuracy=0.9)
    assert [(node.classes, node.depth) for node in rule.tree] == [
        ((0, 1, 2, 3), 0), ((0, 1, 2), 1), ((1, 2), 2), ((1, 2, 3), 1), ((1, 2), 2),
    ]  # fmt: skip
    # Half of a vote for {2, 3} lies in the left child, which is enough, so the right one is never entered.
    test = {"root": says([1], 0.99, 2), "a-left": says([1], 0.99, 2), "b-right": says([0], 0.99, 2)}
    vote = rule.vote({**test, "middle": says([0], 0.99, 2)})
    assert vote.probabilities.tolist() == [pytest.approx([0, 0.6, 0.4, 0])]


def test_the_51st_chart_speaks_only_where_the_first_page_is_uncertain():
    labels = [0, 1, 2] * 4
    # The leaders are right on nine rows of twelve and wrong only when unsure; the last is right on six.
    leader = says([0, 1, 2] * 3 + [1, 2, 0], [0.95] * 9 + [0.6] * 3)
    last = says([1, 2, 0] * 2 + [0, 1, 2] * 2, [0.6] * 6 + [0.95] * 6)
    charts = {f"leader{i:02}": (THIN, leader) for i in range(50)} | {"a-last": (THIN, last)}
    rule = Refined().fit(evidence(charts, labels), accuracy=0.9)
    assert [len(page) for page in rule.tree[0].pages] == [50, 1]
    test = {name: says([0, 0, 0], [0.95, 0.6, 0.6]) for name in charts}
    vote = rule.vote(test | {"a-last": says([2, 2, 2], [0.95, 0.95, 0.6])})
    assert vote.prediction.tolist() == [0, 2, 0]
    assert vote.accepted.tolist() == [True, True, False]


def test_pages_double():
    names = [str(i) for i in range(401)]
    (root,) = target_tree(Atlas((0, 1, 2), dict.fromkeys(names, THIN)), names)
    assert [len(page) for page in root.pages] == [50, 50, 100, 200, 1]


def test_an_exponential_tree_is_refused_before_it_is_built():
    spans = {f"{i}-{j}": tuple((c,) for c in range(i, j)) for i in range(40) for j in range(i + 2, 41)}
    with pytest.raises(LogifoldError, match="limit of 10,000 nodes"):
        target_tree(Atlas(tuple(range(40)), spans), list(spans))


def test_it_needs_a_full_chart():
    charts = {"a": (((0,), (1,)), says([0, 1, 0], 0.9, 2)), "b": (((1,), (2,)), says([0, 0, 1], 0.9, 2))}
    with pytest.raises(LogifoldError, match="needs a full chart"):
        Refined().fit(evidence(charts, [0, 1, 2]))


def test_baselines_align_by_class():
    charts = {
        "backward": (((2,), (1,), (0,)), says([2, 1, 0], 0.5)),
        "wrong": (THIN, says([1, 2, 0], 0.4)),
        "pair": (((1,), (2,)), says([1, 1, 1], 0.99, 2)),
    }
    known = evidence(charts, [0, 1, 2])
    found = baseline_predictions(known.atlas, known.logits, rank(known, "score", all_rows=True)[0])
    assert {method: said.tolist() for method, said in found.items()} == {
        "best_chart": [0, 1, 2],
        "average": [2, 2, 2],
        "complete_average": [0, 1, 2],
        "majority": [0, 1, 0],
    }


@pytest.mark.parametrize("seed", range(6))
def test_the_order_of_charts_changes_nothing_and_reasons_add_up(seed):
    pool = random_pool(seed)
    rule = Refined().fit(pool)
    vote, backward = rule.vote(pool.logits), Refined().fit(pool.charts(reversed(list(pool.atlas.charts))))
    assert torch.equal(vote.prediction, backward.vote(pool.logits).prediction)
    reasons = rule.reasons(pool.logits)
    assert torch.allclose(reasons.weight.sum(1), torch.ones(len(vote)))
    for row in range(len(vote)):
        named = {name for reason in reasons.describe(row) for name in reason["said"]}
        assert set(vote.probabilities[row].nonzero().flatten().tolist()) <= named


def plain_walk(known, logits):
    """The plain reference's predictions and certainty on some logits, each (rows, steps, levels)."""

    def probabilities(values):
        return softmax(values.double().numpy(), 1)

    charts = [
        plain_refined.Chart(name, targets, probabilities(known.logits[name]), known.labels.numpy())
        for name, targets in known.atlas.charts.items()
    ]
    new = {name: probabilities(values) for name, values in logits.items()}
    return plain_refined.refined_vote(charts, new, len(known.atlas.classes))


@pytest.mark.parametrize("seed", range(6))
def test_random_pools_agree_with_the_plain_reference(seed):
    pool = random_pool(seed)
    predictions, certain = plain_walk(pool, pool.logits)
    history = plain_refined.history(predictions, certain, pool.labels.numpy())
    rule = Refined().fit(pool)
    assert np.array_equal(rule.history, history)
    assert np.array_equal(rule.by_level(pool.logits).prediction, predictions[:, -1])
    assert np.array_equal(
        rule.vote(pool.logits).prediction, plain_refined.by_history(predictions, certain, history)[0]
    )
    for level in (0, 3):
        vote = Refined().fit(pool, float(LEVELS[level])).vote(pool.logits)
        assert np.array_equal(vote.prediction, predictions[:, -1, level])
        assert np.array_equal(vote.accepted, certain[:, -1, level])


SLOW = [
    "weak_and_strong",
    "epochs",
    "peers",
    "everything",
    "union",
    "union_mature",
    "union_all",
    "unclassified",
]


def expected_answers(name, manifest):
    """The plain reference's history and test answers. For a real pool they lie beside it."""
    if name != "made":
        recorded = np.load(manifest.parent / "expected" / f"{name}.npz")
        return recorded["history"], recorded["by_history"]
    pool = read_pool(manifest)
    known = pool.evidence
    history = plain_refined.history(*plain_walk(known, known.logits), known.labels.numpy())
    return history, plain_refined.by_history(*plain_walk(known, pool.test), history)[0]


@pytest.mark.parametrize(
    "name", with_real_pools("made", "specialists", *(pytest.param(p, marks=pytest.mark.long) for p in SLOW))
)
def test_the_command_gives_the_plain_references_answers(tmp_path, name):
    manifest = manifest_of(name, tmp_path, n_val=400, n_test=400)
    assert main(["vote", str(manifest), "rule=refined", f"out={tmp_path / 'out'}"]) == 0
    history, answers = expected_answers(name, manifest)
    report = json.loads((tmp_path / "out" / "report.json").read_text())
    classes = list(map(str, report["classes"]))
    with (tmp_path / "out" / "predictions.csv").open() as file:
        said = [classes.index(row["prediction"]) for row in csv.DictReader(file)]
    assert np.array_equal(said, answers)
    assert np.allclose(report["history"], history, rtol=0, atol=1e-12)
    if name != "made":
        figures = json.loads((manifest.parent / "figures.json").read_text())[name]
        for method in ("refined", "best_chart", "average"):
            assert 100 * report["accuracy"][method] == pytest.approx(figures[method], abs=0.011)
