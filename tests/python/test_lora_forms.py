"""Adapters that are more than a plain LoRA, or are stored otherwise, judged by PEFT."""

import random
import shutil

import peft
import pytest
import torch
import torch.distributed.checkpoint
from safetensors.torch import load_file, save_file

import reloom
from judges import any_model
from judges.hf_models import LARGE_FAMILIES, MODELS, load_model, random_model
from judges.lora import TOLERANCE, assert_merges_to, edit, edit_tensors, linear_layers, train
from judges.marks import slow
from judges.tensors import assert_same_bits, read_config, read_tensors

pytestmark = pytest.mark.filterwarnings("ignore:::peft")

WEIGHTS = "adapter_model.safetensors"
EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
PROMPT = torch.arange(1, 41).view(2, 20)
EITHER = pytest.mark.parametrize("carry", [False, True], ids=["known", "carried"])


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    home = tmp_path_factory.mktemp("bases")

    def folder(name):
        if (home / name).exists():
            return home / name
        if settings := (MODELS | LARGE_FAMILIES).get(name):
            random_model(settings | {"num_hidden_layers": 2}).save_pretrained(home / name)
        else:
            any_model.build(name, home / name)
        return home / name

    return folder


@torch.no_grad()
def assert_computes_as(adapted, source, adapter, carry=False):
    """Gives the config of the merged model."""
    out = adapter.with_name("merged")
    reloom.convert(source, out, "hf", lora=adapter, dtype="f32", carry=carry, overwrite=True)
    prompt = PROMPT.clone()
    prompt[:, -3:] = adapted.get_input_embeddings().weight.shape[0] - torch.tensor([1, 2, 3])
    expected = adapted(prompt).logits
    torch.testing.assert_close(load_model(out)(prompt).logits, expected, rtol=1e-4, atol=1e-4)
    return read_config(out)


def merged_tensors(source, adapter, **options):
    return dict(reloom.open(source, lora=adapter, **options).tensors("hf", dtype="f32"))


def write_adapter(folder, tensors, **settings):
    folder.mkdir(parents=True)
    save_file({f"base_model.model.{name}": x for name, x in tensors.items()}, folder / WEIGHTS)
    edit(folder, **{"peft_type": "LORA", "r": 3, "lora_alpha": 5} | settings)


