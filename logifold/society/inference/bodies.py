"""Members that differ only in their last linear layer, and so can compute the rest once."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from logifold.files import fingerprint
from logifold.models.calling.batches import count_inputs, take_inputs
from logifold.society.inference.loading import Networks
from logifold.society.member import Member
from logifold.society.storage.tensors import contents


@dataclass(frozen=True)
class Body:
    """A ``key`` that is equal for equal bodies, and the path of the layer that is the member's own."""

    key: str
    head: str


def shared_bodies(networks: Networks, members: Mapping[str, Member], inputs: Any) -> dict[str, Body]:
    """The body of each member that shares one with another. ``inputs`` is any batch of raw inputs."""
    heads: dict[str, str | None] = {}
    groups: dict[Body, list[str]] = defaultdict(list)
    for name, member in members.items():
        if (layout := _layout(member)) not in heads:
            layers = networks.module(member).named_modules()
            heads[layout] = [None, *(path for path, layer in layers if type(layer) is nn.Linear)][-1]
        if head := heads[layout]:
            groups[Body(_key(member, head), head)].append(name)
    sample = take_inputs(inputs, torch.arange(min(2, count_inputs(inputs))))
    direct: dict[str, bool] = {}
    bodies = {}
    for body, names in groups.items():
        for name in names if len(names) > 1 else ():
            if (layout := _layout(members[name])) not in direct:
                direct[layout] = networks.ends_in(members[name], body.head, sample)
            if direct[layout]:
                bodies[name] = body
    return bodies


def _layout(member: Member) -> str:
    return fingerprint([member.network, member.place])


def _key(member: Member, head: str) -> str:
    # Equal weights are not enough: the same tensors can serve layers that compute something else.
    settings = member.network or {}
    while settings.get("name") == "headed" and settings["head"] == head:
        settings = settings["parent"]
    weights = contents(member.weights or {})
    return fingerprint(
        [
            {key: value for key, value in settings.items() if key != "outputs"},
            [member.lineage.settings.get("precision", "32-true")],
            member.preprocessing,
            {key: digest for key, digest in weights.items() if not key.startswith(f"{head}.")},
        ]
    )
