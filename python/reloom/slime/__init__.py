"""Hooks for slime, which needs no fork:

--custom-megatron-init-path reloom.slime.init
--custom-model-provider-path reloom.slime.model_provider
"""

from reloom.slime._hooks import init
from reloom.slime._provider import model_provider

__all__ = ["init", "model_provider"]
