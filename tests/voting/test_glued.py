from dataclasses import replace

import pytest
import torch

from logifold.errors import LogifoldError
from logifold.voting import outputs
from logifold.voting.baselines import average
from logifold.voting.glued import trust as glued_trust
from logifold.voting.glued.rule import Glued
from logifold.voting.metrics import log_loss
from logifold.voting.outputs import to_logits
from logifold.voting.scores import calibration_error
from logifold.voting.targets import Atlas
from tests.voting.glued_helpers import MIXED, simulate, split, with_chart


def fitted(evidence, n_rows=2000):
    """The rule fitted on the first rows, its vote on the others, and their labels."""
    fit, held = split(evidence, n_rows)
    rule = Glued().fit(fit)
    return rule, rule.vote(held.logits), held.labels


def loss(evidence, n_rows=2000):
    _, vote, labels = fitted(evidence, n_rows)
    return log_loss(vote.probabilities, labels)


def least_loss(evidence, truth, n_rows=2000):
    return log_loss(truth[n_rows:].softmax(1), evidence.labels[n_rows:])


@pytest.fixture(scope="module")
def mixed():
    return simulate(MIXED)[0]


def test_overlapping_partial_charts_are_glued_back_into_the_true_posterior():
    evidence, truth = simulate({"a": ([0, 1, 2, 3], 0), "b": ([2, 3, 4, 5], 0), "c": ([4, 5, 0, 1], 0)})
    assert loss(evidence) < least_loss(evidence, truth) + 0.06


def test_a_filter_and_specialists_need_no_complete_chart():
    evidence, truth = simulate({name: (MIXED[name][0], 0) for name in ("filter", "low", "high")})
    assert loss(evidence) < least_loss(evidence, truth) + 0.02


def test_it_beats_the_average_and_is_calibrated(mixed):
    _, vote, labels = fitted(mixed)
    plain = average(mixed.atlas, mixed.logits)[2000:]
    assert (vote.prediction == labels).sum() > (plain.argmax(1) == labels).sum()
    assert calibration_error(vote.confidence, vote.prediction == labels) < 0.03
    assert torch.allclose(vote.probabilities.sum(1), torch.ones(1))
    assert vote.accepted.all() and vote.class_set is None


def test_equal_charts_on_few_rows_do_as_well_as_their_average():
    evidence, _ = simulate({f"seed{seed}": (None, 1.5) for seed in range(24)})
    mean = torch.stack(list(evidence.logits.values())).mean(0)[300:]
    assert loss(evidence, 300) < log_loss(mean.softmax(1), evidence.labels[300:]) + 0.02


def test_the_correction_undoes_a_chart_that_swaps_two_classes():
    evidence, truth = simulate({"only": (None, 0)})
    swapped = with_chart(evidence, "only", truth[:, [1, 0, 2, 3, 4, 5]])
    _, vote, labels = fitted(swapped)
    assert (vote.prediction == labels)[labels < 2].float().mean() > 0.65


def test_no_correction_is_kept_when_there_is_nothing_to_correct():
    rule, _, _ = fitted(simulate({"only": (None, 0)})[0])
    assert rule.correction.numel() == 0


@pytest.mark.parametrize("kind", ["duplicate", "useless", "constant", "flat", "contrary"])
def test_a_chart_that_adds_nothing_costs_nothing(mixed, kind):
    general = mixed.logits["general"]
    extra = {
        "duplicate": general,
        "useless": torch.randn(general.shape, generator=torch.Generator().manual_seed(9)),
        "constant": torch.arange(6.0).expand_as(general),
        "flat": torch.zeros_like(general),
        "contrary": -general,
    }[kind]
    assert loss(with_chart(mixed, "extra", extra)) < loss(mixed) + 0.005


def test_an_exact_zero_is_no_veto(mixed):
    hard = torch.eye(6)[mixed.logits["general"].argmax(1)]
    evidence = with_chart(mixed, "general", to_logits(hard, "probs", 6, "hard"))
    _, vote, _ = fitted(evidence)
    assert vote.probabilities.min() > 0
    assert loss(evidence) < loss(mixed.charts(["filter", "low", "high"])) + 0.005


@pytest.mark.parametrize("factor", [0.01, 30.0])
def test_scores_of_any_size_are_calibrated(factor):
    evidence, truth = simulate({"only": (None, 0)})
    assert loss(with_chart(evidence, "only", truth * factor)) < least_loss(evidence, truth) + 0.02


