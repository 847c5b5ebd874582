#!/usr/bin/env bash
# demo_lora.sh's model and LoRA, distilled into 4 steps without guidance.
# Run it from the repository's root after demo_lora.sh; `make demo-distill` runs all three.
set -euo pipefail
out=${OUT_DIR:-out/demo}

cat "$out/new.txt" "$out/emoji.txt" > "$out/all.txt"
# This model has memorised its pictures, so a prompt that is held out would tell nothing.
python distill_dit.py --model "$out/run" --lora "$out/lora/lora.safetensors" --prompts "$out/all.txt" \
    --guidance 1.5 --steps 300 --val-samples 0 --out "$out/fast"
for prompts in new emoji; do
    python sample_dit.py --model "$out/fast" --prompts "$out/$prompts.txt" --out "$out/fast-$prompts" --overwrite
    python examples/emoji.py score "$out/latents" "$out/new-latents" "$out/fast-$prompts"
done

echo "Done. Look at $out/fast/report.png"
