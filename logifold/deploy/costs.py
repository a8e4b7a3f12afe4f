"""What each member takes on this machine."""

import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch

from logifold.files import fingerprint
from logifold.members.chunk import Chunk, Voters
from logifold.members.member import Member
from logifold.models.batches import take_inputs
from logifold.voting.cascade.trials import Cost

#: Each job is timed this often, and the least time counts. The first round also warms up.
ROUNDS = 5


def measure_costs(voters: Voters, given: Any) -> dict[str, Cost]:
    """Time the members on a batch of raw inputs, in milliseconds. Each architecture is timed once."""
    runner = voters.runner
    chunk = Chunk(voters, [given])
    (inputs,) = chunk.batches
    one = take_inputs(inputs, torch.arange(1)) if chunk.by_rows else inputs

    jobs: dict[tuple[str, str], Callable[[], Any]] = {}
    for name, member in voters.members.items():
        key = _architecture(member)
        if (key, "row") not in jobs:
            jobs[key, "call"] = partial(runner.outputs, member, [one], True)
            jobs[key, "row"] = partial(runner.outputs, member, [inputs], True)
        share = chunk.shares.get(name)
        if share is not None and (key, str(share.layers)) not in jobs:
            features = chunk.features(name, [inputs])
            jobs[key, str(share.layers)] = partial(runner.outputs_from, member, share, features, True)
    # Taking turns spreads a busy moment of the machine over all the jobs.
    rounds = [{key: _milliseconds(job, runner.device) for key, job in jobs.items()} for _ in range(ROUNDS)]
    least = {key: min(times[key] for times in rounds) for key in jobs}

    def cost(name: str, key: str) -> Cost:
        whole = least[key, "row"] / chunk.n_rows
        share = chunk.shares.get(name)
        if share is None:
            return Cost(whole, least[key, "call"])
        return Cost(least[key, str(share.layers)] / chunk.n_rows, least[key, "call"], share.key, whole)

    return {name: cost(name, _architecture(member)) for name, member in voters.members.items()}


def total_cost(costs: Mapping[str, Cost], batch: int) -> float:
    """What an input takes when all these members answer it, in calls of ``batch`` inputs."""
    bodies = {cost.body: cost.body_row for cost in costs.values()}
    return sum(cost.row + cost.call / batch for cost in costs.values()) + sum(bodies.values())


def _architecture(member: Member) -> str:
    return fingerprint([member.body.network, member.body.steps, member.n_folds])


def _milliseconds(job: Callable[[], Any], device: torch.device) -> float:
    def now() -> float:
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        return 1000 * time.perf_counter()

    start = now()
    job()
    return now() - start