def test_logits_and_their_probabilities_give_one_vote(mixed):
    shifted = {
        name: to_logits(z.double().softmax(1), "probs", z.shape[1], name) for name, z in mixed.logits.items()
    }
    ours, theirs = fitted(mixed)[1], fitted(replace(mixed, logits=shifted))[1]
    assert torch.allclose(ours.probabilities, theirs.probabilities, atol=2e-3)


def test_two_classes():
    evidence, truth = simulate({"a": (None, 0.3), "b": ([1, 0], 2.0)}, n_classes=2)
    assert loss(evidence) < least_loss(evidence, truth) + 0.01


def test_a_class_with_no_validation_row_is_still_named(mixed):
    fit, held = split(mixed, 2000)
    prediction = Glued().fit(fit.rows(fit.labels != 4)).vote(held.logits).prediction
    assert (prediction[held.labels == 4] == 4).float().mean() > 0.5
    assert (held.labels[prediction == 4] == 4).float().mean() > 0.6


@pytest.mark.parametrize("n_classes", [2, 6])
def test_an_imbalance_that_the_charts_do_not_know_is_learned(n_classes):
    log_prior = torch.zeros(n_classes).index_fill(0, torch.tensor(0), 11.0)
    evidence, truth = simulate({"only": (None, 0)}, n_classes, log_prior=log_prior)
    counts = evidence.labels.bincount()
    assert counts[0] > 100 * counts[1] > 0
    assert loss(evidence) < least_loss(evidence, truth) + 0.015


@pytest.mark.parametrize("n_rows", [0, 1, 2, 5])
def test_a_handful_of_rows_gives_about_the_average(mixed, n_rows):
    _, vote, labels = fitted(mixed, n_rows)
    assert (vote.prediction == labels).float().mean() > 0.55


def test_a_chart_that_is_never_wrong_keeps_finite_weights(mixed):
    _, vote, labels = fitted(with_chart(mixed, "oracle", 5 * torch.eye(6)[mixed.labels]))
    assert torch.equal(vote.prediction, labels) and vote.confidence.min() > 0.9


def test_with_no_chart_worth_hearing_it_still_answers():
    evidence, truth = simulate({"only": (None, 0)})
    evidence = with_chart(evidence, "only", -truth)
    rule, vote, _ = fitted(evidence)
    assert rule.voters == () and (vote.confidence < 0.25).all()
    assert len(rule.vote_lazily(None, 7)) == 7
    assert (rule.reasons(evidence.logits).weight == 1).all()


@pytest.mark.parametrize("n_classes", [6, 70])
def test_the_order_of_charts_and_outputs_changes_nothing(n_classes):
    charts = MIXED if n_classes == 6 else {"a": (None, 1), "b": (None, 2), "c": (list(range(50)), 0.5)}
    evidence, _ = simulate(charts, n_classes, 1500)
    evidence = replace(
        evidence, labels=torch.where(evidence.labels < 2, 1 - evidence.labels, evidence.labels)
    )
    names = list(reversed(evidence.atlas.charts))
    atlas = Atlas(evidence.atlas.classes, {name: evidence.atlas.charts[name][::-1] for name in names})
    turned = replace(evidence, atlas=atlas, logits={name: evidence.logits[name].flip(1) for name in names})
    (rule, ours, _), (_, theirs, _) = fitted(evidence, 1000), fitted(turned, 1000)
    assert rule.correction.numel()
    assert torch.equal(ours.prediction, theirs.prediction)
    assert torch.allclose(ours.probabilities, theirs.probabilities, atol=1e-3)


def test_a_sample_of_rival_classes_fits_like_them_all(monkeypatch):
    evidence, _ = simulate({"a": (None, 1.0), "b": (None, 2.0)}, n_classes=150, n_rows=3000)
    sampled = loss(evidence)
    monkeypatch.setattr(glued_trust, "SHORTLIST", 150)
    assert sampled == pytest.approx(loss(evidence), abs=0.005)


def test_rows_past_the_memory_limit_are_sampled_from_all_over(mixed, monkeypatch):
    in_order = mixed.labels[:2000].argsort()
    order = torch.cat([in_order, torch.arange(2000, 6000)])
    grouped = replace(
        mixed, logits={name: z[order] for name, z in mixed.logits.items()}, labels=mixed.labels[order]
    )
    whole = loss(grouped)
    monkeypatch.setattr(glued_trust, "MAX_VALUES", 60_000)
    assert whole != loss(grouped) < whole + 0.02


