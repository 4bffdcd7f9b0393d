"""Scripts that hook, edit or keep the weights, or have unusual ones. Each is exact, or stops."""

import copy
import warnings

import pytest
import schedulefree
import torch
from torch import nn

from disttrain import (
    ConfigurationError,
    DisttrainWarning,
    Events,
    create_supervised_evaluator,
    create_supervised_trainer,
)
from tests.backends.test_fsdp_passes import WIDTH, Script, change, check_script, plain_run, regression_data, trainer_of
from tests.layouts import CPU, DDP, FSDP, FSDP1, FSDP_DEVICES, HSDP, Layout
from tests.ranks import on_ranks
from tests.support import (
    FEATURES,
    Net,
    distance,
    loader_of,
    ragged_data,
    record,
    sgd,
    stops,
    update_error,
    warns,
    weights_of,
)

pytestmark = pytest.mark.per_backend

LAYOUTS = [CPU, DDP, FSDP, FSDP1]


def matrices(model):
    """One weight of the root, and one of an inner unit."""
    return [model.head.weight, model.first.inner.weight]


def mask_for(weight):
    return torch.ones(5 if weight.numel() == 5 * WIDTH else WIDTH, WIDTH).triu()


def run_and_compare(trainer, reference, tolerance=1e-5):
    warnings.simplefilter("error", DisttrainWarning)
    trainer.run(loader_of(*regression_data()))
    assert update_error(Script().state_dict(), weights_of(trainer), reference.state_dict()) < tolerance


# Hooks


def on_gradient(weight, mask):
    return weight.register_hook(lambda gradient: gradient * mask)


def after_accumulation(weight, mask):
    def hook(parameter):
        parameter.grad.mul_(mask)

    return weight.register_post_accumulate_grad_hook(hook)


@on_ranks(LAYOUTS, attach=[on_gradient, after_accumulation], when=["before", "after", "after, to the old object"])
def test_hooks_on_weights(ranks, attach, when):
    model, reference = Script(), Script()
    masks, weights = [mask_for(weight) for weight in matrices(model)], matrices(model)
    theirs = list(map(attach, matrices(reference.double()), masks))
    plain_run(reference, regression_data(), after_step=lambda _: theirs[0].remove())
    handles = list(map(attach, weights, masks)) if when == "before" else None
    trainer = trainer_of(model)
    handles = handles or list(map(attach, matrices(model) if when == "after" else weights, masks))
    trainer.add_event_handler(Events.STEP_COMPLETED, handles[0].remove)
    if ranks.layout == FSDP1 and attach is after_accumulation:
        with stops("post-accumulate.*register_hook"):
            trainer.run(loader_of(*regression_data()), max_iters=1)
    else:
        run_and_compare(trainer, reference)


@on_ranks([Layout("fsdp", 2, "bf16"), Layout("fsdp1", 2, "bf16")])
def test_a_mask_in_full_precision_fits_a_low_precision_gradient(ranks):
    model = Script()
    mask, before = mask_for(model.head.weight), model.head.weight.detach().clone()
    on_gradient(model.head.weight, mask)
    trainer = trainer_of(model, sgd)
    trainer.run(loader_of(*regression_data()), max_iters=1)
    assert torch.equal(weights_of(trainer)["head.weight"] != before, mask.bool())


# Edits


def clamp(weight, mask):
    weight.clamp_(-0.1, 0.1)


def clamp_data(weight, mask):
    weight.data.clamp_(-0.1, 0.1)


def assign_data(weight, mask):
    weight.data = weight.data.clamp(-0.1, 0.1)


def prune(weight, mask):
    weight.data *= mask


def normalise(weight, mask):
    weight /= weight.square().sum().sqrt()


def zero_a_row(weight, mask):
    weight[1].zero_()


def assign_to_small_ones(weight, mask):
    weight.data[weight.abs() < 0.2] = 0


def limit_the_rows(weight, mask):
    weight.renorm_(2, 0, 0.5)


ELEMENTWISE = [clamp, clamp_data, assign_data, assign_to_small_ones]
EDITS = [*ELEMENTWISE, prune, normalise, zero_a_row, limit_the_rows]


def editor(edit):
    masks = [mask_for(weight) for weight in matrices(Script())]

    @torch.no_grad()
    def apply(weights):
        for weight, mask in zip(weights, masks, strict=True):
            edit(weight, mask)

    return apply


