"""Random adapters on transformers models, and what PEFT makes of a converted one."""

import json
import re
import warnings

import peft
import torch
from safetensors.torch import load_file, save_file

ROOT = "base_model.model."
TOWERS = "visual|vision|audio|projector"


def everything(model, skip=TOWERS):
    """PEFT's settings for each matrix that it can adapt, with several ranks and scales."""
    modules, parameters = [], []
    for name, module in model.named_modules():
        if re.search(rf"{skip}|lm_head|mixer\.out_proj", name):
            continue
        own = dict(module.named_parameters(recurse=False))
        if type(module) is torch.nn.Linear:
            modules.append(name)
        elif name.endswith(".experts"):
            parameters += [f"{name}.{leaf}" for leaf, values in own.items() if values.ndim == 3]
        elif name.endswith((".gate", ".router")) and "weight" in own:
            parameters.append(f"{name}.weight")
    return {
        "target_modules": modules,
        "target_parameters": parameters,
        "rank_pattern": {modules[1]: 2},
        "alpha_pattern": {modules[0]: 7} | dict.fromkeys(parameters[-1:], 2),
    }


@torch.no_grad()
def train_experts_apart(model, folder, *, shares=False):
    """Changes the model's experts, and saves that with factors for each gate, up and down.

    It has a tensor for each expert or, if it `shares` the factors of the hidden size, Tinker's.
    """
    generator, rank, alpha, tensors = torch.Generator().manual_seed(2), 2, 3, {}
    leaves = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}
    for name, module in model.named_modules():
        if not name.endswith(".experts"):
            continue
        turned = getattr(module, "is_transposed", False)
        held = {leaf: p.mT if turned else p for leaf, p in module.named_parameters() if p.ndim == 3}
        if (both := held.pop("gate_up_proj", None)) is not None:
            parts = (both[:, ::2], both[:, 1::2]) if turned else both.chunk(2, 1)
            held["gate_proj"], held["up_proj"] = parts
        for leaf, weight in held.items():
            count, rows, columns = weight.shape
            shared = (leaf != "down_proj" and shares, leaf == "down_proj" and shares)
            a = torch.randn(1 if shared[0] else count, rank, columns, generator=generator) / 8
            b = torch.randn(1 if shared[1] else count, rows, rank, generator=generator) / 8
            weight += b @ a * alpha / rank
            for side, factor in (("A", a), ("B", b)):
                if shares:
                    tensors[f"{ROOT}{name}.{leaves[leaf]}.lora_{side}.weight"] = factor
                for expert in range(0 if shares else count):
                    key = f"{ROOT}{name}.{expert}.{leaf}.lora_{side}.weight"
                    tensors[key] = factor[expert].clone()
    targets = sorted({key[len(ROOT) :].split(".lora_")[0] for key in tensors})
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": alpha, "target_modules": targets}
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return model


def read_adapter(folder):
    """Its config and its tensors."""
    config = json.loads((folder / "adapter_config.json").read_text())
    return config, load_file(folder / "adapter_model.safetensors")


def load_with_peft(model, folder):
    """PEFT must find a place for every tensor, and a tensor for all that it adds."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warnings.filterwarnings("error", "(?s).*(missing adapter keys|match|Unexpected keyword)")
        adapted = peft.PeftModel.from_pretrained(model, folder).eval()
    held = adapted.state_dict()
    plain = {
        re.sub(r"\.modules_to_save|(?<=vector)\.default\.weight|\.default", "", k) for k in held
    }
    assert not read_adapter(folder)[1].keys() - plain
    return adapted
