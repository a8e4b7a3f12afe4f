"""Rows for a person: the class `unclassified`."""

from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from logifold import Glued, LogifoldModule, Society
from logifold.deploy import compress, export
from logifold.deploy.runner import Committee
from logifold.report.evaluation import Evaluation
from logifold.report.methods import Methods
from logifold.voting.shift import Reference

BUILD = {"net": nn.Identity}


def rows(n_inside, n_outside, seed, mix=(1, 1, 1)):
    """Inputs that are their own logits, and labels. Those out of scope resemble no class."""
    generator = torch.Generator().manual_seed(seed)
    inside = torch.tensor(mix).float().multinomial(n_inside + 1, True, generator=generator)[1:]
    labels = torch.cat([inside, torch.full((n_outside,), 3)])
    return 4 * torch.eye(4)[labels, :3] + 1.2 * torch.randn(len(labels), 3, generator=generator), labels


def loader(*sizes):
    return DataLoader(TensorDataset(*rows(*sizes)), 256)


@pytest.fixture(scope="module")
def society(tmp_path_factory):
    society = Society(tmp_path_factory.mktemp("scope"), ["cat", "dog", "fox"])
    society.add("net", nn.Identity(), val=loader(1000, 0, 0))
    society.extend(["unclassified"], loader(0, 200, 1), BUILD)
    return Society(society.path)


def evaluation(society, *sizes, accuracy=0.97):
    inputs, labels = rows(*sizes)
    return Evaluation.of(Methods(society.evidence(), society.fit(accuracy=accuracy)), {"net": inputs}, labels)


def test_examples_alone_teach_a_class_that_is_never_accepted(society):
    inputs, labels = rows(1000, 1000, 2)
    vote = LogifoldModule(society, build=BUILD)(inputs)
    assert vote.accepted.equal(vote.prediction != 3)
    assert vote.accepted[labels == 3].float().mean() < 0.6 and vote.accepted[labels < 3].float().mean() > 0.9


def test_its_rows_do_not_count_in_the_promise(society):
    known = society.evidence()
    promise = Glued().fit(known, 0.97).promise
    assert promise.certified and promise.calibration_rows == 750
    assert "Of the 150 calibration rows that are 'unclassified'" in promise.message
    is_outside = known.calibration & (known.labels == 3)
    luring = known.logits["net"] + 9 * is_outside[:, None] * torch.eye(3)[0]
    lured = Glued().fit(replace(known, logits={"net": luring}), 0.97).promise
    assert lured.threshold == promise.threshold and "150 are accepted" in lured.message
    assert not evaluation(society, 1000, 3000, 2).promise()["disproved"]


@pytest.mark.parametrize("n_outside", [0, 1500])
def test_its_share_raises_no_alarm(society, n_outside):
    reference = Reference(rule := society.fit(accuracy=0.97), society.evidence())
    votes = (rule.vote({"net": rows(1000, n_outside, seed)[0]}) for seed in range(2, 12))
    assert sum(reference.compare(reference.totals(vote)).alarm for vote in votes) <= 1


def test_another_mix_of_the_other_classes_still_does(society):
    assert evaluation(society, 1000, 500, 2, (6, 1, 1)).shift.kind == "mix"


def test_a_cascade_and_its_export_honour_it(society, tmp_path):
    inputs = rows(200, 200, 2)[0]
    compress(society, costs={"net": 1.0}, loss=0.05)
    export(society, inputs[:8], tmp_path / "out", "fast", build=BUILD)
    answers = Committee(tmp_path / "out")(inputs)
    said = torch.as_tensor(answers["prediction"])
    assert (said == 3).sum() > 50 and torch.as_tensor(answers["accepted"]).equal(said != 3)
