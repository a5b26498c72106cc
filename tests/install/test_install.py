"""Installs Reloom as its users do, and uses it away from the checkout."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]

USE_THE_MODULE = """
import sys, reloom
assert reloom.__file__.startswith(sys.prefix)
reloom.convert("megatron", "back", to="hf")
assert reloom.verify("hf", "back")
print("reloom", reloom.__version__)
"""


def call(*args, cwd, code=0, **variables):
    env = {**os.environ, "PYTHONPATH": "", **{k: str(v) for k, v in variables.items()}}
    result = subprocess.run(args, cwd=cwd, env=env, capture_output=True, text=True)
    assert result.returncode == code, f"{args}\n{result.stdout}\n{result.stderr}"
    return result


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A git repository of the work tree as it is now, committed or not."""
    folder = tmp_path_factory.mktemp("repository")
    call("git", "init", "--quiet", cwd=folder)
    call("git", "--work-tree", ROOT, "add", "--all", cwd=folder)
    author = ["-c", "user.name=Test", "-c", "user.email=test@example.invalid"]
    call("git", *author, "commit", "--no-gpg-sign", "--no-verify", "-m", "Snapshot", cwd=folder)
    call("git", "checkout-index", "--all", cwd=folder)
    return folder


class Venv:
    def __init__(self, folder):
        self.folder, self.bin = folder, folder / "venv/bin"
        call(sys.executable, "-m", "venv", "venv", cwd=folder)

    def pip(self, *args):
        # The compiler name, flags and relative paths of `make test`, so that ccache hits.
        return call(
            self.bin / "pip",
            *args,
            cwd=self.folder,
            CXX=os.environ.get("CXX", "c++"),
            TMPDIR=self.folder,
            CCACHE_BASEDIR=self.folder.parent,
            SKBUILD_BUILD_DIR="build",
            SKBUILD_CMAKE_DEFINE="RELOOM_WERROR=ON",
        )

    def check_reloom(self):
        script = self.bin / "reloom"
        call(script, "sample", "hf", "--model", "tiny-gpt-oss", cwd=self.folder)
        call(script, "convert", "hf", "megatron", "--to", "megatron", cwd=self.folder)
        call(script, "inspect", "./nothing", cwd=self.folder, code=2)
        used = call(self.bin / "python", "-c", USE_THE_MODULE, cwd=self.folder)
        assert used.stdout == call(script, "--version", cwd=self.folder).stdout
        offline = call(script, "inspect", "no/model", cwd=self.folder, code=2, HF_HUB_OFFLINE=1)
        assert "cannot be downloaded" in offline.stderr
        assert "No module named" not in offline.stderr


def test_a_wheel(repository, tmp_path):
    venv = Venv(tmp_path)
    venv.pip("wheel", "--no-deps", repository)
    [wheel] = tmp_path.glob("reloom-*.whl")
    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert {"reloom/py.typed", "reloom/_core.pyi"} <= names
    assert all(name.startswith("reloom/") for name in names)
    shutil.rmtree(repository / "build")
    venv.pip("install", wheel)
    venv.check_reloom()


def test_pip_install_from_a_git_url(repository, tmp_path):
    venv = Venv(tmp_path)
    venv.pip("install", f"git+{repository.as_uri()}")
    venv.check_reloom()


def test_a_cmake_project_finds_the_library(tmp_path):
    build = Path(os.environ.get("RELOOM_COMMAND", ROOT / "build/reloom")).parent
    call("cmake", "--install", build, "--prefix", tmp_path / "first", cwd=tmp_path)
    prefix = (tmp_path / "first").rename(tmp_path / "moved here")
    shutil.copytree(Path(__file__).with_name("consumer"), tmp_path / "consumer")
    call("cmake", "-S", "consumer", "-B", "b", "-GNinja", cwd=tmp_path, CMAKE_PREFIX_PATH=prefix)
    call("cmake", "--build", "b", cwd=tmp_path)
    assert call(tmp_path / "b/consumer", cwd=tmp_path).stdout == "same\nrefused\n"
    call(prefix / "bin/reloom", "verify", "hf", "megatron", cwd=tmp_path)


def test_a_failed_download_says_what_to_install(tmp_path):
    # A proxy setting that cannot be parsed fails the download before any connection is made.
    no_network = {"https_proxy": "http://127.0.0.1:none", "no_proxy": "", "NO_PROXY": ""}
    never = "-DFETCHCONTENT_TRY_FIND_PACKAGE_MODE=NEVER"
    result = call(
        "cmake", "-S", ROOT, "-B", "b", "-GNinja", never, cwd=tmp_path, code=1, **no_network
    )
    assert "apt-get install libhwy-dev" in result.stderr
