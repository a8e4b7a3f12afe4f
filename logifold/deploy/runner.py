"""Runs an exported vote. It needs NumPy, and torch or onnxruntime, and nothing of logifold.

from runner import Committee

answers = Committee("the/folder")(inputs)

If it was exported with a tokenizer, it needs `tokenizers` too, and the inputs may be a list of strings.
All the arithmetic lies in the graphs. This file loads them, and sends each row where committee.json says.
"""

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial, reduce
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

FORMAT = 3

Graph = Callable[[list[np.ndarray]], list[np.ndarray]]
#: ``ask(stage, rows)`` gives that member's (rows, targets) logits on some positions.
Ask = Callable[[dict[str, Any], np.ndarray], np.ndarray]
#: Per file, the keys of the weights that it leaves out, each with the file and key that hold it.
Borrowed = dict[str, dict[str, list[str]]]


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
        files = {plan["vote"], *(stage.get(part) for stage in plan["stages"] for part in ("gate", "update"))}
        self._graphs = _load(folder, set(filter(None, files)), "cpu", {})
        self._load_networks(folder, str(device or plan["device"]))

    def _load_networks(self, folder: Path, device: str) -> None:
        files = {file for stage in self.plan["stages"] for file in (*stage["networks"], stage["head"])}
        self._graphs |= _load(folder, set(filter(None, files)), device, self.plan["borrowed"])
        self._tokenizer = None
        if self.plan["tokenizer"]:
            from tokenizers import Tokenizer

            self._tokenizer = Tokenizer.from_file(str(folder / self.plan["tokenizer"]))

    def __call__(self, inputs: Any = None, **keywords: Any) -> dict[str, Any]:
        """Vote on an array of inputs, a dict or tuple of arrays, a whole batch, or a list of strings.

        Returns ``names``, ``prediction``, ``confidence`` and ``accepted``, each (rows,), and the
        (rows, classes) ``probabilities``. Where the society's `Vote` has them, there are also the (rows,)
        ``strangeness`` and ``disagreement``, and the (rows, classes) masks ``class_set`` and ``safe_target``.
        """
        return self.vote(*self.asker(keywords if inputs is None else inputs))

    def vote(self, ask: Ask, n_rows: int) -> dict[str, Any]:
        """The same answers, from a way to get the members' logits."""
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
            settings = np.array(stage["settings"], np.float32)
            rows = np.flatnonzero(self._graphs[stage["gate"]]([settings, state])[0])
            if len(rows):
                update = self._graphs[stage["update"]]
                (state[:, rows],) = update([settings, state.take(rows, axis=1), ask(stage, rows)])
        return state

    def asker(self, inputs: Any) -> tuple[Ask, int]:
        """A way to run the members on these inputs, and their number."""
        are_texts = _are_texts(inputs) or (self._tokenizer and isinstance(inputs, list) and not inputs)
        arrays = self._tokens(inputs) if are_texts else self._arrays(inputs)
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

    def _tokens(self, texts: Any) -> list[np.ndarray]:
        if self._tokenizer is None:
            raise ValueError("The inputs are strings, but there is no tokenizer. Export with `tokenizer`.")
        texts = [texts] if isinstance(texts, str) else list(texts)
        if not all(map(_is_text, texts)):
            raise ValueError("The inputs must all be strings, or all pairs of strings.")
        encodings = self._tokenizer.encode_batch(texts)
        return [
            np.array([getattr(encoding, wanted["field"]) for encoding in encodings], wanted["dtype"])
            for wanted in self.plan["inputs"]
        ]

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


def _is_text(row: Any) -> bool:
    """Whether it is a string, or a pair of them."""
    parts = row if isinstance(row, tuple | list) and len(row) == 2 else [row]
    return all(isinstance(part, str) for part in parts)


def _are_texts(inputs: Any) -> bool:
    """Whether it is a string, or a list, array or column of texts."""
    is_column = isinstance(inputs, list | tuple) or getattr(inputs, "ndim", None) == 1
    return isinstance(inputs, str) or (is_column and _is_text(next(iter(inputs), None)))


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


def _load(folder: Path, files: set[str], device: str, borrowed: Borrowed) -> dict[str, Graph]:
    if any(file.endswith(".onnx") for file in files):
        return {file: _load_onnx(folder / file, device) for file in files}
    return _load_torch(folder, files, device, borrowed)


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


def _load_torch(folder: Path, files: set[str], device: str, borrowed: Borrowed) -> dict[str, Graph]:
    import torch
    from torch.export.passes import move_to_device_pass

    try:
        torch.empty(0, device=device)
    except (AssertionError, RuntimeError) as error:
        raise ValueError(f"There is no device {device!r} here. Give another `device`.") from error
    # An older torch (2.9) misnames the inputs in its guards. Without them it still checks the inputs' sizes.
    guarded = torch.__version__ >= "2.14"
    programs = {file: move_to_device_pass(torch.export.load(folder / file), device) for file in files}
    for file, program in programs.items():
        for key, (owner, name) in borrowed.get(file, {}).items():
            tensor = programs[owner].state_dict[name].detach()
            is_parameter = isinstance(program.state_dict[key], torch.nn.Parameter)
            program.state_dict[key] = torch.nn.Parameter(tensor, False) if is_parameter else tensor

    @torch.no_grad()
    def run(module: Any, arrays: list[np.ndarray]) -> list[np.ndarray]:
        outputs = module(*(torch.tensor(array, device=device) for array in arrays))
        return [output.cpu().numpy() for output in (outputs if isinstance(outputs, tuple) else [outputs])]

    return {file: partial(run, program.module(check_guards=guarded)) for file, program in programs.items()}
