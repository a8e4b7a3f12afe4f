"""Runs an exported vote. It needs NumPy, and torch or onnxruntime, and nothing of logifold.

from runner import Committee

answers = Committee("the/folder")(inputs)
"""

import json
from collections.abc import Callable, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

FORMAT = 2
FLOOR = TIE = 1e-9

Plan = dict[str, Any]
#: ``ask(stage, rows)`` gives that member's (targets, rows) logits on some positions.
Ask = Callable[[Plan, np.ndarray], np.ndarray]


class Committee:
    """Loads the vote in ``folder``. Its networks run on ``batch_size`` inputs at a time.

    ``device``, such as ``cuda:0``, takes the place of the one that was chosen when exporting.
    """

    def __init__(
        self,
        folder: str | PathLike[str] = Path(__file__).parent,
        batch_size: int = 128,
        device: str | None = None,
    ) -> None:
        folder, self.batch_size = Path(folder), batch_size
        self.plan = plan = json.loads((folder / "committee.json").read_bytes())
        if plan["format"] != FORMAT:
            raise ValueError(f"{folder} is in another format. Use the runner.py that lies in it.")
        self.classes, files = plan["classes"], {stage["network"] for stage in plan["stages"]}
        self._networks = {file: _load(folder / file, str(device or plan["device"])) for file in files}
        with np.load(folder / plan["heads"]) as heads:
            self._heads = dict(heads)

    def __call__(self, inputs: Any) -> dict[str, Any]:
        """Vote on an array of inputs, or a dict or tuple of arrays.

        Returns ``names``, ``prediction``, ``confidence`` and ``accepted``, each (rows,), and the
        (rows, classes) ``probabilities``. Where the society's `Vote` has them, there are also the (rows,)
        ``strangeness`` and the (rows, classes) masks ``class_set`` and ``safe_target``.
        """
        ask, n_rows = self.asker(inputs)
        answers = {"cascade": _cascade, "glued": _glued, "refined": _refined}[self.plan["rule"]](
            self.plan, ask, n_rows
        )
        return {"names": [self.classes[position] for position in answers["prediction"]], **answers}

    def asker(self, inputs: Any) -> tuple[Ask, int]:
        """A way to run the members on these inputs, and their number."""
        arrays = self._arrays(inputs)
        # Per network, its outputs by row, so that members on one body compute it once.
        computed: dict[str, dict[int, np.ndarray]] = {file: {} for file in self._networks}

        def ask(stage: Plan, rows: np.ndarray) -> np.ndarray:
            if not len(rows):
                return np.zeros((stage["n_targets"], 0), np.float32)
            logits = self._logits(stage, arrays, rows.tolist(), computed[stage["network"]]).T
            if not np.isfinite(logits.max(0)).all():
                raise ValueError("A network gave NaN or infinity. Check the inputs.")
            return np.maximum(logits, logits.max(0) - 1000)

        return ask, len(arrays[0])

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
            fits = array.ndim == len(shape) + 1 and all(
                size in (None, own) for size, own in zip(shape, array.shape[1:], strict=True)
            )
            if not fits or (array.dtype.kind == "f") != (dtype.kind == "f"):
                raise ValueError(
                    f"The inputs must each be {dtype} {shape}, not {array.dtype} {array.shape[1:]}."
                )
            cast = array.astype(dtype, copy=False)
            if dtype.kind != "f" and array.dtype != dtype and not np.array_equal(cast, array):
                raise ValueError(f"The inputs must be {dtype}, which cannot hold these values.")
            arrays.append(cast)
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


def _cascade(plan: Plan, ask: Ask, n_rows: int) -> dict[str, Any]:
    probabilities = np.full((n_rows, len(plan["classes"])), 1 / len(plan["classes"]), np.float32)
    strangeness = np.zeros(n_rows, np.float32)
    for stage in plan["stages"]:
        group = np.array(stage["group"])
        masses = np.zeros((stage["n_targets"] + 1, n_rows), np.float32)
        np.add.at(masses, group, probabilities.T)
        doubt = np.partition(masses[:-1], -2, axis=0)[-2] / masses.max(0)
        logits = ask(stage, rows := np.flatnonzero(doubt >= np.float32(stage["threshold"])))
        factors = _factors(masses[:, rows], logits, np.array(stage["weights"], np.float32))
        probabilities[rows] = np.maximum(probabilities[rows] * factors[group].T, FLOOR)
        if stage is plan["stages"][0]:
            floored = np.maximum(logits, -10 - np.log(len(logits)))
            strangeness[rows] = -np.logaddexp.reduce(
                floored - floored.mean(0) if plan["normalised"] else logits
            )
    return _decide(plan, probabilities, strangeness)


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


