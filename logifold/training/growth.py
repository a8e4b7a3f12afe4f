"""Logging a society's growth during training."""

import time
import warnings

from lightning import Trainer

from logifold.errors import DamageError
from logifold.members.member import Member
from logifold.report.growth import GrowthEstimator
from logifold.society.membership import Membership

#: An estimate that takes longer than this many seconds is repeated only within this share of the time.
CHEAP, SHARE = 0.5, 0.025
#: An estimate looks at every member, so one more joining passes without it for each so many of them.
MEMBERS_PER_REST = 25


class Growth:
    """Logs through any logger, on rank 0. With no logger it does nothing."""

    def __init__(self) -> None:
        self._estimators: dict[str, GrowthEstimator] = {}
        self._rest_until, self._skipped = 0.0, 0

    def log(self, trainer: Trainer, society: Membership, member: Member) -> None:
        """Called after a member has joined."""
        if not trainer.loggers:
            return
        metrics: dict[str, float] = {"society/size": (size := society.count_as_writer())}
        rested = time.monotonic() >= self._rest_until and self._skipped >= size // MEMBERS_PER_REST
        self._skipped += 1
        # A sweep reads the last value, so the last epoch is always measured.
        if rested or trainer.current_epoch + 1 >= (trainer.max_epochs or 0) > 0:
            start, self._skipped = time.thread_time(), 0
            try:
                metrics |= self._accuracies(society)
            except DamageError as error:
                warnings.warn(f"The society's accuracy is not logged: {error}", stacklevel=1)
            cost = time.thread_time() - start
            self._rest_until = time.monotonic() + cost / SHARE if cost > CHEAP else 0.0
        for logger in trainer.loggers:
            logger.log_metrics(metrics, step=trainer.global_step)

    def _accuracies(self, society: Membership) -> dict[str, float]:
        # People stop runs and sweep by these numbers, so the calibration rows stay out of them.
        evidence = society.evidence().for_choosing()
        if not evidence.atlas.charts:
            return {}
        if (key := getattr(society.validation, "key", "")) not in self._estimators:
            self._estimators = {key: GrowthEstimator(len(evidence.labels), len(evidence.atlas.classes))}
        standing = self._estimators[key].measure(evidence, list(evidence.atlas.charts))
        metrics = {"society/best_member_accuracy": standing.best_member}
        return metrics if standing.society is None else metrics | {"society/accuracy": standing.society}
