"""Real vLLM loads converted adapters, and gives the log-probabilities of the trained model."""

import re

import pytest
import torch
import vllm_server

import reloom
import reloom.sync
from judges import families, family_models
from judges.adapters import TOWERS, everything, train_experts_apart
from judges.lora import train
from judges.tensors import read_config
from test_families import TOLERANCES, fitted, needs_bf16

pytestmark = pytest.mark.filterwarnings("ignore:::peft")

# vLLM 0.32 has no LoRA for these.
LATER = {"kimi_k25", "mimo_v2_flash"}
CASES = [c for c in families.first_cases(unless="not_in_vllm") if c.model_type not in LATER]
WITH_ENDS = {"llama", "qwen3", "qwen3_moe", "mixtral", "granitemoe", "qwen3_5_text", "qwen3_5"}
WITH_ROUTERS = {"gpt_oss", "mixtral", "minimax_m2", "glm4_moe", "glm4_moe_lite"}


def trained_adapters(built, home):
    """Each adapter's folder, and the model that it was saved from."""
    kind = built.case.model_type
    model = family_models.load(built.saved)
    routers = "" if kind in WITH_ROUTERS else r"|\.(gate|router)$"
    settings = everything(
        model, skip=f"{TOWERS}|shared_expert_gate|kv_b_proj|per_layer_model{routers}"
    )
    if kind.startswith("gemma4"):  # 0.32 takes its experts in another form than later releases.
        settings |= {"target_parameters": [], "alpha_pattern": {}}
        names = settings["target_modules"]
        # Keys that are the values too are refused.
        names[:] = [name for name in names if name.replace("k_proj", "v_proj") in names]
        settings["rank_pattern"] = {}
    if kind in WITH_ENDS and not model.config.tie_word_embeddings:
        settings["target_modules"] += ["embed_tokens", "lm_head"]
    yield home / "whole", train(model, home / "whole", use_rslora=True, **settings)
    if any(name.endswith("down_proj") for name in settings["target_parameters"]):
        model = family_models.load(built.saved)
        yield home / "apart", train_experts_apart(model, home / "apart", shares=True)
        model, only_down = family_models.load(built.saved), ["experts.down_proj"]
        yield (
            home / "down",
            train(model, home / "down", target_modules=[], target_parameters=only_down),
        )


@pytest.mark.parametrize("case", CASES, ids=str)
def test_it_is_served(case, tmp_path):
    built = family_models.build(fitted(case, 0), tmp_path)
    reloom.convert(built.folder, tmp_path / "base", "hf", fsync=False)
    config = read_config(tmp_path / "base")
    dtype = "bfloat16" if needs_bf16(config) else "float32"
    flags = [f"--dtype={dtype}", "--enable-lora", "--max-lora-rank=8", "--max-logprobs=-1"]
    flags += ['--compilation-config={"custom_ops": ["all", "-rotary_embedding"]}']
    flags += ["--language-model-only"] * ("text_config" in config)
    ends = [3, 10, 17, 24]
    prompts = [ids[:end] for ids in built.input_ids.tolist() for end in ends]

    with vllm_server.serve(tmp_path / "base", tmp_path, flags) as server:

        def error(name, model):
            """The mean over every token of the vocabulary, after each prompt."""
            logits = family_models.logits_of(model, built.input_ids)[:, [end - 1 for end in ends]]
            expected = logits.flatten(0, 1).log_softmax(-1)
            request = {"model": name, "prompt": prompts, "max_tokens": 1, "temperature": 0}
            request |= {"logprobs": logits.shape[-1], "return_tokens_as_token_ids": True}
            found = torch.full_like(expected, torch.nan)
            for choice in server.post("/v1/completions", request)["choices"]:
                for token, value in choice["logprobs"]["top_logprobs"][0].items():
                    found[choice["index"], int(re.sub(r"\D", "", token))] = value
            return (found - expected).abs().mean().item()

        for adapter, model in trained_adapters(built, tmp_path):
            out = tmp_path / f"{adapter.name}-vllm"
            reloom.convert(adapter, out, "vllm", config=tmp_path / "base", fsync=False)
            assert reloom.verify(adapter, out, config=tmp_path / "base")
            server.post("/v1/load_lora_adapter", {"lora_name": out.name, "lora_path": str(out)})
            adapted, without = error(out.name, model), error(str(tmp_path / "base"), model)
            print(f"{case} {adapter.name}: {adapted:.2g}, and without it {without:.2g}")
            assert adapted < min(TOLERANCES[dtype], without / 4)


def test_a_server_for_adapters_takes_new_experts(tmp_path):
    """vLLM's loader wants other names for them there, and drops the usual ones."""
    [case] = [case for case in CASES if case.model_type == "mixtral"]
    old, new = (family_models.build(fitted(case, n), tmp_path / str(n)) for n in (0, 1))
    reloom.convert(old.folder, tmp_path / "base", "hf", fsync=False)
    flags = ["--dtype=float32", "--enable-lora", "--max-lora-rank=8"]
    with (
        vllm_server.serve(tmp_path / "base", tmp_path, flags) as server,
        reloom.sync.VLLM(server.url, api_key=vllm_server.API_KEY) as engine,
    ):
        assert engine.update(reloom.open(new.folder)).proved.keys() == {"held"}
        engine.check(new.logits, input_ids=new.input_ids, tolerance=TOLERANCES["float32"])
        engine.update_from_disk(tmp_path / "base")
        engine.check(old.logits, input_ids=old.input_ids, tolerance=TOLERANCES["float32"])
