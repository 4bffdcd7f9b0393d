"""Layers, outputs and losses that the backends were not made for: exact against plain PyTorch, or stopped."""

import copy
from dataclasses import dataclass, replace
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn.utils import parametrizations, rnn
from torch.utils.checkpoint import checkpoint

from disttrain import ConfigurationError, Events, create_supervised_evaluator, create_supervised_trainer
from disttrain.checkpoint import export_weights, load_weights
from disttrain.metrics import Loss
from tests.backends.test_weight_edits import LOW, trainer_of
from tests.exactness import WINDOW, check_against_reference, no_warning
from tests.layouts import CPU, DDP, FSDP, FSDP1, OFFLOAD2, OFFLOAD3, ZERO1, ZERO2, ZERO3, ZERO3_TIGHT, Layout
from tests.ranks import on_ranks
from tests.support import CLASSES, TOKENS, Net, loader_of, ragged_data, sgd, stops, update_error, weights_of, windows_of

pytestmark = pytest.mark.per_backend

STAGE3 = [ZERO3, ZERO3_TIGHT, OFFLOAD3]
ZERO = [ZERO1, ZERO2, OFFLOAD2, *STAGE3]
OURS = [CPU, DDP, *ZERO]
ANY = [*OURS, FSDP, FSDP1]


def check(build, make_loss, model_fn=lambda model, x: model(x), data=None):
    """Both the plain model and the trained one get a loss of their own, which may hold that model."""
    x, y = data or (ragged_data()[0], torch.arange(51 * TOKENS).view(51, TOKENS) % CLASSES)
    plain, model = build().double(), build()
    start, optimizer = copy.deepcopy(dict(plain.named_parameters())), sgd(plain)
    for inputs, targets in windows_of(x, y, WINDOW, epochs=2):
        optimizer.zero_grad()
        make_loss(plain)(model_fn(plain, inputs.double()), targets).backward()
        optimizer.step()
    with no_warning():
        trainer = create_supervised_trainer(
            model, sgd(model), make_loss(model), global_batch_size=WINDOW, model_fn=model_fn
        )
        trainer.run(loader_of(x, y), max_epochs=2)
    assert update_error(start, weights_of(trainer), dict(plain.named_parameters())) < 1e-5
    return trainer


def cross_entropy(model):
    return nn.CrossEntropyLoss()


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        torch.manual_seed(0)
        self.rnn, self.head = kind(6, 4, num_layers=2, batch_first=True, bidirectional=True), nn.Linear(8, CLASSES)

    def forward(self, x):
        lengths = 1 + (x[:, 1:, 0] > 0).sum(1)
        output, _ = self.rnn(rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False))
        return self.head(rnn.pad_packed_sequence(output, batch_first=True, total_length=TOKENS)[0]).transpose(1, 2)


@on_ranks(ZERO, kind=[nn.LSTM, nn.GRU])
def test_a_packed_rnn_with_one_batch_of_one_sequence(ranks, kind):
    check(lambda: Recurrent(kind), cross_entropy)


@dataclass(slots=True)
class Scores:
    logits: torch.Tensor


class Gaussian(nn.Module):
    def __init__(self, wrap):
        super().__init__()
        self.wrap, self.gain = wrap, nn.Parameter(torch.linspace(0.5, 1.5, TOKENS))

    def forward(self, logits):
        return self.wrap(logits * self.gain)


def distribution(logits):
    return torch.distributions.Categorical(logits=logits.transpose(1, 2))


@on_ranks(OURS, wrap=[distribution, Scores])
def test_outputs_that_are_objects(ranks, wrap):
    def loss(output, y):
        return -(distribution(output.logits) if wrap is Scores else output).log_prob(y).mean()

    check(lambda: nn.Sequential(Net(), Gaussian(wrap)), lambda model: loss)


class Encoder(Net):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.linspace(0.5, 1.5, 7))

    def encode(self, x):
        hidden = self.blocks(self.embed(x)) * self.gain
        return self.finish(hidden) + nn.functional.linear(hidden, self.head.weight).transpose(1, 2)


@on_ranks(OURS)
def test_model_fn_calls_another_method_that_reads_weights(ranks):
    check(Encoder, cross_entropy, lambda model, x: model.encode(x))


@on_ranks(OURS)
def test_weights_read_in_the_loss(ranks):
    def make_loss(model):
        def loss(y_pred, y):
            penalty = sum(parameter.pow(2).mean() for parameter in model.parameters())
            return nn.functional.cross_entropy(y_pred, y) + 0.1 * penalty * model.gate.bias.detach().cos().sum()

        return loss

    trainer, (x, y) = check(Net, make_loss), ragged_data(2)
    plain = Net()
    plain.load_state_dict(weights_of(trainer))
    evaluator = create_supervised_evaluator(trainer.model, {"loss": Loss(make_loss(trainer.model))})
    assert evaluator.run([(x, y)]).metrics["loss"] == pytest.approx(make_loss(plain)(plain(x), y).item(), rel=1e-5)


