"""Outputs, launch flags, descriptions, fingerprints and resume recipes stay what they were.

fixtures/pinned.txt has a line for each model and case, with a hash of each thing that it gives.
`python test_pinned.py --record` writes it again, from the `reloom` on PYTHONPATH and the binary at
RELOOM_COMMAND. `--dump FOLDER [MODEL...]` writes the things themselves, to diff two builds.
"""

import argparse
import hashlib
import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

import reloom

FIXTURES = Path(__file__).resolve().parents[1] / "fixtures"
RECORD = FIXTURES / "pinned.txt"

PRESETS = [
    f"tiny-{name}"
    for name in [
        "gpt-oss",
        "qwen3-moe",
        "llama",
        "qwen2",
        "qwen3",
        "deepseek-v3",
        "kimi-k2",
        "glm-4.5",
        "mixtral",
    ]
]
SAVED_BY_PEERS = [
    *(f"hf/{name}" for name in ("gpt-oss-mxfp4", "gpt-oss-original", "qwen3-moe")),
    *(
        f"megatron/{name}/megatron"
        for name in (
            "gptoss_square_ep2",
            "gptoss_mcore015",
            "qwen3moe_tp2_pp2_ep2",
            "qwen3moe_mcore015_singleton",
            "qwen3moe_localspec_tp2_ep2",
        )
    ),
]

