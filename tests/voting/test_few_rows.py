"""A promise on about a thousand rows: the split, the ways out of a refusal, and an estimate in its place."""

import json
import re
from dataclasses import replace

import pytest
import torch
from rich.console import Console

from logifold import Glued, Society
from logifold.cli.settings import read_settings
from logifold.cli.vote_settings import RuleSettings
from logifold.report.evaluation import Evaluation
from logifold.report.methods import Methods
from logifold.report.terminal import print_evaluation
from logifold.voting.certificate import certify
from logifold.voting.evidence import count_marks, rows_for_marks
from tests.voting.mixes import EVEN, PETS, evidence, outputs

pytestmark = pytest.mark.filterwarnings("ignore:An accuracy of")


def draw(n_rows, seed):
    """Calibrated (rows,) confidences of a model that is 88% right, and which answers are right."""
    first, second = torch.rand(2, n_rows, generator=torch.Generator().manual_seed(seed))
    confidences = 1 - 0.005 - 0.46 * first**3
    return confidences, second < confidences


def test_more_rows_never_mean_fewer_of_either_kind():
    sizes = torch.arange(0, 6000, 50)
    marks = torch.tensor([count_marks(int(size)) for size in sizes])
    assert (marks.diff() > 0).all() and ((sizes - marks).diff() >= 0).all()
    assert [rows_for_marks(int(each)) for each in marks] == pytest.approx(sizes.tolist(), abs=3)


def test_a_society_keeps_the_share_that_it_was_made_with(tmp_path):
    logits, labels = outputs(1000, EVEN, 0)
    for share, marks in ((None, 750), (0.5, 500)):
        Society(tmp_path / str(share), PETS, calibration=share)
        society = Society(tmp_path / str(share), PETS)
        society.add("a", logits["a"], kind="logits", val=labels)
        promise = society.fit(accuracy=0.96).promise
        assert promise.calibration_rows == marks
        assert count_marks(promise.validation_rows_needed, share) == pytest.approx(
            promise.rows_needed, rel=0.1
        )


def test_the_rows_that_a_refusal_asks_for_hold_still_and_are_enough():
    reference = draw(250, 999)[0]

    def asked(n_rows):
        promises = (certify(*draw(n_rows, seed), reference, 0.98, offers=()) for seed in range(40))
        return torch.tensor([each.rows_needed or 10**6 for each in promises if not each.certified]).median()

    fewer, more = asked(450), asked(750)
    assert 0.75 < fewer / more < 1.33
    kept = sum(certify(*draw(int(more), seed), reference, 0.98, offers=()).certified for seed in range(100))
    assert 75 <= kept < 100


def test_a_refusal_lists_the_ways_out_and_each_offer_can_be_had():
    known = evidence(1000, EVEN, strength=1.0)
    rule = Glued().fit(known, 0.99)
    promise = rule.promise
    _, _, wanted, *offers = promise.message.splitlines()
    assert "accuracy=0.99" in wanted and f"about {promise.validation_rows_needed:,} in all" in wanted
    assert len(offers) == len(promise.offers) > 1
    for offer in promise.offers:
        assert Glued().fit(known, offer["accuracy"]).promise.coverage == offer["coverage"] > 0
    page = Evaluation.of(Methods(known, rule), *outputs(100, EVEN, 1, strength=1.0)).html()
    assert "rows<br>" in page


@pytest.mark.parametrize("per_class", [False, True])
def test_an_estimate_accepts_more_and_its_interval_holds_the_truth(per_class):
    known = evidence(1000, EVEN)
    new, labels = outputs(20_000, EVEN, 1)
    rule = Glued(confidence=None, per_class=per_class).fit(known, 0.95)
    vote = rule.vote(new)
    low, high = rule.summary()["estimated_threshold"]["interval"]
    assert low < (vote.prediction == labels)[vote.accepted].double().mean() < high < low + 0.06
    assert vote.accepted.sum() > Glued(per_class=per_class).fit(known, 0.95).vote(new).accepted.sum()
    assert Glued(None).restore(known.atlas, 0.95, rule.state_dict()).summary() == rule.summary()


@pytest.mark.filterwarnings("ignore:No threshold")
@pytest.mark.parametrize(("strength", "trained"), [(1.2, ()), (0.5, ()), (1.2, "ab")])
def test_no_output_calls_an_estimate_a_promise(strength, trained):
    known = replace(evidence(400, EVEN), trained=frozenset(trained))
    rule = read_settings(RuleSettings, ["confidence=null"]).make_rule().fit(known, 0.95)
    done = Evaluation.of(Methods(known, rule), *outputs(300, EVEN, 1, strength=strength))
    console = Console(record=True, width=500)
    print_evaluation(done, console)
    message = rule.summary()["estimated_threshold"]["message"]
    shown = [console.export_text(), re.sub(r"(?s)<style.*?</style>", "", done.html())]
    assert rule.promise is None and all(message.split("'")[0] in text for text in shown)
    assert not re.search("promis|certif", json.dumps([shown, done.report(), done.scalars()]), re.IGNORECASE)
