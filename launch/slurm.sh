#!/usr/bin/env bash
# Usage, from the folder that holds launch/: sbatch launch/slurm.sh CONFIG SCRIPT [ARGUMENTS...]
# Five minutes before the time limit, the ranks save and stop, and the job is queued again.
# The script needs a Checkpoint in a folder that all nodes share.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

export NODES=$SLURM_JOB_NUM_NODES
MAIN_ADDRESS=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
export MAIN_ADDRESS
# How long the launcher lets its ranks save before it kills them.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=280

# USR1 would kill the launcher, so it ignores that and gets a TERM, which it passes on to its ranks.
# shellcheck disable=SC2016 # Each node expands these itself.
on_each_node='
    trap "" USR1
    NODE_RANK=$SLURM_NODEID launch/multi_node.sh "$@" &
    launcher=$!
    trap "kill -TERM $launcher" USR1
    wait $launcher || wait $launcher
'

warned=false
trap 'warned=true; kill -USR1 "$step"' USR1
srun bash -c "$on_each_node" node "$@" &
step=$!

status=0
wait "$step" || status=$?
if $warned; then
    # The signal cut the first wait short.
    wait "$step" && status=0 || status=$?
    [ "$status" -eq 0 ] || scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