@on_ranks(OURS)
def test_a_gradient_penalty(ranks):
    def with_slope(model, x):
        x = x.detach().requires_grad_()
        y_pred = model(x)
        return y_pred, torch.autograd.grad(y_pred.sum(), x, create_graph=True)[0]

    check(Net, lambda model: lambda out, y: nn.functional.cross_entropy(out[0], y) + out[1].pow(2).mean(), with_slope)


class Auxiliary(nn.Linear):
    def forward(self, x):
        output = super().forward(x)
        self.penalty = self.weight.pow(2).mean()
        return output


@on_ranks(OURS)
def test_a_term_that_forward_leaves_on_its_module(ranks):
    def build():
        model = Net()
        model.head = Auxiliary(7, CLASSES)
        return model

    def make_loss(model):
        return lambda y_pred, y: nn.functional.cross_entropy(y_pred, y) + model.head.penalty

    check(build, make_loss)


@on_ranks(OURS)
def test_a_hook_that_masks_a_gradient(ranks):
    def build():
        model = Net()
        model.embed.weight.register_hook(lambda gradient: gradient * (torch.arange(6) % 2))
        return model

    check(build, cross_entropy)


@on_ranks(OURS)
def test_a_hook_that_clamps_a_gradient_stops(ranks):
    model = Net()
    model.embed.weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
    with stops(r"hook on embed\.weight .* not linear"):
        trainer_of(model).run(loader_of(*ragged_data()))


@on_ranks(OURS, part=["root", "block"])
def test_torchscript(ranks, part):
    # An earlier case's ZeRO-3 has replaced this for good, by a function that TorchScript cannot compile.
    @patch.object(nn.functional, "linear", torch._C._nn.linear)
    def build():
        model = Net()
        if part == "block":
            model.blocks[0] = torch.jit.script(model.blocks[0])
        return torch.jit.script(model) if part == "root" else model

    if ranks.layout in STAGE3:
        with pytest.raises(ConfigurationError, match="is TorchScript"):
            check(build, cross_entropy)
    else:
        assert list(check(build, cross_entropy).full_state_dict()) == (list(Net().state_dict()) * (ranks.rank == 0))


class Permuting(Net):
    def __init__(self):
        super().__init__()
        self.order = nn.Parameter(torch.tensor([2, 0, 1, 5, 4, 3]), requires_grad=False)
        self.large = nn.Parameter(torch.tensor([2**40 + 1]), requires_grad=False)

    def forward(self, x):
        return super().forward(x[..., self.order])


@on_ranks(OURS, first=[False, True])
def test_integer_parameters(ranks, first):
    def build():
        return Permuting() if first else nn.Sequential(nn.LayerNorm(6), Permuting())

    if first and ranks.layout in STAGE3:
        with pytest.raises(ConfigurationError, match=r"order is torch\.int64"):
            check(build, cross_entropy)
    else:
        assert check(build, cross_entropy).weights.full("large" if first else "1.large").item() == 2**40 + 1


class Spectral(Net):
    def __init__(self):
        super().__init__()
        self.filter = nn.Parameter(torch.randn(4, dtype=torch.complex64))

    def forward(self, x):
        return super().forward(torch.fft.irfft(torch.fft.rfft(x) * self.filter))


@on_ranks(OURS)
def test_complex_parameters(ranks):
    if ranks.layout.is_zero:
        with pytest.raises(ConfigurationError, match="filter is complex"):
            trainer_of(Spectral())
        return
    plain, model = Spectral(), Spectral()
    optimizer = sgd(plain)
    for x, y in windows_of(*ragged_data(), WINDOW):
        optimizer.zero_grad()
        nn.functional.cross_entropy(plain(x), y).backward()
        norm = nn.utils.clip_grad_norm_(plain.parameters(), 0.1, 3)
        optimizer.step()
    state = trainer_of(model, max_grad_norm=0.1, norm_type=3).run(loader_of(*ragged_data()))
    torch.testing.assert_close(model.state_dict(), plain.state_dict())
    assert state.grad_norm == pytest.approx(norm.item(), rel=1e-4)


@on_ranks([ZERO1, ZERO2, ZERO3])
def test_a_layer_that_is_recomputed_twice_with_reentrant_checkpoints(ranks):
    def twice(model, x):
        hidden = checkpoint(model.blocks, model.embed(x), use_reentrant=True)
        return model.finish(checkpoint(model.blocks, hidden, use_reentrant=True))

    if ranks.layout != ZERO1:
        with pytest.raises(ConfigurationError, match="use_reentrant=False"):
            check(Net, cross_entropy, twice)
    else:
        check(Net, cross_entropy, twice)


