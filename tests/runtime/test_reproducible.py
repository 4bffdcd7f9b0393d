"""`make_reproducible`, after each way in which a script may have allowed TF32. The flags exist without a GPU."""

import os
import warnings

import pytest
import torch

from disttrain import DisttrainWarning, create_accelerator, make_reproducible
from tests.forking import Forked
from tests.support import warns

EARLIER = [
    "pass",
    "torch.set_float32_matmul_precision('medium')",
    "torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = True",
    "torch.backends.fp32_precision = 'tf32'",
    "torch.backends.cudnn.fp32_precision = torch.backends.cuda.matmul.fp32_precision = 'tf32'",
    "torch.backends.cudnn.conv.fp32_precision = 'tf32'; torch.backends.cudnn.rnn.fp32_precision = 'ieee'",
    "torch.backends.mkldnn.conv.fp32_precision = torch.backends.mkldnn.rnn.fp32_precision = 'bf16'",
]


def switch_after(earlier):
    backends = torch.backends
    exec(earlier)
    backends.cudnn.benchmark = True
    make_reproducible()
    # The kernels read the new flags.
    operations = [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn]
    operations += [backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn]
    assert [flags.fp32_precision for flags in operations] == ["ieee"] * 6
    # torch.compile and cudnn.flags() read the old ones, which raise if the two kinds disagree.
    assert not backends.cuda.matmul.allow_tf32 and not backends.cudnn.allow_tf32
    assert torch.get_float32_matmul_precision() == "highest" and not backends.cudnn.benchmark


@pytest.mark.parametrize("earlier", EARLIER)
def test_tf32_is_off_by_the_old_flags_and_the_new(earlier):
    Forked(switch_after, earlier).succeed()


def use_a_nondeterministic_kernel():
    def scatter():
        torch.zeros(2).put_(torch.tensor([0, 0]), torch.tensor([1.0, 2.0]))

    scatter()
    make_reproducible(warn_only=True)
    with pytest.warns(UserWarning, match="deterministic"):
        scatter()
    make_reproducible()
    with pytest.raises(RuntimeError, match="deterministic"):
        scatter()


def test_a_kernel_that_cannot_repeat_itself_raises_or_warns():
    Forked(use_a_nondeterministic_kernel).succeed()


def switch_under_a_config_that_compiles():
    os.environ["ACCELERATE_DYNAMO_BACKEND"] = "INDUCTOR"
    with warns():
        make_reproducible()
    with pytest.MonkeyPatch.context() as patch, warns("after the trainer is created"):
        patch.setattr(torch.cuda, "is_available", lambda: True)
        make_reproducible()
    create_accelerator()
    torch.cuda.is_available = lambda: True
    warnings.simplefilter("error", DisttrainWarning)
    make_reproducible()


def test_a_call_that_accelerate_would_undo_is_told():
    Forked(switch_under_a_config_that_compiles).succeed()
