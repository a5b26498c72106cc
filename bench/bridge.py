"""Megatron-Bridge's own conversions, on a CPU: bridge.py {import,export} SOURCE OUTPUT [HF_MODEL].

It runs in the environment of tests/peers/bridge, whose stand-ins let Bridge build its model; no
kernel is used. Prints the seconds that the job took with `sync`, not counting imports.
"""

import os
import sys
import tempfile
import time
from pathlib import Path

TESTS = Path(__file__).resolve().parents[1] / "tests"
sys.path[:0] = [str(TESTS / "peers/bridge"), str(TESTS / "python")]

import bridge_models  # noqa: E402
import torch  # noqa: E402
from megatron.bridge import AutoBridge  # noqa: E402

from judges import megatron_cpu  # noqa: E402


def to_megatron(source: Path, output: Path) -> None:
    """What AutoBridge.import_ckpt does, but for the tokenizer."""
    model = bridge_models.own_model(source, torch.bfloat16)
    AutoBridge.from_hf_pretrained(source).load_hf_weights([model])
    bridge_models.save(model, output)


def to_hf(source: Path, output: Path, like: Path) -> None:
    """What AutoBridge.export_ckpt does, but for the tokenizer."""
    bridge = AutoBridge.from_hf_pretrained(like)
    settings = bridge_models.kernel_settings(bridge_models.saved_config(source / "iter_0000000"))
    bridge.save_hf_weights(
        bridge.load_megatron_model(source, mp_overrides=settings), output, show_progress=False
    )


def main(job: str, *paths: str) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        megatron_cpu.join(0, bridge_models.ONE_RANK, Path(scratch, "store"))
        bridge_models.stand_in_for_cuda()
        torch.set_num_threads(len(os.sched_getaffinity(0)))
        start = time.perf_counter()
        {"import": to_megatron, "export": to_hf}[job](*map(Path, paths))
        os.sync()
        print(time.perf_counter() - start)


if __name__ == "__main__":
    main(*sys.argv[1:])
