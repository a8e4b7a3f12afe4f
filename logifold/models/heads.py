"""Simple classifiers on a network's embeddings. But for neighbours, they hold only sums of rows."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from logifold.errors import LogifoldError
from logifold.models.calling import Call, call_network
from logifold.models.embedding import Embedding
from logifold.models.reference.classifier import check_size

#: The path of the head in an `Embedded`.
EMBEDDED_HEAD = "head"
#: How far the classes' shared covariance is pulled towards a sphere.
SHRINKAGE = 0.3
#: The penalty of the ridge regression, as a share of a row's squared length.
PENALTY = 0.4
NEIGHBOURS = 20
#: The rows that are turned into random features at a time.
_BLOCK = 2048


class Reader(nn.Module):
    """Maps (rows, features) to (rows, targets) logits, in float32 whatever the network computes in.

    Each depth of the embedding is centred and brought to one length. ``sizes`` are its tensors' shapes.
    """

    origin: Tensor  # (features,) the training rows' mean
    centre: Tensor  # (features,) the same once they have been normalised
    scale: Tensor  # () the inverse of the temperature

    def __init__(self, widths: Sequence[int], sizes: Mapping[str, Sequence[int]]) -> None:
        super().__init__()
        self.widths = list(widths)
        check_size(sum(torch.Size(shape).numel() for shape in sizes.values()))
        for name, shape in sizes.items():
            self.register_parameter(
                name, nn.Parameter(torch.zeros(tuple(shape), dtype=torch.float32), requires_grad=False)
            )

    @classmethod
    def of(cls, widths: Sequence[int], **tensors: Tensor) -> Any:
        """One that holds these tensors."""
        reader = cls(widths, {name: tensor.shape for name, tensor in tensors.items()})
        reader.load_state_dict(tensors)
        return reader

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        # Whitening magnifies rounding, so it moves to another device but keeps its type.
        return super()._apply(lambda tensor: tensor.to(fn(tensor.new_empty(0)).device), recurse)

    def normalised(self, features: Tensor) -> Tensor:
        """(rows, features), without the network's own outputs that follow them."""
        depths = (features[:, : sum(self.widths)].float() - self.origin).split(self.widths, dim=1)
        return torch.cat([functional.normalize(depth, dim=1) for depth in depths], dim=1) - self.centre

    def forward(self, features: Tensor) -> Tensor:
        device = features.device.type
        with torch.autocast(device, enabled=False) if torch.is_autocast_enabled(device) else nullcontext():
            return self.scale * self.scores(self.normalised(features))

    def scores(self, rows: Tensor) -> Tensor:
        """(rows, targets) of normalised (rows, features)."""
        raise NotImplementedError


def frame_of(features: Tensor, widths: Sequence[int]) -> dict[str, Tensor]:
    """The tensors that every `Reader` has, from the training rows' (rows, features)."""
    origin = features[:, : sum(widths)].mean(0)
    frame = {"origin": origin, "centre": torch.zeros_like(origin), "scale": torch.ones(())}
    return frame | {"centre": Reader.of(widths, **frame).normalised(features).mean(0)}


class Means(Reader):
    """Class means under one shrunken covariance.

    A logit is minus half the relative Mahalanobis distance to that class (Ren and others, 2021), so the
    largest also tells how much at home a row is.
    """

    means: Tensor  # (targets, features)
    whitening: Tensor  # (features, features); only new classes need it and the means
    projection: Tensor  # (features, rank) onto the whitened directions in which the means differ
    points: Tensor  # (targets, rank) the means there
    curvature: Tensor  # (rank,)

    @classmethod
    def fit(cls, widths: Sequence[int], frame: dict[str, Tensor], rows: Tensor, truth: Tensor) -> "Means":
        """From normalised (rows, features) and their (rows,) targets."""
        means = class_means(rows, truth)
        residuals = rows - means[truth]
        covariance = residuals.T @ residuals * ((1 - SHRINKAGE) / len(rows))
        covariance.diagonal().add_(SHRINKAGE / (1 - SHRINKAGE) * covariance.diagonal().mean() + 1e-8)
        factor = torch.linalg.cholesky(covariance)
        whitening = torch.linalg.solve_triangular(factor, torch.eye(len(factor)), upper=False).T
        return cls.with_means(widths, frame, means, whitening)

    @classmethod
    def with_means(
        cls, widths: Sequence[int], frame: dict[str, Tensor], means: Tensor, whitening: Tensor
    ) -> "Means":
        """From (targets, features) means and the (features, features) whitening."""
        white = means @ whitening
        _, spread, directions = torch.linalg.svd(white / len(means) ** 0.5, full_matrices=False)
        derived = {
            "projection": whitening @ directions.T,
            "points": white @ directions.T,
            "curvature": spread.square() / (1 + spread.square()),
        }
        return cls.of(widths, **frame, means=means, whitening=whitening, **derived)

    def scores(self, rows: Tensor) -> Tensor:
        places = rows @ self.projection
        outwards = (places.square() * self.curvature).sum(1, keepdim=True)
        return places @ self.points.T - (self.points.square().sum(1) + outwards) / 2


