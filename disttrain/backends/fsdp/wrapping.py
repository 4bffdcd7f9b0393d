"""Chooses what FSDP wraps: units that share no weight, and no parameter that it would refuse."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager

import torch
from torch import nn

from disttrain.backends.model_info import ModelInfo, plain_name
from disttrain.compat import transformers_internals
from disttrain.compat.torch_internals import uncompiled
from disttrain.models.tensors import copy_from_first_rank, reserve, sum_gradients
from disttrain.runtime import comm

_TORCH_BLOCKS = (nn.TransformerEncoderLayer, nn.TransformerDecoderLayer)
_GETTERS = ("get_input_embeddings", "get_output_embeddings")


class Wrapping:
    """Finds units that keep each tied weight in one of them."""

    def __init__(self, info: ModelInfo) -> None:
        self._model = info.model
        # A shared module has several paths.
        self._paths: dict[nn.Module, set[str]] = defaultdict(set)
        for path, module in self._model.named_modules(remove_duplicate=False):
            self._paths[module].add(plain_name(path))
        # The names of each tied parameter.
        self._ties: dict[str, set[str]] = {name: {name} for name in info.aliases.values()}
        for alias, name in info.aliases.items():
            self._ties[name].add(alias)

    def block_classes(self) -> list[str]:
        """The classes that become units, if the config names none. A tied weight stays with the root."""
        named = transformers_internals.block_classes(self._model)
        if named:
            blocks = [module for module in self._paths if _class_names(module) & set(named)]
        else:
            blocks = [module for module in self._paths if isinstance(module, _TORCH_BLOCKS)]
        tied = {name for block in blocks if self._splits_a_tie([block]) for name in _class_names(block)}
        return sorted({type(block).__name__ for block in blocks if not named or type(block).__name__ in named} - tied)

    @contextmanager
    def embeddings_hidden_if_unfit(self, block_classes: Collection[str] | None) -> Iterator[None]:
        """Hide embeddings that make no sound unit. Accelerate wraps a model's embeddings, whatever the policy says.

        `block_classes` is None under a policy that goes by size, where any module around them may be a unit.
        """
        attributes = vars(uncompiled(self._model))
        hidden = [] if self._embeddings_fit(block_classes) else [name for name in _GETTERS if name not in attributes]
        attributes.update(dict.fromkeys(hidden, lambda: None))
        try:
            yield
        finally:
            for name in hidden:
                del attributes[name]

    def _embeddings_fit(self, block_classes: Collection[str] | None) -> bool:
        try:
            found = [getattr(self._model, name)() for name in _GETTERS if hasattr(self._model, name)]
        except (NotImplementedError, AttributeError):  # Models of sound and images may have none.
            return False
        embeddings = [module for module in found if module is not None]
        if not all(isinstance(module, nn.Module) and module in self._paths for module in embeddings):
            return False
        if block_classes is None:
            return not embeddings
        blocks = [module for module in self._paths if _class_names(module) & set(block_classes)]
        in_blocks = {module for block in blocks for module in block.modules()}
        # Accelerate joins the two only if their `weight` is one. A wrapper, such as peft's, can hide a tie from that.
        weights = [getattr(module, "weight", None) for module in embeddings]
        are_joined = all(weight is not None and weight is weights[0] for weight in weights)
        units = [embeddings] if are_joined else [[module] for module in embeddings]
        return in_blocks.isdisjoint(embeddings) and not any(map(self._splits_a_tie, units))

    def _splits_a_tie(self, unit: list[nn.Module]) -> bool:
        prefixes = tuple(f"{path}.".lstrip(".") for module in unit for path in self._paths[module])
        return any(len({name.startswith(prefixes) for name in names}) > 1 for names in self._ties.values())


def _class_names(module: nn.Module) -> set[str]:
    """The names of the class and of its bases, since Accelerate also wraps a named class's subclasses."""
    return {kind.__name__ for kind in type(module).__mro__}


class Scalars:
    """The parameters without a dimension or without elements. FSDP refuses them, so they stay whole on each rank."""

    def __init__(self, info: ModelInfo, device: torch.device) -> None:
        self.parameters = {
            name: parameter
            for name, parameter in info.parameters().items()
            if not parameter.ndim or not parameter.numel()
        }
        self._device = device
        names = {name: name for name in self.parameters} | info.aliases
        self._slots = [(info.owner(path), name) for path, name in names.items() if name in self.parameters]

    @contextmanager
    def hidden(self) -> Iterator[None]:
        """Hide them while FSDP shards the model. Afterwards they are on the device, with rank 0's values."""
        for slot, _ in self._slots:
            setattr(*slot, None)
        try:
            yield
        finally:
            for slot, name in self._slots:
                setattr(*slot, self.parameters[name])
        for parameter in self.parameters.values():
            if parameter.is_meta:
                reserve(parameter, self._device)
            parameter.data = parameter.data.to(self._device)
        if comm.world.size > 1:
            copy_from_first_rank(list(self.parameters.values()), self._device)

    @torch.no_grad()
    def average_gradients(self) -> None:
        trainable = [parameter for parameter in self.parameters.values() if parameter.requires_grad]
        if trainable and comm.world.size > 1:
            sum_gradients(trainable, self._device)
            for parameter in trainable:
                if parameter.grad is not None:
                    parameter.grad /= comm.world.size
