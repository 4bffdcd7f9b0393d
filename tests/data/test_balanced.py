"""`balanced` gives the plain loader's updates with less padding, on any layout, or says why it does not."""

import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, DistributedSampler, Subset, get_worker_info

import disttrain
from disttrain import ConfigurationError, Engine, Events, RankMismatchError, balanced, create_supervised_evaluator
from disttrain.guards import guard_of
from disttrain.handlers import Checkpoint, TensorboardLogger
from disttrain.metrics import Loss
from tests import ragged_text as text
from tests.event_logs import read_log
from tests.forking import Forked
from tests.layouts import BF16, CPU, DDP, EVERY, FP16, FSDP, MAIN, MAIN_DEVICES, ZERO3
from tests.ragged_text import EPOCHS, WINDOW, Encoder, Tagger, balanced_loader, in_plain_torch, trainer_of
from tests.ranks import on_ranks
from tests.resuming import assert_same_tensors
from tests.support import record, sgd, stops, update_error, warns, weights_of

BUDGETS = [None, 40]
FAMILIES = [*MAIN, ZERO3]


def assert_exact(model, data, loss_fn=None, plain_loss=None, collate=text.pad, **options):
    start, expected = in_plain_torch(model, plain_loss or loss_fn, collate=collate, max_grad_norm=0.4)
    with warns():
        trainer = trainer_of(model, loss_fn, max_grad_norm=0.4, **options)
        seen = record(trainer, "loss", "samples")
        trainer.run(data, max_epochs=EPOCHS)
    assert seen == [(pytest.approx(u.loss, rel=1e-4), n) for u, n in zip(expected, [24, 24, 3] * EPOCHS, strict=True)]
    assert update_error(start, weights_of(trainer), expected[-1].weights) < 1e-5
    return trainer


def batches_run(ranks, trainer, data, **limits):
    """By update, each rank's micro-batches as their indices and their padded size."""
    seen = {}

    @trainer.on(Events.FORWARD_COMPLETED)
    def note():
        micro = trainer.state.micro_batch
        seen.setdefault(trainer.state.iteration, []).append((micro.indices, micro.x.numel()))

    trainer.run(data, **limits)
    everyone = ranks.gather(seen)
    return [[found.get(update, []) for found in everyone] for update in sorted(set().union(*everyone))]


@pytest.mark.per_backend
@on_ranks(EVERY + MAIN_DEVICES, max_tokens=BUDGETS)
def test_the_update_is_that_of_one_large_batch(ranks, max_tokens):
    assert_exact(Tagger(), balanced_loader(max_tokens=max_tokens))


@on_ranks(BF16 + FP16)
def test_low_precision_stays_near_it_without_a_warning(ranks):
    start, expected = in_plain_torch(Tagger())
    with warns():
        trainer = trainer_of(Tagger())
        if trainer.backend.loss_scale.state():
            trainer.backend.loss_scale.load(1024.0, 0)
        trainer.run(balanced_loader(max_tokens=40), max_epochs=EPOCHS)
    assert update_error(start, weights_of(trainer), expected[-1].weights) < 0.05


@on_ranks([CPU, DDP, FSDP], max_tokens=[None, 120], workers=[0, 2])
def test_shuffled_windows_keep_their_samples_and_lose_padding(ranks, max_tokens, workers):
    samples, settings = text.sequences(150), {"batch_size": 4, "shuffle": True, "num_workers": workers}
    plain, regrouped = (
        batches_run(ranks, trainer_of(Tagger(), global_batch_size=64), data, max_epochs=2)
        for data in (text.loader_of(samples, **settings), balanced_loader(samples, max_tokens, **settings))
    )

    def indices(run):
        return [sorted(i for own in update for batch, _ in own for i in batch) for update in run]

    def slowest_ranks_work(run):
        return sum(max(sum(size for _, size in own) for own in update) for update in run)

    assert indices(regrouped) == indices(plain) and indices(plain)[0] != indices(plain)[3]
    assert slowest_ranks_work(regrouped) < 0.8 * slowest_ranks_work(plain)
    batches = [batch for update in regrouped for own in update for batch in own]
    assert max(size for _, size in batches) <= (max_tokens or math.inf)
    for ours, theirs in [] if max_tokens else zip(regrouped, plain, strict=True):
        ours, theirs = ([size for own in update for _, size in own] for update in (ours, theirs))
        assert len(ours) == len(theirs) and max(ours) <= max(theirs)


