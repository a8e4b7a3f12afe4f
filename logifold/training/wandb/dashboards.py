"""The report's views in W&B, as its own tables and charts. docs/reports.md lists the keys."""

import io
import warnings
from contextlib import suppress
from copy import copy
from dataclasses import dataclass
from typing import Any

import torch
from lightning import Trainer
from torch import Tensor
from torch.utils.data import DataLoader

from logifold.members.loaders import planned_rows, sample_ids
from logifold.models.batches import tensors_in
from logifold.models.layout import Unpack, labelled
from logifold.report.evaluation import Evaluation
from logifold.report.views.view import Grid, Plot, Row, View
from logifold.training.either import either
from logifold.training.ranks import each_loader

#: The tables that W&B also draws as bars: the keys of each bar's name and length.
BARS = {"methods": ("method", "accuracy"), "contributions": ("chart", "weight")}
MOST_BARS = 30


@dataclass(frozen=True)
class _Inputs:
    """Reads a few rows of the data set again, so that no input has to be kept."""

    loader: DataLoader[Any]
    unpack: Unpack | None

    def __call__(self, rows: Tensor) -> Tensor | None:
        # A data set may augment at random, which must not shift the caller's seeded stream.
        with torch.random.fork_rng(devices=[]):
            # One at a time, since rows that the loader never puts together may not stack.
            batches = [self.loader.collate_fn([self.loader.dataset[row]]) for row in rows.tolist()]
        found = [tensors_in(labelled(batch, self.unpack)[0]) for batch in batches]
        if any(len(own) != 1 or own[0].shape != (1, *found[0][0].shape[1:]) for own in found):
            return None
        return torch.cat([own[0] for own in found]).detach().cpu()


def log_views(
    evaluation: Evaluation, trainer: Trainer, stage: str, unpack: Unpack | None, log_inputs: bool
) -> None:
    """Called on every rank at the end of a pass. Only a W&B logger makes it cost anything."""
    (loader,) = each_loader(trainer.test_dataloaders if stage == "test" else trainer.val_dataloaders)
    # The evaluation's rows are the data set's own only after a whole pass in a known order.
    if planned_rows(loader) is not None and len(loader.dataset) == len(evaluation.vote):
        evaluation.ids = sample_ids(loader.dataset)
        if loader.batch_sampler is not None:
            evaluation.read_inputs = _Inputs(loader, unpack)
    evaluation.read_validation = _validation_inputs(evaluation, trainer, unpack)
    # `validate` is meant for the validation rows, which need no warning there.
    if trainer.is_global_zero and (stage == "test" or not evaluation.fitted_rows):
        for alarm in evaluation.alarms():
            warnings.warn(alarm, stacklevel=1)
    for logger in trainer.loggers if trainer.is_global_zero else ():
        if isinstance(logger, either("loggers", "WandbLogger")):
            import wandb

            rule = evaluation.methods.rule
            vote = {"rule": rule.name, "accuracy": rule.accuracy, "charts": len(rule.atlas.charts)}
            logger.log_hyperparams({"vote": vote})
            shown = evaluation if log_inputs else _without_inputs(evaluation)
            media: dict[str, Any] = {f"{stage}/report": wandb.Html(io.StringIO(shown.html()), inject=False)}
            for key, view in shown.views().items():
                media[f"{stage}/tables/{key}"] = _table(view.rows)
                if (chart := _chart(key, view)) is not None:
                    media[f"{stage}/charts/{key}"] = chart
            logger.log_metrics(media, step=trainer.global_step)


def _without_inputs(evaluation: Evaluation) -> Evaluation:
    """A copy that can read no input and knows rows only by their positions, so no view can show more."""
    # These carry the ids that the society stores.
    suspects = [row | {"id": row["row"]} for row in evaluation.wrong_labels]
    bare = copy(evaluation)
    bare.wrong_labels = suspects
    bare.ids = None
    bare.validation_ids = None
    bare.read_inputs = None
    bare.read_validation = None
    bare._views = None
    return bare


def _validation_inputs(evaluation: Evaluation, trainer: Trainer, unpack: Unpack | None) -> Any:
    """Reads the validation rows, if they are those of this pass or of the Trainer's data module."""
    evidence = evaluation.methods.evidence
    if evaluation.fitted_rows == len(evidence.labels) and evidence.labels.equal(evaluation.labels):  # type: ignore[arg-type]
        return evaluation.read_inputs
    # A data module need not have set up its validation data for a test.
    with suppress(Exception):
        (val,) = each_loader(trainer.datamodule.val_dataloader())  # type: ignore[attr-defined]
        ids = getattr(evaluation.society and evaluation.society.validation, "sample_ids", None)
        # Only ids prove that these are the rows, and a wrong picture would be worse than none.
        if ids and sample_ids(val.dataset) == ids:
            return _Inputs(val, unpack)
    return None


def _table(rows: list[Row], columns: list[str] | None = None) -> Any:
    import wandb
    from PIL import Image

    def cell(value: Any) -> Any:
        return wandb.Image(Image.open(io.BytesIO(value))) if isinstance(value, bytes) else value

    keys: list[Any] = columns or list(rows[0])
    return wandb.Table(columns=keys, data=[[cell(row[key]) for key in keys] for row in rows])


def _chart(key: str, view: View) -> Any:
    import wandb

    picture = view.picture
    if isinstance(picture, Plot):
        table = _table(view.rows, [picture.x, picture.y, picture.by])
        if picture.kind == "map":
            return wandb.plot.scatter(table, picture.x, picture.y, title=view.title)
        return wandb.plot.line(table, picture.x, picture.y, stroke=picture.by, title=view.title)
    if key in BARS:
        return wandb.plot.bar(_table(view.rows[:MOST_BARS], list(BARS[key])), *BARS[key], title=view.title)
    if key == "confusion" and isinstance(picture, Grid):
        counts = [
            {"Actual": label, "Predicted": answer, "nPredictions": int(cell.text) if cell else 0}
            for label, cells in zip(picture.row_names, picture.cells, strict=True)
            for answer, cell in zip(picture.column_names, cells, strict=True)
        ]
        fields = {field: field for field in counts[0]}
        return wandb.plot_table("wandb/confusion_matrix/v1", _table(counts), fields, {"title": view.title})
    return None
