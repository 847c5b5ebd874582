#!/usr/bin/env bash
# 4K pictures on every GPU of this machine:  examples/sdxl.sh --prompt "a harbour at dawn" --out samples
set -euo pipefail
torchrun --standalone --nproc-per-node gpu sample_sdxl.py \
    --vae madebyollin/sdxl-vae-fp16-fix --height 2160 --width 3840 --two-pass --compile "$@"