def with_images(samples):
    return *text.pad(samples), torch.zeros(len(samples), 3, 32, 32)


def only_of_several(samples):
    assert len(samples) > 1
    return text.pad(samples)


@pytest.mark.parametrize(("collate", "rows_vary"), [(text.pad, True), (with_images, False), (only_of_several, False)])
def test_short_samples_share_a_micro_batch_only_if_their_tokens_are_what_counts(collate, rows_vary):
    trainer = trainer_of(Tagger(), global_batch_size=64, prepare_batch=lambda batch: batch[:2])
    trainer.run(balanced_loader(text.sequences(64), batch_size=8, collate_fn=collate))
    assert ({micro.samples for micro in trainer.window.local_batches} != {8}) == rows_vary


class Augmented(list):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x.where(torch.rand(len(x)) > 0.2, 1), y


def noisy_run(max_tokens, folder=None, workers=0, **limits):
    trainer = trainer_of(Tagger(dropout=0.3))
    if folder is not None:
        Checkpoint(folder).attach(trainer, Events.ITERATION_COMPLETED)
    samples = text.sequences()
    loader = text.loader_of(Augmented(samples), shuffle=True, num_workers=workers)
    trainer.run(balanced(loader, text.lengths_of(samples), max_tokens=max_tokens), max_epochs=EPOCHS, **limits)
    return weights_of(trainer)


@on_ranks(FAMILIES, max_tokens=BUDGETS)
def test_a_resumed_run_ends_on_the_same_bits_with_workers_or_without(ranks, max_tokens):
    expected = noisy_run(max_tokens)
    noisy_run(max_tokens, ranks.tmp, workers=1, max_iters=4)
    assert_same_tensors(noisy_run(max_tokens, ranks.tmp), expected)


def save_noisy_run(folder, max_tokens, **limits):
    torch.save(noisy_run(max_tokens, folder / "run", **limits), folder / f"{torch.distributed.get_rank()}.pt")


@pytest.mark.parametrize("max_tokens", [pytest.param(None, marks=pytest.mark.slow), 40])
def test_other_layouts_draw_the_same_dropout_and_augmentation(tmp_path, max_tokens):
    Forked(save_noisy_run, tmp_path, max_tokens, max_iters=2, config="ddp", ranks=3).succeed()
    Forked(save_noisy_run, tmp_path, max_tokens, config="fsdp", ranks=2).succeed()
    assert update_error(Tagger().state_dict(), torch.load(tmp_path / "0.pt"), noisy_run(max_tokens)) < 1e-5


@on_ranks([CPU, DDP])
def test_a_run_resumes_with_balanced_put_in_or_taken_out(ranks):
    start, expected = in_plain_torch(Tagger())
    for data, until in [(text.loader_of(), 1), (balanced_loader(max_tokens=40), 4), (text.loader_of(), 6)]:
        with warns():
            trainer = trainer_of(Tagger())
            Checkpoint(ranks.tmp).attach(trainer, Events.ITERATION_COMPLETED)
            trainer.run(data, max_iters=until)
    assert update_error(start, weights_of(trainer), expected[-1].weights) < 1e-5


def with_first_labels(samples):
    x, y = text.pad(samples)
    return x, y[:, 0]


def of_neighbours(embeddings, y):
    """It depends on the order of the samples."""
    return cross_entropy(embeddings + embeddings.roll(1, 0), y)


