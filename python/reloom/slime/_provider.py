"""Builds slime's GPTModel with the positions and the window of the Hugging Face config."""

import functools
import json
from importlib import import_module
from typing import Any

from reloom import _core, megatron
from reloom._error import Error
from reloom.distributed._megatron_settings import check_settings
from reloom.slime._start import check_checkpoints, trained_model

# Flags of slime's own provider that this one would otherwise ignore.
_UNSUPPORTED_FLAGS = ("spec", "fp8_param_gather")
# Latent attention has a RoPE of its own, and Megatron-LM has no flags for some of it.
_LATENT_ROPE = (
    "rope_type",
    "rotary_scaling_factor",
    "original_max_position_embeddings",
    "beta_fast",
    "beta_slow",
    "mscale",
    "mscale_all_dim",
    "apply_rope_fusion",
)


def _imposed_settings(model: _core.Model) -> dict[str, Any]:
    """Under the names of Megatron's arguments. Those of YaRN are read from its config."""
    fields = json.loads(model.megatron_fields())
    settings = {
        "position_embedding_type": fields["position_embedding_type"],
        "rotary_base": fields["rotary_base"],
        "rotary_percent": fields.get("rotary_percent", 1.0),
        "use_rope_scaling": fields.get("rope_scaling", False),
        "rope_scaling_factor": fields.get("rope_scaling_factor", 8.0),
        "rotary_seq_len_interpolation_factor": fields.get("seq_len_interpolation_factor"),
        "window_size": tuple(fields.get("window_size", ())) or None,
        "window_attn_skip_freq": fields.get("window_attn_skip_freq"),
    }
    if fields["position_embedding_type"] == "yarn":
        # These two give YaRN's usual magnitude; core 0.15 cannot take None for it.
        settings |= {"yarn_mscale": 1.0, "yarn_mscale_all_dim": 0.0}
        settings |= {name: value for name, value in fields.items() if name.startswith("yarn_")}
        # On packed sequences, the fused kernel leaves that magnitude out.
        settings["apply_rope_fusion"] = False
    if fields.get("multi_latent_attention"):
        settings |= {name: fields[name] for name in _LATENT_ROPE if name in fields}
        settings["attention_latent_norm_epsilon"] = _core.latent_norm_epsilon()
    if "activation_func_clamp_value" in fields:
        # The fused activation clamps before it adds the bias of an ungrouped expert.
        settings["bias_gelu_fusion"] = False
    return settings


def _mark_sinks_as_sharded(chunk: Any) -> None:
    """Each rank has its own heads' sinks, but slime gathers and splits only what is marked."""
    for name, parameter in chunk.named_parameters():
        if name.endswith(".softmax_offset"):
            parameter.tensor_model_parallel = True
            parameter.partition_dim = 0
            parameter.partition_stride = 1


def _cast_router(router: Any, *args: Any, **options: Any) -> Any:
    type(router)._apply(router, *args, **options)
    router._maintain_float32_expert_bias()
    return router


def _keep_corrections_in_f32(chunk: Any) -> None:
    """Float16Module narrows them after the provider returns, and slime would load into that."""
    for module in chunk.modules():
        if getattr(module, "expert_bias", None) is not None:
            module._apply = functools.partial(_cast_router, module)


def _mtp_spec(config: Any, layers: Any, vp_stage: int | None) -> Any:
    if not config.mtp_num_layers:
        return None
    return import_module("megatron.core.models.gpt.gpt_layer_specs").get_gpt_mtp_block_spec(
        config, layers, config.transformer_impl == "transformer_engine", vp_stage=vp_stage
    )


def model_provider(
    pre_process: bool = True, post_process: bool = True, vp_stage: int | None = None
) -> Any:
    """For `--custom-model-provider-path`. RoPE, YaRN and the window come from `--hf-checkpoint`,
    whatever the flags say. Any other flag that contradicts it is an error."""
    args = import_module("megatron.training").get_args()
    for flag in _UNSUPPORTED_FLAGS:
        if getattr(args, flag, None):
            raise Error(f"Reloom's model provider does not support --{flag.replace('_', '-')}")
    model = trained_model(args)
    check_checkpoints(args, model)
    settings = _imposed_settings(model)
    # Checkpoints keep the arguments, so these too must say what is trained.
    vars(args).update(settings)
    config = import_module("megatron.training.arguments").core_transformer_config_from_args(args)
    vars(config).update({k: v for k, v in settings.items() if k.startswith("yarn_")})

    layers = megatron.layer_spec(config, vp_stage)
    chunk = import_module("megatron.core.models.gpt").GPTModel(
        config,
        layers,
        vocab_size=args.padded_vocab_size,
        max_sequence_length=args.max_position_embeddings,
        pre_process=pre_process,
        post_process=post_process,
        fp16_lm_cross_entropy=args.fp16_lm_cross_entropy,
        share_embeddings_and_output_weights=not args.untie_embeddings_and_output_weights,
        position_embedding_type=args.position_embedding_type,
        rotary_base=args.rotary_base,
        rotary_percent=args.rotary_percent,
        rope_scaling=args.use_rope_scaling,
        rope_scaling_factor=args.rope_scaling_factor,
        seq_len_interpolation_factor=args.rotary_seq_len_interpolation_factor,
        mtp_block_spec=_mtp_spec(config, layers, vp_stage),
        vp_stage=vp_stage,
    )
    check_settings(chunk, model)
    _mark_sinks_as_sharded(chunk)
    _keep_corrections_in_f32(chunk)
    return chunk
