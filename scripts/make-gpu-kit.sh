#!/usr/bin/env bash
# Gathers the GPU kit around a wheel from make-wheel.sh. See docs/gpu.md.
set -euo pipefail

wheel=$(realpath "${1:?usage: make-gpu-kit.sh WHEEL}")
cd "$(dirname "$0")/.."
kit=dist/gpu-kit
most_mib=40

rm -rf "$kit"
mkdir -p "$kit/wheels"
cp "$wheel" "$kit/wheels"
"${RELOOM_CACHE:-$HOME/.cache/reloom}/envs/wheel/bin/pip" download --quiet --no-deps \
  --only-binary :all: --requirement tests/envs/bare.carried.txt --dest "$kit/wheels"
tar --create --exclude __pycache__ LICENSE pyproject.toml bench/gpu.py tests/fixtures/hf \
  tests/python/{conftest.py,gpu,judges} | tar --extract --directory "$kit"
install scripts/gpu_kit.py "$kit/run.py"
git describe --always --dirty >"$kit/COMMIT" 2>/dev/null || echo unknown >"$kit/COMMIT"

mib=$(du --summarize --apparent-size --block-size 1M "$kit" | cut -f 1)
if ((mib >= most_mib)); then
  echo "$kit takes $mib MiB, and must stay under $most_mib" >&2
  exit 1
fi
echo "Wrote $kit ($mib MiB). Copy it to a machine with a GPU, and there: python3 gpu-kit/run.py"
