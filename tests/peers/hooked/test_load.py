"""HookedTransformer from reloom.lens.load, against the same edits made on transformers' model."""

import dataclasses

import pytest
import torch
import transformer_lens
import transformers
from safetensors.torch import save_file

import reloom
import reloom.lens
from judges import folders
from judges.hf_models import TOLERANCE, load_model, make_reference, stored_reference
from judges.tensors import read_config
from judges.tokenizer import save_tokenizer


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, atol=TOLERANCE, rtol=0)


def load(path, **options):
    return reloom.lens.load(path, hooked=True, **{"dtype": torch.float32, **options})


@pytest.fixture(scope="module")
def source(fixtures):
    return fixtures / "hf/gpt-oss-mxfp4"


@pytest.fixture(scope="module")
def reference(source):
    return stored_reference(source, source / "logits.safetensors")


@pytest.fixture(params=["packed", "decoded"])
def model(request, source):
    return load(source, experts=request.param)


@pytest.fixture
def judge(source):
    return load_model(source)


@pytest.mark.parametrize("experts", ["auto", "decoded"])
def test_fixtures_give_their_reference_logits(gpt_oss_fixture, experts):
    weights, reference = gpt_oss_fixture
    model = load(weights, experts=experts)
    assert isinstance(model, transformer_lens.HookedTransformer)
    assert_close(model(reference.input_ids), reference.logits)


@pytest.mark.parametrize("name", ["llama", "qwen2", "qwen3-tied"])
def test_dense_families_give_the_logits_of_transformers(tmp_path, name):
    reference = make_reference(tmp_path, name)
    model = load(tmp_path)
    assert_close(model(reference.input_ids), reference.logits)
    model.process_weights_()
    assert_close(model(reference.input_ids).log_softmax(-1), reference.logits.log_softmax(-1))


def test_experts_stay_packed_by_default_and_slice(source, judge):
    model = reloom.lens.load(source, hooked=True, dtype=torch.float32)
    assert not [name for name in model.state_dict() if "experts" in name and "weight" in name]
    expected = judge.model.layers[1].mlp.experts.gate_up_proj[2, :, 1::2].T
    assert torch.equal(model.blocks[1].mlp.experts[2].W_in.weight[3:9], expected[3:9])


def test_the_cache_holds_the_activations_of_transformers(model, judge, reference):
    _, cache = model.run_with_cache(reference.input_ids)
    seen = {}
    mlp = judge.model.layers[1].mlp
    mlp.register_forward_hook(lambda _, inputs, out: seen.update(x=inputs[0], y=out[0]))
    expected = judge(reference.input_ids, output_hidden_states=True, output_attentions=True)
    for layer in range(model.cfg.n_layers):
        assert_close(cache["resid_pre", layer], expected.hidden_states[layer])
        assert_close(cache["pattern", layer], expected.attentions[layer])
    assert_close(cache["mlp_out", 1], seen["y"])

    tokens = seen["x"].flatten(0, 1)
    scores = tokens @ mlp.router.weight.T + mlp.router.bias
    chosen = scores.topk(model.cfg.experts_per_token).indices
    assert torch.equal(cache["blocks.1.mlp.hook_expert_indices"], chosen)
    expert = int(chosen[0, 0])
    routed = tokens[torch.where(expert == chosen.T)[1]]
    both = routed @ mlp.experts.gate_up_proj[expert] + mlp.experts.gate_up_proj_bias[expert]
    assert_close(cache[f"blocks.1.mlp.experts.{expert}.hook_gate"], both[:, ::2])
    assert_close(cache[f"blocks.1.mlp.experts.{expert}.hook_pre"], both[:, 1::2])


def assert_same_edit(found, judge, reference):
    expected = judge(reference.input_ids).logits
    assert (expected - reference.logits).abs().max() > 100 * TOLERANCE
    assert_close(found, expected)


def test_ablating_an_expert(model, judge, reference):
    hook = ("blocks.0.mlp.experts.1.hook_post", lambda value, hook: torch.zeros_like(value))
    found = model.run_with_hooks(reference.input_ids, fwd_hooks=[hook])
    judge.model.layers[0].mlp.experts.down_proj.data[1] = 0
    assert_same_edit(found, judge, reference)


def test_patching_a_residual(model, judge, reference):
    patch = torch.randn(model.cfg.d_model, generator=torch.Generator().manual_seed(0))

    def patched(residual, hook=None):
        return residual.index_put((torch.tensor(0), torch.tensor(3)), patch)

    hook = ("blocks.1.hook_resid_pre", patched)
    found = model.run_with_hooks(reference.input_ids, fwd_hooks=[hook])
    judge.model.layers[0].register_forward_hook(lambda _, inputs, out: patched(out))
    assert_same_edit(found, judge, reference)


