"""Computes the tensors that no file holds, as the constructor would have if the file had been loaded first."""

import functools

import torch
from torch import Tensor

from disttrain.backends.model_info import ModelInfo, plain_name
from disttrain.checkpoint.source import CHUNK, TensorSource
from disttrain.errors import ConfigurationError
from disttrain.loading import empty
from disttrain.loading.history import Draw, Load, RecordedOp, View, draws_of, history_of, replay
from disttrain.loading.matching import Match
from disttrain.runtime import rng

_BUILD_INSIDE = "Build and initialise the whole model, with any adapters, inside `with disttrain.empty_weights():`"


class Initialiser:
    """Finds the recorded operations behind each tensor that is not loaded, and replays them."""

    def __init__(self) -> None:
        # The parameters to compute, and those of them that need a loaded one.
        self.views: dict[str, View] = {}
        self.derived: set[str] = set()
        # Each buffer that was computed from a loaded weight, with its right value.
        self.buffers: list[tuple[Tensor, Tensor]] = []
        self._loads: dict[RecordedOp, Load] = {}
        # The random numbers that a loaded parameter would have been made of.
        self._replaced: dict[Draw, str] = {}

    def find(self, info: ModelInfo, match: Match, source: TensorSource | None, seed: int | None) -> None:
        loaded, parameters = match.loaded, info.parameters()
        if source is not None:
            self._find_loads(parameters, match, source)
        for name, buffer in info.model.named_buffers():
            if plain_name(name) not in loaded:
                self._find_buffer(plain_name(name), buffer)
        for name, parameter in parameters.items():
            if name not in loaded and parameter.is_meta:
                self._find_parameter(name, parameter)
        self._apply_seed(seed)

    def compute(self, name: str) -> Tensor:
        """Return the whole parameter, flat."""
        view = self.views[name]
        whole = view.on(replay(view.memory, self._loads)).reshape(-1)
        if any(chunk.isnan().any() for chunk in whole.split(CHUNK)):
            raise _never_initialised(name)
        return whole

    def _find_loads(self, parameters: dict[str, torch.nn.Parameter], match: Match, source: TensorSource) -> None:
        for name in match.loaded & parameters.keys():
            if (view := empty.origin_of(parameters[name])) is not None and (last := view.memory.last) is not None:
                # Copies of one layer, as in a TransformerEncoder, are not computed from each other.
                if last.function is not torch.ops.aten.clone.default:
                    self._replaced |= dict.fromkeys(draws_of(view.memory, {}), name)
                if view.covers_its_memory and len(last.results) == 1:
                    self._loads[last] = Load(view, functools.partial(match.read, source, name))
        for key, view in match.resized.values():
            assert view.memory.last is not None
            self._loads[view.memory.last] = Load(view, functools.partial(source.read, key))

    def _find_buffer(self, name: str, buffer: Tensor) -> None:
        if buffer.is_meta:
            raise ConfigurationError(
                f"The buffer {name} is on the meta device, and no file holds it. {_BUILD_INSIDE}, which computes the "
                "buffers."
            )
        view = empty.origin_of_buffer(buffer) if self._loads else None
        # The comparison finds an edit after the block, which stands.
        if view is not None and self._is_derived(view) and torch.equal(view.on(replay(view.memory, {})), buffer):
            self.buffers.append((buffer, view.on(replay(view.memory, self._loads))))

    def _find_parameter(self, name: str, parameter: Tensor) -> None:
        if (view := empty.origin_of(parameter)) is None:
            raise ConfigurationError(
                f"{name} is on the meta device, and nothing says what its values are. {_BUILD_INSIDE}, or pass "
                "weights= that hold it."
            )
        if empty.was_edited(parameter):
            raise ConfigurationError(f"{name} was edited while it had no values, so the edit is lost. {_BUILD_INSIDE}.")
        if view.memory.last is None:
            raise _never_initialised(name)
        if others := [self._replaced[draw] for draw in draws_of(view.memory, self._loads) if draw in self._replaced]:
            raise ConfigurationError(
                f"{name} is computed from {others[0]}, which is then changed, so the loaded values would fit neither. "
                "Initialise it by itself, or load the model without empty_weights()."
            )
        self.views[name] = view
        if self._is_derived(view):
            self.derived.add(name)

    def _is_derived(self, view: View) -> bool:
        return any(operation in self._loads for operation in history_of(view.memory, self._loads))

    def _apply_seed(self, given: int | None) -> None:
        """Seed the draws. Without a given seed they keep torch's, so that two models differ as two builds do."""
        draws = [draw for view in self.views.values() for draw in draws_of(view.memory, self._loads)]
        seed = torch.initial_seed() if given is None else given
        blocks = dict.fromkeys(draw.block for draw in draws)
        first_seeds = {block: rng.derive(seed, "weights", number) for number, block in enumerate(blocks)}
        for draw in draws:
            if not draw.is_fixed and (given is not None or seed != draw.block.torch_seed):
                draw.seed = (first_seeds[draw.block] + draw.number) % 2**32


def _never_initialised(name: str) -> ConfigurationError:
    return ConfigurationError(
        f"{name} was allocated, but not all of it was initialised. Initialise it inside `with "
        "disttrain.empty_weights():`, or pass weights= that hold it."
    )
