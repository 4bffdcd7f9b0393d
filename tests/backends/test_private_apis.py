"""Pins what backends/ takes from other packages' private parts, so that an upgrade shows what changed."""

import inspect
import re

import numpy as np
import pytest
import torch
from torch import nn

from disttrain import Events, create_supervised_evaluator, create_supervised_trainer
from disttrain.backends import torch_compat
from disttrain.backends.model_info import plain_name
from disttrain.compat.torch_internals import uncompiled
from disttrain.events import InnerEvents
from disttrain.runtime.user_collectives import CollectiveRefused, noting_collectives, refusing_collectives
from disttrain.shards import whole_shard
from disttrain.shards.norms import fused_multiply_, global_norms
from tests.launching import ROOT
from tests.layouts import DDP, FSDP, FSDP1, OFFLOAD2, OFFLOAD3, ZERO1, ZERO2, ZERO3, ZERO3_TIGHT
from tests.ranks import on_ranks
from tests.support import Net, loader_of, ragged_data, sgd

pytestmark = pytest.mark.per_backend


@on_ranks([ZERO1, ZERO2, ZERO3, ZERO3_TIGHT, OFFLOAD2, OFFLOAD3])
def test_zero_s_local_pieces_are_those_of_its_public_getters(ranks):
    from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_grad, safe_get_full_optimizer_state

    model, checked = Net(), []
    # DeepSpeed's getter looks at `.grad` first, which that check forbids.
    optimizer = torch.optim.Adam(model.parameters())
    trainer = create_supervised_trainer(model, optimizer, nn.CrossEntropyLoss(), skip_checks=["gradients"])

    @trainer.on(Events.GRADIENTS_COMPUTED(once=2))
    def compare():
        for name, parameter in model.named_parameters():
            assert torch.equal(trainer.gradients.full(name), safe_get_full_grad(parameter))
            assert torch.equal(trainer.weights.full(name), safe_get_full_fp32_param(parameter))
            moment = safe_get_full_optimizer_state(parameter, "exp_avg").flatten()
            if shard := trainer.step.optimizers.members[0].state_of(name).get("exp_avg"):
                assert torch.equal(shard.data, moment[shard.spec.start :][: shard.spec.length])
            checked.append(name)

    trainer.run(loader_of(*ragged_data(12)))
    assert len(checked) == 10 and trainer.backend.partitions.optimizer is trainer.optimizer


@on_ranks([FSDP, FSDP1, ZERO1, ZERO2, ZERO3, ZERO3_TIGHT])
def test_all_of_a_backend_s_own_work_in_a_pass_is_marked(ranks):
    """Otherwise its collectives would pass for the script's, and under ZeRO its use of `.data` for an edit."""
    model, callers = Net(), []
    model.temperature = nn.Parameter(torch.tensor(1.5))

    def loss_fn(y_pred, y):
        return nn.functional.cross_entropy(y_pred / model.temperature.item(), y) + model.head.weight.square().sum()

    trainer = create_supervised_trainer(model, sgd(model), loss_fn, global_batch_size=12)
    trainer.add_event_handler(
        InnerEvents.FORWARD_STARTED | InnerEvents.LOSS_STARTED,
        lambda: trainer.step.phase.enter_context(noting_collectives(callers.append)),
    )
    trainer.run(loader_of(*ragged_data()))
    assert callers == []
    if ranks.layout.is_zero:
        assert not any(watch.has_aliases for watch in trainer.backend.edits._watches.values())


@on_ranks([FSDP1])
def test_the_marks_of_fsdp1(ranks):
    model = Net()
    wrapper = create_supervised_trainer(model, sgd(model), nn.CrossEntropyLoss()).backend.module
    assert getattr(wrapper, torch_compat.FSDP1_WRAPPED_MODULE) is model and getattr(
        model, torch_compat.FSDP_MANAGED_MODULE
    )
    assert torch_compat.is_flattened(model.head.weight) and torch_compat.is_flat_parameter(wrapper._handle.flat_param)


def test_no_backend_reads_its_caller_s_frame():
    sources = (ROOT / "disttrain" / "backends").rglob("*.py")
    assert [path.name for path in sources if re.search(r"_getframe|currentframe|f_back", path.read_text())] == []


