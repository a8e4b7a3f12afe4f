"""Which images to load, how to split them, and how to augment them."""

from dataclasses import dataclass

from logifold.errors import LogifoldError
from logifold.setting import setting


@dataclass
class Part:
    """One data set of a union. A size that is left out is that of the union's settings."""

    name: str = "digits"
    val: float | None = None
    max_train: int | None = None
    max_val: int | None = None
    max_test: int | None = None
    collapse: str | None = setting(None, "Put every image in one class of this name.")
    prefix: str | None = setting(
        None,
        'Put before each class name. By default "NAME/" if a name is also another part\'s; "" merges the '
        "two.",
    )

    def __post_init__(self) -> None:
        _check_sizes(self)


@dataclass
class DataSettings:
    """The settings under ``data``. In a union, the sizes apply to each part."""

    name: str = setting(
        "digits",
        "digits, mnist, fashion_mnist, cifar10, cifar100, or the path of a .npz file or of a folder of "
        "images.",
    )
    root: str = setting("data", "Where NAME.npz is looked for, and where torchvision downloads to.")
    parts: list[Part] = setting([], "A union of these, in place of `name`.")
    val: float = setting(
        0.2,
        "Training rows held out for validation, unless the data has its own: a share below 1, or a count.",
    )
    test: float = setting(
        0.2, "Rows held out for the test, unless the data has its own: a share below 1, or a count."
    )
    max_train: int | None = setting(None, "The most rows kept of each split, after splitting.")
    max_val: int | None = None
    max_test: int | None = None
    seed: int = setting(0, "Chooses the splits.")
    batch_size: int = 128
    size: int | None = setting(
        None,
        "Resize to this many pixels a side, and convert to 1 or 3 channels. By default as the images are.",
    )
    channels: int | None = None
    shift: int = setting(
        0, "Move training images by up to this many pixels, mirror them, and blank a square of this side."
    )
    flip: bool = False
    cutout: int = 0

    def __post_init__(self) -> None:
        _check_sizes(self)
        _check_share("test", self.test)
        check_least("batch_size", self.batch_size, 1)
        check_least("size", self.size, 2)
        for key in ("seed", "shift", "cutout"):
            check_least(key, getattr(self, key), 0)
        if self.channels not in (None, 1, 3):
            raise LogifoldError(f"The data's `channels` must be 1 or 3, not {self.channels!r}.")


def check_least(key: str, value: int | None, least: int) -> None:
    """Refuse a setting that is given, and is not a whole number of at least ``least``."""
    if value is not None and not (isinstance(value, int) and value >= least):
        raise LogifoldError(f"The data's `{key}` must be a whole number, {least} or more, not {value!r}.")


def _check_sizes(settings: Part | DataSettings) -> None:
    _check_share("val", settings.val)
    for key in ("max_train", "max_val", "max_test"):
        check_least(key, getattr(settings, key), 1)


def _check_share(key: str, value: float | None) -> None:
    if value is not None and not (0 < value < 1 or (value >= 1 and value % 1 == 0)):
        raise LogifoldError(
            f"The data's `{key}` must be a share between 0 and 1, or a number of rows, not {value!r}."
        )
