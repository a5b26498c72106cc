"""llm-compressor's counterpart of each encoding: compressor.py ENCODING SOURCE OUTPUT.

Prints the seconds that quantizing and `sync` took, not counting imports.
"""

import os
import sys
import time
from pathlib import Path
from typing import Any

# The presets with the same blocks as the bare names. None has one scale for a matrix and needs no
# calibration.
PRESETS = {
    "fp8-block": "FP8_BLOCK",
    "fp8-channel": "FP8_DYNAMIC",
    "fp8-tensor": None,
    "mxfp8": "MXFP8A16",
    "int8": "W8A16",
    "int4": "W4A16",
    "mxfp4": "MXFP4A16",
    "nvfp4": "NVFP4A16",
}
_IGNORE = ["lm_head", "re:.*embed_tokens$", r"re:.*mlp\.gate$", r"re:.*router(\.layer)?$"]


def quantize(encoding: str, source: Path, output: Path) -> float:
    from compressed_tensors.quantization import QuantizationScheme
    from llmcompressor import model_free_ptq

    by_tensor = {"num_bits": 8, "type": "float", "strategy": "tensor"}
    scheme: Any = PRESETS[encoding] or QuantizationScheme(targets=["Linear"], weights=by_tensor)
    cores = len(os.sched_getaffinity(0))
    start = time.perf_counter()
    model_free_ptq(source, output, scheme=scheme, ignore=_IGNORE, max_workers=cores, device="cpu")
    os.sync()
    return time.perf_counter() - start


if __name__ == "__main__":
    print(quantize(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3])))
