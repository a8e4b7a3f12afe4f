"""A rule of one's own answers the same the second time, however it holds what it has learned."""

import pytest
import torch
from torch import nn

from logifold import Glued, Rule, Vote
from tests.deploy.helpers import THIN, pool, society_of

EVIDENCE = pool({"one": (THIN, 2.0), "two": (THIN, 1.0)}, 300, 0)
LEARNED = []


class Tempered(Rule):
    """Divides one chart by a temperature, which it keeps in the way that it is told."""

    def __init__(self, way):
        super().__init__()
        self.way, self.layer, self.plain = way, nn.Linear(1, 1), {"heat": 1.0}
        self.heat, self.norm = nn.Parameter(torch.ones(())), nn.BatchNorm1d(1)
        nn.init.ones_(self.layer.weight), nn.init.ones_(self.layer.bias)

    def signature(self):
        return self.way

    @torch.no_grad()
    def learn(self, evidence):
        LEARNED.append(self.way)
        heat = float(evidence.logits["one"].std())
        if self.way == "attribute":
            self.plain["heat"] = heat
        elif self.way == "new module":
            self.later = nn.Linear(1, 1)
            self.later.bias.fill_(heat)
        else:
            self.state_dict()[self.way].fill_(heat)

    def forward(self, logits):
        heat = self.heat * self.layer.bias * self.norm.running_var * self.plain["heat"]
        probabilities = (logits["one"] / heat / getattr(self, "later", self.layer).bias).softmax(1)
        confidence, prediction = probabilities.max(1)
        return Vote(prediction, confidence, confidence > 0, probabilities)


@pytest.mark.parametrize(
    ("way", "fits"),
    [("heat", 1), ("layer.bias", 1), ("norm.running_var", 1), ("attribute", 2), ("new module", 2)],
)
def test_a_fit_is_saved_only_whole(tmp_path, way, fits):
    society = society_of(tmp_path, EVIDENCE)
    first, second = (society.vote(EVIDENCE.logits, Tempered(way)).probabilities for _ in range(2))
    assert torch.equal(first, second)
    assert not torch.allclose(first, EVIDENCE.logits["one"].softmax(1))
    assert LEARNED.count(way) == fits


def test_a_subclass_shares_no_fit_with_its_parent_or_its_other_settings(tmp_path):
    class Biased(Glued):
        def __init__(self, favourite):
            super().__init__()
            self.favourite = favourite

        def learn(self, evidence):
            super().learn(evidence)
            self.bias[self.favourite] += 1000

    class Signed(Biased):
        def signature(self):
            return super().signature()

    society = society_of(tmp_path, EVIDENCE)
    for rule in (Signed(2), Biased(0), Biased(1), Signed(2)):
        assert society.vote(EVIDENCE.logits, rule).prediction.unique().tolist() == [rule.favourite]
    assert len(society.vote(EVIDENCE.logits).prediction.unique()) == 6
