import pytest
import torch
from torch.nn import functional

from logifold import Society
from logifold.evolution import battle, fine_charts, story, undo_battle
from logifold.voting.domains import FuzzyDomain
from logifold.voting.order import Order
from logifold.voting.targets import owners
from tests.evolution.helpers import CLASSES

LABELS = torch.arange(400) % 4


def crowd(path, seed):
    """Charts of falling skill that share most of their noise, a partial one and a coarse one."""
    generator, society = torch.Generator().manual_seed(seed), Society(path, CLASSES)
    shared, truth = torch.randn(400, 4, generator=generator), functional.one_hot(LABELS)
    outputs = {
        f"chart-{n}": (3 - 0.3 * n) * truth + shared + 0.2 * torch.randn(400, 4, generator=generator)
        for n in range(6)
    }
    targets = {"pair": ["cat", "dog"], "coarse": ["cat", ["dog", "fox", "owl"]]}
    outputs |= {"pair": 3 * outputs["chart-5"][:, :2], "coarse": outputs["chart-5"][:, :2]}
    for name, logits in outputs.items():
        society.add(name, logits, targets.get(name), "logits", LABELS)
    return society, outputs


def covered(society, accuracy):
    evidence, masks = society.evidence(fine_charts(society)).for_choosing(), []
    for name, targets in evidence.atlas.charts.items():
        logits = evidence.logits[name]
        domain = FuzzyDomain.measure(logits, targets, evidence.labels, 4)
        cutoff = next(iter(domain.cutoffs[domain.accuracy >= accuracy]), 2)
        right = logits.argmax(1) == owners(targets, 4)[evidence.labels]
        masks.append(right & (logits.double().softmax(1).amax(1) > cutoff))
    return torch.stack(masks).any(0)


@pytest.mark.parametrize(("seed", "accuracy"), [(0, 0.0), (1, 0.95), (2, 0.99)])
def test_a_battle_loses_no_cover_and_can_be_undone(tmp_path, seed, accuracy):
    society, _ = crowd(tmp_path, seed)
    before = covered(society, accuracy)
    losers = battle(society, accuracy)
    assert losers and not {"chart-0", "pair", "coarse"} & set(losers)
    assert len(society) == 8 and set(society.active) == set(society.members) - set(losers)
    assert covered(society, accuracy).equal(before)
    assert battle(society, accuracy) == []
    assert undo_battle(society) == losers and len(society.active) == 8 and undo_battle(society) == []
    assert ["deactivated" in line for line in story(society)[-2:]] == [True, False]


def test_by_order_the_best_certain_chart_answers_alone(tmp_path):
    society, outputs = Society(tmp_path, CLASSES), {}
    # Each chart is sure and right on its own rows, and unsure and wrong on the rest.
    for name, own in (("second", range(200, 360)), ("first", range(240))):
        sure = torch.isin(torch.arange(400), torch.tensor(own))
        outputs[name] = torch.where(
            sure[:, None], 9.0 * functional.one_hot(LABELS), 0.1 * functional.one_hot(3 - LABELS)
        )
        society.add(name, outputs[name], kind="logits", val=LABELS)
    vote, reasons = society.vote(outputs, "order", 0.99), society.reasons(outputs, "order", 0.99)
    assert vote.accepted.equal(torch.arange(400) < 360) and vote.accepted.equal(vote.prediction == LABELS)
    speakers = [[said["chart"] for said in reasons.describe(row)] for row in (0, 220, 300, 399)]
    assert speakers == [["first"], ["first"], ["second"], ["first"]]

    asked = {}

    def ask(name, rows):
        asked[name] = len(rows)
        return outputs[name][rows]

    assert society.fit("order", 0.99).vote_lazily(ask, 400).prediction.equal(vote.prediction)
    assert asked == {"first": 400, "second": 160}
    by_level = society.vote(outputs, "order")
    assert by_level.accepted.all() and by_level.prediction.equal(vote.prediction)


def test_by_order_a_partial_chart_that_is_sure_abroad_does_not_take_over(tmp_path):
    society, outputs = crowd(tmp_path, 0)
    evidence = society.evidence(["chart-3", "pair", "coarse"])
    vote = Order().fit(evidence, 0.95).vote(outputs)
    assert (vote.prediction == LABELS)[vote.accepted].float().mean() >= 0.93