@on_ranks(FAMILIES + MAIN_DEVICES, max_tokens=BUDGETS)
def test_a_global_loss_sees_the_samples_in_the_datas_order(ranks, max_tokens):
    data = balanced_loader(max_tokens=max_tokens, collate_fn=with_first_labels)
    assert_exact(Encoder(), data, disttrain.global_loss(of_neighbours), of_neighbours, with_first_labels)


def two_terms(y_pred, y):
    return {"tokens": cross_entropy(y_pred, y), "first": cross_entropy(y_pred[..., 0], y[:, 0])}


@on_ranks([CPU, FSDP])
def test_terms_with_their_own_denominators(ranks):
    options = {"count_fn": lambda y: {"tokens": (y != -100).sum(), "first": len(y)}}
    options["plain_loss"] = lambda y_pred, y: sum(two_terms(y_pred, y).values())
    assert_exact(Tagger(), balanced_loader(max_tokens=40), two_terms, **options)


def bert():
    from transformers import BertConfig, BertForTokenClassification

    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    still = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0, "initializer_range": 0.3}
    return BertForTokenClassification(BertConfig(vocab_size=13, num_labels=13, **sizes, **still))


def as_keywords(samples, masks=True):
    x, y = text.pad(samples)
    return {"input_ids": x, "labels": y} | ({"attention_mask": (x != 0).long()} if masks else {})


@on_ranks(FAMILIES)
def test_a_transformers_model_with_its_own_loss(ranks):
    reference, samples = bert().double(), text.sequences()
    start, optimizer = {name: p.detach().clone() for name, p in reference.named_parameters()}, sgd(reference)
    for first in range(0, len(samples), WINDOW):
        optimizer.zero_grad()
        reference(**as_keywords(samples[first : first + WINDOW])).loss.backward()
        optimizer.step()
    model = bert()
    with warns():
        trainer = disttrain.create_supervised_trainer(model, sgd(model), global_batch_size=WINDOW)
        trainer.run(balanced_loader(max_tokens=40, collate_fn=as_keywords))
    assert update_error(start, weights_of(trainer), dict(reference.named_parameters())) < 1e-5


def softmax_over_padding():
    return trainer_of(Tagger(masks=False)), balanced_loader()


def loss_over_padding():
    data = balanced_loader(collate_fn=lambda samples: [part.clamp(min=0) for part in text.pad(samples)])
    return trainer_of(Tagger()), data


def unmasked_embeddings():
    trainer = trainer_of(Encoder(masks=False), disttrain.global_loss(of_neighbours))
    return trainer, balanced_loader(collate_fn=with_first_labels)


def transformers_without_a_mask():
    model = bert()
    trainer = disttrain.create_supervised_trainer(model, sgd(model), global_batch_size=WINDOW)
    return trainer, balanced_loader(collate_fn=lambda samples: as_keywords(samples, masks=False))


class OpenedByAWorker(list):
    is_open = False

    def __getitem__(self, index):
        assert self.is_open
        return super().__getitem__(index)


def open_the_data_set(worker):
    get_worker_info().dataset.is_open = True


def loaded_by_a_worker():
    data = balanced_loader(OpenedByAWorker(text.sequences()), num_workers=1, worker_init_fn=open_the_data_set)
    return trainer_of(Tagger(masks=False, dropout=0.3)), data


@on_ranks(
    [CPU, FSDP, ZERO3],
    script=[
        softmax_over_padding,
        loss_over_padding,
        unmasked_embeddings,
        transformers_without_a_mask,
        loaded_by_a_worker,
    ],
)
def test_a_script_that_depends_on_the_width_stops(ranks, script):
    trainer, data = script()
    with stops("padded beside a longer one, so balanced changes the updates.*skip_checks=..padding"):
        trainer.run(data, max_iters=2)


class Sampling(Tagger):
    def forward(self, x):
        logits = super().forward(x)
        return logits + torch.randn_like(logits)


def masking(samples):
    x, y = text.pad(samples)
    return x.where((torch.rand(x.shape) > 0.3) | (x == 0), 1), y


