"""A teacher or reference model beside the one that trains."""

import os
from collections.abc import Collection
from typing import TypeVar

from accelerate import Accelerator
from torch import nn

from disttrain import backends
from disttrain.errors import require_flag
from disttrain.loading.plan import InitialWeights
from disttrain.runtime import comm, private_names

Model = TypeVar("Model", bound=nn.Module)


@private_names.explained()
def frozen(
    model: Model,
    *,
    weights: str | os.PathLike[str] | None = None,
    skip_weights: str | Collection[str] = (),
    shard: bool = True,
    accelerator: Accelerator | None = None,
) -> Model:
    """Put a model on the device, in eval mode for good and without gradients, and return it. All ranks call this.

    It may come before or after the trainer. Its weights are rank 0's, and keep their type.

    Args:
        model: A plain model, or one from `empty_weights`.
        weights, skip_weights: As for `create_supervised_trainer`, but a head that the file lacks is an error.
        shard: Under FSDP and ZeRO-3, each rank keeps a part of the weights. False keeps a whole copy, which is faster.
        accelerator: Your own, from `create_accelerator`.

    Example:
        teacher = disttrain.frozen(nn.Linear(8, 3))

        def both(student, x):
            return student(x), teacher(x)
    """
    shard = require_flag("shard", shard)
    accelerator = backends.join(accelerator)
    comm.expect_all("disttrain.frozen")
    initial = InitialWeights(model, weights, skip_weights, seed=None, trains=False)
    initial.fill(backends.freeze(accelerator, model, shard, initial.release))
    return model
