"""A fit's means of weights and views: checked before it starts, and made on rank 0 when it ends."""

from typing import Any

from lightning import LightningModule, Trainer
from lightning.pytorch.utilities.seed import isolate_rng

from logifold.errors import LogifoldError
from logifold.models.calling.batches import Unpack
from logifold.models.calling.copying import UncopyableError, bare_network
from logifold.models.calling.state import weights_of
from logifold.models.views import plan_views
from logifold.society.derived.bench import Bench
from logifold.society.derived.means import RunningMean, add_means
from logifold.society.derived.ranking import ranked
from logifold.society.derived.views import add_views, require_sound, viewed
from logifold.society.inference.loading import Networks
from logifold.society.member import Member
from logifold.society.society import Society
from logifold.training.harvest.validating import validating
from logifold.voting.metrics import Metric


class Deriving:
    """What `Harvest` does for ``average`` and ``views``. It is false if neither was asked for."""

    def __init__(self, who: str, average: bool, views: Any) -> None:
        if not isinstance(average, bool):
            raise LogifoldError(f"{who}: `average` must be True or False, not {average!r}.")
        self.who, self.average, self.views = who, average, views if plan_views(views)[0] else None
        self.running = RunningMean()

    def __bool__(self) -> bool:
        return self.average or self.views is not None

    def follow(self, trainer: Trainer, module: LightningModule, template: Member) -> None:
        """Called after each training step."""
        if self.average and trainer.is_global_zero and self.running.is_due(trainer.global_step):
            network = bare_network(module, "hooks" in (template.network or {}))
            self.running.update(trainer.global_step, weights_of(network))

    def bench(self, trainer: Trainer, society: Society, run: str, val: Any, unpack: Unpack | None) -> Bench:
        """Where a copy of the module tries other weights and inputs."""
        networks = Networks(society, {run: trainer.lightning_module})
        networks.to(trainer.strategy.root_device)
        return Bench(networks, trainer.train_dataloader, val, unpack, getattr(trainer, "datamodule", None))

    def check(self, trainer: Trainer, bench: Bench, template: Member) -> None:
        """Refuse now what would fail after the last epoch."""
        with isolate_rng(), validating(trainer):
            try:
                has_norms = bool(bench.norms(template))
            except UncopyableError as error:
                cause = error.__cause__
                raise LogifoldError(
                    f"{self.who} tries means and views in a copy of the module, which cannot be copied "
                    f"({cause}). Add them after the fit, with logifold.evolution.average and add_views."
                ) from error
            if self.views is not None:
                inputs = bench.first_val_inputs(template)
                require_sound(bench.networks, viewed(bench.networks, template, self.views), inputs)
            if self.average and has_norms:
                self._require_training_inputs(bench, template)

    def _require_training_inputs(self, bench: Bench, template: Member) -> None:
        batches = bench.train_inputs(template)
        try:
            weights = weights_of(bench.networks.module(template))
            bench.networks.outputs_with(template, weights, [next(batches)])
        except Exception as error:  # The user's own code runs here, and may raise anything.
            raise LogifoldError(
                f"{self.who}: a mean's batch norm is measured on training inputs, but a training batch "
                f"cannot be read as a validation batch is ({error}). Pass an `unpack` that reads both, or "
                f"average=False."
            ) from error
        finally:
            batches.close()

    def finish(self, trainer: Trainer, bench: Bench, run_id: str | None, metric: Metric) -> None:
        """Add the means, then the views of the best network."""
        society = bench.society
        own = [member for member in society.members.values() if member.run_id == run_id]
        with isolate_rng(), validating(trainer):
            epochs = [member for member in own if not member.is_derived and society.is_whole(member)]
            if not (epochs := [member for member in epochs if not bench.networks.obstacle(member)]):
                return
            means = add_means(bench, epochs, metric, self.running) if self.average else []
            if self.views is not None:
                add_views(bench, ranked(society, [*epochs, *means], metric)[0], self.views)
