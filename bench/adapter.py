"""Saves a random rank-16 PEFT adapter for a GPT-OSS model's attention and experts."""

import sys

import peft
import torch
import transformers


def main(base: str, folder: str) -> None:
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.from_pretrained(base)
        )
        settings = peft.LoraConfig(
            r=16,
            lora_alpha=32,
            target_modules=["q_proj", "k_proj", "v_proj", "o_proj"],
            target_parameters=["experts.gate_up_proj", "experts.down_proj"],
        )
        adapted = peft.get_peft_model(model, settings)
    torch.manual_seed(0)
    factors = {
        name: torch.randn(tensor.shape) / 50
        for name, tensor in adapted.state_dict().items()
        if ".lora_" in name
    }
    adapted.save_pretrained(folder, state_dict=factors, save_embedding_layers=False)


if __name__ == "__main__":
    main(*sys.argv[1:])
