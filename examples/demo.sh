#!/usr/bin/env bash
# The stages on 64 emoji (Twemoji, CC-BY 4.0). Copy it and edit the flags.
# Run it from the repository's root with the packages installed; `make demo` does both.
set -euo pipefail
out=${OUT_DIR:-out/demo}

echo "== 1. Pictures and captions to latent shards"
python examples/emoji.py write "$out/emoji"
python prep_latents.py --src "$out/emoji" --out "$out/latents" \
    --vae pixels --size 32 --t5 google/flan-t5-small --t5-len 8 --clip none

echo "== 2. Training"
# The last two flags suit a model that only memorises. Leave them out for pictures of your own.
python train_dit.py --data "$out/latents" --out "$out/run" --model tiny --steps 500 --batch 32 --lr 0.012 \
    --shift 1 --plain-start

echo "== 3. Sampling"
python sample_dit.py --model "$out/run/model" --prompts "$out/emoji.txt" --out "$out/samples" \
    --steps 20 --guidance 1.5 --batch 64 --overwrite
python examples/emoji.py score "$out/latents" "$out/samples"

echo "== 4. A TensorRT engine"
stop_at=()
if ! python -c "import tensorrt" 2>/dev/null && ! python -c "import tensorrt_rtx" 2>/dev/null; then
    echo "TensorRT is not installed, so this stops at the checked ONNX file"
    stop_at=(--export-only)
fi
python build_trt.py --dit "$out/run/model" --out "$out/engines" --dtype fp32 ${stop_at[@]+"${stop_at[@]}"}

echo "== 5. SDXL in two bands"
device=$(python -c "import torch; print('cuda' if torch.cuda.device_count() > 1 else 'cpu')")
python -m examples.small_sdxl write "$out/sdxl"
OMP_NUM_THREADS=1 torchrun --nproc-per-node 2 --master-addr 127.0.0.1 --master-port "${PORT:-29517}" \
    sample_sdxl.py --model "$out/sdxl" --out "$out/sdxl-samples" --device "$device" --dtype fp32 \
    --prompt "a photo of a cat" --steps 12 --height 256 --width 256 --sync exact --no-split-batch --overwrite
python -m examples.small_sdxl compare "$out/sdxl" "$out/sdxl-samples/00000.png"

echo "Done. Look at $out/samples/sheet.png"
