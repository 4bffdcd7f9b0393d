"""The private names that disttrain takes from other libraries, and its patches of them: one module for each library.

Those of DDP, FSDP and DeepSpeed are in `backends/`, and those of torchmetrics and Ignite in `metrics/foreign.py`.
"""
