"""llm-compressor as a writer, and compressed-tensors and transformers as readers."""

import torch
import transformers
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.format import infer_module_format
from compressed_tensors.compressors.mx_utils import decompress_mx_scale
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.config import CompressionFormat
from compressed_tensors.quantization import QuantizationConfig, QuantizationScheme, dequantize
from compressed_tensors.utils import is_match, match_targets
from llmcompressor import model_free_ptq

from judges import hf_models
from judges.tensors import read_config, read_tensors

# Rows are whole groups of 128. Some matrices are square and some are not.
_SIZES = {"hidden_size": 128, "head_dim": 64, "num_attention_heads": 4, "num_hidden_layers": 2}
_SIZES |= {"intermediate_size": 384}
MODELS = {
    "llama": hf_models.MODELS["llama-biased-tied"] | _SIZES | {"tie_word_embeddings": False},
    "qwen3-moe": hf_models.MODELS["qwen3-moe"]
    | _SIZES
    | {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 256},
}
IGNORE = ["lm_head", "re:.*embed_tokens$", r"re:.*mlp\.gate$"]
PROMPT = torch.randint(104, (2, 20), generator=torch.Generator().manual_seed(0))


def save_model(folder, name, seed=0, dtype=torch.bfloat16, **settings):
    hf_models.random_model(MODELS[name] | settings, seed).to(dtype).save_pretrained(folder)
    return folder


def quantize(source, folder, scheme, ignore=IGNORE):
    """`scheme` is a preset's name, one config group as a dict, or a list of those."""
    if isinstance(scheme, str):
        options = {"scheme": scheme}
    else:
        groups = {
            f"group_{number}": QuantizationScheme(**{"targets": ["Linear"]} | group)
            for number, group in enumerate(scheme if isinstance(scheme, list) else [scheme])
        }
        options = {"config": QuantizationConfig(config_groups=groups)}
    model_free_ptq(source, folder, ignore=ignore, max_workers=1, device="cpu", **options)
    return folder


def _in_f32(planes, scheme):
    """The library's own decoders, which multiply in the dtype of the scales."""
    form = CompressionFormat(scheme.format or infer_module_format(torch.nn.Linear, scheme)).value
    scale = planes["weight_scale"]
    scale = (decompress_mx_scale(scale) if scale.dtype == torch.uint8 else scale).float()
    if form == "mxfp8-quantized":
        form = "naive-quantized"
    if "fp4" not in form:
        compressor = BaseCompressor.get_value_from_registry(form)
        return compressor.decompress(planes | {"weight_scale": scale}, scheme)["weight"]
    rows, pairs = planes["weight_packed"].shape
    codes = unpack_fp4_from_uint8(planes["weight_packed"], rows, 2 * pairs).float()
    whole = planes.get("weight_global_scale")
    return dequantize(codes, scale, args=scheme.weights, global_scale=whole, dtype=torch.float32)


def decoded(folder):
    """Every weight in f32, under the names of an unquantized folder."""
    config = read_config(folder)
    settings = config.get("quantization_config") or config["text_config"]["quantization_config"]
    settings = QuantizationConfig.model_validate(settings)
    schemes = {name: group for group in settings.config_groups.values() for name in group.targets}
    tensors, result, linear = read_tensors(folder), {}, torch.nn.Linear(1, 1)
    for module in [name[:-13] for name in tensors if name.endswith(".weight_scale")]:
        assert is_match(module, linear, schemes, settings.ignore or []), f"{module} is no target"
        names = [name for name in tensors if name.startswith(f"{module}.weight")]
        planes = {name.rpartition(".")[2]: tensors.pop(name) for name in names}
        scheme = schemes[match_targets(module, linear, schemes)[0]]
        result[f"{module}.weight"] = _in_f32(planes, scheme)
    return result | {name: tensor.float() for name, tensor in tensors.items()}


def load(folder, dtype=torch.float32):
    """As transformers decodes it. Every key must be used, and none may be missing."""
    options = {}
    if "quantization_config" in read_config(folder):
        options["quantization_config"] = transformers.CompressedTensorsConfig(run_compressed=False)
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder,
        dtype=dtype,
        attn_implementation="eager",
        experts_implementation="eager",
        output_loading_info=True,
        **options,
    )
    assert not any(report.values()), report
    return model.to(dtype).eval()  # Experts and 4-bit floats arrive in bf16, whatever was asked.


@torch.no_grad()
def logits(folder, dtype=torch.float32):
    """Activations are quantized too, if the config says so."""
    return load(folder, dtype)(PROMPT).logits


def signature(folder):
    return {name: (tensor.dtype, tensor.shape) for name, tensor in read_tensors(folder).items()}


def squared_errors(folder, source):
    """Of each matrix that is quantized."""
    found, stored = decoded(folder), read_tensors(folder)
    return {
        name: (found[name].double() - tensor.double()).square().sum().item()
        for name, tensor in read_tensors(source).items()
        if f"{name}_scale" in stored
    }
