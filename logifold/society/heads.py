"""Fitting heads on a network's embeddings of the training rows, and letting them join as members."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from logifold.errors import LogifoldError
from logifold.files import tensor_digest
from logifold.members.checking import few_rows
from logifold.members.feed import Feed
from logifold.members.member import Head, Member, Weights
from logifold.members.runner import Runner
from logifold.models.calling import Call
from logifold.models.embedding import Embedding, find_embedding
from logifold.models.heads import Means, Neighbours, Reader, Ridge, frame_of
from logifold.models.layout import labelled
from logifold.society.candidates import Candidates, derive
from logifold.society.membership import Membership
from logifold.society.storage.tensors import contents
from logifold.voting.labels import as_column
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


@dataclass
class Embedder:
    """A member's network with some weights, as far as its embeddings."""

    runner: Runner
    member: Member
    network: nn.Module
    embedding: Embedding

    @classmethod
    def find(cls, runner: Runner, member: Member, weights: Weights, inputs: Any) -> "Embedder | None":
        """``None`` where no embedding can be found. ``inputs`` is any batch."""
        embedder = cls(runner, member, runner.networks.put(member.body, weights), Embedding(""))
        embedding = find_embedding(embedder.network, embedder._running(few_rows(member.body, inputs)))
        return None if embedding is None else replace(embedder, embedding=embedding)

    def _running(self, inputs: Any) -> Callable[[], Tensor]:
        @torch.no_grad()
        def run() -> Tensor:
            with self.member.body.precision.applied(self.runner.device):
                return self.member.body.run(self.network, inputs, self.runner.transform(self.member))

        return run

    def __call__(self, inputs: Any) -> Tensor:
        """(rows, features) on the CPU."""
        return self.embedding.of(self.network, self._running(inputs))[:, : sum(self.embedding.widths)].cpu()

    def of_rows(self, feed: Feed, most: int = MOST_ROWS) -> tuple[Tensor, list[Any]]:
        """The (rows, features) of a feed's first rows, and their labels."""
        features = []
        labels: list[Any] = []
        with closing(feed.batches(seed=0)) as batches:
            for batch in batches:
                inputs, given = labelled(batch, feed.unpack)
                labels += as_column(given)
                features.append(self(inputs))
                if len(labels) >= most:
                    break
        return torch.cat(features), labels

    def affordable_units(self, inputs: Any, n_targets: int) -> int:
        """How many random features cost `UNITS_SHARE` of the network's own pass."""
        with FlopCounterMode(display=False) as counter:
            n_rows = len(self(few_rows(self.member.body, inputs)))
        products = counter.get_total_flops() / 2 / n_rows
        return min(MOST_UNITS, int(UNITS_SHARE * products / (sum(self.embedding.widths) + n_targets)))


def add_heads(
    candidates: Candidates, parent: Member, heads: bool | str = True, start: Weights | None = None
) -> list[Member]:
    """Fit heads on a member's embeddings, or on those of its network with the weights that it began with.

    A start joins only if it tells the classes apart. Nothing joins where there are no embeddings.
    """
    society = candidates.society
    weights = society.weights(parent) if start is None else start
    inputs = candidates.val.first_inputs()
    embedder = Embedder.find(candidates.runner, parent, weights, inputs)
    if embedder is None:
        return []
    last = f"{embedder.embedding.last}."
    stored = contents(parent.body.weights)
    if start is not None and all(
        key.startswith(last) or tensor_digest(start[key]) == stored[key] for key in stored
    ):
        # The body was frozen, so the trained network's heads are these.
        return []
    features, labels = embedder.of_rows(candidates.training_sample(MOST_ROWS))
    positions = candidates.train_reader()(labels)
    targets, rows, truth = _well_known(society, parent.targets, positions)
    if len(targets) < 2 or not features.isfinite().all():
        return []
    widths = embedder.embedding.widths
    frame = frame_of(features[rows], widths)
    features = Reader.of(widths, **frame).normalised(features[rows])
    readers: dict[str, Reader] = {"means": Means.fit(widths, frame, features, truth)}
    if (units := embedder.affordable_units(inputs, len(targets))) >= LEAST_UNITS:
        readers["ridge"] = Ridge.fit(widths, frame, features, truth, units)
    if heads == "neighbours":
        readers["neighbours"] = Neighbours.fit(widths, frame, features, truth)
    val = candidates.val.in_order(torch.cat(list(map(embedder, candidates.val.kept_inputs()))))
    joined = []
    for name, reader in readers.items():
        logits = temper(society, reader, targets, val)
        if logits is not None:
            tag = f"{'head' if start is None else 'start'}-{name}"
            member = headed(parent, tag, targets, embedder.embedding, name, reader)
            joined.append(candidates.admit(member, logits, joint_weights(weights, reader), [parent]))
    return joined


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
