"""The examples, and slime's model provider as the recipe launches it, in real megatron-core.

slime, verl and NeMo-RL need GPUs, so the names that the examples take from them are stand-ins.
"""

import os
import subprocess
from pathlib import Path

import pytest
import torch
import transformers

from judges.hf_models import TOLERANCE, make_reference
from judges.megatron_ranks import Parallel, launch
from judges.tensors import assert_same_bits, read_config, read_tensors

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
SPREAD = Parallel(tp=2, pp=2, ep=2)
# The sizes of the tests' GPT-OSS, and the window and the scaling that slime's script once had.
SMALL = (
    "--num-layers 4 --hidden-size 64 --ffn-hidden-size 96 --moe-ffn-hidden-size 96 --kv-channels 12"
    " --num-attention-heads 8 --num-query-groups 2 --num-experts 4 --moe-router-topk 2"
    " --vocab-size 104 --norm-epsilon 1e-4 --window-size 6,0 --use-rope-scaling"
)


@pytest.fixture(scope="module")
def recipe(tmp_path_factory, command, fixtures):
    """Runs the script on an MXFP4 model, and gives its folder and the words for train.py."""
    home = tmp_path_factory.mktemp("a run")
    (home / "train.py").write_text("import sys; print(*sys.argv[1:], sep='\\n')")
    printed = subprocess.run(
        [EXAMPLES / "slime_gpt_oss.sh", fixtures / "hf/gpt-oss-mxfp4", home, "--seed", "7"],
        cwd=home,
        env=os.environ | {"PATH": f"{Path(command).parent}{os.pathsep}{os.environ['PATH']}"},
        check=True,
        stdout=subprocess.PIPE,
        text=True,
    ).stdout.splitlines()
    return home, printed[printed.index("--custom-megatron-init-path") :]


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    return make_reference(tmp_path_factory.mktemp("hf"), "gpt-oss")


def test_the_recipe_serves_from_a_bf16_copy(recipe, fixtures):
    home, flags = recipe
    served = flags[flags.index("--hf-checkpoint") + 1]
    assert Path(served) == home / "bf16"
    assert "quantization_config" not in read_config(served)
    assert_same_bits(served, fixtures / "hf/gpt-oss-mxfp4/expected")
    assert flags[-2:] == ["--seed", "7"]


def test_the_recipe_is_of_the_20b_model_and_wrong_flags_are_refused(recipe, reference, tmp_path):
    assert recipe[1][recipe[1].index("--num-layers") + 1] == "24"  # Two are quicker to build.
    transformers.GptOssConfig(num_hidden_layers=2, num_local_experts=32).save_pretrained(tmp_path)
    changes = {
        "--activation-func-clamp-value 8": "swiglu_limit is 7 in the config, but 8 ",
        "--spec my.module spec": "does not support --spec",
    }
    cases = [{"folder": tmp_path, "flags": [*recipe[1], "--num-layers", "2"]}]
    for change in changes:
        cases.append({"folder": reference.folder, "flags": recipe[1] + f"{SMALL} {change}".split()})
    [accepted], *errors = launch("judges.slime_jobs:provider_error", cases, Parallel())
    assert accepted is None
    for [error], expected in zip(errors, changes.values(), strict=True):
        assert expected in error


def test_the_provider_gives_transformers_logits(recipe, reference, tmp_path):
    rope = reference.config["rope_parameters"] | {"attention_factor": 1.5, "truncate": True}
    layers = ["full_attention"] + ["sliding_attention"] * 3
    odd = make_reference(tmp_path, "gpt-oss", rope_scaling=rope, layer_types=layers)
    references, flags = [reference, odd], recipe[1] + SMALL.split()
    assert reference.input_ids.shape[1] > 3 * reference.config["sliding_window"]
    cases = [{"folder": r.folder, "input_ids": r.input_ids, "flags": flags} for r in references]
    results = launch("judges.slime_jobs:provide_and_run", cases, Parallel(tp=2, pp=2, ep=2, vpp=2))
    for expected, ranks in zip(references, results, strict=True):
        assert (ranks[-1].pop("logits") - expected.logits).abs().max() < TOLERANCE
        assert ranks[-1] == {"fused_rope": False, "sink_axes": {0}, "window": (5, 0)}


def in_fp32(folder):
    return {name: tensor.float() for name, tensor in read_tensors(folder).items()}


def test_verl_gets_each_steps_tensors_on_every_rank(reference):
    case = {"path": EXAMPLES / "verl_reloom.py", "folder": reference.folder}
    [ranks] = launch("judges.slime_jobs:verl_example", [case], SPREAD)
    expected = in_fp32(reference.folder)
    for first, second in ranks:
        assert_same_bits(first, expected)
        assert_same_bits(second, {name: -tensor for name, tensor in expected.items()})


def test_nemo_rl_gets_down_proj_transposed_only_on_request(tmp_path):
    folder = make_reference(tmp_path, "gpt-oss-square").folder
    case = {"path": EXAMPLES / "nemo_rl_reloom.py", "folder": folder}
    [ranks] = launch("judges.slime_jobs:nemo_rl_example", [case], Parallel(pp=2))
    expected = in_fp32(folder)
    turned = {n: torch.transpose(t, 1, 2) for n, t in expected.items() if n.endswith("down_proj")}
    assert turned
    for transposed, plain in ranks:
        assert_same_bits(transposed, expected | turned)
        assert_same_bits(plain, expected)
