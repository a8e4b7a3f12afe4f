"""Fitted rules, saved with the society until its members change."""

import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import is_dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor, nn

from logifold.errors import LogifoldError, listing
from logifold.files import fingerprint, stamp, tensor_digest
from logifold.society.cascades import require_members, stored_cascade
from logifold.society.membership import Committee, Membership
from logifold.voting.evidence import Evidence
from logifold.voting.glued import Glued
from logifold.voting.row_checks import warn_of_rows
from logifold.voting.rule import Rule, is_built_in
from logifold.voting.rules import make_rule

SAVED_FITS = 16
_SAVED = "-".join(["[0-9a-f]" * 32] * 2) + ".safetensors"


def fit_rule(
    society: Membership,
    rule: Rule,
    accuracy: float | None,
    committee: Committee,
    able: Sequence[str] | None = None,
) -> Rule:
    """Fit the rule to a committee, or to those of it that are ``able`` to be run."""
    rule = make_rule(rule, society.metric)
    cascade = stored_cascade(society, committee, rule)
    is_promise = accuracy is not None or rule.goal.per_class
    selected = society.select(committee) if able is None else able
    fair = set(society.candidates(committee) if is_promise else selected)
    evidence = society.evidence([name for name in selected if name in fair] or selected)
    warn_of_rows(evidence)
    if cascade is not None:
        require_members(society, committee, list(evidence.atlas.charts))
        if evidence.trained and (leaky := sorted(evidence.trained - society.evidence().sound().trained)):
            raise LogifoldError(
                f"The compressed committee {committee!r} needs {listing(leaky)}, which learnt from the "
                "validation rows. Compress the society again."
            )
        return cascade.fit(evidence, accuracy)
    evidence = evidence.sound()
    if committee is None and type(rule) is Glued and (pools := pools_before_pruning(society)):
        # A chart with no weight still shapes the fit, so the pruned ones take part with their outputs.
        pool = pools[pool_name(is_promise, able is not None)]
        if set(evidence.atlas.charts) < set(pool):
            _fit_once(society, rule, accuracy, society.evidence(pool).sound())
            if set(rule.voters) <= set(evidence.atlas.charts):
                rule.narrow([name for name in evidence.atlas.charts if name in rule.atlas.charts])
                return rule
    return _fit_once(society, rule, accuracy, evidence)


def pool_name(is_promise: bool, is_run: bool) -> str:
    """A vote's charts depend on whether it promises, and on whether it runs them or is given outputs."""
    return f"{'promise' if is_promise else 'plain'}, {'run' if is_run else 'given'}"


def pools_before_pruning(society: Membership) -> dict[str, list[str]]:
    """The charts of each vote at the latest pruning, if the voters and the rows are still those it left."""
    pruning = society.read_note("committees").get("pruning")
    return pruning["pools"] if pruning and pruning["state"] == voting_state(society, society.active) else {}


def voting_state(society: Membership, names: Sequence[str]) -> str:
    """A digest of these members' outputs, and of the rows that they answer."""
    validation = society.validation
    assert validation is not None
    members = society.members
    outputs = {name: members[name].outputs.get(validation.key) for name in names}
    return fingerprint([outputs, tensor_digest(validation.labels), tensor_digest(validation.calibration)])


def saved_fits(society: Membership) -> list[Path]:
    """Their files, the newest first."""
    stamps = {path: found for path in (society.path / "rules").glob(_SAVED) if (found := stamp(path))}
    return sorted(stamps, key=lambda path: -stamps[path][2])


def _fit_once(society: Membership, rule: Rule, accuracy: float | None, evidence: Evidence) -> Rule:
    """Fit the rule, unless the society holds this very fit. A saved fit is only ever a shortcut."""
    store = society._store
    members = [member for member in society.members.values() if member.name in evidence.atlas.charts]
    # An inherited signature says nothing of what a subclass has changed.
    if "signature" not in vars(kind := type(rule)) or rule.signature() is None:
        return rule.fit(evidence, accuracy)
    voters = [[member.name, member.targets, store.logits_reference(member)] for member in members]
    header = {key: value for key, value in store.header.items() if key != "notes"}
    maker = [kind.__module__, kind.__qualname__, rule.signature()]
    key = fingerprint([*maker, accuracy, header, voters, sorted(evidence.trained)])
    folder = store.path / "rules"
    for path in folder.glob(f"{key}-*.safetensors"):
        with suppress(OSError, SafetensorError):
            buffers = load(path.read_bytes())
            if path.stem == f"{key}-{_checksum(buffers)}":
                return rule.restore(evidence.atlas, accuracy, buffers)
    blank = None if is_built_in(kind) else deepcopy(rule)
    rule.fit(evidence, accuracy)
    state = (*rule.named_buffers(), *rule.named_parameters())
    buffers = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in state}
    if blank is not None and not _restores(blank, rule, buffers):
        return rule
    # A read-only, full or busy disk only means fitting again next time.
    with suppress(LogifoldError), store.turn(wait=False), store.writing() as files:
        for stale in saved_fits(society)[SAVED_FITS - 1 :]:
            stale.unlink()
        files.write(folder / f"{key}-{_checksum(buffers)}.safetensors", save(buffers))
    return rule


def _restores(blank: Rule, fitted: Rule, buffers: dict[str, Tensor]) -> bool:
    """Whether the tensors are the whole fit. What a rule learns into plain attributes is not among them."""
    with suppress(Exception), warnings.catch_warnings(action="ignore"):
        return _plain(blank.restore(fitted.atlas, fitted.accuracy, load(save(buffers)))) == _plain(fitted)
    return False


def _plain(value: Any) -> Any:
    """A state in a form that ``==`` can compare."""
    if isinstance(value, Tensor):
        return tensor_digest(value)
    if isinstance(value, nn.Module) or is_dataclass(value):
        return type(value), _plain(vars(value))
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    return list(map(_plain, value)) if isinstance(value, list | tuple) else value


def _checksum(buffers: dict) -> str:
    return fingerprint({name: tensor_digest(tensor) for name, tensor in buffers.items()})
