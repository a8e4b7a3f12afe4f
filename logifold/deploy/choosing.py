"""Whose vote an export ships."""

from dataclasses import dataclass
from typing import Any

import torch

from logifold.deploy.compression import Aim, find_cascade
from logifold.errors import LogifoldError, listing
from logifold.members.runner import Build, Runner
from logifold.society.cascades import changed_since, compressed_committees, stored_cascade
from logifold.society.fitted import fit_rule
from logifold.society.membership import Committee
from logifold.society.society import Society
from logifold.voting.cascade.stage import Stage
from logifold.voting.glued.rule import Glued
from logifold.voting.row_checks import warn_of_rows
from logifold.voting.rule import Rule

#: Stands for no committee being named. No committee can have this name.
DEFAULT_COMMITTEE = ""
#: The committee that `compress` saves by default.
FAST = "fast"
#: The committee that holds the latest cascade that an export chose.
EXPORTED = "exported"


@dataclass
class Chooser:
    """Fits the vote to be exported. Its attributes are those that `export` takes."""

    society: Society
    rule: Rule
    accuracy: float | None
    runner: Runner
    inputs: Any
    build: Build | None
    device: torch.device

    def fit(self, committee: Committee, aim: Aim | None) -> tuple[Rule, list[Stage]]:
        """The fitted rule, and its stages if they were chosen here."""
        society = self.society
        if isinstance(committee, str) and committee == DEFAULT_COMMITTEE:
            committee = default_committee(society, aim is not None)
            if committee is None and aim is None and self.rule.compressed(()) is not None:
                # What was asked of an outdated cascade holds for its successor.
                aim = Aim(**_record(society, FAST).get("aim", {}))
        if aim is not None:
            return self._choose(committee, aim)
        is_cascade = committee in compressed_committees(society)
        able = None if is_cascade else self.runner.runnable(society.select(committee))
        return fit_rule(society, self.rule, self.accuracy, committee, able), []

    def _choose(self, committee: Committee, aim: Aim) -> tuple[Rule, list[Stage]]:
        society = self.society
        if EXPORTED in society.committees and not _record(society, EXPORTED).get("is_exported"):
            raise LogifoldError(
                f"`export` saves its choice as the committee {EXPORTED!r}, which would replace yours. Run "
                "`compress`, and name the committee to ship."
            )
        _, stages = find_cascade(
            society,
            self.inputs,
            EXPORTED,
            aim,
            self.rule,
            committee=committee,
            build=self.build,
            device=self.device,
            is_sparing=True,
        )
        cascade = self.rule.compressed(stages)
        assert cascade is not None
        evidence = society.evidence([stage.chart for stage in stages])
        warn_of_rows(evidence)
        return cascade.fit(evidence, self.accuracy), stages


def default_committee(society: Society, has_aim: bool) -> str | None:
    """``fast`` if it is up to date and nothing else is asked for, or else ``None``."""
    if has_aim or FAST not in society.committees or changed_since(society, FAST):
        return None
    try:
        stored_cascade(society, FAST, Glued())
    except LogifoldError:  # It has lost a member, or the classes have changed.
        return None
    return FAST


def require_committee(society: Society, committee: Committee) -> None:
    """Refuse a name that stands for nobody."""
    if isinstance(committee, str) and committee == DEFAULT_COMMITTEE:
        return
    try:
        society.select(committee)
    except LogifoldError as error:
        compressed = compressed_committees(society)
        known = f" It has {listing(compressed)}." if compressed else ""
        raise LogifoldError(
            f"The society has no committee {committee!r}.{known} Leave `committee` out to have one chosen. "
            "To export the whole vote, set it to None, or null in a command."
        ) from error


def _record(society: Society, name: str) -> dict[str, Any]:
    return society.read_note("committees").get("cascades", {}).get(name, {})
