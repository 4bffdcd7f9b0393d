"""An exponential moving average of the weights."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from disttrain import backends
from disttrain.backends.read_only import EmaTeacher
from disttrain.compat.torch_internals import foreach_lerp_
from disttrain.errors import ConfigurationError, require_flag, require_positive
from disttrain.events import Events, EventSpec
from disttrain.runtime import comm
from disttrain.shards import Shard
from disttrain.supervised import Trainer
from disttrain.wording import shown


class EMAHandler:
    """After each applied update, `average += momentum * (weights - average)`. Each rank averages its own shards.

    The average starts from the weights before the first update. Buffers are not averaged.

    Args:
        model: The trainer's model.
        momentum: The share of the new weights.

    Example:
        ema = EMAHandler(model, momentum=0.001).attach(trainer)
        with ema.applied():
            evaluator.run(validation_loader)
    """

    needs_all_ranks = True

    def __init__(self, model: nn.Module, momentum: float = 0.0002) -> None:
        if not isinstance(model, nn.Module):
            raise ConfigurationError(f"EMAHandler takes the model first, but got a {type(model).__name__}.")
        if require_positive("momentum", momentum) >= 1:
            raise ConfigurationError(f"momentum is the share of the new weights, below 1, but is {shown(momentum)}.")
        if momentum > 0.5:
            comm.warn(f"momentum is the share of the new weights. For a decay of {momentum}, pass {1 - momentum:g}.")
        self.momentum = float(momentum)
        self._model = model
        self._backend: backends.DistributedModel | None = None
        # A weight that never trained is its own average, and takes no memory here.
        self._averages: dict[str, Shard] = {}
        self._is_applied = self._unpublished = False
        self._teacher: EmaTeacher | None = None

    def attach(self, trainer: Trainer, name: str = "ema", event: EventSpec = Events.STEP_COMPLETED) -> "EMAHandler":
        """Average at each `event` of `trainer`. `name` tells several averages apart in a checkpoint."""
        backend = backends.backend_of(self._model)
        if backend is None or not isinstance(trainer, Trainer) or trainer.backend is not backend:
            raise ConfigurationError("Attach EMAHandler to the supervised trainer of its model.")
        if not isinstance(name, str):
            raise ConfigurationError(f"name must be a string, but is {shown(name)}. Pass an event as event=.")
        if name in trainer.stateful:
            raise ConfigurationError(f"The name {name!r} is taken on this trainer. Pass another name=.")
        self._backend, trainer.stateful[name] = backend, self
        trainer.add_event_handler(Events.STARTED | Events.ITERATION_STARTED, self._publish)
        trainer.add_event_handler(Events.STARTED, self._update_all_of_the_teacher)
        trainer.add_event_handler(Events.ITERATION_STARTED, self._before_update)
        trainer.add_event_handler(Events.GRADIENTS_CLIPPED, self._before_step)
        trainer.add_event_handler(event, self)
        return self

    def _attached(self) -> backends.DistributedModel:
        if self._backend is None:
            raise ConfigurationError("Call EMAHandler.attach(trainer) first.")
        return self._backend

    def teacher(self, shard: bool = True) -> nn.Module:
        """The average as a model of its own, in eval mode and without gradients. All ranks call this, after `attach`.

        Call it, or any of its modules, from `model_fn` or `loss_fn`, or give it to an evaluator. It has the average
        from before the current update, and the model's buffers from then.

        Args:
            shard: Under FSDP and ZeRO, gather each matrix from the average's shards as it is needed. False keeps a
                whole copy on each rank, which is faster.

        Example:
            teacher = EMAHandler(model, momentum=0.01).attach(trainer).teacher()

            def both(student, x):
                return student(x), teacher(x)
        """
        if self._teacher is None:
            comm.expect_all("EMAHandler.teacher")
            self._teacher = backends.teacher_for(self._attached(), require_flag("shard", shard))
            self._update_all_of_the_teacher()
        return self._teacher.model

    def _update_all_of_the_teacher(self) -> None:
        self._update_the_teacher(self._attached().parameters)

    def _before_update(self) -> None:
        """Refresh the teacher's weights that have no average yet, since a handler may have edited them."""
        if self._teacher is not None:
            self._update_the_teacher(name for name in self._attached().trainable_names() if name not in self._averages)

    def _update_the_teacher(self, changed: Iterable[str]) -> None:
        if self._teacher is None:
            return
        backend = self._attached()
        backend.reshard()
        own = backend.weights(name for name in backend.parameters if name not in self._averages)
        self._teacher.follow({shard.spec.name: shard for shard in own} | self._averages, changed)

    def _before_step(self) -> None:
        if self._is_applied:
            raise ConfigurationError("The trainer cannot step inside `with ema.applied()`.")
        if new := [name for name in self._attached().trainable_names() if name not in self._averages]:
            self._begin(new)
            self._update_the_teacher(new)

    def _begin(self, names: Iterable[str]) -> None:
        for shard in self._attached().weights(names):
            weight = _data(shard)
            # In 16 bits, a small momentum would round to no change.
            average = weight.to(torch.promote_types(weight.dtype, torch.float32), copy=True)
            self._averages[shard.spec.name] = Shard(shard.spec, average)

    def _pairs(self) -> list[tuple[Tensor, Tensor]]:
        pairs = []
        for weight in self._attached().weights(self._averages):
            average = self._averages[weight.spec.name]
            if average.spec is not weight.spec and average.spec != weight.spec:
                raise ConfigurationError("A newer trainer has sharded the model anew. Give it a new EMAHandler.")
            pairs.append((_data(average), _data(weight)))
        return pairs

    def __call__(self) -> None:
        alike: tuple[list[Tensor], list[Tensor]] = [], []
        for average, weight in self._pairs():
            if weight.dtype == average.dtype:
                alike[0].append(average)
                alike[1].append(weight)
            else:  # One at a time, since each needs a wider copy.
                average.lerp_(weight.to(average.dtype), self.momentum)
        if alike[0]:
            foreach_lerp_(*alike, self.momentum)
        self._update_the_teacher(self._averages)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Put the average in the model, and the exact weights back afterwards. All ranks call this, between updates."""
        if self._is_applied:
            yield
            return
        backend = self._attached()
        comm.meet("apply the averaged weights")
        backend.reshard()
        # The originals wait on the host, so that evaluating the average needs no further device memory.
        originals = [weight.to("cpu", copy=True) for _, weight in self._pairs()]
        self._set_shards([average for average, _ in self._pairs()])
        self._publish()
        self._is_applied = True
        try:
            yield
        finally:
            self._is_applied = False
            self._set_shards(originals)
            # After an error, shards are not published: that communicates, and other ranks may be waiting elsewhere.
            if comm.world.size == 1 or not backend.sharded:
                self._publish()
        self._publish()

    def _set_shards(self, values: list[Tensor]) -> None:
        self._attached().reshard()
        for (_, weight), value in zip(self._pairs(), values, strict=True):
            weight.copy_(value)
        self._unpublished = True

    def _publish(self) -> None:
        if self._unpublished:
            self._attached().weights_changed()
            self._unpublished = False

    def state_dict(self) -> dict[str, Any]:
        return {"names": list(self._averages)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._averages = {}
        self._begin(state["names"])

    def checkpoint_shards(self) -> list[Shard]:
        return list(self._averages.values())


def _data(shard: Shard) -> Tensor:
    assert shard.data is not None
    return shard.data