DORA = {
    "linear": ("llama-biased-tied", "all-linear"),
    "ends": ("llama", ["embed_tokens", "lm_head"]),
    "latent": ("deepseek-v3", ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj"]),
    "grouped-rows": ("qwen3_next", ["in_proj_qkvz", "in_proj_ba", "q_proj"]),
    "conv1d": ("gpt2", ["c_attn", "c_proj", "wpe"]),
    "convolution": ("gemma3", ["patch_embedding", "fc1"]),
}


@pytest.mark.parametrize("case", DORA)
def test_dora_equals_pefts_merge(case, base, tmp_path):
    name, modules = DORA[case]
    source, adapter = base(name), tmp_path / "adapter"
    model = any_model.load(source)
    expected = train(model, adapter, target_modules=modules, use_dora=True).merge_and_unload()
    for carry in [False, True]:
        out = tmp_path / f"carried-{carry}"
        reloom.convert(source, out, "hf", lora=adapter, dtype="f32", carry=carry)
        found = any_model.load(out).state_dict()
        torch.testing.assert_close(found, expected.state_dict(), rtol=1e-5, atol=TOLERANCE)


@pytest.mark.parametrize("tying", [False, True])
def test_dora_parts_a_tied_embedding_from_its_head(tying, base, tmp_path):
    source, adapter = base("qwen3-tied"), tmp_path / "adapter"
    settings = {"target_modules": ["embed_tokens"], "ensure_weight_tying": tying}
    adapted = train(load_model(source), adapter, use_dora=True, **settings)
    assert not assert_computes_as(adapted, source, adapter)["tie_word_embeddings"]


def test_doras_bytes_depend_on_neither_layout_nor_threads(base, tmp_path):
    source, adapter = base("llama"), tmp_path / "adapter"
    modules = ["embed_tokens", "k_proj", "o_proj", "up_proj"]
    train(load_model(source), adapter, target_modules=modules, use_dora=True)
    expected = merged_tensors(source, adapter)
    reloom.convert(source, tmp_path / "megatron", "megatron")
    assert_same_bits(merged_tensors(tmp_path / "megatron", adapter), expected)
    reloom.convert(source, tmp_path / "out", "megatron", lora=adapter, dtype="f32", threads=3)
    assert_same_bits(dict(reloom.open(tmp_path / "out").tensors("hf")), expected)


@pytest.mark.parametrize("module", ["lm_head", *slow("embed_tokens")])
def test_what_survives_of_magnitudes_alone(module, tmp_path):
    """The matrix is large enough to be sampled, and to be read in several slabs."""
    source, adapter = tmp_path / "base", tmp_path / "adapter"
    random_model(MODELS["llama"] | {"num_hidden_layers": 1, "vocab_size": 40000}).save_pretrained(
        source
    )
    config = peft.LoraConfig(r=1, target_modules=[module], use_dora=True)
    adapted = peft.get_peft_model(load_model(source), config)
    for name, parameter in adapted.named_parameters():
        if "magnitude" in name:
            parameter.data *= 1.0025
    adapted.save_pretrained(adapter, save_embedding_layers=False)
    (name,) = (name for name in read_tensors(source) if module in name)
    before, after = (
        read_tensors(source)[name].float(),
        adapted.merge_and_unload().state_dict()[name],
    )
    torch.testing.assert_close(merged_tensors(source, adapter)[name], after, rtol=1e-5, atol=0)
    update = after - before
    share = ((after.bfloat16() - before) * update).sum() / update.square().sum()
    with pytest.raises(reloom.Error, match="only about") as error:
        reloom.convert(source, tmp_path / "out", "hf", lora=adapter)
    assert abs(int(str(error.value).split("about ")[1].split("%")[0]) - 100 * share) < 3


def test_magnitudes_and_the_config_must_agree(base, tmp_path):
    train(load_model(base("llama")), tmp_path, target_modules=["q_proj"], use_dora=True)
    edit(tmp_path, use_dora=False)
    with pytest.raises(reloom.Error, match="use_dora is off"):
        reloom.open(base("llama"), lora=tmp_path)
    edit(tmp_path, use_dora=True)
    edit_tensors(tmp_path, lambda t: t.pop(max(t)))
    with pytest.raises(reloom.Error, match=r"missing tensor .*lora_magnitude_vector"):
        reloom.open(base("llama"), lora=tmp_path)


def lora(**settings):
    return peft.LoraConfig(**{"r": 3, "lora_alpha": 5, "target_modules": ["q_proj"]} | settings)


def tokens(indices):
    return lora(trainable_token_indices=indices)


SAVED = ["embed_tokens", "lm_head"]
NEW = [106, 104, 105, 7]
# The model, its size in training, the adapter, and whether the output is tied.
TOKENS = {
    "rows": ("llama", 104, tokens([9, 3, 103]), False),
    "rows-tied": ("qwen3-tied", 104, tokens([9, 3, 103]), True),
    "rows-of-each": ("llama", 104, tokens({"embed_tokens": [5, 2], "lm_head": [7]}), False),
    "rows-of-each-tied": ("qwen3-tied", 104, tokens({"embed_tokens": [5], "lm_head": [7]}), False),
    "rows-alike-tied": ("qwen3-tied", 104, tokens({"embed_tokens": [5], "lm_head": [5]}), True),
    "rows-of-the-head": ("qwen3-tied", 104, tokens({"lm_head": [7]}), False),
    "rows-alone": ("llama", 104, peft.TrainableTokensConfig(token_indices=[8, 1]), False),
    "rows-alone-tied": ("qwen3-tied", 104, peft.TrainableTokensConfig(token_indices=[8, 1]), True),
    "more": ("llama", 107, lora(modules_to_save=SAVED), False),
    "more-untrained": ("qwen3-tied", 107, lora(), True),
    "more-parted": ("qwen3-tied", 107, lora(modules_to_save=["embed_tokens"]), False),
    "more-adapted": ("llama", 107, lora(target_modules=SAVED), False),
    "more-rows": ("qwen3-tied", 107, tokens(NEW), True),
    "more-rows-alone": ("qwen3-tied", 107, peft.TrainableTokensConfig(token_indices=NEW), True),
    "fewer": ("llama", 99, lora(modules_to_save=["lm_head"]), False),
}


@pytest.mark.parametrize("case", TOKENS)
def test_trained_and_added_tokens(case, base, tmp_path):
    name, size, config, tied = TOKENS[case]
    model = load_model(base(name))
    model.resize_token_embeddings(size, mean_resizing=False)
    adapted = train(model, tmp_path / "adapter", config)
    for carry in [False, True]:
        merged = assert_computes_as(adapted, base(name), tmp_path / "adapter", carry)
        assert (merged["vocab_size"], merged["tie_word_embeddings"]) == (size, tied)


@EITHER
def test_new_rows_must_all_come_from_the_adapter(carry, base, tmp_path):
    for name in ["qwen3-tied", "llama"]:
        model, adapter = load_model(base(name)), tmp_path / name
        model.resize_token_embeddings(107, mean_resizing=False)
        adapted = train(model, adapter, tokens(NEW))
        adapted.save_pretrained(adapter, save_embedding_layers=False)
    with pytest.raises(reloom.Error, match=r"new rows of (lm_)?head.*save_embedding_layers"):
        reloom.open(base("llama"), lora=adapter, carry=carry)
    model = load_model(base("qwen3-tied"))
    model.resize_token_embeddings(107, mean_resizing=False)
    adapted = peft.PeftModel.from_pretrained(model, tmp_path / "qwen3-tied")
    assert_computes_as(adapted, base("qwen3-tied"), tmp_path / "qwen3-tied", carry)


def test_a_small_head_does_not_shrink_the_embedding(base, tmp_path):
    train(load_model(base("llama")), tmp_path, lora(modules_to_save=["lm_head"]))
    edit_tensors(tmp_path, lambda t: t.update({min(t): t[min(t)][:2]}))
    with pytest.raises(reloom.Error, match=r"lm_head.weight has shape \[2, 64\]"):
        reloom.open(base("llama"), lora=tmp_path)


def test_new_rows_do_not_hide_an_update_that_is_rounded_away(base, tmp_path):
    model = load_model(base("llama"))
    model.resize_token_embeddings(200, mean_resizing=False)
    train(model, tmp_path / "adapter", lora(lora_alpha=1e-4))
    with pytest.raises(reloom.Error, match="survives"):
        reloom.convert(base("llama"), tmp_path / "out", "hf", lora=tmp_path / "adapter")


def test_added_tokens_on_a_padded_megatron_base(base, tmp_path):
    model, adapter = load_model(base("qwen3-tied")), tmp_path / "adapter"
    model.resize_token_embeddings(107, mean_resizing=False)
    adapted = train(model, adapter, tokens(NEW))
    reloom.convert(base("qwen3-tied"), tmp_path / "megatron", "megatron")
    assert_computes_as(adapted, tmp_path / "megatron", adapter)


@pytest.fixture(scope="module")
def state(base, tmp_path_factory):
    """An adapter's folder, the state dict of its PeftModel, and the weights that they merge to."""
    folder = tmp_path_factory.mktemp("state")
    settings = {"modules_to_save": ["norm"], "trainable_token_indices": [4, 2], "use_dora": True}
    config = lora(target_modules=["q_proj", "down_proj"], **settings)
    adapted = train(load_model(base("qwen2")), folder, config)
    whole = {name: tensor.clone() for name, tensor in adapted.state_dict().items()}
    return folder, whole, adapted.merge_and_unload()


def with_tensors(folder, copy, tensors):
    shutil.copytree(folder, copy, ignore=shutil.ignore_patterns(WEIGHTS))
    save_file(tensors, copy / WEIGHTS)
    return copy


@pytest.mark.parametrize("seed", range(12))
def test_names_as_a_state_dict_has_them(seed, base, state, tmp_path):
    folder, whole, merged = state
    choose = random.Random(seed).choice
    root = ["base_model.model.", "", "model.", "base_model.model.base_model.model."][seed % 4]
    root = (
        choose(["", "module.", "_orig_mod.", "module._orig_mod.", "_fsdp_wrapped_module."]) + root
    )
    inner = choose(["", "_checkpoint_wrapped_module.", "_fsdp_wrapped_module._orig_mod."])
    adapter, frozen = choose(["default", "policy", "v1"]), choose([False, True])
    tensors = {
        root
        + name.removeprefix("base_model.model.")
        .replace(".default", f".{adapter}")
        .replace(".1.", f".1.{inner}"): tensor
        for name, tensor in whole.items()
        if frozen or ".default" in name
    }
    copy = with_tensors(folder, tmp_path / "copy", tensors)
    found = merged_tensors(base("qwen2"), copy, carry=seed % 3 == 0)
    torch.testing.assert_close(found, merged.state_dict(), rtol=0, atol=TOLERANCE)


@pytest.mark.parametrize("root", ["", "model.model."])
def test_an_adapter_of_the_model_under_another_root(root, base, state, tmp_path):
    folder, _, merged = state
    tensors = load_file(folder / WEIGHTS)
    moved = {name.replace(".model.model.", f".model.{root}"): x for name, x in tensors.items()}
    assert_merges_to(merged, base("qwen2"), with_tensors(folder, tmp_path / "copy", moved))


@pytest.mark.parametrize(
    ("rename", "message"),
    [
        (lambda name: f"module.{name}", "twice"),
        (lambda name: name.replace(".default", ""), "twice"),
        (lambda name: name.replace(".default", ".ref"), "several adapters, 'default', 'ref'"),
    ],
)
def test_two_tensors_of_one_name(rename, message, base, state, tmp_path):
    folder, whole, _ = state
    name = next(name for name in whole if "lora_B" in name)
    copy = with_tensors(folder, tmp_path / "copy", whole | {rename(name): whole[name] + 1})
    with pytest.raises(reloom.Error, match=message):
        reloom.open(base("qwen2"), lora=copy)


def test_a_bin_file_with_strides_and_with_damage(base, state, tmp_path):
    folder, _, merged = state
    copy = shutil.copytree(folder, tmp_path / "copy", ignore=shutil.ignore_patterns(WEIGHTS))
    file, tensors = copy / "adapter_model.bin", load_file(folder / WEIGHTS)
    torch.save({name: x.t().contiguous().t() for name, x in tensors.items()}, file)
    assert_merges_to(merged, base("qwen2"), copy)
    for kind in ["lora_B", "norm"]:
        torch.save({name: x.clone() for name, x in tensors.items()}, file)
        values = next(x for name, x in tensors.items() if kind in name).numpy().tobytes()
        file.write_bytes(file.read_bytes().replace(values, bytes(len(values))))
        with pytest.raises(reloom.Error, match="damaged"):
            reloom.convert(base("qwen2"), tmp_path / "out", "hf", lora=copy, dtype="f32")


def test_verls_adapter_from_any_folder_of_its_run(base, state, tmp_path):
    folder, _, merged = state
    actor = tmp_path / "global_step_10/actor"
    for step in ["global_step_9", "global_step_10"]:
        shutil.copytree(folder, tmp_path / step / "actor/lora_adapter")
        edit(tmp_path / step / "actor/lora_adapter", lora_alpha=0)
    edit(actor, "lora_train_meta.json", r=3, lora_alpha=5, task_type="CAUSAL_LM")
    (tmp_path / "latest_checkpointed_iteration.txt").write_text("10")
    for given in [actor / "lora_adapter", actor, actor.parent, tmp_path]:
        assert_merges_to(merged, base("qwen2"), given)
    with pytest.raises(reloom.Error, match=r"alpha of .* is 0"):
        reloom.open(base("qwen2"), lora=tmp_path / "global_step_9")


def test_a_trainers_latest_step_whose_values_are_in_its_fsdp_state(base, state, tmp_path):
    folder, whole, merged = state
    edit(shutil.copytree(folder, tmp_path / "checkpoint-9"), lora_alpha=1)
    placeholders = {name: torch.ones(0) for name in load_file(folder / WEIGHTS)}
    step = with_tensors(folder, tmp_path / "checkpoint-10", placeholders)
    with pytest.raises(reloom.Error, match="no values"):
        reloom.open(base("qwen2"), lora=tmp_path)
    torch.distributed.checkpoint.save(
        {"model": whole}, checkpoint_id=step / "pytorch_model_fsdp_0", no_dist=True
    )
    assert_merges_to(merged, base("qwen2"), tmp_path)


@pytest.mark.parametrize("dora", [False, True])
@pytest.mark.parametrize("name", ["gpt-oss", "gpt-oss-square", "gpt-oss-half"])
def test_unsloths_lists_of_experts(name, dora, base, tmp_path):
    """Each is a linear layer, whose weight is that expert's matrix transposed."""
    expected = {key: x.float() for key, x in read_tensors(base(name)).items()}
    fused = [key for key in expected if key.endswith("_proj")]
    listed = {f"{key}s.{n}.weight": x.T for key in fused for n, x in enumerate(expected[key])}
    modules = r".*experts\.(gate_up|down)_projs\.\d+"
    merged = train(linear_layers(listed), tmp_path, target_modules=modules, use_dora=dora)
    merged = merged.merge_and_unload().state_dict()
    for key in fused:
        expected[key] = torch.stack([merged[f"{key}s.{n}.weight"].T for n in range(4)])
    for carry in [False] if dora else [False, True]:
        found = merged_tensors(base(name), tmp_path, carry=carry)
        torch.testing.assert_close(found, expected, rtol=1e-5, atol=TOLERANCE)
    edit_tensors(tmp_path, lambda t: [t.pop(key) for key in list(t) if "down_projs.2" in key])
    for carry in [False] if dora else [False, True]:
        with pytest.raises(reloom.Error, match=r"down_projs.2.*incomplete"):
            reloom.open(base(name), lora=tmp_path, carry=carry)


GROUPED = {"lora_B_layout": "grouped_by_expert"}
UNSLOTH = {"unsloth_fixed": True}
ONLY_DOWN = {"parameters": {"down_proj": GROUPED, "gate_up_proj": {"lora_B_layout": "rank_major"}}}


@pytest.mark.parametrize(
    ("name", "marks", "grouped"),
    [
        ("gpt-oss-square", GROUPED, ["experts.lora_B", "base_layer.lora_B"]),
        ("qwen3-moe", {"auto_mapping": UNSLOTH}, ["experts.lora_B", "base_layer.lora_B"]),
        ("qwen3-moe", {"auto_mapping": UNSLOTH | {"lora_B_layout": "rank_major"}}, []),
        ("olmoe", {"auto_mapping": UNSLOTH}, []),
        ("qwen3-moe-square", {"unsloth_fused_expert_lora": ONLY_DOWN}, ["experts.lora_B"]),
    ],
)
def test_unsloths_order_of_fused_experts(name, marks, grouped, base, tmp_path, tmp_path_factory):
    config = lora(target_parameters=EXPERTS)
    merged = train(load_model(base(name)), tmp_path, config).merge_and_unload()

    def regroup(tensors):
        for key in (key for key in tensors if any(ending in key for ending in grouped)):
            tensors[key] = tensors[key].unflatten(1, (3, -1)).transpose(1, 2).flatten(1)

    edit_tensors(tmp_path, regroup)
    edit(tmp_path, **marks)
    assert_merges_to(merged, base(name), tmp_path)
    for carry in [False, True]:
        out = tmp_path_factory.mktemp("converted") / "out"
        reloom.convert(tmp_path, out, "peft", config=base(name), carry=carry, fsync=False)
        assert_merges_to(merged, base(name), out)
    assert_same_bits(
        merged_tensors(base(name), tmp_path, carry=True), merged_tensors(base(name), tmp_path)
    )


@pytest.mark.parametrize("name", ["qwen3-moe-square", "gpt-oss-square", "mixtral", "deepseek-v3"])
@torch.no_grad()
def test_tinkers_stacks(name, base, tmp_path):
    """Each matrix gains B @ A. The experts may share the factor beside the hidden state."""
    model, tensors = load_model(base(name)), {}
    generator = torch.Generator().manual_seed(0)

    def adapt(module, weight, shared=""):
        *experts, rows, columns = weight.shape
        a = torch.randn(*([1] if shared == "A" else experts), 3, columns, generator=generator) / 8
        b = torch.randn(*([1] if shared == "B" else experts), rows, 3, generator=generator) / 8
        weight += b @ a * (5 / 3)
        tensors.update({f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b})

    is_oss = name.startswith("gpt-oss")
    adapt("model.unembed_tokens", model.lm_head.weight)
    for path, module in model.named_modules():
        if path.endswith("o_proj"):
            adapt(path.replace("self_attn", "attn") if is_oss else path, module.weight)
        elif path.endswith(".experts"):
            both, down = module.gate_up_proj, module.down_proj
            gate, up = (both.mT[:, ::2], both.mT[:, 1::2]) if is_oss else both.chunk(2, dim=1)
            adapt(f"{path}.w1", gate, "A")
            adapt(f"{path}.w3", up)
            adapt(f"{path}.w2", down.mT if is_oss else down, "B")
    adapter = tmp_path / "adapter"
    write_adapter(adapter, tensors, target_modules="all-linear")
    assert_merges_to(model, base(name), adapter)
    if not is_oss:
        assert_same_bits(
            merged_tensors(base(name), adapter, carry=True), merged_tensors(base(name), adapter)
        )
    edit_tensors(adapter, lambda t: [t.pop(key) for key in list(t) if "1.mlp.experts.w3" in key])
    for carry in [False] if is_oss else [False, True]:
        with pytest.raises(reloom.Error, match="incomplete"):
            reloom.open(base(name), lora=adapter, carry=carry)
