# Replicas that are each sharded over some of the ranks. On more or fewer ranks, the number of replicas follows.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
num_machines: 1
num_processes: 4
fsdp_config:
  fsdp_version: 2
  fsdp_reshard_after_forward: true
  # One unit per transformer block. For your own blocks, add fsdp_transformer_layer_cls_to_wrap: MyBlock.
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_cpu_ram_efficient_loading: false
parallelism_config:
  parallelism_config_dp_replicate_size: 2
  parallelism_config_dp_shard_size: 2
