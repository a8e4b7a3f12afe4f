import shutil
from dataclasses import replace

import pytest
import torch

from logifold import Glued, LogifoldError, Society
from logifold.deploy import compress
from logifold.deploy.compression import cross_fit
from logifold.voting.cascade.rule import Cascade
from logifold.voting.cascade.search import search
from logifold.voting.cascade.stage import NEUTRAL, Stage
from logifold.voting.cascade.trials import Cost
from tests.deploy.helpers import CLASSES, HALVES, THIN, counting_ask, pool, society_of

PEERS = {"cheap": (THIN, 2.0), "dear": (THIN, 2.6), "twin": (THIN, 2.6), "useless": (THIN, 0.3)}
COSTS = {"cheap": 1, "dear": 10, "twin": 10, "useless": 10}
ROUTED = {"filter": (HALVES, 5.0), "left": (THIN[:3], 2.5), "right": (THIN[3:], 2.5), "general": (THIN, 1.0)}


def accuracy(vote, evidence):
    return float((vote.prediction == evidence.labels).float().mean())


@pytest.fixture(scope="module")
def compressed(tmp_path_factory):
    society = society_of(tmp_path_factory.mktemp("peers"), pool(PEERS, 4000, 0))
    return society, compress(society, costs=COSTS, loss=0.003)


@pytest.fixture
def copy(compressed, tmp_path):
    return Society(shutil.copytree(compressed[0].path, tmp_path / "society"))


def test_the_stated_loss_and_cost_hold_on_new_rows(compressed):
    society, result = compressed
    test = pool(PEERS, 40_000, 1)
    ask, asked = counting_ask(test.logits)
    vote = society.fit(committee="fast").vote_lazily(ask, 40_000)
    lost = accuracy(society.vote(test.logits), test) - accuracy(vote, test)
    assert result.chosen.loss <= 0.003
    assert lost == pytest.approx(result.chosen.loss, abs=0.002)
    cost = sum(COSTS[name] * rows for name, rows in asked.items()) / 40_000
    assert cost == pytest.approx(result.chosen.milliseconds, rel=0.1)
    assert cost < result.milliseconds / 2 == 31 / 2
    assert next(iter(result.chosen.members.items())) == ("cheap", 1.0)
    assert asked["useless"] < 400
    assert float(vote.confidence.mean()) == pytest.approx(accuracy(vote, test), abs=0.01)
    assert torch.allclose(vote.probabilities.sum(1), torch.ones(40_000))
    assert torch.equal(Society(society.path).vote(test.logits, committee="fast").prediction, vote.prediction)


def test_the_choices_trade_time_for_accuracy(compressed):
    choices = compressed[1].choices
    assert compressed[1].chosen in choices
    assert [c.milliseconds for c in choices] == sorted(c.milliseconds for c in choices)
    assert [c.loss for c in choices] == sorted((c.loss for c in choices), reverse=True)
    assert choices[0].members == {"cheap": 1.0}
    assert choices[-1].accuracy > choices[0].accuracy + 0.1


def test_a_budget_is_kept_and_an_impossible_one_refused(copy):
    assert 3 < compress(copy, name="small", costs=COSTS, budget=4).chosen.milliseconds <= 4
    with pytest.raises(LogifoldError, match="takes 1 ms"):
        compress(copy, name="tiny", costs=COSTS, budget=0.5, committee=["cheap", "dear"])
    assert set(copy.committees) == {"fast", "small"}


def test_a_loss_out_of_reach_is_said(copy):
    with pytest.warns(UserWarning, match="No cascade found loses as little"):
        compress(copy, costs=COSTS, loss=0, committee=["cheap", "dear"])


def test_calibration_rows_choose_nothing(compressed, tmp_path):
    evidence = pool(PEERS, 4000, 0)
    other, held = pool(PEERS, 4000, 7), evidence.calibration
    logits = {name: torch.where(held[:, None], other.logits[name], z) for name, z in evidence.logits.items()}
    changed = replace(evidence, logits=logits, labels=torch.where(held, other.labels, evidence.labels))
    assert compress(society_of(tmp_path, changed), costs=COSTS, loss=0.003) == compressed[1]


def test_the_teacher_never_sees_the_label_of_the_row_that_it_answers():
    evidence = pool({"cheap": PEERS["cheap"]}, 40, 0)
    sample, teacher = cross_fit(evidence, 0)
    row = int((evidence.logits["cheap"] == sample.logits["cheap"][0]).all(1).nonzero())
    evidence.labels[row] = (evidence.labels[row] + 1) % 6
    changed = cross_fit(evidence, 0)[1]
    assert torch.equal(changed[0], teacher[0])
    assert not torch.equal(changed, teacher)


def test_a_promise_is_certified_for_the_cascade_itself(compressed):
    society, test = compressed[0], pool(PEERS, 40_000, 2)
    rule = society.fit(Glued(confidence=0.99), 0.995, "fast")
    assert isinstance(rule, Cascade)
    assert (rule.promise.calibration_rows, rule.promise.confidence) == (2000, 0.99)
    vote = rule.vote(test.logits)
    assert 0.5 < vote.accepted.float().mean() < 1
    assert (vote.prediction == test.labels)[vote.accepted].float().mean() >= 0.995
    assert vote.class_set.gather(1, test.labels[:, None])[~vote.accepted].float().mean() > 0.9
    with pytest.warns(UserWarning, match="cannot be promised"):
        assert not society.vote(test.logits, accuracy=0.9999, committee="fast").accepted.any()


