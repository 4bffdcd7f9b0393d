# DeepSpeed ZeRO stage 2: gradients and optimizer state are sharded.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
num_machines: 1
num_processes: 2
deepspeed_config:
  zero_stage: 2
  zero3_init_flag: false
  deepspeed_multinode_launcher: standard
