"""Without a loss_fn the model's own loss is used: exactly, or the run stops."""

import copy
import math
import random
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, default_collate

from disttrain import ConfigurationError, Engine, Events, create_supervised_evaluator, create_supervised_trainer
from disttrain.handlers import Checkpoint
from disttrain.metrics import Accuracy, Loss
from tests.architectures import ARCHITECTURES, RATE, WINDOW, check_exact, collator, tokenizer
from tests.layouts import CPU, DDP, FSDP, FSDP1, MAIN, ZERO3
from tests.ranks import on_ranks
from tests.support import CLASSES, Net, distance, ragged_data, record, sgd, stops, warns, weights_of

LAYOUTS = [*MAIN, FSDP1, ZERO3]


class Scoring(Net):
    """Returns `loss(scores, labels)`, where the scores are (batch, classes, tokens)."""

    def __init__(self, loss):
        super().__init__()
        self.loss, self.passes = loss, []

    def forward(self, x, labels):
        self.passes.append(torch.is_grad_enabled())
        return SimpleNamespace(loss=self.loss(super().forward(x), labels))


def samples(count=31):
    return [{"x": x, "labels": y} for x, y in zip(*ragged_data(count), strict=True)]


def train(model, data=None, batch_size=3, **options):
    options = {"global_batch_size": WINDOW} | options
    trainer = create_supervised_trainer(model, sgd(model, 0.05), **options)
    trainer.run(DataLoader(data or samples(), batch_size))
    return trainer


def per_token(scores, labels):
    return F.cross_entropy(scores, labels, reduction="none")


def over_tokens(scores, labels):
    return F.cross_entropy(scores, labels)


def over_a_mask(scores, labels):
    return per_token(scores, labels).sum() / (labels >= 0).sum()


def over_a_number(scores, labels):
    return per_token(scores, labels).sum() / max(1, (labels >= 0).sum().item())


def over_a_selection(scores, labels):
    return per_token(scores, labels)[labels >= 0].mean()


def over_some_classes(scores, labels):
    return per_token(scores, labels)[labels > 1].sum() / (labels > 1).sum()


def over_samples(scores, labels):
    return (per_token(scores, labels).sum(1) / (labels >= 0).sum(1)).mean()


def over_the_batch_size(scores, labels):
    return F.cross_entropy(scores, labels, reduction="sum") / len(labels)


def over_class_weights(scores, labels):
    return F.cross_entropy(scores, labels, torch.arange(1, CLASSES + 1).to(scores))


def over_another_ignored_label(scores, labels):
    return F.cross_entropy(scores, labels.clamp(min=0), ignore_index=3)


def summed(scores, labels):
    return 0.1 * per_token(scores, labels).sum()


def two_like_terms(scores, labels):
    loss = over_tokens(scores, labels)
    loss += 0.3 * F.cross_entropy(scores * 2, labels, label_smoothing=0.1)
    return torch.stack([loss, over_a_mask(-scores, labels)]).mean()


def squeezed(scores, labels):
    return (scores[:, 0, :1].squeeze() - labels[:, :1].squeeze()).square().mean()


EXACT = [
    *(over_tokens, over_a_mask, over_a_number, over_a_selection, over_samples, over_the_batch_size),
    *(over_class_weights, over_another_ignored_label, summed, two_like_terms, squeezed),
]


@on_ranks(LAYOUTS, loss=EXACT, batch_size=[3, 1])
def test_any_mean_or_sum_is_exact(ranks, loss, batch_size):
    check_exact(Scoring(loss), samples(), default_collate, batch_size)


