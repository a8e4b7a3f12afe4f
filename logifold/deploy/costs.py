"""What each member takes on this machine."""

import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch

from logifold.files import fingerprint
from logifold.models.calling.batches import count_inputs, take_inputs
from logifold.society.inference.bodies import shared_bodies
from logifold.society.inference.loading import Networks
from logifold.society.member import Member
from logifold.voting.cascade.trials import Cost

#: Each job is timed this often, and the least time counts. The first round also warms up.
ROUNDS = 5


def measure_costs(networks: Networks, members: Mapping[str, Member], inputs: Any) -> dict[str, Cost]:
    """Time the members on a batch of raw inputs, in milliseconds. Each architecture is timed once."""
    bodies, n_rows = shared_bodies(networks, members, inputs), count_inputs(inputs)
    one = take_inputs(inputs, torch.arange(1))

    def call(member: Member) -> None:
        # Members of one architecture take turns in one module, so each call copies weights too.
        networks._shell(member).loaded.clear()
        networks.outputs(member, [one], keep=True)

    jobs: dict[tuple[str, str], Callable[[], Any]] = {}
    for name, member in members.items():
        key = _architecture(member)
        if (key, "row") not in jobs:
            jobs[key, "call"] = partial(call, member)
            jobs[key, "row"] = partial(networks.outputs, member, [inputs], True)
        if name in bodies and (key, "head") not in jobs:
            features = networks.features(member, bodies[name].head, [inputs], True)
            jobs[key, "head"] = partial(networks.head_outputs, member, bodies[name].head, features, True)
    # Taking turns spreads a busy moment of the machine over all the jobs.
    rounds = [{key: _milliseconds(job, networks.device) for key, job in jobs.items()} for _ in range(ROUNDS)]
    least = {key: min(times[key] for times in rounds) for key in jobs}

    def cost(name: str, key: str) -> Cost:
        whole = least[key, "row"] / n_rows
        if name not in bodies:
            return Cost(whole, least[key, "call"])
        return Cost(least[key, "head"] / n_rows, least[key, "call"], bodies[name].key, whole)

    return {name: cost(name, _architecture(member)) for name, member in members.items()}


def total_cost(costs: Mapping[str, Cost], batch: int) -> float:
    """What an input takes when all these members answer it, in calls of ``batch`` inputs."""
    bodies = {cost.body: cost.body_row for cost in costs.values()}
    return sum(cost.row + cost.call / batch for cost in costs.values()) + sum(bodies.values())


def _architecture(member: Member) -> str:
    return fingerprint([member.network, member.preprocessing])


def _milliseconds(job: Callable[[], Any], device: torch.device) -> float:
    def now() -> float:
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        return 1000 * time.perf_counter()

    start = now()
    job()
    return now() - start