def check_edit(ranks, edit, act):
    """`act(model, trainer, apply)` arranges for the edit before the run and after each step."""
    model, reference, apply = Script(), Script(), editor(edit)
    apply(matrices(reference))
    plain_run(reference, regression_data(), after_step=lambda m: apply(matrices(m)))
    old = matrices(model)
    trainer = trainer_of(model)

    def run():
        warnings.simplefilter("error", DisttrainWarning)
        act(model, old, apply)
        trainer.add_event_handler(Events.STEP_COMPLETED, lambda: act(model, old, apply))
        run_and_compare(trainer, reference)

    if ranks.layout == FSDP1 and edit not in ELEMENTWISE:
        with stops(r"FSDP1.*head\.weight.*fsdp_version: 2"):
            run()
    else:
        run()


@on_ranks(LAYOUTS, edit=EDITS)
def test_edits_before_the_run_and_from_a_handler(ranks, edit):
    check_edit(ranks, edit, lambda model, old, apply: apply(matrices(model)))


@on_ranks(FSDP_DEVICES, edit=[clamp, assign_data])
def test_edits_on_a_device(ranks, edit):
    check_edit(ranks, edit, lambda model, old, apply: apply(matrices(model)))


@on_ranks([HSDP], edit=[prune, zero_a_row])
def test_edits_reach_every_replica(ranks, edit):
    check_edit(ranks, edit, lambda model, old, apply: apply(matrices(model)))


@on_ranks(LAYOUTS, edit=[clamp, assign_data])
def test_edits_through_references_from_before_the_trainer(ranks, edit):
    check_edit(ranks, edit, lambda model, old, apply: apply(old))


@on_ranks(LAYOUTS, edit=[clamp_data, zero_a_row], how=["evaluator", "call", "call, to the old object"])
def test_edits_after_an_evaluation(ranks, edit, how):
    x, y = (part[:4] for part in regression_data())

    def act(model, old, apply):
        if how == "evaluator":
            create_supervised_evaluator(model).run(loader_of(x, y))
        elif ranks.layout != FSDP1:
            with torch.no_grad():
                model(x)
        apply(old if "old" in how else matrices(model))

    check_edit(ranks, edit, act)


@on_ranks(
    LAYOUTS,
    event=[Events.FORWARD_COMPLETED, Events.LOSS_COMPUTED, Events.BACKWARD_COMPLETED, Events.GRADIENTS_COMPUTED],
)
def test_edits_in_mid_window_reach_the_master_weights(ranks, event):
    model, reference, apply = Script(), Script(), editor(clamp_data)
    apply(matrices(reference))
    trainer = trainer_of(model, lambda m: sgd(m, 0.0))
    trainer.add_event_handler(event, lambda: apply(matrices(model)))
    losses = record(trainer, "loss")
    x, y = (part[:32] for part in regression_data())
    trainer.run(loader_of(x, y))
    assert distance(weights_of(trainer), reference.state_dict()) == 0
    assert losses[1] == pytest.approx(reference.loss(reference(x[16:]), y[16:]).item(), rel=1e-5)


@on_ranks([CPU, DDP, FSDP])
def test_a_call_of_the_model_before_the_step_leaves_no_old_weights_behind(ranks):
    model, reference = Script(), Script()
    plain_run(reference, regression_data())
    trainer = trainer_of(model)
    trainer.add_event_handler(Events.GRADIENTS_CLIPPED, torch.no_grad()(lambda: model(torch.ones(1, FEATURES))))
    run_and_compare(trainer, reference)


@on_ranks([CPU, DDP, FSDP])
def test_a_layer_is_drawn_anew_as_in_one_process(ranks):
    model, reference = Script(), Script()
    trainer = trainer_of(model)
    for each in (model, reference):
        torch.manual_seed(3)
        each.first.inner.reset_parameters()
        nn.init.normal_(each.head.weight)
        each.embed.weight.data += torch.randn_like(each.embed.weight)
    assert distance(weights_of(trainer), reference.state_dict()) == 0


@on_ranks(LAYOUTS)
def test_load_state_dict_before_the_run_and_from_a_handler(ranks):
    model, reference = Script(), Script()
    other = {name: value.flip(0) for name, value in Script().state_dict().items()}
    reference.load_state_dict(other)
    trainer = trainer_of(model)
    model.load_state_dict(other)
    assert distance(weights_of(trainer), other) == 0
    x, y = regression_data()
    plain_run(reference, (x[32:], y[32:]))
    trainer.add_event_handler(Events.STEP_COMPLETED(once=2), lambda: model.load_state_dict(other))
    run_and_compare(trainer, reference)


