import itertools
import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn import metrics

from logifold import Glued, LogifoldError, Society
from logifold.report.evaluation import Evaluation
from logifold.report.methods import Methods
from logifold.voting import outputs as chunking
from logifold.voting.certificate import certify_classes
from logifold.voting.metrics import score
from tests.voting.mixes import EVEN, PETS, SKEWED, evidence, outputs

KNOWN, (NEW, LABELS) = evidence(3000, SKEWED), outputs(20_000, SKEWED, 1)


def evaluation(rule, logits=NEW, labels=LABELS, known=KNOWN, accuracy=None):
    methods = Methods(known, rule.fit(known, accuracy))
    return Evaluation.of(methods, logits, labels)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", range(5))
def test_the_metrics_are_scikit_learns(seed):
    labels, answers = torch.randint(5, (2, 12), generator=torch.Generator().manual_seed(seed))
    assert score("balanced_accuracy", labels, answers, range(7)) == pytest.approx(
        metrics.balanced_accuracy_score(labels, answers)
    )
    assert score("macro_f1", labels, answers, range(7)) == pytest.approx(
        metrics.f1_score(labels, answers, average="macro")
    )


@pytest.mark.parametrize(("metric", "gain"), [("balanced_accuracy", 0.1), ("macro_f1", 0.0)])
def test_a_metric_is_gained_and_the_probabilities_stay(metric, gain):
    plain, tuned = (Glued(metric=own).fit(KNOWN).vote(NEW) for own in ("accuracy", metric))
    assert (
        score(metric, LABELS, tuned.prediction, PETS) > score(metric, LABELS, plain.prediction, PETS) + gain
    )
    assert tuned.probabilities.equal(plain.probabilities)
    assert tuned.confidence.equal(tuned.probabilities.gather(1, tuned.prediction[:, None])[:, 0].clamp(max=1))


@pytest.mark.parametrize("mix", [EVEN, (0.5, 0.5)])
def test_a_function_gets_class_names_and_can_favour_one_class(mix):
    def finds_dogs(labels, answers):
        return metrics.fbeta_score(labels == "dog", answers == "dog", beta=3)

    known, (new, labels) = evidence(1500, mix), outputs(5000, mix, 1)
    plain, tuned = (Glued(metric=own).fit(known).vote(new).prediction for own in (None, finds_dogs))
    assert score(finds_dogs, labels, tuned, PETS) > score(finds_dogs, labels, plain, PETS) + 0.04


@pytest.mark.parametrize("seed", range(3))
def test_costs_give_the_answers_that_a_search_of_all_answers_finds(seed):
    costs = torch.rand(3, 3, generator=torch.Generator().manual_seed(seed)) * 5 - 1
    vote = Glued(costs=costs).fit(KNOWN).vote(outputs(6, EVEN, seed)[0])

    def expected(answers):
        return sum(
            float(row @ costs[:, answer]) for row, answer in zip(vote.probabilities, answers, strict=True)
        )

    assert tuple(vote.prediction.tolist()) == min(itertools.product(range(3), repeat=6), key=expected)


def test_costs_by_name_are_the_matrix_and_lower_the_real_cost():
    matrix = np.array([[0, 1, 1], [1, 0, 1], [20, 1, 0]])
    frame = pd.DataFrame(matrix, PETS, PETS).iloc[::-1, [1, 2, 0]]
    answers = [
        Glued(costs=own).fit(KNOWN).vote(NEW).prediction
        for own in (matrix, {"fox": {"cat": 20}}, frame, None)
    ]
    assert answers[0].equal(answers[1]) and answers[0].equal(answers[2])
    assert matrix[LABELS, answers[0]].mean() < 0.8 * matrix[LABELS, answers[3]].mean()


