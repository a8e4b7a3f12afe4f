"""Runs an exported committee. It needs NumPy, and torch or onnxruntime, and nothing of logifold.

from runner import Committee

answers = Committee("the/folder")(inputs)
"""

import json
from collections.abc import Callable, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

FORMAT = 1
FLOOR = 1e-9


class Committee:
    """Loads the committee in ``folder``. Its networks run on ``batch_size`` inputs at a time."""

    def __init__(self, folder: str | PathLike[str] = Path(__file__).parent, batch_size: int = 128) -> None:
        folder, self.batch_size = Path(folder), batch_size
        self.plan = json.loads((folder / "committee.json").read_bytes())
        if self.plan["format"] != FORMAT:
            raise ValueError(f"{folder} is in another format. Use the runner.py that lies in it.")
        self.classes = self.plan["classes"]
        self._networks = {file: _load(folder / file) for file in {s["network"] for s in self.plan["stages"]}}
        with np.load(folder / "heads.npz") as heads:
            self._heads = dict(heads)

    def __call__(self, inputs: Any) -> dict[str, Any]:
        """Vote on an array of inputs, or a dict or tuple of arrays.

        Returns ``names``, ``prediction``, ``confidence`` and ``accepted``, each (rows,), and the
        (rows, classes) ``probabilities``.
        """
        arrays = self._arrays(inputs)
        probabilities = np.full((len(arrays[0]), len(self.classes)), 1 / len(self.classes), np.float32)
        # Per network, its outputs by row, so that members on one body compute it once.
        computed: dict[str, dict[int, np.ndarray]] = {file: {} for file in self._networks}
        for stage in self.plan["stages"]:
            group = np.array(stage["group"])
            masses = np.zeros((stage["n_targets"] + 1, len(probabilities)), np.float32)
            np.add.at(masses, group, probabilities.T)
            doubt = np.partition(masses[:-1], -2, axis=0)[-2] / masses.max(0)
            if len(rows := np.flatnonzero(doubt >= np.float32(stage["threshold"]))):
                logits = self._logits(stage, arrays, rows.tolist(), computed[stage["network"]])
                factors = _factors(masses[:, rows], logits.T, np.array(stage["weights"], np.float32))
                probabilities[rows] = np.maximum(probabilities[rows] * factors[group].T, FLOOR)
        if not np.isfinite(probabilities).all():
            raise ValueError("A network gave NaN or infinity. Check the inputs.")
        prediction, confidence = probabilities.argmax(1), np.minimum(probabilities.max(1), 1)
        threshold = self.plan["accept_from"]
        return {
            "names": [self.classes[position] for position in prediction],
            "prediction": prediction,
            "confidence": confidence,
            "accepted": confidence >= np.float32(np.inf if threshold is None else threshold),
            "probabilities": probabilities,
        }

    def _arrays(self, inputs: Any) -> list[np.ndarray]:
        arrays = []
        for wanted in self.plan["inputs"]:
            key, shape, dtype = wanted["key"], tuple(wanted["shape"]), np.dtype(wanted["dtype"])
            if isinstance(key, str) and not (isinstance(inputs, Mapping) and key in inputs):
                raise ValueError(f"The inputs must be a dict with the key {key!r}.")
            if isinstance(key, int) and not (isinstance(inputs, tuple) and key < len(inputs)):
                raise ValueError(f"The inputs must be a tuple of {len(self.plan['inputs'])} arrays.")
            given = inputs if key is None else inputs[key]
            # A torch tensor may lie on another device, or carry a gradient.
            array = np.asarray(given.detach().cpu() if hasattr(given, "detach") else given)
            # Casting pixels of 0..255 for a network that takes 0..1 would give nonsense without a word.
            if array.shape[1:] != shape or (array.dtype.kind == "f") != (dtype.kind == "f"):
                raise ValueError(
                    f"The inputs must each be {dtype} {shape}, not {array.dtype} {array.shape[1:]}."
                )
            arrays.append(array.astype(dtype, copy=False))
        return arrays

    def _logits(
        self, stage: dict[str, Any], arrays: list[np.ndarray], rows: list[int], known: dict[int, np.ndarray]
    ) -> np.ndarray:
        missing = [row for row in rows if row not in known]
        for start in range(0, len(missing), self.batch_size):
            part = missing[start : start + self.batch_size]
            known.update(zip(part, self._networks[stage["network"]]([a[part] for a in arrays]), strict=True))
        outputs = np.stack([known[row] for row in rows])
        if stage["head"] is None:
            return outputs
        head = self._heads[stage["head"]]
        return outputs @ head[:, :-1].T + head[:, -1]


def _factors(masses: np.ndarray, logits: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """By how much each group's probability changes. The last group is the classes that the chart lacks."""
    said, inside = np.maximum(_softmax(logits), FLOOR), masses[:-1].sum(0)
    held, certainty = masses[:-1] / inside, said.max(0)
    known = [np.log(held), held, np.log(said), np.log(said) * certainty, said]
    scores = np.tensordot(weights[:5], known, 1)
    if len(weights) > 5:
        unknown = [np.log(masses[-1] / inside), np.log(1.001 - certainty), np.ones_like(inside)]
        scores = np.vstack([scores, weights[5:] @ unknown])
    return _softmax(scores) / masses[: len(scores)]


def _softmax(scores: np.ndarray) -> np.ndarray:
    odds = np.exp(scores - scores.max(0))
    return odds / odds.sum(0)


def _load(path: Path) -> Callable[[list[np.ndarray]], np.ndarray]:
    if path.suffix == ".onnx":
        import onnxruntime

        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        names = [given.name for given in session.get_inputs()]
        return lambda arrays: session.run(None, dict(zip(names, arrays, strict=True)))[0]
    import torch

    module = torch.export.load(path).module()
    return torch.no_grad()(lambda arrays: module(*map(torch.from_numpy, arrays)).numpy())
