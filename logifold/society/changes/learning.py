"""New classes with no training: the heads that hold class means take a few more."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from logifold.errors import LogifoldError, listing
from logifold.members.feed import Feed
from logifold.members.loaders import label_reader, own_classes
from logifold.members.member import Lineage, Member
from logifold.members.runner import Build, Runner
from logifold.models.heads import Means, class_means
from logifold.models.layout import Unpack
from logifold.society.admitting import Answers
from logifold.society.changes.extension import extend
from logifold.society.changes.fresh_rows import ordered_feed, ready_runner
from logifold.society.changes.replacing import Change
from logifold.society.heads import FEWEST_ROWS, joint_weights, temper
from logifold.society.membership import Membership
from logifold.society.series import Series
from logifold.voting.targets import ClassName


def learn_classes(
    society: Membership, examples: Any, val: Any, build: Build | None, unpack: Unpack | None
) -> list[Member]:
    """Everything is checked before the society changes. After a kill, the same call does the rest."""
    change = Change(society)
    heads = _latest_heads(society)
    split = society.unpacker(unpack)
    given = Feed(examples, split)
    names = _class_names(society, given)
    feed = ordered_feed(val, split)
    classes = list(dict.fromkeys([*society.classes, *names]))
    labels = label_reader(classes, feed.loader, society.class_history)(feed.labels())
    if not labels[: len(change.current.labels)].equal(change.current.labels):
        raise LogifoldError(
            "`val` must hold the society's validation rows in their order, and then rows of the new classes, "
            "since a head that knows more classes answers the old rows anew."
        )
    runner = ready_runner(change, build, heads)
    learnt = {name: _with_classes(society, runner, head, given, names, feed) for name, head in heads.items()}
    if classes != society.classes:
        extend(society, classes, feed.source or feed.loader, build, unpack)
    joined = []
    for name, result in learnt.items():
        if result is not None:
            joined += _admit(society, runner, heads[name], *result, feed)
    return joined


def _latest_heads(society: Membership) -> dict[str, Member]:
    """Per network, the active head of class means that joined last."""
    members = society.members
    heads = [
        members[name]
        for name in society.active
        if members[name].gives_distances and not members[name].n_folds
    ]
    latest = {(head.label, head.tag): head for head in heads if head.head.merge is None}
    if not latest:
        raise LogifoldError(
            "New classes are learnt by heads, and the society has none that can. Harvest with heads on "
            "and a held-out validation set, or call logifold.evolution.add_heads."
        )
    return {head.name: head for head in latest.values()}


def _class_names(society: Membership, examples: Feed) -> list[ClassName]:
    """Each example's class."""
    labels = [label for batch in examples.batches(seed=0) for label in examples.labels_of(batch)]
    listed = own_classes(getattr(examples.loader, "dataset", None))
    names = [listed[label] if listed and isinstance(label, int) else label for label in labels]
    kind = type(society.classes[0])
    if not names or not all(type(name) is kind for name in names):
        raise LogifoldError(
            f"Each example's label must be the name of its class, of type {kind.__name__}. Or give "
            "their data set a `classes` attribute."
        )
    if few := [name for name in dict.fromkeys(names) if names.count(name) < FEWEST_ROWS]:
        raise LogifoldError(f"A new class needs {FEWEST_ROWS} examples or more, which {listing(few)} lacks.")
    return names


def _with_classes(
    society: Membership, runner: Runner, head: Member, examples: Feed, names: list[ClassName], val: Feed
) -> tuple[list[list[ClassName]], Means, Tensor] | None:
    """A head's new targets and tensors, and the validation (rows, features), unless it knows them all."""
    known = {name for target in head.targets for name in target}
    new = [name for name in dict.fromkeys(names) if name not in known]
    if not new:
        return None
    whole: Any = runner.networks.load(head.body)
    body = replace(head.body, call=whole.call)

    @torch.no_grad()
    def embed(batches: Iterable[Any]) -> Tensor:
        with body.precision.applied(runner.device):
            runs = (partial(body.run, whole.network, inputs, runner.transform(head)) for inputs in batches)
            return torch.cat([whole.embedding.of(whole.network, run).cpu() for run in runs])

    rows = torch.tensor([name not in known for name in names])
    truth = torch.tensor([new.index(name) for name in names if name not in known])
    tensors = {key: tensor.cpu() for key, tensor in whole.head.state_dict().items()}
    old = Means.of(whole.embedding.widths, **tensors)
    features = old.normalised(embed(examples.kept_inputs())[rows])
    frame = {key: tensors[key] for key in ("origin", "centre", "scale")}
    reader = Means.with_means(
        old.widths, frame, torch.cat([old.means, class_means(features, truth)]), old.whitening
    )
    return [*head.targets, *([name] for name in new)], reader, embed(val.inputs())


def _admit(
    society: Membership,
    runner: Runner,
    old: Member,
    targets: list[list[ClassName]],
    reader: Means,
    features: Tensor,
    val: Feed,
) -> list[Member]:
    logits = temper(society, reader, targets, features)
    if logits is None or society.labels is None:
        return []
    settings = old.body.network
    inner = {
        key.removeprefix("network."): tensor
        for key, tensor in society.weights(old).items()
        if key.startswith("network.")
    }
    weights = joint_weights(inner, reader)
    sizes = {key: list(tensor.shape) for key, tensor in reader.state_dict().items()}
    member = replace(
        old.with_body(network=settings | {"sizes": sizes}),
        targets=targets,
        lineage=Lineage("learn", [old.name]),
    )
    answers = Answers(logits, society.labels, is_trained=society.was_trained([society.members[old.name]]))
    joined = Series.of(society, old).offer(
        runner.proved(member, val.first_inputs(), weights), answers, [weights]
    )
    return [joined] if joined else []