@on_ranks(ANY, form=[parametrizations, nn.utils])
def test_spectral_norm_iterates_once_per_update(ranks, form):
    def build():
        model = Net()
        form.spectral_norm(model.blocks[0].fc)
        return model

    check(build, cross_entropy)


@on_ranks(LOW)
def test_spectral_norm_and_another_method_in_16_bits(ranks):
    plain, model, (x, y) = Encoder(), Encoder(), ragged_data(WINDOW)
    for each in (plain, model):
        torch.manual_seed(0)
        parametrizations.spectral_norm(each.blocks[0].fc)
    state = trainer_of(model, model_fn=lambda model, x: model.encode(x)).run(loader_of(x, y))
    assert state.loss == pytest.approx(nn.functional.cross_entropy(plain.encode(x), y).item(), rel=2e-2)


@on_ranks(ANY, tied=[False, True])
def test_an_embedding_with_a_max_norm(ranks, tied):
    model = Net()
    model.embed = nn.Embedding(CLASSES, 7, max_norm=1.0)
    if tied:
        model.head.weight = model.embed.weight
    tokens = torch.arange(51).remainder(CLASSES).unsqueeze(1).repeat(1, TOKENS)
    with no_warning() if ranks.layout == CPU and not tied else stops("embed(, whose| has a) max_norm"):
        check_against_reference(model, (tokens, ragged_data()[1]))


@on_ranks([DDP, ZERO1], update=[0, 1, 3])
def test_replicas_that_drift_stop(ranks, update):
    model = Net()
    trainer = trainer_of(model)

    @trainer.on(Events.STARTED | Events.STEP_COMPLETED)
    def edit():
        if trainer.state.iteration == update and ranks.rank == 1:
            model.gate.weight.data[0, 2] += 1e-6

    with stops("different values of gate.weight"):
        trainer.run(loader_of(*ragged_data()))


@on_ranks([DDP, FSDP, ZERO2])
def test_buffers_that_follow_the_batch_are_no_drift(ranks):
    model = nn.Sequential(nn.BatchNorm1d(TOKENS), Net())
    with no_warning():
        trainer_of(model, skip_checks=["batchnorm"]).run(loader_of(*ragged_data()))
    assert model[0].num_batches_tracked > 0


@on_ranks([DDP, ZERO1, ZERO2])
def test_a_backward_pass_of_the_script_s_own_stops(ranks):
    model = Net()
    trainer = trainer_of(model)
    trainer.add_event_handler(Events.GRADIENTS_COMPUTED, lambda: model.embed(trainer.state.batch[0]).sum().backward())
    with stops("embed.*Add the term to loss_fn"):
        trainer.run(loader_of(*ragged_data()))


@on_ranks([ZERO1, ZERO2, ZERO3])
def test_clipping_dot_grad_under_zero_stops(ranks):
    model = Net()
    trainer = trainer_of(model)
    trainer.add_event_handler(Events.GRADIENTS_COMPUTED, lambda: nn.utils.clip_grad_norm_(model.parameters(), 0.1))
    with stops(r"Use trainer\.gradients"):
        trainer.run(loader_of(*ragged_data()))


class Tempered(nn.Module):
    def __init__(self, seed):
        super().__init__()
        self.scale = nn.Parameter(1 + torch.rand(CLASSES, 1, generator=torch.Generator().manual_seed(seed)))
        self.unused = nn.Parameter(torch.ones(2))

    def forward(self, y_pred, y):
        return nn.functional.cross_entropy(y_pred * self.scale, y)


@on_ranks([*ANY, Layout("ddp", 2, "fp16"), Layout("deepspeed_zero2", 2, "fp16")])
def test_a_loss_module_s_parameters_under_a_second_optimizer(ranks):
    x, y = ragged_data(75)
    x[30] = torch.nan
    plain = nn.ModuleList([Net(), Tempered(0)]).double()
    start, optimizer = copy.deepcopy(plain[1].state_dict()), sgd(plain)
    for inputs, targets in windows_of(x, y, WINDOW):
        if not inputs.isnan().any():
            optimizer.zero_grad()
            plain[1](plain[0](inputs.double()), targets).backward()
            optimizer.step()
    model, loss_fn = Net(), Tempered(ranks.rank)
    second = sgd(loss_fn)
    trainer = create_supervised_trainer(model, sgd(model), loss_fn, global_batch_size=WINDOW)
    trainer.backend.loss_scale.load(128.0, 0)
    trainer.add_event_handler(Events.STEP_COMPLETED, lambda: (second.step(), second.zero_grad()))
    with no_warning():
        trainer.run(loader_of(x, y))
    bound = 1e-5 if ranks.layout.precision == "no" else 1e-2
    assert update_error(start, loss_fn.state_dict(), plain[1].state_dict()) < bound
    assert update_error(Net().state_dict(), weights_of(trainer), plain[0].state_dict()) < bound


