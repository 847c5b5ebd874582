#!/usr/bin/env bash
# Prep as an array job: 12 jobs of 50 source shards, into one folder. Submit it again to finish what is missing.
#SBATCH --job-name=prep --array=0-11 --gpus-per-node=1 --cpus-per-task=16 --mem=32G --time=04:00:00 --requeue
set -euo pipefail
per_job=${PER_JOB:-50}
python prep_latents.py --out latents --tmp "${TMPDIR:-/tmp}" \
    --start $((SLURM_ARRAY_TASK_ID * per_job)) --end $(((SLURM_ARRAY_TASK_ID + 1) * per_job)) "$@"
