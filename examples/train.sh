#!/usr/bin/env bash
# From captioned pictures to samples on every GPU of this machine:  examples/train.sh photos/ out/photos
set -euo pipefail
src=${1:?give a folder or a pattern of tars} out=${2:?give a folder for the results}
launch=(torchrun --standalone --nproc-per-node gpu)
"${launch[@]}" prep_latents.py --src "$src" --out "$out/latents" --size 256 --buckets
"${launch[@]}" train_dit.py --data "$out/latents" --out "$out/run" --model B --steps 100000 --batch 256
python sample_dit.py --model "$out/run/model" --out "$out/samples" --prompt "a red fox in snow" --per-prompt 16
