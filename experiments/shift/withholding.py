"""Which passes accept nothing: those whose promise is void should, and the others should not."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from experiments.recording import print_table
from experiments.shift.societies import Answered, outputs_of, ten_classes
from logifold import Evidence, Glued, Vote
from logifold.pools import read_pool
from logifold.voting.outputs import take_rows
from logifold.voting.shift import Reference
from logifold.voting.targets import Atlas

ROWS = 1000
DRAWS = 20
TEST_SPLIT_DRAWS = 400
ACCURACIES = (0.8, 0.9, 0.95, 0.98)
#: A pass is void if its accepted rows fall this far short of the promise.
SHORT = 0.03
#: The criterion was chosen on these cases, and only checked on the others.
CHOSEN_ON = ("withheld, fashion", "withheld, text", "six classes", "one specialist")
#: The positions of Fashion-MNIST's classes in the union.
FASHION = range(10, 20)


def references(evidence: Evidence) -> Iterator[Reference]:
    """One for each accuracy that can be promised."""
    for accuracy in ACCURACIES:
        rule = Glued().fit(evidence, accuracy)
        if rule.promise is not None and rule.promise.certified:
            yield Reference(rule, evidence)


def passes(reference: Reference, answered: Answered, draws: int) -> Iterator[tuple[Vote, Tensor]]:
    """Random draws of the rows: the vote before any withholding, and the (rows,) labels."""
    logits, labels = answered
    vote = reference.rule.vote(logits)
    generator = torch.Generator().manual_seed(0)
    for _ in range(draws):
        rows = torch.randperm(len(labels), generator=generator)[:ROWS]
        yield vote[rows], labels[rows]


def count(evidence: Evidence, cases: dict[str, Answered], draws: int) -> dict[str, dict[str, int]]:
    """Per case, how many passes there were of each sort, and how many of those were withheld."""
    keys = ("passes", "alarm", "withheld", "void", "void withheld", "held", "held withheld")
    counts = {name: dict.fromkeys(keys, 0) for name in cases}
    for reference in references(evidence):
        wanted = reference.rule.accuracy or 0.0
        for name, answered in cases.items():
            for vote, labels in passes(reference, answered, draws):
                shift = reference.compare(reference.totals(vote))
                # It is NaN if the threshold accepts no row, and the pass is then of neither sort.
                right = float((vote.prediction == labels)[vote.accepted].double().mean())
                is_void = right <= wanted - SHORT
                held = right >= wanted
                found = [True, shift.alarm, shift.withheld]
                found += [is_void, is_void and shift.withheld, held, held and shift.withheld]
                for key, value in zip(keys, found, strict=True):
                    counts[name][key] += value
    return counts


def changed_passes(name: str, images: Path, cache: Path) -> dict[str, Any]:
    """A society under each change of its inputs."""
    outputs = outputs_of(name, images, cache)
    return count(outputs.evidence, outputs.changed, DRAWS)


def fashion_of_union(pools: Path, charts: list[str]) -> tuple[Evidence, Answered]:
    """Some of the union's charts on Fashion-MNIST's rows and classes alone."""
    pool = read_pool(pools / "union_all.yaml")
    assert pool.test_labels is not None

    def restricted(logits: Any, labels: Tensor) -> tuple[Answered, Tensor]:
        rows = ((labels >= FASHION.start) & (labels < FASHION.stop)).nonzero()[:, 0]
        taken = take_rows(logits, rows)
        columns = {name: slice(None) if name == "fashion" else list(FASHION) for name in charts}
        return ({name: taken[name][:, columns[name]] for name in charts}, labels[rows] - FASHION.start), rows

    (logits, labels), rows = restricted(pool.evidence.logits, pool.evidence.labels)
    atlas = Atlas(tuple(FASHION), dict.fromkeys(charts, tuple((n,) for n in range(len(FASHION)))))
    evidence = replace(
        pool.evidence, atlas=atlas, logits=logits, labels=labels, calibration=pool.evidence.calibration[rows]
    )
    return evidence, restricted(pool.test, pool.test_labels)[0]


def test_split_draws(images: Path, cache: Path, pools: Path) -> dict[str, Any]:
    """Validation rows from Fashion-MNIST's training split, and draws from its test split."""
    outputs = outputs_of("fashion", images, cache)
    assert outputs.test_split is not None
    societies = {
        "six classes": (outputs.evidence, outputs.test_split),
        "one specialist": fashion_of_union(pools, ["fashion"]),
        "four charts": fashion_of_union(pools, ["fashion", "general0", "general1", "general2"]),
        "ten classes": ten_classes(images, cache),
    }
    return {
        name: count(evidence, {name: answered}, TEST_SPLIT_DRAWS)[name]
        for name, (evidence, answered) in societies.items()
    }


def print_figures(done: dict[str, Any]) -> None:
    """The counts of each society, and of each case of the test split."""
    draws = done.pop("withheld, test split")
    totals = {
        name: {key: sum(case[key] for case in cases.values()) for key in cases["none"]}
        for name, cases in done.items()
    }
    rows = [[name, name in CHOSEN_ON, *counts.values()] for name, counts in (totals | draws).items()]
    print_table(["case", "chosen on", *draws["six classes"]], rows)
