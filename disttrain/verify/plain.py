"""A window as one large batch, through plain PyTorch: no weighting, no accumulation, no backend."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import psutil
import torch
from torch import Tensor

from disttrain import nested, rng
from disttrain.data import MicroBatch, Window
from disttrain.data.indexed import IndexedSource
from disttrain.supervised.totals import loss_terms
from disttrain.supervised.trainer import Trainer
from disttrain.verify.record import Gradient
from disttrain.verify.sketch import sketch_all

_TOO_LARGE = "the window does not fit in memory as one batch"


class _Impossible(Exception):
    pass


def plain_gradient(trainer: Trainer, window: Window) -> Gradient | str:
    """Return the loss and gradients, or why there are none. Call it before the window's first forward pass."""
    backend = trainer.backend
    try:
        with rng.preserved(backend.device):
            x, y = nested.to_device(_one_batch(trainer, window), backend.device)
            scale = (backend.loss_scale() or (1.0,))[0]
            with _buffers_kept(trainer):
                with _memory_limit(backend.device):
                    loss = _loss(trainer, x, y, seed=0)
                (loss * scale).backward()
            with _buffers_kept(trainer):
                again = _loss(trainer, x, y, seed=1).item()
        if not math.isfinite(again):
            return "its loss is not finite"
        if not math.isclose(loss.item(), again, rel_tol=1e-6):
            return "the model or the loss draws random numbers other than torch's dropout"
        return Gradient(loss.item(), {name: row / scale for name, row in sketch_all(backend.gradients()).items()})
    except _Impossible as reason:
        return str(reason)
    except (torch.OutOfMemoryError, MemoryError):
        return _TOO_LARGE
    except Exception as error:  # The script's code need not work at another batch size.
        return f"the large batch raised {type(error).__name__}: {str(error).partition(chr(10))[0]}"
    finally:
        backend.clear_gradients()


def _loss(trainer: Trainer, x: Any, y: Any, seed: int) -> Tensor:
    recipe, device, dtype = trainer.recipe, trainer.backend.device, trainer.backend.low_dtype
    rng.seed_all(seed, device)
    # Copies, since a model may write to its input.
    x, y = nested.map_tensors(Tensor.clone, (x, y))
    with torch.autocast(device.type, dtype) if dtype else nullcontext():
        output = recipe.model_fn(trainer.model, x) if recipe.model_fn else trainer.model(x)
    if dtype:
        output = nested.map_tensors(lambda tensor: tensor.float() if tensor.dtype == dtype else tensor, output)
    y_pred = recipe.model_transform(output) if recipe.model_transform else output
    return loss_terms(trainer.loss_fn(y_pred, y))["loss"]


def _one_batch(trainer: Trainer, window: Window) -> tuple[Any, Any]:
    batches = window.local_batches
    if len(batches) == 1:
        return batches[0].x, batches[0].y
    assert trainer.feed is not None
    source = trainer.feed.source
    if isinstance(source, IndexedSource) and (pair := _collated(trainer, source, window)):
        return pair
    return _concatenated(batches, source.batch_size)


def _collated(trainer: Trainer, source: IndexedSource, window: Window) -> tuple[Any, Any] | None:
    """What the loader would give at a larger batch size; None if that would not be the window's data."""

    def load(micros: list[MicroBatch]) -> tuple[Any, Any]:
        samples = []
        for micro in micros:
            samples += source.fetcher.samples(source.seed_of(window.data_pass, micro.position), micro.indices)
        # Other seeds than the run's, so that random collating or preparing fails the comparison below.
        rng.seed_all(0)
        joined = MicroBatch(source.loader.collate_fn(samples), 0)
        trainer.recipe.split(joined, trainer.state.seed + 1, 0)
        return joined.x, joined.y

    batches = window.local_batches
    try:
        repeatable = all(nested.fingerprint(load([m])) == nested.fingerprint((m.x, m.y)) for m in batches)
        return load(batches) if repeatable and source.loader.batch_sampler is not None else None
    except Exception:  # The dataset hands out whole batches, or works only inside a worker.
        return None


def _concatenated(batches: list[MicroBatch], batch_size: int | None) -> tuple[Any, Any]:
    def outline(micro: MicroBatch) -> list[Any]:
        found: list[Any] = []
        for leaf in nested.leaves((micro.x, micro.y)):
            if isinstance(leaf, Tensor) and leaf.ndim and len(leaf) == micro.samples <= (batch_size or math.inf):
                found.append(leaf.shape[1:])
            elif leaf is None or isinstance(leaf, bool):
                found.append(leaf)
            else:
                raise _Impossible("the batches hold more than tensors with one row per sample")
        return found

    if any(outline(micro) != outline(batches[0]) for micro in batches):
        raise _Impossible("the batches differ in shape, and cannot be collated again as one")
    columns = zip(*(nested.tensors((micro.x, micro.y)) for micro in batches), strict=True)
    return nested.map_tensors(lambda _: torch.cat(next(columns)), (batches[0].x, batches[0].y))


@contextmanager
def _buffers_kept(trainer: Trainer) -> Iterator[None]:
    before = trainer.backend.inventory.copy_buffers()
    try:
        yield
    finally:
        trainer.backend.inventory.restore_buffers(before)


def _memory_limit(device: torch.device) -> AbstractContextManager[Any]:
    """A GPU that runs out of memory raises, but a host kills the process. So give up before that."""
    if device.type != "cpu":
        return nullcontext()
    left, seen = psutil.virtual_memory().available / 3, set()

    def count(tensor: Tensor) -> Tensor:
        nonlocal left
        if tensor.layout == torch.strided and (storage := tensor.untyped_storage()).data_ptr() not in seen:
            seen.add(storage.data_ptr())
            left -= storage.nbytes()
            if left < 0:
                raise _Impossible(_TOO_LARGE)
        return tensor.detach()

    return torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor)