def test_random_numbers_are_not_taken_for_a_dependence_on_the_width():
    in_prepare_batch = {"prepare_batch": masking, "size_fn": len}
    scripts = [(Sampling(), text.pad, {}), (Tagger(), masking, {}), (Tagger(), list, in_prepare_batch)]
    for model, collate, options in scripts:
        with warns():
            assert trainer_of(model, **options).run(balanced_loader(collate_fn=collate)).iteration == 3


@on_ranks([CPU, FSDP])
def test_the_check_changes_no_number(ranks):
    runs = [trainer_of(Tagger(dropout=0.3), skip_checks=skipped) for skipped in ([], ["padding"])]
    for trainer in runs:
        trainer.run(balanced_loader(shuffle=True))
    assert_same_tensors(*map(weights_of, runs))


def test_batch_norm_stops():
    model = nn.Sequential(Encoder(), nn.BatchNorm1d(text.VOCABULARY))
    with pytest.raises(ConfigurationError, match="BatchNorm1d that takes statistics of its batch"):
        trainer_of(model).run(balanced_loader(batch_size=4, collate_fn=with_first_labels), max_iters=2)


class Poisoned(Tagger):
    def forward(self, x):
        return super().forward(x.clamp(max=1)) * math.nan if (x == 99).any() else super().forward(x)


@on_ranks(MAIN)
def test_a_nan_is_traced_to_the_regrouped_batch(ranks):
    samples = text.sequences()
    samples[37][0][0] = 99
    trainer = trainer_of(Poisoned())
    reasons = record(trainer, "skip_reason")
    trainer.run(balanced_loader(samples, 40))
    assert reasons == [None, "nonfinite", None] and 37 in guard_of(trainer).incidents[0].indices


@on_ranks([CPU, FSDP], collate=[text.pad, as_keywords])
def test_the_share_of_padding_is_logged_with_balanced_and_without(ranks, collate):
    lengths = np.array(text.lengths_of(text.sequences(48))).reshape(2, WINDOW)
    options = {"prepare_batch": lambda b: (b["input_ids"], b["labels"])} if collate is as_keywords else {}
    for name, make in [("plain", text.loader_of), ("balanced", balanced_loader)]:
        trainer = trainer_of(Tagger(), **options)
        with TensorboardLogger(ranks.tmp / name) as logger:
            logger.watch(trainer, norms_every=1, histograms_every=None)
            updates = batches_run(ranks, trainer, make(text.sequences(48), batch_size=4, collate_fn=collate))
        sizes = [sum(size for own in update for _, size in own) for update in updates]
        expected = 1 - lengths.sum(1) / sizes
        assert list(read_log(ranks, ranks.tmp / name).scalars["speed/padding_share"].values()) == pytest.approx(
            expected.tolist()
        )


