"""The views' numbers, against plain recomputation."""

import json
from collections import Counter
from dataclasses import replace

import pytest
import torch
from sklearn.metrics import confusion_matrix

from logifold import Rule, Society, Vote
from logifold.members.member import Lineage, Member
from logifold.report.evaluation import Evaluation
from logifold.report.growth import GrowthEstimator
from logifold.report.methods import Observations
from logifold.report.views.comparison import verdict
from logifold.report.views.history import lineage_view
from logifold.report.views.survey import varied_first
from logifold.voting import outputs
from logifold.voting.baselines import average
from logifold.voting.evidence import Evidence
from logifold.voting.glued.rule import Glued
from logifold.voting.targets import Atlas
from tests.report.helpers import evaluation_of

CLASSES = ["cat", "dog", "fox", "owl"]
CHARTS = {"weak": None, "coarse": [["cat", "owl"], ["dog", "fox"]], "pair": ["fox", "dog"], "good": None}


@pytest.fixture(scope="module")
def made():
    return evaluation_of(CLASSES, CHARTS, rows=1000, accuracy=0.93)


def share(mask):
    return pytest.approx(float(mask.double().mean()))


@pytest.mark.parametrize(
    ("right", "sentence"),
    [
        (
            (90, 70, 80),
            "The glued vote wins with 90.00%, 10.00 points ahead of the plain average. That is beyond",
        ),
        ((90, 70, 89), "1.00 points ahead of the plain average. That is within noise"),
        (
            (80, 70, 90),
            "The plain average wins with 90.00%, 10.00 points ahead of the glued vote. That is beyond",
        ),
        ((80, 70, 80), "The glued vote ties with the plain average at 80.00%."),
        ((80, 95, 90), "The plain average has 90.00%, 10.00 points ahead of the glued vote."),
        ((80, 95, 70), "The refined vote wins with 95.00%, 15.00 points ahead of the glued vote."),
    ],
)
def test_the_verdict_names_the_winner_and_the_noise(made, right, sentence):
    methods = zip(("glued", "refined", "average"), right, strict=True)
    columns = {f"prediction/{method}": (torch.arange(100) >= size).long() for method, size in methods}
    observed = Observations(made[0].vote[:100], columns)
    assert sentence in verdict(Evaluation(made[0].methods, observed, torch.zeros(100).long()))


def test_methods_and_levels_are_those_of_the_report(made):
    views, report = made[0].views(), made[0].report()
    rows = {row["method"]: row for row in views["methods"].rows}
    assert len(rows) == 6
    assert rows["best single model"]["accuracy"] == share(made[1]["good"].argmax(1) == made[0].labels)
    assert rows["best single model"]["difference"] == pytest.approx(
        report["accuracy"]["best_chart"] - report["accuracy"]["glued"]
    )
    assert views["levels"].rows == report["levels"]
    assert views["levels"].picture.footer["refined vote by history"] == report["accuracy"]["refined"]


def test_the_coverage_curve_and_its_promised_point(made):
    evaluation, logits = made
    view = evaluation.views()["coverage"]
    confidence, said = logits["good"].softmax(1).max(1)
    (half,) = (row for row in view.rows if row["method"] == "good" and row["coverage"] == 0.5)
    assert half["accuracy"] == share((said == evaluation.labels)[confidence.topk(500).indices])
    line, point = view.picture.marks
    accepted = evaluation.vote.accepted
    assert (line.label, line.y) == ("promised: 93%", 0.93)
    assert 0 < point.x < 1
    assert (point.x, point.y) == (
        share(accepted),
        share((evaluation.vote.prediction == evaluation.labels)[accepted]),
    )


def test_a_promise_that_is_not_made_is_not_drawn_as_one():
    with pytest.warns(UserWarning, match="cannot be promised"):
        views = evaluation_of(CLASSES, CHARTS, rows=100, accuracy=0.999)[0].views()
    assert [mark.label for mark in views["coverage"].picture.marks] == ["wanted: 99.9%"]
    assert {row["answer"] for row in views["confusion"].rows} == {None}


