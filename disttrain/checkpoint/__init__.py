"""One checkpoint format for every layout. `disttrain.handlers.Checkpoint` saves and resumes it."""

from disttrain.checkpoint.weights import export_weights, load_weights

__all__ = ["export_weights", "load_weights"]
