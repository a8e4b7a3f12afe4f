"""`roc_auc`, `average_precision` and `log_loss`, wherever a metric is taken."""

import pytest
import torch
from rich.console import Console
from sklearn import metrics

from logifold import Glued, LogifoldError, Society
from logifold.deploy import compress
from logifold.report.evaluation import Evaluation
from logifold.report.gain import measure_gain
from logifold.report.methods import Methods
from logifold.report.terminal import print_evaluation
from logifold.report.views.comparison import verdict
from logifold.society.keep import Keep
from logifold.voting.metrics import PROBABILITY_METRICS, chart_score, score
from tests.helpers import CLASSES, loader, network
from tests.society.test_run import loop
from tests.voting.mixes import EVEN, PETS, SKEWED, evidence, outputs

pytestmark = pytest.mark.filterwarnings("ignore:The y_pr")
each_metric = pytest.mark.parametrize("metric", PROBABILITY_METRICS)


def expected(metric, labels, probabilities):
    """scikit-learn's figure."""
    if metric == "log_loss":
        return metrics.log_loss(labels, probabilities)
    values = probabilities[:, 1] if probabilities.shape[1] == 2 else probabilities
    if metric == "roc_auc":
        return metrics.roc_auc_score(labels, values, multi_class="ovr")
    return metrics.average_precision_score(labels, values)


@each_metric
@pytest.mark.parametrize("mix", [SKEWED, (0.8, 0.2)])
def test_they_are_scikit_learns_even_with_ties(metric, mix):
    logits, labels = outputs(300, mix, 0)
    probabilities = logits["a"].round().double().softmax(1)
    assert abs(score(metric, labels, probabilities, PETS)) == pytest.approx(
        expected(metric, labels, probabilities)
    )


@each_metric
@pytest.mark.parametrize(("targets", "inside"), [(((2,), (0,)), [0, -1, 1]), (((1, 2), (0,)), [0, 1, 1])])
def test_a_partial_or_coarse_chart_is_judged_on_its_targets_in_any_order(metric, targets, inside):
    logits, labels = outputs(300, EVEN, 0)
    said = logits["a"][:, [2, 0]]
    truth = torch.tensor(inside)[labels]
    wanted = expected(metric, truth[truth >= 0], said.flip(1).double().softmax(1)[truth >= 0])
    assert abs(chart_score(metric, said, targets, labels, PETS)) == pytest.approx(wanted)


@pytest.mark.parametrize(
    ("metric", "mix"),
    [("roc_auc", SKEWED), ("average_precision", (0.9, 0.1)), ("log_loss", EVEN)],
)
def test_a_report_judges_every_method_by_them_and_no_answer_moves(metric, mix):
    known = evidence(400, mix)
    new, labels = outputs(1500, mix, 1)
    done = Evaluation.of(Methods(known, Glued(metric=metric).fit(known)), new, labels)
    assert done.vote.prediction.equal(Glued().fit(known).vote(new).prediction)
    alone = new[done.methods.best_chart].softmax(1)
    assert done.scores["best_chart"][metric] == pytest.approx(expected(metric, labels, alone), rel=1e-4)
    assert done.scalars()[metric] == pytest.approx(expected(metric, labels, done.vote.probabilities))
    assert metric not in done.scores["majority"]
    if metric == "log_loss":
        assert verdict(done).startswith(f"The glued vote wins with {done.scalars()[metric]:.4g} in log loss")
        assert "A lower log loss is better" in done.html()
    print_evaluation(done, Console(quiet=True))


def test_they_go_with_an_adapted_prior_and_without_labels():
    known = evidence(200, EVEN)
    new, labels = outputs(500, SKEWED, 1)
    methods = Methods(known, Glued(metric="log_loss", prior="adapt").fit(known))
    alone = expected("log_loss", labels, new[methods.best_chart].softmax(1))
    assert Evaluation.of(methods, new, labels).scores["best_chart"]["log_loss"] < alone - 0.1
    scores = Evaluation.of(methods, new, None).validation_scores()
    assert 0 < scores["methods"]["glued"]["log_loss"] < scores["charts"]["a"]["log_loss"]


def test_a_limit_on_the_log_loss_is_an_upper_one():
    with pytest.raises(LogifoldError, match=r"highest log loss.*'below'"):
        Keep.parse({"above": 0.3}, "log_loss")
    with pytest.raises(LogifoldError, match="'above'"):
        Keep.parse({"below": 0.3}, "roc_auc")


def test_a_run_keeps_its_lowest_losses_and_says_its_gain_truly(tmp_path):
    def run(name, keep):
        torch.manual_seed(0)
        society = Society(tmp_path / name, CLASSES)
        options = {"keep": keep, "metric": "log_loss", "average": False, "heads": False}
        loop(society, network(), loader(128, 0), loader(121, 1), **options)
        return society

    society = run("all", None)
    known = society.evidence().for_choosing()
    losses = {name: expected("log_loss", known.labels, x.softmax(1)) for name, x in known.logits.items()}
    best_first = sorted(losses, key=losses.get)
    assert set(run("count", 2).members) == set(best_first[:2])
    assert set(run("limit", losses[best_first[2]] + 1e-5).members) == set(best_first[:3])
    gain = measure_gain(society, society.members[best_first[0]].run_id, "log_loss")
    assert gain.checkpoint[0] == best_first[0] and f"vote {gain.vote:.4g} " in str(gain)
    assert ("gained nothing" in str(gain)) == (gain.vote >= gain.checkpoint[1] > 0)


@each_metric
def test_a_cascade_loses_about_as_much_of_them_as_it_expects(metric, tmp_path):
    logits, labels = outputs(1500, (0.7, 0.3), 0)
    new, truth = outputs(20_000, (0.7, 0.3), 1)
    society = Society(tmp_path, PETS[:2])
    for name, values in logits.items():
        society.add(name, values, kind="logits", val=labels)
    rule = Glued(metric=metric)
    result = compress(society, costs={"a": 1, "b": 1}, budget=1.6, rule=rule)
    whole, fast = (
        score(metric, truth, society.vote(new, rule, committee=committee).probabilities, PETS[:2])
        for committee in (list(logits), "fast")
    )
    assert result.chosen.loss == pytest.approx(whole - fast, rel=0.5)
    assert result.accuracy == pytest.approx(abs(whole), abs=0.06)