def _glued(plan: Plan, ask: Ask, n_rows: int) -> dict[str, Any]:
    scores = np.tile(np.array(plan["bias"])[:, None], n_rows)
    top, gaps, roots, advocates = np.zeros(n_rows), [], [], []
    for stage in plan["stages"]:
        logits, group = ask(stage, np.arange(n_rows)).astype(float), np.array(stage["group"])
        gap = np.maximum((logits - logits.max(0)) * stage["scale"], -10 - np.log(len(logits)))
        said, lead, (plain, certain, probability, by_lead, by_conviction) = (
            _softmax(gap),
            -gap.mean(0),
            stage["weights"],
        )
        ballot = gap * (plain + certain * said.max(0)) + probability * said
        scores += _to_classes(ballot + by_lead * lead - by_conviction * np.log(1.001 - said.max(0)), group)
        roots.append(np.sqrt(said))
        if stage["witness"]:
            share, is_complete, is_normalised = stage["witness"]
            top += share * (lead if is_normalised else logits.max(0) * stage["scale"])
            gaps += [share * gap[group]] if is_complete else []
        if stage["advocate"]:
            advocates.append(_to_classes(_softmax(logits) / np.bincount(group)[:, None], group))
    if plan["correction"]:
        scores += np.array(plan["correction"]) @ np.concatenate(roots)
    if advocates:
        mean, silenced = np.mean(advocates, 0), np.array(plan["silenced"])[:, None]
        share = np.minimum((mean * silenced).sum(0), 1)
        probabilities = np.where(
            silenced, mean, share * mean + (1 - share) ** 2 * _softmax(np.where(silenced, -np.inf, scores))
        )
    else:
        probabilities = _softmax(scores)
    strangeness = -top - (np.logaddexp.reduce(sum(gaps)) if gaps else 0)
    return _decide(plan, probabilities.T.astype(np.float32), strangeness.astype(np.float32))


def _to_classes(values: np.ndarray, group: np.ndarray) -> np.ndarray:
    """(targets, rows) to (classes, rows), with zeros for the classes that the member lacks."""
    return np.vstack([values, np.zeros_like(values[:1])])[group]


def _decide(plan: Plan, given: np.ndarray, strangeness: np.ndarray) -> dict[str, Any]:
    """From (rows, classes) probabilities to answers, by the prior, the metric or costs, and the promise."""
    probabilities = worth = given
    if decision := plan.get("decision"):
        mix, prior, lean, costs = (
            decision[key] and np.array(decision[key], np.float32) for key in ("mix", "prior", "lean", "costs")
        )
        if prior is not None:
            probabilities = np.maximum(given, 1e-30) * (prior / mix)
            probabilities /= probabilities.sum(1, keepdims=True)
        gain = np.maximum(mix if prior is None else prior, 1e-20) ** -decision["power"] * (
            1 if lean is None else lean
        )
        worth = probabilities * gain if costs is None else probabilities @ -costs
    rows, prediction, thresholds = (
        np.arange(len(given)),
        worth.argmax(1),
        np.array(plan["thresholds"], np.float32),
    )
    confidence = np.minimum(probabilities[rows, prediction], 1)
    accepted = confidence >= thresholds[prediction if len(thresholds) > 1 else 0]
    if plan.get("strangest") is not None:
        accepted &= strangeness < plan["strangest"]
    answers = {"prediction": prediction, "confidence": confidence, "accepted": accepted}
    answers |= {"probabilities": probabilities, "strangeness": strangeness}
    if plan.get("class_cutoffs"):
        sets = given >= np.array(plan["class_cutoffs"], np.float32)
    elif plan.get("cutoffs"):
        sets = (
            given
            >= np.minimum(np.array(plan["cutoffs"], np.float32)[accepted.astype(int)], given.max(1))[:, None]
        )
    else:
        return answers
    sets[rows, prediction], safe = True, np.zeros_like(sets)
    for target in reversed(plan["thick"]):
        inside = np.isin(np.arange(given.shape[1]), target)
        safe[~sets[:, ~inside].any(1)] = inside
    return answers | {"class_set": sets, "safe_target": safe}


