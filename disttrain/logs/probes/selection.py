"""Which parameters a logging handler covers, and under which tags."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from disttrain import backends, wording
from disttrain.backends import DistributedModel, Parameters, submodules
from disttrain.backends.model_info import plain_name, refuse_wrapped
from disttrain.engine import Engine
from disttrain.errors import ConfigurationError, require_count
from disttrain.logs.tags import logged_names
from disttrain.runtime import comm
from disttrain.shards import Shard, whole_shard
from disttrain.supervised import Trainer
from disttrain.supervised.views import Weights

Whitelist = str | Sequence[str] | Callable[[str, Any], bool] | None


def require_module(model: Any) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise ConfigurationError(f"model must be a torch.nn.Module, but is a {type(model).__name__}.")
    return model


def path_in(backend: DistributedModel, model: nn.Module) -> str | None:
    """Return the prefix of `model`'s names in the backend's model, or None if it is no part of that."""
    unwrapped = {id(module) for name, module in model.named_modules() if not plain_name(name)}
    found = (name for name, module in backend.info.modules.items() if id(module) in unwrapped)
    return next((f"{name}." if name else "" for name in found), None)


def choose(whitelist: Whitelist, candidates: Mapping[str, Any], what: str) -> list[str]:
    """Return the names that the whitelist matches, and raise if there are none."""
    if whitelist is None:
        chosen = list(candidates)
    elif callable(whitelist):
        chosen = [name for name, candidate in candidates.items() if whitelist(name, candidate)]
    else:
        pieces = [whitelist] if isinstance(whitelist, str) else whitelist
        if not isinstance(pieces, (list, tuple, set, frozenset)) or not all(isinstance(part, str) for part in pieces):
            raise ConfigurationError(
                f"whitelist must be a list of substrings or a function (name, {what}) -> bool, but is "
                f"{wording.shown(whitelist)}."
            )
        chosen = [name for name in candidates if any(part in name for part in pieces)]
        if chosen and (unused := [part for part in pieces if not any(part in name for name in chosen)]):
            comm.warn(f"The whitelist's {unused[0]!r} is in no {what}'s name.")
    if not candidates:
        raise ConfigurationError(f"The model has no {what} to log.")
    if not chosen:
        examples = ", ".join(list(candidates)[:5])
        if len(candidates) > 5:
            examples += ", ..."
        raise ConfigurationError(f"The whitelist {whitelist!r} matches no {what}. Their names are {examples}.")
    return chosen


class Selection:
    """The chosen parameters of a model or of a part of one, by the names that the model gives them.

    A trainer's whole model also stands for those of the loss that its optimizers hold.
    """

    def __init__(self, model: nn.Module, whitelist: Whitelist, depth: int | None) -> None:
        self._model, self._whitelist = require_module(model), whitelist
        self._depth = None if depth is None else require_count("depth", depth)
        self._parameters = backends.parameters_of(model)
        # From each chosen parameter's name in the backend to its name in `model`, as that is logged.
        self._names: dict[str, str] = {}
        if self._parameters is not None:
            self._select()
            return
        # The whitelist is checked now, for an early error. But flat or empty parameters may be shards, whose shapes
        # mislead.
        found = {plain_name(name): p for name, p in model.named_parameters(remove_duplicate=False)}
        look_whole = any(p.ndim > 1 for p in found.values()) and all(p.numel() for p in found.values())
        if look_whole or not callable(whitelist):
            self._choose({name: _meta_parameter(p.shape, p.dtype, p.requires_grad) for name, p in found.items()})

    def locate(self, engine: Engine) -> Parameters | None:
        """Find the parameters that hold the model's. None means that no trainer has prepared it."""
        trainers = (found.step.parameters for found in (engine, *Engine.running) if isinstance(found, Trainer))
        own = backends.parameters_of(self._model)
        parameters: Parameters | None
        if own is not None:
            parameters = next((found for found in trainers if found.backend is own.backend), own)
        else:
            around = (getattr(found.step, "backend", None) for found in (engine, *Engine.running))
            others = [found for found in around if isinstance(found, DistributedModel)]
            others += submodules.owners_of(self._model)
            candidates = [*trainers, *map(Parameters, others)]
            parameters = next((found for found in candidates if self._path_in(found) is not None), None)
        if parameters != self._parameters or not self._names:
            self._parameters = parameters
            self._select()
        return parameters

    def _path_in(self, parameters: Parameters) -> str | None:
        """As `path_in`, but the module may also be the loss, or a part of it."""
        if (path := path_in(parameters.backend, self._model)) is not None:
            return path
        names = {id(parameter): plain_name(name) for name, parameter in self._model.named_parameters()}
        return next((path.removesuffix(names[id(p)]) for path, p in parameters.of_loss.items() if id(p) in names), None)

    def require_trained_by(self, trainer: Trainer, handler: object) -> None:
        if self.locate(trainer) != trainer.step.parameters:
            raise ConfigurationError(
                f"{type(handler).__name__} was given a model that this trainer does not train. Pass the "
                "trainer's model, or one of its modules."
            )

    def _select(self) -> None:
        parameters = self._parameters
        if parameters is None:
            submodules.refuse_shards(self._model, "Pass the trainer's model, and choose with a whitelist.")
            refuse_wrapped(self._model)
            first = {id(parameter): name for name, parameter in self._model.named_parameters()}
            found = self._model.named_parameters(remove_duplicate=False)
            stored = {plain_name(name): first[id(parameter)] for name, parameter in found}
        else:
            prefix = self._path_in(parameters) or ""
            everything = {name: name for name in parameters.by_name} | parameters.backend.info.aliases
            stored = {path.removeprefix(prefix): name for path, name in everything.items() if path.startswith(prefix)}
        candidates: dict[str, Any] = stored
        if callable(self._whitelist):
            candidates = {shown: self._meta_parameter_for(name) for shown, name in stored.items()}
        chosen = {stored[shown] for shown in self._choose(candidates)}
        self._names, logged = {}, logged_names(stored)
        for shown, name in stored.items():
            if name in chosen:
                self._names.setdefault(name, logged[shown])

    def _choose(self, candidates: Mapping[str, Any]) -> list[str]:
        try:
            return choose(self._whitelist, candidates, "parameter")
        except RuntimeError as error:
            if "meta" not in str(error).lower() or isinstance(error, ConfigurationError):
                raise
            raise ConfigurationError(
                "A whitelist function cannot read a parameter's values, since no rank need hold them all. "
                "Choose by name, shape or requires_grad."
            ) from error

    def _meta_parameter_for(self, name: str) -> nn.Parameter:
        if (parameters := self._parameters) is None:
            real = self._model.get_parameter(name)
            return _meta_parameter(real.shape, real.dtype, real.requires_grad)
        shape, dtype = parameters.spec(name).shape, parameters.master_dtype(name)
        return _meta_parameter(shape, dtype, parameters.by_name[name].requires_grad)

    def names(self) -> list[str]:
        return list(self._names)

    def trainable_names(self) -> list[str]:
        assert self._parameters is not None
        return [name for name in self._parameters.trainable_names() if name in self._names]

    def weights(self) -> list[Shard]:
        if self._parameters is not None:
            return self._parameters.weights(self._names)
        owned = comm.world.rank == 0
        return [whole_shard(self._model.get_parameter(name).detach(), name, owned) for name in self._names]

    def whole_weight(self, name: str) -> Tensor:
        if self._parameters is not None:
            return Weights(self._parameters).full(name)
        return self._model.get_parameter(name).detach().clone()

    def group(self, shards: Iterable[Shard]) -> dict[str, list[int]]:
        """Map each logged name to the indices of its shards."""
        groups: dict[str, list[int]] = {}
        for index, shard in enumerate(shards):
            shown = self._names[shard.spec.name]
            if self._depth is not None:
                shown = ".".join(shown.split(".")[:-1][: self._depth]) or shown
            groups.setdefault(shown, []).append(index)
        return groups


def _meta_parameter(shape: Sequence[int], dtype: torch.dtype, requires_grad: bool) -> nn.Parameter:
    """Make a parameter of the full shape without values, for a whitelist. A rank's own may be flat, or empty."""
    return nn.Parameter(torch.empty(tuple(shape), dtype=dtype, device="meta"), requires_grad)
