"""Small scripts that go beyond one mean and one elementwise optimizer, each with its twin in plain float64 PyTorch."""

import copy
import itertools
import os
from dataclasses import dataclass, field
from unittest.mock import patch

import torch
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss, normalize
from torch.optim import lr_scheduler

import disttrain
from disttrain import create_supervised_trainer
from disttrain.handlers import EMAHandler
from tests.reference import copies_of, named_parameters, plain_updates
from tests.support import CLASSES, FEATURES, Block, Net, loader_of, ragged_data, sgd, windows_of

# 51 samples make three updates per epoch, the last one of 3 samples.
WINDOW, EPOCHS, MAX_NORM = 24, 2, 0.4


class Feature:
    """The methods without `plain` in their name serve both the script and its twin."""

    # How far low precision may be off, as a multiple of what a plain script may.
    sensitivity = 1

    def model(self, seed):
        return Net(seed=seed)

    def loss(self, model):
        return nn.CrossEntropyLoss()

    def optimizers(self, model, loss):
        return [sgd(model, momentum=0.5, weight_decay=0.05)]

    def batch_size(self, ranks):
        return 2

    def arguments(self, loss, optimizers):
        return {"loss_fn": loss}

    def attach(self, trainer):
        pass

    def plain_start(self, model, optimizers):
        pass

    def plain_loss(self, model, loss, x, y):
        return loss(model(x), y)

    def plain_after_step(self, model):
        pass

    def plain_after_epoch(self, epoch):
        pass

    def well_conditioned(self, weights):
        """The part of the weights in which fp16 can be compared with float64."""
        return weights

    def trainer(self, seed=0, **options):
        model = self.model(seed)
        loss = self.loss(model)
        optimizers = self.optimizers(model, loss)
        arguments = {"global_batch_size": WINDOW, "max_grad_norm": MAX_NORM, "seed": 0}
        arguments |= self.arguments(loss, optimizers) | options
        trainer = create_supervised_trainer(model, optimizers if optimizers[1:] else optimizers[0], **arguments)
        self.attach(trainer)
        return trainer

    def loader(self, data=None):
        return loader_of(*data or ragged_data(), self.batch_size(int(os.environ.get("WORLD_SIZE", 1))))


@dataclass
class Expected:
    start: dict
    weights: dict = field(default_factory=dict)
    buffers: dict = field(default_factory=dict)
    # Of each applied update.
    losses: list = field(default_factory=list)
    terms: list = field(default_factory=list)
    norms: list = field(default_factory=list)
    gradients: list = field(default_factory=list)
    rates: list = field(default_factory=list)


def in_plain_torch(kind, skipped=(), data=None):
    """One float64 batch per update. `skipped` numbers the updates to leave out, from 1."""
    feature = kind()
    model = feature.model(0).double()
    loss_fn = feature.loss(model)
    named = named_parameters(model, loss_fn.double() if isinstance(loss_fn, nn.Module) else None)
    optimizers = feature.optimizers(model, loss_fn)
    feature.plain_start(model, optimizers)
    expected, numbers = Expected(copies_of(named)), itertools.count(1)

    def loss_of(window):
        return feature.plain_loss(model, loss_fn, window[0].double(), window[1])

    for epoch in range(1, EPOCHS + 1):
        windows = [window for window in windows_of(*data or ragged_data(), WINDOW) if next(numbers) not in skipped]
        for update in plain_updates(named, optimizers, loss_of, windows, MAX_NORM):
            expected.losses.append(update.loss)
            expected.terms.append(update.terms)
            expected.gradients.append(update.gradients)
            expected.norms.append(update.grad_norm)
            expected.rates.append(update.rates)
            feature.plain_after_step(model)
        feature.plain_after_epoch(epoch)
    expected.weights = copies_of(named)
    expected.buffers = dict(model.named_buffers())
    return expected


class TwoHeads(Net):
    def __init__(self, seed=0):
        super().__init__(seed=seed)
        self.score = nn.Linear(7, 1)

    def forward(self, x):
        hidden = self.blocks(self.embed(x))
        return self.finish(hidden), self.score(hidden.mean(1))[:, 0]


def is_scored(y):
    """True for few samples: many batches have none, and neither has the last window of an epoch."""
    return (y[:, -1] >= 0) & (y[:, 1] != 2) & (y[:, 1] != y[:, 2])


