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
    "qwen3-moe-square": ("float32", 2),
    "qwen3-moe": ("bfloat16", 1),
}
# On the mean error of log-probabilities.
TOLERANCES = {"float32": 1e-5, "bfloat16": 0.05}


@pytest.fixture(scope="session")
def launcher():
    launcher = sglang_server.Launcher()
    yield launcher
    launcher.close()


@pytest.fixture(scope="session", params=LAUNCHES)
def running(request, launcher, tmp_path_factory):
    name, (dtype, tp) = request.param, LAUNCHES[request.param]
    root = tmp_path_factory.mktemp(name)
    references = [hf_models.make_reference(root / str(n), name, n, **SETTINGS) for n in range(3)]
    flags = [f"--dtype={dtype}", f"--tp-size={tp}"]
    served = folders.copy(references[0].folder, root / "served")
    edit_config(served, dtype=dtype)  # GPT-OSS builds some layers in it, whatever the flag says.
    with launcher.serve(served, root, flags, with_reloom=False) as server:
        yield Running(name, server, TOLERANCES[dtype], references, raw_checksums(server))
