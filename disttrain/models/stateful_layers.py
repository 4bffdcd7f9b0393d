"""Layers whose forward pass changes their own state: `spectral_norm` and `Embedding(max_norm=)`."""

from collections.abc import Mapping

from torch import Tensor, nn

from disttrain.compat.torch_internals import power_iteration_vectors


class PowerIteration:
    """Makes `spectral_norm` iterate once per update, by starting each micro-batch from the same vectors."""

    def __init__(self, modules: Mapping[str, nn.Module]) -> None:
        self.slots = [(module, name) for module in modules.values() for name in power_iteration_vectors(module)]
        self._before: list[Tensor] = []
        self._after: list[Tensor] = []

    def begin_window(self) -> None:
        self._before = self._after = [getattr(*slot).clone() for slot in self.slots]

    def after_batch(self) -> None:
        now = [getattr(*slot) for slot in self.slots]
        # A micro-batch that did not call the layer leaves the result of one that did.
        self._after = [
            vector.where((vector != before).any(), after)
            for vector, before, after in zip(now, self._before, self._after, strict=True)
        ]
        self.rewind()

    def rewind(self) -> None:
        self._put(self._before)

    def end_window(self) -> None:
        self._put(self._after)

    def _put(self, vectors: list[Tensor]) -> None:
        for slot, vector in zip(self.slots, vectors, strict=True):
            getattr(*slot).copy_(vector)


def has_max_norm(module: nn.Module) -> bool:
    """Whether looking a row up rescales it. Those edits have a check and a fix of their own."""
    return isinstance(module, (nn.Embedding, nn.EmbeddingBag)) and module.max_norm is not None
