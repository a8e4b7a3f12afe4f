"""Logging a society's growth during training."""

from lightning import Trainer

from logifold.society.member import Member
from logifold.society.society import Society


class Growth:
    """Logs through any logger, on rank 0."""

    def log(self, trainer: Trainer, society: Society, member: Member) -> None:
        """Called after a member has joined."""
        for logger in trainer.loggers:
            logger.log_metrics({"society/size": len(society)}, step=trainer.global_step)
