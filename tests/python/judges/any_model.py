"""Tiny random checkpoints of any causal or image-text type that transformers has.

A config is shrunk by the names of its keys, in a few ways, and the first that runs is kept.
"""

import contextlib
import copy
import dataclasses
import re
import warnings
import zlib
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.models.auto import modeling_auto

from judges.any_model_exceptions import EXCEPTIONS, MORE_INPUTS, WITHOUT_LOGITS

CAUSAL = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
IMAGE_TEXT = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
TYPES = sorted({*CAUSAL, *IMAGE_TEXT})

VOCABULARY = 200
ORDINARY_TOKENS = (4, 150)  # Those above are special, such as the placeholder of an image.
PROMPT_SHAPE = (2, 24)
MOST_VALUES = 16_000_000
LAYERS = 4


@dataclasses.dataclass(frozen=True)
class Scale:
    """Every width gets one value, so that those which must agree do."""

    width: int
    heads: int
    head_dim: int | None  # None keeps a head's own sizes, which rotary sections may add up to.
    grouped: bool = True  # Whether there are fewer key heads than query heads.


SCALES = [Scale(64, 4, 16), Scale(64, 4, 16, False), Scale(256, 2, None, False)]

_DEPTH = r"(num|n)_(\w+_)?layers?(_per_stack)?|(en|de)coder_(num_)?layers|depth|layers|num_blocks"
_NO_DEPTH = r".*(shared|dense|nextn|mtp|window).*"


def _size_rules(scale):
    """The first pattern that matches a key gives its largest value, or None to leave it."""
    head = scale.head_dim
    return {
        r".*(_offset|_seq_length|patch_size|image_size|per_layer_input_scale)": None,
        r"(.*_)?vocab(_size)?(_per_layer_input|_base)?": VOCABULARY,
        r".*(token_id|token_index)": None,
        r"qk_rope_head_dim|qk_nope_head_dim|rotary_dim": head and head // 2,
        r".*head_?dim|.*head_size|d_kv|(dim|d)_head|kv_channels": head,
        r".*(key_value|kv)_heads|num_query_groups": scale.heads // (2 if scale.grouped else 1),
        r"(.*_)?heads|n_head": scale.heads,
        r".*_per_tok(en)?|moe_top_?k|moe_k|top_k_experts": 2,
        r"n_groups?|topk_group": 1,
        r"(.*_)?(num|n)_(local_|routed_)?experts|zero_expert_num": 6,
        r"first_k_dense_replace|num_dense_layers": 1,
        r"num_kv_shared_layers": 0,
        r"(moe|expert|shared?)_.*(size|dim)": 32,
        r".*(intermediate|ffn|feed_forward).*(size|dim)(_mlp)?|d_?ff|dim_ff|d_inner|mlp_dim": 96,
        r".*_rank|.*state_size|.*d_state": 32,
        r"sliding_window(_size)?|attention_chunk_size|(mamba_)?chunk_size": 16,
        r"max_position_embeddings|n_positions|n_ctx|max_seq_len": 256,
        r"codebook_size|num_embeddings|position_embedding_size": 64,
        r"hidden_size_per_layer_input": 16,
        r".*(hidden|embed|embedding|input|output)_(size|dim|dimension)(_global)?|d_model|n_embd"
        r"|.*(emb|out|in|proj|projection|codebook)_dim|\w+_channels|lru_width": scale.width,
    }


def _chosen_layers(kinds):
    """The first layers and the last, with one of each further kind in place of the second."""
    firsts = sorted({0, *(kinds.index(kind) for kind in kinds)} - {len(kinds) - 1})
    spare = [layer for layer in range(len(kinds) - 1) if layer not in firsts]
    return [*sorted((firsts + spare)[: LAYERS - 1]), len(kinds) - 1]


def _shrunk_value(key, value, scale):
    if type(value) is not int:
        return value
    if re.fullmatch(r".*token_(id|index)", key) and value >= VOCABULARY:
        return ORDINARY_TOKENS[1] + value % (VOCABULARY - ORDINARY_TOKENS[1])
    if re.fullmatch(_DEPTH, key) and not re.fullmatch(_NO_DEPTH, key):
        return min(value, LAYERS)
    for pattern, size in _size_rules(scale).items():
        if re.fullmatch(pattern, key):
            return value if size is None or value <= 0 else min(size, value)
    return value


