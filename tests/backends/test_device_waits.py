"""How often the host waits for the device, counted on the simulated one."""

from collections import Counter
from contextlib import ExitStack

import pytest
import torch
from torch import nn

from disttrain import Events, create_supervised_evaluator, create_supervised_trainer
from disttrain.handlers import (
    ActivationStatsHandler,
    EMAHandler,
    GradsHistHandler,
    GradsScalarHandler,
    NoiseScaleHandler,
    TensorboardLogger,
    UpdateRatioHandler,
    WeightsHistHandler,
    WeightsScalarHandler,
)
from disttrain.metrics import Accuracy, Average, Loss
from disttrain.shards import moments
from tests import features
from tests.layouts import ONE_SIM, SIM, SIM_LOW_PRECISION
from tests.ranks import on_ranks
from tests.simdevice.runtime import counting_waits
from tests.support import CLASSES, FEATURES, Net, loader_of, ragged_data, sgd

pytestmark = pytest.mark.per_backend

# The first two updates check the script, and so wait more.
FIRST_PLAIN_UPDATE = 3


class Many(nn.Module):
    def __init__(self, tensors):
        super().__init__()
        torch.manual_seed(0)
        self.names = [f"w{number}" for number in range(tensors)]
        for name in self.names:
            self.register_parameter(name, nn.Parameter(torch.randn(FEATURES, CLASSES)))

    def forward(self, x):
        return (x @ torch.stack([getattr(self, name) for name in self.names]).mean(0)).transpose(1, 2)


def waits_per_update(ranks, model, handlers=(), steps=2, loss_fn=None, prepare=None, **options):
    """The waits of a plain update, and then of one for each of `handlers`, which logs in that update alone."""
    trainer = create_supervised_trainer(
        model, sgd(model, 0.01), loss_fn or nn.CrossEntropyLoss(), gradient_accumulation_steps=steps, **options
    )
    found, counting = [], ExitStack()

    def count_the_next_update():
        counting.close()
        if trainer.state.iteration >= FIRST_PLAIN_UPDATE - 1:
            found.append(counting.enter_context(counting_waits()))

    with TensorboardLogger(ranks.tmp / str(len(list(model.parameters())))) as logger, counting:
        for update, handler in enumerate(handlers, FIRST_PLAIN_UPDATE + 1):
            logger.attach(trainer, handler, Events.ITERATION_COMPLETED(once=update))
        if prepare:
            prepare(trainer, logger)
        trainer.add_event_handler(Events.ITERATION_COMPLETED, count_the_next_update)
        # One more, since the last update of a run logs more.
        trainer.run(loader_of(*ragged_data(2 * steps * ranks.size * (FIRST_PLAIN_UPDATE + len(handlers) + 1))))
    return found[: 1 + len(handlers)]


def ours(waits):
    return [wait for wait in waits if wait.owner == "disttrain"]


def theirs(waits):
    return Counter(wait.function.rsplit(".")[-1] for wait in waits if wait.owner != "disttrain")


def check_counts(ranks, found, expected):
    """Replicas after the first count no tensor, so they may wait less."""
    counts = [len(waits) for waits in found]
    if ranks.rank == 0 or ranks.layout.config not in ("ddp", "hsdp"):
        assert counts == expected, found
    assert all(count <= most for count, most in zip(counts, expected, strict=True)), found


def check_the_waits_of_logging(ranks, tensors):
    model = Many(tensors)
    added = {
        GradsScalarHandler(model): 1,
        WeightsScalarHandler(model, norm_type=3): 1,
        GradsScalarHandler(model, torch.std): 1,
        GradsHistHandler(model): 2,
        WeightsHistHandler(model): 2,
        UpdateRatioHandler(model): 2,
    }
    plain, *logging = map(ours, waits_per_update(ranks, model, added, max_grad_norm=1.0))
    assert len(plain) == 1, plain
    # Offloaded weights and gradients are on the host already.
    expected = [1 if ranks.layout.offloads else 1 + extra for extra in added.values()]
    check_counts(ranks, logging, expected)


@pytest.mark.contract
@on_ranks(SIM)
def test_the_waits_of_logging_12_tensors(ranks):
    check_the_waits_of_logging(ranks, 12)


@on_ranks([x for x in SIM if x.config in ("cpu", "fsdp", "deepspeed_zero2") and not x.offloads])
def test_the_waits_of_logging_1200_tensors(ranks):
    check_the_waits_of_logging(ranks, 1200)


@on_ranks([ONE_SIM])
def test_waits_do_not_grow_with_the_size_of_a_tensor(ranks):
    model = Net(width=1500)
    assert model.blocks[0].fc.weight.numel() > moments.DEVICE_PIECE
    handlers = [WeightsHistHandler(model), GradsScalarHandler(model, norm_type=3)]
    assert [len(waits) for waits in waits_per_update(ranks, model, handlers, steps=1)] == [1, 3, 2]


@on_ranks(SIM)
def test_activations_and_the_noise_scale_wait_twice_at_most(ranks):
    model = Net()
    found = waits_per_update(ranks, model, [ActivationStatsHandler(model), NoiseScaleHandler()], 4)
    check_counts(ranks, [ours(waits) for waits in found], [1, 3, 2 if ranks.layout.offloads else 3])


@on_ranks(SIM)
def test_a_loss_that_nothing_declares_waits_once(ranks):
    def masked_mean(y_pred, y):
        return (nn.functional.cross_entropy(y_pred, y, reduction="none") * (y > 0)).sum() / (y > 0).sum().clamp(min=1)

    (waits,) = waits_per_update(ranks, Net(), steps=4, loss_fn=masked_mean)
    assert len(ours(waits)) == 1, ours(waits)