def two_terms(output, y):
    return {"nll": cross_entropy(output[0], y), "score": (output[1][is_scored(y)] - 1).square().mean()}


def two_counts(y):
    return {"nll": (y != -100).sum(), "score": is_scored(y).sum()}


class Terms(Feature):
    def model(self, seed):
        return TwoHeads(seed)

    def loss(self, model):
        return two_terms

    def arguments(self, loss, optimizers):
        return {"loss_fn": loss, "count_fn": two_counts}


class TermsWithATotal(Terms):
    def loss(self, model):
        def with_total(output, y):
            terms = two_terms(output, y)
            return terms | {"loss": (2 * terms["nll"] + 0.3 * terms["score"]) / 2}

        return with_total

    def plain_loss(self, model, loss, x, y):
        terms = two_terms(model(x), y)
        return terms | {"loss": terms["nll"] + (0.15 * terms["score"] if is_scored(y).any() else 0)}


class Towers(nn.Module):
    """Nested outputs, a temperature without a dimension, and an output that the loss does not use."""

    _no_split_modules = ("Block",)

    def __init__(self, seed=0, dropout=0.0):
        super().__init__()
        torch.manual_seed(seed)
        self.left, self.right = (nn.Sequential(nn.Linear(2 * FEATURES, 7), nn.Dropout(dropout), Block(7)) for _ in "lr")
        self.idle = nn.Linear(7, 1)
        self.log_scale = nn.Parameter(torch.tensor(0.7))

    def forward(self, x):
        left, right = self.left(x[:, :2].flatten(1)), self.right(x[:, 2:].flatten(1))
        return {"pair": (left, right), "scale": self.log_scale.exp(), "idle": self.idle(left)}


def info_nce(output, y):
    left, right = map(normalize, output["pair"])
    return cross_entropy(output["scale"] * left @ right.T, torch.arange(len(y), device=left.device))


class Contrastive(Feature):
    def model(self, seed):
        return Towers(seed)

    def loss(self, model):
        return info_nce

    def arguments(self, loss, optimizers):
        return {"loss_fn": disttrain.global_loss(loss)}


class LearntDice(nn.Module):
    """Batch Dice with a parameter of its own, and a penalty on a weight of the model."""

    def __init__(self, model):
        super().__init__()
        self.sharpness, self.models = nn.Parameter(torch.tensor(1.5)), [model]

    def forward(self, logits, y):
        classes = torch.arange(CLASSES, device=y.device)[:, None]
        found, wanted = (self.sharpness * logits).softmax(1), y[:, None] == classes
        dice = (2 * (found * wanted).sum((0, 2)) + 1) / (found.sum((0, 2)) + wanted.sum((0, 2)) + 1)
        return {"dice": 3 * (1 - dice.mean()), "penalty": 0.1 * self.models[0].head.weight.square().sum()}


class Dice(Contrastive):
    def model(self, seed):
        return Net(seed=seed)

    def loss(self, model):
        return LearntDice(model)

    def optimizers(self, model, loss):
        return [torch.optim.SGD([*model.parameters(), *loss.parameters()], lr=0.5, momentum=0.5)]


class Normed(Net):
    def __init__(self, seed=0, kind=nn.BatchNorm1d):
        super().__init__(seed=seed)
        self.first, self.second = kind(7), kind(7, momentum=None)

    def forward(self, x):
        hidden = self.blocks(self.first(self.embed(x).transpose(1, 2)).transpose(1, 2))
        return self.finish(self.second(hidden.transpose(1, 2)).transpose(1, 2))


class SyncedBatchNorm(Feature):
    sensitivity = 2

    def model(self, seed):
        return Normed(seed)

    def batch_size(self, ranks):
        return WINDOW // ranks

    def arguments(self, loss, optimizers):
        return {"loss_fn": loss, "sync_batchnorm": True}


class ArcFace(nn.Module):
    def __init__(self):
        super().__init__()
        self.centres = nn.Parameter(torch.randn(CLASSES, CLASSES, generator=torch.Generator().manual_seed(3)))
        self.scale = nn.Parameter(torch.tensor(3.0))

    def forward(self, output, y):
        cosines = normalize(output.mean(2)) @ normalize(self.centres).T
        margin = 0.2 * (y[:, :1] == torch.arange(CLASSES, device=y.device))
        return cross_entropy(self.scale * (cosines - margin), y[:, 0])


