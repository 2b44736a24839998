"""`Trainer`, under the name by which programs import it."""

from samestep.trainer.trainer import Trainer

__all__ = ["Trainer"]
