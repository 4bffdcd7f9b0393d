"""`disttrain verify` agrees with each script of tests/features.py, and with one plain large batch."""

import pytest
import torch

from disttrain.verify.verdict import as_text
from tests import features
from tests.layouts import CPU, DDP, FSDP, FSDP1, ZERO2, ZERO3
from tests.support import Net, ragged_data
from tests.verifying import UPDATES, verified_on

pytestmark = pytest.mark.slow


def script_of(kind, **options):
    def script():
        feature = kind()
        feature.trainer(**options).run(feature.loader(ragged_data(120)))

    script.__name__ = kind.__name__
    return script


class RoundingMuon(features.TwoOptimizers):
    """torch's own, on matrices that are large enough for its rounding to show."""

    def model(self, seed):
        return Net(width=64)

    def optimizers(self, model, loss):
        matrices, rest = features.matrices_and_the_rest(model)
        return [torch.optim.Muon(matrices, lr=0.05), torch.optim.AdamW(rest, lr=0.03, eps=1e-3)]


class AccumulatingBatchNorm(features.SyncedBatchNorm):
    def batch_size(self, ranks):
        return 6


class PlainContrastive(features.Contrastive):
    def arguments(self, loss, optimizers):
        return {"loss_fn": loss, "count_fn": len}


class OneCountForTwoTerms(features.Feature):
    def loss(self, model):
        return lambda out, y: {"nll": torch.nn.functional.cross_entropy(out, y), "size": 5 * out.square().mean()}

    def arguments(self, loss, optimizers):
        return {"loss_fn": loss, "count_fn": lambda y: (y != -100).sum()}


@verified_on([CPU, DDP, FSDP, FSDP1, ZERO2, ZERO3], [script_of(kind) for kind in [*features.ALL, RoundingMuon]])
def test_right_scripts_agree(verdict, script, layout):
    assert verdict.difference is None and not verdict.warnings, as_text(verdict)
    assert len(verdict.updates) == UPDATES and verdict.added_updates
    # That script's own total is NaN in the small added windows, where one of its terms has no item.
    added = 0 if script.__name__ == "TermsWithATotal" else len(verdict.added_updates)
    assert len(verdict.plain_checks) >= UPDATES + added, as_text(verdict)


FAULTS = {AccumulatingBatchNorm: "sync_batchnorm", PlainContrastive: "compares", OneCountForTwoTerms: "adds means"}


@verified_on([DDP], [script_of(kind, skip_checks="all") for kind in FAULTS])
def test_a_script_that_lacks_the_feature_is_pointed_to_it(verdict, script, layout):
    (advice,) = (advice for kind, advice in FAULTS.items() if kind.__name__ == script.__name__)
    assert advice in verdict.difference.advice, as_text(verdict)
