"""Orbax's arguments for saving and restoring a `Loader` or a `GlobalIterator`."""

from hostglobal.integrations.orbax import Restore, Save
from hostglobal.integrations.orbax import StreamHandler as StreamHandler

__all__ = ["Restore", "Save"]
