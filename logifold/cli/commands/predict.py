"""Let a society answer on image files, folders of images and arrays.

Images are brought to the shape of the society's data, with values in 0..1. For a society that was made in
Python from other inputs, give shape= or prepare=; without either, arrays reach its networks as they are."""

import os
import shlex
from bisect import bisect_right
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING, Any

from logifold.cli.commands.add import Settings as WithData
from logifold.cli.commands.add import imported, input_shape, named_network, running
from logifold.cli.settings import read_settings
from logifold.cli.trainers import TrainerSettings, make_trainer
from logifold.errors import LogifoldError, listing

if TYPE_CHECKING:
    from torch import Tensor

    from logifold.society.member import Member
    from logifold.society.society import Society

ARGUMENTS = ("SOCIETY", "INPUTS...")


@dataclass
class Settings(TrainerSettings):
    #: A saved committee or a run, to vote in place of all the active members.
    committee: str | None = None
    #: For each run whose network the society cannot rebuild: build.RUN=module:function, timm:NAME or hf:NAME.
    build: dict[str, str] = field(default_factory=dict)
    #: [channels, height, width] of the images, if the society does not know it.
    shape: list[int] | None = None
    #: module:name of your own transform from a PIL image to a tensor, as ImageFolder takes it.
    prepare: str | None = None
    #: The array to take from a file of several.
    key: str | None = None
    batch_size: int = 128

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.batch_size < 1:
            raise LogifoldError(f"`batch_size` must be 1 or more, not {self.batch_size}.")
        if self.shape is not None and (
            len(self.shape) != 3 or self.shape[0] not in (1, 3) or min(self.shape) < 1
        ):
            raise LogifoldError(
                f"`shape` must be [channels, height, width] with 1 or 3 channels, not {self.shape}."
            )
        if self.shape is not None and self.prepare is not None:
            raise LogifoldError("`prepare` gives the images their shape. Leave `shape` out.")


def main(path: str, *rest: Any) -> None:
    *paths, overrides = rest
    settings = read_settings(Settings, overrides)

    from torch.utils.data import DataLoader

    from logifold.cli.finishing import console
    from logifold.report.results import predictions_csv, write_files
    from logifold.society.society import Society
    from logifold.training.module import LogifoldModule
    from logifold.training.ranks import on_rank_zero

    society = Society(path)
    members = society.members
    voters = [
        members[name] for name in society.select(settings.committee) if members[name].weights is not None
    ]
    if not voters:
        raise LogifoldError(
            f"No member of {path} has weights to run on new inputs. Add a model, or vote on saved "
            "outputs with `logifold vote` or society.vote."
        )
    inputs: Any = _Inputs(
        paths, settings, None if settings.prepare else settings.shape or _shape(society, voters)
    )
    build = read_build(settings.build, society, voters)
    module = LogifoldModule(society, settings.rule, settings.accuracy, settings.committee, build)
    trainer = make_trainer(settings.trainer, fast_dev_run=False, limit_predict_batches=1.0)
    if len(inputs) < trainer.world_size:
        # Lightning cannot predict with a rank that has no row.
        alone = {"devices": 1, "num_nodes": 1, "strategy": "auto"}
        trainer = make_trainer(settings.trainer, fast_dev_run=False, limit_predict_batches=1.0, **alone)
    elif trainer.world_size > 1:
        inputs.require_readable()
    with running("A network", "Check that the inputs are like those it was trained on."):
        batches = trainer.predict(module, DataLoader(inputs, settings.batch_size), return_predictions=True)
    vote = module.gather(batches)

    def deliver() -> None:
        write_files(settings.folder, {"predictions.csv": predictions_csv(vote, inputs.names())})
        accepted = "" if settings.accuracy is None else f", {int(vote.accepted.sum()):,} accepted"
        console().print(
            f"{settings.folder / 'predictions.csv'}: {len(vote):,} rows{accepted}", soft_wrap=True
        )

    on_rank_zero(trainer, deliver)


def read_build(typed: dict[str, str], society: "Society", voters: "list[Member]") -> dict[str, Any]:
    """The networks that the user names. What a society says of a member's origin is only ever a hint."""
    runs = {member.run: member for member in society.members.values()}
    if unknown := [run for run in typed if run not in runs]:
        raise LogifoldError(f"`build` names {listing(unknown)}, but the society's runs are {listing(runs)}.")
    for member in voters:
        network = member.network or {}
        run = (
            network["run"] if network.get("name") == "custom" else member.transform == "custom" and member.run
        )
        if run and run not in typed:
            model = member.lineage.settings.get("model", "module:function")
            setting = (
                f"build.{run}={model}" if run.replace("-", "_").isidentifier() else f"build={ {run: model} }"
            )
            raise LogifoldError(
                f"The run {run!r} has a network or preprocessing that is not stored. Name it, as in "
                f"{shlex.quote(setting)}, or leave it out with committee=."
            )
    build = {}
    for run, text in typed.items():
        outputs = (runs[run].merge or {}).get("width", len(runs[run].targets))
        size = runs[run].lineage.settings.get("size")
        build[run] = named_network(text, False, outputs, input_shape(runs[run]), size)
    return build


