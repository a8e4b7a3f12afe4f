"""One experiment's report: what `logifold run` reports, with stacking, intervals and the cost."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from experiments.outputs import CachedOutputs
from experiments.rules.peers import PEERS
from logifold import Evidence, Society
from logifold.cli.building import Run
from logifold.cli.trainers import make_trainer
from logifold.data.images import Images
from logifold.members.runner import Runner
from logifold.report.evaluation import Evaluation
from logifold.report.methods import Methods, fit_rivals
from logifold.voting.rules import make_rule
from logifold.voting.scores import accuracy_interval, paired_interval
from logifold.voting.targets import Atlas


def part_rows(images: Images) -> dict[str, Tensor]:
    """Per data set of a union, the (rows,) mask of its images."""
    sources = [sample.partition("/")[0] for sample in images.sample_ids]
    return {part: torch.tensor([own == part for own in sources]) for part in dict.fromkeys(sources)}


def member_logits(run: Run, society: Society, cache: Path) -> dict[str, Tensor]:
    """The (rows, targets) test logits of all who vote. Equal weights run once on each data set."""
    networks, members, test = Runner(society), society.members, run.data.test
    networks.to(make_trainer(run.settings.trainer).strategy.root_device)
    parts = [
        CachedOutputs(run.data.replace(test=test.select(rows)), cache) for rows in part_rows(test).values()
    ]
    return {
        name: torch.cat([part(networks, members[name]) for part in parts])
        for name in sum(society.committees.values(), society.active)
    }


def evaluate(run: Run, society: Society, logits: dict[str, Tensor]) -> Evaluation:
    """The active members' evaluation on the test rows."""
    rule = society.fit(run.settings.rule, run.settings.accuracy)
    methods = Methods(society.evidence(), rule, fit_rivals(rule, society.fit))
    observed = methods.observe({name: logits[name] for name in society.active})
    return Evaluation(methods, observed, run.data.test.labels)


def committee_answers(evidence: Evidence, logits: dict[str, Tensor], rule: str) -> Tensor:
    """A committee's (rows,) predictions among the classes that it knows, fitted on those classes' rows."""
    atlas = evidence.atlas
    known = torch.tensor(sorted({own for targets in atlas.charts.values() for t in targets for own in t}))
    place = {own: position for position, own in enumerate(known.tolist())}
    charts = {
        name: tuple(tuple(place[own] for own in target) for target in targets)
        for name, targets in atlas.charts.items()
    }
    home = evidence.rows(torch.isin(evidence.labels, known))
    narrow = Atlas(tuple(atlas.classes[own] for own in place), charts)
    labels = torch.searchsorted(known, home.labels)
    fitted = make_rule(rule).fit(Evidence(narrow, home.logits, labels, home.calibration), None)
    return known[fitted.vote({name: logits[name] for name in charts}).prediction]


def training_seconds(run: Run) -> float:
    """The time on the clock of all the training behind a society, wherever its charts were trained."""
    society = Society(run.settings.folder / "society")
    charts = sum(entry["seconds"] for entry in society.read_note("plans").values())
    evolutions = society.read_note("evolution")
    steps = sum(
        member.lineage.cost.get("seconds", 0)
        for name, member in society.members.items()
        if member.lineage.parents and name.partition("/")[0] not in (*evolutions, *run.included)
    )
    evolving = sum(journal["seconds"] for journal in evolutions.values())
    return charts + steps + evolving + sum(map(training_seconds, run.included.values()))


def full_report(
    run: Run, society: Society, evaluation: Evaluation, logits: dict[str, Tensor], hardware: str
) -> dict[str, Any]:
    """The contents of an experiment's ``report.json``."""
    labels, report, parts = run.data.test.labels, evaluation.report(), part_rows(run.data.test)

    def share(right: Tensor) -> float:
        return int(right.sum()) / len(right)

    def by_part(right: Tensor) -> dict[str, float]:
        return {part: share(right[rows]) for part, rows in parts.items()}

    stacked, _ = PEERS["stack_probs"](society.evidence(), logits)
    said = evaluation.predictions | {"stacking": stacked.argmax(1)}
    right = {method: said[method] == labels for method in (*report["accuracy"], "stacking")}
    committees = {}
    for name in society.committees:
        evidence = society.evidence(name)
        own = {rule: committee_answers(evidence, logits, rule) == labels for rule in ("glued", "refined")}
        committees[name] = {
            "n_charts": len(evidence.atlas.charts),
            "accuracy": {rule: share(mask) for rule, mask in own.items()},
            "glued_by_part": by_part(own["glued"]),
        }
    return report | {
        "accuracy": {method: share(mask) for method, mask in right.items()},
        "interval": {method: accuracy_interval(mask) for method, mask in right.items()},
        "glued_lead": {
            method: paired_interval(right["glued"], mask)
            for method, mask in right.items()
            if method != "glued"
        },
        "glued_by_part": by_part(right["glued"]),
        "committees": committees,
        "charts": society.active,
        "seed": run.settings.seed,
        "hardware": hardware,
        "training_seconds": round(training_seconds(run)),
        "config": asdict(run.settings),
    }