SIZES = {
    "num_hidden_layers": 2,
    "vocab_size": 100,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 12,
    "max_position_embeddings": 3000,
    "rms_norm_eps": 3e-5,
    "rope_theta": 70000,
    "initializer_range": 0.03,
    "attention_dropout": 0.125,
}
YARN = {"rope_type": "yarn", "factor": 6, "original_max_position_embeddings": 500}
ODD_YARN = YARN | {"beta_fast": 24, "beta_slow": 2, "truncate": False}
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8,
    "low_freq_factor": 1,
    "high_freq_factor": 4,
    "original_max_position_embeddings": 8192,
}
FULL, SLIDING = "full_attention", "sliding_attention"
WINDOW = {"use_sliding_window": True, "sliding_window": 9}
TIED = {"tie_word_embeddings": True}
ROUTED = {
    "first_k_dense_replace": 1,
    "n_routed_experts": 6,
    "moe_intermediate_size": 16,
    "n_shared_experts": 2,
    "num_experts_per_tok": 4,
    "n_group": 3,
    "topk_group": 2,
    "routed_scaling_factor": 1.75,
}
LATENT = ROUTED | {
    "num_key_value_heads": 4,
    "q_lora_rank": 24,
    "kv_lora_rank": 16,
    "v_head_dim": 10,
    "qk_nope_head_dim": 6,
    "qk_rope_head_dim": 4,
    "rms_norm_eps": 1e-6,
}
EXPERTS = {"num_local_experts": 3, "num_experts_per_tok": 2}
BASES = {
    "llama": {},
    "qwen2": {},
    "qwen3": {},
    "qwen3_moe": {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "mixtral": EXPERTS,
    "gpt_oss": EXPERTS | {"sliding_window": 5, "swiglu_limit": 6.5, "router_aux_loss_coef": 0.9},
    "deepseek_v3": LATENT,
    "kimi_k2": LATENT,
    "glm4_moe": ROUTED,
}
# Under a family and a label, what differs from SIZES and BASES.
VARIANTS = {
    "llama.biases": TIED | {"attention_bias": True, "mlp_bias": True, "rope_scaling": LLAMA3},
    "llama.attention-bias": {"attention_bias": True},
    "llama.mlp-bias": {"mlp_bias": True, "hidden_act": "swish"},
    "llama.llama3-32": {"rope_scaling": LLAMA3 | {"factor": 32}},
    "llama.llama3-odd": {"rope_scaling": LLAMA3 | {"low_freq_factor": 2, "high_freq_factor": 5}},
    "llama.linear": {"rope_scaling": {"type": "linear", "factor": 3}},
    "llama.fractions": {"rope_theta": 999.5, "rope_scaling": {"type": "linear", "factor": 2.5}},
    "llama.rope-parameters": {"rope_parameters": YARN | {"rope_theta": 12345}, "head_dim": None},
    "llama.unscaled-yarn": {"rope_scaling": YARN | {"factor": 1, "attention_factor": 1.5}},
    "qwen2.late-windows": WINDOW | {"max_window_layers": 1, "rope_scaling": ODD_YARN},
    "qwen2.unused-window": TIED | {"sliding_window": 9, "layer_types": [FULL, FULL]},
    "qwen3.alternating": WINDOW
    | {"layer_types": [SLIDING, FULL], "rope_scaling": YARN | {"attention_factor": 1.25}},
    "qwen3.all-windows": WINDOW
    | {"max_window_layers": 0, "rope_scaling": YARN | {"mscale": 1.5, "mscale_all_dim": 0.5}},
    "qwen3.biases": {"attention_bias": True},
    "qwen3_moe.mixed": WINDOW
    | {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]},
    "qwen3_moe.yarn": TIED | {"norm_topk_prob": True, "rope_scaling": YARN},
    "qwen3_moe.dense": {"mlp_only_layers": [0, 1]},
    "qwen3_moe.biases": {"attention_bias": True},
    "mixtral.window": TIED | {"sliding_window": 7, "num_experts_per_tok": 1},
    "gpt_oss.pattern": TIED
    | {"num_hidden_layers": 3, "layer_types": [FULL, SLIDING, SLIDING], "rope_scaling": ODD_YARN},
    "gpt_oss.plain-rope": {
        "layer_types": [FULL, FULL],
        "rope_scaling": {"rope_type": "default"},
        "experts_per_token": 2,
    },
    "gpt_oss.released-rope": {},
    "gpt_oss.no-biases": {"attention_bias": False},
    "deepseek_v3.plain-rope": TIED | {"first_k_dense_replace": 0, "n_shared_experts": 0},
    "deepseek_v3.yarn": {
        "rope_scaling": YARN | {"mscale": 0.7, "mscale_all_dim": 0.9},
        "num_nextn_predict_layers": 2,
    },
    "deepseek_v3.no-query-rank": {"q_lora_rank": None, "rope_scaling": YARN},
    "deepseek_v3.epsilon": {"rms_norm_eps": 1e-5, "num_nextn_predict_layers": 1},
    "deepseek_v3.halves": {"rope_interleave": False},
    "deepseek_v3.untruncated": {"rope_scaling": ODD_YARN},
    "deepseek_v3.biases": {"attention_bias": True},
    "deepseek_v3.dense-with-mtp": {"first_k_dense_replace": 2, "num_nextn_predict_layers": 1},
    "kimi_k2.betas": {"rope_scaling": YARN | {"beta_fast": 1, "attention_factor": 1.25}},
    "kimi_k2.one-expert": {
        "num_experts_per_tok": 1,
        "norm_topk_prob": False,
        "n_group": 1,
        "topk_group": 1,
    },
    "glm4_moe.quarter": TIED
    | {"head_dim": 16, "partial_rotary_factor": 0.25, "num_nextn_predict_layers": 1},
    "glm4_moe.whole": {
        "partial_rotary_factor": 1,
        "attention_bias": True,
        "use_qk_norm": True,
        "first_k_dense_replace": 0,
        "rope_scaling": YARN,
    },
    "glm4_moe.unnormalised": {"norm_topk_prob": False},
    "glm4_moe.best-of-one": {"num_experts_per_tok": 2},
}
MODELS = [*PRESETS, *VARIANTS, *SAVED_BY_PEERS]

