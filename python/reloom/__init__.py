"""Moves the weights of language models between stacks, at disk speed and in constant memory."""

from reloom import _core
from reloom._error import Error
from reloom._opening import convert, open
from reloom._patches import PatchReport, diff
from reloom._ranks import MegatronParallel, from_megatron_ranks
from reloom._verify import Finding, LogitsReport, RepairReport, Verdict, repair, verify
from reloom._weights import QuantizationError, SaveReport, Weights

__all__ = [
    "Error",
    "Finding",
    "LogitsReport",
    "MegatronParallel",
    "PatchReport",
    "QuantizationError",
    "RepairReport",
    "SaveReport",
    "Verdict",
    "Weights",
    "convert",
    "diff",
    "from_megatron_ranks",
    "open",
    "repair",
    "verify",
]
__version__: str = _core.version()