def test_only_the_members_that_were_asked_are_reasons(compressed):
    test = pool(PEERS, 300, 3)
    ask, asked = counting_ask(test.logits)
    compressed[0].fit(committee="fast").vote_lazily(ask, 300)
    reasons = compressed[0].reasons(test.logits, committee="fast")
    assert (reasons.weight > 0).sum(0).tolist() == [asked[name] for name in reasons.atlas.charts]
    assert torch.allclose(reasons.weight.sum(1), torch.ones(300))


def test_specialists_run_only_on_what_is_routed_to_them(tmp_path):
    society, test = society_of(tmp_path, pool(ROUTED, 2000, 0)), pool(ROUTED, 5000, 1)
    shares = compress(
        society, costs={"filter": 1, "left": 5, "right": 5, "general": 20}, loss=0.02
    ).chosen.members
    assert shares == pytest.approx({"filter": 1, "left": 0.5, "right": 0.5}, abs=0.05)
    assert accuracy(society.vote(test.logits, committee="fast"), test) > 0.9


def test_a_shared_body_is_paid_for_once_and_calls_count_in_small_batches():
    sample, teacher = cross_fit(pool({name: PEERS[name] for name in ("dear", "twin")}, 600, 0), 0)
    best = search(sample, teacher, dict.fromkeys(("dear", "twin"), Cost(0.01, 0, "body", 10)), 1)[-1]
    assert (len(best.stages), best.cost) == (2, pytest.approx(10.01, abs=0.01))
    for batch in (1, 100):
        best = search(sample, teacher, dict.fromkeys(("dear", "twin"), Cost(1, 100)), batch)[-1]
        calls = 100 * sum(best.shares) if batch == 1 else 2
        assert best.cost == pytest.approx(sum(best.shares) + calls)


def test_partial_charts_alone_make_a_cascade(tmp_path):
    sites = {f"site{n}": (tuple(THIN[(2 * n + k) % 6] for k in range(4)), 3.0) for n in range(3)}
    society, test = society_of(tmp_path, pool(sites, 1500, 0)), pool(sites, 5000, 1)
    compress(society, costs=dict.fromkeys(sites, 1), budget=3)
    assert (
        accuracy(society.vote(test.logits, committee="fast"), test)
        > accuracy(society.vote(test.logits), test) - 0.02
    )


def test_a_stage_by_hand():
    evidence = pool({"filter": (HALVES, 1.0), "left": (THIN[:3], 1.0)}, 10, 0)
    product = (1.0, 0.0, 1.0, *NEUTRAL[3:])
    rule = Cascade([Stage("filter", 0.0, product[:5]), Stage("left", 0.6, (0.0, *product[1:]))]).fit(evidence)
    said = {"filter": [[0.9, 0.1], [0.6, 0.4]], "left": [[0.5, 0.5, 0.0]] * 2}
    vote = rule.vote({name: torch.tensor(values).log() for name, values in said.items()})
    # The doubt among the left classes is 0.3 / 0.3 in the first row, and only 0.2 / 0.4 in the second.
    expected = [[0.45, 0.45, 0] + [0.1 / 3] * 3, [0.2] * 3 + [0.4 / 3] * 3]
    assert torch.allclose(vote.probabilities, torch.tensor(expected), atol=1e-6)
    assert len(rule.vote({name: torch.tensor(values)[:0] for name, values in said.items()})) == 0


def test_a_member_that_is_gone_is_noticed_even_if_its_name_returns(copy):
    evidence = pool(PEERS, 4000, 0)
    copy.remove(["cheap"])
    copy.add("cheap", evidence.logits["useless"], kind="logits", val=evidence.labels)
    with pytest.raises(LogifoldError, match=r"'fast' needs 'cheap'.*Compress"):
        copy.vote(evidence.logits, committee="fast")


def test_more_classes_are_noticed(copy):
    with copy._store.writing() as files:
        files.write_document(copy._store.header_path, {**copy._store.header, "classes": [*CLASSES, "g"]})
    with pytest.raises(LogifoldError, match="6 classes, and the society now has 7"):
        copy.fit(committee="fast")


def test_its_members_can_vote_by_another_rule_or_as_a_plain_committee(copy):
    assert copy.fit("refined", committee="fast").name == "refined"
    copy.save_committee("fast", copy.committees["fast"])
    assert copy.fit(committee="fast").name == "glued"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "either a batch"),
        ({"inputs": []}, "one batch"),
        ({"inputs": torch.zeros(2, 3)}, "no weights"),
        ({"inputs": torch.zeros(2, 3), "device": "abacus"}, "no device"),
        ({"costs": {"cheap": 1}}, "'dear'"),
        ({"costs": COSTS | {"twin": 0}}, "'twin'"),
        ({"costs": COSTS, "loss": 0.3}, "0.003 for 0.3 points"),
        ({"costs": COSTS, "loss": 0.01, "budget": 1}, "not both"),
        ({"costs": COSTS, "budget": float("nan")}, "positive"),
        ({"costs": COSTS, "batch": 0}, "`batch`"),
        ({"costs": COSTS, "name": ""}, "name"),
    ],
)
def test_bad_input_is_refused(compressed, arguments, message):
    with pytest.raises(LogifoldError, match=message):
        compress(compressed[0], **arguments)
