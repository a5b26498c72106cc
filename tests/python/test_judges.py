"""The judges pass what real trainers wrote, and fail what is wrong. Reloom takes no part."""

import pytest
import torch

from judges import folders
from judges.hf_models import assert_transformers_agrees, make_reference, stored_reference
from judges.megatron import Load, assert_megatron_agrees, save_with_megatron, spread
from judges.megatron_ranks import RankError
from judges.tensors import assert_same_bits, read_tensors


@pytest.fixture
def square(fixtures):
    home = fixtures / "megatron/gptoss_square_ep2"
    return Load(home / "megatron", stored_reference(home / "hf", home / "hf_logits.safetensors"))


def test_megatron_agrees_with_a_checkpoint_that_bridge_wrote(square):
    assert_megatron_agrees([square], spread(square.reference))


def test_megatron_fails_on_other_layer_keys(square):
    with pytest.raises(RankError, match=r"decoder\.layers\.0\."):
        assert_megatron_agrees([Load(square.root, square.reference, {"per_layer_keys": True})])


def test_both_judges_see_a_transposed_square_matrix(tmp_path):
    reference = make_reference(tmp_path / "hf", "gpt-oss-square")
    name = "model.layers.3.mlp.experts.down_proj"
    folders.edit_tensors(reference.folder, {name: read_tensors(reference.folder)[name].mT})
    with pytest.raises(AssertionError, match="off by"):
        assert_transformers_agrees(reference.folder, reference)
    with pytest.raises(AssertionError, match="off by"):
        save_with_megatron(tmp_path / "megatron", reference)


def test_bit_comparison_sees_the_sign_of_zero():
    with pytest.raises(AssertionError, match="other values"):
        assert_same_bits({"x": torch.tensor([0.0])}, {"x": torch.tensor([-0.0])})
