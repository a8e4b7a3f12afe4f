"""From plain settings to a network, and back."""

import copy
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from logifold.errors import LogifoldError, listing
from logifold.limits import MAX_CLASSES
from logifold.models import composite, configured, heads
from logifold.models.copying import bare_network, copy_network, is_compiled
from logifold.models.hooks import overrides
from logifold.models.reference import vision
from logifold.models.reference.classifier import Classifier, check_count, check_counts, check_flag
from logifold.models.reference.fast import fast
from logifold.models.reference.plain import mlp, simple_cnn
from logifold.models.reference.resnet import resnet_v1, resnet_v2
from logifold.models.structure import structure

Build = Mapping[str, nn.Module | Callable[[], nn.Module]]
Builder = Callable[[dict[str, Any], Build], nn.Module]

_RECORD = "_logifold_network"


def _image_network(make: Callable[..., Classifier], /, **defaults: Any) -> Builder:
    def builder(settings: dict[str, Any], build: Build) -> nn.Module:
        complete(settings, ["outputs", "shape"], {"mirror": False, **defaults})
        check_count("outputs", settings["outputs"], MAX_CLASSES)
        check_counts("shape", settings["shape"], 4096, range(3, 4))
        if settings["shape"][0] > 64 or min(settings["shape"][1:]) < 2:
            raise LogifoldError(
                "The network's `shape` is [channels, height, width], with at most 64 channels and sides of 2 "
                f"or more, not {settings['shape']}."
            )
        check_flag("mirror", settings["mirror"])
        net = make(settings["outputs"], settings["shape"], **{key: settings[key] for key in defaults})
        net.mirror = settings["mirror"]
        return net.to(memory_format=torch.channels_last)

    return builder


def _fast(settings: dict[str, Any], build: Build) -> nn.Module:
    widths = settings.get("widths", [32, 64, 128])
    blocks = len(widths) if isinstance(widths, list) else 0
    pools = [2] * (blocks - 1) + [1]
    builder = _image_network(
        fast, widths=widths, depths=[2] * blocks, pools=pools, patch=4, stride=2, components=16
    )
    return builder(settings, build)


def _torchvision(settings: dict[str, Any], build: Build) -> nn.Module:
    name = settings["name"].removeprefix(vision.PREFIX)
    is_bare = settings.pop("bare", False)
    check_flag("bare", is_bare)
    if not is_bare:
        return _image_network(partial(vision.framed, name))(settings, build)
    settings.pop("shape", None)
    complete(settings, ["outputs"], {"bare": True})
    check_count("outputs", settings["outputs"], MAX_CLASSES)
    return vision.bare(name, settings["outputs"])


def _configured(settings: dict[str, Any], build: Build) -> nn.Module:
    complete(settings, ["model", "config"], {"eager": False, "lora": None})
    return configured.build(settings)


def _composite(make: Callable[..., nn.Module], *options: str) -> Builder:
    def builder(settings: dict[str, Any], build: Build) -> nn.Module:
        complete(settings, options, {})
        return make(partial(build_network, build=build), **{key: settings[key] for key in options})

    return builder


#: The networks that are made from members' networks.
COMPOSITES: dict[str, Builder] = {
    "embedded": _composite(heads.embedded, "parent", "call", "embedding", "reader", "sizes"),
    "folded": _composite(composite.folded, "parent", "k", "call", "kind"),
    "headed": _composite(composite.headed, "parent", "head", "outputs"),
    "married": _composite(composite.married, "parents", "outputs"),
    "widened": _composite(composite.widened, "parent", "head", "units"),
}

#: A builder fills its defaults into the settings that it is given, which then describe the network.
BUILDERS: dict[str, Builder] = {
    "fast": _fast,
    "mlp": _image_network(mlp, widths=[128]),
    "resnet_v1": _image_network(resnet_v1, depth=20),
    "resnet_v2": _image_network(resnet_v2, depth=20),
    "simple_cnn": _image_network(simple_cnn, widths=[32, 64], hidden=128),
}


