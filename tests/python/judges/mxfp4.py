"""GPT-OSS folders with MXFP4 experts, and what transformers decodes them to."""

import torch

from judges import folders
from judges.hf_models import MODELS, load_model, random_model, reference_of
from judges.tensors import edit_config, read_tensors

QUANTIZATION_CONFIG = {
    "quant_method": "mxfp4",
    "modules_to_not_convert": [
        "model.layers.*.self_attn",
        "model.layers.*.mlp.router",
        "model.embed_tokens",
        "lm_head",
    ],
}


def save_mxfp4(folder, name, **settings):
    """MODELS[name] with random codes and scales for its experts."""
    random_model(MODELS[name] | settings).save_pretrained(folder)
    generator, changes = torch.Generator().manual_seed(1), {}
    for key, tensor in read_tensors(folder).items():
        if key.endswith(("gate_up_proj", "down_proj")):
            experts, inputs, outputs = tensor.shape
            grid, options = (experts, outputs, inputs // 32), {"generator": generator}
            least = 123 if key.endswith("gate_up_proj") else 118
            changes[key] = None
            changes[f"{key}_blocks"] = torch.randint(256, (*grid, 16), **options).byte()
            changes[f"{key}_scales"] = torch.randint(least, least + 3, grid, **options).byte()
    folders.edit_tensors(folder, changes)
    edit_config(folder, quantization_config=QUANTIZATION_CONFIG)
    return folder


def decoded_twin(packed, folder):
    """A bf16 copy of `packed`, as transformers decodes it."""
    folders.copy(packed, folder)
    folders.write_shards(folder, load_model(packed).bfloat16().state_dict())
    edit_config(folder, remove=["quantization_config"])
    return reference_of(folder)