@on_ranks([DDP, FSDP, ZERO2], frozen=[False, True])
def test_a_loss_module_that_is_never_stepped_gets_no_warning(ranks, frozen):
    with no_warning():
        check_against_reference(Net(), loss_fn=Tempered(0).requires_grad_(not frozen))


@on_ranks([DDP, FSDP, ZERO2])
def test_parameters_in_a_closure_that_drift_stop(ranks):
    model, hidden = Net(), Tempered(0)
    second = sgd(hidden)
    trainer = create_supervised_trainer(model, sgd(model), lambda y_pred, y: hidden(y_pred, y))
    trainer.add_event_handler(Events.STEP_COMPLETED, lambda: (second.step(), second.zero_grad()))
    with stops("parameter 0 of optimizer 2.*Move it into the model"):
        trainer.run(loader_of(*ragged_data(12)))


@on_ranks(ANY, choose=["part", "wrapper"])
def test_an_evaluator_on_a_part_of_the_model_or_around_it(ranks, choose):
    def chosen(model):
        torch.manual_seed(1)
        return model.embed if choose == "part" else nn.Sequential(model, nn.Linear(TOKENS, 7))

    model, plain, (x, y) = Net(), Net(), ragged_data(7)
    trainer = trainer_of(model)
    trainer.run(loader_of(x, y))
    plain.load_state_dict(weights_of(trainer))
    targets = torch.zeros_like(chosen(plain)(x))
    evaluator = create_supervised_evaluator(chosen(model), {"loss": Loss(nn.MSELoss())})
    if ranks.layout in (FSDP, FSDP1):
        with pytest.raises(ConfigurationError, match="Give the evaluator the trainer's model"):
            evaluator.run(loader_of(x, targets))
    else:
        expected = chosen(plain)(x).pow(2).mean().item()
        assert evaluator.run(loader_of(x, targets)).metrics["loss"] == pytest.approx(expected, rel=1e-5)
    if ranks.layout in (FSDP, FSDP1, *STAGE3):
        with pytest.raises(ConfigurationError, match="not whole on any rank"):
            load_weights(chosen(model), ranks.tmp)


@on_ranks([ZERO3_TIGHT, replace(ZERO3_TIGHT, sim=True)])
def test_a_metric_that_reads_a_freed_weight_is_refused(ranks):
    model = Net()
    trainer_of(model)
    metric = Loss(lambda y_pred, y: y_pred.mean() + model.head.weight.square().sum())
    with pytest.raises(ConfigurationError, match="reads a weight that ZeRO-3 has freed"):
        create_supervised_evaluator(model, {"loss": metric}).run([ragged_data(2)] * ranks.size)


@on_ranks([DDP, FSDP, FSDP1, ZERO2, ZERO3], is_frozen=[False, True])
def test_float64_weights_keep_their_digits_or_are_refused(ranks, is_frozen):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 3)).double()
    model[0].requires_grad_(not is_frozen)
    expected = copy.deepcopy(model.state_dict())
    if ranks.layout.is_zero:
        with pytest.raises(ConfigurationError, match=r"0\.weight is torch\.float64, which ZeRO would round"):
            trainer_of(model)
        return
    weights = trainer_of(model).weights
    assert all(torch.equal(weights.full(name), value) for name, value in expected.items())


@on_ranks([ZERO2])
def test_a_model_in_fp16_is_refused_where_deepspeed_has_none(ranks):
    with (
        patch("deepspeed.accelerator.cpu_accelerator.CPU_Accelerator.is_fp16_supported", return_value=False),
        pytest.raises(ConfigurationError, match=r"stored in fp16.*\.bfloat16\(\)"),
    ):
        trainer_of(Net().half())


@on_ranks([DDP, FSDP, ZERO2])
def test_an_export_keeps_every_bit(ranks):
    model, file = nn.Linear(4, 3), ranks.tmp / "weights.safetensors"
    nn.init.constant_(model.weight, -0.0)
    nn.init.ones_(model.bias)
    model.scales = nn.Parameter(torch.tensor([-0.0, 1.5, 448, -2]).to(torch.float8_e4m3fn), requires_grad=False)
    expected = copy.deepcopy(model.state_dict())
    export_weights(trainer_of(model), file)
    found = load_file(file)
    assert all(torch.equal(found[name].view(torch.uint8), value.view(torch.uint8)) for name, value in expected.items())