def _shrunk(config, scale, exceptions):
    """The keywords that give a small form of `config`, and of the configs within it."""
    try:
        plain = vars(type(config)())
    except Exception:  # Some have no default for a part.
        plain = {}
    fields = {field.name: field.default for field in dataclasses.fields(config)}
    depth = getattr(config, "num_hidden_layers", None)
    per_layer = {
        key: value
        for key, value in vars(config).items()
        if isinstance(value, list | tuple) and len(value) == depth > LAYERS
    }
    kinds = [value for value in per_layer.values() if isinstance(value[0], str)]
    layers = _chosen_layers(list(zip(*kinds, strict=True))) if kinds else range(LAYERS)
    settings = {}
    for key, value in vars(config).items():
        if isinstance(value, transformers.PreTrainedConfig):
            inner = _shrunk(value, scale, exceptions.get(key, {}))
            settings[key] = {"model_type": value.model_type, **inner}
        elif key in per_layer and key in fields:
            counts_layers = list(value) == list(range(depth))
            settings[key] = [*range(LAYERS)] if counts_layers else [value[i] for i in layers]
        elif key in fields and fields[key] is None and plain.get(key) == value:
            continue  # The config works it out from the rest.
        elif key in fields or plain.get(key) != value:
            small = _shrunk_value(key, value, scale)
            if small != value or plain.get(key) != value:
                settings[key] = small
    if "is_decoder" in fields and not config.is_encoder_decoder and config.model_type in CAUSAL:
        settings["is_decoder"] = True
    parts = {key for key, value in vars(config).items() if hasattr(value, "model_type")}
    return settings | {key: value for key, value in exceptions.items() if key not in parts}


def auto_class(model_type):
    if model_type in IMAGE_TEXT:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


@torch.no_grad()
def _randomize(model, seed):
    """No norm or bias keeps its first value, under which losing it would change nothing."""
    generator = torch.Generator().manual_seed(seed)
    for name, tensor in model.state_dict().items():
        if name.endswith(
            "tid2eid"
        ):  # A hash router's experts for each token, which start as zeros.
            tensor.copy_(
                torch.arange(tensor.numel()).view_as(tensor) % model.config.n_routed_experts
            )
        if not tensor.is_floating_point():
            continue
        noise = torch.randn(tensor.shape, generator=generator)
        if tensor.squeeze().ndim < 2:
            tensor += noise / 8
        else:
            tensor.copy_(noise / tensor[0].numel() ** 0.5)


def load(folder, model_type=None):
    """The folder as an fp32, eager model. Every key must be used, and none may be missing."""
    model_type = model_type or transformers.AutoConfig.from_pretrained(folder).model_type
    model, report = auto_class(model_type).from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not any(report.values()), report
    return model.eval()


@torch.no_grad()
def logits_of(model, input_ids):
    if model.config.model_type in WITHOUT_LOGITS:
        return torch.zeros(0)
    torch.manual_seed(0)  # Some hash at random, and further inputs are drawn.
    inputs = {"input_ids": input_ids, "use_cache": False}
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = input_ids
    if more := MORE_INPUTS.get(model.config.model_type):
        inputs |= more(model.config, input_ids)
    return model(**{key: value for key, value in inputs.items() if value is not None}).logits


def _try_scale(model_type, scale, folder, seed, changes):
    config_class, auto = transformers.CONFIG_MAPPING[model_type], auto_class(model_type)
    exceptions = copy.deepcopy(EXCEPTIONS.get(model_type, {}))
    default = config_class(**exceptions.pop("required", {}))
    config = config_class(**_shrunk(default, scale, exceptions) | changes)
    with torch.device("meta"):
        planned = auto.from_config(copy.deepcopy(config))
    sizes = {name: t.numel() for name, t in [*planned.named_parameters(), *planned.named_buffers()]}
    assert sum(sizes.values()) <= MOST_VALUES, f"too large, above all {max(sizes, key=sizes.get)}"

    torch.manual_seed(seed)
    model = auto.from_config(config, dtype=torch.float32, attn_implementation="eager").eval()
    _randomize(model, seed)
    input_ids = torch.randint(*ORDINARY_TOKENS, PROMPT_SHAPE)
    assert logits_of(model, input_ids).isfinite().all(), "its logits are not finite"
    model.save_pretrained(folder)
    logits = logits_of(load(folder, model_type), input_ids).contiguous()
    save_file({"input_ids": input_ids, "logits": logits}, Path(folder, "logits.safetensors"))


class NotBuilt(Exception):
    """transformers could not build, run, save or reload the type at any scale."""


def build(model_type, folder, seed=0, **changes):
    """Saves the model in fp32, and its `input_ids` and `logits` in logits.safetensors."""
    errors = []
    for scale in SCALES:
        try:
            with warnings.catch_warnings(action="ignore"):
                _try_scale(
                    model_type, scale, folder, zlib.crc32(model_type.encode()) + seed, changes
                )
            return Path(folder)
        except Exception as error:
            errors.append(error)
            with contextlib.suppress(FileNotFoundError):
                for file in Path(folder).iterdir():
                    file.unlink()
    raise NotBuilt(*errors) from errors[0]


def assert_same_model(folder, original):
    """By the logits, and by every loaded tensor, since text alone does not reach a vision tower."""
    recorded = load_file(Path(original, "logits.safetensors"))
    model = load(folder)
    logits = logits_of(model, recorded["input_ids"])
    torch.testing.assert_close(logits, recorded["logits"], rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(model.state_dict(), load(original).state_dict(), rtol=0, atol=0)
