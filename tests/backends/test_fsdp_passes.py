"""Scripts that reach the weights past a unit's inputs and outputs. Each gives the update of plain PyTorch."""

import copy
import warnings

import pytest
import torch
from torch import nn
from torch.distributions import Normal

from disttrain import (
    ConfigurationError,
    DisttrainWarning,
    Events,
    create_supervised_evaluator,
    create_supervised_trainer,
)
from disttrain.guards import guard_of
from disttrain.metrics import Loss
from tests.layouts import CPU, DDP, FSDP, FSDP1, FSDP_DEVICES, HSDP, ZERO2, ZERO3, Layout
from tests.ranks import on_ranks
from tests.support import CLASSES, FEATURES, distance, loader_of, record, sgd, stops, update_error, weights_of

pytestmark = pytest.mark.per_backend

LAYOUTS = [CPU, DDP, FSDP, FSDP1, HSDP]
LOW_PRECISION = [Layout("fsdp", 2, "bf16"), Layout("fsdp1", 2, "bf16")]
WIDTH, WINDOW = 7, 16


def regression_data():
    """Two whole windows, and a short one that needs a filler."""
    generator = torch.Generator().manual_seed(1)
    return torch.randn(37, FEATURES, generator=generator), torch.randn(37, CLASSES, generator=generator)


class Stage(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.outer = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return self.mix(x)

    def mix(self, x):
        return x + self.outer(torch.tanh(self.inner(x)))


class Script(nn.Module):
    """A model with two inner units, and the functions that go with it."""

    _no_split_modules = ("Stage",)
    model_fn = None

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Linear(FEATURES, WIDTH)
        self.first, self.second = Stage(), Stage()
        self.head = nn.Linear(WIDTH, CLASSES)

    def encode(self, x):
        return self.second(self.first(self.embed(x)))

    def forward(self, x):
        return self.head(self.encode(x))

    def loss(self, y_pred, y):
        return nn.functional.mse_loss(y_pred, y)

    def predict(self, x):
        return self.model_fn(self, x) if self.model_fn else self(x)


def slow_sgd(model):
    return sgd(model, 0.1, weight_decay=0.05)


def plain_run(model, data, after_step=None, make_optimizer=slow_sgd):
    """Train `model` itself in float64, with one large batch per update. Return the losses."""
    optimizer, losses = make_optimizer(model.double()), []
    for x, y in zip(*(part.double().split(WINDOW) for part in data), strict=True):
        model.zero_grad()
        loss = model.loss(model.predict(x), y)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        if after_step:
            after_step(model)
    return losses


def trainer_of(model, make_optimizer=slow_sgd, **options):
    options = {"model_fn": model.model_fn, "global_batch_size": WINDOW} | options
    return create_supervised_trainer(model, make_optimizer(model), model.loss, **options)


def check_script(kind, tolerance=1e-5, **options):
    """Train and evaluate, with any warning of ours as an error."""
    model, reference, data = kind(), kind(), regression_data()
    start = copy.deepcopy(dict(model.named_parameters()))
    expected = plain_run(reference, data)
    warnings.simplefilter("error", DisttrainWarning)
    trainer = trainer_of(model, **options)
    losses = record(trainer, "loss")
    trainer.run(loader_of(*data))
    assert losses == pytest.approx(expected, rel=10 * tolerance)
    assert update_error(start, weights_of(trainer), dict(reference.named_parameters())) < tolerance
    return model, reference


# Outputs that FSDP cannot see into, or that change afterwards


class ReturnsNormal(Script):
    def forward(self, x):
        return Normal(super().forward(x), 1)

    def loss(self, y_pred, y):
        return -y_pred.log_prob(y).mean()


def change(module, forward):
    """Give `module` a class with another `forward`, under the name that makes it a unit."""
    module.__class__ = type("Stage", (Stage,), {"forward": forward})


class UnitReturnsNormal(Script):
    def __init__(self):
        super().__init__()
        change(self.first, lambda stage, x: Normal(stage.mix(x), 1))
        change(self.second, lambda stage, normal: Normal(stage.mix(normal.mean), 1))

    def forward(self, x):
        return self.head(self.encode(x).mean)


class UnitReturnsItsParameter(Script):
    def __init__(self):
        super().__init__()
        self.second.scale = nn.Parameter(torch.full((WIDTH,), 2.0))
        change(self.second, lambda stage, x: Normal(stage.mix(x), stage.scale))

    def forward(self, x):
        normal = self.encode(x)
        return self.head(normal.mean / normal.scale)


class LossEditsOutput(Script):
    def forward(self, x):
        return super().forward(x)[:, None][:, 0]

    def loss(self, y_pred, y):
        y_pred *= 0.5
        return super().loss(y_pred, y)


class RootEditsUnitOutput(Script):
    def __init__(self):
        super().__init__()
        change(self.first, lambda stage, x: stage.mix(x)[:, None][:, 0])

    def encode(self, x):
        return self.second(self.first(self.embed(x)).mul_(0.5))


def _leave_a_term(stage, x):
    output = stage.mix(x)
    stage.term = stage.inner(output).square().mean()
    return output


class TermsLeftOnModules(Script):
    def __init__(self):
        super().__init__()
        change(self.first, _leave_a_term)

    def forward(self, x):
        hidden = self.encode(x)
        output = self.head(hidden)
        self.term = self.head(hidden.tanh()).square().mean()
        return output

    def loss(self, y_pred, y):
        return super().loss(y_pred, y) + self.term + 0.3 * self.first.term


class NormalFromOneUnit(ReturnsNormal):
    _no_split_modules = None


class EditedOutputOfOneUnit(LossEditsOutput):
    _no_split_modules = None


class OnlyTheTermCounts(TermsLeftOnModules):
    def loss(self, y_pred, y):
        return self.first.term


# Other ways to call the model


class CallsAMethod(Script):
    model_fn = staticmethod(lambda model, x: model.encode(x)[:, :CLASSES])


class CallsMethodsAroundTheModel(Script):
    model_fn = staticmethod(lambda model, x: model.head(model.encode(x)) * model(-x) + model.head(model.embed(x)))


class CallsTheModelTwice(Script):
    model_fn = staticmethod(lambda model, x: model(nn.functional.pad(model(x), (0, 1))) / 2)


class CallsIntoAUnit(Script):
    model_fn = staticmethod(lambda model, x: model.head(model.first(model.first.mix(model.embed(x)))) / 2)


class LeavesAUnitOut(Script):
    model_fn = staticmethod(lambda model, x: model.head(model.first(model.embed(x))))


class WithEmbeddings(CallsAMethod):
    """Accelerate makes one unit of the last norm and the head, and the method calls only the norm."""

    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)

    def encode(self, x):
        return self.norm(super().encode(x))

    def get_input_embeddings(self):
        return self.embed

    def get_output_embeddings(self):
        return self.head


