"""Sends weights to running inference engines, through their own update protocols."""

from reloom.sync._check import CheckReport
from reloom.sync._sglang import SGLang

__all__ = ["CheckReport", "SGLang"]
