"""The config: its schema, its files and its error messages. Nothing here imports torch."""

from samestep.config.duration import Duration, Length
from samestep.config.load import load_config
from samestep.config.schema import Config

__all__ = ["Config", "Duration", "Length", "load_config"]
