"""Every family as a torch module: loaded, opened, live, checkpointed and adapted."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers

import reloom
import reloom.torch
from judges import families, family_models
from judges.any_model_trials import assert_is_merge, train_adapter
from judges.family_models import load, logits_of
from judges.marks import slow
from judges.tensors import assert_same_bits
from reloom.distributed import LiveModel

pytestmark = pytest.mark.filterwarnings("ignore:::peft", "ignore:torch.distributed is disabled")


@pytest.fixture(scope="module", params=families.first_cases(), ids=str)
def built(request, tmp_path_factory):
    return family_models.build(request.param, tmp_path_factory.mktemp(request.param.name))


def every_matrix(model):
    """Linear layers, embeddings, plain convolutions and stacks of experts."""
    kinds = torch.nn.Linear, torch.nn.Embedding, torch.nn.Conv2d, torch.nn.Conv3d
    named = model.named_modules()
    modules = [n for n, m in named if isinstance(m, kinds) and not hasattr(m, "n_groups")]
    stacks = [name for name, x in model.named_parameters() if x.ndim == 3 and ".experts." in name]
    return {"target_modules": modules, "target_parameters": stacks}


class TestInTorch:
    """tests/peers/families runs these on the variants."""

    def test_transformers_names_are_given(self, built):
        model = load(built.saved)
        held = {k: v for k, v in model.state_dict().items() if k not in model.all_tied_weights_keys}
        assert_same_bits(dict(reloom.open(built.folder).tensors("transformers")), held)

    @pytest.mark.parametrize("dtype", [torch.float32, *slow(torch.bfloat16)], ids=str)
    def test_it_is_loaded(self, built, dtype):
        ours = reloom.torch.load(built.folder, dtype=dtype, attn_implementation="eager")
        theirs = load(built.saved, dtype)
        assert type(ours) is type(theirs)
        assert_same_bits(ours.state_dict(), theirs.state_dict())
        assert_same_bits(dict(ours.named_buffers()), dict(theirs.named_buffers()))
        if dtype == torch.float32:
            built.assert_logits(logits_of(ours, built.input_ids))

    @pytest.mark.slow
    def test_packed_experts_are_right_or_refused(self, built, tmp_path):
        try:
            model = reloom.torch.load(built.folder, experts="packed", attn_implementation="eager")
        except reloom.Error as error:
            assert "another activation" in str(error)
            return
        built.assert_logits(logits_of(model, built.input_ids))
        assert reloom.verify(model, built.saved).same

    @pytest.mark.slow
    def test_a_module_is_opened(self, built, tmp_path):
        model = load(built.saved)
        reloom.convert(model, tmp_path / "out", "hf", fsync=False)
        assert_same_bits(load(tmp_path / "out").state_dict(), model.state_dict())

    def test_a_live_module_is_saved_and_loaded(self, built, tmp_path):
        model, expected = load(built.saved), load(built.saved).state_dict()
        live = LiveModel(model)
        assert live.fingerprint() == reloom.open(built.saved).fingerprint()
        live.save(tmp_path / "out", fsync=False)
        assert_same_bits(load(tmp_path / "out").state_dict(), expected)
        assert_same_bits(
            dict(live.tensors("vllm")), dict(reloom.open(built.folder).tensors("vllm"))
        )
        assert live.verify(tmp_path / "out", input_ids=built.input_ids).cause == "none"
        for tensor in model.state_dict().values():
            tensor.zero_()
        live.load(built.folder)
        assert_same_bits(model.state_dict(), expected)

    @pytest.mark.slow
    def test_a_distributed_checkpoint_is_read(self, built, tmp_path):
        state = {"app": {"model": load(built.saved).state_dict(), "step": 3}}
        dcp.save(state, checkpoint_id=tmp_path / "dcp", no_dist=True)
        weights = reloom.open(tmp_path / "dcp", config=built.saved)
        assert weights.fingerprint() == reloom.open(built.saved).fingerprint()

    @pytest.mark.parametrize("targets", ["every-matrix", *slow("all-linear", "saved-layer")])
    def test_an_adapter_is_merged(self, built, tmp_path, targets):
        model = load(built.saved)
        settings = {
            "all-linear": {"target_modules": "all-linear"},
            "every-matrix": every_matrix(model),
            "saved-layer": {"target_modules": ["lm_head"], "modules_to_save": ["layers.0"]},
        }
        # PEFT refuses these, which Mamba's fused kernel does not call.
        unseen = {"exclude_modules": ["mixer.out_proj"]}
        adapted = train_adapter(model, tmp_path / "adapter", **settings[targets], **unseen)
        reloom.convert(built.folder, tmp_path / "out", "hf", lora=tmp_path / "adapter", fsync=False)
        assert_is_merge(tmp_path / "out", adapted, load)


def test_an_adapter_of_the_language_model_alone_is_merged_beside_a_tower(tmp_path):
    [case] = [case for case in families.all_cases() if case.name == "qwen3.5-moe"]
    built = family_models.build(case, tmp_path / "case")
    text = transformers.AutoModelForCausalLM.from_pretrained(built.saved)
    assert not hasattr(text.model, "visual")
    adapted = train_adapter(text, tmp_path / "adapter", target_modules="all-linear")
    merged = reloom.open(built.folder, lora=tmp_path / "adapter").logits(built.input_ids)
    torch.testing.assert_close(merged, logits_of(adapted, built.input_ids), rtol=0, atol=1e-3)