def test_adapting_finds_the_mix_whatever_the_chunks_and_can_be_saved(monkeypatch):
    known, rule = evidence(3000, EVEN), Glued(prior="adapt")
    vote, plain = rule.fit(known).vote(NEW), Glued().fit(known).vote(NEW)
    assert list(vote.prior.values()) == pytest.approx(SKEWED, abs=0.03)
    assert (
        score("accuracy", LABELS, vote.prediction, PETS)
        > score("accuracy", LABELS, plain.prediction, PETS) + 0.05
    )
    monkeypatch.setattr(chunking, "CHUNK_VALUES", 20_000)
    assert rule.vote(NEW).prediction.equal(vote.prediction)
    assert evaluation(rule, known=known).vote.prediction.equal(vote.prediction)
    served = Glued(prior=vote.prior).fit(known).vote({name: values[:7] for name, values in NEW.items()})
    torch.testing.assert_close(served.probabilities, vote.probabilities[:7])


def test_a_class_with_no_share_is_never_answered():
    vote = Glued(prior=[0, 1, 1], metric="balanced_accuracy").fit(KNOWN).vote(NEW)
    assert set(vote.names) == {"dog", "fox"} and vote.probabilities.isfinite().all()


def test_another_prior_withholds_the_promise_and_keeps_the_sets_of_each_class():
    known = evidence(6000, EVEN)
    with pytest.warns(UserWarning, match="says nothing of another `prior`"):
        vote = Glued(prior="adapt", per_class=True, coverage=0.9).fit(known, 0.9).vote(NEW)
    assert not vote.accepted.any() and vote.class_set.sum(1).float().mean() < 2
    covered = vote.class_set.gather(1, LABELS[:, None])[:, 0]
    assert all(covered[position == LABELS].float().mean() > 0.86 for position in range(3))


def test_the_promise_for_each_class_fails_as_rarely_as_it_may():
    known, (new, labels) = evidence(3000, (0.5, 0.3, 0.2)), outputs(100_000, (0.5, 0.3, 0.2), 1)
    vote, held, n_false, n_made = Glued().fit(known).vote(new), torch.arange(6000) < 3000, 0, 0
    for _ in range(200):
        rows = torch.randint(len(labels), held.shape)
        drawn = vote.confidence[rows], vote.prediction[rows], labels[rows]
        promise = certify_classes(*drawn, held, ~held, classes=PETS, accuracy=0.9, confidence=0.95)
        taken = promise.accepts(vote.confidence, vote.prediction)
        said, right = vote.prediction[taken], (vote.prediction == labels)[taken]
        n_false += bool((said.bincount(right.double()) / said.bincount() < 0.9).any())
        n_made += max(promise.thresholds) <= 1
    # At exactly 5%, more than 17 would happen about once in a hundred times.
    assert n_false <= 17 and n_made > 50


def test_a_class_with_too_few_rows_is_never_accepted_and_told_what_it_needs():
    rule = Glued(metric="accuracy", per_class=True).fit(KNOWN, 0.95)
    vote, fox = rule.vote(NEW), rule.promise.classes[2]
    assert vote.accepted[vote.prediction == 0].any() and not vote.accepted[vote.prediction == 2].any()
    assert fox["rows"] < 80 <= fox["rows_needed"]
    assert f"'fox' has {fox['rows']} such answers and needs about" in rule.promise.message


