#!/usr/bin/env bash
# Takes a sample MXFP4 GPT-OSS to Megatron and back, with the reloom binary given.
set -euo pipefail

binary=$(realpath "${1:?usage: demo.sh RELOOM}")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

reloom() {
  printf '\n$ reloom %s\n' "$*"
  "$binary" "$@"
}

reloom sample mxfp4 --model tiny-gpt-oss
reloom inspect mxfp4
reloom convert mxfp4 megatron --to megatron
reloom convert megatron hf --to hf
reloom verify mxfp4 hf
