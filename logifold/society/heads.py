"""Fitting heads on a network's embeddings of the training rows, and letting them join as members."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from logifold.errors import LogifoldError
from logifold.files import tensor_digest
from logifold.members.checking import few_rows
from logifold.members.member import Head, Member, Weights
from logifold.models.calling import Call
from logifold.models.embedding import Embedding, find_embedding
from logifold.models.heads import Means, Neighbours, Reader, Ridge, frame_of
from logifold.society.candidates import Candidates, derive
from logifold.society.membership import Membership
from logifold.society.storage.tensors import contents
from logifold.voting.targets import ClassName, owners, resolve_targets

#: Heads are fitted on at most so many training rows, so their time and memory do not grow with the data.
MOST_ROWS = 16_000
#: A target with fewer rows is left out, since their mean would come close to giving one away.
FEWEST_ROWS = 3
#: The ridge's random features: at most so many, and none if it can afford fewer than the least.
MOST_UNITS, LEAST_UNITS = 4000, 250
#: The share of the network's arithmetic that those features may add.
UNITS_SHARE = 0.05
_SCALES = 2 ** torch.arange(-12, 8.5, 0.5)


def check_heads(heads: Any, who: str) -> None:
    """Refuse anything but what `Harvest` takes as ``heads``."""
    if not (isinstance(heads, bool) or heads == "neighbours"):
        raise LogifoldError(f"{who}: `heads` must be True, False or 'neighbours', not {heads!r}.")


def looks_trained(weights: Weights) -> bool:
    """Whether the largest matrices have more structure than their own entries have when shuffled."""
    matrices = [tensor for tensor in weights.values() if tensor.is_floating_point() and tensor.ndim > 1]
    generator = torch.Generator().manual_seed(0)
    ratios = []
    for tensor in sorted(matrices, key=Tensor.numel)[-3:]:
        matrix = tensor.detach().flatten(1)[:256, :1024].float().cpu()
        shuffled = matrix.flatten()[torch.randperm(matrix.numel(), generator=generator)].view_as(matrix)
        ratios.append(
            torch.linalg.matrix_norm(matrix, 2) / torch.linalg.matrix_norm(shuffled, 2).clamp(min=1e-12)
        )
    return bool(ratios) and bool(torch.stack(ratios).median() > 1.25)


def add_heads(
    candidates: Candidates, parent: Member, heads: bool | str = True, start: Weights | None = None
) -> list[Member]:
    """Fit heads on a member's embeddings, or on those of its network with the weights that it began with.

    ``start`` need hold only the tensors that may have changed. It joins only if it tells the classes apart.
    Nothing joins where there are no embeddings, or no training rows with a class each.
    """
    society = candidates.society
    stored = parent.body.weights
    changed = dict(start or {})
    weights = society.read_tensors({key: stored[key] for key in stored.keys() - changed.keys()}) | changed
    candidates.put(parent, [weights])
    trial = partial(candidates.run, parent, few_rows(parent.body, candidates.val.first_inputs()))
    embedding = find_embedding(candidates.network(parent), trial)
    if embedding is None or not _has_training_rows(candidates, parent):
        return []
    digests = contents(stored)
    in_body = (key for key in changed if not key.startswith(f"{embedding.last}."))
    if start is not None and all(tensor_digest(start[key]) == digests.get(key) for key in in_body):
        # The body was frozen, so the trained network's heads are these.
        return []
    features, labels = candidates.training_features(parent, embedding, MOST_ROWS)
    targets, rows, truth = _well_known(society, parent.targets, candidates.train_reader()(labels))
    if len(targets) < 2 or not features.isfinite().all():
        return []
    units = _affordable_units(trial, sum(embedding.widths) + len(targets))
    features = features[rows]
    readers = fit_readers(features, truth, embedding.widths, units, heads == "neighbours")
    features = candidates.validation_features(parent, embedding)
    joined = []
    for name, reader in readers.items():
        logits = temper(society, reader, targets, features)
        if logits is not None:
            # Each head is proved in a copy of the network of its own.
            candidates.runner.networks.release()
            tag = f"{'head' if start is None else 'start'}-{name}"
            member = headed(parent, tag, targets, embedding, name, reader)
            joined.append(candidates.admit(member, logits, joint_weights(weights, reader), [parent]))
    candidates.runner.networks.release()
    return joined


def fit_readers(
    features: Tensor, truth: Tensor, widths: Sequence[int], units: int, has_neighbours: bool = False
) -> dict[str, Reader]:
    """The heads by name, from (rows, features) embeddings and their (rows,) targets."""
    frame = frame_of(features, widths)
    rows = Reader.of(widths, **frame).normalised(features)
    readers: dict[str, Reader] = {"means": Means.fit(widths, frame, rows, truth)}
    if units >= LEAST_UNITS:
        readers["ridge"] = Ridge.fit(widths, frame, rows, truth, units)
    if has_neighbours:
        readers["neighbours"] = Neighbours.fit(widths, frame, rows, truth)
    return readers


def _has_training_rows(candidates: Candidates, member: Member) -> bool:
    """Whether training batches are like validation's, as they are not with mixed labels or two crops."""
    if not candidates.reads_training_rows(member):
        return False
    try:
        candidates.train_reader()(candidates.training_labels())
    except LogifoldError:
        return False
    return True


