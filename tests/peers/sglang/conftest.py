import contextlib
import functools

import pytest
import sglang_server
from sglang_probes import Running, raw_checksums

from judges import folders, hf_models
from judges.tensors import edit_config

SETTINGS = {"head_dim": 32, "num_hidden_layers": 2}
# Each model's dtype and TP size.
LAUNCHES = {
    "gpt-oss-square": ("float32", 2),
    "gpt-oss": ("bfloat16", 1),
    "qwen3-moe-square": ("bfloat16", 2),
    "qwen3-moe": ("float32", 1),
}
# On the mean error of log-probabilities.
TOLERANCES = {"float32": 1e-5, "bfloat16": 0.05}


@pytest.fixture(scope="session")
def launcher():
    with contextlib.closing(sglang_server.Launcher()) as launcher:
        yield launcher


@pytest.fixture(scope="session")
def shared_server(launcher, tmp_path_factory):
    """Starts each once, however pytest orders the tests."""

    @functools.cache
    def start(name, route):
        (dtype, tp), root = LAUNCHES[name], tmp_path_factory.mktemp(name)
        references = [
            hf_models.make_reference(root / str(n), name, n, **SETTINGS) for n in range(3)
        ]
        served = folders.copy(references[0].folder, root / "served")
        edit_config(served, dtype=dtype)  # GPT-OSS builds some layers in it, whatever the flag.
        flags = [f"--dtype={dtype}", f"--tp-size={tp}"]
        serving = launcher.serve(served, root / "server", flags, with_reloom=route == "direct")
        server = servers.enter_context(serving)
        return Running(name, server, TOLERANCES[dtype], references, raw_checksums(server), route)

    with contextlib.ExitStack() as servers:
        yield start


@pytest.fixture(params=[f"{name}/{route}" for name in LAUNCHES for route in ("stock", "direct")])
def running(request, shared_server):
    return shared_server(*request.param.split("/"))