def with_a_python_number(y_pred, y):
    return {"loss": nn.functional.cross_entropy(y_pred, y), "temperature": 0.5, "step": 3}


@on_ranks(SIM)
def test_a_plain_update_waits_once_whatever_is_attached(ranks):
    def prepare(trainer, logger):
        logger.watch(trainer)
        EMAHandler(model).attach(trainer)
        for name, metric in {"loss": Loss(nn.CrossEntropyLoss()), "right": Accuracy(), "mean": Average()}.items():
            metric.attach(trainer, name)

    model = Net()
    (waits,) = waits_per_update(ranks, model, steps=4, loss_fn=with_a_python_number, prepare=prepare, max_grad_value=1)
    assert len(ours(waits)) == 1, ours(waits)


@on_ranks(SIM, kind=features.ALL)
def test_other_losses_and_optimizers_add_no_wait_but_a_global_loss_one(ranks, kind):
    feature = kind()
    trainer = feature.trainer()
    found, counting = [], ExitStack()
    trainer.add_event_handler(
        Events.ITERATION_COMPLETED(once=4), lambda: found.append(counting.enter_context(counting_waits()))
    )
    trainer.add_event_handler(Events.ITERATION_COMPLETED(once=5), counting.close)
    with counting:
        trainer.run(feature.loader(), max_epochs=features.EPOCHS)
    # torch's own BatchNorm reads its count of batches when it has no momentum, as one of these has not.
    waits = [wait for wait in ours(found[0]) if not wait.function.startswith("SyncBatchNorms._make_subclass")]
    if ranks.layout.offloads and kind in (features.MuonAndAdamW, features.Adafactor, features.MeanTeacher):
        # Whole tensors travel over the device, and the weights lie on the host.
        copies = ("Routes.", "_flat_values", "OwnerUpdater._fill", "gather_flat")
        copies += ("copy_part",) if ranks.size == 1 else ()
        waits = [wait for wait in waits if not wait.function.startswith(copies)]
    assert len(waits) == 1 + issubclass(kind, features.Contrastive), waits


def waits_of_the_backend(layout):
    """The functions that wait, and how often at most, for 4 micro-batches of a model of 3 units and 10 tensors."""
    if layout.config == "fsdp1":
        final = {"_post_backward_final_callback": 4, "_offload_grad": 12, "_get_grad_norm": 1, "clip_grad_norm_": 1}
        return {"_unshard": 20} | (final if layout.offloads else {})
    if not layout.is_zero:
        return {"finalize_backward": 10, "foreach_reduce": 2} if layout.offloads else {}
    most = {"mask_nan_or_inf_with_val_inplace": 1, "is_invalid_grad_norm": 1}
    most |= {} if layout.precision == "no" else {"has_overflow": 1}
    if layout.config == "deepspeed_zero3":
        most |= {"independent_gradient_partition_epilogue": 4, "get_grad_norm_direct": 1}
        most |= {"_allgather_params_coalesced": 1}
    if layout.offloads:
        most |= {"independent_gradient_partition_epilogue": 4, "complete_grad_norm_calculation_for_cpu_offload": 11}
        # The lambda is the accelerator's constructor of a tensor from Python numbers.
        most |= {"_wait_for_offload_copies": 4 * 10, "update_offload_overflow_tracker": 10, "<lambda>": 3}
    if layout.offloads and layout.config == "deepspeed_zero3":
        most |= {"<listcomp>": 80, "mask_nan_or_inf_with_val_inplace": 3}
    return most


@pytest.mark.contract
@on_ranks(SIM + SIM_LOW_PRECISION)
def test_what_the_backend_adds(ranks):
    (waits,) = waits_per_update(ranks, Net(), steps=4, max_grad_norm=1.0)
    # The loss scale must come to the host, where FSDP has put the gradients.
    fetches_the_scale = ranks.layout.offload and ranks.layout.precision == "fp16"
    assert len(ours(waits)) == 1 + fetches_the_scale, ours(waits)
    assert theirs(waits) <= Counter(waits_of_the_backend(ranks.layout)), theirs(waits)


@on_ranks(SIM)
def test_an_evaluation_waits_as_often_for_many_batches_as_for_few(ranks):
    model, weight = Net(), torch.tensor([1.0, 2, 3, 0.5, 1])
    create_supervised_trainer(model, sgd(model), nn.CrossEntropyLoss())
    metrics = {
        "loss": Loss(nn.CrossEntropyLoss()),
        "weighted": Loss(nn.CrossEntropyLoss(weight)),
        "counted": Loss(lambda y_pred, y: nn.functional.cross_entropy(y_pred, y), count_fn=lambda y: (y >= 0).sum()),
        "accuracy": Accuracy(),
        "thresholded": Accuracy(lambda output: ((output[0][:, 0] > 0).float(), output[1] == 0)),
        "average": Average(lambda output: output[0].mean()),
    }
    evaluator = create_supervised_evaluator(model, metrics)
    evaluator.run(loader_of(*ragged_data(8 * ranks.size)))  # The first one probes the losses.
    counts = []
    for batches in (2, 20):
        with counting_waits() as waits:
            evaluator.run(loader_of(*ragged_data(2 * batches * ranks.size)))
        counts.append(len(ours(waits)))
    assert counts[0] == counts[1] <= 3 * len(metrics), Counter(ours(waits))
