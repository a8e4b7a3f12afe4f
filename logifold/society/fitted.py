"""Fitted rules, saved with the society until its members change."""

import warnings
from collections.abc import Mapping
from contextlib import suppress
from copy import deepcopy
from dataclasses import is_dataclass
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor, nn

from logifold.errors import LogifoldError, listing
from logifold.files import fingerprint, tensor_digest
from logifold.society.cascades import require_members, stored_cascade
from logifold.society.membership import Committee, Membership
from logifold.voting.row_checks import warn_of_rows
from logifold.voting.rule import Rule, is_built_in
from logifold.voting.rules import make_rule

SAVED_FITS = 16
_SAVED = "-".join(["[0-9a-f]" * 32] * 2) + ".safetensors"


def fit_rule(society: Membership, rule: Rule, accuracy: float | None, committee: Committee) -> Rule:
    """Fit the rule, unless the society holds this very fit. A saved fit is only ever a shortcut."""
    rule = make_rule(rule, society.metric)
    cascade = stored_cascade(society, committee, rule)
    store, evidence = society._store, society.evidence(committee)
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
    # A read-only or full disk only means fitting again next time.
    with suppress(LogifoldError), store.writing() as files:
        by_age = sorted(folder.glob(_SAVED), key=lambda path: -path.stat().st_mtime_ns)
        for stale in by_age[SAVED_FITS - 1 :]:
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
