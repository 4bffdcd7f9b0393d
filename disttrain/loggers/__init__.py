"""Writing a run folder that TensorBoard reads."""
