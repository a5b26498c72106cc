"""Sends weights to running inference engines, and proves that they arrived."""

from reloom.sync._report import CheckReport, UpdateReport
from reloom.sync._sglang import SGLang
from reloom.sync._vllm import VLLM
from reloom.sync._vllm_worker import VLLMWorker

__all__ = ["VLLM", "CheckReport", "SGLang", "UpdateReport", "VLLMWorker"]
