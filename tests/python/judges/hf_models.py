"""Tiny seeded transformers models, and transformers' fp32 logits for any folder."""

import copy
import dataclasses
import math
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file

from judges.tensors import assert_same_bits, read_config, read_tensors

__all__ = [
    "LARGE_FAMILIES",
    "MODELS",
    "TOLERANCE",
    "Reference",
    "assert_same_bits",
    "assert_transformers_agrees",
    "load_model",
    "make_reference",
    "read_tensors",
    "stored_reference",
]

TOLERANCE = 1e-4
PROMPT_SHAPE = (2, 20)  # Longer than every window below.
# Two fp32 implementations differ by about 1e-6, so they route alike with this much room.
SAFE_ROUTER_GAP = 1e-3

# heads * head_dim is never hidden_size, and no setting keeps a default that could hide its loss.
_COMMON = {
    "hidden_size": 64,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 12,
    "intermediate_size": 96,
    "vocab_size": 104,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-4,
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_GPT_OSS = _COMMON | {
    "model_type": "gpt_oss",
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "sliding_window": 6,
    "rope_theta": 90000.0,
    "rope_scaling": {
        "rope_type": "yarn",
        "factor": 16.0,
        "original_max_position_embeddings": 8192,
        "beta_fast": 24.0,
        "beta_slow": 2.0,
        "truncate": False,
    },
}
_QWEN3_MOE = _COMMON | {
    "model_type": "qwen3_moe",
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 24,
    "norm_topk_prob": True,
    "rope_theta": 300000.0,
}
_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
_LLAMA = _COMMON | {"model_type": "llama", "rope_theta": 500000.0}
_TIED = {"tie_word_embeddings": True}

MODELS = {
    "gpt-oss": _GPT_OSS,
    # With these two widths, a shape cannot show whether down_proj or gate_up_proj is transposed.
    "gpt-oss-square": _GPT_OSS | {"intermediate_size": 64},
    "gpt-oss-half": _GPT_OSS | {"intermediate_size": 32},
    "qwen3-moe": _QWEN3_MOE | {"num_experts": 12, "num_experts_per_tok": 3},
    "qwen3-moe-square": _QWEN3_MOE | {"moe_intermediate_size": 64, "norm_topk_prob": False},
    "qwen3-moe-half": _QWEN3_MOE | {"moe_intermediate_size": 32} | _TIED,
    "qwen3-moe-mixed": _QWEN3_MOE | {"mlp_only_layers": [1]},
    "llama": _LLAMA | {"rope_scaling": _LLAMA3_ROPE},
    "llama-biased-tied": _LLAMA | {"attention_bias": True, "mlp_bias": True} | _TIED,
    "qwen2": _COMMON | {"model_type": "qwen2", "rope_theta": 200000.0},
    "qwen3-tied": _COMMON | {"model_type": "qwen3", "rope_theta": 400000.0} | _TIED,
}

_SIGMOID = _COMMON | {
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 24,
    "n_routed_experts": 12,
    "n_shared_experts": 2,
    "num_experts_per_tok": 4,
    "n_group": 3,
    "topk_group": 2,
    "routed_scaling_factor": 1.75,
    "num_nextn_predict_layers": 0,
}
_DEEPSEEK = {key: value for key, value in _SIGMOID.items() if key != "head_dim"} | {
    "model_type": "deepseek_v3",
    "num_key_value_heads": 8,
    "q_lora_rank": 40,
    "kv_lora_rank": 28,
    "qk_nope_head_dim": 10,
    "qk_rope_head_dim": 8,
    "v_head_dim": 12,
    "rms_norm_eps": 1e-6,  # With any other, Megatron and transformers norm the latents differently.
    "rope_theta": 20000.0,
    "rope_scaling": {
        "rope_type": "yarn",
        "factor": 16.0,
        "original_max_position_embeddings": 8192,
        "mscale": 1.3,
        "mscale_all_dim": 0.7,
    },
}
# Apart from MODELS, since most suites have nothing to gain from them.
LARGE_FAMILIES = {
    "deepseek-v3": _DEEPSEEK,
    # No low-rank queries, no groups, no dense layer and no YaRN; square latents and experts.
    "deepseek-v3-plain": _DEEPSEEK
    | {"q_lora_rank": None, "kv_lora_rank": 56, "moe_intermediate_size": 64, "n_shared_experts": 1}
    | {"n_group": 1, "topk_group": 1, "first_k_dense_replace": 0, "rope_scaling": None},
    "glm-4.5": _SIGMOID
    | {"model_type": "glm4_moe", "attention_bias": True, "use_qk_norm": True}
    | {"partial_rotary_factor": 0.34, "rope_theta": 700000.0},
    "mixtral": _COMMON
    | {"model_type": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 3}
    | {"intermediate_size": 64, "rope_theta": 600000.0},
    "mistral": _COMMON | {"model_type": "mistral", "sliding_window": 7, "rope_theta": 800000.0},
    # transformers sizes the norms of q and k by hidden_size, so the heads must add up to that.
    "olmoe": {key: value for key, value in _COMMON.items() if key != "head_dim"}
    | {"model_type": "olmoe", "num_experts": 6, "num_experts_per_tok": 2, "intermediate_size": 40}
    | {"rope_theta": 900000.0},
}


@dataclasses.dataclass(frozen=True)
class Reference:
    """A Hugging Face folder, and the logits that transformers gives for it."""

    folder: Path
    input_ids: torch.Tensor
    logits: torch.Tensor

    @property
    def config(self):
        return read_config(self.folder)


def stored_reference(folder, logits_file):
    return Reference(Path(folder), **load_file(logits_file))


def random_model(settings, seed=0):
    """A bf16 model in which every parameter, be it a bias, a norm or a sink, is random."""
    config = transformers.AutoConfig.for_model(**copy.deepcopy(settings))
    model = transformers.AutoModelForCausalLM.from_config(config).to(torch.bfloat16)
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        values = torch.randn(parameter.shape, generator=generator)
        if "norm" in name:
            values = 1 + values / 4
        elif name.endswith("bias"):
            values /= 4
        elif config.model_type == "gpt_oss" and name.endswith("gate_up_proj"):
            values *= 4 / math.sqrt(config.hidden_size)  # Large enough to meet the clamp at 7.
        elif config.model_type == "gpt_oss" and name.endswith("down_proj"):
            values /= config.intermediate_size
        elif not name.endswith("sinks"):
            values /= math.sqrt(config.hidden_size)
        parameter.data.copy_(values.where(values != 0, 0.01))
    for router in model.modules():
        if hasattr(router, "e_score_correction_bias"):  # A buffer, which releases keep in fp32.
            router.e_score_correction_bias = (
                torch.randn(len(router.weight), generator=generator) / 8
            )
    return model


def load_model(folder):
    """The folder as an fp32, eager model. Every key must be used, and none may be missing."""
    options = {}
    if "quantization_config" in read_config(folder):
        options["quantization_config"] = transformers.Mxfp4Config(dequantize=True)
    if not transformers.__version__.startswith("4."):
        options["experts_implementation"] = "eager"
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder,
        dtype=torch.float32,
        attn_implementation="eager",
        output_loading_info=True,
        **options,
    )
    assert not any(report.values()), report
    return model.float().eval()  # Decoded MXFP4 experts arrive as bf16, whatever was asked.