# Weights that are read outside their unit


class RootReadsAUnit(Script):
    def encode(self, x):
        return super().encode(self.embed(x)[:, :FEATURES] @ self.second.inner.weight[:FEATURES, :FEATURES].T)


class LossReadsAllWeights(Script):
    def loss(self, y_pred, y):
        squares = sum(p.square().sum() for p in self.parameters())
        return super().loss(y_pred, y) + 10 * squares / sum(p.numel() for p in self.parameters())


class LossKeptTheWeights(Script):
    def __init__(self):
        super().__init__()
        self.decayed = [self.head.weight, self.first.inner.weight]

    def loss(self, y_pred, y):
        return super().loss(y_pred, y) + sum(p.norm() for p in self.decayed)


class Decay(nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.weight = weight

    def forward(self, y_pred, y):
        return nn.functional.mse_loss(y_pred, y) + self.weight.norm()


class LossModuleHoldsAWeight(Script):
    def __init__(self):
        super().__init__()
        vars(self)["loss"] = Decay(self.first.inner.weight)


class LossReadsTiedWeights(LossReadsAllWeights):
    def __init__(self):
        super().__init__()
        self.first.outer.weight = self.first.inner.weight
        self.again = nn.Linear(WIDTH, CLASSES)
        self.again.weight = self.head.weight


class LossReadsARecurrentUnit(LossReadsAllWeights):
    def __init__(self):
        super().__init__()
        self.first.cell = nn.LSTM(WIDTH, WIDTH)
        change(self.first, lambda stage, x: stage.cell(stage.mix(x)[None])[0][0])


EXACT = [
    NormalFromOneUnit,
    EditedOutputOfOneUnit,
    LossReadsTiedWeights,
    LossModuleHoldsAWeight,
    LossReadsARecurrentUnit,
    ReturnsNormal,
    UnitReturnsNormal,
    UnitReturnsItsParameter,
    LossEditsOutput,
    RootEditsUnitOutput,
    TermsLeftOnModules,
    OnlyTheTermCounts,
    CallsAMethod,
    CallsMethodsAroundTheModel,
    CallsTheModelTwice,
    CallsIntoAUnit,
    LeavesAUnitOut,
    WithEmbeddings,
    RootReadsAUnit,
    LossReadsAllWeights,
    LossKeptTheWeights,
]


@on_ranks(LAYOUTS[:-1], kind=EXACT)
def test_the_update_and_the_evaluation_are_exact(ranks, kind):
    model, reference = check_script(kind)
    x, y = (part[: 2 * ranks.size + 2] for part in regression_data())

    def mean_of(output):
        return output.mean if isinstance(output, Normal) else output

    metrics = {"loss": Loss(nn.MSELoss())}
    evaluator = create_supervised_evaluator(model, metrics, model_fn=kind.model_fn, model_transform=mean_of)
    expected = nn.functional.mse_loss(mean_of(reference.predict(x.double())), y.double()).item()
    assert evaluator.run(loader_of(x, y)).metrics["loss"] == pytest.approx(expected, rel=1e-4)


@on_ranks(FSDP_DEVICES, kind=[ReturnsNormal, CallsTheModelTwice, CallsIntoAUnit, LeavesAUnitOut, LossReadsAllWeights])
def test_the_update_and_the_evaluation_are_exact_on_a_device(ranks, kind):
    test_the_update_and_the_evaluation_are_exact.body(ranks, kind)


@on_ranks([HSDP], kind=[UnitReturnsNormal, RootReadsAUnit, LossReadsAllWeights])
def test_the_update_is_exact_with_replicas(ranks, kind):
    check_script(kind)


@pytest.mark.slow
@on_ranks([FSDP, FSDP1, HSDP], kind=EXACT, sync_each_batch=[False, True])
def test_the_update_is_exact_with_clipping_and_either_kind_of_accumulation(ranks, kind, sync_each_batch):
    check_script(kind, sync_each_batch=sync_each_batch, max_grad_norm=100.0)


@on_ranks(LOW_PRECISION, kind=[TermsLeftOnModules, CallsTheModelTwice, LeavesAUnitOut, RootReadsAUnit])
def test_the_update_is_close_in_low_precision(ranks, kind):
    check_script(kind, tolerance=0.03)


class SkipsAUnit(Script):
    """Only the first half of each window goes through the second unit."""

    def encode(self, x):
        hidden, marked = self.first(self.embed(x)), x[:, :1] > 0
        return torch.where(marked, self.second(hidden), hidden) if marked.any() else hidden


@on_ranks(LAYOUTS)
def test_a_unit_that_the_last_micro_batch_leaves_out_is_reduced(ranks):
    x, y = (part[:32] for part in regression_data())
    x[:, 0] = torch.where(torch.arange(32) % WINDOW < WINDOW // 2, 1.0, -1.0)
    model, reference = SkipsAUnit(), SkipsAUnit()
    plain_run(reference, (x, y))
    trainer = trainer_of(model, max_grad_norm=100.0)
    trainer.run(loader_of(x, y))
    assert update_error(SkipsAUnit().state_dict(), weights_of(trainer), reference.state_dict()) < 1e-5


@on_ranks([FSDP, FSDP1])
def test_a_look_at_the_device_or_type_gathers_nothing(ranks):
    class Looks(Script):
        def forward(self, x):
            x = x.to(self.second.inner.weight.device).type_as(self.second.inner.weight)
            assert {p.dtype for p in self.parameters()} == {torch.float32}
            assert self.second.inner.weight.shape == (WIDTH, WIDTH)
            return super().forward(x)

    def gathers(kind):
        trainer, profile = trainer_of(kind(), skip_checks="all", sync_each_batch=True), torch.profiler.profile()
        # The loss is examined in the first two updates, and the third is short.
        trainer.add_event_handler(Events.ITERATION_STARTED(once=4), lambda: profile.start())
        trainer.add_event_handler(Events.GRADIENTS_COMPUTED(once=4), lambda: profile.stop())
        trainer.run(loader_of(*regression_data()), max_iters=4)
        return sum(event.name.startswith("c10d::") and "allgather" in event.name for event in profile.events())

    assert gathers(Looks) == gathers(Script)
    # A unit that is read from outside is gathered for that, and then stays so for the backward pass.
    counts = gathers(LossReadsAllWeights), gathers(Script)
    assert counts[0] == counts[1] >= 5 * WINDOW // 4, counts


@on_ranks([CPU, DDP, FSDP, FSDP1])
def test_a_loss_metric_that_reads_weights(ranks):
    model, reference = check_script(LossReadsAllWeights)
    x, y = (part[:6] for part in regression_data())
    evaluator = create_supervised_evaluator(model, {"loss": Loss(model.loss)})
    expected = reference.loss(reference(x.double()), y.double()).item()
    assert evaluator.run(loader_of(x, y)).metrics["loss"] == pytest.approx(expected, rel=1e-4)


@on_ranks([FSDP, FSDP1])
def test_a_loss_that_reads_weights_is_still_checked(ranks):
    class Sums(LossReadsAllWeights):
        def loss(self, y_pred, y):
            return super().loss(y_pred, y) * len(y)

    with stops("count_fn"):
        trainer_of(Sums(), count_fn=len).run(loader_of(*regression_data()), max_iters=1)


@on_ranks([FSDP, FSDP1, ZERO2, ZERO3])
def test_a_transformer_encoder_evaluates_padding_as_in_one_process(ranks):
    def model_fn(model, x):
        return model(x, src_key_padding_mask=(torch.arange(3) > 1).expand(len(x), 3))

    torch.manual_seed(0)
    model, x = nn.TransformerEncoder(nn.TransformerEncoderLayer(6, 2, 8, batch_first=True), 2), torch.randn(12, 3, 6)
    with torch.no_grad():
        expected = model_fn(copy.deepcopy(model).eval(), x).square().mean().item()
    create_supervised_trainer(model, sgd(model), nn.MSELoss())
    evaluator = create_supervised_evaluator(model, {"loss": Loss(nn.MSELoss())}, model_fn=model_fn)
    assert evaluator.run(loader_of(x, torch.zeros_like(x))).metrics["loss"] == pytest.approx(expected, rel=1e-5)


class GradientPenalty(Script):
    @staticmethod
    def model_fn(model, x):
        x = x.clone().requires_grad_()
        output = model(x)
        return output, torch.autograd.grad(output.sum(), x, create_graph=True)[0]

    def loss(self, y_pred, y):
        return super().loss(y_pred[0], y) + y_pred[1].square().mean()


class PenaltyInTheLoss(Script):
    def forward(self, x):
        self.hidden = self.embed(x)
        return self.head(self.second(self.first(self.hidden)))

    def loss(self, y_pred, y):
        (slope,) = torch.autograd.grad(y_pred.sum(), self.hidden, create_graph=True)
        return super().loss(y_pred, y) + slope.square().mean()


@on_ranks(LAYOUTS[:-1], kind=[GradientPenalty, PenaltyInTheLoss])
def test_a_gradient_penalty(ranks, kind):
    if ranks.layout == FSDP1:
        with pytest.raises(ConfigurationError, match=r"create_graph.*fsdp_version: 2"):
            check_script(kind)
    else:
        check_script(kind)


@on_ranks([FSDP, FSDP1])
def test_the_nan_trace_replays_a_model_that_hides_its_output(ranks):
    x, y = regression_data()
    y[WINDOW] = 1e30
    trainer = trainer_of(UnitReturnsNormal())
    trainer.run_dir = ranks.tmp
    seen = record(trainer, "skip_reason")
    trainer.run(loader_of(x, y))
    kept = torch.arange(len(x)) // WINDOW != 1
    reference = UnitReturnsNormal()
    plain_run(reference, (x[kept], y[kept]))
    assert seen == [None, "nonfinite", None] and guard_of(trainer).incidents[0].stage == "loss"
    assert distance(weights_of(trainer), reference.state_dict()) < 1e-5


# What cannot be made exact


@pytest.mark.contract
@on_ranks([FSDP, FSDP1])
def test_a_gradient_that_goes_to_a_shard_stops_on_every_rank(ranks):
    model = Script()
    trainer = trainer_of(model)

    @trainer.on(Events.LOSS_COMPUTED)
    def add_a_term(engine):
        # FSDP1's flat piece stops the rank that reads it at once, and the launcher then ends the others.
        if ranks.rank == 1 or ranks.layout == FSDP1:
            weight = model.first.inner.weight
            engine.state.micro_batch.loss += (weight.to_local() if ranks.layout == FSDP else weight).sum()

    with stops(r"(shard|flat piece) of first\.inner\.weight.*skip_checks=\[\"(gradients|weight_edits)"):
        trainer.run(loader_of(*regression_data()), max_iters=1)


@on_ranks([FSDP])
def test_a_gradient_that_was_not_reduced_stops(ranks):
    model = NormalFromOneUnit()
    trainer = trainer_of(model)
    trainer.add_event_handler(Events.BACKWARD_COMPLETED, lambda: model(torch.ones(1, FEATURES)).mean.sum().backward())
    with stops(r"gradient of embed\.weight was not reduced"):
        trainer.run(loader_of(*regression_data()), max_iters=1)
