#!/usr/bin/env bash
# Makes or refreshes the Python environment NAME in $RELOOM_CACHE/envs/NAME, from
# tests/envs/NAME.txt and, without their dependencies, the packages in tests/envs/NAME.no-deps.txt.
set -euo pipefail

name=${1:?usage: python-env.sh NAME}
cache=${RELOOM_CACHE:-$HOME/.cache/reloom}
env=$cache/envs/$name
uv=$cache/uv/bin/uv
python_version=3.12 # What megatron-core needs.
cd "$(dirname "$0")/../tests/envs"

install_uv() {
  # Debian's own python3 has no venv module until python3-venv is installed.
  python3 -c 'import ensurepip' 2>/dev/null || ../../scripts/install-packages.sh python3-venv
  python3 -m venv --clear "$cache/uv"
  "$cache/uv/bin/pip" install --quiet uv
}

# Prints an interpreter's path, or else a version for uv to download.
find_python() {
  local candidate probe='import os, sys, sysconfig
os.stat(sysconfig.get_path("include") + "/Python.h")
print(sys.executable)'
  for candidate in "python$python_version" \
    "${PYENV_ROOT:-$HOME/.pyenv}/versions/$python_version".*/bin/python "$cache/python/bin/python"; do
    # A pyenv shim is on PATH even when its version is not selected, and the module needs headers.
    "$candidate" -c "$probe" 2>/dev/null && return
  done
  if command -v micromamba >/dev/null && micromamba create --quiet --yes --prefix "$cache/python" \
    --override-channels --channel conda-forge "python=$python_version" >&2; then
    echo "$cache/python/bin/python"
  else
    echo "$python_version"
  fi
}

lists=("$name.txt")
[[ -f $name.no-deps.txt ]] && lists+=("$name.no-deps.txt")
wanted=$(sha256sum "${lists[@]}")

# Several checkouts may share the cache.
mkdir -p "$cache/envs"
exec 9>"$cache/envs/.$name.lock"
flock 9
[[ -x $env/bin/python && $(cat "$env/.installed" 2>/dev/null) == "$wanted" ]] && exit 0

echo "Setting up $env" >&2
[[ -x $uv ]] || install_uv
[[ -x $env/bin/python ]] || "$uv" venv --quiet --clear --python "$(find_python)" "$env"
"$uv" pip install --quiet --python "$env" --requirement "$name.txt"
if [[ -f $name.no-deps.txt ]]; then
  "$uv" pip install --quiet --python "$env" --no-deps --requirement "$name.no-deps.txt"
fi
echo "$wanted" >"$env/.installed"
