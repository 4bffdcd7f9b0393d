# FSDP version 2: weights, gradients and optimizer state are sharded.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
num_machines: 1
num_processes: 2
fsdp_config:
  fsdp_version: 2
  fsdp_reshard_after_forward: true
  # One unit per transformer block. For your own blocks, add fsdp_transformer_layer_cls_to_wrap: MyBlock.
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_cpu_ram_efficient_loading: false