@on_ranks(LAYOUTS)
def test_a_schedule_free_optimizer_swaps_its_weights(ranks):
    def make(model):
        optimizer = schedulefree.SGDScheduleFree(model.parameters(), lr=0.1)
        optimizer.train()
        return optimizer

    model, reference, (x, y) = Script(), Script(), regression_data()
    theirs = make(reference.double())
    plain_run(reference, (x, y), make_optimizer=lambda _: theirs)
    theirs.eval()
    warnings.filterwarnings("ignore", "SGDScheduleFree will see shards")
    trainer = trainer_of(model, make)

    @trainer.on(Events.ITERATION_COMPLETED)
    def evaluate():
        trainer.optimizer.eval()
        create_supervised_evaluator(model).run(loader_of(x[:4], y[:4]))
        trainer.optimizer.train()

    trainer.add_event_handler(Events.COMPLETED, trainer.optimizer.eval)
    run_and_compare(trainer, reference)


@on_ranks([FSDP, FSDP1])
def test_the_model_can_still_be_moved_and_its_shards_copied_and_saved(ranks):
    model, reference = Script(), Script()
    plain_run(reference, regression_data())
    trainer = trainer_of(model)
    model.to(trainer.accelerator.device)
    before = weights_of(trainer)
    copy.deepcopy(model.head.weight).data.zero_()
    assert distance(weights_of(trainer), before) == 0
    torch.save([model.head.weight, model.head.weight.data], ranks.tmp / f"{ranks.rank}.pt")
    assert b"disttrain" not in (ranks.tmp / f"{ranks.rank}.pt").read_bytes()
    run_and_compare(trainer, reference)


# A second optimizer


@on_ranks(LAYOUTS, built=["before", "after"])
def test_a_second_optimizer(ranks, built):
    def body(model):
        return torch.optim.SGD([p for name, p in model.named_parameters() if "head" not in name], lr=0.1)

    model, reference = Script(), Script()
    plain_run(reference, regression_data(), make_optimizer=lambda m: sgd(m, 0.1))
    second = sgd(model.head, 0.1)
    trainer = trainer_of(model, body)
    second = second if built == "before" else sgd(model.head, 0.1)
    trainer.add_event_handler(Events.STEP_COMPLETED, lambda: second.step())
    if ranks.layout == FSDP and built == "before":
        with stops(r"SGD holds head\.weight.*after the trainer.*\"optimizers\""):
            trainer.run(loader_of(*regression_data()), max_iters=1)
    else:
        run_and_compare(trainer, reference)


@on_ranks([FSDP1], kind=["Adam", "AdamW", "Adamax", "NAdam", "RAdam", "RMSprop", "Rprop", "ASGD", "Adadelta"])
def test_a_second_optimizer_and_accelerate_s_clipping_may_read_flat_gradients(ranks, kind):
    model = Script()
    trainer = trainer_of(model, lambda model: sgd(model.embed, 0.1))
    second = getattr(torch.optim, kind)(model.head.parameters())

    @trainer.on(Events.GRADIENTS_COMPUTED)
    def clip_and_step():
        with trainer.backend.clipping():  # Hides the models of earlier tests from Accelerate.
            trainer.accelerator.clip_grad_norm_(model.parameters(), 0.01)
        assert trainer.gradients.total_norm() == pytest.approx(0.01, rel=1e-4)
        second.step()

    trainer.run(loader_of(*regression_data()))


# Modules that compute or edit their weights


class WeightNorm(Script):
    def __init__(self):
        super().__init__()
        nn.utils.parametrizations.weight_norm(self.head)
        nn.utils.parametrizations.weight_norm(self.first.inner)


class OldWeightNorm(Script):
    def __init__(self):
        super().__init__()
        with warnings.catch_warnings(action="ignore"):
            nn.utils.weight_norm(self.head)
            nn.utils.weight_norm(self.first.inner)


class SpectralNorm(Script):
    def __init__(self):
        super().__init__()
        nn.utils.parametrizations.spectral_norm(self.head)
        nn.utils.spectral_norm(self.first.inner)


@on_ranks(LAYOUTS, kind=[WeightNorm, OldWeightNorm, SpectralNorm])
def test_weights_that_are_computed_from_others(ranks, kind):
    check_script(kind)


class MaxNorm(Script):
    cause = "max_norm"

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(4, WIDTH, max_norm=1.0)

    def encode(self, x):
        return super().encode(x) + self.table((x[:, 0] > 0) + 2 * (x[:, 1] > 0))


class ClampsInForward(Script):
    cause = r"changes head\.weight"

    def forward(self, x):
        self.head.weight.data.clamp_(-0.1, 0.1)
        return super().forward(x)


