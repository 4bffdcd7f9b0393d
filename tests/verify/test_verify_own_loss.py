"""`verify` on scripts that have no loss_fn."""

import pytest
import torch

from disttrain import create_supervised_trainer
from tests.architectures import ARCHITECTURES, WINDOW
from tests.layouts import DDP, FSDP, ZERO3
from tests.models.test_language_models import documents, flattened, llama
from tests.verifying import verified_on, verify_here

pytestmark = pytest.mark.slow


def train(name, **options):
    architecture = ARCHITECTURES[name]
    model = architecture.build()
    optimizer = torch.optim.AdamW(model.parameters())
    create_supervised_trainer(model, optimizer, global_batch_size=WINDOW, **options).run(architecture.loader(count=60))


def completions():
    train("llama")


def padding_free():
    model = llama()
    create_supervised_trainer(model, torch.optim.AdamW(model.parameters()), global_batch_size=8).run(
        flattened(documents(30))
    )


def translations():
    train("t5")


def answers():
    train("bert_answers")


@verified_on([DDP, FSDP, ZERO3], [completions, padding_free, translations, answers])
def test_verify_passes(verdict, script, layout):
    assert verdict.difference is None and verdict.plain_check is not None, verdict
    assert len(verdict.updates) == 4


@pytest.mark.parametrize(("count_fn", "passes"), [(None, True), (len, False)])
def test_the_plain_check_sees_a_wrong_count(count_fn, passes):
    verdict = verify_here(lambda: train("llama", count_fn=count_fn, skip_checks="loss"))
    assert (verdict.difference is None) == passes, verdict
