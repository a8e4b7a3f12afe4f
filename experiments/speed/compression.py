"""A compressed society against all its members, its best member, and torchensemble. It works on a copy."""

import argparse
import shutil
import tempfile
import time
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from experiments.speed.peer import voting_classifier
from experiments.speed.timing import Record, ratio, spread
from logifold import Evidence, LogifoldModule, Society
from logifold.cli.config import RunSettings
from logifold.cli.data_record import settings_with_data
from logifold.data.load import load_data
from logifold.deploy import compress
from logifold.members.chunk import Chunk, Voters
from logifold.members.runner import Runner
from logifold.voting.baselines import class_probabilities
from logifold.voting.ranking import rank
from logifold.voting.scores import paired_interval
from logifold.voting.targets import flat_target

BATCH = 64
CPU = torch.device("cpu")
#: From some images to their (rows,) predictions.
Method = Callable[[Tensor], Tensor]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("society", type=Path, help="made by `logifold run`")
    parser.add_argument("data", nargs="*", help="settings of its data, as for `logifold evaluate`")
    parser.add_argument("--loss", type=float, help="as for `logifold compress`")
    parser.add_argument("--budget", type=float, help="in place of --loss, as for `logifold compress`")
    parser.add_argument("--test-rows", type=int, default=10_000, help="drawn at random to measure accuracy")
    parser.add_argument("--rows", type=int, default=1024, help="timed in each round")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--routed", action="store_true", help="also time a filter followed by one specialist")
    parser.add_argument("--peers", type=Path, default=".venv-peers", help="where torchensemble is installed")


@torch.no_grad()
def measure(settings: argparse.Namespace) -> Record:
    data = load_data(settings_with_data(RunSettings, Society(settings.society), settings.data).data)
    order = torch.randperm(len(data.test), generator=torch.Generator().manual_seed(0))
    test = data.test.select(order[: settings.test_rows])
    with tempfile.TemporaryDirectory() as folder:
        society = Society(shutil.copytree(settings.society, Path(folder, "society")))
        start = time.process_time()
        goal = {"loss": settings.loss, "budget": settings.budget}
        result = compress(society, data.val.images[:BATCH] / 255, batch=settings.rows, **goal)
        record: Record = {
            "goal": goal,
            "members": result.n_members,
            "compress_cpu_seconds": round(time.process_time() - start, 1),
            "stages": {name: round(share, 3) for name, share in result.chosen.members.items()},
            "expected_loss_points": round(100 * result.chosen.loss, 2),
            "expected_speed_up": round(result.milliseconds / result.chosen.milliseconds, 1),
            "best_member": (best := rank(society.evidence(), "score", all_rows=True)[0]),
        }
        methods = _methods(society, best, test.images[:2] / 255, settings)
        timed, seen = _time(methods, test.images / 255, settings.rows, settings.rounds)
        n_timed = settings.rows * settings.rounds
        # Members without weight change no answer, so the rows that were not timed skip them.
        rest = test.images[n_timed:] / 255
        right = {}
        for name in ("compressed", "weighted_members", "best_member", *["routed"] * settings.routed):
            right[name] = (
                torch.cat([*seen[name], *([methods[name](rest)] if len(rest) else [])]) == test.labels
            )
    lost, low, high = paired_interval(right["weighted_members"], right["compressed"])
    return record | {
        "test_rows": len(test),
        "accuracy": {name: _percent(each) for name, each in right.items()},
        "lost_points": {
            "mean": round(100 * lost, 2),
            "low": round(100 * low, 2),
            "high": round(100 * high, 2),
        },
        "timed_rows": n_timed,
        "timed_accuracy": {
            name: _percent(torch.cat(said) == test.labels[:n_timed]) for name, said in seen.items()
        },
        **timed,
    }


def _methods(society: Society, best: str, sample: Tensor, settings: argparse.Namespace) -> dict[str, Method]:
    """Every method runs the same modules, unfolded and uncompiled, on batches of the same size."""
    evidence, networks = society.evidence(), Runner(society)
    members = {name: society.members[name] for name in evidence.atlas.charts}
    rule = society.fit()
    voters = Voters(networks, members)
    peer = voting_classifier(networks, members.values(), settings.peers)
    network = cache(lambda name: networks.copy(members[name]))

    def everyone(images: Tensor) -> Tensor:
        return rule.vote(Chunk(voters, images.split(BATCH), keep=True).logits(CPU)).prediction

    def alone(name: str, images: Tensor) -> Tensor:
        logits = torch.cat([network(name)(batch) for batch in images.split(BATCH)])
        return class_probabilities(evidence.atlas, name, logits).argmax(1)

    def lazily(module: LogifoldModule, images: Tensor) -> Tensor:
        module._refresh(society.revision)
        return module._chunk(list(images.split(BATCH)), keep=True).vote(module._placed_rule()).prediction

    methods: dict[str, Method] = {
        "compressed": partial(lazily, LogifoldModule(society, committee="fast")),
        "best_member": partial(alone, best),
        "every_member": everyone,
        "weighted_members": partial(lazily, LogifoldModule(society)),
        "torchensemble": lambda images: torch.cat([peer(batch) for batch in images.split(BATCH)]).argmax(1),
    }
    return methods | ({"routed": _routed(evidence, alone)} if settings.routed else {})


def _routed(evidence: Evidence, alone: Callable[[str, Tensor], Tensor]) -> Method:
    """The most accurate filter, then the most accurate specialist of the target that it names."""
    atlas = evidence.atlas
    ranked = sorted(atlas.charts, key=evidence.accuracy, reverse=True)
    specialists = {flat_target(atlas.charts[name]): name for name in reversed(ranked)}
    router = next(
        name
        for name in ranked
        if atlas.is_full(name) and all(frozenset(target) in specialists for target in atlas.charts[name])
    )

    def predict(images: Tensor) -> Tensor:
        prediction = alone(router, images)
        for target, rows in [(target, prediction == target[0]) for target in atlas.charts[router]]:
            if rows.any():
                prediction[rows] = alone(specialists[frozenset(target)], images[rows])
        return prediction

    return predict


def _time(
    methods: dict[str, Method], images: Tensor, n_rows: int, rounds: int
) -> tuple[Record, dict[str, list[Tensor]]]:
    """Each round takes other rows, so the spread includes how hard they happen to be."""
    clocks = {"clock": time.perf_counter, "cpu": time.process_time}
    seconds: dict[str, Any] = {clock: {name: [] for name in methods} for clock in clocks}
    seen: dict[str, list[Tensor]] = {name: [] for name in methods}
    for name, method in methods.items():
        # Enough rows to load even the last stage of the cascade.
        method(images[-n_rows if name == "compressed" else -BATCH :])
    for rows in images[: n_rows * rounds].split(n_rows):
        for name, method in methods.items():
            starts = {clock: now() for clock, now in clocks.items()}
            seen[name].append(method(rows))
            for clock, now in clocks.items():
                seconds[clock][name].append(now() - starts[clock])
    record: Record = {}
    for clock, times in seconds.items():
        record[f"{clock}_ms_per_input"] = {
            name: spread([1000 * s / n_rows for s in times[name]]) for name in methods
        }
        record[f"{clock}_over_compressed"] = {
            name: ratio(times[name], times["compressed"]) for name in methods
        }
    return record, seen


def _percent(right: Tensor) -> float:
    return round(100 * float(right.double().mean()), 2)
