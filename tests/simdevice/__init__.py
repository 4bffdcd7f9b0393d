"""A simulated accelerator, "sim", for machines without a GPU. docs/devices.md lists the rules that it keeps."""
