import json
from dataclasses import replace

import pytest
import torch

from logifold.pools import read_pool
from logifold.voting.certificate import certify
from logifold.voting.decider import conformal_cutoff, safe_targets, thick_targets
from logifold.voting.evidence import Evidence
from logifold.voting.glued.rule import Glued
from logifold.voting.targets import Atlas
from tests.voting.glued_helpers import MIXED, simulate, split
from tests.voting.made_pools import manifest_of, with_real_pools

DRAWS = 200
#: A method that fails exactly 5% of the time passes this about 99 times in 100.
MOST_FAILURES = 17


def resample(confidences, correct, reference, accuracy, n_rows):
    """Treat the rows as the population: the true accuracy and coverage of each draw's promise."""
    generator, outcomes = torch.Generator().manual_seed(0), []
    for _ in range(DRAWS):
        rows = torch.randint(len(correct), (n_rows,), generator=generator)
        accepted = certify(confidences[rows], correct[rows], reference, accuracy).accepts(confidences)
        outcomes.append((correct[accepted].double().mean(), accepted.double().mean()))
    return torch.tensor(outcomes).T


@pytest.mark.parametrize(
    ("chance_right", "least_coverage"),
    [
        pytest.param(lambda sure: sure, 0.5, id="calibrated"),
        pytest.param(lambda sure: sure**3, 0.1, id="overconfident"),
        pytest.param(lambda sure: sure**0.4, 0.8, id="underconfident"),
        pytest.param(lambda sure: 0.946 + 0 * sure, 0.0, id="just short everywhere"),
        pytest.param(lambda sure: torch.where(sure > 0.999, 0.8, sure), 0.0, id="wrong at the top"),
    ],
)
def test_the_promise_holds_whatever_the_confidences_are_worth(chance_right, least_coverage):
    generator = torch.Generator().manual_seed(1)
    confidences = 1 - 0.5 * torch.rand(62_000, generator=generator) ** 4
    correct = torch.rand(62_000, generator=generator) < chance_right(confidences)
    accuracy, coverage = resample(confidences[2000:], correct[2000:], confidences[:2000], 0.95, 2000)
    assert (accuracy < 0.95).sum() <= MOST_FAILURES
    assert coverage.mean() >= least_coverage


@pytest.mark.parametrize(
    ("name", "wanted", "least_coverage"),
    with_real_pools(("made", 0.95, 0.45), ("union_all", 0.99, 0.68), ("epochs", 0.953, 0.6)),
)
def test_the_promise_holds_on_pools(tmp_path, name, wanted, least_coverage):
    pool = read_pool(manifest_of(name, tmp_path))
    rule = Glued().fit(pool.evidence, wanted)
    vote, reference = rule.vote(pool.test), rule.vote(pool.evidence.for_choosing().logits).confidence
    accuracy, coverage = resample(
        vote.confidence, vote.prediction == pool.test_labels, reference, wanted, 5000
    )
    assert (accuracy < wanted).sum() <= MOST_FAILURES
    assert min(coverage.mean(), vote.accepted.double().mean()) >= least_coverage


@pytest.mark.parametrize(
    ("n_rows", "errors", "certified"), [(298, 0, 0), (299, 0, 1), (472, 1, 0), (473, 1, 1)]
)
def test_the_bound_is_the_exact_binomial_one(n_rows, errors, certified):
    sure = torch.ones(n_rows)
    assert certify(sure, torch.arange(n_rows) >= errors, sure, 0.99).certified == certified


def test_one_error_among_the_most_confident_rows_spoils_nothing():
    confidences = torch.linspace(1, 0.995, 3000)
    assert certify(confidences, torch.arange(3000) > 0, confidences, 0.99).coverage == 1


def test_a_refusal_offers_what_can_be_promised():
    sure, correct = torch.full((1000,), 0.9), torch.arange(1000) >= 80
    promise = certify(sure, correct, sure, 0.99)
    assert not promise.accepts(torch.ones(3)).any()
    assert (promise.offer, promise.offer_coverage, promise.rows_needed) == (0.9, 1, None)
    assert promise.message.splitlines()[-1].split() == ["accuracy=0.9", "100%", "these"]
    assert "better charts" in promise.message


