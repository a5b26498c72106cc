"""The same jobs done by the usual Python tools: peers.py JOB SOURCE OUTPUT.

Prints the seconds that the job took, not counting imports.
"""

import os
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors import safe_open


def transformers_decode(source: Path, output: Path) -> Callable[[], None]:
    from transformers import GptOssForCausalLM, Mxfp4Config

    def job() -> None:
        model = GptOssForCausalLM.from_pretrained(
            source, dtype=torch.bfloat16, quantization_config=Mxfp4Config(dequantize=True)
        )
        # Asked for the original format, transformers may drop the decoded experts.
        model.save_pretrained(output, save_original_format=False)

    return job


def dcp_to_safetensors(source: Path, output: Path) -> Callable[[], None]:
    """Less than a conversion: the tensors keep Megatron's names and arrangement."""
    import torch.distributed.checkpoint as dcp
    from safetensors.torch import save_file

    def job() -> None:
        reader = dcp.FileSystemReader(source / "release")
        tensors = {
            key: torch.empty(entry.size, dtype=entry.properties.dtype)
            for key, entry in reader.read_metadata().state_dict_metadata.items()
            if isinstance(entry, dcp.TensorStorageMetadata)
        }
        dcp.load(tensors, storage_reader=reader, no_dist=True)
        output.mkdir()
        save_file(tensors, output / "model.safetensors")

    return job


def consolidate(source: Path, output: Path) -> Callable[[], None]:
    from torch.distributed.checkpoint._consolidate_hf_safetensors import (
        consolidate_safetensors_files,
    )

    def job() -> None:
        with safe_open(next(source.glob("*.safetensors")), "pt") as first:
            homes = dict.fromkeys(first.keys(), 1)
        output.mkdir()
        consolidate_safetensors_files(str(source), str(output), homes, len(os.sched_getaffinity(0)))
        os.sync()

    return job


def zero_to_fp32(source: Path, output: Path) -> Callable[[], None]:
    from deepspeed.utils.zero_to_fp32 import convert_zero_checkpoint_to_fp32_state_dict

    def job() -> None:
        convert_zero_checkpoint_to_fp32_state_dict(source, output, safe_serialization=True)
        os.sync()

    return job


def merge_weights(source: Path, output: Path) -> Callable[[], None]:
    """What `accelerate merge-weights` calls."""
    from accelerate.utils import merge_fsdp_weights

    def job() -> None:
        merge_fsdp_weights(str(source / "pytorch_model_fsdp_0"), str(output))
        os.sync()

    return job


def verl_merger(source: Path, output: Path) -> Callable[[], None]:
    """It always rounds to bf16."""
    from verl.model_merger.base_model_merger import ModelMergerConfig
    from verl.model_merger.fsdp_model_merger import FSDPModelMerger

    def job() -> None:
        settings = ModelMergerConfig(
            operation="merge",
            backend="fsdp",
            local_dir=str(source),
            target_dir=str(output),
            hf_model_config_path=str(source / "huggingface"),
        )
        FSDPModelMerger(settings).merge_and_save()
        os.sync()

    return job


def main(name: str, source: str, output: str) -> None:
    prepare = {
        "transformers": transformers_decode,
        "dcp": dcp_to_safetensors,
        "consolidate": consolidate,
        "merge-weights": merge_weights,
        "zero-to-fp32": zero_to_fp32,
        "verl-merger": verl_merger,
    }[name]
    job = prepare(Path(source), Path(output))
    start = time.perf_counter()
    job()
    print(time.perf_counter() - start)


if __name__ == "__main__":
    main(*sys.argv[1:])
