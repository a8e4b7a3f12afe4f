"""A society: a folder of members that share one validation set."""

from collections.abc import Iterable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, cast

from torch import Tensor, distributed, nn

from logifold.errors import LogifoldError, listing
from logifold.files import local_path
from logifold.members.feed import Feed
from logifold.members.member import Member, Transform, check_name
from logifold.members.runner import Build, Maker, Runner
from logifold.models import extra_state
from logifold.models.layout import Unpack
from logifold.society.adding.addition import Addition
from logifold.society.adding.mapping import LabelMapping
from logifold.society.adding.saved_outputs import new_logits
from logifold.society.changes.class_changes import change_classes
from logifold.society.changes.extension import extend
from logifold.society.changes.learning import learn_classes
from logifold.society.changes.once import once
from logifold.society.changes.revalidation import correct_labels, restore_validation, revalidate
from logifold.society.checking import check_members, sentences
from logifold.society.fitted import fit_rule
from logifold.society.membership import Committee, Membership
from logifold.society.pruning import Pruning, prune, remove
from logifold.society.ranking import ranked
from logifold.society.run import Bystander, Run
from logifold.society.run_options import RunOptions
from logifold.society.summary import summary_html
from logifold.voting.evidence import mark_calibration
from logifold.voting.monitor import Monitor
from logifold.voting.rule import Rule, check_accuracy
from logifold.voting.rules import DEFAULT_RULE, make_rule
from logifold.voting.shift import FALSE_ALARMS, FEWEST_ROWS, Reference, withholds
from logifold.voting.targets import ClassName, NamedTargets, check_classes
from logifold.voting.vote import Reasons, Vote
from logifold.voting.wrong_labels import Suspects


