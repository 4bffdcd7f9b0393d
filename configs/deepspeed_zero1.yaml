# DeepSpeed ZeRO stage 1: the optimizer state is sharded.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
num_machines: 1
num_processes: 2
deepspeed_config:
  zero_stage: 1
  zero3_init_flag: false
  deepspeed_multinode_launcher: standard
