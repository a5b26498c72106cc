"""Megatron's per-rank tensors, in memory and in legacy files, and the engines' layouts."""

import argparse
import json
import math
import random
import re

import pytest
import torch
from safetensors.torch import load_file

import reloom
from judges import folders
from judges.hf_models import MODELS, random_model
from judges.tensors import assert_same_bits, read_tensors
from reloom import MegatronParallel

GPT_OSS, QWEN = "megatron/gptoss_tp2_pp2_ep2", "megatron/qwen3moe_tp2_pp2_ep2"


def load_ranks(folder):
    sizes = json.loads((folder / "layout.json").read_text())
    parallel = MegatronParallel(**{name: sizes[name] for name in ("tp", "pp", "ep", "etp")})
    return [load_file(file) for file in sorted(folder.glob("rank*.safetensors"))], parallel


@pytest.mark.parametrize("names", ["ranks", "ranks_te"])
@pytest.mark.parametrize("fixture", [GPT_OSS, QWEN])
def test_real_ranks_give_the_hugging_face_tensors(fixtures, tmp_path, fixture, names):
    ranks, parallel = load_ranks(fixtures / fixture / names)
    twin = fixtures / fixture / "hf"
    weights = reloom.from_megatron_ranks(ranks, twin, parallel)
    for layout in ("hf", "sglang", "vllm"):
        assert_same_bits(dict(weights.tensors(layout)), twin)
    weights.save(tmp_path / "out", to="hf")
    assert_same_bits(tmp_path / "out", twin)


def expert_of(hf, prefix, number):
    """A dense MLP's names, as [out, in]."""
    if prefix + "gate_up_proj" not in hf:
        start = f"{prefix}{number}."
        return {name.removeprefix(start): t for name, t in hf.items() if name.startswith(start)}
    weight, bias = hf[prefix + "gate_up_proj"][number].T, hf[prefix + "gate_up_proj_bias"][number]
    return {
        "gate_proj.weight": weight[0::2],
        "up_proj.weight": weight[1::2],
        "gate_proj.bias": bias[0::2],
        "up_proj.bias": bias[1::2],
        "down_proj.weight": hf[prefix + "down_proj"][number].T,
        "down_proj.bias": hf[prefix + "down_proj_bias"][number],
    }


def split_mlp(mlp, rank, count):
    local = {"linear_fc2.weight": mlp["down_proj.weight"].chunk(count, 1)[rank]}
    for kind in ("weight", "bias") if "up_proj.bias" in mlp else ("weight",):
        halves = [mlp[f"{half}_proj.{kind}"].chunk(count)[rank] for half in ("gate", "up")]
        local[f"linear_fc1.{kind}"] = torch.cat(halves)
    if "down_proj.bias" in mlp:
        local["linear_fc2.bias"] = mlp["down_proj.bias"]
    return local


def name_experts(experts, style, hidden):
    if style in ("sequential", "engine"):
        form = "local_experts.{1}.{0}" if style == "sequential" else "{0}{1}"
        return {form.format(n, i): t for i, one in enumerate(experts) for n, t in one.items()}
    stacked = {name: torch.stack([one[name] for one in experts]) for name in experts[0]}
    if style == "stacked":
        return stacked
    return {
        "weight1": stacked["linear_fc1.weight"].transpose(1, 2).reshape(hidden, -1),
        "weight2": stacked["linear_fc2.weight"].transpose(1, 2).reshape(-1, hidden),
    }


