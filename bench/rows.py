"""The rows of the table. A new row names its commands from contenders.py, and its target."""

import dataclasses
from collections.abc import Callable

from compressor import PRESETS
from measure import Result

MIB = 2**20
# Slow enough that two cores, which all eight processes share, are not the limit of a whole update.
SYNC_MBITS = 25


@dataclasses.dataclass(frozen=True)
class Cells:
    ours: str
    baseline: str
    ratio: str
    target: str
    met: bool | None  # None where there is no target.


@dataclasses.dataclass(frozen=True)
class Row:
    title: str
    contenders: list[str]  # "name:figure" takes that figure as the seconds.
    cells: Callable[..., Cells]  # Takes the Result of each contender, in order.


def _timing(result: Result) -> str:
    seconds = result.values("seconds")
    peak = max(result.values("rss")) / MIB
    unit, scale, digits = ("ms", 1000, 1) if result.median() < 0.1 else ("s", 1, 2)
    median, least, most = (
        f"{time * scale:.{digits}f}" for time in (result.median(), min(seconds), max(seconds))
    )
    return f"{median} {unit} ({least}-{most}), {peak:.0f} MiB"


def at_most(factor: float | None, title: str, ours: str, baseline: str) -> Row:
    def cells(first: Result, second: Result) -> Cells:
        ratio = first.median() / second.median()
        target, met = (f"at most {factor:g}x", ratio <= factor) if factor else ("", None)
        return Cells(_timing(first), _timing(second), f"{ratio:.2f}x the time", target, met)

    return Row(title, [ours, baseline], cells)


def faster_by(factor: float | None, title: str, ours: str, baseline: str) -> Row:
    def cells(first: Result, second: Result) -> Cells:
        ratio = second.median() / first.median()
        target, met = (f"at least {factor:g}x", ratio >= factor) if factor else ("", None)
        return Cells(_timing(first), _timing(second), f"{ratio:.1f}x the speed", target, met)

    return Row(title, [ours, baseline], cells)


def within_seconds(limit: float, title: str, ours: str) -> Row:
    def cells(result: Result) -> Cells:
        return Cells(_timing(result), "", "", f"under {limit:g} s", result.median() < limit)

    return Row(title, [ours], cells)


def within_memory(mib: int, title: str, contenders: list[str]) -> Row:
    def cells(*results: Result) -> Cells:
        peak = max(rss for result in results for rss in result.values("rss")) / MIB
        return Cells(f"{peak:.0f} MiB", "", "", f"at most {mib} MiB", peak <= mib)

    return Row(title, contenders, cells)


def kernel(share: float | None, title: str, name: str) -> Row:
    def cells(result: Result) -> Cells:
        ours, memcpy = result.median(name), result.median("memcpy")
        return Cells(
            f"{ours:.1f} GB/s",
            f"{memcpy:.1f} GB/s",
            f"{ours / memcpy:.2f}x the speed",
            f"at least {share:g}x" if share else "",
            ours / memcpy >= share if share else None,
        )

    return Row(f"In memory: {title}, against `memcpy`", ["kernels"], cells)


_FLUSHED = "flushed, against `cp` and `sync`"
_READING = "against reading both from the page cache on all cores"
_FP32 = "against transformers in fp32"
_KIMI = "Planning Kimi-K2 to HF, as saved by 1,024"
_TENTH = "That, against a tenth of its MoE layers"
_PERIOD = "One period of Qwen3.5-MoE"
_BRIDGE = "against Megatron-Bridge and `sync`"
_ZERO_TO_FP32 = "against `zero_to_fp32` and `sync`"
_UNFLUSHED = "MXFP4 to bf16 HF, `--no-fsync`"


def _of_encoding(name: str) -> dict[str, Row]:
    to, back = f"qwen-to-{name}", f"qwen-from-{name}"
    return {
        f"quantize-{name}": at_most(
            2, f"Qwen3-MoE, bf16 to `{name}`, against a plain conversion", to, "qwen-hf"
        ),
        f"compressor-{name}": faster_by(
            15, f"To `{name}`, against llm-compressor and `sync`", to, f"compressor-{name}"
        ),
        f"decode-{name}": at_most(1.1, f"From `{name}` to bf16, {_FLUSHED}", back, "cp-sync-qwen"),
    }


