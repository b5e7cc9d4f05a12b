#!/bin/bash
# Tokenize ahead of training, on CPUs: each task of the array takes its share of the files.
#     sbatch launch/prepare.sbatch +experiment=NAME key=value ...
# Give it the `data` keys of the training run. After a failure, submit it again: finished work is kept.
# With DATA_ACTION=stats in the environment, it does the heavy part of `pretrain data stats` instead.
#SBATCH --array=0-15
#SBATCH --cpus-per-task=32
#SBATCH --time=12:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
set -eu
shard=$((SLURM_ARRAY_TASK_ID - SLURM_ARRAY_TASK_MIN))
shards=$((SLURM_ARRAY_TASK_MAX - SLURM_ARRAY_TASK_MIN + 1))

exec pretrain data "${DATA_ACTION:-prepare}" --shard "$shard/$shards" "$@"