@on_ranks(LAYOUTS)
def test_padding_that_one_rank_first_sees_late(ranks):
    """Up to the 4th update, the samples and the labels give the same weights. One rank then sees padding."""
    data = samples(72)
    for index, sample in enumerate(data):
        sample["labels"] = sample["labels"].clamp(min=1)
        if index in (40, 61):
            sample["labels"][1:] = -100
    model = Scoring(over_tokens)
    trainer = check_exact(model, data, default_collate)
    model.passes.clear()
    trainer.run(DataLoader(data, 3))
    assert model.passes == [True] * (24 // ranks.size)


def padded_only_at(indices, count):
    data = samples(count)
    for index, sample in enumerate(data):
        sample["labels"] = sample["labels"].clamp(min=1)
        if index in indices:
            sample["labels"][1:] = -100
    return data


def scaled_in_numpy(scores, labels):
    return (per_token(scores, labels) * float(1 / (labels >= 0).cpu().numpy().mean())).mean()


@pytest.mark.parametrize("padded", [(4,), (1, 40)])
def test_a_count_in_numpy_is_kept_once_an_examined_batch_has_shown_it(padded):
    data = padded_only_at(padded, 4 * WINDOW)
    found, expected = (weights_of(train(Scoring(loss), data)) for loss in (scaled_in_numpy, over_tokens))
    assert distance(found, expected) < 1e-6


def test_one_mean_is_examined_in_few_passes():
    model, calls, passes = Scoring(over_tokens), [], []
    model.register_forward_hook(lambda *_: calls.append(torch.is_grad_enabled()))
    trainer = create_supervised_trainer(model, sgd(model, 0.05), global_batch_size=WINDOW)
    trainer.add_event_handler(Events.ITERATION_COMPLETED, lambda: passes.append(calls.count(False)))
    trainer.run(DataLoader(samples(3 * WINDOW), 3))
    assert passes == [5, 9, 9]
    calls.clear()
    create_supervised_evaluator(model, {"loss": Loss()}).run(DataLoader(samples(30), 3))
    assert len(calls) == 10 + 5


def test_a_rare_class_has_its_weight():
    data = samples(20 * WINDOW)
    for index, sample in enumerate(data):
        sample["labels"] = torch.where(sample["labels"] < 0, -100, 4 if index == 100 else 1)
    check_exact(Scoring(over_class_weights), data, default_collate, rate=0.01)


class Penalised(Scoring):
    def forward(self, x, labels):
        return SimpleNamespace(loss=super().forward(x, labels).loss + 0.01 * self.head.weight.square().sum())


@on_ranks(LAYOUTS)
def test_a_penalty_on_the_weights_is_no_second_denominator(ranks):
    check_exact(Penalised(over_tokens), samples(), default_collate)


def mixed(scores, labels):
    return over_tokens(scores, labels) + scores.square().mean()


def contrastive(scores, labels):
    return F.cross_entropy(scores.flatten(1) @ scores.flatten(1).T, torch.arange(len(scores)))


def divided_out_of_sight(scores, labels):
    return (per_token(scores, labels) / (labels >= 0).sum()).sum()


def rooted(scores, labels):
    return over_tokens(scores, labels).sqrt()


def in_a_loop(scores, labels):
    return sum(over_tokens(one[None], its[None]) for one, its in zip(scores, labels, strict=True)) / len(labels)


@on_ranks(LAYOUTS, loss=[mixed, rooted, in_a_loop, over_some_classes], batch_size=[3, 1])
def test_any_formula_on_sums_is_exact(ranks, loss, batch_size):
    # A root makes the update so small that the rounding of the weights would show in it.
    check_exact(Scoring(loss), samples(), default_collate, batch_size, rate=RATE * (4 if loss is rooted else 1))


@on_ranks(LAYOUTS, loss=[contrastive, divided_out_of_sight], batch_size=[3, 1])
def test_any_other_loss_stops(ranks, loss, batch_size):
    model = Scoring(loss)
    with stops("no formula on sums.*compute it in a loss_fn.*pass count_fn"):
        train(model, batch_size=batch_size)
    with stops("'loss' would depend on how the data is batched"):
        create_supervised_evaluator(model, {"loss": Loss()}).run(DataLoader(samples(), batch_size))


def test_one_batch_per_update_is_plain_pytorch_and_the_stop_has_a_switch():
    assert train(Scoring(contrastive), batch_size=WINDOW).state.iteration == 3
    assert train(Scoring(contrastive), skip_checks="loss").state.iteration == 3


def test_a_count_fn_stands_in_and_is_checked():
    counted = train(Scoring(divided_out_of_sight), count_fn=lambda y: (y >= 0).sum())
    assert distance(weights_of(counted), weights_of(train(Scoring(over_tokens)))) < 1e-6
    with stops("count_fn does not return what the loss is divided by"):
        train(Scoring(over_tokens), count_fn=len)


def test_a_label_that_the_model_first_ignores_late():
    data = samples(8 * WINDOW)
    for index, sample in enumerate(data):
        sample["labels"] = sample["labels"].clamp(1, 3) if index < 5 * WINDOW or index % 5 else torch.tensor([4, 1] * 2)
    model = Scoring(lambda scores, labels: over_tokens(scores, labels.masked_fill(labels == 4, -100)))
    check_exact(model, data, default_collate, rate=0.05)


@on_ranks(LAYOUTS)
def test_a_router_s_auxiliary_loss_is_exact_and_logged(ranks):
    architecture = ARCHITECTURES["mixtral"]
    model = architecture.build(output_router_logits=True, router_aux_loss_coef=0.5)
    collate, data = collator(architecture.sample), architecture.samples(WINDOW)
    expected = copy.deepcopy(model)(**collate(data)).aux_loss.item()
    assert check_exact(model, data, collate).state.loss_terms == {"aux_loss": pytest.approx(expected, rel=1e-5)}


def test_spans_that_are_half_cut_off():
    architecture = ARCHITECTURES["bert_answers"]
    data = architecture.samples(60)
    data[50] |= {"start_positions": 1, "end_positions": 99}
    check_exact(architecture.build(), data, collator(architecture.sample))


def test_clip_stops():
    from transformers import CLIPConfig, CLIPModel

    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
    text, vision = sizes | {"vocab_size": 31, "eos_token_id": 2}, sizes | {"image_size": 8, "patch_size": 4}
    model = CLIPModel(CLIPConfig(text_config=text, vision_config=vision))
    data = [{"input_ids": torch.randint(31, (5,)), "pixel_values": torch.randn(3, 8, 8)} for _ in range(WINDOW)]
    with stops("global_loss"):
        train(model, data, model_fn=lambda model, x: model(**x, return_loss=True))


def test_a_model_that_draws_its_own_mask_is_weighed_by_its_items():
    from transformers import ViTMAEConfig, ViTMAEForPreTraining

    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes |= {f"decoder_{name}": value for name, value in sizes.items()}
    model = ViTMAEForPreTraining(ViTMAEConfig(image_size=16, patch_size=4, **sizes))
    with warns():
        trainer = train(model, [{"pixel_values": torch.randn(3, 16, 16)} for _ in range(17)])
    assert [micro.weight for micro in trainer.window.local_batches] == pytest.approx([3 / 5, 2 / 5])


def test_packed_sequences():
    from transformers import DataCollatorWithFlattening

    architecture = ARCHITECTURES["llama"]
    check_exact(architecture.build(use_cache=False), architecture.samples(), DataCollatorWithFlattening())


@on_ranks(LAYOUTS)
def test_measuring_changes_no_number(ranks):
    """Dropout, BatchNorm's statistics and a model that writes to its input end as under an explicit loss_fn."""

    class Noisy(Net):
        def __init__(self):
            super().__init__()
            self.norm = nn.BatchNorm1d(4)

        def forward(self, x, labels=None):
            scores = super().forward(F.dropout(self.norm(x.add_(1)), 0.3 + random.random() / 10, self.training))
            return scores if labels is None else {"loss": over_tokens(scores, labels)}

    own = train(Noisy(), seed=3)
    pairs = [(sample["x"], sample["labels"]) for sample in samples()]
    explicit = train(Noisy(), pairs, loss_fn=nn.CrossEntropyLoss(), seed=3)
    assert distance(weights_of(own), weights_of(explicit)) < 1e-6
    assert distance(dict(own.model.named_buffers()), dict(explicit.model.named_buffers())) == 0


@on_ranks(LAYOUTS)
def test_a_resumed_run_ends_on_the_same_bits(ranks):
    architecture = ARCHITECTURES["gpt2"]

    def run(folder, updates):
        model = architecture.build()
        model.transformer.drop.p = 0.2
        trainer = create_supervised_trainer(model, torch.optim.AdamW(model.parameters()), global_batch_size=WINDOW)
        loss = Loss()
        loss.attach(trainer, "loss")
        Checkpoint(ranks.tmp / folder).attach(trainer, Events.ITERATION_COMPLETED)
        state = trainer.run(architecture.loader(count=60), max_iters=updates)
        return weights_of(trainer), state.metrics["loss"]

    run("broken", 3)
    (resumed, resumed_loss), (unbroken, loss) = run("broken", 5), run("unbroken", 5)
    assert distance(resumed, unbroken) == 0
    assert resumed_loss == pytest.approx(loss, rel=1e-12)


@on_ranks([CPU, DDP, ZERO3])
def test_a_bad_batch_is_blamed(ranks):
    data = samples()
    data[4]["x"][0, 0] = math.nan
    with warns():
        trainer = train(Scoring(over_tokens), data)
    assert trainer.state.skipped_updates == 1
    assert ("input holds NaN" in ranks.stdout.getvalue()) == (ranks.rank == 0)


@pytest.mark.slow
def test_a_compiled_model():
    model, expected = Scoring(over_tokens), weights_of(train(Scoring(over_tokens)))
    with warns():
        assert distance(weights_of(train(torch.compile(model, backend="aot_eager"))), expected) < 1e-6


@pytest.mark.parametrize("wrap", [lambda loss: (loss, None), lambda loss: loss, lambda loss: {"loss": loss[None]}])
def test_the_forms_of_an_output(wrap):
    with warns():
        wrapped = train(Scoring(over_tokens), model_fn=lambda model, x: wrap(model(**x).loss))
    assert distance(weights_of(wrapped), weights_of(train(Scoring(over_tokens)))) == 0


def test_prepare_batch_may_return_a_dict_or_a_pair():
    expected, pairs = weights_of(train(Scoring(over_tokens))), [tuple(sample.values()) for sample in samples()]
    as_dict = train(Scoring(over_tokens), pairs, prepare_batch=lambda batch: {"x": batch[0], "labels": batch[1]})
    as_pair = train(Scoring(over_tokens), pairs, prepare_batch=lambda b: (b, None), model_fn=lambda m, x: m(*x))
    assert max(distance(weights_of(found), expected) for found in (as_dict, as_pair)) < 1e-6


def test_a_loss_fn_gets_the_output_and_the_labels():
    architecture = ARCHITECTURES["distilbert"]
    model, loader, given = architecture.build(), architecture.loader(), architecture.build()
    own = create_supervised_trainer(model, sgd(model, 0.1), global_batch_size=WINDOW)
    explicit = create_supervised_trainer(
        given, sgd(given, 0.1), lambda output, y: F.cross_entropy(output.logits, y), global_batch_size=WINDOW
    )
    with warns():
        own.run(loader), explicit.run(loader)
    assert distance(weights_of(own), weights_of(explicit)) == 0


def test_accuracy_reads_a_classifier_s_logits_and_refuses_a_language_model_s():
    architecture = ARCHITECTURES["distilbert"]
    model, (batch,) = architecture.build(), architecture.loader(batch_size=100)
    found = create_supervised_evaluator(model, {"accuracy": Accuracy()}).run(architecture.loader()).metrics
    assert found["accuracy"] == (model(**batch).logits.argmax(1) == batch["labels"]).double().mean().item()
    with pytest.raises(ConfigurationError, match="pass output_transform"):
        architecture = ARCHITECTURES["gpt2"]
        create_supervised_evaluator(architecture.build(), {"accuracy": Accuracy()}).run(architecture.loader())


def test_a_handler_may_replace_an_evaluator_s_batch():
    model, (batch,) = Scoring(over_tokens), DataLoader(samples(), 100)
    evaluator = create_supervised_evaluator(model, {"loss": Loss()})

    @evaluator.on(Events.ITERATION_STARTED)
    def hide_a_class(engine):
        labels = engine.state.batch["labels"]
        engine.state.batch = engine.state.batch | {"labels": labels.masked_fill(labels == 1, -100)}

    expected = model(batch["x"], batch["labels"].masked_fill(batch["labels"] == 1, -100)).loss.item()
    assert evaluator.run(DataLoader(samples(), 3)).metrics["loss"] == pytest.approx(expected, rel=1e-6)


@on_ranks([CPU, FSDP, ZERO3])
def test_bad_batches_and_outputs_are_named(ranks):
    architecture = ARCHITECTURES["gpt2"]
    unlabelled = [{"input_ids": torch.arange(4)}] * WINDOW
    with pytest.raises(ConfigurationError, match=r"the keys \['logits'.*without a `loss`.*\"labels\""):
        train(architecture.build(), unlabelled)
    with pytest.raises(ConfigurationError, match=r"Scoring does not take the keys \['input_ids'\]"):
        train(Scoring(over_tokens), unlabelled)
    with pytest.raises(ConfigurationError, match='without "labels" for loss_fn'):
        train(architecture.build(), unlabelled, loss_fn=nn.CrossEntropyLoss())
    with pytest.raises(ConfigurationError, match=r"has the shape \[3, 4\]"):
        train(Scoring(per_token))


def test_a_loss_metric_without_a_model_is_refused():
    model = Net()
    with pytest.raises(ConfigurationError, match="needs an evaluator, or a trainer"):
        Loss().attach(Engine(lambda engine, batch: batch), "loss")
    with pytest.raises(ConfigurationError, match="Pass a loss_fn"):
        Loss().attach(create_supervised_trainer(model, sgd(model), nn.CrossEntropyLoss()), "loss")
    with pytest.raises(ConfigurationError, match="Drop output_transform"):
        Loss(output_transform=tuple)
    with pytest.raises(ConfigurationError, match="Attach it to an engine"):
        Loss().update(torch.ones(()))


def test_the_curve_is_that_of_transformers_trainer(tmp_path):
    from transformers import Trainer, TrainingArguments, get_linear_schedule_with_warmup

    architecture, draw = ARCHITECTURES["llama"], random.Random(0)
    data = [{"input_ids": [draw.randrange(4, 31) for _ in range(8)]} for _ in range(6 * WINDOW)]
    model, collate = architecture.build(), collator(ARCHITECTURES["gpt2"].sample)
    arguments = TrainingArguments(
        tmp_path,
        per_device_train_batch_size=3,
        gradient_accumulation_steps=4,
        train_sampling_strategy="sequential",
        num_train_epochs=2,
        learning_rate=1e-2,
        warmup_steps=2,
        max_grad_norm=1.0,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        use_cpu=True,
    )
    theirs = Trainer(copy.deepcopy(model), arguments, collate, data, processing_class=tokenizer())
    theirs.train()
    trainer = create_supervised_trainer(
        model,
        torch.optim.AdamW(model.parameters(), lr=1e-2, weight_decay=0),
        global_batch_size=WINDOW,
        max_grad_norm=1.0,
        lr_scheduler=lambda optimizer, total: get_linear_schedule_with_warmup(optimizer, 2, total),
    )
    curve = record(trainer, "loss", "grad_norm")
    trainer.run(DataLoader(data, 3, collate_fn=collate), max_epochs=2)
    logged = [entry for entry in theirs.state.log_history if "loss" in entry]
    assert len(curve) == 12
    assert [loss for loss, _ in curve] == pytest.approx([entry["loss"] for entry in logged], rel=1e-5)
    assert [norm for _, norm in curve] == pytest.approx([entry["grad_norm"] for entry in logged], rel=1e-4)


@on_ranks([CPU, FSDP])
def test_the_state_has_the_targets_of_a_window_that_is_measured(ranks):
    model, data = Scoring(over_tokens), samples(2 * WINDOW)
    trainer = create_supervised_trainer(model, sgd(model), global_batch_size=WINDOW)
    targets = record(trainer, "targets")
    trainer.run(DataLoader(data, 3))
    assert targets == (default_collate(data)["labels"] >= 0).view(2, -1).sum(1).tolist()


class Refusing(nn.Linear):
    refuses = False

    def forward(self, x):
        found = super().forward(x).tanh()
        if self.refuses:
            raise ValueError("not this batch")
        return found


class InBlocks(nn.Module):
    _no_split_modules = ("Refusing",)
    refuses = False

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second, self.head = Refusing(4, 4), Refusing(4, 4), nn.Linear(4, 1)

    def forward(self, x, labels):
        found = self.head(self.second(self.first(x)))[:, 0]
        if self.refuses:
            raise ValueError("not this batch")
        return SimpleNamespace(loss=F.mse_loss(found, labels.to(found)))


@on_ranks([FSDP, FSDP1, ZERO3], where=["", "first", "second"])
def test_training_goes_on_after_a_pass_that_raised(ranks, where):
    """An examination's passes may raise, as may an evaluation that a handler guards."""
    data = [{"x": x, "labels": x.sum()} for x in torch.arange(4.0 * 3 * WINDOW).sin().view(-1, 4)]
    model, reference = InBlocks(), InBlocks().double()
    optimizer, part = sgd(reference), model.get_submodule(where)
    for batch in DataLoader(data, WINDOW):
        optimizer.zero_grad()
        reference(batch["x"].double(), batch["labels"]).loss.backward()
        optimizer.step()
    trainer = create_supervised_trainer(model, sgd(model), global_batch_size=WINDOW)

    @trainer.on(Events.ITERATION_STARTED)
    def evaluate():
        part.refuses = True
        with pytest.raises(ValueError, match="not this batch"):
            create_supervised_evaluator(model, {}).run(DataLoader(data, 2))
        part.refuses = False

    trainer.run(DataLoader(data, 2))
    assert distance(weights_of(trainer), dict(reference.named_parameters())) < 1e-5


class Noisy(nn.Module):
    def __init__(self, penalty):
        super().__init__()
        self.layer, self.penalty = nn.Linear(6, 3), penalty

    def forward(self, x, labels):
        scores = self.layer(x + torch.randn_like(x))
        loss = F.cross_entropy(scores, labels)
        return {"loss": loss + scores.square().mean() if self.penalty else loss, "scores": scores}


@pytest.mark.parametrize("penalty", [False, True])
@pytest.mark.parametrize("unlabelled", [0, 4])
def test_a_random_loss_may_be_examined_on_a_batch_without_labels(penalty, unlabelled):
    torch.manual_seed(0)
    model, x, labels = Noisy(penalty), torch.randn(8, 4, 6), torch.randint(3, (8, 4))
    labels[unlabelled] = -100
    data, scores = [{"x": rows, "labels": own} for rows, own in zip(x, labels, strict=True)], {}

    def note(engine):
        scores[engine.state.micro_batch.position] = engine.state.micro_batch.y_pred["scores"].detach()

    def loss_of(batches):
        whole = torch.cat([scores[n] for n in batches])
        return (F.cross_entropy(whole, labels[batches].flatten()) + penalty * whole.square().mean()).item()

    trainer = create_supervised_trainer(model, sgd(model), gradient_accumulation_steps=4)
    trainer.add_event_handler(Events.FORWARD_COMPLETED, note)
    losses = record(trainer, "loss")
    trainer.run(data)
    assert losses == pytest.approx([loss_of([0, 1, 2, 3]), loss_of([4, 5, 6, 7])], rel=1e-5)
    evaluator = create_supervised_evaluator(model, {"loss": Loss()})
    evaluator.add_event_handler(Events.FORWARD_COMPLETED, note)
    assert evaluator.run(data).metrics["loss"] == pytest.approx(loss_of(list(range(8))), rel=1e-5)