def test_reliability_bins_by_confidence(made):
    vote, top = (
        made[0].vote,
        [row for row in made[0].views()["reliability"].rows if row["method"] == "glued vote"][-1],
    )
    inside = vote.confidence >= 0.9
    assert (top["rows"], top["confidence"]) == (inside.sum(), share(vote.confidence[inside]))
    assert top["low"] < top["accuracy"] == share((vote.prediction == made[0].labels)[inside])


def test_the_atlas_follows_each_charts_own_targets(made):
    evidence = made[0].methods.evidence
    cells = {(row["chart"], row["class"]): row for row in made[0].views()["atlas"].rows}
    assert cells["pair", "fox"]["accuracy"] == share(
        evidence.logits["pair"][evidence.labels == 2].argmax(1) == 0
    )
    assert cells["coarse", "owl"]["accuracy"] == share(
        evidence.logits["coarse"][evidence.labels == 3].argmax(1) == 0
    )
    assert {chart for (chart, _), row in cells.items() if row["thick"]} == {"coarse"}
    assert len(cells) == 14


def test_the_tree_gives_the_share_that_enters_each_node(made):
    methods = made[0].methods
    entered = methods.rules["refined"].by_level(methods.evidence.logits).entered.tolist()
    rows = [(row["depth"], row["classes"], row["share"]) for row in made[0].views()["tree"].rows]
    assert rows == [(0, "all 4 classes", 1), (1, "dog, fox", entered[1])]


def test_confusion_keeps_abstentions_apart(made):
    vote, labels, view = made[0].vote, made[0].labels, made[0].views()["confusion"]
    expected = confusion_matrix(labels[vote.accepted], vote.prediction[vote.accepted]).tolist()
    drawn = [[int(cell.text) if cell else 0 for cell in cells] for cells in view.picture.cells]
    assert [cells[:-1] for cells in drawn] == expected
    assert [cells[-1] for cells in drawn] == labels[~vote.accepted].bincount().tolist()
    assert sum(row["rows"] for row in view.rows if row["answer"] is None) == (~vote.accepted).sum()


def test_contributions_add_up(made):
    evaluation, logits = made
    rows, accuracy = evaluation.views()["contributions"].rows, evaluation.accuracy()
    weights = dict(zip(CHARTS, evaluation.methods.rule.reasons(logits).weight.mean(0).tolist(), strict=True))
    assert {row["chart"]: row["weight"] for row in rows} == pytest.approx(weights, abs=1e-6)
    assert sum(row["answers"] for row in rows) == pytest.approx(1)
    assert sum(row["gain"] for row in rows) == round(1000 * (accuracy["glued"] - accuracy["best_chart"]))
    agrees = logits["weak"].argmax(1) == evaluation.vote.prediction
    assert not (evaluation.answerers()[agrees] == list(CHARTS).index("coarse")).any()


def test_the_gallery_has_the_surest_mistakes_and_the_least_sure_rows(made):
    evaluation, logits = made
    vote, rows = evaluation.vote, evaluation.views()["gallery"].rows
    wrong = vote.accepted & (vote.prediction != evaluation.labels)
    assert [row["accepted"] for row in rows] == [True] * 6 + [False] * 6
    assert (rows[0]["row"], rows[6]["row"]) == ((vote.confidence * wrong).argmax(), vote.confidence.argmin())
    weightiest = evaluation.methods.rule.reasons(logits).describe(rows[0]["row"])[0]
    assert rows[0]["reasons"].startswith(f"{weightiest['chart']}: ")


