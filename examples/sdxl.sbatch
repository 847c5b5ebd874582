#!/usr/bin/env bash
# 4K pictures on 8 GPUs: two guidance branches of four bands each.
#SBATCH --job-name=sdxl --nodes=1 --gpus-per-node=8 --cpus-per-task=32 --time=01:00:00
set -euo pipefail
examples/sdxl.sh --prompts prompts.txt --out "samples/$SLURM_JOB_ID"
