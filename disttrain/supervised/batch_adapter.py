"""The user's functions that turn a batch into a prediction."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from disttrain import nested
from disttrain.backends import Runner
from disttrain.compat.torch_internals import uncompiled
from disttrain.data import MicroBatch
from disttrain.data.batches import Keywords, call_model, input_and_target, require_accepted
from disttrain.data.sizes import Origin, Sizer, is_empty, may_be_padding_free, origin_of
from disttrain.errors import ConfigurationError
from disttrain.losses.chunked import has_chunked_loss
from disttrain.losses.loss_modules import LossModules
from disttrain.losses.tracing import Trace
from disttrain.models.pretrained import configs_in, without_cache
from disttrain.runtime import rng

_HOST = torch.device("cpu")


@dataclass
class BatchAdapter:
    prepare_batch: Callable[..., Any] | None
    model_fn: Callable[[Any, Any], Any] | None
    model_transform: Callable[[Any], Any] | None
    size_fn: Callable[[Any], int] | None = None
    # Whether a loss_fn reads the target, so that a dict must have one.
    needs_target: bool = False
    # Whether a batch may be an input alone.
    may_lack_target: bool = False

    def __post_init__(self) -> None:
        self.sizer = Sizer(self.size_fn, pairs=self.prepare_batch is None)
        self._keywords: dict[str, Any] = {}
        self._accepted_keys: frozenset[str] | None = None
        self._configs: list[Any] = []
        if self.prepare_batch is not None:
            # The window waits in host memory; the trainer moves each batch when its turn comes.
            offered = {"device": _HOST, "non_blocking": False}
            taken = inspect.signature(self.prepare_batch).parameters.values()
            any_keyword = any(parameter.kind is parameter.VAR_KEYWORD for parameter in taken)
            self._keywords = {k: v for k, v in offered.items() if any_keyword or k in {p.name for p in taken}}
            # A function may have its own names for the two.
            for parameter, value in zip(list(taken)[1:], offered.values(), strict=False):
                is_required = parameter.kind is parameter.POSITIONAL_OR_KEYWORD and parameter.default is parameter.empty
                if is_required and parameter.name not in offered:
                    self._keywords[parameter.name] = value

    def split(self, micro: MicroBatch, seed: int, data_pass: int) -> None:
        """Fill in the batch's input, target and size. One without samples becomes a filler."""
        pair = micro.batch
        if is_empty(pair) and (self.sizer.data_has_samples or micro.origin is not None or self.prepare_batch is None):
            micro.is_filler = True
            return
        # The size is taken before `prepare_batch`, which may take the batch apart.
        size = self.sizer.of_batch(micro.batch, micro.origin)
        if self.prepare_batch is not None:
            origin = origin_of(micro.batch, size.samples) if size.is_known else None
            micro.origin = micro.origin or Origin(size.samples)
            rng.seed_all(rng.derive(seed, "prepare", data_pass, micro.position))
            pair = self.prepare_batch(micro.batch, **self._keywords)
        micro.x, micro.y = self._input_and_target(pair)
        if self.prepare_batch is not None and self.size_fn is None:
            size = self.sizer.of_parts([pair] if isinstance(pair, Mapping) else pair, origin)
        micro.samples, micro.size_is_known = size
        micro.count = micro.samples

    def _input_and_target(self, batch: Any) -> tuple[Any, Any]:
        if isinstance(batch, (tuple, list)) and len(batch) == 2:
            return batch[0], batch[1]
        if self.may_lack_target and isinstance(batch, torch.Tensor):
            return batch, None
        if self.may_lack_target and isinstance(batch, (tuple, list)) and len(batch) == 1:
            return batch[0], None
        if not isinstance(batch, Mapping):
            parts = f" of {len(batch)} parts" if isinstance(batch, (tuple, list)) else ""
            raise ConfigurationError(
                f"A batch must be a pair (x, y) or a dict, but is a {type(batch).__name__}{parts}. Pass a "
                "prepare_batch that returns the pair."
            )
        if self.needs_target and "labels" not in batch:
            raise ConfigurationError(
                f'A batch is a dict of {list(batch)}, without "labels" for loss_fn. Pass a prepare_batch that returns '
                "the pair (x, y), or leave loss_fn out if the model computes its own loss."
            )
        return input_and_target(batch)

    def gives_chunked_loss(self, model: Any) -> bool:
        """Whether the output is that of `chunked_loss`, which confirms in every pass that it is a mean over labels."""
        return self.model_fn is None and self.model_transform is None and has_chunked_loss(model)

    def _forward(self, backend: Runner, x: Any, tracing: tuple[LossModules, Trace] | None) -> Any:
        if tracing is None:
            return backend.forward(self.model_fn or call_model, x)
        return tracing[0].forward(tracing[1], backend, self.model_fn or call_model, x)

    def predict(
        self,
        backend: Runner,
        micro: MicroBatch,
        tracing: tuple[LossModules, Trace] | None = None,
    ) -> MicroBatch:
        """Return a copy of `micro` on the device, with `y_pred`. The window keeps only the host's."""
        x = nested.to_device(micro.x, backend.device)
        y = x if micro.y is micro.x and isinstance(x, Keywords) else nested.to_device(micro.y, backend.device)
        if isinstance(x, Keywords) and self.model_fn is None and x.keys() != self._accepted_keys:
            require_accepted(uncompiled(backend.model), x)
            self._accepted_keys = frozenset(x)
        if may_be_padding_free(x) or may_be_padding_free(micro.batch):
            self._configs = self._configs or configs_in(backend.model)
            with without_cache(self._configs):
                y_pred = self._forward(backend, x, tracing)
        else:
            y_pred = self._forward(backend, x, tracing)
        if self.model_transform is not None:
            with nullcontext() if tracing is None else tracing[1]:
                y_pred = self.model_transform(y_pred)
        # The fields are spelt out, since dataclasses.replace costs a small model 2% of its update.
        return MicroBatch(
            batch=micro.batch,
            position=micro.position,
            indices=micro.indices,
            is_filler=micro.is_filler,
            samples=micro.samples,
            count=micro.count,
            weight=micro.weight,
            x=x,
            y=y,
            y_pred=y_pred,
            origin=micro.origin,
            size_is_known=micro.size_is_known,
            term_counts=micro.term_counts,
            term_weights=micro.term_weights,
            places=micro.places,
            lengths=micro.lengths,
        )
