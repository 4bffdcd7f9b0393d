distributed_type: DEEPSPEED
num_processes: 2
deepspeed_config:
  zero3_init_flag: false
