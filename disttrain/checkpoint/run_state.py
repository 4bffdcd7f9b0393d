"""Everything that a run needs to go on, out of an engine and back into it. All ranks call these."""

from typing import Any

from torch import Tensor

from disttrain.backends import Backend
from disttrain.checkpoint import metric_state, model_state, objects, optimizer_state, plain
from disttrain.checkpoint.folder import Position
from disttrain.checkpoint.reading import Stored
from disttrain.checkpoint.saving import Snapshot
from disttrain.errors import CheckpointError
from disttrain.runtime import comm
from disttrain.shards import Shard, whole_shard

_FIRST_SETTINGS = "$optimizer"


class RunState:
    """`engine` is a trainer, or a plain Engine, which has no model of its own.

    An object in `engine.stateful` with a `checkpoint_shards()` method has those stored like weights. They are
    filled in after its `load_state_dict`.
    """

    def __init__(self, engine: Any) -> None:
        self._engine = engine
        self._backend: Backend | None = getattr(engine, "backend", None)
        self._trainable_at_first = self._trainable()
        # What a trainer has prepared is stored through its backend, whatever else refers to it.
        self._preparer = None if self._backend else engine.accelerator

    def _trainable(self) -> dict[str, bool]:
        return {name: p.requires_grad for name, p in self._backend.parameters.items()} if self._backend else {}

    def _global_batch(self) -> int | None:
        feed = self._engine.feed
        size: int | None = feed.source.batch_size and feed.source.batch_size * feed.batches_per_rank * comm.world.size
        return size

    def position(self) -> Position:
        counters = self._engine.state_dict()
        return Position(counters["iteration"], counters["epoch"], counters["in_epoch"] is None)

    def require_plain(self, to_save: dict[str, Any]) -> None:
        """Fail at the start on what would fail the first save."""
        states = {
            f"to_save[{name!r}].state_dict()": objects.capture(name, found, self._preparer)[0]
            for name, found in to_save.items()
        }
        with comm.failing_together("check the state to save", CheckpointError):
            if self._backend is not None:
                states["lr_scheduler"] = self._engine.schedule.capture()
                states["The model's extra state"] = self._backend.inventory.extra_state()
            for where, state in states.items():
                plain.encode(state, where, {})

    def capture(self, position: Position, score: float | None) -> Snapshot:
        engine, backend = self._engine, self._backend
        shards: dict[str, Shard] = {}
        state = {
            "engine": engine.state_dict(),
            "metrics": {name: value for name, value in engine.state.metrics.items() if plain.is_plain(value)},
            "objects": {metric_state.SETTINGS: metric_state.capture_settings(engine)},
        }
        for name, found in engine.stateful.items():
            state["objects"][name], own = objects.capture(name, found, self._preparer)
            shards |= own
        if backend is not None:
            state["model"], weights = model_state.capture(backend)
            state["optimizer"], moments = optimizer_state.capture(backend)
            state["scheduler"] = engine.schedule.capture()
            state["objects"][_FIRST_SETTINGS] = engine.schedule.first_settings
            state["loss_scale"] = backend.loss_scale()
            state["requires_grad"] = dict(sorted(self._trainable().items() - self._trainable_at_first.items()))
            shards |= weights | moments
        encoded = None
        with comm.failing_together("collect the state to save", CheckpointError):
            shards |= self._shards_of_objects(list(engine.stateful))
            if comm.world.rank == 0:
                arrays: dict[str, Tensor] = {}
                encoded = plain.encode(state, "state", arrays)
                shards |= {key: whole_shard(array, key) for key, array in arrays.items()}
            owned = {
                key: Shard(shard.place, shard.data.detach().to_dense())
                for key, shard in shards.items()
                if shard.data is not None and shard.place.owned and (shard.place.length or not shard.place.numel)
            }
        summary = {
            "iteration": position.iteration,
            "epoch": position.epoch,
            "score": score,
            "backend": backend and backend.name,
            "ranks": comm.world.size,
            "global_batch_size": self._global_batch(),
        }
        return Snapshot(position, owned, encoded, summary)

    def _shards_of_objects(self, names: list[str]) -> dict[str, Shard]:
        return {
            f"objects/{name}/{shard.place.name}": shard
            for name in names
            for shard in getattr(self._engine.stateful[name], "checkpoint_shards", tuple)()
        }

    def restore(self, stored: Stored) -> None:
        engine, backend, state = self._engine, self._backend, stored.state
        # Whatever can refuse the checkpoint comes before the first change to the model.
        with comm.failing_together(f"load {stored.path}", CheckpointError):
            if backend is not None:
                model_state.require_same_model(stored, backend.inventory)
                optimizer_state.require_same_optimizer(stored, backend)
                engine.schedule.require_same_kind(state["scheduler"], stored.path)
            elif "model" in state:
                raise CheckpointError(f"{stored.path} is a supervised trainer's checkpoint. Choose another folder.")
            engine.load_state_dict(state["engine"])
        metric_state.drop_other_metrics(engine, stored)
        engine.state.metrics = state["metrics"]
        if backend is not None:
            applied = engine.state.iteration - engine.state.skipped_updates
            engine.schedule.compare(state["scheduler"], applied, stored.path)
            if _FIRST_SETTINGS in state["objects"]:
                engine.schedule.compare_settings(state["objects"][_FIRST_SETTINGS], stored.path)
            self._restore_training(stored, backend)
        names = [name for name in engine.stateful if name in state["objects"]]
        for name in names:
            objects.restore(name, engine.stateful[name], stored, self._preparer)
        with comm.failing_together(f"load {stored.path}", CheckpointError):
            stored.tensors.read_into(self._shards_of_objects(names))
        then, now = stored.manifest["global_batch_size"], self._global_batch()
        if then and now and then != now:
            comm.warn(
                f"The checkpoint was trained with a global batch of {then}, and this run uses {now}, so its updates "
                f"differ from an unbroken run's. Pass global_batch_size={then} to keep them."
            )

    def _restore_training(self, stored: Stored, backend: Backend) -> None:
        state = stored.state
        backend.settle()
        with comm.failing_together(f"load {stored.path}", CheckpointError):
            # The handler that froze or unfroze these will not fire again.
            for name, trainable in state["requires_grad"].items():
                backend.parameters[name].requires_grad_(trainable)
            backend.modes.load(state["model"].get("modes", {}))
            model_state.restore(stored, backend.inventory, backend.weights())
            self._engine.schedule.restore(state["scheduler"])
            optimizer_state.restore(stored, backend)
            if state["loss_scale"] is not None:
                backend.load_loss_scale(*state["loss_scale"])
        backend.weights_changed()
        optimizer_state.warn_of_other_shards(stored, backend)