def test_a_backward_hook_sees_and_changes_gradients(model, judge, reference):
    def loss(logits):
        return logits[:, -1].log_softmax(-1)[:, 5].sum()

    def weaken_odd(gradient):
        return gradient * (1 - torch.arange(gradient.shape[-1]) % 2 / 2)

    seen = {}

    def edit(gradient, hook):
        seen["found"] = gradient
        return (weaken_odd(gradient),)

    def edit_judge(gradient):
        seen["expected"] = gradient
        return weaken_odd(gradient)

    def attach(module, inputs, out):
        out.register_hook(edit_judge)

    with model.hooks(bwd_hooks=[("blocks.0.hook_resid_post", edit)]):
        loss(model(reference.input_ids)).backward()
    judge.model.layers[0].register_forward_hook(attach)
    loss(judge(reference.input_ids).logits).backward()
    router = judge.model.layers[0].mlp.router
    for found, expected in [
        (seen["found"], seen["expected"]),
        (model.W_E.grad, judge.model.embed_tokens.weight.grad),
        (model.blocks[0].mlp.W_gate.weight.grad, router.weight.grad),
    ]:
        assert expected.abs().max() > 100 * TOLERANCE
        assert_close(found, expected)


@pytest.mark.parametrize("cached", [True, False])
def test_generate_goes_past_the_window(model, judge, reference, cached):
    expected = prompt = reference.input_ids[:, :3]
    count = model.cfg.window_size + 4
    for _ in range(count):
        expected = torch.cat([expected, judge(expected).logits[:, -1:].argmax(-1)], 1)
    found = model.generate(
        prompt, count, do_sample=False, stop_at_eos=False, use_past_kv_cache=cached, verbose=False
    )
    assert torch.equal(found, expected)


def test_text_goes_through_the_folders_tokenizer(source, judge, tmp_path):
    folder = folders.copy(source, tmp_path / "hf")
    save_tokenizer(folder)
    reloom.convert(folder, tmp_path / "hooked", "hooked")
    ids = transformers.AutoTokenizer.from_pretrained(folder)("<s> hello wörld").input_ids
    model = load(tmp_path / "hooked")
    assert_close(model("hello wörld"), judge(torch.tensor([ids])).logits)
    assert model.to_tokens("hello wörld", prepend_bos=False).tolist() == [ids[1:]]


def test_first_layers_only(source, judge, reference):
    del judge.model.layers[1:]
    assert_close(load(source, n_layers=1)(reference.input_ids), judge(reference.input_ids).logits)
    with pytest.raises(reloom.Error, match="n_layers"):
        load(source, n_layers=99)


def test_bf16_stays_near(source, reference):
    logits = load(source, dtype=torch.bfloat16)(reference.input_ids)
    assert logits.dtype == torch.bfloat16
    # The median, since rounding may send a token to another expert.
    assert (logits - reference.logits).abs().median() < reference.logits.std() / 20


@pytest.mark.parametrize(("experts", "fold_ln"), [("decoded", True), ("packed", False)])
def test_weight_processing_keeps_the_probabilities(source, reference, experts, fold_ln):
    model = load(source, experts=experts)
    model.process_weights_(fold_ln=fold_ln)
    assert_close(model(reference.input_ids).log_softmax(-1), reference.logits.log_softmax(-1))


def test_norms_are_not_folded_into_packed_experts(source, reference):
    model = load(source, experts="packed")
    with pytest.raises(reloom.Error, match="fold_ln=False"):
        model.process_weights_()
    assert_close(model(reference.input_ids), reference.logits)


def test_a_release_without_sinks_is_refused(source, monkeypatch):
    fields = dataclasses.fields(transformer_lens.HookedTransformerConfig)
    names = [field.name for field in fields if field.name != "use_attention_sinks"]
    earlier = dataclasses.make_dataclass("HookedTransformerConfig", names)
    monkeypatch.setattr(transformer_lens, "HookedTransformerConfig", earlier)
    with pytest.raises(reloom.Error, match=r"use_attention_sinks.*transformer-lens==3\.9\.0"):
        load(source)


@pytest.mark.parametrize("hooked", [True, False])
def test_a_small_update_is_rounded_away_only_in_a_named_dtype(hooked, source, tmp_path):
    config, stem = read_config(source), "model.layers.0.mlp.router.lora_"
    factors = {
        f"{stem}A.weight": torch.full((1, config["hidden_size"]), 1e-7),
        f"{stem}B.weight": torch.ones(config["num_local_experts"], 1),
    }
    save_file(factors, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA", "r": 1, "lora_alpha": 1}')
    weights = reloom.open(source, lora=tmp_path)
    with pytest.raises(reloom.Error, match="survives rounding to bf16"):
        reloom.lens.load(weights, hooked=hooked)
    assert reloom.lens.load(weights, hooked=hooked, dtype="bf16").cfg.dtype == torch.bfloat16
    assert reloom.lens.load(source, hooked=hooked).cfg.dtype == torch.bfloat16
