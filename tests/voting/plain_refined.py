"""The refined vote of docs/paper.md, one input at a time: slow, plain, and independent of the product.

Targets are lists of class positions. Input is assumed valid; refusing bad input is the product's job.
"""

from dataclasses import dataclass, field

import numpy as np


def sigmoid(z):
    return 1 / (1 + np.exp(-np.asarray(z, dtype=np.float64)))


WANTED = np.concatenate([[0.0], sigmoid(np.arange(10))])
CUTOFFS = np.concatenate([[0.0], sigmoid(np.arange(33) / 2)])
MIN_COVERAGE = 0.01
FIRST_PAGE = 50
MIN_WEIGHT = 1e-6


class Chart:
    def __init__(self, name, targets, val_probs, val_labels):
        self.name, self.targets = name, [list(t) for t in targets]
        self.classes = frozenset(c for t in targets for c in t)
        owner = {c: i for i, t in enumerate(targets) for c in t}
        inside = np.array([int(y) in owner for y in val_labels])
        truth = np.array([owner[int(y)] for y in val_labels[inside]])
        said, certainty = val_probs[inside].argmax(1), val_probs[inside].max(1).astype(np.float64)
        self.rows = []  # (cutoff, accuracy, precision per target with NaN where never predicted)
        for cutoff in CUTOFFS:
            sure = certainty > cutoff
            if cutoff > 0 and sure.sum() <= MIN_COVERAGE * len(val_labels):
                break
            right = said == truth
            groups = [sure & (said == t) for t in range(len(targets))]
            precision = np.array([right[g].mean() if g.any() else np.nan for g in groups])
            self.rows.append((cutoff, right[sure].mean(), precision))
        self.accuracy = self.rows[0][1]
        self.row_for = [self._first_row_reaching(a) for a in WANTED]

    def _first_row_reaching(self, wanted):
        fine = all(len(t) == 1 for t in self.targets)
        for row in self.rows:
            if (row[1] if fine else np.nanmin(row[2])) >= wanted:
                return row
        return None

    def ballot(self, probs, level):
        """(predicted target, weight, certain) for one input."""
        t, row = int(probs.argmax()), self.row_for[level]
        thin = len(self.targets[t]) == 1
        certain = thin and row is not None and float(probs[t]) > row[0] and not np.isnan(row[2][t])
        _, accuracy, precision = row if certain else self.rows[0]
        weight = accuracy if np.isnan(precision[t]) else precision[t]
        return self.targets[t], max(weight, MIN_WEIGHT), certain


@dataclass
class Node:
    classes: frozenset
    pages: list
    children: list = field(default_factory=list)


def target_tree(charts, classes):
    ranked = sorted(charts, key=lambda c: (-c.accuracy, c.name))
    here = [c for c in ranked if c.classes == classes]
    pages, start, stop = [], 0, FIRST_PAGE
    while start < len(here):
        pages.append(here[start:stop])
        start, stop = stop, 2 * stop
    below = list(dict.fromkeys(c.classes for c in ranked if c.classes < classes))
    largest = [s for s in below if not any(s < other for other in below)]
    return Node(classes, pages, [target_tree(charts, s) for s in largest])


def page_vote(page, answers, level, n_classes):
    ballots = [c.ballot(answers[c.name], level) for c in page]
    any_certain = any(b[2] for b in ballots)
    votes = np.zeros(n_classes)
    for target, weight, certain in ballots:
        if certain or not any_certain:
            votes[target] += weight / len(target)
    return votes, any_certain or level == 0


def best(votes):
    """The lowest class within rounding of the most votes."""
    return int(np.argmax(votes >= votes.max() - 1e-9))


def walk(node, answers, level, state, routed, steps):
    """Append (prediction, certain) for each step from `node` on; return the state after them."""
    votes, certain = before = state
    node_votes, node_certain = None, False
    for page in node.pages:
        if routed:
            v, c = page_vote(page, answers, level, len(votes))
            if node_votes is None or (c and not node_certain):
                node_votes, node_certain = v, c
            if node_certain or not before[1]:
                keep = np.isin(np.arange(len(votes)), list(node.classes))
                votes = before[0] * keep + node_votes
            certain = before[1] or node_certain
        steps.append((best(votes), certain))
    state = (votes, certain)
    for child in node.children:
        enters = routed and 2 * votes[list(child.classes)].sum() >= votes.sum() - 1e-9
        state = walk(child, answers, level, state, enters, steps)
        routed = routed and not enters
    return state


def refined_vote(charts, probs, n_classes):
    """Predictions and certainty, each shaped [input, step, level]."""
    root = target_tree(charts, frozenset(range(n_classes)))
    if not root.pages:
        raise ValueError("the refined vote needs a full chart")
    out = []
    for i in range(len(probs[charts[0].name])):
        answers = {c.name: probs[c.name][i] for c in charts}
        levels = []
        for level in range(len(WANTED)):
            levels.append([])
            walk(root, answers, level, (np.zeros(n_classes), False), True, levels[-1])
        out.append(levels)
    out = np.array(out).transpose(0, 2, 1, 3)
    return out[..., 0], out[..., 1].astype(bool)


def history(predictions, certain, labels):
    """Accuracy in the certain part, [step, level]; 0 where that part is empty."""
    right = (predictions == labels[:, None, None]) & certain
    return right.sum(0) / np.maximum(certain.sum(0), 1)


def by_history(predictions, certain, table):
    """The prediction of each input's best certain cell, and that cell's validation accuracy."""
    score = np.where(certain, table, -1.0).reshape(len(predictions), -1)
    cell, rows = score.argmax(1), np.arange(len(predictions))
    return predictions.reshape(len(predictions), -1)[rows, cell], score[rows, cell]
