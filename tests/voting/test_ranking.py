from dataclasses import replace

import pytest
import torch

from logifold.voting.evidence import Evidence
from logifold.voting.goal import Goal
from logifold.voting.ranking import merits, rank
from logifold.voting.targets import Atlas

LABELS = torch.tensor([0, 0, 0, 0, 0, 0, 1, 2])
COMPLETE = ((0,), (1,), (2,))


def saying(answers, margins=3.0, n_targets=3):
    return torch.eye(n_targets)[answers] * torch.tensor(margins).reshape(-1, 1)


def evidence_of(logits, targets=None):
    atlas = Atlas(("cat", "dog", "fox"), dict.fromkeys(logits, COMPLETE) | (targets or {}))
    return Evidence(atlas, logits, LABELS, torch.zeros(8, dtype=torch.bool))


def test_a_class_that_a_chart_does_not_know_counts_only_against_its_score():
    logits = {"pair": saying([0, 0, 0, 0, 0, 0, 0, 1], n_targets=2), "all": saying([0] * 8)}
    evidence = evidence_of(logits, {"pair": ((1,), (2,))})
    assert merits(evidence, "score") == {"pair": 2 / 8, "all": 6 / 8}
    assert merits(evidence, "flat_score") == {"pair": 1.0, "all": 6 / 8}
    # Its loss is the lower, but it has fewer targets.
    assert merits(evidence, "loss")["pair"] > merits(evidence, "loss")["all"]
    assert rank(evidence, "loss") == ["all", "pair"]


def test_the_loss_tells_apart_charts_whose_scores_tie():
    answers = [1, 0, 0, 0, 0, 0, 1, 2]
    evidence = evidence_of({"sure": saying(answers), "doubting": saying(answers, [0.1] + [3.0] * 7)})
    assert rank(evidence, "score") == ["sure", "doubting"]
    assert rank(evidence, "loss") == ["doubting", "sure"]


@pytest.mark.parametrize("by", ["loss", "score", "flat_score"])
def test_the_goal_decides_how_much_rare_classes_count(by):
    evidence = evidence_of({"common": saying([0] * 8), "rare": saying([1, 2, 1, 0, 0, 0, 1, 2])})
    assert rank(evidence, by)[0] == "common"
    assert rank(evidence, by, Goal("balanced_accuracy"))[0] == "rare"


@pytest.mark.parametrize("by", ["loss", "score", "flat_score"])
def test_calibration_rows_have_a_say_only_on_request(by):
    early = saying([0, 0, 0, 1, 1, 1, 0, 0])
    late = saying([1, 0, 0, 0, 0, 0, 1, 2])
    evidence = replace(evidence_of({"late": late, "early": early}), calibration=torch.arange(8) >= 3)
    assert rank(evidence, by) == ["early", "late"]
    assert rank(evidence, by, all_rows=True) == ["late", "early"]
