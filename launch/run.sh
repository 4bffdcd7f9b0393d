#!/usr/bin/env bash
# `accelerate launch --config_file CONFIG ...`, also for a file with an unquoted `mixed_precision: no`.
# YAML reads that as false, on which Accelerate's launcher crashes.
set -euo pipefail

config=${1:?usage: $0 CONFIG [LAUNCHER FLAGS...] SCRIPT [ARGUMENTS...]}
shift
if grep -Eq '^mixed_precision: *no[[:space:]]*(#.*)?$' "$config"; then
    set -- --mixed_precision no "$@"
fi
# Older releases of torch ignore this variable, unless disttrain starts their launcher.
if [ -n "${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-}" ]; then
    exec python -m disttrain.launch --config_file "$config" "$@"
fi
exec accelerate launch --config_file "$config" "$@"
