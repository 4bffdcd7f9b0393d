# A whole model on each rank: one rank per GPU or, without any, CPU ranks.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 2
