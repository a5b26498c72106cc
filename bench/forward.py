"""Times a forward pass: forward.py reloom|transformers FOLDER TOKENS.

Prints the median seconds of a pass on a model that is open and has run before.
"""

import json
import random
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

Model = Callable[[list[int]], object]


def open_in_reloom(folder: str) -> Model:
    import reloom

    return reloom.open(folder).logits


def open_in_transformers(folder: str) -> Model:
    import torch
    from transformers import GptOssForCausalLM, Mxfp4Config

    model = GptOssForCausalLM.from_pretrained(
        folder, dtype=torch.float32, quantization_config=Mxfp4Config(dequantize=True)
    )
    model.float()  # Decoded experts arrive as bf16, whatever was asked.
    torch.set_grad_enabled(False)
    return lambda ids: model(torch.tensor([ids]), use_cache=False).logits


def main(stack: str, folder: str, tokens: str) -> None:
    model = {"reloom": open_in_reloom, "transformers": open_in_transformers}[stack](folder)
    vocab = json.loads(Path(folder, "config.json").read_text())["vocab_size"]
    generator, seconds = random.Random(0), []
    warm_ups, passes = (5, 31) if int(tokens) == 1 else (1, 3)
    for _ in range(warm_ups + passes):
        ids = generator.choices(range(vocab), k=int(tokens))
        start = time.perf_counter()
        model(ids)
        seconds.append(time.perf_counter() - start)
    print(statistics.median(seconds[warm_ups:]))


if __name__ == "__main__":
    main(*sys.argv[1:])