def _last_gap(scores, chosen):
    if chosen == scores.shape[-1]:
        return math.inf
    best = scores.topk(chosen + 1).values
    return (best[..., -2] - best[..., -1]).min().item()


@torch.no_grad()
def logits_and_router_gap(model, input_ids):
    """The gap is the least by which a chosen expert beat a rejected one, in any layer."""
    gaps = [math.inf]

    def measure(mlp, inputs):
        router = mlp.router if hasattr(mlp, "router") else mlp.gate
        scores = torch.nn.functional.linear(inputs[0], router.weight, getattr(router, "bias", None))
        chosen = model.config.num_experts_per_tok
        if not hasattr(router, "e_score_correction_bias"):
            gaps.append(_last_gap(scores, chosen))
            return
        merits = scores.sigmoid() + router.e_score_correction_bias
        merits = merits.unflatten(-1, (model.config.n_group, -1))
        groups, kept = merits.topk(2).values.sum(-1), model.config.topk_group
        barred = groups < groups.topk(kept).values[..., -1:]
        left = merits.masked_fill(barred[..., None], -math.inf).flatten(-2)
        # In units of a logit, of which a sigmoid passes on a quarter at most.
        gaps.append(4 * min(_last_gap(groups, kept), _last_gap(left, chosen)))

    sparse = [layer.mlp for layer in model.model.layers if hasattr(layer.mlp, "experts")]
    hooks = [mlp.register_forward_pre_hook(measure) for mlp in sparse]
    logits = model(input_ids).logits
    for hook in hooks:
        hook.remove()
    return logits, min(gaps)


def reference_of(folder, seed=0):
    """Runs the folder on the first random prompt that no router finds a near tie in."""
    model, generator = load_model(folder), torch.Generator().manual_seed(seed)
    for _ in range(100):
        input_ids = torch.randint(model.config.vocab_size, PROMPT_SHAPE, generator=generator)
        logits, gap = logits_and_router_gap(model, input_ids)
        if gap > SAFE_ROUTER_GAP:
            assert logits.isfinite().all()
            return Reference(Path(folder), input_ids, logits)
    raise AssertionError(f"every prompt leaves a near tie in a router of {folder}")


def make_reference(folder, name, seed=0, fused=False, **settings):
    """Saves the named model with `settings` changed. `fused` stacks the experts."""
    options = {"save_original_format": False} if fused else {}
    random_model((MODELS | LARGE_FAMILIES)[name] | settings, seed).save_pretrained(
        folder, **options
    )
    return reference_of(folder, seed)


@torch.no_grad()
def assert_transformers_agrees(folder, reference):
    error = (load_model(folder)(reference.input_ids).logits - reference.logits).abs().max()
    assert error < TOLERANCE, f"logits of {folder} are off by {error:.3g}"
