#!/usr/bin/env bash
# A trainer on a GPU node, and a worker on each of several CPU nodes, as one job:
#   sbatch docker/slurm.sh DATA COMMAND...
#   sbatch docker/slurm.sh /scratch/minerl python train.py
# The command finds its `workers` in $SEQLOADER_WORKERS and its `keys` in $SEQLOADER_KEYS.
# Submit from a folder that every node can see, with seqloader on PATH.
#
#SBATCH --job-name=seqloader --nodes=1 --ntasks=1 --cpus-per-task=4 --gpus=1
#SBATCH hetjob
#SBATCH --nodes=2 --ntasks-per-node=1 --cpus-per-task=16 --no-kill
set -euo pipefail

if (($# < 2)); then
    echo "usage: sbatch slurm.sh DATA COMMAND..." >&2
    exit 2
fi
data=$1
shift

port=$((20000 + SLURM_JOB_ID % 10000)) # jobs that share a node differ in their port
cpus=$SLURM_CPUS_PER_TASK_HET_GROUP_1
SEQLOADER_WORKERS=$(
    scontrol show hostnames "$SLURM_JOB_NODELIST_HET_GROUP_1" | sed "s/\$/:$port/" | paste -sd,
)
SEQLOADER_KEYS=$(mktemp -d "$PWD/.seqloader-keys-XXXXXX")
export SEQLOADER_WORKERS SEQLOADER_KEYS

finish() {
    rm -rf "$SEQLOADER_KEYS"
    jobs -p | xargs -r kill || true
    wait
}
trap finish EXIT

seqloader keygen "$SEQLOADER_KEYS" >/dev/null

# The loss of one worker, or of its node, must not end the others. The loader waits for them to
# start, so there is nothing to wait for here.
srun --het-group=1 --cpus-per-task="$cpus" --no-kill --kill-on-bad-exit=0 --wait=0 --label \
    seqloader-worker --root "$data" --bind "0.0.0.0:$port" --keys "$SEQLOADER_KEYS" \
    --processes "$cpus" &

"$@"