def class_means(rows: Tensor, truth: Tensor) -> Tensor:
    """(targets, features), from (rows, features) and their (rows,) targets."""
    counts = truth.bincount()
    return rows.new_zeros(len(counts), rows.shape[1]).index_add_(0, truth, rows) / counts[:, None]


class Ridge(Reader):
    """Ridge regression on random ReLU features (McDonnell and others, 2023)."""

    signs: Tensor  # (features, units)
    weight: Tensor  # (units, targets)
    bias: Tensor  # (targets,)

    @classmethod
    def fit(
        cls, widths: Sequence[int], frame: dict[str, Tensor], rows: Tensor, truth: Tensor, units: int
    ) -> "Ridge":
        """From normalised (rows, features) and their (rows,) targets."""
        generator = torch.Generator().manual_seed(0)
        signs = torch.randint(2, (rows.shape[1], units), generator=generator).float() * 2 - 1
        wanted = functional.one_hot(truth).float()
        prior = wanted.mean(0)
        hidden = torch.cat([(block @ signs).relu_() for block in rows.split(_BLOCK)])
        mean = hidden.mean(0)
        hidden -= mean
        # The smaller of the two equivalent systems is solved.
        is_wide = len(rows) < units
        gram = hidden @ hidden.T if is_wide else hidden.T @ hidden
        gram.diagonal().add_(PENALTY * gram.trace() / len(rows) + 1e-6)
        solution = torch.cholesky_solve(
            wanted - prior if is_wide else hidden.T @ (wanted - prior), torch.linalg.cholesky(gram)
        )
        weight = hidden.T @ solution if is_wide else solution
        return cls.of(widths, **frame, signs=signs, weight=weight, bias=prior - mean @ weight)

    def scores(self, rows: Tensor) -> Tensor:
        return (rows @ self.signs).relu() @ self.weight + self.bias


class Neighbours(Reader):
    """A softmax over the nearest training rows by cosine. It holds every one of those rows' embeddings."""

    rows: Tensor  # (training rows, features)
    truth: Tensor  # (training rows, targets) one-hot

    @classmethod
    def fit(
        cls, widths: Sequence[int], frame: dict[str, Tensor], rows: Tensor, truth: Tensor
    ) -> "Neighbours":
        """From normalised (rows, features) and their (rows,) targets."""
        return cls.of(
            widths, **frame, rows=functional.normalize(rows), truth=functional.one_hot(truth).float()
        )

    def scores(self, rows: Tensor) -> Tensor:
        nearness, nearest = (functional.normalize(rows) @ self.rows.T).topk(
            min(NEIGHBOURS, self.rows.shape[0])
        )
        shares = (20 * nearness).softmax(1)
        return ((shares[..., None] * self.truth[nearest]).sum(1) + 1e-4).log()


READERS: dict[str, type[Reader]] = {"means": Means, "ridge": Ridge, "neighbours": Neighbours}


class Embedded(nn.Module):
    """A network whose scores are those of a head on its embeddings."""

    def __init__(self, network: nn.Module, call: Call, embedding: Embedding, head: Reader) -> None:
        super().__init__()
        self.network = network
        self.call = call
        self.embedding = embedding
        self.head = head

    def forward(self, batch_of_inputs: Any) -> Tensor:
        run = partial(call_network, self.network, batch_of_inputs, self.call)
        return self.head(self.embedding.of(self.network, run))


def embedded(
    make: Callable[[Any], nn.Module],
    *,
    parent: Mapping[str, Any],
    call: Mapping[str, Any],
    embedding: Mapping[str, Any],
    reader: str,
    sizes: Mapping[str, Sequence[int]],
) -> nn.Module:
    """The parent's tensors have keys that start with ``network.``, and the head's with ``head.``."""
    if reader not in READERS:
        raise LogifoldError(f"There is no head {reader!r}. Upgrade logifold.")
    where = Embedding(**embedding)
    return Embedded(make(parent), Call.read(call), where, READERS[reader](where.widths, sizes))