def _refined(plan: Plan, ask: Ask, n_rows: int) -> dict[str, Any]:
    """Walk the target tree at each level. By history, the best cell in which a row is certain answers."""
    n_classes, heard = len(plan["classes"]), {}
    for stage in plan["stages"]:
        said = _softmax(ask(stage, np.arange(n_rows)).astype(float))
        heard[stage["member"]] = stage, said.argmax(0), said.max(0)
    best, rank = np.zeros((n_classes, n_rows)), np.full(n_rows, -1)
    for column, level in enumerate(plan["levels"]):
        votes, certain, waiting, step = (
            np.zeros_like(best),
            np.zeros(n_rows, bool),
            [np.ones(n_rows, bool)],
            0,
        )
        for node in plan["tree"]:
            inside, depth = np.isin(np.arange(n_classes), node["classes"]), node["depth"]
            entered = waiting[depth] & ((2.0 * inside - 1) @ votes >= -TIE)
            waiting[depth:] = [waiting[depth] & ~entered, entered]
            inherited, was_certain, settled = votes * inside[:, None], certain, np.zeros(n_rows, bool)
            for number, page in enumerate(node["pages"]):
                own, sure = _page([heard[name] for name in page], column)
                sure |= level == 0
                counted = entered & (sure & ~settled if number else sure | ~was_certain)
                settled |= entered & sure
                votes, certain = np.where(counted, own + inherited, votes), was_certain | settled
                if "ranks" in plan:
                    better = certain & (plan["ranks"][step][column] > rank)
                    best[:, better], rank[better] = votes[:, better], plan["ranks"][step][column]
                step += 1
    if "ranks" not in plan:
        best, rank = votes, certain.astype(int)
    answers = {
        "prediction": (best >= best.max(0) - TIE).argmax(0),
        "accepted": (rank > 0) | ("ranks" in plan),
    }
    return answers | {
        "confidence": np.array(plan["expected"], np.float32)[rank],
        "probabilities": (best / best.sum(0)).T.astype(np.float32),
    }


def _page(heard: list[tuple[Plan, np.ndarray, np.ndarray]], level: int) -> tuple[np.ndarray, np.ndarray]:
    """The (classes, rows) ballots, and the (rows,) mask of where only certain members' count."""
    certain: Any = 0
    anyway: Any = 0
    for stage, said, certainty in heard:
        group = np.array(stage["group"])
        named = (group[:, None] == said) / np.bincount(group)[said]
        certain = certain + named * np.array(stage["weight"][level])[said] * (
            certainty > np.array(stage["cutoff"][level])[said]
        )
        anyway = anyway + named * np.array(stage["uncertain_weight"])[said]
    return np.where(certain.any(0), certain, anyway), certain.any(0)


def _softmax(scores: np.ndarray) -> np.ndarray:
    odds = np.exp(scores - scores.max(0))
    return odds / odds.sum(0)


def _load(path: Path, device: str) -> Callable[[list[np.ndarray]], np.ndarray]:
    if path.suffix == ".onnx":
        import onnxruntime

        kind, _, number = device.partition(":")
        provider = f"{kind.upper()}ExecutionProvider"
        options = {"device_id": number} if number and kind != "cpu" else {}
        # Left to itself, onnxruntime falls back on the CPU with a warning.
        if provider in onnxruntime.get_available_providers():
            session = onnxruntime.InferenceSession(path, providers=[(provider, options)])
            names = [given.name for given in session.get_inputs()]
            if provider in session.get_providers():
                return lambda arrays: session.run(None, dict(zip(names, arrays, strict=True)))[0]
        raise ValueError(f"This onnxruntime cannot run on {device!r}. Give another `device`.")
    import torch
    from torch.export.passes import move_to_device_pass

    try:
        torch.empty(0, device=device)
    except (AssertionError, RuntimeError) as error:
        raise ValueError(f"There is no device {device!r} here. Give another `device`.") from error
    # An older torch (2.9) misnames the inputs in its guards. Without them it still checks the inputs' sizes.
    guarded = torch.__version__ >= "2.14"
    module = move_to_device_pass(torch.export.load(path), device).module(check_guards=guarded)
    return torch.no_grad()(
        lambda arrays: module(*(torch.tensor(a, device=device) for a in arrays)).cpu().numpy()
    )
