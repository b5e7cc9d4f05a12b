#!/bin/bash
# One node, with pretrain's own launcher. From a shell where `pretrain` works:
#     sbatch launch/one_node.sbatch RUN +experiment=NAME key=value ...
# Options before the script's name override the lines below.
#SBATCH --nodes=1
#SBATCH --gpus-per-node=8
#SBATCH --mincpus=32
#SBATCH --time=24:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -eu
export RUN=${1:?Give the run directory, and then the overrides.}
set -- "${@:2}" "run.dir=\${oc.env:RUN}"  # through the environment, any path stays text
gpus=${SLURM_GPUS_ON_NODE:-${SLURM_GPUS_PER_NODE:-1}}  # before SLURM 21.08 only the second, as [TYPE:]COUNT
ranks=${RANKS_PER_NODE:-${gpus##*:}}

# At SIGUSR1, 300 s before the time limit, `supervise` has the ranks save, and requeues the job.
# `exec` lets the signal reach it.
exec pretrain supervise "$RUN" -- pretrain train --nproc "$ranks" "$@"
