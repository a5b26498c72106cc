import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def saves(tmp_path_factory):
    """The folder of all runs. RELOOM_DEEPSPEED_RUNS may name one that was made before."""
    if made := os.environ.get("RELOOM_DEEPSPEED_RUNS"):
        return Path(made)
    folder = tmp_path_factory.mktemp("runs")
    settings = {"DS_ACCELERATOR": "cpu", "TORCHDYNAMO_DISABLE": "1", "HF_HUB_OFFLINE": "1"}
    script = Path(__file__).with_name("deepspeed_jobs.py")
    subprocess.run([sys.executable, script, folder], env=os.environ | settings, check=True)
    return folder
