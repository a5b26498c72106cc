import functools
import multiprocessing.forkserver
import os

import pytest

from judges import hf_models, plain_ranks
from judges.tokenizer import save_tokenizer


@pytest.fixture(scope="session")
def launch():
    """Runs a function of automodel_jobs on gloo ranks, and gives each rank's result."""
    # Ranks fork from a server that has imported Automodel once. This process never does.
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", os.path.dirname(__file__), prepend=os.pathsep)
        patch.setenv("HF_HUB_OFFLINE", "1")
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        multiprocessing.set_forkserver_preload(["automodel_jobs"])
        multiprocessing.forkserver.ensure_running()

    def launch(job, world=2, **case):
        results = plain_ranks.launch(f"automodel_jobs:{job}", world, **case)
        assert not any(isinstance(result, int) for result in results), "a rank failed"
        return results

    return launch


@pytest.fixture(scope="session")
def reference(tmp_path_factory):
    """Gives the named model as transformers saves it, with a tokenizer and its logits."""

    @functools.cache
    def make(name, seed=0):
        folder = tmp_path_factory.mktemp(name)
        layers = 3 if name == "qwen3-moe-mixed" else 2
        # An odd vocabulary leaves the ranks uneven pieces.
        made = hf_models.make_reference(
            folder, name, seed, num_hidden_layers=layers, vocab_size=101
        )
        save_tokenizer(folder)
        return made

    return make
