"""A model's first weights, read or initialised straight into its shards."""

from disttrain.loading.empty import empty_weights
from disttrain.loading.frozen import frozen
from disttrain.loading.plan import InitialWeights

__all__ = ["InitialWeights", "empty_weights", "frozen"]