@on_ranks([DDP, FSDP], max_tokens=BUDGETS)
def test_data_that_is_sharded_already(ranks, max_tokens):
    samples = text.sequences()
    own = [sample for index, sample in enumerate(samples) if index // 2 % ranks.size == ranks.rank]
    assert_exact(Tagger(), disttrain.sharded(balanced_loader(own, max_tokens)))
    loader = text.loader_of(sampler=DistributedSampler(samples, shuffle=False))
    assert_exact(Tagger(), balanced(loader, text.lengths_of(samples), max_tokens=max_tokens))


@on_ranks([DDP, FSDP])
def test_a_budget_that_one_micro_batch_fits_in_leaves_ranks_idle(ranks):
    assert_exact(Tagger(), balanced_loader(max_tokens=math.inf, num_workers=1))


@on_ranks([DDP])
def test_lengths_that_differ_between_the_ranks_are_refused(ranks):
    with pytest.raises(RankMismatchError, match="balanced by lengths with checksum"):
        trainer_of(Tagger()).run(balanced(text.loader_of(), [1 + ranks.rank] * 51))


def test_the_last_window_may_be_dropped_and_a_rate_found():
    trainer = trainer_of(Tagger(), drop_last_window=True)
    assert len(disttrain.find_lr(trainer, balanced_loader(max_tokens=40), end=1e-3, updates=4).rates) == 4
    seen = record(trainer, "samples")
    trainer.run(balanced_loader(max_tokens=40), max_epochs=2)
    assert seen == [WINDOW] * 4


def test_other_engines_read_the_plain_loader():
    model, data = Tagger(), balanced_loader()
    evaluator = create_supervised_evaluator(model, {"loss": Loss(nn.CrossEntropyLoss())})
    assert evaluator.run(data).metrics["loss"] == evaluator.run(text.loader_of()).metrics["loss"]
    assert_same_tensors(*(dict(enumerate(disttrain.predict(model, d))) for d in (data, text.loader_of())))
    assert len(data) == len(list(data)) == 26 and data.batch_size == 2
    with pytest.raises(ConfigurationError, match="Only a trainer can keep to max_tokens"):
        Engine(lambda engine, batch: None).run(balanced_loader(max_tokens=40))


@pytest.mark.parametrize("convert", [tuple, np.array, torch.tensor, lambda found: np.array(found, np.uint8) / 2])
def test_lengths_as_users_have_them(convert):
    assert_exact(Tagger(), balanced(text.loader_of(), convert(text.lengths_of(text.sequences()))))


def test_a_column_of_a_datasets_table():
    import datasets

    table = datasets.Dataset.from_list([{"x": x, "y": y, "length": len(x)} for x, y in text.sequences()])
    table = table.with_format("torch")
    loader = DataLoader(table, 2, collate_fn=lambda rows: text.pad([(row["x"], row["y"]) for row in rows]))
    assert_exact(Tagger(), balanced(loader, table["length"], max_tokens=40))


ONES = [1] * 51


@pytest.mark.parametrize(
    ("loader", "lengths", "max_tokens", "message"),
    [
        (list(text.loader_of()), ONES, None, "plain DataLoader over a map-style"),
        (DataLoader(ONES, batch_size=None), ONES, None, "a batch_size and a length"),
        (DataLoader(ONES, batch_sampler=[[0]]), ONES, None, "a batch_size and a length"),
        (DataLoader(Subset(ONES, [1, 2])), ONES, None, "51 lengths, but the loader's data set has 2 samples"),
        (DataLoader(ONES), [[1], [1, 2]], None, "one number of at least 0 per sample"),
        (DataLoader(ONES), len, None, "one number of at least 0 per sample"),
        (DataLoader(ONES), ["1"] * 51, None, "one number of at least 0 per sample"),
        (DataLoader(ONES), [*ONES[1:], -1], None, "one number of at least 0 per sample"),
        (DataLoader(ONES), [*ONES[1:], math.nan], None, r"one number of at least 0 per sample, but \[50\] is nan"),
        (DataLoader(ONES), [*ONES[1:], 9], 8, "sample 50 alone has the length 9"),
        (DataLoader(ONES), ONES, 0, "max_tokens must be a number above 0"),
    ],
)
def test_bad_arguments_are_refused_at_once(loader, lengths, max_tokens, message):
    with pytest.raises(ConfigurationError, match=message):
        balanced(loader, lengths, max_tokens=max_tokens)


@pytest.mark.parametrize("max_tokens", [None, 60])
@pytest.mark.parametrize(
    ("change", "is_announced"), [(list, False), (lambda found: found[::-1], True), (lambda found: [20] * 51, True)]
)
def test_lengths_of_other_samples_are_announced_and_change_no_update(change, is_announced, max_tokens, caplog):
    lengths = change(text.lengths_of(text.sequences()))
    assert_exact(Tagger(), balanced(text.loader_of(), lengths, max_tokens=max_tokens))
    assert caplog.text.count("do not match the batches") == is_announced


def test_a_data_set_that_outgrows_its_lengths_is_refused():
    trainer, samples = trainer_of(Tagger()), text.sequences()
    trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: samples.append(samples[0]))
    with pytest.raises(ConfigurationError, match="51 lengths, but the loader's data set has 52"):
        trainer.run(balanced_loader(samples), max_epochs=2)