class Society(Membership):
    """Creates the society at ``path``, or opens it.

    Args:
        path: Its folder.
        classes: The class names, all strings or all integers. They may be left out when opening.
        calibration: The share of validation rows that choose nothing, fixed at creation. By default it is
            half, and up to three quarters of a set of about 1,000 rows.
        seed: Draws those rows.
    """

    def __init__(
        self,
        path: str | PathLike[str],
        classes: Iterable[ClassName] | None = None,
        *,
        calibration: float | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__(local_path(path, "A society").absolute())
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
        member = addition.add(model_or_outputs, network)
        if transform is not None and member.weights is not None:
            self.functions[name] = transform
        return member

    def run(
        self,
        name: str,
        model: nn.Module,
        *,
        val: Any,
        train: Any = None,
        state: Mapping[str, Any] | None = None,
        epochs: int | None = None,
        **options: Any,
    ) -> Run:
        """Harvest a loop of your own. Use it in a ``with`` block, and call ``offer`` after each epoch.

        Under ``torch.distributed`` every process may do so, and the first stores for them all.

        Args:
            name: The run's name, and its key in ``build``.
            model: The module that you train.
            val: The validation loader.
            train: The training loader. It is checked for validation rows, and heads and batch norm need it.
            state: To resume a run, what its ``state_dict`` gave.
            epochs: How many you will offer, so that a run that cannot fit on the disk is refused at once.
            **options: The keywords of `Harvest`.
        """
        checked = RunOptions(name, **options)
        if epochs is not None and (not isinstance(epochs, int) or epochs < 0):
            raise LogifoldError(f"{checked.who}: `epochs` must be a count, not {epochs!r}.")
        if distributed.is_available() and distributed.is_initialized() and distributed.get_rank():
            return cast(Run, Bystander())
        feed = Feed.of_validation(val, checked.who, unshards=True)
        return Run(self, checked, model, feed, train, state=state, epochs=epochs)

    def vote(
        self,
        outputs: Mapping[str, Any],
        rule: str | Rule = DEFAULT_RULE,
        accuracy: float | None = None,
        committee: Committee = None,
    ) -> Vote:
        """Vote on each member's (rows, outputs) answers to new inputs, of the kind that it declared.

        With ``accuracy``, no row is accepted if the rows together show a shift that endangers it.
        """
        with self.snapshot():
            fitted = self.fit(rule, accuracy, committee)
            vote = fitted.vote(self._logits(outputs, fitted))
            if not withholds(fitted) or len(vote) < FEWEST_ROWS:
                return vote
            return Reference(fitted, self.evidence(list(fitted.atlas.charts))).guard(vote)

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

    def state_dict(self, member: str | None = None, fold: int | None = None) -> dict[str, Any]:
        """A member's weights, which the module that was harvested or added loads with no logifold.

        Args:
            member: A member, or a run or committee whose best single network is meant. By default the best
                of all.
            fold: Which fold's model, for a member that is the mean of several.
        """
        chosen = self.best_network(member)
        if (fold is not None or chosen.n_folds) and fold not in range(chosen.n_folds):
            remedy = (
                f"Give `fold`, from 0 to {chosen.n_folds - 1}." if chosen.n_folds else "Leave `fold` out."
            )
            raise LogifoldError(f"{chosen.name!r} is made of {chosen.n_folds or 'no'} folds. {remedy}")
        # Equal tensors are stored once, and must not share memory in the caller's hands.
        weights = self.weights(chosen if fold is None else chosen.fold(fold))
        return {key: extra_state.unpack(tensor) for key, tensor in weights.items()}

    def best_network(self, among: Committee = None) -> Member:
        """The single network with the least loss outside the calibration rows, or the member named."""
        members = self.members
        if isinstance(among, str) and among in members and members[among].weights is not None:
            return members[among]
        return ranked(self, (members[name] for name in self.select(among)))[0]

    def likely_wrong_labels(self, committee: Committee = None) -> list[dict[str, Any]]:
        """Every validation row, the likeliest to be wrongly labelled first, by votes not fitted on it.

        Each has its ``row``, ``id``, ``label``, the ``likelier`` class, and the probabilities of both.
        """
        evidence = self.evidence(committee)
        return Suspects.of(evidence).table(
            evidence.atlas.classes, getattr(self.validation, "sample_ids", None)
        )

    def monitor(
        self,
        rule: str | Rule = DEFAULT_RULE,
        accuracy: float | None = None,
        committee: Committee = None,
        *,
        window: int = 500,
        rate: float = FALSE_ALARMS,
    ) -> Monitor:
        """A shift alarm for the votes that these arguments give. Call its ``update`` with each `Vote`.

        Args:
            window: How many rows are tested together.
            rate: The chance of ever raising a false alarm.
        """
        with self.snapshot():
            fitted = self.fit(rule, accuracy, committee)
            return Monitor(fitted, self.evidence(list(fitted.atlas.charts)), window, rate)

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
        if active and (
            pruned := [name for name, m in self.members.items() if m.is_pruned and name in chosen]
        ):
            raise LogifoldError(f"{listing(pruned)} cannot vote again, since their weights were pruned.")
        with self._store.editing("committees") as note:
            inactive = set(note.get("inactive", []))
            note["inactive"] = sorted(inactive - chosen if active else inactive | chosen)

    def remove(self, members: Sequence[str]) -> None:
        """Delete members or runs for good, with the tensors that no other member uses."""
        once(self, ["remove", members], lambda: remove(self, members))

    def prune(self, dry_run: bool = False) -> Pruning:
        """Free the weights that no vote or committee uses. Outputs and history stay, and so do the votes.

        The votes are the glued ones of the active members, with any goal, and with or without ``accuracy``.
        The best single network stays too. Runs that lack folds go, unless one of their folds is training.

        Args:
            dry_run: Only say what would go.
        """
        return prune(self, dry_run)

    def extend(
        self,
        classes: Iterable[ClassName],
        val: Any,
        build: Build | None = None,
        unpack: Unpack | None = None,
    ) -> None:
        """Add classes and their validation rows in one step, running every member on the new rows."""
        with self._store.turn():
            extend(self, classes, val, build, unpack)

    def learn_classes(
        self, examples: Any, val: Any, build: Build | None = None, unpack: Unpack | None = None
    ) -> list[Member]:
        """Give the heads new classes from a few examples each, with no training. Returns the new members.

        Args:
            examples: A loader of inputs whose labels are the names of their classes.
            val: A loader of the society's validation rows in their order, and then some of the new classes.
            build: The networks that the society cannot rebuild, as for `LogifoldModule`.
            unpack: Gives a batch's ``(inputs, labels)``.
        """
        with self._store.turn():
            return learn_classes(self, examples, val, build, unpack)

    def revalidate(
        self,
        val: Any,
        build: Build | None = None,
        unpack: Unpack | None = None,
        *,
        outputs: Mapping[str, Any] | None = None,
        join: bool = False,
        groups: Any = None,
    ) -> None:
        """Run the members on fresh labelled rows, on which votes are then fitted and certified.

        It happens whole or not at all, nothing is retrained, and `restore_validation` takes it back. Rows
        that the society has had before are recognised, and keep all that is known of them.

        Args:
            val: A loader of the rows. If no member has to be run, their labels or a file of those will do.
            build: The networks that the society cannot rebuild, as for `LogifoldModule`.
            unpack: Gives a batch's ``(inputs, labels)``.
            outputs: Per member that is not to be run, its (rows, outputs) answers or their file.
            join: Keep the present rows too.
            groups: Per row, its patient, site or the like.
        """
        with self._store.turn():
            revalidate(self, val, build, unpack, outputs=outputs or {}, join=join, groups=groups)

    def correct_labels(self, corrections: Mapping[int | str, ClassName]) -> None:
        """Give some validation rows their right labels. No member is run, and the stored outputs stay.

        Args:
            corrections: From a row's number or id, as `likely_wrong_labels` gives them, to its class.
        """
        with self._store.turn():
            correct_labels(self, corrections)

    def restore_validation(self) -> None:
        """Go back one validation set. Further calls go further back, and then round to the newest."""
        once(self, ["restore_validation"], lambda: restore_validation(self))

    def change_classes(self, changes: Mapping[ClassName, Any], labels: Any = None) -> None:
        """Rename, merge, split or retire classes, whole or not at all, and without retraining.

        Args:
            changes: Per class that changes: its new name, which two may share; a list of names, to split it;
                or ``None``, to retire it with its validation rows.
            labels: For a split, the new class of every validation row.
        """
        once(self, ["change_classes", changes], lambda: change_classes(self, changes, labels))

    def check(self, val: Any = None, build: Build | None = None, unpack: Unpack | None = None) -> list[str]:
        """Read every file, and return a sentence for each thing that is wrong.

        Args:
            val: The validation loader, or its data module. With it, every member that has weights is run on
                the first rows, and must give the outputs that it stored. One that does, and was being
                left out of the vote, is recorded as sound with this ``build``.
            build: The networks that the society cannot rebuild, as for `LogifoldModule`.
            unpack: Gives a batch's ``(inputs, labels)``.
        """
        if val is None and build is not None:
            raise LogifoldError("check: running the members needs their validation loader. Pass `val` too.")
        if damage := self.damage():
            return damage
        if val is None:
            known: dict[str, list[str]] = {}
            for member in self.members.values():
                if member.mismatch:
                    known.setdefault(member.mismatch, []).append(member.name)
            return sentences(known)
        return check_members(self, Runner(self, build, memory=0), val, unpack)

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
        logits = new_logits(self, rule.atlas.charts, outputs)
        if len(sizes := {len(values): name for name, values in logits.items()}) > 1:
            counts = ", ".join(f"{name!r} has {size:,}" for size, name in sizes.items())
            raise LogifoldError(f"Every member must answer the same rows, but {counts}.")
        rule.to(next(iter(logits.values())).device)
        return {name: values.to(rule.device) for name, values in logits.items()}