@pytest.mark.parametrize(
    ("inputs", "mapped", "pictured"),
    [
        (torch.ones(1000, 3, 20, 120), True, True),
        (torch.ones(1000, 6, 6, 3, dtype=torch.uint8), True, True),
        (torch.full((1000, 5), torch.nan), True, False),
        (torch.ones(1000, 7, dtype=torch.long), False, False),
        (torch.ones(1000), False, False),
    ],
)
def test_images_are_shown_and_vectors_mapped(made, inputs, mapped, pictured):
    evaluation = replace(made[0], read_inputs=inputs.__getitem__)
    assert ("map" in evaluation.views(), "image" in evaluation.views()["gallery"].rows[0]) == (
        mapped,
        pictured,
    )
    assert "nan" not in evaluation.html().lower()


def test_the_map_finds_the_plane_that_the_inputs_lie_in(made):
    plane = torch.randn(1000, 2, generator=torch.Generator().manual_seed(0))
    inputs = torch.nn.functional.pad(plane, (3, 1), value=7)
    rows = sorted(
        replace(made[0], read_inputs=inputs.__getitem__).views()["map"].rows, key=lambda row: row["row"]
    )
    assert torch.pdist(torch.tensor([[row["x"], row["y"]] for row in rows])).allclose(
        torch.pdist(plane), atol=1e-4
    )
    assert [row["wrong"] for row in rows] == (made[0].vote.prediction != made[0].labels).tolist()


def test_growth_is_a_real_vote_on_rows_that_it_has_not_seen(made):
    evidence, estimator = made[0].methods.evidence, GrowthEstimator(1000, 4)
    fitted = torch.zeros(1000, dtype=torch.bool).index_fill(0, estimator.rows[: estimator.n_fitted], True)
    scored = evidence.rows(~fitted)
    right = Glued().fit(evidence.rows(fitted)).vote(scored.logits).prediction == scored.labels
    last = {row["method"]: row["accuracy"] for row in made[0].views()["growth"].rows if row["charts"] == 4}
    assert last["glued vote"] == pytest.approx(float(right.double().mean()), abs=0.01)
    assert last["best member"] == scored.accuracy("good")
    assert estimator.measure(evidence, ["pair"]).society is None


def test_growth_hears_every_chart_and_forgets_those_that_leave():
    names = [f"chart {place}" for place in range(60)]
    evidence, estimator = (
        evaluation_of(CLASSES, dict.fromkeys(names), rule="refined")[0].methods.evidence,
        GrowthEstimator(400, 4),
    )
    whole = estimator.measure(evidence, names)
    assert (
        whole.society
        > estimator.measure(evidence, estimator._committee(evidence)).society
        > whole.best_member
    )
    assert estimator.measure(evidence, names[:20]) == GrowthEstimator(400, 4).measure(evidence, names[:20])


def test_lineage_puts_a_run_under_its_parent():
    parents = {"a/epoch-000": [], "a/epoch-001": [], "b": ["c"], "c": ["gone", "a/epoch-001"], "d": ["c"]}
    members = {name: Member(name, name, [], lineage=Lineage("marry", own)) for name, own in parents.items()}
    members |= {name: replace(members[name], role="epoch", label="a") for name in list(parents)[:2]}
    view = lineage_view(members, dict.fromkeys(parents, 0.5), set(parents) - {"c"})
    rows = [(row["run"], row["depth"], row["voters"]) for row in view.rows]
    assert rows == [("a", 0, 2), ("c", 1, 0), ("d", 2, 1), ("b", 0, 1)]


def test_history_keeps_the_ancestors_that_no_longer_vote(made, tmp_path):
    society, evidence = Society(tmp_path, CLASSES), made[0].methods.evidence
    for name, parents in {"founder": [], "stranger": [], "child": ["founder"], "good": ["child"]}.items():
        member = Member(name, name, [[each] for each in CLASSES], lineage=Lineage("migrate", parents))
        society._store.join(member, evidence.logits["weak"], evidence.labels, None, [])
    views = replace(evaluation_of(CLASSES, {"good": None})[0], society=society).views()
    assert [row["run"] for row in views["lineage"].rows] == ["founder", "child", "good"]
    assert [row["newest"] for row in views["growth"].rows] == ["founder", "child", "good"] * 2