def complete(settings: dict[str, Any], required: Sequence[str], defaults: Mapping[str, Any]) -> None:
    """Fill in the defaults, and refuse missing and unknown options."""
    name, known = settings["name"], [*required, *defaults]
    if unknown := [key for key in settings if key != "name" and key not in known]:
        raise LogifoldError(
            f"The network {name!r} has no option {listing(unknown)}. It takes {listing(known)}."
        )
    if missing := [key for key in required if key not in settings]:
        raise LogifoldError(f"The settings of the network {name!r} need {listing(missing)}.")
    for key, value in defaults.items():
        settings.setdefault(key, copy.deepcopy(value))


def build_network(settings: Mapping[str, Any], build: Build | None = None) -> nn.Module:
    """Make a network with fresh weights. Nothing is downloaded, and no code that the settings name is run.

    ``{"name": "custom", "run": R}`` gives a copy of ``build[R]``, or calls it if it is a function.

    >>> net = build_network({"name": "mlp", "outputs": 3, "shape": [1, 8, 8]})
    >>> net(torch.rand(5, 1, 8, 8)).shape
    torch.Size([5, 3])
    >>> describe_network(net)
    {'name': 'mlp', 'outputs': 3, 'shape': [1, 8, 8], 'mirror': False, 'widths': [128]}
    """
    plain = _plain(settings)
    name = plain.get("name") if isinstance(plain, dict) else None
    if not isinstance(name, str):
        raise LogifoldError(f"A network's settings must be a mapping with a `name`, not {settings!r}.")
    if name == "custom":
        return _custom(plain, build or {})
    builders = BUILDERS | COMPOSITES | {configured.NAME: _configured}
    builder = _torchvision if name.startswith(vision.PREFIX) else builders.get(name)
    if builder is None:
        raise LogifoldError(
            f"There is no network {name!r}. Choose {listing(BUILDERS)} or 'torchvision:NAME'."
        )
    net = builder(plain, build or {})
    vars(net)[_RECORD] = (plain, structure(net))
    return net


def describe_network(module: nn.Module) -> dict[str, Any] | None:
    """The complete settings from which `build_network` makes the same network, if there are any.

    It knows what `build_network` made, and the classifiers of torchvision and transformers, unless their
    layers have changed since.
    """
    module = getattr(module, "_orig_mod", module)
    settings, built = vars(module).get(_RECORD, (None, None))
    if settings is None or built != structure(module):
        return vision.recognise(module) or configured.recognise(module)
    settings = copy.deepcopy(settings)
    if isinstance(module, Classifier) and "mirror" in settings:
        settings["mirror"] = bool(module.mirror)
    return settings


def build_keys(settings: Any) -> set[str]:
    """The keys of ``build`` that a network's settings need, those of its parents included."""
    if isinstance(settings, Mapping) and settings.get("name") == "custom":
        return {settings["run"]}
    parts = (
        settings.values() if isinstance(settings, Mapping) else settings if isinstance(settings, list) else ()
    )
    return {key for part in parts for key in build_keys(part)}


def _custom(settings: Mapping[str, Any], build: Build) -> nn.Module:
    """With ``whole``, a `Chart` is kept around its network, since its hooks or its step are called."""
    run = settings.get("run")
    if not isinstance(run, str) or run not in build:
        raise LogifoldError(
            f"The run {run!r} has a network that logifold cannot rebuild by itself. "
            f"Pass build={{{run!r}: module}}, with the module or a function that makes it."
        )
    given = build[run]
    net = given() if callable(given) and not isinstance(given, nn.Module) else given
    if not isinstance(net, nn.Module):
        raise LogifoldError(
            f"build[{run!r}] gave a {type(net).__name__}. Pass a module, or a function that returns one."
        )
    return own_copy(bare_network(net, bool(settings.get("whole"))), is_fresh=not isinstance(given, nn.Module))


def own_copy(network: nn.Module, is_fresh: bool = False) -> nn.Module:
    """A copy that has all its layers. One that ``is_fresh`` from a function keeps its compiled parts."""
    # A function may return the caller's own module, or build around layers that others share.
    if not (is_fresh and is_compiled(network)):
        network = copy_network(network)
    if overrides(network, "configure_model"):
        network.configure_model()  # type: ignore[operator]
    return network


def _plain(value: Any) -> Any:
    """Copy settings, with OmegaConf's containers and tuples as dicts and lists."""
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, str):
        return [_plain(item) for item in value]
    return value
