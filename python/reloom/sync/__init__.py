"""Sends weights to running inference engines, through their own update protocols."""

from reloom.sync._check import CheckReport
from reloom.sync._engine import UpdateReport
from reloom.sync._sglang import SGLang
from reloom.sync._vllm import VLLM
from reloom.sync._vllm_worker import VLLMWorker

__all__ = ["VLLM", "CheckReport", "SGLang", "UpdateReport", "VLLMWorker"]
