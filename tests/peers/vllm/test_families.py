"""Real vLLM serves each family from Reloom's folder, and updates every kind of tensor."""

import dataclasses
import re

import pytest
import torch
import vllm_server

import reloom
import reloom.sync
from judges import families, family_models
from judges.tensors import read_config, read_tensors

# The smallest sizes that vLLM's CPU kernels have, for the configs with such a key.
KERNEL_SIZES = {
    "head_dim": 32,
    "global_head_dim": 64,
    "v_head_dim": 32,
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "moe_intermediate_size": 96,
}
# vLLM's models of these types have this epsilon built in.
BUILT_IN = {name: {"rms_norm_eps": 1e-5} for name in ("gpt_oss", "olmoe")}
# On the mean error of log-probabilities.
TOLERANCES = {"float32": 2e-5, "bfloat16": 0.05}
# Images need a tokenizer and a processor, so the servers run without these.
TOWERS = re.compile("visual|vision|audio|projector")


def needs_bf16(config):
    """DeltaNet's CPU kernel has no other dtype."""
    return "linear_key_head_dim" in family_models.text_config(config)


def fitted(case, seed):
    config = dict(family_models.text_config(case.config))
    config |= {key: size for key, size in KERNEL_SIZES.items() if key in config}
    config["hidden_size"] = KERNEL_SIZES["head_dim"] * config["num_attention_heads"]
    config |= BUILT_IN.get(case.model_type, {})
    rope = config.get("rope_parameters", {})
    if "mrope_section" in rope:
        pairs = int(config["head_dim"] * rope.get("partial_rotary_factor", 1)) // 2
        config["rope_parameters"] = rope | {"mrope_section": [pairs // 2, pairs // 4, pairs // 4]}
    if "sliding_window_size" in config:  # transformers 5.19 does not read it.
        config["sliding_window"] = config["sliding_window_size"]
    if needs_bf16(config) and "num_experts" in config:  # Or rounding would tip the routers.
        config["num_experts_per_tok"] = config["num_experts"]
    if "text_config" in case.config:
        config = case.config | {"text_config": config}
    return dataclasses.replace(case, config=config, seed=seed)


def kind_of(name):
    return re.sub(r"\.\d+\.", ".N.", name)


@pytest.mark.parametrize("case", families.first_cases(unless="not_in_vllm"), ids=str)
def test_it_is_served_and_updated(case, tmp_path, gloo_for_nccl):
    old, new = (family_models.build(fitted(case, n), tmp_path / str(n)) for n in (0, 1))
    for built, name in ((old, "old"), (new, "new")):
        reloom.convert(built.folder, tmp_path / name, "hf", fsync=False)
    config = read_config(tmp_path / "old")
    dtype = "bfloat16" if needs_bf16(config) else "float32"
    # The kernel for plain RoPE gives wrong values under latent attention, so torch computes that.
    flags = [
        f"--dtype={dtype}",
        '--compilation-config={"custom_ops": ["all", "-rotary_embedding"]}',
    ]
    flags += ["--language-model-only"] * ("text_config" in config)

    options = {"api_key": vllm_server.API_KEY, "bucket_size": "20KB"}

    with (
        vllm_server.serve(tmp_path / "old", tmp_path, flags) as server,
        reloom.sync.VLLM(server.url, **options) as engine,
    ):

        def check(built):
            ids = built.input_ids
            print(case, *engine.check(built.logits, input_ids=ids, tolerance=TOLERANCES[dtype]))

        def answers():
            return torch.tensor(engine._log_probs(server, old.input_ids.tolist()))

        check(old)
        fresh = answers()
        engine.update_from_disk(tmp_path / "new")
        check(new)
        report = engine.update(reloom.open(old.in_memory))
        assert torch.equal(answers(), fresh)
        assert report.route == "direct" and report.proved.keys() <= {"held", "arrived", "unused"}
        assert engine.update(reloom.open(new.in_memory)).whole == {}
        check(new)
        with reloom.sync.VLLM(server.url, route="stock", **options) as stock:
            stock.update(reloom.open(old.in_memory))
        assert torch.equal(answers(), fresh)

        # A tolerance could hide a small tensor, so each kind must show by itself.
        tensors, wanted, before = read_tensors(old.folder), read_tensors(new.folder), fresh
        served = [n for n in tensors if not (family_models.is_mtp(n, config) or TOWERS.search(n))]
        for step, kind in enumerate(sorted(set(map(kind_of, served)))):
            tensors |= {name: wanted[name] for name in served if kind_of(name) == kind}
            folder = family_models.write_folder(tmp_path / f"step-{step}", tensors, config)
            engine.update_from_disk(folder)
            before, previous = answers(), before
            assert not torch.equal(before, previous), f"{kind} changed nothing"
        check(new)
