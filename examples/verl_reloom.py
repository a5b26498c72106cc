"""Has verl's Megatron engine export its weights through Reloom. See docs/trainers.md.

Put this file on the workers' PYTHONPATH, and set VERL_USE_EXTERNAL_MODULES=verl_reloom.
"""

from verl.utils.megatron_utils import load_megatron_model_to_gpu
from verl.workers.engine.megatron.transformer_impl import MegatronEngine

from reloom.distributed import LiveModel


def get_per_tensor_param(engine, **options):
    """Every rank gets every tensor, as verl expects. The second result is for LoRA."""
    if engine.peft_cls is not None or engine._qat_enabled:
        raise NotImplementedError("LoRA and quantization-aware training need verl's own export")
    load_megatron_model_to_gpu(engine.module, load_grad=False)
    if not hasattr(engine, "live_model"):  # It keeps its plan between steps.
        engine.live_model = LiveModel(engine.module, engine.model_config.hf_config)
    return engine.live_model.tensors("vllm", dst=None), None


# verl's registry takes no second engine for Megatron.
MegatronEngine.get_per_tensor_param = get_per_tensor_param
