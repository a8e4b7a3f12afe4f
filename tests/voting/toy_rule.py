"""A rule in one file, as a user would write it."""

import torch

from logifold import Rule, Vote


class Champion(Rule):
    """The complete chart that did best on validation answers alone."""

    name = "champion"

    def signature(self):
        return 1

    def learn(self, evidence):
        scores = [evidence.accuracy(chart) * self.atlas.is_complete(chart) for chart in self.atlas.charts]
        self.register_buffer("best", torch.tensor(scores).argmax())

    def forward(self, logits):
        probabilities = logits[list(self.atlas.charts)[self.best]].softmax(1)
        confidence, prediction = probabilities.max(1)
        return Vote(prediction, confidence, confidence >= 0, probabilities)

    def summary(self):
        return {"champion": list(self.atlas.charts)[self.best]}