@on_ranks([FSDP, FSDP1], kind=[MaxNorm, ClampsInForward])
def test_modules_that_change_their_weights_in_forward_stop(ranks, kind):
    with stops(kind.cause):
        trainer_of(kind()).run(loader_of(*regression_data()), max_iters=1)


# Unusual parameters


class ScriptedPart(Script):
    cause = "head, which is TorchScript"

    def __init__(self):
        super().__init__()
        with warnings.catch_warnings(action="ignore"):
            self.head = torch.jit.script(self.head)


class Complex(Script):
    cause = "phase.* is torch.complex64"

    def __init__(self):
        super().__init__()
        self.phase = nn.Parameter(torch.randn(WIDTH, dtype=torch.cfloat))

    def encode(self, x):
        return (super().encode(x) * self.phase).abs()


class Integer(Script):
    cause = "order, which is torch.int64"

    def __init__(self):
        super().__init__()
        self.order = nn.Parameter(torch.randperm(WIDTH), requires_grad=False)

    def encode(self, x):
        return super().encode(x)[:, self.order]


class TwoTypes(Script):
    cause = "scale is torch.float64"

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(WIDTH, dtype=torch.float64))

    def encode(self, x):
        return super().encode(x) * self.scale.to(x.dtype)


class ComplexUnit(Script):
    cause = "phase, which is torch.complex64"

    def __init__(self):
        super().__init__()
        del self.second.inner, self.second.outer
        self.second.phase = nn.Parameter(torch.randn(WIDTH, dtype=torch.cfloat))
        change(self.second, lambda stage, x: (x + stage.phase).abs())


@on_ranks([*LAYOUTS, Layout("fsdp", 2, "bf16")], kind=[ScriptedPart, Complex, ComplexUnit, Integer, TwoTypes])
def test_unusual_parameters(ranks, kind):
    low = ranks.layout.precision != "no"
    # For mixed precision, Accelerate gives all trainable parameters one type.
    fsdp2_takes = [TwoTypes if low else ComplexUnit]
    if torch.__version__ >= "2.12":
        fsdp2_takes.append(Integer)
    if not ranks.layout.is_sharded or (ranks.layout.config == "fsdp" and kind in fsdp2_takes):
        check_script(kind, tolerance=0.03 if low else 1e-5)
    else:
        with pytest.raises(ConfigurationError, match=f"{kind.cause}.*use DDP"):
            trainer_of(kind())


GRADIENT_EDITS = {
    "in_place": lambda p: p.grad.mul_(0.5),
    "assigned": lambda p: setattr(p, "grad", p.grad * 0.5),
    "clipped": lambda p: nn.utils.clip_grad_norm_([p], 0.01),
}


@on_ranks([FSDP, FSDP1], edit=list(GRADIENT_EDITS))
def test_a_handler_s_use_of_dot_grad_is_exact_or_stops(ranks, edit):
    def change(model):
        if model.head.weight.grad is not None:
            GRADIENT_EDITS[edit](model.head.weight)

    (x, y), model, plain = ragged_data(8), Net(), Net()
    nn.functional.cross_entropy(plain(x), y).backward()
    change(plain)
    sgd(plain).step()
    trainer = create_supervised_trainer(model, sgd(model), nn.CrossEntropyLoss(), global_batch_size=8)
    trainer.add_event_handler(Events.GRADIENTS_COMPUTED, lambda: change(model))
    must_stop = edit == "clipped" and ranks.layout == FSDP1
    with stops("flat piece of the gradient of head.weight") if must_stop else warns():
        trainer.run(loader_of(x, y))
    assert must_stop or update_error(Net().state_dict(), weights_of(trainer), plain.state_dict()) < 1e-5


@on_ranks([FSDP, FSDP1], event=[Events.STARTED, Events.ITERATION_COMPLETED(once=1), Events.COMPLETED])
def test_a_loop_over_the_parameters_in_an_evaluator_s_handler_edits_them_all(ranks, event):
    model, batches = Net(), list(loader_of(*ragged_data(8)))
    trainer = create_supervised_trainer(model, sgd(model), nn.CrossEntropyLoss())
    trainer.run(batches)
    before, evaluator = weights_of(trainer), create_supervised_evaluator(model)

    @evaluator.on(event)
    def halve():
        for parameter in model.parameters():
            parameter.data.mul_(0.5)

    evaluator.run(batches)
    torch.testing.assert_close(weights_of(trainer), {name: weight / 2 for name, weight in before.items()})
