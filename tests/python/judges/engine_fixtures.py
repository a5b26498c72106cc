"""Fixtures for tests of syncing."""

import functools

import pytest


@pytest.fixture(scope="session")
def engine_launcher():
    from judges.engine_launcher import Launcher  # Other tests need no transformers.

    launcher = Launcher()
    yield launcher
    launcher.close()


@pytest.fixture
def start_engine(engine_launcher):
    """Starts stand-in engines that last for one test."""
    import torch

    # Threads that spin while the engines have the cores would slow tiny models a hundredfold.
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield engine_launcher.start
    engine_launcher.stop_engines()
    torch.set_num_threads(threads)


@pytest.fixture(scope="session")
def generations(tmp_path_factory):
    """Gives three folders of one of the tiny models, which differ in every value."""
    from judges.hf_models import LARGE_FAMILIES, MODELS, random_model

    @functools.cache
    def generations(name):
        made = [tmp_path_factory.mktemp(name) for _ in range(3)]
        for seed, folder in enumerate(made):
            # vLLM has this epsilon built into its GPT-OSS.
            settings = (MODELS | LARGE_FAMILIES)[name] | {"rms_norm_eps": 1e-5}
            random_model(settings, seed).save_pretrained(folder)
        return made

    return generations
