#!/usr/bin/env bash
# 4K pictures on 8 GPUs: two guidance branches of four bands each.
#SBATCH --job-name=sdxl --nodes=1 --ntasks-per-node=8 --gpus-per-node=8 --cpus-per-task=4 --time=01:00:00
srun --kill-on-bad-exit python sample_sdxl.py --prompts prompts.txt --out "samples/$SLURM_JOB_ID" \
    --vae madebyollin/sdxl-vae-fp16-fix --height 2160 --width 3840 --two-pass --compile "$@"