def split_layer(hf, config, layer, rank, sizes, style):
    prefix = f"model.layers.{layer}."
    own = {name.removeprefix(prefix): t for name, t in hf.items() if name.startswith(prefix)}
    tp, local = rank % sizes.tp, {}
    for kind in ("weight", "bias"):
        if f"self_attn.q_proj.{kind}" in own:
            parts = (
                own[f"self_attn.{p}_proj.{kind}"].chunk(config.num_key_value_heads) for p in "qkv"
            )
            rows = torch.cat([part for group in zip(*parts, strict=True) for part in group])
            local[f"self_attention.linear_qkv.{kind}"] = rows.chunk(sizes.tp)[tp]
    local["self_attention.linear_proj.weight"] = own["self_attn.o_proj.weight"].chunk(sizes.tp, 1)[
        tp
    ]
    if "self_attn.sinks" in own:
        local["self_attention.core_attention.softmax_offset"] = own["self_attn.sinks"].chunk(
            sizes.tp
        )[tp]
    dense, plain = "mlp.up_proj.weight" in own, style == "sequential"
    whole = {
        "input_layernorm.weight": "input_layernorm.weight"
        if plain
        else "self_attention.linear_qkv.layer_norm_weight",
        "post_attention_layernorm.weight": "mlp.linear_fc1.layer_norm_weight"
        if dense and not plain
        else "pre_mlp_layernorm.weight",
        "self_attn.o_proj.bias": "self_attention.linear_proj.bias",
        "self_attn.q_norm.weight": "self_attention.q_layernorm.weight",
        "self_attn.k_norm.weight": "self_attention.k_layernorm.weight",
        "mlp.gate.weight": "mlp.router.weight",
        "mlp.router.weight": "mlp.router.weight",
        "mlp.router.bias": "mlp.router.bias",
    }
    local |= {ours: own[name] for name, ours in whole.items() if name in own}
    if dense:
        mlp = split_mlp({name.removeprefix("mlp."): t for name, t in own.items()}, tp, sizes.tp)
        return local | {f"mlp.{name}": tensor for name, tensor in mlp.items()}
    numbers = torch.arange(config.num_local_experts).chunk(sizes.ep)[rank // sizes.etp % sizes.ep]
    experts = [
        split_mlp(expert_of(own, "mlp.experts.", int(n)), rank % sizes.etp, sizes.etp)
        for n in numbers
    ]
    named = name_experts(experts, style, config.hidden_size)
    return local | {f"mlp.experts.{name}": tensor for name, tensor in named.items()}


def split(hf, config, sizes, world, style, padding):
    """Each rank's list of state dicts, by the rules in Megatron's source."""
    rows = -(-(config.vocab_size + padding) // sizes.tp) * sizes.tp

    def table(name, rank):
        padded = torch.nn.functional.pad(hf[name], (0, 0, 0, rows - config.vocab_size), value=9)
        return padded.chunk(sizes.tp)[rank % sizes.tp]

    ranks = [[] for _ in range(world)]
    for rank in range(world):
        for stage in range(rank // (world // sizes.pp), len(sizes.stage_layers), sizes.pp):
            state = {"decoder.final_layernorm._extra_state": None}
            if stage == 0:
                state["embedding.word_embeddings.weight"] = table("model.embed_tokens.weight", rank)
            if stage == len(sizes.stage_layers) - 1:
                state["decoder.final_layernorm.weight"] = hf["model.norm.weight"]
                if not config.tie_word_embeddings:
                    state["output_layer.weight"] = table("lm_head.weight", rank)
                elif stage > 0:
                    state["output_layer.weight"] = table("model.embed_tokens.weight", rank)
            for local in range(sizes.stage_layers[stage]):
                layer = sum(sizes.stage_layers[:stage]) + local
                for name, tensor in split_layer(hf, config, layer, rank, sizes, style).items():
                    state[f"decoder.layers.{local}.{name}"] = tensor
            ranks[rank].append({f"module.module.{name}": t for name, t in state.items()})
    return ranks


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """The config and tensors of each model that is asked for."""
    known = {}

    def saved(name):
        if name not in known:
            folder, model = tmp_path_factory.mktemp(name), random_model(MODELS[name])
            model.save_pretrained(folder)
            known[name] = model.config, read_tensors(folder)
        return known[name]

    return saved


@pytest.mark.parametrize("seed", range(60))
def test_any_parallel_shape(saved, seed):
    draw = random.Random(seed)
    name = list(MODELS)[seed % len(MODELS)]
    config, hf = saved(name)
    tp, pp, ep, etp = (
        draw.choice(sizes) for sizes in ([1, 2, 4, 8], [1, 2, 3], [1, 2, 4], [1, 2, 4])
    )
    vpp = draw.choice([1, 2]) if pp > 1 else 1
    stages = draw.choices(range(pp * vpp), k=config.num_hidden_layers)
    counts = [stages.count(stage) for stage in range(pp * vpp)]
    sizes = MegatronParallel(tp=tp, pp=pp, ep=ep, etp=etp, vpp=vpp, stage_layers=counts)
    world = pp * math.lcm(tp, ep * etp) * draw.choice([1, 2])
    style = draw.choice(["sequential", "engine", "stacked", *["grouped"] * name.startswith("qwen")])
    padding = draw.choice([0, 5, 200])
    ranks = split(hf, config, sizes, world, style, padding)
    stated = config.to_dict() | {"padded_vocab_size": -(-(config.vocab_size + padding) // tp) * tp}
    assert_same_bits(dict(reloom.from_megatron_ranks(ranks, stated, sizes).tensors()), hf)


@pytest.mark.parametrize(
    ("sizes", "counts"),
    [
        ({"pp": 2, "vpp": 2}, [1, 1, 1, 1]),
        ({"pp": 2, "first_stage_layers": 1}, [1, 3]),
        ({"pp": 3, "last_stage_layers": 2}, [1, 1, 2]),
        ({"pp": 3, "embedding_is_a_layer": True, "loss_is_a_layer": True}, [1, 2, 1]),
        ({"pp": 5, "embedding_is_a_layer": True}, [0, 1, 1, 1, 1]),
    ],
)
def test_pipeline_rules(saved, sizes, counts):
    config, hf = saved("qwen3-moe-mixed")
    counted = MegatronParallel(pp=sizes["pp"], etp=1, stage_layers=counts)
    ranks = split(hf, config, counted, sizes["pp"], "engine", padding=0)
    weights = reloom.from_megatron_ranks(ranks, config, MegatronParallel(**sizes))
    assert_same_bits(dict(weights.tensors()), hf)


def test_faulty_ranks_are_named(fixtures):
    def refused(ranks, parallel, message):
        with pytest.raises(reloom.Error, match=re.escape(message)):
            dict(reloom.from_megatron_ranks(ranks, fixtures / QWEN / "hf", parallel).tensors())

    ranks, parallel = load_ranks(fixtures / QWEN / "ranks_te")
    refused(ranks[:-1], parallel, "need a multiple of 8 ranks, but there are 7")
    refused(ranks, MegatronParallel(tp=2, pp=2, ep=2, etp=1), "the parallel sizes imply")
    refused(ranks[::-1], parallel, "rank 0: missing tensor embedding.word_embeddings.weight")
    # Each has the right names and shapes, but is not a copy of its data-parallel twin.
    refused([ranks[1], ranks[0], *ranks[2:]], parallel, "their values differ")
    name = "decoder.layers.1.mlp.router.weight"
    refused(
        [*ranks[:5], {**ranks[5], name: ranks[5][name] + 1}, *ranks[6:]],
        parallel,
        f"{name} (rank 5)",
    )
    ranks[3].pop("decoder.layers.0.mlp.experts.linear_fc2.weight1")
    refused(
        ranks, parallel, "rank 3: missing tensor decoder.layers.0.mlp.experts.linear_fc2.weight1"
    )


@pytest.mark.parametrize(
    ("fixture", "order", "suffix"),
    [
        ("hf/gpt-oss-mxfp4-square/expected", "out-in", "experts.down_proj"),
        (f"{QWEN}/hf", "in-out", "down_proj.weight"),
    ],
)
def test_only_an_engine_that_asks_gets_a_transposed_down_proj(
    fixtures, tmp_path, fixture, order, suffix
):
    weights, hf = reloom.open(fixtures / fixture), read_tensors(fixtures / fixture)
    turned = {name: t.mT if name.endswith(suffix) else t for name, t in hf.items()}
    assert_same_bits(dict(weights.tensors("vllm", down_proj=order)), turned)
    assert_same_bits(dict(weights.tensors("hf")), hf)
    with pytest.raises(reloom.Error, match="saved checkpoints never change"):
        weights.tensors("hf", down_proj=order)
    with pytest.raises(reloom.Error, match="to serve from disk, save as hf"):
        weights.save(tmp_path / "out", to="vllm")


def test_legacy_files_that_megatron_wrote(run, fixtures, tmp_path):
    twin = fixtures / GPT_OSS / "hf"
    run("convert", fixtures / GPT_OSS / "legacy", tmp_path / "out", "--to", "hf", "--config", twin)
    assert_same_bits(tmp_path / "out", twin)


def test_a_legacy_rank_that_is_missing(run, fixtures, tmp_path):
    root = folders.copy(fixtures / GPT_OSS / "legacy", tmp_path / "root")
    (root / "iter_0000007/mp_rank_01_001_001").rename(tmp_path / "gone")
    done = run("inspect", root, "--config", fixtures / GPT_OSS / "hf", code=2)
    assert "no rank holds" in done.stderr


def test_legacy_views_of_one_buffer_with_virtual_stages(run, saved, tmp_path):
    """As under the distributed optimizer. With EP 1, the second number in a name is the stage."""
    config, hf = saved("qwen2")
    config.save_pretrained(tmp_path / "base")
    sizes = MegatronParallel(tp=2, pp=2, etp=2, vpp=2, stage_layers=[1, 1, 1, 1])
    args = argparse.Namespace(
        tensor_model_parallel_size=2,
        pipeline_model_parallel_size=2,
        virtual_pipeline_model_parallel_size=2,
    )
    for rank, chunks in enumerate(split(hf, config, sizes, 4, "engine", padding=0)):
        state = {"args": args, "checkpoint_version": 3.0}
        for number, chunk in enumerate(chunks):
            tensors = {name: tensor for name, tensor in chunk.items() if tensor is not None}
            buffer = torch.cat([tensor.flatten() for tensor in tensors.values()])
            views = buffer.split([tensor.numel() for tensor in tensors.values()])
            state[f"model{number}"] = {
                n: v.view_as(t) for (n, t), v in zip(tensors.items(), views, strict=True)
            }
        file = tmp_path / f"release/mp_rank_{rank % 2:02}_{rank // 2:03}/model_optim_rng.pt"
        file.parent.mkdir(parents=True)
        torch.save(state, file)
    arguments = tmp_path / "release", tmp_path / "out", "--to", "hf", "--config", tmp_path / "base"
    run("convert", *arguments)
    assert_same_bits(tmp_path / "out", hf)

    data = bytearray(file.read_bytes())
    data[data.index(views[-1].view(torch.uint8).numpy().tobytes()) + 1] ^= 1
    file.write_bytes(data)
    assert "CRC" in run("convert", *arguments, "--overwrite", code=2).stderr
