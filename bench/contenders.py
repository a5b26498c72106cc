"""Every command that is timed, by name."""

import dataclasses
import functools
import json
import os
import sys
from collections.abc import Callable
from pathlib import Path

from compressor import PRESETS
from inputs import Inputs
from measure import Argument, Contender
from rows import SYNC_MBITS


def convert(
    inputs: Inputs, source: Path, layout: str, *options: str, quant: str = "none"
) -> Contender:
    command = ["convert", str(source), str(inputs.output), "--to", layout, "--quant", quant]
    return Contender([inputs.reloom, *command, *options], warm=source)


def merge(inputs: Inputs, source: Path, adapter: Path) -> Contender:
    plain = convert(inputs, source, "hf", "--lora", str(adapter))
    return dataclasses.replace(plain, also_warm=adapter)


def copy(inputs: Inputs, source: Path, flush: bool) -> Contender:
    script = 'cp -r --reflink=never "$1" "$2"' + (" && sync" if flush else "")
    return Contender(["sh", "-c", script, "sh", source, inputs.output], warm=source)


def write_zeros(inputs: Inputs, like: Path) -> Contender:
    """The disk's limit: as many bytes as `like` holds, from memory, past the page cache."""
    blocks = -(-sum(path.stat().st_size for path in like.iterdir()) // 2**23)
    script = 'mkdir "$1" && dd if=/dev/zero of="$1/0" bs=8M count=$2 oflag=direct conv=fsync'
    return Contender(["sh", "-c", script, "sh", inputs.output, blocks])


def peer(inputs: Inputs, job: str, source: Path) -> Contender:
    command = [sys.executable, str(Path(__file__).with_name("peers.py")), job]
    return Contender(
        [*command, source, inputs.output],
        warm=source,
        figures=lambda printed: {"seconds": float(printed.split()[-1])},
    )


def bridge(inputs: Inputs, job: str, source: Path, *more: Path) -> Contender:
    script = Path(__file__).with_name("bridge.py")
    return Contender(
        [os.environ["RELOOM_BRIDGE_PYTHON"], script, job, source, inputs.output, *more],
        warm=source,
        figures=lambda printed: {"seconds": float(printed.split()[-1])},
    )


def zero_to_fp32(inputs: Inputs, source: Path) -> Contender:
    plain = peer(inputs, "zero-to-fp32", source)
    python = os.environ["RELOOM_DEEPSPEED_PYTHON"]
    return dataclasses.replace(plain, command=[python, *plain.command[1:]])


def verl_merger(inputs: Inputs, source: Path) -> Contender:
    plain = peer(inputs, "verl-merger", source)
    return dataclasses.replace(
        plain, command=[os.environ["RELOOM_VERL_PYTHON"], *plain.command[1:]]
    )


def compressor(inputs: Inputs, encoding: str) -> Contender:
    script = Path(__file__).with_name("compressor.py")
    return Contender(
        [os.environ["RELOOM_COMPRESSOR_PYTHON"], script, encoding, inputs.qwen, inputs.output],
        warm=inputs.qwen,
        figures=lambda printed: {"seconds": float(printed.split()[-1])},
    )


def like(inputs: Inputs, source: Path, release: Path) -> Contender:
    command = ["convert", str(source), str(inputs.output), "--to", "hf", "--like", str(release)]
    return Contender([inputs.reloom, *command], warm=source, also_warm=release)


def of_encoding(name: str) -> dict[str, Callable[[Inputs], Contender]]:
    return {
        f"qwen-to-{name}": lambda i: convert(i, i.qwen, "hf", quant=name),
        f"compressor-{name}": lambda i: compressor(i, name),
        f"qwen-from-{name}": lambda i: convert(i, i.qwen_in(name), "hf"),
    }


def verify(inputs: Inputs, first: Path, second: Path, status: int = 0) -> Contender:
    command = [inputs.reloom, "verify", str(first), str(second)]
    return Contender(command, warm=first, also_warm=second, status=status)


def diff(inputs: Inputs, old: Path) -> Contender:
    command: list[Argument] = [inputs.reloom, "diff", old, inputs.qwen_stepped]
    return Contender([*command, inputs.output / "patch"], warm=old, also_warm=inputs.qwen_stepped)


def diagnose(inputs: Inputs, experts: int) -> Contender:
    first, second = (inputs.many_experts(experts, seed) for seed in range(2))
    return verify(inputs, first, second, status=1)


def read(first: Path, second: Path) -> Contender:
    return Contender(
        [sys.executable, Path(__file__).with_name("read_files.py"), first, second],
        warm=first,
        also_warm=second,
        figures=lambda printed: {"seconds": float(printed)},
    )


def forward(inputs: Inputs, stack: str) -> Contender:
    return Contender(
        [sys.executable, Path(__file__).with_name("forward.py"), stack, inputs.runnable],
        warm=inputs.runnable,
        figures=lambda printed: dict(json.loads(printed.strip().splitlines()[-1])),
    )


def live(inputs: Inputs, job: str) -> Contender:
    return Contender(
        [sys.executable, Path(__file__).with_name("live.py"), job, inputs.one_layer],
        figures=lambda printed: {"seconds": float(printed.split()[-1])},
    )


def sync(inputs: Inputs) -> Contender:
    script = [sys.executable, Path(__file__).with_name("sync.py"), inputs.synced, SYNC_MBITS]
    return Contender(
        ["unshare", "--map-root-user", "--net", *script],
        figures=lambda printed: dict(json.loads(printed.strip().splitlines()[-1])),
    )


def encode(stack: str, quant: str, source: Path) -> Contender:
    return Contender(
        [sys.executable, Path(__file__).with_name("encode.py"), stack, quant, source],
        figures=lambda printed: {"seconds": float(printed.split()[-1])},
    )


def plan(inputs: Inputs, experts: int) -> Contender:
    return Contender(convert(inputs, inputs.hollow_qwen(experts), "megatron", "--dry-run").command)


def deliver(inputs: Inputs, trainer: str, engine: str) -> Contender:
    script = Path(__file__).with_name("delivery.py")
    return Contender(
        [sys.executable, script, trainer, engine, inputs.qwen_235b], figures=json.loads
    )


def plan_ranks(inputs: Inputs, form: str, layers: int) -> Contender:
    return Contender(convert(inputs, inputs.hollow_kimi(form, layers), "hf", "--dry-run").command)


def delayed(inputs: Inputs, contender: Contender) -> Contender:
    """With 2 ms added to each call on a file, by tests/file_faults.cpp."""
    library = Path(inputs.reloom).with_name("libfile_faults.so")
    settings = [
        f"LD_PRELOAD={library}",
        f"FAULTS_ROOT={inputs.home.resolve()}",
        "FAULTS_DELAY=2000",
    ]
    return dataclasses.replace(contender, command=["env", *settings, *contender.command])


def kernels(_: Inputs) -> Contender:
    def figures(printed: str) -> dict[str, float]:
        report = json.loads(printed)
        print(f"SIMD target: {report['target']}", file=sys.stderr)
        return dict(report["rows"])

    return Contender([os.environ["RELOOM_KERNELS_BENCH"]], figures=figures)


# In the order of running: each baseline is next to what it is compared with.
CONTENDERS: dict[str, Callable[[Inputs], Contender]] = {
    "mxfp4-hf": lambda i: convert(i, i.mxfp4, "hf"),
    "dd": lambda i: write_zeros(i, i.bf16),
    "cp-sync-hf": lambda i: copy(i, i.bf16, flush=True),
    "megatron-hf": lambda i: convert(i, i.megatron, "hf"),
    "delayed": lambda i: delayed(i, convert(i, i.megatron, "hf")),
    "delayed-wide": lambda i: delayed(
        i, convert(i, i.megatron, "hf", "--threads", "32", "--max-memory", "2GiB")
    ),
    "sharded-hf": lambda i: convert(i, i.sharded, "hf"),
    "consolidate": lambda i: peer(i, "consolidate", i.sharded),
    "mxfp4-megatron": lambda i: convert(i, i.mxfp4, "megatron"),
    "cp-sync-megatron": lambda i: copy(i, i.megatron, flush=True),
    "cp-sync-period": lambda i: copy(i, i.period, flush=True),
    "period-megatron": lambda i: convert(i, i.period, "megatron-bridge"),
    "period-hf": lambda i: convert(i, i.period_megatron, "hf"),
    "bridge-import": lambda i: bridge(i, "import", i.period),
    "bridge-export": lambda i: bridge(i, "export", i.period_megatron, i.period),
    "zero2-hf": lambda i: convert(i, i.zero("2"), "hf"),
    "verl-hf": lambda i: convert(i, i.verl("cut"), "hf"),
    "cp-sync-llama": lambda i: copy(i, i.llama, flush=True),
    "zero3-hf": lambda i: convert(i, i.zero("3"), "hf"),
    "fsdp-hf": lambda i: convert(i, i.trainer_fsdp, "hf"),
    "merge-weights": lambda i: peer(i, "merge-weights", i.trainer_fsdp),
    "zero2-to-fp32": lambda i: zero_to_fp32(i, i.zero("2")),
    "zero3-to-fp32": lambda i: zero_to_fp32(i, i.zero("3")),
    "verl-bf16": lambda i: convert(i, i.verl("cut"), "hf", "--dtype", "bf16"),
    "verl-merger": lambda i: verl_merger(i, i.verl("cut")),
    "plan-verl": lambda i: Contender(convert(i, i.verl("many"), "hf", "--dry-run").command),
    "plan-zero": lambda i: Contender(convert(i, i.zero("hollow"), "hf", "--dry-run").command),
    "bf16-hf": lambda i: convert(i, i.bf16, "hf"),
    "merge": lambda i: merge(i, i.bf16, i.adapter),
    "cp-hf": lambda i: copy(i, i.bf16, flush=False),
    "mxfp4-hf-unflushed": lambda i: convert(i, i.mxfp4, "hf", "--no-fsync"),
    "transformers": lambda i: peer(i, "transformers", i.mxfp4),
    "qwen-hf-unflushed": lambda i: convert(i, i.qwen_megatron, "hf", "--no-fsync"),
    "dcp": lambda i: peer(i, "dcp", i.qwen_megatron),
    "verify": lambda i: verify(i, i.mxfp4, i.megatron),
    "read": lambda i: read(i.mxfp4, i.megatron),
    "verify-cold": lambda i: dataclasses.replace(verify(i, i.mxfp4, i.megatron), cold=True),
    "read-cold": lambda i: dataclasses.replace(read(i.mxfp4, i.megatron), cold=True),
    "verify-bf16": lambda i: verify(i, i.bf16, i.megatron),
    "read-bf16": lambda i: read(i.bf16, i.megatron),
    "verify-changed": lambda i: verify(i, i.reseeded, i.megatron, status=1),
    "read-changed": lambda i: read(i.reseeded, i.megatron),
    "diff": lambda i: diff(i, i.qwen),
    "read-stepped": lambda i: read(i.qwen, i.qwen_stepped),
    "diff-cold": lambda i: dataclasses.replace(diff(i, i.qwen), cold=True),
    "read-stepped-cold": lambda i: dataclasses.replace(read(i.qwen, i.qwen_stepped), cold=True),
    "diff-megatron": lambda i: diff(i, i.qwen_megatron),
    "read-stepped-megatron": lambda i: read(i.qwen_megatron, i.qwen_stepped),
    "qwen-patched": lambda i: convert(i, i.qwen, "hf", "--patch", str(i.qwen_patch)),
    "diagnose": lambda i: diagnose(i, 128),
    "diagnose-tripled": lambda i: diagnose(i, 384),
    "forward": lambda i: forward(i, "reloom"),
    "packed": lambda i: forward(i, "reloom-torch"),
    "decoded": lambda i: forward(i, "transformers"),
    "arrange": lambda i: live(i, "arrange"),
    "arrange-torch": lambda i: live(i, "arrange-torch"),
    "export": lambda i: live(i, "export"),
    "export-all-gather": lambda i: live(i, "export-all-gather"),
    "sync": sync,
    "to-mxfp4": lambda i: convert(i, i.bf16, "hf", quant="mxfp4"),
    "qwen-hf": lambda i: convert(i, i.qwen, "hf"),
    "carried-hf": lambda i: convert(i, i.qwen_carried, "hf"),
    "verify-qwen": lambda i: verify(i, i.qwen, i.qwen),
    "verify-carried": lambda i: verify(i, i.qwen_carried, i.qwen_carried),
    **{key: make for name in PRESETS for key, make in of_encoding(name).items()},
    "cp-sync-qwen": lambda i: copy(i, i.qwen, flush=True),
    "like-changed": lambda i: like(i, i.qwen_reseeded, i.qwen_in("int4")),
    "like-unchanged": lambda i: like(i, i.qwen_decoded, i.qwen_in("int4")),
    "encode-mxfp4": lambda i: encode("reloom", "mxfp4", i.bf16),
    "encode-mxfp4-torch": lambda i: encode("torch", "mxfp4", i.bf16),
    "encode-fp8": lambda i: encode("reloom", "fp8-block", i.qwen),
    "encode-fp8-torch": lambda i: encode("torch", "fp8-block", i.qwen),
    "kernels": kernels,
    "plan": lambda i: plan(i, 128),
    "plan-doubled": lambda i: plan(i, 256),
    "plan-megatron": lambda i: plan_ranks(i, "megatron", 60),
    "plan-megatron-tenth": lambda i: plan_ranks(i, "megatron", 6),
    "plan-fsdp": lambda i: plan_ranks(i, "fsdp", 60),
    "plan-fsdp-tenth": lambda i: plan_ranks(i, "fsdp", 6),
    **{
        f"deliver-{trainer}-{engine}": functools.partial(deliver, trainer=trainer, engine=engine)
        for trainer in ("megatron", "fsdp")
        for engine in ("tp", "ep", "ep-fp8")
    },
}