def _of_delivery(trainer: str, engine: str, title: str) -> dict[str, Row]:
    def cells(result: Result) -> Cells:
        ours, least = result.median("update"), result.median("receiving")
        ratio = ours / least
        return Cells(
            f"{ours:.2f} s",
            f"{least:.2f} s",
            f"{ratio:.2f}x the time",
            "at most 1.25x",
            ratio <= 1.25,
        )

    name = f"deliver-{trainer}-{engine}"
    return {
        name: Row(f"Projected: Qwen3-235B {title}, against one worker's link", [name], cells),
        f"{name}-plan": within_seconds(
            10, "Planning that on one rank, from all ranks' shapes", name
        ),
        f"{name}-rss": within_memory(1024, "Its peak RSS", [name]),
    }


_DELIVERIES = {
    key: row
    for trainer, ranks in {"megatron": "Megatron", "fsdp": "FSDP2"}.items()
    for engine, kind in {"tp": "TP8", "ep": "EP8", "ep-fp8": "EP8 in FP8"}.items()
    for key, row in _of_delivery(
        trainer, engine, f"from 512 {ranks} ranks to 16 engines at {kind}"
    ).items()
}

ROWS = {
    "mxfp4-hf": at_most(1.1, f"MXFP4 to bf16 HF, {_FLUSHED}", "mxfp4-hf", "cp-sync-hf"),
    "mxfp4-megatron": at_most(
        1.1, f"MXFP4 to Megatron, {_FLUSHED}", "mxfp4-megatron", "cp-sync-megatron"
    ),
    "megatron-hf": at_most(1.1, f"Megatron to HF, {_FLUSHED}", "megatron-hf", "cp-sync-hf"),
    "sharded-hf": at_most(
        1.1, f"Four ranks' sharded safetensors to HF, {_FLUSHED}", "sharded-hf", "cp-sync-hf"
    ),
    "sharded-torch": faster_by(
        None, "The same, against PyTorch's consolidation and `sync`", "sharded-hf", "consolidate"
    ),
    "sharded-rss": within_memory(256, "Its peak RSS", ["sharded-hf"]),
    "period-megatron": at_most(
        1.1, f"{_PERIOD}, HF to Megatron, {_FLUSHED}", "period-megatron", "cp-sync-period"
    ),
    "period-import": faster_by(10, f"The same, {_BRIDGE}", "period-megatron", "bridge-import"),
    "period-hf": at_most(
        1.1, f"{_PERIOD}, Megatron to HF, {_FLUSHED}", "period-hf", "cp-sync-period"
    ),
    "period-export": faster_by(10, f"The same, {_BRIDGE}", "period-hf", "bridge-export"),
    "period-rss": within_memory(256, "Peak RSS of either", ["period-megatron", "period-hf"]),
    "zero2": at_most(1.1, f"ZeRO-2 from 8 ranks to HF, {_FLUSHED}", "zero2-hf", "cp-sync-llama"),
    "zero2-tool": faster_by(10, f"The same, {_ZERO_TO_FP32}", "zero2-hf", "zero2-to-fp32"),
    "zero3": at_most(1.1, f"ZeRO-3 from 8 ranks to HF, {_FLUSHED}", "zero3-hf", "cp-sync-llama"),
    "zero3-tool": faster_by(10, f"The same, {_ZERO_TO_FP32}", "zero3-hf", "zero3-to-fp32"),
    "zero-rss": within_memory(256, "Peak RSS of either", ["zero2-hf", "zero3-hf"]),
    "zero-plan": within_seconds(
        10, "Planning Llama-3.1-405B to HF, as saved by 1,024 ZeRO-3 ranks", "plan-zero"
    ),
    "zero-plan-rss": within_memory(1024, "Its peak RSS", ["plan-zero"]),
    "fsdp": at_most(
        1.1, f"Trainer's FSDP from 8 ranks to HF, {_FLUSHED}", "fsdp-hf", "cp-sync-llama"
    ),
    "fsdp-tool": faster_by(
        10, "The same, against `accelerate merge-weights` and `sync`", "fsdp-hf", "merge-weights"
    ),
    "fsdp-rss": within_memory(256, "Its peak RSS", ["fsdp-hf"]),
    "verl": at_most(1.1, f"verl's FSDP from 8 ranks to HF, {_FLUSHED}", "verl-hf", "cp-sync-llama"),
    "verl-tool": faster_by(
        10, "The same to bf16, against verl's merger and `sync`", "verl-bf16", "verl-merger"
    ),
    "verl-rss": within_memory(256, "Peak RSS of either", ["verl-hf", "verl-bf16"]),
    "verl-plan": within_seconds(
        10, "Planning a Llama of 723 tensors to HF, as saved by 1,024 verl ranks", "plan-verl"
    ),
    "verl-plan-rss": within_memory(1024, "Its peak RSS", ["plan-verl"]),
    "disk": at_most(None, "MXFP4 to bf16 HF, flushed, against `dd` of zeros", "mxfp4-hf", "dd"),
    "cp": at_most(1, f"{_UNFLUSHED}, against `cp`", "mxfp4-hf-unflushed", "cp-hf"),
    "transformers": faster_by(
        20, f"{_UNFLUSHED}, against transformers", "mxfp4-hf-unflushed", "transformers"
    ),
    "dcp": faster_by(
        3,
        "Qwen3-MoE, Megatron to HF, `--no-fsync`, against DCP load and safetensors save",
        "qwen-hf-unflushed",
        "dcp",
    ),
    "merge": at_most(
        2,
        "A rank-16 merge into attention and all experts, against bf16 HF to HF",
        "merge",
        "bf16-hf",
    ),
    "rss": within_memory(
        256,
        "Peak RSS of any of these conversions",
        ["mxfp4-hf", "mxfp4-megatron", "megatron-hf", "mxfp4-hf-unflushed", "qwen-hf-unflushed"],
    ),
    "verify": at_most(1.5, f"`verify` MXFP4 and Megatron, {_READING}", "verify", "read"),
    "verify-cold": at_most(
        1.5, "The same from the disk, against reading both from it", "verify-cold", "read-cold"
    ),
    "verify-bf16": at_most(
        1.5, f"`verify` bf16 HF and Megatron, {_READING}", "verify-bf16", "read-bf16"
    ),
    "verify-changed": at_most(
        1.5,
        f"`verify` and diagnose MXFP4 and Megatron of different seeds, {_READING}",
        "verify-changed",
        "read-changed",
    ),
    "diff": at_most(
        1.5,
        f"`diff` of Qwen3-MoE with 0.2% of its values moved, {_READING}",
        "diff",
        "read-stepped",
    ),
    "diff-cold": at_most(
        1.5,
        "That `diff` from the disk, against reading both from it",
        "diff-cold",
        "read-stepped-cold",
    ),
    "diff-megatron": at_most(
        1.5, f"That `diff` from Megatron, {_READING}", "diff-megatron", "read-stepped-megatron"
    ),
    "diff-rss": within_memory(256, "Peak RSS of `diff`", ["diff", "diff-megatron"]),
    "patched": at_most(
        None, "Qwen3-MoE, HF to HF with that patch, against without", "qwen-patched", "qwen-hf"
    ),
    "carried": at_most(
        1.1, "Qwen3-MoE's tensors carried, HF to HF, against its family", "carried-hf", "qwen-hf"
    ),
    "carried-verify": at_most(
        1.1, "`verify` of those tensors, against its family", "verify-carried", "verify-qwen"
    ),
    "diagnose-scaling": at_most(
        4.5, "Diagnosing 384 unrelated experts, against 128", "diagnose-tripled", "diagnose"
    ),
    "forward": faster_by(1.2, f"Logits of 256 tokens, {_FP32}", "forward:prompt", "decoded:prompt"),
    "forward-token": faster_by(
        3, f"Logits of one token, {_FP32}", "forward:token", "decoded:token"
    ),
    "packed-load": faster_by(
        10,
        "`reloom.torch.load` and the logits of 64 tokens, against `dequantize=True`",
        "packed:first",
        "decoded:first",
    ),
    "packed-prompt": faster_by(
        None, f"That model on 256 tokens, {_FP32}", "packed:prompt", "decoded:prompt"
    ),
    "packed-token": faster_by(
        None, f"That model on one token, {_FP32}", "packed:token", "decoded:token"
    ),
    "arrange": faster_by(
        8,
        "Arranging two ranks' experts for SGLang, against chunk, stack, transpose and contiguous",
        "arrange",
        "arrange-torch",
    ),
    "export": faster_by(
        2,
        "Exporting from two ranks over gloo, against all-gather then convert",
        "export",
        "export-all-gather",
    ),
    "sync-whole": faster_by(
        3,
        f"A whole update from 4 ranks to 4 workers at {SYNC_MBITS} Mbit/s, against through rank 0",
        "sync:whole",
        "sync:stock",
    ),
    "sync-delta": faster_by(20, "The same with 0.2% of values changed", "sync:delta", "sync:stock"),
    "quantize-gpt-oss": at_most(
        2, "GPT-OSS, bf16 to MXFP4, against a plain conversion", "to-mxfp4", "bf16-hf"
    ),
    **{key: row for name in PRESETS for key, row in _of_encoding(name).items()},
    "like-unchanged": at_most(
        None,
        "`--like` in `int4`, untrained, against a plain conversion",
        "like-unchanged",
        "qwen-hf",
    ),
    "like-changed": at_most(None, "The same with every value changed", "like-changed", "qwen-hf"),
    "quantize-rss": within_memory(
        256,
        "Peak RSS of any of these",
        [f"qwen-{way}-{name}" for name in PRESETS for way in ("to", "from")]
        + ["like-unchanged", "like-changed"],
    ),
    "encode-mxfp4": faster_by(
        10,
        "In memory: encoding MXFP4, against the same rule in torch",
        "encode-mxfp4",
        "encode-mxfp4-torch",
    ),
    "encode-fp8": faster_by(
        10,
        "In memory: encoding FP8, against the same rule in torch",
        "encode-fp8",
        "encode-fp8-torch",
    ),
    "kernel-decode": kernel(0.8, "decode", "decode"),
    "kernel-decode-transpose": kernel(0.35, "decode and transpose", "decode_transpose"),
    "kernel-interleave": kernel(0.35, "interleave and transpose", "interleave_transpose"),
    "kernel-deinterleave": kernel(0.35, "de-interleave and transpose", "deinterleave_transpose"),
    "kernel-cast": kernel(None, "cast", "cast"),
    "kernel-delta": kernel(0.5, "find changes, 0.2% of bf16 one step away", "delta_find"),
    "kernel-delta-snapshot": kernel(0.5, "the same, renewing the snapshot", "delta_snapshot"),
    "kernel-delta-apply": kernel(None, "apply them", "delta_apply"),
    "kernel-delta-dense": kernel(None, "find changes, 2% by steps of any size", "delta_find_dense"),
    "kernel-delta-dense-apply": kernel(None, "apply those", "delta_apply_dense"),
    "plan": within_seconds(1, "Planning Qwen3-235B-A22B, HF to Megatron", "plan"),
    "plan-doubled": at_most(2.5, "Planning it with twice the experts", "plan-doubled", "plan"),
    "ranks-megatron": within_seconds(10, f"{_KIMI} Megatron ranks", "plan-megatron"),
    "ranks-megatron-scaling": at_most(12, _TENTH, "plan-megatron", "plan-megatron-tenth"),
    "ranks-fsdp": within_seconds(10, f"{_KIMI} FSDP2 ranks", "plan-fsdp"),
    "ranks-fsdp-scaling": at_most(12, _TENTH, "plan-fsdp", "plan-fsdp-tenth"),
    "ranks-rss": within_memory(1024, "Peak RSS of either", ["plan-megatron", "plan-fsdp"]),
    **_DELIVERIES,
    "network": at_most(
        None,
        "Megatron to HF with 2 ms added to each file operation, against none",
        "delayed",
        "megatron-hf",
    ),
    "network-wide": at_most(
        None, "The same with `--threads 32 --max-memory 2GiB`", "delayed-wide", "megatron-hf"
    ),
}
