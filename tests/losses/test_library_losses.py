"""The losses of MONAI, pytorch-metric-learning and timm, passed as they are."""

import copy
import functools
import importlib

import pytest
import torch
from torch import nn

from disttrain import create_supervised_trainer
from tests import third_party
from tests.layouts import CPU, DDP, FSDP, FSDP1, ZERO1, ZERO2, ZERO3
from tests.ranks import on_ranks
from tests.reference import named_parameters, plain_updates
from tests.support import distance, loader_of, record, weights_of

SAMPLES, WINDOW, CLASSES = 20, 8, 3
SOFT = {"to_onehot_y": True, "softmax": True}
# By class: its arguments, and whether its target is an image like the output.
MONAI = {
    "DiceLoss": SOFT,
    "DiceLoss batch": SOFT | {"batch": True},
    "DiceLoss sum": SOFT | {"reduction": "sum"},
    "MaskedDiceLoss": SOFT,
    "GeneralizedDiceLoss": SOFT,
    "GeneralizedDiceLoss batch": SOFT | {"batch": True},
    "GeneralizedWassersteinDiceLoss": {"dist_matrix": 1 - torch.eye(CLASSES)},
    "DiceCELoss": SOFT | {"batch": True, "weight": torch.tensor([1.0, 2.0, 3.0])},
    "DiceFocalLoss": SOFT | {"batch": True},
    "GeneralizedDiceFocalLoss": SOFT,
    "FocalLoss": {"to_onehot_y": True},
    "TverskyLoss": SOFT | {"batch": True, "alpha": 0.3},
    "HausdorffDTLoss": SOFT,
    "LogHausdorffDTLoss": SOFT,
    "NACLLoss": {"classes": CLASSES, "dim": 2},
}
MONAI_ON_IMAGES = {
    "SSIMLoss": {"spatial_dims": 2, "win_size": 3},
    "JukeboxLoss": {"spatial_dims": 2},
    "LocalNormalizedCrossCorrelationLoss": {"spatial_dims": 2},
    "GlobalMutualInformationLoss": {},
    "SoftDiceclDiceLoss": {},
    "SoftclDiceLoss": {},
}
CLASSIFYING = {"num_classes": CLASSES, "embedding_size": 4}
METRIC_LEARNING = {
    **dict.fromkeys(["ContrastiveLoss", "TripletMarginLoss", "NTXentLoss", "SupConLoss", "MultiSimilarityLoss"], {}),  # noqa: RUF024
    **{name: {} for name in ("CircleLoss", "AngularLoss", "FastAPLoss", "NCALoss", "NPairsLoss", "MarginLoss")},
    **{name: {} for name in ("LiftedStructureLoss", "GeneralizedLiftedStructureLoss", "TupletMarginLoss", "PNPLoss")},
    **{name: {} for name in ("IntraPairVarianceLoss", "SignalToNoiseRatioContrastiveLoss", "InstanceLoss")},
    **dict.fromkeys(["ArcFaceLoss", "CosFaceLoss", "SphereFaceLoss", "SubCenterArcFaceLoss"], CLASSIFYING),
    **dict.fromkeys(["NormalizedSoftmaxLoss", "LargeMarginSoftmaxLoss", "SoftTripleLoss"], CLASSIFYING),
    **dict.fromkeys(["ProxyAnchorLoss", "ProxyNCALoss"], CLASSIFYING),
    "HistogramLoss": {"n_bins": 10},
    "RankedListLoss": {"margin": 0.4, "Tn": 2.0},
    "CrossBatchMemory": {"embedding_size": 4, "memory_size": 16},
}
TIMM = {
    "LabelSmoothingCrossEntropy": "labels",
    "SoftTargetCrossEntropy": "probabilities",
    "BinaryCrossEntropy": "labels",
    "AsymmetricLossMultiLabel": "flags",
    "AsymmetricLossSingleLabel": "labels",
}
NAMES = [*MONAI, *MONAI_ON_IMAGES, *METRIC_LEARNING, *TIMM, "monai ContrastiveLoss", "monai BarlowTwinsLoss"]


