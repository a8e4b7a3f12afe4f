"""A society: a folder of members that share one validation set."""

from collections.abc import Iterable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from torch import Tensor

from logifold.errors import LogifoldError, listing
from logifold.models.calling.batches import Unpack
from logifold.society.admission.adding import Addition
from logifold.society.admission.extension import extend
from logifold.society.admission.joining import by_header
from logifold.society.admission.mapping import LabelMapping
from logifold.society.fitted import fit_rule
from logifold.society.inference.checking import check_members
from logifold.society.inference.loading import Build, Maker, Networks
from logifold.society.inference.running import Transform
from logifold.society.member import Member, check_name
from logifold.society.membership import Committee, Membership
from logifold.society.rows.premises import checking_rows
from logifold.society.storage.damage import find_damage
from logifold.society.summary import summary_html
from logifold.voting.evidence import CALIBRATION_SHARE, mark_calibration
from logifold.voting.rule import Rule, check_accuracy
from logifold.voting.rules import DEFAULT_RULE, make_rule
from logifold.voting.targets import (
    ClassName,
    NamedTargets,
    check_classes,
)
from logifold.voting.vote import Reasons, Vote


class Society(Membership):
    """Creates the society at ``path``, or opens it.

    Args:
        path: Its folder.
        classes: The class names, all strings or all integers. They may be left out when opening.
        calibration: The share of validation rows that choose nothing, fixed at creation.
        seed: Draws those rows.
    """

    def __init__(
        self,
        path: str | PathLike[str],
        classes: Iterable[ClassName] | None = None,
        *,
        calibration: float = CALIBRATION_SHARE,
        seed: int = 0,
    ) -> None:
        super().__init__(Path(path).expanduser().absolute())
        wanted = None if classes is None else list(check_classes(classes))
        if not self._store.header_path.exists():
            if wanted is not None:
                mark_calibration(0, calibration)
                self._store.create(wanted, calibration, seed)
            elif not (self.path / "members").exists():
                hint = f"Did you mean {Path(path) / 'society'}?" if (self.path / "society").is_dir() else ""
                raise LogifoldError(
                    f"There is no society at {path}. {hint or 'To create one, give its classes.'}"
                )
        # A script that names the first classes must keep running after more have been added.
        own = self.classes
        if wanted is not None and wanted not in (
            own,
            *(own[:n] for n in self._store.header.get("earlier", [])),
        ):
            raise LogifoldError(
                f"The society at {path} has the classes {listing(own)}, not {listing(wanted)}. "
                "Leave `classes` out to open it, or choose another folder."
            )

    def _repr_html_(self) -> str:
        with self.snapshot():
            return summary_html(self)

    def add(
        self,
        name: str,
        model_or_outputs: Any,
        targets: NamedTargets | LabelMapping | None = None,
        kind: str | None = None,
        val: Any = None,
        transform: Transform | None = None,
        *,
        unpack: Unpack | None = None,
        network: Maker | None = None,
    ) -> Member:
        """Add a trained model, its checkpoints, or a chart's saved validation outputs.

        Args:
            name: The member's name. Adding the same member again does nothing; a different one is refused.
            model_or_outputs: A module; a checkpoint, a state dict or a folder of checkpoints, for
                ``network``; an estimator; or (rows, outputs) answers on the validation set, or their file.
            targets: Per output, a class or a list of classes. The default is one output per class. Or a dict
                from each target to the model's outputs that stand for it, by position or by name.
            kind: ``logits``, ``probs`` or ``log-probs``. Saved outputs must say; a module gives logits
                unless it says otherwise.
            val: The validation loader for a model, or the validation labels for saved outputs. For an
                estimator it may be the pair ``(inputs, labels)``.
            transform: The model's own preprocessing, applied to each batch of raw inputs.
            unpack: Gives a batch's ``(inputs, labels)``.
            network: The module that saved weights belong to, or a function that makes it. It is not changed.

        Returns the member, or the latest of a folder's.
        """
        addition = Addition(
            self, name, targets=targets, kind=kind, val=val, transform=transform, unpack=unpack
        )
        with checking_rows(self._store, name, model_or_outputs, val):
            member = addition.add(model_or_outputs, network)
        if transform is not None and member.weights is not None:
            self._transforms[name] = transform
        return member

    def vote(
        self,
        outputs: Mapping[str, Any],
        rule: str | Rule = DEFAULT_RULE,
        accuracy: float | None = None,
        committee: Committee = None,
    ) -> Vote:
        """Vote on each member's (rows, outputs) answers to new inputs, of the kind that it declared."""
        with self.snapshot():
            fitted = self.fit(rule, accuracy, committee)
            return fitted.vote(self._logits(outputs, fitted))

    def reasons(
        self,
        outputs: Mapping[str, Any],
        rule: str | Rule = DEFAULT_RULE,
        accuracy: float | None = None,
        committee: Committee = None,
    ) -> Reasons:
        """Explain what `vote` answers for the same arguments."""
        with self.snapshot():
            fitted = self.fit(rule, accuracy, committee)
            return fitted.reasons(self._logits(outputs, fitted))

    def fit(
        self, rule: str | Rule = DEFAULT_RULE, accuracy: float | None = None, committee: Committee = None
    ) -> Rule:
        """The rule, fitted to the members as they are now."""
        with self.snapshot():
            return fit_rule(self, make_rule(rule), check_accuracy(accuracy), committee)

    def save_committee(self, name: str, members: Sequence[str]) -> None:
        """Name a list of members or runs, which can then vote on its own. Saving it again replaces it."""
        if not (chosen := self.select(members)):
            raise LogifoldError(f"The committee {name!r} needs at least one member.")
        with self._store.editing("committees") as note:
            note.setdefault("committees", {})[check_name(name, "committee")] = chosen
            note.get("cascades", {}).pop(name, None)
        self.record_event(f"The committee {name!r} was formed of {listing(chosen)}.")

    def set_active(self, members: Sequence[str], active: bool) -> None:
        """Let members or runs vote by default, or stop them. Nothing is deleted."""
        chosen = set(self.select(members))
        with self._store.editing("committees") as note:
            inactive = set(note.get("inactive", []))
            note["inactive"] = sorted(inactive - chosen if active else inactive | chosen)

    def remove(self, members: Sequence[str]) -> None:
        """Delete members or runs for good, with the tensors that no other member uses."""
        names, (whole, _) = [members] if isinstance(members, str) else list(members), self._store.scan()
        # A member whose record is damaged can no longer be selected, but must still be able to leave.
        lost = sorted(self._store.roster().intersection(names) - set(whole))
        chosen = self.select([name for name in names if name not in lost] if lost else members) + lost
        self._store.remove(chosen)
        with self._store.editing("committees") as note:
            for names in (note.get("inactive", []), *note.get("committees", {}).values()):
                names[:] = [name for name in names if name not in chosen]
        self.record_event(f"{listing(chosen)} left the society.")

    def extend(
        self,
        classes: Iterable[ClassName],
        val: Any,
        build: Build | None = None,
        unpack: Unpack | None = None,
    ) -> None:
        """Add classes and their validation rows in one step, running every member on the new rows."""
        extend(self, classes, val, build, unpack)

    def check(self, val: Any = None, build: Build | None = None, unpack: Unpack | None = None) -> list[str]:
        """Read every file, and return a sentence for each thing that is wrong.

        Args:
            val: The validation loader, or its data module. With it, every member that has weights is run on
                the first rows, and must give the outputs that it stored.
            build: The networks that the society cannot rebuild, as for `LogifoldModule`.
            unpack: Gives a batch's ``(inputs, labels)``.
        """
        if val is None and build is not None:
            raise LogifoldError("check: running the members needs their validation loader. Pass `val` too.")
        if (damage := find_damage(self.path)) or val is None:
            return damage
        return check_members(Networks(self, build, memory=0), self.members, val, unpack)

    def _logits(self, outputs: Mapping[str, Any], rule: Rule) -> dict[str, Tensor]:
        members = self.members
        if not isinstance(outputs, Mapping):
            raise LogifoldError("`outputs` must be a dict from each member's name to its outputs.")
        if unknown := [name for name in outputs if name not in members]:
            raise LogifoldError(f"The society has no member {listing(unknown)}. It has {listing(members)}.")
        if missing := [name for name in rule.atlas.charts if name not in outputs]:
            raise LogifoldError(
                f"There are no outputs for {listing(missing)}. Give them, or pass committee=list(outputs)."
            )
        logits = {
            name: members[name].logits(by_header(outputs[name], members[name])) for name in rule.atlas.charts
        }
        if len(sizes := {len(values): name for name, values in logits.items()}) > 1:
            counts = ", ".join(f"{name!r} has {size:,}" for size, name in sizes.items())
            raise LogifoldError(f"Every member must answer the same rows, but {counts}.")
        rule.to(next(iter(logits.values())).device)
        return {name: values.to(rule.device) for name, values in logits.items()}
