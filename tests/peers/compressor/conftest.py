import compressor_runs
import pytest


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Gives the bf16 folder of one of compressor_runs.MODELS. Copy it before changing it."""
    folders = {}

    def tiny(name):
        if name not in folders:
            folders[name] = compressor_runs.save_model(tmp_path_factory.mktemp(name), name)
        return folders[name]

    return tiny


@pytest.fixture(scope="session")
def released(tiny, tmp_path_factory):
    """Gives that model as llm-compressor quantizes it by a preset. Copy it before changing it."""
    folders = {}

    def released(name, preset):
        if (name, preset) not in folders:
            folder = tmp_path_factory.mktemp(f"{name}-{preset}")
            folders[name, preset] = compressor_runs.quantize(tiny(name), folder, preset)
        return folders[name, preset]

    return released
