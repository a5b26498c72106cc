import functools
import os
import subprocess

import cpu_stack
import pytest

from judges import hf_models

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
RELEASED_YARN = {
    "rope_type": "yarn",
    "factor": 32.0,
    "original_max_position_embeddings": 4096,
    "beta_fast": 32.0,
    "beta_slow": 1.0,
    "truncate": False,
}
# Models besides hf_models.MODELS: which of those each starts from, and what it changes.
VARIANTS = {
    "gpt-oss-released": ("gpt-oss", {"rope_scaling": RELEASED_YARN, "router_aux_loss_coef": 0.9}),
    "gpt-oss-released-square": ("gpt-oss-square", {"rope_scaling": RELEASED_YARN}),
    "gpt-oss-windows": (
        "gpt-oss",
        {"layer_types": ["full_attention"] + ["sliding_attention"] * 3},
    ),
    "llama-linear": ("llama", {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}),
    "qwen2-windows": (
        "qwen2",
        {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 2},
    ),
    "qwen3-yarn": ("qwen3-tied", {"rope_scaling": YARN, "initializer_range": 0.01}),
    "qwen3-yarn-magnitude": ("qwen3-tied", {"rope_scaling": YARN | {"attention_factor": 1.5}}),
    "mistral": ("mistral", {}),
    "olmoe": ("olmoe", {"num_key_value_heads": 8}),  # Bridge's norm of k is as wide as that of q.
    "olmoe-square": ("olmoe", {"num_key_value_heads": 8, "intermediate_size": 64}),
    "qwen3-moe-top-1": ("qwen3-moe", {"num_experts_per_tok": 1, "norm_topk_prob": False}),
}


def pytest_configure(config):
    config.addinivalue_line("filterwarnings", r"ignore:::megatron\..*")


def pytest_generate_tests(metafunc):
    if "any_model" in metafunc.fixturenames:
        metafunc.parametrize("any_model", [*hf_models.MODELS, *VARIANTS])
    if "flagged_model" in metafunc.fixturenames:  # No flags build OLMoE.
        names = [name for name in [*hf_models.MODELS, *VARIANTS] if not name.startswith("olmoe")]
        metafunc.parametrize("flagged_model", names)


@pytest.fixture(scope="session", autouse=True)
def one_rank(tmp_path_factory):
    cpu_stack.join(tmp_path_factory.mktemp("gloo") / "store")


@pytest.fixture(scope="session")
def reference(tmp_path_factory):
    """Gives the named model as transformers saves it, with its logits."""

    @functools.cache
    def make(name):
        base, changes = VARIANTS.get(name, (name, {}))
        return hf_models.make_reference(tmp_path_factory.mktemp(name), base, **changes)

    return make


@pytest.fixture(scope="session")
def reloom():
    """Runs the command and returns what it printed."""

    def run(*args):
        command = [os.environ["RELOOM_COMMAND"], *map(str, args)]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        assert result.returncode == 0, result.stderr
        return result.stdout

    return run
