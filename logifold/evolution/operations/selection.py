"""Choosing who votes, from stored outputs alone."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

from logifold.errors import listing
from logifold.evolution import engine
from logifold.evolution.registry import ACCURACY, WANTED_ACCURACY, Setting, register

if TYPE_CHECKING:
    from logifold.society.membership import Committee
    from logifold.society.society import Society


def battle(society: Society, accuracy: float = WANTED_ACCURACY, committee: Committee = None) -> list[str]:
    """Deactivate each fine chart whose cover the better charts of its flat target already have.

    A chart's cover is the validation inputs where it is certain and right at the wanted accuracy. Returns
    the losers, whom ``society.set_active(losers, True)`` or `undo_battle` brings back.
    """
    import torch

    from logifold.voting.domains import FuzzyDomain
    from logifold.voting.rule import check_accuracy
    from logifold.voting.targets import flat_target, is_fine, owners

    levels = torch.tensor([check_accuracy(accuracy)], dtype=torch.float64)
    active = set(society.active)
    evidence = society.evidence([name for name in society.select(committee) if name in active])
    evidence = evidence.sound().for_choosing()
    charts = evidence.atlas.charts
    labels = evidence.labels
    n_classes = len(society.classes)
    fine = [name for name, targets in charts.items() if is_fine(targets)]
    covered = dict[frozenset[int], torch.Tensor]()
    losers = []
    for name in sorted(fine, key=lambda name: (-evidence.accuracy(name), name)):
        logits = evidence.logits[name]
        targets = charts[name]
        flat = flat_target(charts[name])
        cutoff = FuzzyDomain.measure(logits, targets, labels, n_classes).at_levels(levels)[0][0]
        own = engine.certain_and_right(logits, owners(targets, n_classes)[labels], cutoff)
        if flat in covered and not (own & ~covered[flat]).any():
            losers.append(name)
        else:
            covered[flat] = own | covered.get(flat, own)
    if losers:
        with society.edit_note("committees") as note:
            note["inactive"] = sorted({*note.get("inactive", []), *losers})
            note.setdefault("battles", []).append(losers)
        society.record_event(f"A battle at accuracy {accuracy:g} deactivated {listing(losers)}.")
    return losers


def undo_battle(society: Society) -> list[str]:
    """Bring back the losers of the latest battle that is not undone yet, and return them."""
    members = [name for name, member in society.members.items() if not member.is_pruned]
    with society.edit_note("committees") as note:
        losers = [name for name in (note.get("battles") or [[]]).pop() if name in members]
        note["inactive"] = [name for name in note.get("inactive", []) if name not in losers]
    if losers:
        society.record_event(f"A battle was undone, and {listing(losers)} came back.")
    return losers


def fine_charts(society: Society, committee: Committee = None) -> list[str]:
    """The members whose every target is one class, to vote as a committee."""
    members = society.members
    return [name for name in society.select(committee) if all(len(t) == 1 for t in members[name].targets)]


@register("battle", settings={"accuracy": ACCURACY})
def _battle(society: Society, accuracy: float = WANTED_ACCURACY, members: Committee = None) -> str:
    losers = battle(society, accuracy, society.select(members))
    return f"The battle deactivated {listing(losers) or 'no chart'}.\n{_count(society)}"


@register("committee", settings={"fine": Setting(bool, "Put only fine charts in the committee.")})
def _committee(society: Society, name: str, members: Committee = None, fine: bool = False) -> str:
    society.save_committee(name, fine_charts(society, members) if fine else society.select(members))
    return _count(society)


@register("remove")
def _remove(society: Society, members: list[str]) -> str:
    society.remove(members)
    return _count(society)


def _set_active(active: bool, society: Society, members: list[str]) -> str:
    society.set_active(chosen := society.select(members), active)
    society.record_event(f"{listing(chosen)} became {'active' if active else 'inactive'}.")
    return _count(society)


register("activate")(partial(_set_active, True))
register("deactivate")(partial(_set_active, False))


def _count(society: Society) -> str:
    return f"{len(society.active)} of {len(society)} members are active."
