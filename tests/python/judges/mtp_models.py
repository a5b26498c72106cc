"""Tiny models with multi-token prediction (MTP), and the logits that its layers should give.

transformers has no MTP for these families, so its decoder layers are put together here as in the
DeepSeek-V3 report. Real megatron-core's MTP block must agree with the result.
"""

import dataclasses
import json
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file

from judges import hf_models
from judges.tensors import read_config, read_tensors

_OWN = ("enorm", "hnorm", "eh_proj", "shared_head", "embed_tokens")


@dataclasses.dataclass(frozen=True)
class MtpReference(hf_models.Reference):
    all_logits: torch.Tensor  # The model's, then each MTP layer's.


def write_folder(folder, tensors, config):
    folder.mkdir(parents=True, exist_ok=True)
    save_file({k: v.contiguous().clone() for k, v in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def without_mtp(tensors, config):
    def layer(name):
        return int(name.split(".")[2]) if name.startswith("model.layers.") else 0

    return {k: v for k, v in tensors.items() if layer(k) < config["num_hidden_layers"]}


@torch.no_grad()
def mtp_logits(folder, input_ids):
    tensors, config = read_tensors(folder), read_config(folder)
    first, count = config["num_hidden_layers"], config["num_nextn_predict_layers"]
    plain = {k: v for k, v in tensors.items() if k.count(".") < 4 or k.split(".")[3] not in _OWN}
    with tempfile.TemporaryDirectory() as scratch:
        deeper = config | {"num_hidden_layers": first + count, "num_nextn_predict_layers": 0}
        model = hf_models.load_model(write_folder(Path(scratch), plain, deeper))
    body, layers = model.model, model.model.layers

    def norm(values, name):
        weight = tensors[name].float()
        return torch.nn.functional.rms_norm(values, weight.shape, weight, config["rms_norm_eps"])

    body.layers = layers[:first]
    states = [body(input_ids, use_cache=False).last_hidden_state]
    body.norm = torch.nn.Identity()
    for number in range(first, first + count):
        prefix = f"model.layers.{number}."
        input_ids = torch.nn.functional.pad(input_ids[:, 1:], (0, 1))
        embedded = norm(body.embed_tokens(input_ids), prefix + "enorm.weight")
        joined = torch.cat([embedded, norm(states[-1], prefix + "hnorm.weight")], -1)
        body.layers = layers[number : number + 1]
        merged = joined @ tensors[prefix + "eh_proj.weight"].float().T
        output = body(inputs_embeds=merged, use_cache=False).last_hidden_state
        states.append(norm(output, prefix + "shared_head.norm.weight"))
    return model.lm_head(torch.stack(states))


def make_mtp_reference(folder, name, count=1, tables=True, seed=0, **settings):
    """With `tables`, each MTP layer repeats the embedding and the head, as most releases do."""
    settings = (hf_models.MODELS | hf_models.LARGE_FAMILIES)[name] | settings
    first, hidden = settings["num_hidden_layers"], settings["hidden_size"]
    deeper = settings | {"num_hidden_layers": first + count}
    hf_models.random_model(deeper, seed).save_pretrained(folder)
    tensors, generator = read_tensors(folder), torch.Generator().manual_seed(seed)
    embedding = tensors["model.embed_tokens.weight"]
    for number in range(first, first + count):
        own = {
            norm: 1 + torch.randn(hidden, generator=generator) / 4
            for norm in ("enorm", "hnorm", "shared_head.norm")
        }
        own["eh_proj"] = torch.randn(hidden, 2 * hidden, generator=generator) / hidden**0.5
        if tables:
            own["embed_tokens"] = embedding
            own["shared_head.head"] = tensors.get("lm_head.weight", embedding)
        tensors |= {f"model.layers.{number}.{k}.weight": v.bfloat16() for k, v in own.items()}
    counts = {"num_hidden_layers": first, "num_nextn_predict_layers": count}
    config = {k: v for k, v in read_config(folder).items() if k != "num_mtp_layers"} | counts
    write_folder(folder, tensors, config)
    input_ids = torch.randint(config["vocab_size"], hf_models.PROMPT_SHAPE, generator=generator)
    logits = mtp_logits(folder, input_ids)
    return MtpReference(Path(folder), input_ids, logits[0], logits)
