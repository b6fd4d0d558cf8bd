"""`read_model`, until its callers import it from `load`."""

from edgemake.checkpoint.load import read_model

__all__ = ["read_model"]
