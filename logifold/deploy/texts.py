"""A tokenizer as a file of an export, so that its runner takes strings.

It pads and cuts as in the tokenizer's last call, or else to the longest text and at ``model_max_length``.
"""

from collections.abc import Mapping, Sequence
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from logifold.deploy.networks import Key
from logifold.errors import LogifoldError

#: Where an encoding of ``tokenizers`` has what transformers gives under each name.
_FIELDS = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
#: transformers stands a huge number for a length that it does not know.
_LONGEST = 10**6


class Texts:
    """A copy of a user's tokenizer. It pads and cuts texts as in their last call of it, if it did then."""

    def __init__(self, tokenizer: Any) -> None:
        backend = getattr(tokenizer, "backend_tokenizer", tokenizer)
        if not type(backend).__module__.startswith("tokenizers"):
            raise LogifoldError(
                "`tokenizer` must be a fast tokenizer of transformers or a tokenizers.Tokenizer, not a "
                f"{type(tokenizer).__name__}."
            )
        self._own = own = import_module("tokenizers").Tokenizer.from_str(backend.to_str())
        self._names = getattr(tokenizer, "model_input_names", ["input_ids", "attention_mask"])
        if own.padding is None:
            if getattr(tokenizer, "pad_token", None) is None:
                raise LogifoldError(
                    "The tokenizer cannot pad a batch. Set its `pad_token`, or call its `enable_padding`."
                )
            own.enable_padding(
                direction=tokenizer.padding_side,
                pad_id=tokenizer.pad_token_id,
                pad_type_id=tokenizer.pad_token_type_id,
                pad_token=tokenizer.pad_token,
            )
        if own.truncation is None and getattr(tokenizer, "model_max_length", _LONGEST) < _LONGEST:
            own.enable_truncation(tokenizer.model_max_length, direction=tokenizer.truncation_side)

    def batch(self, inputs: Any) -> Any:
        """Strings as a batch of (rows, tokens) tensors. Anything else is a batch already."""
        if not (
            isinstance(inputs, list | tuple) and inputs and all(isinstance(each, str) for each in inputs)
        ):
            return inputs
        encodings = self._own.encode_batch(list(inputs))
        return {
            name: torch.tensor([getattr(each, _FIELDS[name]) for each in encodings]) for name in self._names
        }

    def attach(self, wanted: Sequence[dict[str, Any]], sample: Mapping[Key, Tensor]) -> bytes:
        """Note in a plan's inputs which field of an encoding each is, and return the tokenizer's file."""
        for each in wanted:
            each["field"] = self._field(each["key"], sample[each["key"]])
        fields = [each["field"] for each in wanted]
        if "ids" not in fields or len(set(fields)) < len(fields):
            raise LogifoldError(
                f"A tokenizer cannot give the inputs {list(sample)}. It gives one table each of token ids, "
                "of the attention mask and of token types."
            )
        ids = wanted[fields.index("ids")]
        if int(sample[ids["key"]].max()) >= self._own.get_vocab_size():
            raise LogifoldError(
                "The inputs hold token ids that this tokenizer lacks. Give the one that made them."
            )
        if (width := ids["shape"][0]) is not None:
            self._own.enable_padding(**self._own.padding | {"length": width, "pad_to_multiple_of": None})
            self._own.enable_truncation(**(self._own.truncation or {}) | {"max_length": width})
        return self._own.to_str().encode()

    @staticmethod
    def _field(key: Key, tensor: Tensor) -> str | None:
        """By its name, or else by its values."""
        if tensor.ndim != 2 or not tensor.eq(tensor.long()).all():
            raise LogifoldError(f"A tokenizer cannot give the input {key!r}, which is no table of tokens.")
        if key in _FIELDS:
            return _FIELDS[str(key)]
        return "ids" if tensor.max() > 1 else "attention_mask" if tensor.any(1).all() else "type_ids"

    def __str__(self) -> str:
        cut = self._own.truncation
        return "The runner takes strings" + (
            f", and cuts them at {cut['max_length']} tokens." if cut else "."
        )
