"""The gradient noise scale of McCandlish et al. (2018), from the spread between an update's batches.

Batch i holds the share p_i of the update's targets and adds c_i to the gradient G. With k batches,
(sum(|c_i|^2 / p_i) - |G|^2) / (k - 1) is an unbiased estimate of G's variance, for unequal batches too.
"""

import math
from contextlib import ExitStack
from typing import Any

from torch import Tensor

from disttrain.data import MicroBatch
from disttrain.errors import ConfigurationError
from disttrain.events import Events
from disttrain.logs import tags
from disttrain.logs.probes.base import Probe
from disttrain.logs.record import Record
from disttrain.logs.tags import tag_for
from disttrain.losses.global_loss import GlobalLoss
from disttrain.runtime import comm
from disttrain.runtime.devices import read_together
from disttrain.shards import whole_shard
from disttrain.shards.norms import LocalNorms
from disttrain.supervised import Trainer
from disttrain.wording import shown

_JOINED = (
    "NoiseScaleHandler takes an update's batches for independent samples of the gradient, but this loss compares the "
    "samples of all of them. Remove the handler."
)


class NoiseScaleHandler(Probe):
    """Logs `train/noise_scale`: the global batch size, in samples, at which the gradient is half noise.

    Batches much larger than that gain little per sample. An update must have two batches or more, from
    ranks or from accumulation, and the data must be shuffled. While the gradient cannot be told from zero,
    nothing is logged.

    Args:
        tag: Goes in front of every tag.
        smoothing: The weight that earlier measurements keep at each new one. A single one is very noisy.

    Example:
        logger.attach(trainer, NoiseScaleHandler(), Events.ITERATION_COMPLETED(every=10))
    """

    begins_at = Events.ITERATION_STARTED
    # The batches' parts add up to the gradient only until a handler edits it.
    measures_first = True

    def __init__(self, tag: str | None = None, *, smoothing: float = 0.95) -> None:
        if isinstance(smoothing, bool) or not isinstance(smoothing, (int, float)) or not 0 <= smoothing <= 1:
            raise ConfigurationError(f"smoothing must be a number from 0 to 1, but is {shown(smoothing)}.")
        self.tag, self._smoothing = tag, smoothing
        # Running sums of the variance of one sample's gradient, and of the true gradient's squared norm.
        self._noise = self._signal = 0.0
        # By a batch's position: its reduction, and the norms of the pieces of its gradient.
        self._batches: dict[int, tuple[object, list[Tensor]]] = {}
        self._arrives_in_parts = False

    def check_run(self, trainer: Trainer) -> None:
        if isinstance(trainer.loss_fn, GlobalLoss):
            raise ConfigurationError(_JOINED)
        if comm.world.size * trainer.iterator.batches_per_rank < 2:
            raise ConfigurationError(
                "NoiseScaleHandler compares the batches of an update, but there is only one. Use more ranks, or "
                "halve the loader's batch size and pass gradient_accumulation_steps=2."
            )

    def begin(self, trainer: Trainer, cleanup: ExitStack) -> None:
        backend, self._batches, self._arrives_in_parts = trainer.backend, {}, False

        def observe(gradient: Tensor | None) -> None:
            micro = trainer.state.micro_batch
            if gradient is not None and micro is not None and not micro.is_filler:
                # A window that runs again has another reduction.
                if self._batches.get(micro.position, (None,))[0] is not (reduction := trainer.step.loss.reduction):
                    self._batches[micro.position] = reduction, []
                self._batches[micro.position][1].extend(LocalNorms([whole_shard(gradient)], 2).tensors)

        def check_parts() -> None:
            self._arrives_in_parts |= len(set(backend.usage.visited)) < len(backend.usage.visited)

        cleanup.enter_context(backend.observing_gradients(observe))
        cleanup.enter_context(trainer.add_event_handler(Events.BACKWARD_COMPLETED, check_parts))

    def measure(self, trainer: Trainer) -> Record:
        state, window = trainer.state, trainer.window
        if trainer.step.loss.reduction.joins:
            raise ConfigurationError(_JOINED)
        # What a backend shows is not yet divided by the ranks or by the loss scale.
        factor = trainer.step.loss.factor / (comm.world.size * trainer.backend.loss_scale.value())
        shares = {micro.position: _share_of(micro, trainer) for micro in window.local_batches if not micro.is_filler}
        parts = [(shares[position], norms) for position, (_, norms) in self._batches.items() if shares[position]]
        read = iter(read_together([norm for _, norms in parts for norm in norms]))
        local = sum(sum((next(read) * factor) ** 2 for _ in norms) / share for share, norms in parts)
        own = [local, len(parts), self._arrives_in_parts]
        weighted_squares, batches, in_parts = comm.merge("measure the noise scale", own, [sum] * 3)
        if in_parts:
            raise ConfigurationError(
                "NoiseScaleHandler needs each batch's whole gradient, but a parameter's arrives in parts. That "
                "happens to a module that runs twice under FSDP1 or under reentrant activation checkpointing. "
                "Use FSDP2 or DDP with use_reentrant=False, or remove the handler."
            )
        # A backend shows the parts of the model's gradient only, and not those of the loss's parameters.
        squared_norm = math.hypot(*trainer.gradients.norms(2, trainer.backend.trainable_names()).values()) ** 2
        if batches < 2 or not math.isfinite(weighted_squares + squared_norm):
            return Record()
        variance = max(0.0, weighted_squares - squared_norm) / (batches - 1)
        self._noise = self._smoothing * self._noise + variance * state.samples
        self._signal = self._smoothing * self._signal + squared_norm - variance
        return Record({tag_for(self.tag, tags.NOISE_SCALE): self._noise / self._signal} if self._signal > 0 else {})

    def state_dict(self) -> dict[str, Any]:
        return {"noise": self._noise, "signal": self._signal}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._noise, self._signal = state["noise"], state["signal"]


def _share_of(micro: MicroBatch, trainer: Trainer) -> float:
    """The batches of a summed loss all have the weight 1."""
    is_a_sum = trainer.step.objective.counter.adds_up
    return micro.count / (trainer.state.targets or 1.0) if is_a_sum else micro.weight