def _shape(society: "Society", voters: "list[Member]") -> list[int] | None:
    """The shape of the society's images, if every voter is known to take them in 0..1."""
    from logifold.cli.origin import settings_with_data
    from logifold.data.load import load_data

    shapes = [input_shape(member) for member in voters]
    known = [shape for shape in shapes if shape is not None]
    if known and all(shape == known[0] for shape in shapes):
        return known[0]
    if not society._store.read_note("data"):
        return None
    return known[0] if known else load_data(settings_with_data(WithData, society, []).data).shape


class _Inputs:
    """A data set of all the inputs, each read only when it is asked for."""

    def __init__(self, paths: list[str], settings: Settings, shape: list[int] | None) -> None:
        self.shape, self.prepare = shape, imported(settings.prepare) if settings.prepare else None
        #: Each part's name, its image file or its (rows, ...) array, and what turns that into 0..255.
        self.parts: list[tuple[str, Any, int]] = []
        for text in paths:
            self._find(Path(text).expanduser(), settings.key)
        self.starts = [
            0,
            *accumulate(1 if isinstance(part, Path) else len(part) for _, part, _ in self.parts),
        ]

    def _find(self, path: Path, key: str | None) -> None:
        from logifold.data.pixels import find_images
        from logifold.society.pools.files import File

        if not path.exists():
            hint = " `logifold predict --help` lists the settings." if "=" in str(path) else ""
            raise LogifoldError(f"There is no file or folder {path}. Correct the path.{hint}")
        if path.is_file() and (file := File(path, "Inputs", key=key)).format is not None:
            self.parts.append((str(path), *self._array(file)))
            return
        if not (files := find_images(path) if path.is_dir() else [path]):
            raise LogifoldError(f"{path} holds no images. Name image files, a folder of them, or an array.")
        if self.shape is None and self.prepare is None:
            raise LogifoldError(
                "The society does not know how its images were prepared. Give shape=[channels,height,width] "
                "if its networks take images in 0..1, or prepare=module:name for your own transform."
            )
        self.parts += [(str(image), image, 1) for image in files]

    def _array(self, file: Any) -> tuple[Any, int]:
        import numpy as np

        from logifold.data.arrays import _layout
        from logifold.society.pools.arrays import read_array

        if file.is_table:
            raise file.refusal("a table is no input. Save it with numpy.save, or vote on outputs as a pool.")
        array, _ = read_array(file)
        if array.dtype.kind in "SU" or not np.isfinite([least := array.min(), most := array.max()]).all():
            raise file.refusal("the array holds text, NaN or infinity. Save finite numbers.")
        if self.shape is None and self.prepare is None:
            return array, 1
        if self.shape is not None and self.shape[0] == 3 and array.ndim == 3 and 3 in array.shape[::2]:
            sides = array.shape[1:] if array.shape[0] == 3 else array.shape[:2]
            if array.shape[2] == 3 or list(sides) == self.shape[1:]:
                raise file.refusal(
                    f"an array shaped {array.shape} could be one colour image or several grey ones. Save it "
                    "with an axis for the rows and one for the channels."
                )
        # Decided for the whole file, since one dark image of 0..255 looks like an image of 0..1.
        factor = 255 if array.dtype.kind in "bf" and most <= 1 else 1
        whole = factor == 255 or array.dtype.kind != "f" or not any((row % 1).any() for row in array)
        if least < 0 or most > 255 or not whole:
            raise file.refusal(
                f"its values run from {least} to {most}. Save the images unnormalized: as whole numbers in "
                "0..255, or as floats in 0..1."
            )
        return _layout(array, str(file)), factor

    def __len__(self) -> int:
        return self.starts[-1]

    def __getitem__(self, row: int) -> "Tensor":
        import numpy as np
        import torch
        from torchvision.transforms.functional import to_pil_image

        from logifold.data.pixels import _opened, conform, read_images

        number = bisect_right(self.starts, row) - 1
        _, part, factor = self.parts[number]
        if isinstance(part, Path):
            if self.prepare is None:
                return read_images([part], self.shape or [])[0] / 255
            with _opened(part) as file:
                image = file.convert("RGB")
        else:
            values = np.array(part[row - self.starts[number]], dtype=part.dtype.type)
            if self.shape is None and self.prepare is None:
                return torch.from_numpy(values)
            pixels = torch.from_numpy((values.astype(np.float32) * factor).round().astype(np.uint8))
            if self.prepare is None:
                return conform(pixels[None], self.shape or [])[0] / 255
            image = to_pil_image(pixels).convert("RGB")
        with running("`prepare`", "It must turn one PIL image into a tensor."):
            return self.prepare(image)

    def require_readable(self) -> None:
        """Open every image now: a rank that met a bad one alone would leave the others waiting."""
        from logifold.data.pixels import natural_shape

        natural_shape([part for _, part, _ in self.parts if isinstance(part, Path)])

    def names(self) -> list[object]:
        """A file's path, or an array's row: counted from 0, after its path unless it is the only input."""
        names: list[object] = []
        for name, part, _ in self.parts:
            name = os.fsencode(name).decode(errors="backslashreplace")
            if isinstance(part, Path):
                names.append(name)
            else:
                names += (
                    range(len(part))
                    if len(self.parts) == 1
                    else (f"{name}:{row}" for row in range(len(part)))
                )
        return names