def test_fitting_feels_no_seed_grad_mode_or_autocast(mixed):
    expected = fitted(mixed)[1].probabilities
    torch.manual_seed(123)
    state = torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu"):
        inside = replace(mixed, logits={name: z.clone() for name, z in mixed.logits.items()})
        assert torch.equal(fitted(inside)[1].probabilities, expected)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_the_default_type_that_lightnings_true_precision_sets_changes_nothing(dtype):
    evidence, _ = simulate({"a": (None, 0.5), "b": (list(range(30)), 1.0)}, n_classes=40, n_rows=1000)
    expected = Glued().fit(evidence, 0.7).vote(evidence.logits)
    torch.set_default_dtype(dtype)
    try:
        vote = Glued().fit(evidence, 0.7).vote(evidence.logits)
    finally:
        torch.set_default_dtype(torch.float32)
    assert torch.equal(vote.probabilities, expected.probabilities)
    assert torch.equal(vote.class_set, expected.class_set)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_logits_of_any_type_are_read_and_left_alone(mixed, dtype):
    logits = {name: z.to(dtype) for name, z in mixed.logits.items()}
    before = {name: z.clone() for name, z in logits.items()}
    vote = Glued().fit(replace(mixed, logits=logits)).vote(logits)
    assert (vote.prediction == Glued().fit(mixed).vote(mixed.logits).prediction).float().mean() > 0.99
    assert all(torch.equal(logits[name], before[name]) for name in logits)


@pytest.mark.parametrize("accuracy", [None, 0.9])
def test_a_restored_rule_votes_the_same_in_any_chunks(mixed, accuracy, monkeypatch):
    rule = Glued().fit(mixed, accuracy)
    expected = rule.vote(mixed.logits)
    restored = Glued().restore(mixed.atlas, accuracy, rule.state_dict())
    monkeypatch.setattr(outputs, "CHUNK_VALUES", 20_000)
    vote = restored.vote(mixed.logits)
    assert restored.summary() == rule.summary()
    assert torch.allclose(vote.probabilities, expected.probabilities, atol=1e-6)
    assert torch.equal(vote.accepted, expected.accepted)
    assert len(restored.vote({name: z[:0] for name, z in mixed.logits.items()})) == 0


def test_refitting_forgets_the_earlier_fit(mixed):
    fewer = mixed.charts(["general"])
    again = Glued().fit(mixed, 0.9).fit(fewer)
    assert again.summary() == {}
    assert torch.equal(
        again.vote(mixed.logits).probabilities, Glued().fit(fewer).vote(mixed.logits).probabilities
    )


def test_a_chart_without_weight_is_never_asked():
    evidence, truth = simulate({"good": (None, 0.5)})
    evidence = with_chart(evidence, "contrary", -truth)
    rule, asked = Glued().fit(evidence), []

    def ask(name, rows):
        asked.append(name)
        return evidence.logits[name][rows]

    assert torch.equal(rule.vote_lazily(ask, 6000).probabilities, rule.vote(evidence.logits).probabilities)
    assert asked == ["good"]


def test_reasons_credit_the_specialist_at_home(mixed):
    rule = Glued().fit(mixed)
    rows = {"general": [0, 2, 0, 0, 0, 0], "filter": [6, 0], "low": [0, 5, 0], "high": [5, 0, 0]}
    reasons = rule.reasons({name: torch.tensor([row]).float() for name, row in rows.items()})
    spoken = {entry["chart"]: entry for entry in reasons.describe(0)}
    assert (spoken["low"]["said"], spoken["high"]["said"], spoken["filter"]["said"]) == ([1], [5], [0, 1, 2])
    assert spoken["low"]["certainty"] == pytest.approx(0.9867, abs=1e-4)
    assert spoken["low"]["weight"] > 20 * spoken["high"]["weight"]
    assert torch.allclose(rule.reasons(mixed.logits).weight.sum(1), torch.ones(1))


@pytest.mark.parametrize("setting", ["confidence", "coverage"])
@pytest.mark.parametrize("value", [0, 1, 95, "0.9", float("nan")])
def test_a_level_that_is_no_fraction_is_refused(setting, value):
    with pytest.raises(LogifoldError, match=setting):
        Glued(**{setting: value})


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_cuda_votes_like_the_cpu(mixed):
    logits = {name: z.cuda() for name, z in mixed.logits.items()}
    there = replace(mixed, logits=logits, labels=mixed.labels.cuda(), calibration=mixed.calibration.cuda())
    expected = Glued().fit(mixed, 0.9).vote(mixed.logits)
    for rule in (Glued().fit(there, 0.9), Glued().fit(mixed, 0.9).cuda()):
        vote = rule.vote(logits)
        assert vote.safe_target.is_cuda and rule.reasons(logits).weight.is_cuda
        assert torch.allclose(vote.probabilities.cpu(), expected.probabilities, atol=1e-4)
