"""What the command must do with a checkpoint of any type, judged by transformers and PEFT."""

import json
import os
import random
import subprocess

import torch

from judges import any_model, folders
from judges.tensors import read_tensors


def reloom(*args):
    command = [os.environ["RELOOM_COMMAND"], *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def succeed(*args, code=0):
    result = reloom(*args)
    assert result.returncode == code, f"{result.args}\n{result.stdout}\n{result.stderr}"
    return result.stdout


def assert_goes_through(source, work, *options):
    """Into small shards that transformers takes for the same model, and in which a change shows."""
    output = work / "output"
    size = sum(file.stat().st_size for file in source.glob("model*.safetensors"))
    succeed(
        "convert",
        source,
        output,
        "--to",
        "hf",
        "--max-shard-size",
        size // 4,
        "--no-fsync",
        *options,
    )
    assert len(list(output.glob("model-*.safetensors"))) >= 2
    any_model.assert_same_model(output, source)
    succeed("verify", output, *options)
    succeed("verify", source, output, *options)

    tensors = read_tensors(output)
    chooser = random.Random(source.name)
    name = chooser.choice(sorted(name for name in tensors if tensors[name].numel() > 0))
    values = tensors[name].view(-1)
    place = chooser.randrange(len(values))
    values[place] = 1 if values[place] == 0 else 0
    folders.write_shards(output, tensors)
    findings = json.loads(succeed("verify", source, output, "--json", *options, code=1))["findings"]
    [named] = {finding["parameter"] for finding in findings}
    # A family has names of its own for its parameters.
    assert named == name or not json.loads(succeed("inspect", source, "--json", *options)).get(
        "carried"
    )


def train_adapter(model, folder, **settings):
    """Saves a LoRA in which all that PEFT would train is random."""
    import peft

    adapted = peft.get_peft_model(model, peft.LoraConfig(**{"r": 3, "lora_alpha": 5} | settings))
    generator = torch.Generator().manual_seed(1)
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.data += torch.randn(parameter.shape, generator=generator) / 16
    adapted.save_pretrained(folder)
    return adapted.eval()


def assert_is_merge(folder, adapted, load=any_model.load):
    """The folder loads as PEFT's merge, with each side of a tied pair merged by itself."""
    for module in adapted.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            setattr(module, name, torch.nn.Parameter(parameter.detach().clone()))
    expected = adapted.merge_and_unload().state_dict()
    torch.testing.assert_close(load(folder).state_dict(), expected, rtol=0, atol=1e-5)
