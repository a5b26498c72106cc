"""What a TransformerBridge must do, whichever TransformerLens is installed.

Each edit is made twice: with the bridge's hooks, and on the weights or modules of a plain
transformers model.
"""

import functools
from pathlib import Path

import pytest
import torch

from judges import folders, hf_models
from judges.tokenizer import WORDS, save_tokenizer

FIXTURES = Path(__file__).resolve().parents[2] / "fixtures"
HF = ["gpt-oss-mxfp4", "gpt-oss-mxfp4-square", "qwen3-moe"]
MEGATRON = sorted(folder.name for folder in (FIXTURES / "megatron").iterdir())
EXPERT_HOOKS = ["hook_gate", "hook_pre", "hook_post", "hook_out"]
LAYER = 0  # Sparse in every fixture.


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=hf_models.TOLERANCE, rtol=0)


def hf_reference(name):
    return hf_models.stored_reference(
        FIXTURES / "hf" / name, FIXTURES / "hf" / name / "logits.safetensors"
    )


def score(logits):
    """A number that depends on every position."""
    return logits.log_softmax(-1)[..., 3].sum()


class Plain:
    """A decoded transformers model, and what its layer LAYER does with a prompt."""

    def __init__(self, reference):
        self.model = hf_models.load_model(reference.folder)
        self.input_ids = reference.input_ids
        self.layers = self.model.model.layers
        self.experts = self.layers[LAYER].mlp.experts
        with self.experts.register_forward_pre_hook(self._record), torch.no_grad():
            self.unedited = self.logits()
        self.busiest = self.chosen.flatten().mode().values.item()
        self.prefix = f"blocks.{LAYER}.mlp.experts.{self.busiest}"

    def _record(self, module, inputs):
        self.inputs, self.chosen, self.weights = inputs

    def logits(self):
        return self.model(self.input_ids).logits

    def tokens(self, expert):
        return torch.where(expert == self.chosen.T)[1]

    def parts(self, expert, of=lambda parameter: parameter.data):
        """For each hook, views of the [in, out] matrix and of the bias that feed it."""
        gate_up, down = (of(self.experts.gate_up_proj)[expert], of(self.experts.down_proj)[expert])
        if self.model.config.model_type == "qwen3_moe":
            matrices = [*gate_up.T.chunk(2, dim=1), down.T]
            biases = [torch.zeros(matrix.shape[1]) for matrix in matrices]
        else:
            bias = of(self.experts.gate_up_proj_bias)[expert]
            matrices = [gate_up[:, ::2], gate_up[:, 1::2], down]
            biases = [bias[::2], bias[1::2], of(self.experts.down_proj_bias)[expert]]
        names = ["hook_gate", "hook_pre", "hook_out"]
        return dict(zip(names, zip(matrices, biases, strict=True), strict=True))

    def activations(self, expert):
        parts, rows = self.parts(expert), self.inputs[self.tokens(expert)]
        gate, up = (rows @ parts[name][0] + parts[name][1] for name in ("hook_gate", "hook_pre"))
        if self.model.config.model_type == "qwen3_moe":
            fused = torch.cat([gate, up], dim=1)
        else:
            fused = torch.stack([gate, up], dim=2).flatten(1)
        post = self.experts._apply_gate(fused)
        out = post @ parts["hook_out"][0] + parts["hook_out"][1]
        return dict(zip(EXPERT_HOOKS, [gate, up, post, out], strict=True))

    def assert_edited_alike(self, logits):
        expected = self.logits()
        assert (expected - self.unedited).abs().max() > 100 * hf_models.TOLERANCE
        assert_close(logits, expected)


