#!/usr/bin/env bash
# Builds one wheel for other machines and every Python from 3.12, and puts it in the folder given.
# Further arguments are the Debian packages whose libraries it holds.
set -euo pipefail

out=$(realpath -m "${1:?usage: make-wheel.sh FOLDER [PACKAGE...]}")
cd "$(dirname "$0")/.."
scripts/python-env.sh wheel
PATH=${RELOOM_CACHE:-$HOME/.cache/reloom}/envs/wheel/bin:$PATH
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# The compiler name, flags and relative paths of `make test`, so that ccache hits.
CXX=${CXX:-c++} pip wheel --quiet --no-deps --no-build-isolation --wheel-dir "$work/plain" . \
  -C build-dir=build-wheel -C cmake.define.RELOOM_WERROR=ON -C wheel.py-api=cp312
# The notices of the libraries that are compiled or copied in. auditwheel lists them in RECORD.
python - "$work"/plain/*.whl "${@:2}" <<'END'
import sys, zipfile

with zipfile.ZipFile(sys.argv[1], "a") as wheel:
    for package in sys.argv[2:]:
        wheel.write(f"/usr/share/doc/{package}/copyright", f"reloom/licenses/{package}")
END
# Copies in each library that manylinux does not promise, and tags the oldest glibc that will do.
auditwheel repair --wheel-dir "$work/portable" "$work"/plain/*.whl
wheel=$(echo "$work"/portable/reloom-*-cp312-abi3-manylinux_*.whl)
abi3audit --strict --summary "$wheel"

mkdir -p "$out"
rm -f "$out"/reloom-*.whl
mv "$wheel" "$out"
echo "Wrote $out/$(basename "$wheel")"
