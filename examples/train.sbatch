#!/usr/bin/env bash
# Training on 4 nodes. On pre-emption, or 5 minutes before the time limit, it saves and is requeued.
#SBATCH --job-name=train --nodes=4 --ntasks-per-node=8 --gpus-per-node=8 --cpus-per-task=8 --time=24:00:00
#SBATCH --requeue --open-mode=append --signal=USR1@300
set -euo pipefail
out=run
MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
export MASTER_ADDR MASTER_PORT=29500 WORLD_SIZE=$SLURM_NTASKS

# Slurm starts the ranks itself, so that its signals reach them: torchrun would kill them 30 seconds later.
trap 'echo "pre-empted: waiting for the checkpoint"' TERM
# shellcheck disable=SC2016
srun --kill-on-bad-exit bash -c 'RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID exec "$@"' rank \
    python train_dit.py --data latents --out "$out" --model XL --steps 400000 \
    --batch 2048 --hsdp-shard-dim 8 --save-every 1000

# A run that stopped on a signal exits with 0 and has not written its model yet.
[ -d "$out/model" ] || scontrol requeue "$SLURM_JOB_ID"
