"""Exports, saves and loads a model that is spread over the ranks of a trainer. Needs torch."""

from reloom.distributed._live import LiveModel
from reloom.distributed._reload import ReloadReport

__all__ = ["LiveModel", "ReloadReport"]
