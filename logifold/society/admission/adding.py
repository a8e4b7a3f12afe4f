"""What `Society.add` does with each kind of thing that it is given."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader

from logifold.errors import LogifoldError, listing
from logifold.models.calling.batches import Unpack
from logifold.models.calling.copying import UncopyableError, bare_network, copy_network
from logifold.models.calling.state import Shell, weights_of
from logifold.society.admission.checkpoints import add_checkpoints
from logifold.society.admission.estimators import (
    estimator_answers,
    estimator_labels,
    estimator_targets,
    is_estimator,
)
from logifold.society.admission.joining import Answers, enrol, hooks_of, network_answers, network_settings
from logifold.society.admission.mapping import LabelMapping, with_mapping
from logifold.society.admission.saved_outputs import saved_answers
from logifold.society.admission.state_dicts import load_strictly, read_saved
from logifold.society.inference.running import Transform
from logifold.society.member import Lineage, Member, check_name
from logifold.society.membership import Membership
from logifold.society.rows.estimator_traces import was_fitted_on
from logifold.society.rows.premises import checking_rows, warn_of_training
from logifold.voting.outputs import check_kind
from logifold.voting.scores import paired_interval
from logifold.voting.targets import NamedTargets, name_targets, resolve_targets


@dataclass
class Addition:
    """The arguments of `Society.add`, and two that only the command gives.

    Attributes:
        origin: Plain data for the member's lineage.
        reading: The settings that settle how the files of ``outputs`` and of ``labels`` are read.
    """

    society: Membership
    name: str
    _: KW_ONLY
    targets: NamedTargets | LabelMapping | None
    kind: str | None
    val: Any
    transform: Transform | None = None
    unpack: Unpack | None = None
    origin: dict[str, Any] = field(default_factory=dict)
    reading: dict[str, dict[str, Any]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.who, self.classes = f"Chart {check_name(self.name)!r}", self.society.classes
        self.mapping = self.targets if isinstance(self.targets, Mapping) else None
        self.other_order = self.classes

    def add(self, source: Any, network: Any = None) -> Member:
        """Check and store whatever ``source`` is."""
        with checking_rows(self.society._store, self.name, self.val):
            return self._add(source, network)

    def _add(self, source: Any, network: Any) -> Member:
        is_path = isinstance(source, str | PathLike)
        if network is not None:
            if not is_path and not isinstance(source, Mapping):
                raise LogifoldError(
                    f"{self.who}: `network` goes with a checkpoint or a state dict, not with a "
                    f"{type(source).__name__}. Leave it out."
                )
            return self._weights(Path(source).expanduser() if is_path else source, network)
        if isinstance(source, nn.Module):
            member, module = self._with_hooks(self._network_member(source), source)
            weights = weights_of(module)
            return enrol(self.society, *self._validate(member, module), weights)
        if isinstance(source, Mapping) or (is_path and self._holds_weights(Path(source).expanduser())):
            raise LogifoldError(
                f"{self.who}{f' ({source})' if is_path else ''} is given as weights, which need their "
                "module. Pass it as `network`. For saved outputs, give an array or its file, and labels."
            )
        return self._estimator(source) if is_estimator(source) else self._outputs(source)

    def _holds_weights(self, path: Path) -> bool:
        return path.is_dir() or path.suffix == ".ckpt" or isinstance(self.val, DataLoader)

    def _member(self, kind: str | None, default: NamedTargets | None) -> Member:
        given: Any = self.targets if self.mapping is None else list(self.mapping)
        targets = resolve_targets(self.classes, default if given is None else given, self.name)
        kind = check_kind(kind if self.kind is None else self.kind, self.who)
        lineage = Lineage(settings=self.origin)
        return Member(self.name, self.name, name_targets(self.classes, targets), kind, lineage)

    def _network_member(self, network: nn.Module) -> Member:
        """Outputs follow the classes that the network itself lists, or else the society's."""
        if hasattr(network, "_charted_network"):
            return self._member("logits", network.targets)  # type: ignore[arg-type]
        labels = getattr(getattr(bare_network(network), "config", None), "id2label", None) or {}
        named = {str(name): name for name in self.classes}
        own = [named[str(labels[output])] for output in sorted(labels) if str(labels[output]) in named]
        if own and len(own) == len(labels):
            return self._member("logits", own)
        if self.targets is None:
            self.other_order = self.society.label_reader(self.val).order()
        return self._member("logits", None)

    def _in_order(self, member: Member, answers: Answers) -> Member:
        """The member with its outputs in the data set's order or the society's, as its answers show."""
        if self.other_order == self.classes:
            return member
        said = member.logits(answers.outputs).argmax(1)
        positions = [self.classes.index(name) for name in self.other_order]
        other = torch.tensor(positions + [-1] * len(self.classes))[said]
        _, low, high = paired_interval(other == answers.labels, said == answers.labels, 0.999)
        if len(self.other_order) == len(self.classes) and low > 0:
            return replace(member, targets=[[name] for name in self.other_order])
        if high < 0:
            return member
        raise LogifoldError(
            f"{self.who}: the data set lists the classes as {listing(self.other_order)} and the society as "
            f"{listing(self.classes)}. Say with `targets` which the outputs follow."
        )

    def _with_hooks(self, member: Member, module: nn.Module) -> tuple[Member, nn.Module]:
        """The network to store. A `transform` takes the place of its batch hooks."""
        if self.transform is None and (hooks := hooks_of(module, self.val, self.unpack)):
            return replace(member, network=network_settings(module, self.name, hooks)), bare_network(
                module, True
            )
        return member, bare_network(module)

    def _validate(self, member: Member, module: nn.Module) -> tuple[Member, Answers]:
        member, answers = network_answers(
            self.society, member, module, self.val, self.transform, self.unpack, self.mapping
        )
        return self._in_order(member, answers), answers

    def _weights(self, source: Path | Mapping[str, Any], network: Any) -> Member:
        is_maker = callable(network) and not isinstance(network, nn.Module)
        with torch.random.fork_rng(devices=[]):
            network = network() if is_maker else network
        if not isinstance(network, nn.Module):
            raise LogifoldError(f"{self.who}: `network` must be a module, or a function that makes one.")
        member, module = self._with_hooks(self._network_member(network), network)
        try:
            module = copy_network(module)
        except UncopyableError:
            if not is_maker:
                raise
        if isinstance(source, Path) and source.is_dir():
            return add_checkpoints(
                self.society, member, source, module, lambda one: self._validate(one, module)
            )
        who = f"{self.who} ({source})" if isinstance(source, Path) else self.who
        saved = read_saved(source, who)
        load_strictly(Shell(module), saved.tensors, who)
        member = replace(member, epoch=saved.epoch, step=saved.step)
        return enrol(self.society, *self._validate(member, module), weights_of(module))

    def _estimator(self, estimator: Any) -> Member:
        labels = estimator_labels(estimator, self.who)
        own = estimator_targets(labels, self.society, self.val, self.who) if self.targets is None else None
        if (member := self._member("probs", own)).kind != "probs":
            raise LogifoldError(f"{self.who} is an estimator, which gives probabilities. Leave `kind` out.")
        answers = estimator_answers(estimator, self.val, self.society, self.transform, self.unpack, self.who)
        member = with_mapping(member, self.mapping, answers.outputs, [[label] for label in labels])
        if isinstance(self.val, tuple) and was_fitted_on(estimator, self.val[0]):
            warn_of_training(self.name, "was trained on the validation rows")
            answers = replace(answers, is_trained=True)
        return enrol(self.society, member, answers)

    def _outputs(self, outputs: Any) -> Member:
        header = list(getattr(outputs, "columns", ()))
        is_named = len(header) > 1 and all(isinstance(name, str) and name in self.classes for name in header)
        member = self._member(None, header if is_named else None)
        if self.transform is not None:
            raise LogifoldError(f"{self.who} is given as saved outputs, which no `transform` can change.")
        if self.val is None or isinstance(self.val, DataLoader):
            raise LogifoldError(
                f"{self.who} is given as saved outputs, so `val` must be the validation labels."
            )
        answers = saved_answers(
            self.society, member, outputs, self.val, self.mapping is not None, self.reading
        )
        member = with_mapping(member, self.mapping, answers.outputs, [[name] for name in header])
        return enrol(self.society, member, answers)
