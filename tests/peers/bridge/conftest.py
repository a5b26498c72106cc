import cpu_stack  # isort: skip  # noqa: F401

import functools

import pytest
from bridge_models import parallel_of

import reloom
from judges import families, family_models


def pytest_configure(config):
    config.addinivalue_line("markers", "imports: it needs Megatron-Bridge's own mapping")
    config.addinivalue_line("markers", "multimodal: it needs a vision tower")
    config.addinivalue_line("filterwarnings", r"ignore:::megatron\..*")
    config.addinivalue_line("filterwarnings", r"ignore:.*use of fork\(\)")


def pytest_generate_tests(metafunc):
    """Each case that Bridge builds, and for a test marked `imports` can import itself."""
    cases = [c for c in families.all_cases() if not (c.megatron_refusal or c.cannot_build)]
    if metafunc.definition.get_closest_marker("imports"):
        cases = [case for case in cases if not case.bridge_refusal]
    if metafunc.definition.get_closest_marker("multimodal"):
        cases = [case for case in cases if case.config.get("vision_config")]
    if "sharding" in metafunc.fixturenames:
        metafunc.parametrize("case,sharding", [(c, s) for c in cases for s in c.shardings], ids=str)
    elif "case" in metafunc.fixturenames:
        metafunc.parametrize("case", cases, ids=str)


@pytest.fixture(scope="session")
def build(tmp_path_factory):
    """Gives the named case as transformers builds it."""
    cases = {case.name: case for case in families.all_cases()}
    return functools.cache(lambda n: family_models.build(cases[n], tmp_path_factory.mktemp(n)))


@pytest.fixture
def built(build, case):
    return build(case.name)


@pytest.fixture
def parallel(built, sharding):
    names = reloom.open(built.folder).fingerprint()["parameters"]
    return parallel_of(sharding, any(".experts." in name for name in names))