class BridgeChecks:
    """A subclass sets `load` to the function under test."""

    load = None

    @pytest.fixture(params=["packed", "decoded"])
    def open_bridge(self, request):
        return functools.partial(type(self).load, dtype="f32", experts=request.param)

    @pytest.fixture(params=["gpt-oss-mxfp4", "qwen3-moe"])
    def reference(self, request):
        return hf_reference(request.param)

    @pytest.fixture
    def bridge(self, open_bridge, reference):
        return open_bridge(reference.folder)

    @pytest.fixture
    def plain(self, reference):
        return Plain(reference)

    @pytest.mark.parametrize("name", HF)
    def test_logits_of_hugging_face_folders(self, open_bridge, name):
        reference = hf_reference(name)
        assert_close(open_bridge(reference.folder)(reference.input_ids), reference.logits)

    def test_logits_of_the_original_layout(self, open_bridge):
        reference = hf_reference("gpt-oss-mxfp4")
        bridge = open_bridge(FIXTURES / "hf/gpt-oss-original")
        assert_close(bridge(reference.input_ids), reference.logits)

    @pytest.mark.parametrize("name", MEGATRON)
    def test_logits_of_megatron_checkpoints(self, open_bridge, name):
        home = FIXTURES / "megatron" / name
        reference = hf_models.stored_reference(home / "hf", home / "hf_logits.safetensors")
        bridge = open_bridge(home / "megatron", config=reference.folder)
        assert_close(bridge(reference.input_ids), reference.logits)

    @pytest.mark.parametrize("name", ["llama", "llama-biased-tied", "qwen2", "qwen3-tied"])
    def test_logits_of_dense_families(self, name, tmp_path):
        reference = hf_models.make_reference(tmp_path, name)
        bridge = type(self).load(reference.folder, dtype="f32")
        assert_close(bridge(reference.input_ids), reference.logits)

    def test_the_stored_dtype_is_kept(self, open_bridge, reference):
        logits, cache = open_bridge(reference.folder, dtype=None).run_with_cache(
            reference.input_ids
        )
        assert cache["blocks.0.hook_resid_post"].dtype == torch.bfloat16
        # The median, since rounding may send a token to another expert.
        assert (logits - reference.logits).abs().median() < reference.logits.std() / 10

    def test_the_cache_holds_residuals_routing_and_experts(self, bridge, plain):
        logits, cache = bridge.run_with_cache(plain.input_ids)
        assert_close(logits, plain.unedited)
        residuals = plain.model(plain.input_ids, output_hidden_states=True).hidden_states
        for layer, residual in enumerate(residuals[:-1]):
            assert_close(cache[f"blocks.{layer}.hook_resid_pre"], residual)
        mlp = f"blocks.{LAYER}.mlp"
        assert torch.equal(cache[f"{mlp}.hook_expert_indices"], plain.chosen)
        spread = cache[f"{mlp}.hook_expert_weights"]
        assert_close(spread.gather(1, plain.chosen), plain.weights)
        assert spread.count_nonzero() == plain.chosen.numel()
        for expert in plain.chosen.unique().tolist():
            tokens = bridge.blocks[LAYER].mlp.experts[expert].tokens
            assert torch.equal(tokens, plain.tokens(expert))
            for name, expected in plain.activations(expert).items():
                assert_close(cache[f"{mlp}.experts.{expert}.{name}"], expected)

    def test_only_chosen_experts_fire(self, bridge, plain):
        _, cache = bridge.run_with_cache(plain.input_ids[:1, :1])
        fired = {name for name in cache if name.startswith(f"blocks.{LAYER}.mlp.experts.")}
        assert fired == {
            f"blocks.{LAYER}.mlp.experts.{expert}.{name}"
            for expert in plain.chosen[0].tolist()
            for name in EXPERT_HOOKS
        }

    @pytest.mark.parametrize("name", EXPERT_HOOKS)
    def test_ablating_within_one_expert(self, bridge, plain, name):
        hooks = [(f"{plain.prefix}.{name}", lambda value, hook: torch.zeros_like(value))]
        logits = bridge.run_with_hooks(plain.input_ids, fwd_hooks=hooks)
        parts = plain.parts(plain.busiest)
        for part in parts.get(name, parts["hook_out"][:1]):  # hook_post leaves the last bias.
            part.zero_()
        plain.assert_edited_alike(logits)
        assert_close(bridge(plain.input_ids), plain.unedited)

    def test_forcing_a_route(self, bridge, plain):
        forced = torch.arange(plain.chosen.shape[1]).expand_as(plain.chosen)
        weights = (1 + forced) / 4

        def force(spread, hook):
            return torch.zeros_like(spread).scatter(1, forced, weights)

        hooks = [(f"blocks.{LAYER}.mlp.hook_expert_weights", force)]
        logits = bridge.run_with_hooks(plain.input_ids, fwd_hooks=hooks)
        plain.experts.register_forward_pre_hook(lambda _, inputs: (inputs[0], forced, weights))
        plain.assert_edited_alike(logits)

    def test_patching_a_residual(self, bridge, plain):
        name, other = "blocks.1.hook_resid_pre", plain.input_ids.flip(1)

        def patch(residual, donor):
            return torch.cat([residual[:, :5], donor[:, 5:6], residual[:, 6:]], dim=1)

        _, cache = bridge.run_with_cache(other, names_filter=name)
        hooks = [(name, lambda residual, hook: patch(residual, cache[name]))]
        logits = bridge.run_with_hooks(plain.input_ids, fwd_hooks=hooks)
        donor = plain.model(other, output_hidden_states=True).hidden_states[1]
        plain.layers[1].register_forward_pre_hook(lambda _, inputs: patch(inputs[0], donor))
        plain.assert_edited_alike(logits)

    def test_backward_hooks_read_and_edit_gradients(self, bridge, plain):
        seen = {}

        def read(gradient, hook):
            seen[hook.name] = gradient.clone()

        def mask(gradient, hook=None):
            return gradient * (torch.arange(gradient.shape[-1]) % 2)

        def mask_on_the_way_back(module, inputs):
            inputs[0].register_hook(mask)

        watched = ["hook_gate", "hook_pre", "hook_out"]
        hooks = [(f"{plain.prefix}.{name}", read) for name in watched]
        hooks += [("blocks.2.hook_in", mask), ("blocks.0.hook_in", read)]
        with bridge.hooks(bwd_hooks=hooks):
            score(bridge(plain.input_ids)).backward()

        plain.layers[2].register_forward_pre_hook(mask_on_the_way_back)
        embeddings = plain.model.model.embed_tokens(plain.input_ids).detach().requires_grad_()
        score(plain.model(inputs_embeds=embeddings).logits).backward()
        close = functools.partial(torch.testing.assert_close, atol=1e-3, rtol=1e-4)
        close(seen["blocks.0.hook_in"], embeddings.grad)
        # A matrix's gradient is its input times the gradient of its output.
        expected = plain.parts(plain.busiest, of=lambda parameter: parameter.grad)
        rows = plain.inputs[plain.tokens(plain.busiest)]
        inputs = [rows, rows, plain.activations(plain.busiest)["hook_post"]]
        for name, values in zip(watched, inputs, strict=True):
            assert expected[name][0].abs().max() > 0.1
            close(values.T @ seen[f"{plain.prefix}.{name}"], expected[name][0])

    def test_reset_hooks_reaches_experts_and_routing(self, bridge, plain):
        for name in (f"{plain.prefix}.hook_post", f"blocks.{LAYER}.mlp.hook_expert_weights"):
            bridge.add_hook(name, lambda value, hook: 2 * value)
            assert (bridge(plain.input_ids) - plain.unedited).abs().max() > 0.01
            bridge.reset_hooks()
            assert_close(bridge(plain.input_ids), plain.unedited)

    @pytest.mark.parametrize("cached", [True, False])
    def test_generate_with_no_tokenizer(self, bridge, plain, cached):
        assert bridge.tokenizer is None
        expected = prompt = plain.input_ids[:1, :12]
        for _ in range(8):
            best = plain.model(expected).logits[:, -1:].argmax(-1)
            expected = torch.cat([expected, best], dim=1)
        options = {"do_sample": False, "stop_at_eos": False, "verbose": False}
        tokens = bridge.generate(prompt, max_new_tokens=8, use_past_kv_cache=cached, **options)
        assert torch.equal(tokens, expected)

    def test_text_goes_through_the_folders_tokenizer_or_a_given_one(self, tmp_path):
        reference = hf_reference("gpt-oss-mxfp4")
        folder = folders.copy(reference.folder, tmp_path / "model")
        save_tokenizer(folder)
        own = type(self).load(folder, dtype="f32")
        given = type(self).load(reference.folder, dtype="f32", tokenizer=own.tokenizer)
        ids = torch.tensor([[WORDS.index(word) for word in ("<s>", "hello", "wörld")]])
        expected = hf_models.load_model(folder)(ids).logits
        for bridge in (own, given):
            assert_close(bridge("hello wörld"), expected)
            assert bridge.generate("hello wörld", max_new_tokens=2, verbose=False).startswith("hel")

    def test_n_layers(self, open_bridge, reference, plain):
        bridge = open_bridge(reference.folder, n_layers=2)
        assert bridge.cfg.n_layers == len(bridge.blocks) == 2
        del plain.layers[2:]
        plain.assert_edited_alike(bridge(plain.input_ids))

    @pytest.mark.parametrize("device_map", ["auto", {"model": "cpu", "lm_head": "cpu"}], ids=str)
    def test_device_map(self, reference, device_map):
        bridge = type(self).load(reference.folder, dtype="f32", device_map=device_map)
        logits, cache = bridge.run_with_cache(reference.input_ids)
        assert_close(logits.cpu(), reference.logits)
        assert any(".experts." in name for name in cache)
        bridge.enable_compatibility_mode(center_unembed=False)
        assert_close(bridge(reference.input_ids).cpu(), reference.logits)

    # In the last two, a shape cannot tell which axis of an expert a norm is folded into.
    @pytest.mark.parametrize(
        "name", ["gpt-oss", "qwen3-moe-mixed", "gpt-oss-half", "qwen3-moe-half"]
    )
    def test_compatibility_mode_keeps_logits_and_hooks(self, open_bridge, name, tmp_path):
        plain = Plain(hf_models.make_reference(tmp_path, name))
        bridge = open_bridge(tmp_path)
        bridge.enable_compatibility_mode()
        assert (bridge.blocks[0].ln1.weight == 1).all()
        logits, cache = bridge.run_with_cache(plain.input_ids)
        assert_close(logits, plain.unedited - plain.unedited.mean(-1, keepdim=True))
        assert torch.equal(cache[f"blocks.{LAYER}.mlp.hook_expert_indices"], plain.chosen)
        for hook, expected in plain.activations(plain.busiest).items():
            assert_close(cache[f"{plain.prefix}.{hook}"], expected)
        assert_close(open_bridge(tmp_path)(plain.input_ids), plain.unedited)  # The file is intact.

    def test_compatibility_mode_leaves_experts_packed(self):
        reference = hf_reference("gpt-oss-mxfp4")
        bridge = type(self).load(reference.folder, dtype="f32")
        bridge.enable_compatibility_mode(center_unembed=False)
        assert_close(bridge(reference.input_ids), reference.logits)
        assert not isinstance(bridge.blocks[0].mlp.experts.gate_up_proj, torch.Tensor)
        assert all(parameter.ndim < 3 for parameter in bridge.parameters())
