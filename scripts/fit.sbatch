#!/bin/bash
# Fit one model on 16 GPUs, then predict for every subject: sbatch scripts/fit.sbatch CONFIG FOLDER
#
# The config, its tables and FOLDER must be on a file system that all nodes see. Submitted again after a
# failure, the job goes on from its checkpoint. docs/clusters.md explains each setting.
#SBATCH --job-name=jmjax
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-task=1
#SBATCH --cpus-per-task=8
#SBATCH --mem-per-gpu=32G
#SBATCH --time=02:00:00
set -euo pipefail
config=$1 out=$2

# This script runs on the first node, as does the first process. The coordinator has no password, so this
# name should lead to an address on the cluster's private network.
export JMJAX_LISTEN=$SLURMD_NODENAME
export JMJAX_COORDINATOR=$JMJAX_LISTEN:$((20000 + SLURM_JOB_ID % 10000))

# srun gives each process its rank. With --wait=0 it leaves them to end by themselves, with a message.
srun --wait=0 jmjax fit "$config" --cluster --out "$out" --checkpoint "$out.checkpoint"
srun --wait=0 jmjax predict "$out" --cluster --config "$config" --out "$out/risks.parquet"
