"""Fitted rules, saved with the society until its members change."""

from contextlib import suppress
from typing import TYPE_CHECKING

from safetensors import SafetensorError
from safetensors.torch import load, save

from logifold.errors import LogifoldError
from logifold.society.cascades import require_members, stored_cascade
from logifold.society.files import fingerprint
from logifold.society.tensors import tensor_digest
from logifold.voting.chance import warn_of_rows
from logifold.voting.rule import Rule

if TYPE_CHECKING:
    from logifold.society.society import Committee, Society

SAVED_FITS = 16


def fit_rule(society: "Society", rule: Rule, accuracy: float | None, committee: "Committee") -> Rule:
    """Fit the rule, unless the society holds this very fit. A saved fit is only ever a shortcut."""
    cascade = stored_cascade(society, committee, rule)
    store, evidence = society._store, society.evidence(committee)
    warn_of_rows(evidence)
    if cascade is not None:
        require_members(cascade, committee, list(evidence.atlas.charts))
        return cascade.fit(evidence, accuracy)
    members = [member for member in society.members.values() if member.name in evidence.atlas.charts]
    if rule.signature() is None:
        return rule.fit(evidence, accuracy)
    voters = [[member.name, member.targets, store.logits_reference(member)] for member in members]
    key = fingerprint([rule.signature(), accuracy, store.header, voters, *sorted(evidence.trained)])
    folder = store.path / "rules"
    for path in folder.glob(f"{key}-*.safetensors"):
        with suppress(OSError, SafetensorError):
            buffers = load(path.read_bytes())
            if path.stem == f"{key}-{_checksum(buffers)}":
                return rule.restore(evidence.atlas, accuracy, buffers)
    buffers = {
        name: tensor.contiguous().clone() for name, tensor in rule.fit(evidence, accuracy).named_buffers()
    }
    # A read-only or full disk only means fitting again next time.
    with suppress(LogifoldError), store.writing() as files:
        by_age = sorted(folder.glob("*.safetensors"), key=lambda path: -path.stat().st_mtime_ns)
        for stale in by_age[SAVED_FITS - 1 :]:
            stale.unlink()
        files.write(folder / f"{key}-{_checksum(buffers)}.safetensors", save(buffers))
    return rule


def _checksum(buffers: dict) -> str:
    return fingerprint({name: tensor_digest(tensor) for name, tensor in buffers.items()})
