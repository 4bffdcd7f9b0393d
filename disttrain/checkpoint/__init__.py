"""One checkpoint format for every layout. `disttrain.handlers.Checkpoint` saves and resumes it."""

from disttrain.checkpoint.export import export_pretrained, export_weights
from disttrain.checkpoint.weights import load_weights

__all__ = ["export_pretrained", "export_weights", "load_weights"]
