"""A simulated accelerator, "sim", for machines without a GPU.

Each rank has its own device index, and a new thread starts on index 0.
It has no caching allocator and no sparse tensors.
"""
