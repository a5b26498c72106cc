"""What each encoding costs a trained model, in Reloom and in llm-compressor: quality.py FOLDER.

Prints a Markdown table. FOLDER is for scratch files. Both tools' outputs are decoded and run by
Reloom, in fp32.
"""

import math
import pydoc_data.topics
import shutil
import sys
import tempfile
from pathlib import Path

import compressor
import huggingface_hub
import torch
from safetensors.torch import save_file
from transformers import AutoTokenizer

import reloom

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
# Of Python's language reference, which comes with the interpreter.
TOPICS = ["objects", "execmodel", "naming", "exceptions"]
TOKENS = 256


def real_text(model: Path) -> torch.Tensor:
    tokenizer = AutoTokenizer.from_pretrained(model)
    texts = [" ".join(pydoc_data.topics.topics[topic].split()) for topic in TOPICS]
    return torch.tensor([tokenizer(text).input_ids[:TOKENS] for text in texts])


def save_as_held(model: Path, folder: Path) -> None:
    """llm-compressor finds fused experts only under the names that they have in memory."""
    folder.mkdir()
    save_file(dict(reloom.open(model).tensors("transformers")), folder / "model.safetensors")
    shutil.copy(model / "config.json", folder)


def weight_error(exact: reloom.Weights, rounded: reloom.Weights) -> tuple[float, int]:
    """Over the tensors that differ, and how many values they have."""
    errors, squares, count = 0.0, 0.0, 0
    streams = (each.tensors("transformers", dtype="f32") for each in (exact, rounded))
    for (_, before), (_, after) in zip(*streams, strict=True):
        if error := after.sub_(before).square_().sum().item():
            errors += error
            squares += before.square_().sum().item()
            count += before.numel()
    return math.sqrt(errors / squares), count


def main(scratch: Path) -> None:
    model = Path(
        huggingface_hub.snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors"])
    )
    exact, ids = reloom.open(model), real_text(model)
    expected = exact.logits(ids).log_softmax(-1)
    save_as_held(model, scratch / "held")
    rows = [["Encoding", "Weight error", "llm-compressor's", "KL", "llm-compressor's"], ["---"] * 5]
    for encoding in compressor.PRESETS:
        outputs = [scratch / "ours", scratch / "theirs"]
        reloom.convert(model, outputs[0], "hf", quant=encoding, fsync=False)
        compressor.quantize(encoding, scratch / "held", outputs[1])
        errors, divergences, counts = [], [], set()
        for output in outputs:
            rounded = reloom.open(output)
            error, count = weight_error(exact, rounded)
            found = rounded.logits(ids).log_softmax(-1)
            divergence = (expected.exp() * (expected - found)).sum(-1).mean().item()
            errors.append(f"{100 * error:.3f}%")
            divergences.append(f"{divergence:.4f}")
            counts.add(count)
            shutil.rmtree(output)
        if len(counts) != 1:
            raise SystemExit(f"in {encoding}, the two quantize different tensors: {counts} values")
        rows.append([f"`{encoding}`", *errors, *divergences])
        print(rows[-1], file=sys.stderr)
    print("\n".join(f"| {' | '.join(row)} |" for row in rows))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="reloom-quality-", dir=sys.argv[1]) as folder:
        main(Path(folder))