def test_labels_can_disprove_the_promise_of_one_class():
    known, (new, labels) = evidence(6000, EVEN), outputs(6000, EVEN, 1)
    spoilt = labels.where((labels != 2) | (torch.rand(6000) > 0.15), 0)
    assert not evaluation(Glued(per_class=True), new, labels, known, 0.9).promise()["disproved"]
    assert (
        "answers of 'fox'" in evaluation(Glued(per_class=True), new, spoilt, known, 0.9).promise()["message"]
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"metric": "f1_macro"}, "no metric 'f1_macro'"),
        ({"metric": lambda labels: 1}, "called with two arrays"),
        ({"metric": lambda labels, answers: labels}, "must return one number"),
        ({"metric": "macro_f1", "costs": {"cat": {"dog": 2}}}, "not both"),
        ({"costs": [[0, 1], [1, 0]]}, r"shaped \(2, 2\), but there are 3"),
        ({"costs": [[0, 1], [1]]}, "must be a matrix"),
        ({"costs": [0, 1, 2]}, "must be a matrix"),
        ({"costs": {"cat": {"wolf": 2}}}, "unknown class 'wolf'"),
        ({"costs": np.full((3, 3), np.nan)}, "finite"),
        ({"prior": [0.5, 0.6, -0.1]}, "share of 0 or more"),
        ({"prior": "even"}, "'uniform', 'adapt'"),
        ({"prior": [1, 1]}, "2 shares, but there are 3"),
        ({"prior": {"cat": 1}}, "no share for 'dog', 'fox'"),
        ({"per_class": "yes"}, "true or false"),
        ({"strangers": True}, "such as 0.01"),
    ],
)
def test_a_wrong_setting_gets_one_message(settings, message):
    with pytest.raises(LogifoldError, match=message):
        Glued(**settings).fit(evidence(100, EVEN))


def test_each_goal_has_a_saved_fit_of_its_own(tmp_path):
    society = Society(tmp_path, PETS)
    for name, logits in KNOWN.logits.items():
        society.add(name, logits, kind="logits", val=KNOWN.labels)
    rules = [Glued(), Glued(metric="balanced_accuracy"), Glued(costs={"dog": {"cat": 9}})]
    first, again = ([Society(tmp_path).vote(NEW, rule).names for rule in rules] for _ in range(2))
    assert first == again and len(set(map(tuple, first))) == len(list(tmp_path.glob("rules/*"))) == 3
    assert (
        pickle.loads(pickle.dumps(society.fit(rules[1]))).half().float().vote(NEW).names[:50] == first[1][:50]
    )


def test_the_report_tunes_the_baselines_alike():
    plain, balanced = evaluation(Glued(metric="accuracy")), evaluation(Glued(metric="balanced_accuracy"))
    assert "in balanced accuracy" in balanced.html()
    report, answers = plain.report(), plain.vote.prediction
    expected = metrics.precision_recall_fscore_support(LABELS, answers)
    for key, column in zip(("precision", "recall", "f1", "rows"), expected, strict=True):
        assert [row[key] for row in report["per_class"]] == pytest.approx(column)
    costly = evaluation(Glued(costs={"cat": {"dog": 9, "fox": 9}}))
    assert costly.scores["best_chart"]["accuracy"] > plain.scores["best_chart"]["accuracy"] + 0.1
    assert "in mean cost" in costly.html()


def test_two_classes_get_an_auroc():
    new, labels = outputs(500, (0.8, 0.2), 1)
    done = evaluation(Glued(), new, labels, evidence(500, (0.8, 0.2)))
    assert done.report()["auroc"] == pytest.approx(
        metrics.roc_auc_score(labels, done.vote.probabilities[:, 1])
    )


def test_planted_wrong_labels_come_first(tmp_path):
    known, society = evidence(1000, EVEN, strength=2.5), Society(tmp_path, PETS)
    labels = (known.labels + (torch.arange(1000) < 50)) % 3
    for name, logits in known.logits.items():
        society.add(name, logits, kind="logits", val=labels)
    first = society.likely_wrong_labels()[:50]
    assert sum(row["id"] < 50 and row["likelier"] == PETS[known.labels[row["row"]]] for row in first) >= 42


def test_row_weights_count_as_repeats_would():
    known = evidence(1500, EVEN)
    weights = torch.tensor([3.0, 0.3, 0.3])[known.labels]
    shares = Glued().fit(replace(known, weights=weights / weights.mean())).vote(NEW).probabilities
    wanted = Glued(prior=[10, 1, 1]).fit(known).vote(NEW).probabilities
    assert (
        (shares - wanted).abs().mean()
        < 0.02
        < (shares - Glued().fit(known).vote(NEW).probabilities).abs().mean()
    )
