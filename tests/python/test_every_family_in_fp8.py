"""Block FP8 in every family, judged by a plain decoder and by transformers."""

import re

import pytest
import torch

import reloom
from judges import families, family_models
from judges.family_models import is_mtp, load, write_folder
from judges.tensors import assert_same_bits, read_config, read_tensors

pytestmark = pytest.mark.slow

SCALES = "_scale_inv"
# No tiny model's sections or heads fill such blocks.
BLOCK = (7, 5)
# What the released FP8 checkpoints hold in bf16.
SPARED = re.compile(
    r"embed|lm_head|^head|visual|vision|audio|projector|conv1d|in_proj_(a|b|ba)\.|weights_proj"
    r"|\.gate\.|router|shared_expert_gate|eh_proj|mtp\.fc|shared_head|hc_|compressor|per_layer"
)

# transformers loads their experts only as one tensor a layer, and quantized ones are apart.
ONLY_FUSED = {"granitemoe", "gemma4", "gemma4_text", "qwen3_vl_moe"}


@pytest.fixture(
    scope="module", params=[c for c in families.first_cases() if c.model_type != "gpt_oss"], ids=str
)
def built(request, tmp_path_factory):
    return family_models.build(request.param, tmp_path_factory.mktemp(request.param.name))


def is_quantized_in_releases(name, tensor):
    return tensor.ndim >= 2 and not SPARED.search(name)


def decoded(tensors, block):
    plain = {name: tensor for name, tensor in tensors.items() if not name.endswith(SCALES)}
    for name, codes in plain.items():
        if (scales := tensors.get(name + SCALES)) is not None:
            scales = scales.repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)
            plain[name] = codes.float() * scales[..., : codes.shape[-2], : codes.shape[-1]]
    return plain


def test_a_release_is_decoded_copied_and_returned(built, tmp_path):
    tensors, draw = read_tensors(built.folder), family_models.Draw(0)
    for name, tensor in list(tensors.items()):
        if is_quantized_in_releases(name, tensor):
            blocks = [-(-size // side) for size, side in zip(tensor.shape[-2:], BLOCK, strict=True)]
            tensors[name] = (tensor * 64).to(torch.float8_e4m3fn)
            tensors[name + SCALES] = draw.vector(*tensor.shape[:-2], *blocks, around=1) / 64
    settings = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": BLOCK}
    config = read_config(built.folder)
    release = write_folder(tmp_path / "fp8", tensors, config | {"quantization_config": settings})
    plain = write_folder(tmp_path / "plain", decoded(tensors, BLOCK), config)

    weights = reloom.open(release)
    assert not weights.describe().get("carried")
    weights.save(tmp_path / "copy", "hf", fsync=False)
    assert_same_bits(tmp_path / "copy", release)
    weights.save(tmp_path / "decoded", "hf", dtype="f32", fsync=False)
    assert_same_bits(tmp_path / "decoded", plain)
    assert weights.fingerprint() == reloom.open(plain).fingerprint()
    rounded = reloom.convert(plain, tmp_path / "bf16", "hf", dtype="bf16", fsync=False).path
    assert_same_bits(dict(reloom.open(rounded).tensors(like=release)), release)


def test_what_releases_quantize_is_quantized(built, tmp_path):
    out = tmp_path / "out"
    reloom.convert(built.folder, out, "hf", quant="fp8-block", fsync=False)
    tensors, config = read_tensors(out), read_config(out)
    plain = decoded(tensors, (128, 128))
    wanted = {name for name, tensor in plain.items() if is_quantized_in_releases(name, tensor)}
    assert {name for name in plain if name + SCALES in tensors} == wanted

    del config["quantization_config"]
    if built.case.model_type in ONLY_FUSED and reloom.open(out).describe()["moe_layers"]:
        decoded_folder = write_folder(tmp_path / "apart", plain, config)
        reloom.convert(decoded_folder, tmp_path / "joined", "hf", fsync=False)
        found, original = (load(each).state_dict() for each in (tmp_path / "joined", built.saved))
        torch.testing.assert_close(found, original, rtol=1 / 16, atol=1e-4)
        return
    plain = {name: tensor for name, tensor in plain.items() if not is_mtp(name, config)}
    expected = load(write_folder(tmp_path / "plain", plain, config)).state_dict()
    for name, found in load(out).state_dict().items():
        # transformers infers a block's size from the shapes, so it misreads ragged ones.
        ragged = any(size > 128 and size % 128 for size in found.shape[-2:])
        assert (ragged and not SPARED.search(name)) or torch.equal(found, expected[name]), name
    original = load(built.saved).state_dict()
    torch.testing.assert_close(expected, original, rtol=1 / 16, atol=1e-4)
