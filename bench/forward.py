"""Times a model from its folder on: forward.py reloom|reloom-torch|transformers FOLDER.

Prints JSON: the seconds from the path to the first logits, not counting imports, and the median
seconds of an fp32 pass of 256 tokens and of one token on a model that has run before.
"""

import json
import random
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

Model = Callable[[list[int]], object]
# Each gives a model for its first pass, and a function that makes it an fp32 one.
Opener = Callable[[str], tuple[Model, Callable[[], object]]]


def reloom_opener() -> Opener:
    import reloom

    return lambda folder: (reloom.open(folder).logits, lambda: None)


def torch_opener(packed: bool) -> Opener:
    import torch
    from transformers import GptOssForCausalLM, Mxfp4Config

    import reloom.torch

    def open_model(folder: str) -> tuple[Model, Callable[[], object]]:
        if packed:
            model = reloom.torch.load(folder, dtype=torch.bfloat16)
        else:
            model = GptOssForCausalLM.from_pretrained(
                folder, dtype=torch.bfloat16, quantization_config=Mxfp4Config(dequantize=True)
            )
        return lambda ids: model(torch.tensor([ids]), use_cache=False).logits, model.float

    torch.set_grad_enabled(False)
    return open_model


def main(stack: str, folder: str) -> None:
    opener = reloom_opener() if stack == "reloom" else torch_opener(stack == "reloom-torch")
    vocab = json.loads(Path(folder, "config.json").read_text())["vocab_size"]
    generator = random.Random(0)

    def time_pass(tokens: int) -> float:
        ids = generator.choices(range(vocab), k=tokens)
        start = time.perf_counter()
        model(ids)
        return time.perf_counter() - start

    start = time.perf_counter()
    model, widen = opener(folder)
    time_pass(64)
    figures = {"first": time.perf_counter() - start}
    widen()
    for name, tokens, warm_ups, passes in [("prompt", 256, 1, 3), ("token", 1, 5, 31)]:
        seconds = [time_pass(tokens) for _ in range(warm_ups + passes)]
        figures[name] = statistics.median(seconds[warm_ups:])
    print(json.dumps(figures))


if __name__ == "__main__":
    main(*sys.argv[1:])
