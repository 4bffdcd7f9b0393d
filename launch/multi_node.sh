#!/usr/bin/env bash
# Run this once on each machine, with NODE_RANK from 0. MAIN_ADDRESS is that of machine 0.
# Usage: NODES=2 NODE_RANK=0 MAIN_ADDRESS=host [RANKS_PER_NODE=8] [PORT=29500] \
#            launch/multi_node.sh CONFIG SCRIPT [ARGUMENTS...]
set -euo pipefail

usage="usage: $0 CONFIG SCRIPT [ARGUMENTS...]"
config=${1:?$usage}
: "${2:?$usage}" "${NODES:?the number of machines}" "${NODE_RANK:?the number of this machine, from 0}"
: "${MAIN_ADDRESS:?the address of machine 0}"
per_node=${RANKS_PER_NODE:-$(python -c 'import torch; print(torch.cuda.device_count() or 1)')}

# Without "standard", a DeepSpeed config makes each machine start all the others over ssh.
exec "$(dirname "$0")/run.sh" "$config" --num_machines "$NODES" --machine_rank "$NODE_RANK" \
    --num_processes $((NODES * per_node)) --main_process_ip "$MAIN_ADDRESS" --main_process_port "${PORT:-29500}" \
    --same_network --deepspeed_multinode_launcher standard "${@:2}"
