"""Scripts for `disttrain verify`: right ones, and ones with a planted fault."""

import os

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

from disttrain import Events, create_supervised_trainer, sharded
from disttrain.runtime import comm
from tests.ragged_text import pad
from tests.support import CLASSES, FEATURES, Net, loader_of, ragged_data, sgd


def train(model=None, optimizer=sgd, loss_fn=None, loader=None, handlers=None, **options):
    model = model or Net()
    options = options if "gradient_accumulation_steps" in options else {"global_batch_size": 24} | options
    trainer = create_supervised_trainer(model, optimizer(model), loss_fn or nn.CrossEntropyLoss(), **options)
    for event, handler in (handlers or {}).items():
        trainer.add_event_handler(event, handler)
    trainer.run(loader or loader_of(*ragged_data(), shuffle=True), max_epochs=3)


def adamw(model, lr=0.01, **options):
    return torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=lr, **options)


def on_last_rank():
    return comm.world.rank == comm.world.size - 1 > 0


class Attention(nn.Module):
    """Every kind of dropout, and a key bias, whose true gradient is zero."""

    def __init__(self):
        super().__init__()
        self.embed, self.query, self.key = nn.Linear(FEATURES, 16), nn.Linear(16, 16), nn.Linear(16, 16)
        self.layer = nn.TransformerEncoderLayer(16, 2, 160, dropout=0.3, batch_first=True)
        self.head = nn.Linear(16, CLASSES)

    def forward(self, x):
        x = nn.functional.dropout(self.embed(x), 0.3)
        x = x + nn.functional.scaled_dot_product_attention(self.query(x), self.key(x), x, dropout_p=0.3)
        return self.head(self.layer(x)).transpose(1, 2)


class Normalised(Net):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(7)

    def forward(self, x):
        return self.finish(self.norm(self.embed(x).transpose(1, 2)).transpose(1, 2))


def sequences():
    return [(x[y != -100], y[y != -100]) for x, y in zip(*ragged_data(), strict=True)]


# Right scripts


def sgd_with_accumulation():
    """The global batch grows with the ranks, and the epoch ends on a short window."""
    train(gradient_accumulation_steps=3)


def unseeded_attention_with_adam():
    def warm_up(optimizer, total):
        return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / total)

    train(Attention(), adamw, max_grad_norm=0.5, lr_scheduler=warm_up)


def padded_with_a_batch_size_per_rank():
    model = Net()
    model.embed.requires_grad_(False)
    model.unused = nn.Linear(3, 3)
    train(model, adamw, loader=DataLoader(sequences(), 12 // comm.world.size, shuffle=True, collate_fn=pad))


def own_shards_and_a_gradient_handler():
    x, y = (part[comm.world.rank :: comm.world.size] for part in ragged_data(48))
    clamp = {Events.GRADIENTS_COMPUTED: lambda trainer: trainer.gradients.apply_(lambda g: g.clamp_(-0.02, 0.02))}
    train(loader=sharded(loader_of(x, y)), handlers=clamp)


# Planted faults


def fault(update, quantity, cause, parameter=None):
    def mark(script):
        script.expected = update, quantity, cause, parameter
        return script

    return mark


@fault(0, "initial weights", "initial weights", "embed.weight")
def seeded_by_chance():
    train(Net(seed=int.from_bytes(os.urandom(4))))


@fault(0, "model", "model", "embed.weight")
def wider_with_more_ranks():
    train(Net(width=6 + comm.world.size))


@fault(1, "samples", "data order")
def shuffled_by_the_number_of_ranks():
    train(seed=comm.world.size)


@fault(1, "samples", "data order")
def unseeded_split():
    part, _ = random_split(TensorDataset(*ragged_data(60)), [48, 12])
    train(loader=DataLoader(part, 2), skip_checks=["data"])


@fault(1, "loss", "rank-dependent loss", "embed.weight")
def five_percent_more_loss_on_one_rank():
    factor = 1.05 if on_last_rank() else 1
    train(loss_fn=lambda y_pred, y: factor * nn.functional.cross_entropy(y_pred, y), skip_checks="loss")


@fault(1, "gradient", "backward pass", "embed.weight")
def five_percent_more_gradient_on_one_rank():
    """The loss is right, and Adam and clipping hide the error from the weights."""

    def tilt(y_pred):
        return y_pred + (0.05 if on_last_rank() else 0) * (y_pred - y_pred.detach())

    train(optimizer=adamw, model_transform=tilt, max_grad_norm=0.01)


@fault(3, "gradient", "gradient handler", "head.weight")
def one_gradient_negated_later():
    """No norm changes."""

    def negate(trainer):
        trainer.gradients.apply_(torch.neg if comm.world.size > 1 else torch.clone, ["head.weight"])

    train(handlers={Events.GRADIENTS_COMPUTED(once=3): negate})


@fault(1, "change", "learning rate", "embed.weight")
def rate_scaled_by_the_ranks():
    train(optimizer=lambda model: adamw(model, 0.01 * (1 + 0.05 * (comm.world.size - 1))))


@fault(1, "change", "optimizer", "embed.weight")
def limit_scaled_by_the_ranks():
    train(max_grad_norm=0.01 * comm.world.size)


@fault(2, "change", "optimizer", "embed.weight")
def momentum_by_the_ranks():
    train(optimizer=lambda model: sgd(model, momentum=0.9**comm.world.size))


@fault(2, "skip", "rank-dependent loss")
def nan_on_one_rank():
    def spoil(trainer):
        trainer.state.micro_batch.loss = trainer.state.micro_batch.loss * (torch.nan if on_last_rank() else 1)

    train(handlers={Events.LOSS_COMPUTED(once=2): spoil})


@fault(3, "length", "run length")
def stops_early_on_several_ranks():
    train(handlers={Events.ITERATION_COMPLETED(once=2): lambda trainer: on_last_rank() and trainer.terminate()})


@fault(1, "plain check", "count_fn", "embed.weight")
def counts_rows_for_a_mean_over_tokens():
    train(count_fn=len, skip_checks="loss")


@fault(1, "loss", "BatchNorm", "embed.weight")
def batch_norm_with_a_batch_size_per_rank():
    train(Normalised(), loader=loader_of(*ragged_data(), batch_size=12 // comm.world.size))


@fault(2, "change", "ranks drift apart", "head.bias")
def weights_edited_on_one_rank():
    def nudge(trainer):
        trainer.model.head.bias.data.add_(0.01 * on_last_rank())

    train(handlers={Events.STEP_COMPLETED(once=2): nudge})


@fault(1, "change", "optimizer", "embed.weight")
def step_hook_that_needs_whole_tensors():
    def to_unit_length(optimizer, args, kwargs):
        for parameter in optimizer.param_groups[0]["params"]:
            parameter.grad /= parameter.grad.norm()

    def with_unit_steps(model):
        optimizer = sgd(model, 0.1)
        optimizer.register_step_pre_hook(to_unit_length)
        return optimizer

    train(optimizer=with_unit_steps)


def magnified_rounding():
    """FSDP and ZeRO add in bf16 what autocast adds in fp32, and so lose the small term."""

    class Offset(Net):
        def __init__(self):
            super().__init__()
            self.offset = nn.Parameter(torch.full((7,), 64.0))

        def forward(self, x):
            return self.finish(self.blocks(self.embed(x) + self.offset - self.offset))

    train(Offset())
