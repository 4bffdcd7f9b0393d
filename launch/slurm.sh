#!/usr/bin/env bash
# Usage, from the folder that holds launch/: sbatch launch/slurm.sh CONFIG SCRIPT [ARGUMENTS...]
# Five minutes before the time limit, the ranks save and stop, and the job is queued again.
# They also save when the job is preempted, after which it is queued again too, or cancelled.
# The script needs a Checkpoint in a folder that all nodes share.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
# A node's one task holds all its ranks and their loader workers. --mem=0 is all of the node's memory.
#SBATCH --cpus-per-task=32
#SBATCH --mem=0
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

: "${2:?usage: sbatch $0 CONFIG SCRIPT [ARGUMENTS...]}"
export NODES=${SLURM_JOB_NUM_NODES:?start this script with sbatch}
MAIN_ADDRESS=${MAIN_ADDRESS:-$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)}
export MAIN_ADDRESS
# Two jobs may share their first node.
export PORT=${PORT:-$((20000 + SLURM_JOB_ID % 10000))}
# How long the launcher lets its ranks save before it kills them.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-280}

# SLURM signals every process of a step, and kills them all once this shell ends. So it waits for the launcher,
# however many signals cut a wait short.
# USR1 would kill the launcher, so it ignores that and gets a TERM, which it passes on to its ranks. We send at most
# one, since a third TERM makes the launcher stop waiting for them.
# Only node 0 reports such a stop as a failure. Another node that did would end the step while rank 0 still writes.
# shellcheck disable=SC2016 # Each node expands these itself.
on_each_node='
    trap "" USR1
    NODE_RANK=$SLURM_NODEID launch/multi_node.sh "$@" &
    launcher=$!
    told=false
    trap "\$told || kill -TERM $launcher; told=true" USR1
    trap "told=true" TERM
    while kill -0 $launcher 2>/dev/null; do wait $launcher; done
    wait $launcher
    status=$?
    if [ $status -ne 143 ] || [ $SLURM_NODEID -eq 0 ]; then exit $status; fi
'

# srun does not inherit the CPUs per task. Without --kill-on-bad-exit, a dead node leaves the others waiting.
# --export and --wait undo a site's defaults, which could drop the variables above or cut the last node short.
srun --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" --kill-on-bad-exit=1 --export=ALL --wait=0 \
    bash -c "$on_each_node" node "$@" &
step=$!

# srun passes USR1 on to the nodes. On a TERM, it would kill them.
warned=false terminated=false
trap 'warned=true; kill -USR1 "$step" || true' USR1
trap 'terminated=true; kill -USR1 "$step" || true' TERM

# Each signal cuts a wait short.
while kill -0 "$step" 2>/dev/null; do
    wait "$step" || true
done
wait "$step" && status=0 || status=$?

# A preemption's grace time does not signal this script, and SLURM counts a job that ends within it as failed.
is_preempted() {
    [[ $(squeue --noheader --jobs="$SLURM_JOB_ID" --Format=PreemptTime) == *[0-9]* ]]
}

# After a TERM, SLURM decides. It may mean scancel, which a requeue would undo.
if [ "$status" -ne 0 ] && ! $terminated && { $warned || is_preempted; }; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