class Centres(Feature):
    sensitivity = 3

    def loss(self, model):
        return ArcFace()

    def optimizers(self, model, loss):
        groups = [{"params": [*model.parameters(), loss.centres]}, {"params": [loss.scale], "weight_decay": 0.0}]
        return [torch.optim.AdamW(groups, lr=0.02, eps=1e-3)]

    def arguments(self, loss, optimizers):
        return {"loss_fn": loss, "count_fn": len}


def matrices_and_the_rest(model):
    return ([p for p in model.parameters() if (p.ndim == 2) == wanted] for wanted in (True, False))


def falling(optimizer, total):
    return lr_scheduler.ExponentialLR(optimizer, 0.8)


class TwoOptimizers(Feature):
    """One is scheduled per update, and the other per epoch."""

    def optimizers(self, model, loss):
        matrices, rest = matrices_and_the_rest(model)
        return [torch.optim.SGD(matrices, lr=0.5, momentum=0.5), torch.optim.AdamW(rest, lr=0.03, eps=1e-3)]

    def arguments(self, loss, optimizers):
        halving = disttrain.per_epoch(lr_scheduler.StepLR(optimizers[1], 1, 0.5))
        return {"loss_fn": loss, "lr_scheduler": [falling, halving]}

    def plain_start(self, model, optimizers):
        self.schedulers = falling(optimizers[0], None), lr_scheduler.StepLR(optimizers[1], 1, 0.5)

    def plain_after_step(self, model):
        self.schedulers[0].step()

    def plain_after_epoch(self, epoch):
        self.schedulers[1].step()


class WideMuon(torch.optim.Muon):
    """torch's, without the cast to bfloat16, whose rounding alone is 1e-3."""

    def step(self):
        with patch.object(torch.Tensor, "bfloat16", torch.Tensor.clone):
            return super().step()


class MuonAndAdamW(TwoOptimizers):
    sensitivity = 4

    def optimizers(self, model, loss):
        matrices, rest = matrices_and_the_rest(model)
        return [WideMuon(matrices, lr=0.05), torch.optim.AdamW(rest, lr=0.03, eps=1e-3)]

    def well_conditioned(self, weights):
        # Under a softmax the rows of the head's gradient add up to zero. Muon multiplies the rounding in that
        # direction by 3.4445 ** 5 = 485, which shifts all logits alike. A replay of the gradients checks it.
        head = weights["head.weight"]
        return weights | {"head.weight": head - head.mean(0)}


class Adafactor(Feature):
    sensitivity = 4

    def optimizers(self, model, loss):
        return [torch.optim.Adafactor(model.parameters(), lr=0.1, weight_decay=0.1)]


class Plateau(Feature):
    """The score is taken after every update, and never improves."""

    @staticmethod
    def scheduler(optimizer):
        return lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=1)

    def arguments(self, loss, optimizers):
        plateau = disttrain.on_plateau(self.scheduler(optimizers[0]), lambda _: 1.0, disttrain.Events.STEP_COMPLETED)
        return {"loss_fn": loss, "lr_scheduler": plateau}

    def plain_start(self, model, optimizers):
        self.plateau = self.scheduler(optimizers[0])

    def plain_after_step(self, model):
        self.plateau.step(1.0)


def consistency(outputs, y):
    student, teacher = outputs
    return cross_entropy(student[:, :, 0], y[:, 0]) + 20 * mse_loss(student, teacher)


class MeanTeacher(Feature):
    def loss(self, model):
        return consistency

    def arguments(self, loss, optimizers):
        return {"loss_fn": loss, "count_fn": len, "model_fn": lambda model, x: (model(x), self.teacher(x))}

    def attach(self, trainer):
        self.teacher = EMAHandler(trainer.model, 0.3).attach(trainer).teacher()

    def plain_start(self, model, optimizers):
        self.teacher = copy.deepcopy(model).requires_grad_(False)

    def plain_loss(self, model, loss, x, y):
        return loss((model(x), self.teacher(x)), y)

    def plain_after_step(self, model):
        for average, weight in zip(self.teacher.parameters(), model.parameters(), strict=True):
            average.lerp_(weight.detach(), 0.3)


ALL = [Terms, TermsWithATotal, Contrastive, Dice, SyncedBatchNorm, Centres, TwoOptimizers, MuonAndAdamW, Adafactor]
ALL += [Plateau, MeanTeacher]
