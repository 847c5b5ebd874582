#!/usr/bin/env bash
# A LoRA of demo.sh's model, for four emoji that it has never seen (Twemoji, CC-BY 4.0).
# Run it from the repository's root after demo.sh; `make demo-lora` runs both.
set -euo pipefail
out=${OUT_DIR:-out/demo}

python examples/emoji.py write-new "$out/new"
python prep_latents.py --src "$out/new" --out "$out/new-latents" --model "$out/run" --size 32
# Half of each batch is old pictures, so that the other prompts stay right. All of those are to be kept.
python train_dit.py --data "$out/new-latents:1" "$out/latents:1" --out "$out/lora" \
    --init "$out/run" --lora-rank 8 --steps 300 --batch 16 --val-samples 0
for prompts in new emoji; do
    python sample_dit.py --model "$out/run" --lora "$out/lora/lora.safetensors" --prompts "$out/$prompts.txt" \
        --out "$out/lora-$prompts" --steps 20 --guidance 1.5 --batch 64 --overwrite
    python examples/emoji.py score "$out/latents" "$out/new-latents" "$out/lora-$prompts"
done

echo "Done. Look at $out/lora-new/sheet.png"