def _affordable_units(run: Callable[[], Tensor], products_per_unit: int) -> int:
    """How many random features cost `UNITS_SHARE` of the network's own pass."""
    with FlopCounterMode(display=False) as counter:
        n_rows = len(run())
    products = counter.get_total_flops() / 2 / n_rows
    return min(MOST_UNITS, int(UNITS_SHARE * products / products_per_unit))


def _well_known(
    society: Membership, targets: list[list[ClassName]], labels: Tensor
) -> tuple[list[list[ClassName]], Tensor, Tensor]:
    """The targets with enough of some (rows,) labels, the mask of those rows, and their new targets."""
    classes = society.classes
    truth = owners(resolve_targets(classes, targets, "a head"), len(classes))[labels]
    is_known = truth[truth >= 0].bincount(minlength=len(targets)) >= FEWEST_ROWS
    rows = (truth >= 0) & is_known[truth]
    kept = [target for target, known in zip(targets, is_known.tolist(), strict=True) if known]
    return kept, rows, (is_known.cumsum(0) - 1)[truth[rows]]


@torch.no_grad()
def temper(
    society: Membership, reader: Reader, targets: list[list[ClassName]], features: Tensor
) -> Tensor | None:
    """Set a head's temperature on the rows that may choose, and give its (rows, targets) validation logits.

    ``None`` if it does no better there than a guess from the targets' shares.
    """
    validation = society.validation
    assert validation is not None
    classes = society.classes
    truth = owners(resolve_targets(classes, targets, "a head"), len(classes))[validation.labels]
    rows = (truth >= 0) & ~validation.calibration
    reader.scale.fill_(1)
    scores = torch.cat([reader(block) for block in features.split(1024)])
    if not rows.any() or not scores.isfinite().all():
        return None
    losses = torch.stack(
        [nn.functional.cross_entropy(scores[rows] * scale, truth[rows]) for scale in _SCALES]
    )
    guessing = torch.special.entr(truth[rows].bincount() / rows.sum()).sum()
    reader.scale.copy_(_SCALES[losses.argmin()])
    return scores * reader.scale if losses.min() < 0.95 * guessing else None


def headed(
    parent: Member,
    tag: str,
    targets: Sequence[list[ClassName]],
    embedding: Embedding,
    name: str,
    reader: Reader,
) -> Member:
    """The record of a head on a member's network."""
    call = parent.body.call
    network = {
        "name": "embedded",
        "parent": parent.body.network,
        "call": asdict(call),
        "embedding": asdict(embedding),
        "reader": name,
        "sizes": {key: list(tensor.shape) for key, tensor in reader.state_dict().items()},
    }
    member = replace(derive([parent], "head", tag), targets=list(targets), head=Head())
    return member.with_body(network=network, call=Call(call.layout, by_rows=call.by_rows))


def joint_weights(network: Weights, reader: Reader) -> Mapping[str, Tensor]:
    """Those of a network with a head."""
    heads = {f"head.{key}": tensor for key, tensor in reader.state_dict().items()}
    return {f"network.{key}": tensor for key, tensor in network.items()} | heads
