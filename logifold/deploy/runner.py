"""Runs an exported vote. It needs NumPy, and torch or onnxruntime, and nothing of logifold.

from runner import Committee

answers = Committee("the/folder")(inputs)

All the arithmetic lies in the graphs. This file loads them, and sends each row where committee.json says.
"""

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import reduce
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

FORMAT = 3

Graph = Callable[[list[np.ndarray]], list[np.ndarray]]
#: ``ask(stage, rows)`` gives that member's (rows, targets) logits on some positions.
Ask = Callable[[dict[str, Any], np.ndarray], np.ndarray]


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
        folder = Path(folder)
        plan = json.loads((folder / "committee.json").read_bytes())
        if plan["format"] != FORMAT:
            raise ValueError(f"{folder} is in another format. Use the runner.py that lies in it.")
        self.plan = plan
        self.classes = plan["classes"]
        self.batch_size = batch_size
        # The rule's graphs are small and may hold float64, so they stay on the CPU.
        places = {plan["vote"]: "cpu"}
        for stage in plan["stages"]:
            places |= dict.fromkeys([*stage["networks"], stage["head"]], str(device or plan["device"]))
            places |= dict.fromkeys([stage.get("gate"), stage.get("update")], "cpu")
        self._graphs = {file: _load(folder / file, place) for file, place in places.items() if file}

    def __call__(self, inputs: Any = None, **keywords: Any) -> dict[str, Any]:
        """Vote on an array of inputs, a dict or tuple of arrays, or a whole batch.

        Returns ``names``, ``prediction``, ``confidence`` and ``accepted``, each (rows,), and the
        (rows, classes) ``probabilities``. Where the society's `Vote` has them, there are also the (rows,)
        ``strangeness`` and ``disagreement``, and the (rows, classes) masks ``class_set`` and ``safe_target``.
        """
        ask, n_rows = self.asker(keywords if inputs is None else inputs)
        fields = self.plan["answers"]
        if not n_rows:
            values = [np.zeros((0, *field["shape"]), field["dtype"]) for field in fields.values()]
        elif self.plan["start"] is None:
            logits = [ask(stage, np.arange(n_rows)) for stage in self.plan["stages"]]
            values = self._graphs[self.plan["vote"]](logits)
        else:
            values = self._graphs[self.plan["vote"]]([self._route(ask, n_rows)])
        answers = dict(zip(fields, values, strict=True))
        return {"names": [self.classes[position] for position in answers["prediction"]], **answers}

    def _route(self, ask: Ask, n_rows: int) -> np.ndarray:
        """The (values, rows) state once each stage has answered the rows that its gate lets through."""
        state = np.repeat(np.array(self.plan["start"], np.float32)[:, None], n_rows, axis=1)
        for stage in self.plan["stages"]:
            rows = np.flatnonzero(self._graphs[stage["gate"]]([state])[0])
            if len(rows):
                state[:, rows] = self._graphs[stage["update"]]([state.take(rows, axis=1), ask(stage, rows)])[
                    0
                ]
        return state

    def asker(self, inputs: Any) -> tuple[Ask, int]:
        """A way to run the members on these inputs, and their number."""
        arrays = self._arrays(inputs)
        # Per network, its outputs by row, so that members on one body compute it once.
        computed: dict[str, dict[int, tuple[np.ndarray, ...]]] = {}

        def run(network: str, rows: list[int]) -> list[np.ndarray]:
            known = computed.setdefault(network, {})
            missing = [row for row in rows if row not in known]
            for start in range(0, len(missing), self.batch_size):
                batch = missing[start : start + self.batch_size]
                outputs = self._graphs[network]([array[batch] for array in arrays])
                known.update(zip(batch, zip(*outputs, strict=True), strict=True))
            return [np.stack(output) for output in zip(*(known[row] for row in rows), strict=True)]

        def ask(stage: dict[str, Any], rows: np.ndarray) -> np.ndarray:
            outputs = [output for network in stage["networks"] for output in run(network, rows.tolist())]
            (logits,) = self._graphs[stage["head"]](outputs) if stage["head"] else outputs
            if not np.isfinite(logits).all():
                raise ValueError("A network gave NaN or infinity. Check the inputs.")
            return logits

        return ask, len(arrays[0])

    def _parts(self, inputs: Any) -> list[Any]:
        """The inputs, from those alone or from their places in a whole batch."""
        wanted = self.plan["inputs"]
        keys = [each["key"] for each in wanted]
        items = _items(inputs)
        if len(keys) == 1 and not items:
            return [inputs]
        if all(key in items for key in keys) and (isinstance(keys[0], str) or len(items) == len(keys)):
            return [items[key] for key in keys]
        with suppress(KeyError, TypeError):
            return [reduce(lambda part, key: _items(part)[key], each["place"], inputs) for each in wanted]
        if len(keys) == len(items) == 1 and keys[0] is None:
            return list(items.values())
        if isinstance(keys[0], str):
            raise ValueError(f"The inputs must be a dict with the key {', '.join(map(repr, keys))}.")
        raise ValueError(f"The inputs must be a tuple of {len(keys)} arrays.")

    def _arrays(self, inputs: Any) -> list[np.ndarray]:
        arrays = []
        for wanted, given in zip(self.plan["inputs"], self._parts(inputs), strict=True):
            shape = tuple(wanted["shape"])
            dtype = np.dtype(wanted["dtype"])
            # A torch tensor may lie on another device, or carry a gradient.
            array = np.asarray(given.detach().cpu() if hasattr(given, "detach") else given)
            # Casting pixels of 0..255 for a network that takes 0..1 would give nonsense without a word.
            fits = array.ndim == len(shape) + 1 and all(
                size in (None, found) for size, found in zip(shape, array.shape[1:], strict=True)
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


def _items(batch: Any) -> dict[Any, Any]:
    """A batch's parts. An array has none, even as nested lists of numbers."""
    if isinstance(batch, Mapping):
        return dict(batch)
    if isinstance(batch, list):
        # A list of rows is one array, where a loader's list has parts of several shapes.
        is_array = len({getattr(part, "shape", None) for part in batch}) <= 1 and not any(
            isinstance(part, Mapping) for part in batch
        )
        return {} if is_array else dict(enumerate(batch))
    if isinstance(batch, tuple):
        return dict(enumerate(batch))
    return vars(batch) if hasattr(batch, "__dataclass_fields__") else {}


def _load(path: Path, device: str) -> Graph:
    return _load_onnx(path, device) if path.suffix == ".onnx" else _load_torch(path, device)


def _load_onnx(path: Path, device: str) -> Graph:
    import onnxruntime

    kind, _, number = device.partition(":")
    provider = f"{kind.upper()}ExecutionProvider"
    options = {"device_id": number} if number and kind != "cpu" else {}
    settings = onnxruntime.SessionOptions()
    # Each graph has threads of its own, which would otherwise spin while the next graph runs.
    settings.add_session_config_entry("session.force_spinning_stop", "1")
    # Left to itself, onnxruntime falls back on the CPU with a warning.
    if provider in onnxruntime.get_available_providers():
        session = onnxruntime.InferenceSession(path, settings, providers=[(provider, options)])
        names = [given.name for given in session.get_inputs()]
        if provider in session.get_providers():
            return lambda arrays: session.run(None, dict(zip(names, arrays, strict=True)))
    raise ValueError(f"This onnxruntime cannot run on {device!r}. Give another `device`.")


def _load_torch(path: Path, device: str) -> Graph:
    import torch
    from torch.export.passes import move_to_device_pass

    try:
        torch.empty(0, device=device)
    except (AssertionError, RuntimeError) as error:
        raise ValueError(f"There is no device {device!r} here. Give another `device`.") from error
    # An older torch (2.9) misnames the inputs in its guards. Without them it still checks the inputs' sizes.
    guarded = torch.__version__ >= "2.14"
    module = move_to_device_pass(torch.export.load(path), device).module(check_guards=guarded)

    @torch.no_grad()
    def run(arrays: list[np.ndarray]) -> list[np.ndarray]:
        outputs = module(*(torch.tensor(array, device=device) for array in arrays))
        return [output.cpu().numpy() for output in (outputs if isinstance(outputs, tuple) else [outputs])]

    return run
