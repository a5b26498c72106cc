"""transformers models from any checkpoint, with experts that can stay packed."""

from reloom.torch._experts import PackedExperts
from reloom.torch._load import load
from reloom.torch._packed import PackedTensor

__all__ = ["PackedExperts", "PackedTensor", "load"]
