"""What `Society.add` does with each kind of thing that it is given."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.utils.data import DataLoader

from logifold.errors import LogifoldError, listing
from logifold.members.checking import with_proof
from logifold.members.describing import body_of, stand_in, unpacker, weights_for
from logifold.members.feed import Feed
from logifold.members.member import Head, Lineage, Member, Transform, check_name
from logifold.members.precision import Precision
from logifold.models import describe_transform
from logifold.models.building import own_copy
from logifold.models.calling import Call
from logifold.models.copying import bare_network
from logifold.models.finding import Finder, Found
from logifold.models.layout import Layout, Unpack
from logifold.models.pretrained import label_names
from logifold.models.state import Shell
from logifold.society.adding.checkpoints import add_checkpoints
from logifold.society.adding.estimator_traces import was_fitted_on
from logifold.society.adding.estimators import (
    estimator_labels,
    estimator_outputs,
    estimator_targets,
    is_estimator,
)
from logifold.society.adding.mapping import LabelMapping, with_mapping
from logifold.society.adding.saved_outputs import saved_answers
from logifold.society.adding.state_dicts import load_strictly, read_saved
from logifold.society.admitting import Answers, admit
from logifold.society.labelling import listed_targets
from logifold.society.membership import Membership
from logifold.society.premises import checking_rows, warn_of_training
from logifold.voting.outputs import check_kind
from logifold.voting.row_checks import warn_if_probabilities
from logifold.voting.scores import paired_interval
from logifold.voting.targets import NamedTargets, name_targets, resolve_targets


@dataclass
class Addition:
    """The arguments of `Society.add`, and two that only the command gives.

    Attributes:
        origin: Where the model came from: the library's ``model``, and its images' ``shape`` and ``size``.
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
        self.who = f"Chart {check_name(self.name)!r}"
        self.classes = self.society.classes
        self.mapping = self.targets if isinstance(self.targets, Mapping) else None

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
            member, answers = self._validate(source)
            return admit(self.society, member, answers, [weights_for(source, member.body)])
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
        return Member(self.name, self.name, name_targets(self.classes, targets), Head(kind), lineage=lineage)

    @cached_property
    def _feed(self) -> Feed:
        return Feed.of_validation(self.val, self.who)

    def _find(self, module: nn.Module, width: int | None) -> Found:
        """A `transform` takes the place of whatever a module's hooks and step do to its inputs."""
        batch = self._feed.first()
        unpack = self.unpack or getattr(module, "_chart_unpack", None)
        if self.transform is None:
            found = Finder(module, batch, self.who, width, unpack, kind=self.kind).find()
        else:
            found = Found(Call(Layout.of(batch, unpack)), self.kind or "logits")
        self._feed.unpack = unpacker(found.call.layout, unpack)
        return found

    def _validate(self, model: nn.Module) -> tuple[Member, Answers]:
        """Run a model on the validation set, on its own device."""
        listed = listed_targets(model, self.classes)
        member = self._member("logits", listed)
        feed = self._feed
        with stand_in(model, Precision.of(model)) as twin:
            found = self._find(twin, None if self.mapping else len(member.targets))
            network = bare_network(twin, found.is_whole)
            steps = [] if self.transform is None else describe_transform(self.transform)
            body = replace(
                body_of(model, self.name, found, feed),
                steps=[{"name": "custom", "run": self.name}] if steps is None else steps,
                shape=self.origin.get("shape"),
                size=self.origin.get("size"),
            )
            member = replace(member, head=Head(found.kind))
            inputs = feed.first_inputs()
            if self.mapping is not None:
                # Before the whole pass, so that a misspelt label does not wait for it.
                outputs = body.run(network, inputs, self.transform)
                member = with_mapping(member, self.mapping, outputs, label_names(network, outputs.shape[-1]))
            outputs, labels = feed.answers(lambda inputs: body.run(network, inputs, self.transform), self.who)
            member = replace(member, bodies=[with_proof(body, found.kind, network, self.transform, inputs)])
        reader = self.society.label_reader(feed.loader)
        answers = self._answers(member, outputs, reader.known(labels, self.society.labels), feed.ids)
        if self.targets is None and listed is None and reader.order() != self.classes:
            member = self._in_order(member, answers, reader.order())
        return member, answers

    def _answers(self, member: Member, outputs: Tensor, labels: Tensor, ids: list[str] | None) -> Answers:
        if member.kind == "logits" and member.head.merge is not None:
            warn_if_probabilities(member.name, outputs)
        return Answers(member.logits(outputs), labels, ids)

    def _in_order(self, member: Member, answers: Answers, order: list[Any]) -> Member:
        """The member with its outputs in the data set's ``order`` or the society's, as its answers show."""
        said = answers.logits.argmax(1)
        positions = [self.classes.index(name) for name in order]
        other = torch.tensor(positions + [-1] * len(self.classes))[said]
        _, low, high = paired_interval(other == answers.labels, said == answers.labels, 0.999)
        if len(order) == len(self.classes) and low > 0:
            return replace(member, targets=[[name] for name in order])
        if high < 0:
            return member
        raise LogifoldError(
            f"{self.who}: the data set lists the classes as {listing(order)} and the society as "
            f"{listing(self.classes)}. Say with `targets` which the outputs follow."
        )

    def _weights(self, source: Path | Mapping[str, Any], network: Any) -> Member:
        is_maker = callable(network) and not isinstance(network, nn.Module)
        with torch.random.fork_rng(devices=[]):
            network = network() if is_maker else network
            if not isinstance(network, nn.Module):
                raise LogifoldError(f"{self.who}: `network` must be a module, or a function that makes one.")
            model = own_copy(bare_network(network, whole=True))
            if any(map(is_lazy, model.parameters())):
                # Only a batch tells the sizes of lazy layers.
                with torch.no_grad():
                    found = self._find(model.eval(), None)
                    body_of(model, self.name, found, self._feed).run(
                        model, self._feed.first_inputs(), self.transform
                    )
        if isinstance(source, Path) and source.is_dir():
            return add_checkpoints(self.society, self.name, source, model, lambda: self._validate(model))
        who = f"{self.who} ({source})" if isinstance(source, Path) else self.who
        saved = read_saved(source, who)
        load_strictly(Shell(bare_network(model)), saved.tensors, who)
        member, answers = self._validate(model)
        member = replace(member, epoch=saved.epoch, step=saved.step)
        return admit(self.society, member, answers, [weights_for(model, member.body)])

    def _estimator(self, estimator: Any) -> Member:
        labels = estimator_labels(estimator, self.who)
        own = estimator_targets(labels, self.society, self.val, self.who) if self.targets is None else None
        if (member := self._member("probs", own)).kind != "probs":
            raise LogifoldError(f"{self.who} is an estimator, which gives probabilities. Leave `kind` out.")
        feed, outputs, given = estimator_outputs(estimator, self.val, self.transform, self.unpack, self.who)
        member = with_mapping(member, self.mapping, outputs, [[label] for label in labels])
        truth = self.society.label_reader(feed.loader).known(given, self.society.labels)
        answers = self._answers(member, outputs, truth, feed.ids)
        if isinstance(self.val, tuple) and was_fitted_on(estimator, self.val[0]):
            warn_of_training(self.name, "was trained on the validation rows")
            answers = replace(answers, is_trained=True)
        return admit(self.society, member, answers)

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
        is_mapped = self.mapping is not None
        values, labels, ids = saved_answers(self.society, member, outputs, self.val, is_mapped, self.reading)
        member = with_mapping(member, self.mapping, values, [[name] for name in header])
        return admit(self.society, member, self._answers(member, values, labels, ids))
