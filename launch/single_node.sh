#!/usr/bin/env bash
# One rank per GPU on this machine, or RANKS of them.
# Usage: [RANKS=4] [PORT=29500] launch/single_node.sh CONFIG SCRIPT [ARGUMENTS...]
set -euo pipefail

usage="usage: $0 CONFIG SCRIPT [ARGUMENTS...]"
config=${1:?$usage}
: "${2:?$usage}"
ranks=${RANKS:-$(python -c 'import torch; print(torch.cuda.device_count() or "")')}

exec "$(dirname "$0")/run.sh" "$config" ${ranks:+--num_processes "$ranks"} \
    --main_process_port "${PORT:-29500}" "${@:2}"
