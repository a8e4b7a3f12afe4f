"""Classifiers of torchvision, timm and Hugging Face by name, with their own preprocessing and label names."""

from collections.abc import Callable
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from logifold.errors import LogifoldError, listing
from logifold.models.reference import vision
from logifold.models.reference.classifier import check_count

LIBRARIES = ("torchvision", "timm", "hf")
Prepared = tuple[nn.Module, Callable[[Any], Any]]
#: torchvision sets these only when it loads weights, and without them the same weights answer differently.
_AS_PRETRAINED = {
    "googlenet": {"transform_input": True, "aux_logits": False},
    "inception_v3": {"transform_input": True},
}


def load_pretrained(name: str, size: int | None = None) -> Prepared:
    """A trained classifier and its preprocessing, which its library downloads unless it has them.

    Args:
        name: ``torchvision:NAME``, ``timm:NAME``, or ``hf:NAME`` for a Hugging Face model or its folder.
        size: The side in pixels at which a torchvision or timm model sees images, if not its own.

    The preprocessing takes (rows, channels, height, width) images in 0..1, or a text model's strings.
    """
    return library_network(name, size, trained=True)


def library_network(name: str, size: int | None, trained: bool, outputs: int | None = None) -> Prepared:
    """As `load_pretrained`. Unless ``trained``, the weights are fresh and ``outputs`` may size the head."""
    library, _, model = name.partition(":")
    if library not in LIBRARIES or not model:
        raise LogifoldError(f"{name!r} names no model. Write torchvision:NAME, timm:NAME or hf:NAME.")
    if size is not None:
        check_count("size", size, 4096, least=8)
    load = {"torchvision": _torchvision, "timm": _timm, "hf": _hugging_face}[library]
    try:
        with torch.random.fork_rng(devices=[]):
            network, transform = load(model, size, trained, outputs)
    except LogifoldError:
        raise
    # Each library has its own errors for a wrong name and for a lost connection.
    except Exception as error:
        cause = " ".join(str(error).split())[:300]
        raise LogifoldError(
            f"{name} cannot be loaded ({cause}). Check the name and the connection."
        ) from error
    return network.eval(), transform


def label_names(network: nn.Module, width: int) -> list[list[str]] | None:
    """What a network calls each of its ``width`` outputs: the full name first, then any synonyms."""
    names: list[list[str]] = []
    if labels := getattr(getattr(network, "config", None), "id2label", None):
        names = [_synonyms(labels.get(position, "")) for position in range(len(labels))]
    elif hasattr(network, "pretrained_cfg"):
        names = _timm_names(network)
    elif type(network).__module__.startswith("torchvision.models."):
        from torchvision.models import ResNet18_Weights

        names = [[name] for name in ResNet18_Weights.DEFAULT.meta["categories"]]
    return names if len(names) == width else None


def _synonyms(name: str) -> list[str]:
    return [str(name), *str(name).split(", ")]


def _timm_names(network: Any) -> list[list[str]]:
    from timm.data import ImageNetInfo, infer_imagenet_subset

    if names := network.pretrained_cfg.get("label_names"):
        return [[str(name)] for name in names]
    if (subset := infer_imagenet_subset(network)) is None:
        return []
    info = ImageNetInfo(subset)
    return [[*_synonyms(info.label_name_to_description(synset)), synset] for synset in info.label_names()]


def optional(package: str, extra: str) -> ModuleType:
    """A package that an extra installs."""
    try:
        return import_module(package)
    except ImportError as error:
        raise LogifoldError(f"This model needs {package}. Run: pip install 'logifold[{extra}]'") from error


def _torchvision(name: str, size: int | None, trained: bool, outputs: int | None) -> Prepared:
    from torchvision import models
    from torchvision.transforms import v2

    name, _, version = name.partition(".")
    network = vision.bare(name, outputs or 1000, **_AS_PRETRAINED.get(name, {}))
    weights = models.get_model_weights(name)[version or "DEFAULT"]
    if trained:
        network = models.get_model(name, weights=weights)
    preset = weights.transforms()
    if size is not None:
        margin = preset.resize_size[0] / preset.crop_size[0]
        preset = weights.transforms(crop_size=size, resize_size=round(size * margin))
    return network, nn.Sequential(v2.RGB(), preset)


def _timm(name: str, size: int | None, trained: bool, outputs: int | None) -> Prepared:
    timm = optional("timm", "timm")
    from torchvision.transforms import Compose, v2

    name = name.removeprefix("timm/")
    name = f"hf-hub:{name}" if "/" in name and ":" not in name else name
    network = timm.create_model(name, pretrained=trained, num_classes=outputs)
    if not network.num_classes:
        raise LogifoldError(f"timm's {name} gives features and has no classifier. Train a head for it first.")
    config = timm.data.resolve_model_data_config(network)
    channels = config["input_size"][0]
    if size is not None:
        config["input_size"] = (channels, size, size)
    steps = timm.data.create_transform(**config).transforms
    # The images are tensors already, and the other steps are ones that a society can store.
    steps = [step for step in steps if not type(step).__name__.endswith("ToTensor")]
    return network, Compose([v2.Grayscale() if channels == 1 else v2.RGB(), *steps])


def _hugging_face(name: str, size: int | None, trained: bool, outputs: int | None) -> Prepared:
    if size is not None:
        raise LogifoldError("A Hugging Face model's processor sets its size. Leave `size` out.")
    library, no_code = optional("transformers", "huggingface"), {"trust_remote_code": False}
    config = library.AutoConfig.from_pretrained(name, **no_code)
    is_image = type(config) in library.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING
    family = (
        library.AutoModelForImageClassification if is_image else library.AutoModelForSequenceClassification
    )
    if trained:
        network, report = family.from_pretrained(
            name, dtype=torch.float32, output_loading_info=True, **no_code
        )
        if missing := sorted(report["missing_keys"]):
            raise LogifoldError(
                f"{name} is not a trained classifier: it lacks {listing(missing, 3)}. Train its head first."
            )
    else:
        if outputs not in (None, config.num_labels):
            config.num_labels = outputs
        network = family.from_config(config, dtype=torch.float32, **no_code)
    reader = (library.AutoImageProcessor if is_image else library.AutoTokenizer).from_pretrained(
        name, **no_code
    )

    def process(images: Tensor) -> dict[str, Tensor]:
        pixels = (images * 255).round().byte() if images.is_floating_point() else images
        pixels = pixels.cpu().expand(-1, getattr(config, "num_channels", 3), -1, -1)
        return dict(reader(images=list(pixels), input_data_format="channels_first", return_tensors="pt"))

    def tokenize(texts: Any) -> dict[str, Tensor]:
        return dict(reader(list(texts), padding=True, truncation=True, return_tensors="pt"))

    return network, process if is_image else tokenize