@on_ranks([ZERO2])
def test_deepspeed_compiles_no_op_on_cpu(ranks):
    import deepspeed.comm.comm

    assert deepspeed.comm.comm.cdb.shm_comm_op is None


@on_ranks([FSDP1])
def test_fsdp1_frees_the_root_s_weights_after_an_evaluation(ranks):
    model = Net()
    trainer = create_supervised_trainer(model, sgd(model), nn.CrossEntropyLoss())
    create_supervised_evaluator(model).run(loader_of(*ragged_data(4)))
    assert trainer.backend.module._handle.needs_unshard()


@on_ranks([DDP])
def test_ignite_reduces_again_once_we_are_done(ranks):
    import ignite.distributed

    from disttrain.metrics.foreign import ignite_as_one_process

    with ignite_as_one_process():
        assert ignite.distributed.get_world_size() == 1
    assert ignite.distributed.get_world_size() == 2


@on_ranks([DDP])
def test_every_collective_of_torch_is_noticed_and_refused(ranks):
    import torch.distributed as dist

    one, two = torch.ones(2), torch.ones(4)
    calls = {
        "all_reduce": lambda: dist.all_reduce(one),
        "all_gather": lambda: dist.all_gather(list(two.split(2)), one),
        "all_gather_into_tensor": lambda: dist.all_gather_into_tensor(two, one),
        "reduce_scatter_tensor": lambda: dist.reduce_scatter_tensor(one, two),
        "all_to_all_single": lambda: dist.all_to_all_single(torch.ones(2), one),
        "broadcast": lambda: dist.broadcast(one, 0),
    }
    for name, call in calls.items():
        callers = []
        with noting_collectives(callers.append):
            call()
        assert callers and all("test_every_collective" in caller for caller in callers), name
        with pytest.raises(CollectiveRefused), refusing_collectives():
            call()


def test_the_names_that_wrappers_add():
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    inner = nn.Sequential(checkpoint_wrapper(nn.Linear(1, 1)))
    model = torch.compile(inner, backend="eager")
    assert [plain_name(name) for name, _ in model.named_parameters()] == ["0.weight", "0.bias"]
    assert uncompiled(model) is inner and plain_name("my_orig_mod.weight") == "my_orig_mod.weight"


def test_the_key_of_the_scaler_s_counter():
    assert torch.amp.GradScaler("cpu").state_dict()["_growth_tracker"] == 0


def test_the_innermost_function_mode():
    with torch.overrides.BaseTorchFunctionMode() as outer:
        with torch.overrides.BaseTorchFunctionMode() as inner:
            assert torch.overrides._get_current_function_mode() is inner
        assert torch.overrides._get_current_function_mode() is outer


@pytest.mark.slow
def test_the_mark_of_a_compiled_function():
    assert torch.compile(sgd, backend="eager")._torchdynamo_orig_callable is sgd


def test_the_bit_generator_of_a_random_state():
    assert type(np.random.RandomState(np.random.PCG64(0))._bit_generator) is np.random.PCG64


@on_ranks([ZERO1, ZERO2])
def test_zero_collects_a_gradient_by_this_method(ranks):
    model = Net()
    trainer = create_supervised_trainer(model, sgd(model), nn.CrossEntropyLoss())
    trainer.run(loader_of(*ragged_data(4)))
    assert list(inspect.signature(trainer.backend.partitions.zero._fill_param_grad_accum_attribute).parameters) == [
        "param"
    ]


def test_fused_kernels():
    tensors = [torch.tensor([3.0, 4.0]).half(), torch.tensor([60000.0, 0.0, 0.0]).half()]
    assert global_norms(list(map(whole_shard, tensors)), 2) == pytest.approx([5, 60000])
    fused_multiply_(tensors, 0.5)
    assert tensors[0].tolist() == [1.5, 2]


def test_only_backends_know_the_backends():
    """import-linter cannot see below a package's top level, so torch's and Accelerate's parts are checked here."""
    knows = re.compile(r"^\s*(from|import) .*(deepspeed|fsdp|DTensor|distributed\.tensor|DistributedType)", re.M)
    sources = [path for path in (ROOT / "disttrain").rglob("*.py") if "backends" not in path.relative_to(ROOT).parts]
    assert len(sources) > 20 and [path.name for path in sources if knows.search(path.read_text())] == []