def test_the_rows_that_a_refusal_asks_for_are_enough():
    sure, correct = torch.ones(400), torch.arange(400) >= 2
    copies = -(-certify(sure, correct, sure, 0.99).rows_needed // 400)
    assert copies < 8 and certify(sure.repeat(copies), correct.repeat(copies), sure, 0.99).certified


def test_the_ends_of_the_scale():
    sure, correct = torch.ones(5000), torch.ones(5000, dtype=torch.bool)
    assert certify(sure, ~correct, sure, 0.0).coverage == 1
    assert "No number of rows" in certify(sure, correct, sure, 1.0).message
    assert certify(sure[:0], correct[:0], sure[:0], 0.99).rows_needed == 299


def test_calibration_rows_fit_nothing():
    evidence, _ = simulate(MIXED, n_rows=3000)
    spoiled = replace(evidence, labels=torch.where(evidence.calibration, 0, evidence.labels))
    honest = Glued().fit(evidence, 0.9)
    with pytest.warns(UserWarning, match="cannot be promised") as caught:
        rule = Glued().fit(spoiled, 0.9)
    vote = rule.vote(evidence.logits)
    assert torch.equal(vote.probabilities, honest.vote(evidence.logits).probabilities)
    assert not vote.accepted.any()
    summary = json.loads(json.dumps(rule.summary(), allow_nan=False))["promise"]
    assert summary["message"] == str(caught[0].message)
    assert (summary["certified"], summary["threshold"], summary["calibration_rows"]) == (False, None, 1583)


def test_the_summary_describes_the_vote():
    evidence, _ = simulate(MIXED, n_rows=3000)
    rule = Glued(confidence=0.9).fit(evidence, 0.9)
    promise, vote = rule.summary()["promise"], rule.vote(evidence.logits)
    assert promise["coverage"] == float(vote.accepted[evidence.calibration].double().mean())
    assert torch.equal(vote.accepted, vote.confidence >= promise["threshold"])
    assert promise["message"].startswith("With 90% confidence, at least 90% ")
    assert Glued().restore(evidence.atlas, 0.9, rule.half().state_dict()).summary()["promise"] == promise


@pytest.mark.parametrize("n_rows", [19, 30, 500])
def test_a_conformal_cutoff_covers_as_theory_says(n_rows):
    # For uniform probabilities a cutoff's true coverage is exactly one minus itself.
    draws = torch.rand(2000, n_rows, generator=torch.Generator().manual_seed(0))
    coverage = 1 - torch.tensor([conformal_cutoff(draw, 0.95) for draw in draws]).mean()
    assert 0.95 - 0.003 <= coverage <= 0.95 + 1 / (n_rows + 1)


@pytest.mark.filterwarnings("ignore:An accuracy of")
def test_the_whole_rule_keeps_both_promises_over_resampled_calibration_rows():
    fit, population = split(simulate({"a": MIXED["general"], "b": MIXED["filter"]}, n_rows=10_040)[0], 40)
    population = replace(population, logits=dict(population.logits))
    generator, outcomes = torch.Generator().manual_seed(0), []
    for _ in range(DRAWS):
        rows = torch.randint(10_000, (1000,), generator=generator)
        logits = {name: torch.cat([fit.logits[name], z[rows]]) for name, z in population.logits.items()}
        labels = torch.cat([fit.labels, population.labels[rows]])
        evidence = Evidence(fit.atlas, logits, labels, torch.arange(1040) >= 40)
        vote = Glued(coverage=0.9).fit(evidence, 0.8).vote(population.logits)
        covered = vote.class_set.gather(1, population.labels[:, None])[:, 0]
        unsafe = vote.safe_target.any(1) & ~vote.safe_target.gather(1, population.labels[:, None])[:, 0]
        right = (vote.prediction == population.labels)[vote.accepted]
        outcomes.append([part.double().mean() for part in (right, covered[~vote.accepted], covered, unsafe)])
    accuracy, rest_covered, all_covered, unsafe = torch.tensor(outcomes).T
    assert (accuracy < 0.8).sum() <= MOST_FAILURES < (accuracy >= 0.8).sum()
    assert 0.9 - 3 * rest_covered.std() / DRAWS**0.5 <= rest_covered.mean() <= 0.91
    assert all_covered.mean() >= 0.898 and 0 < unsafe.mean() <= 0.1


@pytest.mark.parametrize("name", with_real_pools("made", "union_all", "epochs"))
def test_conformal_sets_cover_on_pools(tmp_path, name):
    pool = read_pool(manifest_of(name, tmp_path))
    generator = torch.Generator().manual_seed(0)
    vote = Glued().fit(pool.evidence, 0.95).vote(pool.test)
    truth = vote.probabilities.gather(1, pool.test_labels[:, None])[~vote.accepted, 0]
    draws = truth[torch.randint(len(truth), (DRAWS, 500), generator=generator)]
    coverage = torch.stack([(truth >= conformal_cutoff(draw, 0.95)).double().mean() for draw in draws])
    assert 0.95 - 3 * coverage.std() / DRAWS**0.5 <= coverage.mean() <= 0.96


def test_the_safe_target_is_the_smallest_that_holds_the_set():
    charts = {"wide": ((0, 1, 2), (3,), (4,)), "narrow": ((2,), (0, 1))}
    thick = thick_targets(Atlas(tuple(range(5)), charts))
    sets = torch.tensor([[1, 1, 0, 0, 0], [1, 0, 1, 0, 0], [0, 0, 1, 1, 0]]).bool()
    assert safe_targets(sets, thick).int().tolist() == [[1, 1, 0, 0, 0], [1, 1, 1, 0, 0], [0] * 5]
