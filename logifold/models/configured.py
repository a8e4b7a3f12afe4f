"""Hugging Face classifiers as plain settings: a class of the library, its config, and a LoRA adapter."""

import json
import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import nn

from logifold.errors import LogifoldError, listing
from logifold.models.copying import copy_network
from logifold.models.pretrained import optional
from logifold.models.structure import structure

NAME = "huggingface"

_TASKS = ("ForSequenceClassification", "ForImageClassification", "ForAudioClassification")
#: Through a key with any of these in it, a config can name code or a download.
_REMOTE = ("auto_map", "backbone", "custom_", "implementation", "kernels", "name_or_path", "quantization")
#: These say nothing about the network, or nothing that its weights do not.
_NEEDLESS = ("architectures", "dtype", "transformers_version", "_name_or_path")
#: All that shapes a LoRA adapter. Its other options can name modules to import.
_LORA = (
    *("task_type", "r", "lora_alpha", "lora_dropout", "rank_pattern", "alpha_pattern", "use_rslora"),
    *("target_modules", "exclude_modules", "modules_to_save", "layers_to_transform", "layers_pattern"),
    *("bias", "lora_bias", "fan_in_fan_out", "use_dora"),
)
#: Loading or training sets these attributes, and they change no answer.
_TRACES = {"name_or_path", "gradient_checkpointing", "activation_checkpointing", "neftune_noise_alpha"}


def build(settings: Mapping[str, Any]) -> nn.Module:
    """The network with fresh weights. Only code of transformers and peft runs."""
    library = optional("transformers", "huggingface")
    name = str(settings["model"])
    # timm's wrapper takes the name of a model on the Hub.
    if not name.endswith(_TASKS) or name.startswith(("Auto", "Timm")) or not hasattr(library, name):
        raise LogifoldError(f"transformers {library.__version__} has no classifier {name!r} to rebuild.")
    adapter = settings["lora"]
    unsafe = [key for key in _keys(settings["config"]) if any(word in key for word in _REMOTE)]
    if unsafe := unsafe + [key for key in adapter or () if key not in _LORA]:
        raise LogifoldError(f"The settings of {name} hold {listing(unsafe)}, which could name code to run.")
    kind = getattr(library, name)
    with _offline():
        config = kind.config_class.from_dict(settings["config"])
        network = kind._from_config(config, attn_implementation="eager" if settings["eager"] else None)
        if adapter is None:
            return network
        peft = optional("peft", "peft")
        return peft.get_peft_model(network, peft.LoraConfig(**adapter))


def recognise(module: nn.Module) -> dict[str, Any] | None:
    """The settings of a classifier of transformers, if they rebuild it layer for layer."""
    if not type(module).__module__.startswith(("transformers.", "peft.")):
        return None
    # Whatever cannot be described or rebuilt is simply the user's own network.
    with suppress(Exception), warnings.catch_warnings(action="ignore"):
        settings = _settings(module)
        with torch.device("meta"):
            rebuilt = build(settings)
        if _layers(rebuilt) == _layers(copy_network(module, shares_weights=True)):
            return settings
    return None


def _settings(module: Any) -> dict[str, Any]:
    adapter = None
    if type(module).__module__.startswith("peft."):
        (config,) = module.peft_config.values()
        if type(config) is not sys.modules["peft"].LoraConfig:
            raise TypeError("Only LoRA is rebuilt.")
        adapter = {key: getattr(config, key) for key in _LORA}
        module = module.get_base_model()
    settings = {
        "name": NAME,
        "model": type(module).__name__,
        "config": _without_needless(json.loads(module.config.to_json_string(use_diff=False))),
        "eager": module.config._attn_implementation == "eager",
        "lora": adapter,
    }
    return json.loads(json.dumps(settings, default=sorted))


def _without_needless(config: Any) -> Any:
    if not isinstance(config, dict) or "model_type" not in config:
        return config
    return {key: _without_needless(value) for key, value in config.items() if key not in _NEEDLESS}


def _keys(config: Any) -> Iterator[str]:
    """Those of a config and of all that it holds, but for the names of classes."""
    if isinstance(config, list):
        for item in config:
            yield from _keys(item)
    elif isinstance(config, dict):
        for key, value in config.items():
            yield str(key)
            yield from _keys(None if key == "label2id" else value)


def _layers(network: nn.Module) -> list[Any]:
    """Its `structure` without the traces of training, and with any hook that the user has added."""
    hooks = [
        hook
        for layer in network.modules()
        for hook in (*layer._forward_hooks.values(), *layer._forward_pre_hooks.values())
        if not getattr(hook, "__module__", "").startswith(("transformers.", "peft."))
    ]
    layers = [
        (*names, {key: value for key, value in attributes.items() if key not in _TRACES}, shapes, is_patched)
        for *names, attributes, shapes, is_patched in structure(network)
    ]
    return layers + hooks


@contextmanager
def _offline() -> Iterator[None]:
    """A few of the library's models fetch kernels as they are made."""
    constants: Any = optional("huggingface_hub.constants", "huggingface")
    before = constants.HF_HUB_OFFLINE
    constants.HF_HUB_OFFLINE = True
    try:
        yield
    finally:
        constants.HF_HUB_OFFLINE = before
