"""How an export does beside the one that it replaces. Their rules vote on the stored outputs."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from logifold.deploy.runner import Committee
from logifold.errors import LogifoldError, listing
from logifold.report.gain import FEWEST_ROWS, MOST_ROWS
from logifold.report.words import count, figure, metric_words, percent
from logifold.society.cascades import weights_digest
from logifold.society.society import Society
from logifold.voting.evidence import Evidence
from logifold.voting.goal import Goal
from logifold.voting.rule import Rule
from logifold.voting.scores import paired_metric_interval


class _RuleAlone(Committee):
    """An export without its networks."""

    def _load_networks(self, folder: Path, device: str) -> None:
        pass


def standing(society: Society, rule: Rule, folder: Path) -> list[str]:
    """Sentences on a fitted rule and on any export in ``folder``. It warns if that one is clearly better."""
    evidence = _held_rows(society, list(rule.atlas.charts))
    labels = evidence.labels
    goal = rule.goal
    if rule.summary().get("operating_point"):
        # Plain accuracy would favour whichever vote finds least of the rare classes.
        goal = Goal("balanced_accuracy")

    def told(answers: dict[str, Tensor]) -> str:
        score = goal.sign * goal.judge(labels, read(answers), society.classes)
        words = f"{metric_words(goal.name)} {figure(goal.name, score)}"
        accepted = answers["accepted"]
        if accepted.all():
            return words
        words += f", and accepts {percent(float(accepted.float().mean()), 1)}"
        is_right = (answers["prediction"] == labels)[accepted]
        return words + (f" at {percent(float(is_right.float().mean()), 1)} right" if len(is_right) else "")

    def read(answers: dict[str, Tensor]) -> Tensor:
        return goal.read(answers["probabilities"], answers["prediction"])

    new = vars(rule.vote(evidence.logits))
    sentences = [f"On {count(len(labels), 'validation row')} it has {told(new)}."]
    if not (folder / "committee.json").exists():
        return sentences
    try:
        old = _earlier_answers(society, folder)
    except Exception as error:  # A runtime may refuse a graph with an error of any type.
        cause = error if isinstance(error, LogifoldError) else "this version cannot read it"
        return [*sentences, f"The export that it replaces cannot be compared, since {cause}."]
    gain, least, most = paired_metric_interval(goal, labels, read(new), read(old), society.classes)
    verdict = f"The {'gain' if gain > 0 else 'loss'} is {'within' if least <= 0 <= most else 'beyond'} noise."
    comparison = f"The export that it replaces has {told(old)}. {verdict if gain else 'They score the same.'}"
    if most < 0:
        warnings.warn(f"The new export in {folder} is worse. {sentences[0]} {comparison}", stacklevel=3)
    return [*sentences, comparison]


def _held_rows(society: Society, names: list[str]) -> Evidence:
    """The calibration rows, which chose no member, unless they are too few."""
    evidence = society.evidence(names)
    has_enough = evidence.calibration.sum() >= FEWEST_ROWS
    return (evidence.rows(evidence.calibration) if has_enough else evidence).at_most(MOST_ROWS)


def _earlier_answers(society: Society, folder: Path) -> dict[str, Tensor]:
    committee = _RuleAlone(folder)
    if committee.classes != society.classes:
        raise LogifoldError("it has other classes")
    members = society.members
    digests = {stage["member"]: stage["digest"] for stage in committee.plan["stages"]}
    gone = [name for name in digests if name not in members or weights_digest(members[name]) != digests[name]]
    if gone:
        raise LogifoldError(f"the society no longer has {listing(gone, 3)}")
    evidence = _held_rows(society, list(digests))
    if evidence.trained:
        raise LogifoldError(f"{listing(sorted(evidence.trained), 3)} learnt from these rows")

    def ask(stage: dict[str, Any], rows: np.ndarray) -> np.ndarray:
        return evidence.logits[stage["member"]].float().numpy()[rows]

    answers = committee.vote(ask, len(evidence.labels))
    return {field: torch.tensor(answers[field]) for field in ("probabilities", "prediction", "accepted")}