def test_a_sample_of_charts_has_every_kind():
    whole, pair = ((0,), (1,), (2,)), ((0,), (1,))
    atlas = Atlas((0, 1, 2), {"a/epoch-000": whole, "a/epoch-001": whole, "b": whole, "pair": pair})
    evidence = Evidence(atlas, {}, torch.arange(3), torch.zeros(3, dtype=torch.bool))
    order = varied_first(evidence, dict(zip(atlas.charts, (0.8, 0.9, 0.6, 0.5), strict=True)))
    assert order == ["a/epoch-001", "pair", "b", "a/epoch-000"]


def test_without_labels_the_validation_rows_stand_in():
    evaluation, _ = evaluation_of(CLASSES, CHARTS, labelled=False)
    views, evidence = evaluation.views(), evaluation.methods.evidence
    assert all(
        views[key].title.endswith("on validation")
        for key in ("methods", "coverage", "reliability", "confusion")
    )
    (best,) = (row for row in views["methods"].rows if row["chart"])
    assert best["accuracy"] == evidence.accuracy(best["chart"])
    assert {row["class"]: round(400 * row["share"]) for row in views["answers"].rows} == Counter(
        evaluation.vote.names
    )


def test_observations_do_not_depend_on_chunks_or_grow_with_the_charts(monkeypatch):
    sizes = []
    for n_charts in (10, 30):
        evaluation, logits = evaluation_of(CLASSES, dict.fromkeys(map(str, range(n_charts))), rows=40)
        sizes.append(
            sum(column.untyped_storage().nbytes() for column in evaluation.observed.columns.values())
        )
    assert sizes[0] == sizes[1]
    monkeypatch.setattr(outputs, "CHUNK_VALUES", 2000)
    torch.testing.assert_close(evaluation.methods.observe(logits).columns, evaluation.observed.columns)


@pytest.mark.parametrize("rule", ["glued", "refined"])
def test_the_observed_vote_does_not_depend_on_chunks(monkeypatch, rule):
    evaluation, logits = evaluation_of(CLASSES, CHARTS, rows=500, rule=rule, accuracy=0.8)
    monkeypatch.setattr(outputs, "CHUNK_VALUES", 1000)
    chunked, whole = (
        vars(vote).copy() for vote in (evaluation.methods.observe(logits).vote, evaluation.vote)
    )
    assert chunked.pop("classes") == whole.pop("classes")
    torch.testing.assert_close(chunked, whole)


def test_a_rule_of_ones_own_needs_no_reasons():
    class Mean(Rule):
        def learn(self, evidence):
            pass

        def forward(self, logits):
            probabilities = average(self.atlas, logits).float()
            confidence, prediction = probabilities.max(1)
            return Vote(prediction, confidence, confidence > 0, probabilities)

    evaluation, _ = evaluation_of(CLASSES, CHARTS, rule=Mean())
    assert "contributions" not in evaluation.views()
    assert "custom vote" in evaluation.html()


@pytest.mark.filterwarnings("ignore:An accuracy of")
@pytest.mark.parametrize("seed", range(12))
def test_any_small_society_gives_finite_views(seed):
    classes = list(range(2 + seed % 3))
    charts = {"whole": None, "pair": classes[:2], "coarse": [0, classes[1:]]}
    options = {"rule": ("glued", "refined")[seed % 2], "accuracy": (None, None, 0.5, 1.0)[seed % 4]}
    evaluation, _ = evaluation_of(
        classes,
        dict(list(charts.items())[: 1 + seed // 4]),
        rows=1 + seed,
        labelled=seed % 5 > 0,
        seed=seed,
        **options,
    )
    for view in evaluation.views().values():
        assert len({tuple(row) for row in view.rows}) == 1
        json.dumps(view.rows, allow_nan=False)
    assert "nan" not in evaluation.html().lower()
