#!/usr/bin/env bash
# Training on 4 nodes. On pre-emption, or 5 minutes before the time limit, it saves and is requeued.
#SBATCH --job-name=train --nodes=4 --ntasks-per-node=8 --gpus-per-node=8 --cpus-per-task=8 --time=24:00:00
#SBATCH --requeue --open-mode=append --signal=USR1@300
trap 'echo "stopping: waiting for the checkpoint"' TERM # or the job would end with this shell
srun --kill-on-bad-exit python train_dit.py --requeue --data latents --out run \
    --model XL --steps 400000 --batch 2048 --hsdp-shard-dim 8 "$@"
