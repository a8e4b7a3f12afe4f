"""Reading a member's record. All that formats 1 and 2 need is here."""

from collections.abc import Callable, Mapping
from typing import Any

from logifold.errors import DamageError
from logifold.society.member import Lineage, Member, Probe

#: The batch that a run's hooks are taken to have seen, if its record does not say: inputs, then labels.
_USUAL_HOOKS = {"blanks": [[0], [1, "int64", []]], "before": 0}


def read_member(
    content: dict[str, Any], header: Mapping[str, Any], read_note: Callable[[str], dict[str, Any]]
) -> Member:
    """The member of a record in any format. ``read_note`` raises `DamageError` for a lost note."""
    if "trained_on" not in content:
        content = _upgraded(content, header, read_note)
    probes = [Probe(**probe) for probe in content.get("probes", [])]
    return Member(**{**content, "lineage": Lineage(**content["lineage"]), "probes": probes})


def _upgraded(
    content: dict[str, Any], header: Mapping[str, Any], read_note: Callable[[str], dict[str, Any]]
) -> dict[str, Any]:
    lineage, network = content["lineage"], content.get("network")
    # A record without `hardware` says nothing of batch hooks, though they shaped a harvest's outputs.
    if (
        lineage["operation"] == "harvest"
        and "hardware" not in lineage["settings"]
        and "run" in (network or {})
    ):
        network = {"hooks": _USUAL_HOOKS, **content["network"]}
    return {**content, "network": network, "trained_on": _trained_on(content, header, read_note)}


def _trained_on(
    content: dict[str, Any], header: Mapping[str, Any], read_note: Callable[[str], dict[str, Any]]
) -> list[str]:
    """A note named the runs that trained on validation rows, and each set listed those ``cleared`` on it."""
    run = content["run_id"] or content["run"]
    try:
        is_noted = run in read_note("trained")
    except DamageError:
        # The note named some run, and there is no telling which.
        is_noted = True
    sets = [{"key": header["validation"], "cleared": header.get("cleared", [])}, *header.get("replaced", [])]
    return [each["key"] for each in sets if is_noted and run not in each.get("cleared", [])]