MEGATRON = ("megatron", "slime", "megatron-bridge")
QUANTS = ("none", "mxfp4", "fp8-block")
# A case is a layout and keywords. Every model takes the first list, and the presets the second too.
SAVES = [(to, {}) for to in ("hf", "automodel", "hooked", *MEGATRON)] + [
    ("openai", {"quant": "mxfp4"}),
    ("megatron-bridge", {"layer_keys": "per-layer"}),
]
MORE_SAVES = [
    ("openai", {}),
    ("hf", {"max_shard_size": "100KB"}),
    *(("hf", {"quant": quant}) for quant in QUANTS),
    *((to, {"dtype": "f16"}) for to in ("hf", "megatron", "megatron-bridge")),
    *((to, {"dtype": "f32"}) for to in ("hf", "automodel", "hooked", "slime", "megatron-bridge")),
    ("hf", {"dtype": "bf16"}),
    ("megatron", {"quant": "fp8-block"}),
    *((to, {"layer_keys": "stacked"}) for to in MEGATRON),
    *((to, {"layer_keys": "per-layer"}) for to in ("megatron", "slime")),
]
STREAMS = [("vllm", {}), ("transformers", {})]
MORE_STREAMS = [
    ("hf", {}),
    ("sglang", {}),
    ("megatron", {}),
    ("transformers", {"dtype": "f32"}),
    *(("sglang", {"quant": quant}) for quant in QUANTS),
    *(("vllm", {"dtype": "f16", "down_proj": order}) for order in ("out-in", "in-out")),
]
# From a preset's output in FP8.
FP8_SAVES = [("hf", {}), ("hf", {"dtype": "f32"}), ("megatron", {})]
FP8_STREAMS = [("vllm", {}), ("transformers", {})]

REFUSED = {"refused": ""}

# Automodel could not resume the recorded Mixtral, which had the released names. What lists or holds
# its tensors has moved, and test_automodel.py has the right values.
MIXTRALS = ("tiny-mixtral", "mixtral.window")
RENAMED_FOR_AUTOMODEL = ("fqn_to_file_index_mapping.json=", "shard-00001-", "recipe=", "inspect=")


def digest(data):
    return hashlib.sha256(data.encode() if isinstance(data, str) else data).hexdigest()[:8]


def text(value):
    return json.dumps(value, indent=1, sort_keys=True) + "\n"


def label(layout, keywords):
    return ",".join([layout, *(f"{key}:{value}" for key, value in keywords.items())])


def files_of(folder):
    paths = sorted(path for path in folder.rglob("*") if path.is_file())
    listing = "".join(f"{path.relative_to(folder)}\n" for path in paths)
    return {"paths": listing} | {path.name: path.read_bytes() for path in paths}


def flags_of(weights):
    try:
        return "\n".join(weights.megatron_args())
    except reloom.Error:
        return "refused"


def opened(path, config=None):
    """What `inspect` tells."""
    try:
        weights = reloom.open(path, config)
    except reloom.Error:
        return {"unopened": ""}
    facts = text(weights.describe()).replace(str(path), "PATH").replace(str(config), "CONFIG")
    return {
        "inspect": facts,
        "config": text(weights.config),
        "args": flags_of(weights),
        "fingerprint": text(weights.fingerprint(threads=1)),
    }


def recipe_of(weights, scratch, to, keywords):
    """Without the source's path and its files' times."""
    weights.save(scratch / "half", to, part=(0, 2), fsync=False, threads=1, **keywords)
    (work,) = scratch.glob(".reloom-partial-*")
    (path,) = work.rglob("recipe.json")
    written = path.read_text()
    shutil.rmtree(work)
    recipe = json.loads(written)
    for _, _, *times in recipe["files"]:
        for time in times:
            written = written.replace(f" {time}", " TIME")
    return written.replace(recipe["settings"]["the source"], "PATH")


def saved(weights, scratch, to, keywords):
    """Yields a suffix for the case's name, and its things."""
    out = scratch / "out"
    shutil.rmtree(out, ignore_errors=True)
    try:
        report = weights.save(out, to, fsync=False, threads=1, **keywords)
    except reloom.Error:
        yield "", REFUSED
        return
    things = files_of(out) | {"recipe": recipe_of(weights, scratch, to, keywords)}
    if to in MEGATRON:
        things |= {"flags": "\n".join(report.megatron_args), "notes": str(len(report.notes))}
    yield "", things
    yield " opened", opened(out)
    if to == "megatron-bridge":
        shutil.rmtree(next(out.glob("*/hf")))
        yield " bare", opened(out)


def streamed(weights, layout, keywords):
    try:
        tensors = list(weights.tensors(layout, framework="numpy", threads=1, **keywords))
    except reloom.Error:
        return REFUSED
    return {
        "names": "".join(f"{name} {array.dtype} {array.shape}\n" for name, array in tensors),
        "bytes": "".join(f"{name} {digest(array.tobytes())}\n" for name, array in tensors),
    }


