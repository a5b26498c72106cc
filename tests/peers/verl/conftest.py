import functools
import multiprocessing.forkserver
import os

import pytest

from judges import plain_ranks

# The cases that each world size runs, in one job.
WORLDS = {
    1: ["fsdp1-llama", "fsdp2-llama"],
    3: [
        *(f"{way}-{model}" for way in ("fsdp1", "fsdp2") for model in ("llama", "moe", "carried")),
        "fsdp1-oss",
        "fsdp2-oss",
        "meshless-llama",
        "anyaxis-moe",
        "skyrl-moe",
        "fsdp1-llama-lora",
        "fsdp2-moe-lora",
        "fsdp2-carried-lora",
        "fsdp2-llama-loraonly",
        "skyrl-llama-lora",
    ],
    6: ["hybrid1-llama", "hybrid2-moe", "hybrid2-carried", "tp-llama"],
}


def pytest_generate_tests(metafunc):
    for name, adapted in [("case", False), ("lora_case", True)]:
        if name in metafunc.fixturenames:
            cases = [(w, c) for w, some in WORLDS.items() for c in some if ("lora" in c) == adapted]
            metafunc.parametrize(name, cases, ids=[f"{w}-{c}" for w, c in cases])


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """Gives a case's folder, with its `run`, its `base` and the `expected` model."""
    # Ranks fork from a server that has imported the trainers once. This process never does.
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", os.path.dirname(__file__), prepend=os.pathsep)
        patch.setenv("HF_HUB_OFFLINE", "1")
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        multiprocessing.set_forkserver_preload(["verl_jobs"])
        multiprocessing.forkserver.ensure_running()

    @functools.cache
    def home_of(world):
        home = tmp_path_factory.mktemp(f"world-{world}")
        results = plain_ranks.launch("verl_jobs:train_all", world, home=home, cases=WORLDS[world])
        return home, results

    def folder_of(world, case):
        home, results = home_of(world)
        assert not any(isinstance(result, int) for result in results), "a rank failed"
        return home / case

    return folder_of
