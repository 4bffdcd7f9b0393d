"""Sequences of log-normal length, a small attention model, and plain float64 PyTorch on the loader's own windows."""

import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from disttrain import balanced, create_supervised_trainer
from tests.support import Block, reference_run, sgd

VOCABULARY, WIDTH, WINDOW, EPOCHS = 13, 7, 24, 2


def sequences(samples=51, seed=3):
    """Token 0 pads."""
    generator = torch.Generator().manual_seed(seed)
    lengths = (2 + (1.2 + 0.9 * torch.randn(samples, generator=generator)).exp()).long().tolist()
    return [tuple(torch.randint(1, VOCABULARY, (2, length), generator=generator)) for length in lengths]


def lengths_of(samples):
    return [len(x) for x, _ in samples]


def pad(samples):
    x, y = zip(*samples, strict=True)
    return pad_sequence(x, batch_first=True), pad_sequence(y, batch_first=True, padding_value=-100)


class Tagger(nn.Module):
    """Without `masks`, its softmax also runs over the padding."""

    _no_split_modules = ("Block",)

    def __init__(self, masks=True, dropout=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.masks, self.dropout = masks, nn.Dropout(dropout)
        self.embed, self.blocks = nn.Embedding(VOCABULARY, WIDTH), nn.Sequential(Block(WIDTH), Block(WIDTH))
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def hidden(self, x):
        hidden = self.blocks(self.embed(x))
        scores = hidden @ hidden.mT / WIDTH
        if self.masks:
            scores = scores.masked_fill((x == 0)[:, None], -1e4)
        return self.dropout(hidden + scores.softmax(-1) @ hidden)

    def forward(self, x):
        return self.head(self.hidden(x)).transpose(1, 2)


class Encoder(Tagger):
    def forward(self, x):
        kept = (x != 0)[..., None]
        return self.head((self.hidden(x) * kept).sum(1) / kept.sum(1))


def loader_of(samples=None, batch_size=2, collate_fn=pad, **settings):
    return DataLoader(samples or sequences(), batch_size, collate_fn=collate_fn, **settings)


def balanced_loader(samples=None, max_tokens=None, **settings):
    samples = samples or sequences()
    return balanced(loader_of(samples, **settings), lengths_of(samples), max_tokens=max_tokens)


def trainer_of(model, loss_fn=None, make_optimizer=sgd, **options):
    options = {"global_batch_size": WINDOW, "seed": 0} | options
    return create_supervised_trainer(model, make_optimizer(model), loss_fn or nn.CrossEntropyLoss(), **options)


def in_plain_torch(model, loss_fn=None, samples=None, collate=pad, **options):
    """The weights at the start, and each update."""
    samples = samples or sequences()
    windows = [collate(samples[first : first + WINDOW]) for first in range(0, len(samples), WINDOW)] * EPOCHS
    start = {name: p.detach().clone() for name, p in model.named_parameters()}
    return start, reference_run(model, sgd, loss_fn or nn.CrossEntropyLoss(), windows, **options)
