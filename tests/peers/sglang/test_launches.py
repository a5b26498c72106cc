"""Other loaders and ways to launch. Each must end with SGLang's checksums of a fresh load."""

import pytest
from sglang_probes import client_of, edited, mean_error, nudged, raw_checksums

import reloom
from judges import hf_models
from judges.tensors import read_tensors

WIDE = {"hidden_size": 256, "moe_intermediate_size": 256, "head_dim": 64, "num_key_value_heads": 4}


def make(root, name, **settings):
    """A model, one that differs in every tensor, and one that is a small step away."""
    settings = {"num_hidden_layers": 2} | settings
    first, other = (hf_models.make_reference(root / n, name, int(n), **settings) for n in "01")
    near = edited(first.folder, root / "near", nudged(read_tensors(first.folder)))
    return first.folder, other.folder, near


def assert_comes_back(servers, first, other, near):
    """Gives the report of the last update, which sends changes."""
    fresh = [raw_checksums(server) for server in servers]
    with client_of(*servers, bucket_size="16KiB", route="direct") as engines:
        for folder in (other, near, first):
            report = engines.update(reloom.open(folder))
            for server, checksums in zip(servers, fresh, strict=True):
                assert (raw_checksums(server) == checksums) == (folder == first)
    assert not report.whole and not report.drifted
    return report


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("qwen3-moe", "--tp-size=2 --ep-size=2"),
        ("qwen3-moe", "--dp-size=2"),
        ("qwen3-tied", "--tp-size=2"),
        ("llama", "--tp-size=2"),
        ("mixtral", "--tp-size=2"),
        ("glm-4.5", "--tp-size=2"),
    ],
)
def test_each_worker_takes_its_share(launcher, tmp_path, name, flags):
    models = make(tmp_path, name, **({"head_dim": 8} if name == "mixtral" else {}))
    with launcher.serve(models[0], tmp_path / "server", flags.split()) as server:
        assert list(assert_comes_back([server], *models).proved) == ["held"]


def test_a_loader_that_drops_rows_is_refused(launcher, tmp_path):
    """SGLang's Mixtral ignores head_dim."""
    first, other, _ = make(tmp_path, "mixtral", head_dim=12)
    with (
        launcher.serve(first, tmp_path / "server", ["--tp-size=2"]) as server,
        client_of(server) as engines,
        pytest.raises(reloom.Error, match=r"nothing was sent.*only a part of .*q_proj"),
    ):
        engines.update(reloom.open(other))


def test_engines_of_two_sizes(launcher, tmp_path):
    models = make(tmp_path, "gpt-oss-square")
    with (
        launcher.serve(models[0], tmp_path / "one", []) as one,
        launcher.serve(models[0], tmp_path / "two", ["--tp-size=2"]) as two,
    ):
        assert_comes_back([one, two], *models)


def test_experts_that_are_repacked(launcher, tmp_path):
    models, flags = make(tmp_path, "qwen3-moe-square"), ["--moe-runner-backend=triton"]
    repacking = {"SGLANG_OPT_FUSE_SWIGLU_INTERLEAVED": "1"}
    with launcher.serve(models[0], tmp_path / "server", flags, **repacking) as server:
        assert assert_comes_back([server], *models).proved["repacked"] == 2 * 4 * 3
        engine, weights = client_of(server), reloom.open(models[0])
        assert engine.update_from_disk(models[0]).proved["repacked"] == 2 * 4 * 3
        spared = [name for name in raw_checksums(server)[0] if "1.mlp.experts.w13" not in name]
        server.post("/weights_checker", {"action": "reset_tensors", "skip_tensor_list": spared})
        with pytest.raises(reloom.Error, match=r"layers\.1\.mlp\.experts"):
            engine.check(weights)


def test_block_fp8_from_bf16_weights(launcher, tmp_path):
    first, other, near = make(tmp_path, "qwen3-moe-square", **WIDE)
    served, later = tmp_path / "served", tmp_path / "later"
    reloom.convert(first, served, "hf", quant="fp8-block")
    reloom.convert(other, later, "hf", quant="fp8-block")
    with launcher.serve(served, tmp_path / "server", ["--tp-size=2"]) as server:
        assert list(assert_comes_back([server], first, other, near).proved) == ["held"]
        with client_of(server) as engine:
            engine.update(reloom.open(other))
            expected = hf_models.reference_of(decoded(later, other, tmp_path / "decoded"))
            assert mean_error(server, expected) < 0.05
            sent = raw_checksums(server)
            engine.update_from_disk(later)
        assert raw_checksums(server) == sent


def decoded(quantized, plain, destination):
    tensors = read_tensors(quantized)
    for name in [name for name in tensors if name.endswith("_scale_inv")]:
        scales = tensors.pop(name).repeat_interleave(128, 0).repeat_interleave(128, 1)
        weight = name.removesuffix("_scale_inv")
        tensors[weight] = tensors[weight].float() * scales
    return edited(plain, destination, tensors)
