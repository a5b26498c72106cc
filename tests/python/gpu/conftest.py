import pytest
import torch


@pytest.fixture(scope="session")
def device():
    return "cuda" if torch.cuda.is_available() else "cpu"


def pytest_runtest_setup(item):
    if item.get_closest_marker("needs_gpu") and not torch.cuda.is_available():
        pytest.skip("there is no GPU")
