import pickle

import pytest
import torch

from logifold import Evidence, Glued, Refined
from logifold.report.evaluation import Evaluation
from logifold.report.methods import Methods
from logifold.voting.evidence import mark_calibration
from logifold.voting.monitor import Monitor
from logifold.voting.shift import Reference
from logifold.voting.targets import Atlas
from tests.voting.mixes import EVEN, SKEWED, evidence, outputs

KNOWN = evidence(2000, EVEN)


def evaluation(logits, rule=None):
    methods = Methods(KNOWN, (rule or Glued()).fit(KNOWN))
    return Evaluation.of(methods, logits, None)


def test_clean_draws_and_streams_rarely_raise_the_alarm():
    rule, once, streams = Glued().fit(KNOWN), 0, 0
    for seed in range(200):
        known, vote = evidence(1000, EVEN, 1000 + seed), rule.vote(outputs(3000, EVEN, seed)[0])
        reference, monitor = Reference(rule, known), Monitor(rule, known, window=200)
        once += reference.compare(reference.totals(vote[:500])).alarm
        streams += any(monitor.update(vote[start : start + 333]).alarm for start in range(0, 3000, 333))
    assert once <= 10 and streams <= 10


@pytest.mark.parametrize("rule", [Glued(), Refined(), Glued(prior="adapt")])
def test_weaker_inputs_are_caught_from_500_rows(rule):
    done = evaluation(outputs(500, EVEN, 1, strength=0.8)[0], rule)
    assert (
        done.report()["shift"]["alarm"] and done.shift.kind == "inputs" and done.scalars()["shift_alarm"] == 1
    )
    assert "no longer applies" in done.html() and "cannot be trusted" in done.estimate.message


def test_another_mix_is_told_from_other_inputs_and_its_accuracy_is_estimated():
    new, labels = outputs(4000, SKEWED, 1)
    done = evaluation(new)
    assert done.shift.kind == "mix" and "prior=adapt" in done.alarms()[0] and done.estimate.trusted
    assert done.estimate.low < (done.vote.prediction == labels).float().mean() < done.estimate.high
    assert evaluation(new, Glued(prior="adapt")).alarms() == []


@pytest.mark.parametrize("seed", range(3))
def test_the_estimate_is_not_flattered_by_the_rows_that_the_vote_was_fitted_on(seed):
    generator = torch.Generator().manual_seed(seed)
    labels = torch.arange(6600) % 60
    # Each class is mistaken for some others, which gives the correction much to learn.
    patterns = 2.5 * torch.eye(60) + 0.4 * torch.randn(60, 60, generator=generator)
    logits = patterns[labels] + torch.randn(6600, 60, generator=generator)
    atlas = Atlas(tuple(range(60)), {"net": tuple((label,) for label in range(60))})
    known = Evidence(atlas, {"net": logits[:600]}, labels[:600], mark_calibration(600))
    done = Evaluation.of(Methods(known, Glued().fit(known)), {"net": logits[600:]}, None)
    accuracy = float((done.vote.prediction == labels[600:]).float().mean())
    assert done.estimate.accuracy == pytest.approx(accuracy, abs=0.05)


def test_confident_nonsense_is_not_believed():
    new, labels = outputs(2000, EVEN, 1)
    done = evaluation({name: 0.3 * logits + torch.tensor([6.0, 0, 0]) for name, logits in new.items()})
    assert done.vote.confidence.mean() > 0.95 and done.shift.kind == "inputs"
    assert done.estimate.accuracy == pytest.approx(
        float((done.vote.prediction == labels).float().mean()), abs=0.05
    )


def test_a_tiny_change_on_very_many_rows_raises_nothing():
    known = evidence(20_000, EVEN)
    reference = Reference(rule := Glued().fit(known), known)
    shift = reference.compare(reference.totals(rule.vote(outputs(300_000, (1, 1, 1.12), 1)[0])))
    assert shift.changes["answers"]["p_value"] < 1e-4 and not shift.alarm


def test_a_monitor_stays_small_and_catches_a_late_change():
    rule = Glued().fit(KNOWN)
    monitor, sizes = Monitor(rule, KNOWN), []
    for seed in range(100):
        assert not monitor.update(rule.vote(outputs(301, EVEN, seed + 1)[0])).alarm
        sizes.append(len(pickle.dumps(vars(monitor) | {"_reference": None, "_lock": None})))
    assert max(sizes[2:]) < 1.1 * sizes[2]
    assert monitor.update(rule.vote(outputs(1000, EVEN, 0, strength=0.8)[0])).alarm
    assert monitor.update(rule.vote(outputs(1000, EVEN, 1)[0])).alarm


@pytest.mark.parametrize("normalised", [False, True])
@pytest.mark.parametrize("accuracy", [None, 0.9])
def test_strangers_are_turned_away_at_the_stated_rate(normalised, accuracy):
    def given(logits):
        return {name: values.log_softmax(1) if normalised else values for name, values in logits.items()}

    known = evidence(4000, EVEN, strength=3)
    known.logits.update(given(known.logits))
    rule = Glued(strangers=0.05).fit(known, accuracy)
    assert 0.03 < 1 - rule.vote(given(outputs(5000, EVEN, 1, strength=3)[0])).accepted.float().mean() < 0.07
    assert rule.vote(given({name: torch.randn(500, 3) for name in "ab"})).accepted.float().mean() < 0.1


def test_too_few_rows_for_the_rate_are_named():
    with pytest.warns(UserWarning, match="takes 999 validation rows"):
        assert Glued(strangers=0.001).fit(evidence(200, EVEN)).vote(KNOWN.logits).accepted.all()