def cases_of(weights, scratch, saves, streams, prefix=""):
    for to, keywords in saves:
        for suffix, things in saved(weights, scratch, to, keywords):
            yield f"{prefix}to {label(to, keywords)}{suffix}", things
    for layout, keywords in streams:
        yield f"{prefix}tensors {label(layout, keywords)}", streamed(weights, layout, keywords)


def observe(model, command, scratch):
    """For each case, each thing's text or bytes."""
    source, config, cases = scratch / "source", None, {}
    if model in SAVED_BY_PEERS:
        source = FIXTURES / model
        config = source.parent / "hf" if source.name == "megatron" else None
        cases["alone"] = opened(source)
    else:
        asked = model
        if model in VARIANTS:
            family = model.partition(".")[0]
            asked = scratch / "config.json"
            asked.write_text(text({"model_type": family} | SIZES | BASES[family] | VARIANTS[model]))
        sample = [command, "sample", source, "--model", asked, "--no-fsync", "--quiet"]
        subprocess.run(sample, check=True, stdout=subprocess.DEVNULL)
        cases["sample"] = files_of(source)
    cases["source"] = opened(source, config)
    weights = reloom.open(source, config)
    cases |= cases_of(weights, scratch, SAVES, STREAMS)
    if model in PRESETS:
        cases |= cases_of(weights, scratch, MORE_SAVES, MORE_STREAMS)
    if cases.get("to hf,quant:fp8-block", REFUSED) != REFUSED:
        weights.save(scratch / "fp8", "hf", quant="fp8-block", fsync=False)
        cases |= cases_of(reloom.open(scratch / "fp8"), scratch, FP8_SAVES, FP8_STREAMS, "fp8 ")
    return cases


def entries(things):
    return [f"{name}={digest(value)}" if value else name for name, value in things.items()]


def recorded(model):
    """For each case, its entries. The file has a heading for each model."""
    section = RECORD.read_text().split(f"[{model}]\n")[1].split("\n[")[0]
    lines = (line.split(": ") for line in section.splitlines() if line)
    return {case: words.split() for case, words in lines}


@pytest.mark.parametrize("model", MODELS)
def test_nothing_has_moved(model, command, tmp_path):
    now = {case: entries(things) for case, things in observe(model, command, tmp_path).items()}
    before = recorded(model)
    for cases in (now, before) if model in MIXTRALS else ():
        for case in (case for case in cases if case.startswith("to automodel")):
            cases[case] = [e for e in cases[case] if not e.startswith(RENAMED_FOR_AUTOMODEL)]
    # The record is from when only GPT-OSS had MXFP4.
    for case in [case for case in before if "quant:mxfp4" in case]:
        if before[case] == entries(REFUSED) != now[case]:
            del before[case], now[case]
            now.pop(f"{case} opened", None)
    moved = [
        f"{case}: was {sorted(was - found)}, is {sorted(found - was)}"
        for case in before | now
        if (was := set(before.get(case, ()))) != (found := set(now.get(case, ())))
    ]
    assert not moved, "\n".join(moved)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    action = parser.add_mutually_exclusive_group(required=True)
    action.add_argument("--record", action="store_true")
    action.add_argument("--dump", nargs="+", metavar=("FOLDER", "MODEL"))
    dump = parser.parse_args().dump
    sections = []
    for model in (dump and dump[1:]) or MODELS:
        with tempfile.TemporaryDirectory() as scratch:
            cases = observe(model, os.environ["RELOOM_COMMAND"], Path(scratch).resolve())
        lines = (f"{case}: {' '.join(entries(things))}\n" for case, things in cases.items())
        sections.append(f"[{model}]\n{''.join(lines)}")
        for case, things in cases.items() if dump else ():
            folder = Path(dump[0], model, case)
            folder.mkdir(parents=True, exist_ok=True)
            for name, value in things.items():
                (folder / name).write_bytes(value.encode() if isinstance(value, str) else value)
    if not dump:
        RECORD.write_text("\n".join(sections))


if __name__ == "__main__":
    main()