def script(name):
    """The model, the loss, the inputs and the targets."""
    torch.manual_seed(0)
    labels = torch.randint(CLASSES, (SAMPLES,))
    if name in MONAI or name in MONAI_ON_IMAGES:
        kind = getattr(importlib.import_module("monai.losses"), name.split()[0])
        x, model = torch.randn(SAMPLES, 2, 6, 6), nn.Conv2d(2, CLASSES, 3, padding=1)
        if name in MONAI:
            y = torch.randint(CLASSES, (SAMPLES, 1, 6, 6))
            return model, kind(**MONAI[name]), x, y[:, 0] if name == "NACLLoss" else y
        return nn.Sequential(model, nn.Sigmoid()), kind(**MONAI_ON_IMAGES[name]), x, torch.rand(SAMPLES, CLASSES, 6, 6)
    x, model = torch.randn(SAMPLES, 5), nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 4))
    if name.startswith("monai "):
        return model, getattr(importlib.import_module("monai.losses"), name.split()[1])(), x, torch.randn(SAMPLES, 4)
    if name in TIMM:
        y = {
            "labels": labels,
            "probabilities": torch.rand(SAMPLES, 4).softmax(1),
            "flags": torch.rand(SAMPLES, 4).round(),
        }
        return model, getattr(third_party.timm("loss"), name)(), x, y[TIMM[name]]
    losses = importlib.import_module("pytorch_metric_learning.losses")
    inner = [losses.ContrastiveLoss()] * (name == "CrossBatchMemory")
    return model, getattr(losses, name)(*inner, **METRIC_LEARNING[name]), x, labels


def check(model, loss_fn, loader, windows):
    """Against one large batch in float32, since several of these losses refuse float64."""
    plain, plain_loss = copy.deepcopy((model, loss_fn))
    optimizer = torch.optim.SGD([*plain.parameters(), *plain_loss.parameters()], 0.05)
    start = copy.deepcopy(plain.state_dict())
    updates = plain_updates(
        named_parameters(plain), [optimizer], lambda pair: plain_loss(plain(pair[0]), pair[1]), windows
    )
    expected = [update.loss for update in updates]
    optimizer = torch.optim.SGD([*model.parameters(), *loss_fn.parameters()], 0.05)
    trainer = create_supervised_trainer(model, optimizer, loss_fn, gradient_accumulation_steps=4 // loader.ranks)
    losses = record(trainer, "loss")
    trainer.run(loader)
    assert losses == pytest.approx(expected, rel=1e-4, abs=1e-6)
    found = {name: weight for name, weight in weights_of(trainer).items() if name in start}
    assert distance(found, plain.state_dict()) < 1e-4 * distance(start, plain.state_dict()) + 3e-7


def check_named(name, ranks):
    model, loss_fn, x, y = script(name)
    loader = loader_of(x, y, 2)
    loader.ranks = ranks
    check(model, loss_fn, loader, list(zip(x.split(WINDOW), y.split(WINDOW), strict=True)))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", NAMES)
def test_in_one_process(name):
    check_named(name, 1)


@pytest.mark.slow
@pytest.mark.per_backend
@on_ranks([DDP, FSDP, FSDP1, ZERO1, ZERO2, ZERO3], name=["DiceCELoss", "NTXentLoss", "ArcFaceLoss", "CrossBatchMemory"])
def test_on_each_backend(ranks, name):
    check_named(name, ranks.size)


@pytest.mark.matrix
@on_ranks([DDP, FSDP, FSDP1, ZERO1, ZERO2, ZERO3])
def test_all_on_each_backend(ranks):
    for name in NAMES:
        check_named(name, ranks.size)


@pytest.mark.slow
@on_ranks([CPU, DDP])
def test_timm_s_loss_on_stacked_views(ranks):
    def collate(samples):
        x, y = torch.utils.data.default_collate(samples)
        return torch.cat([x, x.flip(1), x.roll(1, 1)]), y.repeat(3)

    model, _, x, y = script("LabelSmoothingCrossEntropy")
    load = functools.partial(torch.utils.data.DataLoader, list(zip(x, y, strict=True)), collate_fn=collate)
    loader = load(2)
    loader.ranks = ranks.size
    check(model, third_party.timm("loss").JsdCrossEntropy(), loader, list(load(WINDOW)))
