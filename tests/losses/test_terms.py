"""Terms with their own denominators. tests/supervised/test_features.py has the scripts that run on every layout."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import cross_entropy

from disttrain import ConfigurationError, Events, create_supervised_evaluator, create_supervised_trainer
from disttrain.handlers import Checkpoint
from disttrain.metrics import Loss
from tests import features
from tests.exactness import check_against_reference
from tests.features import EPOCHS, TwoHeads, in_plain_torch, is_scored, two_counts, two_terms
from tests.layouts import CPU, DDP, FSDP, MAIN, MAIN_DEVICES, THREE_RANKS
from tests.ranks import on_ranks
from tests.support import Net, Toy, loader_of, ragged_data, record, sgd, stops, update_error, warns, weights_of


@given(st.lists(st.lists(st.tuples(st.integers(-9, 9), st.sampled_from("ab-")), min_size=1), min_size=1, max_size=5))
def test_any_window_gives_the_sum_of_the_terms_means(batches):
    """Each row has a value, and counts for the term a, for b, or for neither."""
    model, names = Toy(), {"a": 0, "b": 1, "-": 2}
    trainer = create_supervised_trainer(
        model,
        sgd(model, 1.0),
        lambda out, y: {name: out[y == names[name]].mean() for name in "ab"},
        count_fn=lambda y: {name: (y == names[name]).sum() for name in "ab"},
        gradient_accumulation_steps=len(batches),
        skip_checks="all",
    )
    data = [
        (torch.tensor([[float(v)] for v, _ in rows]), torch.tensor([names[n] for _, n in rows])) for rows in batches
    ]
    state = trainer.run(data)
    values = {name: [v for rows in batches for v, n in rows if n == name] for name in "ab"}
    assert model.w.item() == pytest.approx(-sum(sum(v) / len(v) for v in values.values() if v), abs=1e-5)
    assert state.loss_terms.keys() == {name for name in values if values[name]}
    assert state.targets == sum(map(len, values.values()))
    assert state.skip_reason == (None if state.targets else "no_targets")


def test_without_a_total_and_with_one_count_the_terms_are_added():
    class Summed(torch.nn.Module):
        def forward(self, out, y):
            terms = {"nll": cross_entropy(out, y), "half": cross_entropy(out, y) / 2}
            return terms if out.dtype == torch.float32 else sum(terms.values())

    trainer = check_against_reference(Net(), loss_fn=Summed())
    assert trainer.state.loss == pytest.approx(sum(trainer.state.loss_terms.values()))


def left_out_when_empty(output, y):
    return {name: term for name, term in two_terms(output, y).items() if not term.isnan()}


def zero_when_empty(output, y):
    terms = two_terms(output, y)
    return terms if is_scored(y).any() else terms | {"score": 0.0}


def divides_by_zero(output, y):
    mask = is_scored(y)
    return two_terms(output, y) | {"score": ((output[1] - 1).square() * mask).sum() / mask.sum()}


def stacked_total(output, y):
    terms = two_terms(output, y)
    return terms | {"loss": 2 * torch.stack(list(terms.values())).mean()}


def one_term_from_another(output, y):
    terms = two_terms(output, y)
    third = terms["nll"] / 3
    return terms | {"third": third, "loss": 1.5 * third + terms["nll"] / 2 + terms["score"]}


@on_ranks([CPU, DDP, FSDP], loss=[left_out_when_empty, zero_when_empty, divides_by_zero, stacked_total])
def test_other_ways_to_write_the_same_terms(ranks, loss):
    feature, expected = features.Terms(), in_plain_torch(features.Terms)
    with warns():
        trainer = feature.trainer(loss_fn=loss)
        losses = record(trainer, "loss")
        trainer.run(feature.loader(), max_epochs=EPOCHS)
    assert losses == pytest.approx(expected.losses, rel=1e-4)
    assert update_error(expected.start, weights_of(trainer), expected.weights) < 1e-5


def test_a_term_that_is_computed_from_another_counts_once():
    feature, expected = features.Terms(), in_plain_torch(features.Terms)
    trainer = feature.trainer(
        loss_fn=one_term_from_another, count_fn=lambda y: two_counts(y) | {"third": (y != -100).sum()}
    )
    trainer.run(feature.loader(), max_epochs=EPOCHS)
    assert update_error(expected.start, weights_of(trainer), expected.weights) < 1e-5


def test_a_total_with_a_count_of_its_own_leaves_the_others_to_the_logs():
    def loss_fn(output, y):
        return {"loss": cross_entropy(output[0], y), "score": two_terms(output, y)["score"].detach()}

    model, (x, y) = TwoHeads(), ragged_data(24)
    with torch.no_grad():
        expected = two_terms(model(x), y)
    counts = lambda y: {"loss": (y != -100).sum(), "score": is_scored(y).sum()}  # noqa: E731
    trainer = create_supervised_trainer(model, sgd(model), loss_fn, count_fn=counts, global_batch_size=24)
    state = trainer.run(loader_of(x, y))
    assert (state.loss, state.loss_terms["score"]) == pytest.approx((expected["nll"].item(), expected["score"].item()))


def with_total(combine):
    def loss_fn(output, y):
        terms = two_terms(output, y)
        return terms | {"loss": combine(terms["nll"], terms["score"], output)}

    return loss_fn


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss_fn": with_total(lambda a, b, _: a * b)}, "not just these terms times fixed numbers"),
        ({"loss_fn": with_total(lambda a, b, _: torch.maximum(a, b))}, "not just these terms"),
        ({"loss_fn": with_total(lambda a, b, _: a + 1 / b)}, "not just these terms"),
        ({"loss_fn": with_total(lambda a, b, out: a + b + out[0].mean())}, "Return every term"),
        ({"count_fn": lambda y: {"nll": 1}}, "the term 'score', but count_fn counts only"),
        ({"count_fn": lambda y: two_counts(y) | {"dpo": 1}}, "counts items of 'dpo'"),
        ({"count_fn": lambda y: two_counts(y) | {"nll": -1}}, "at least 0"),
        ({"count_fn": lambda y: two_counts(y) if y[0, 0] else 1}, "a dict for some batches"),
        ({"loss_fn": lambda output, y: output[1].mean()}, "Return a dict with the same names"),
        ({"loss_fn": lambda output, y: {}}, "empty dict"),
    ],
)
def test_mistakes_are_named(options, message):
    feature = features.Terms()
    with pytest.raises(ConfigurationError, match=message):
        feature.trainer(**options).run(feature.loader())


@on_ranks([CPU, DDP])
def test_a_wrong_count_of_one_term_stops(ranks):
    feature = features.Terms()
    with stops("count_fn does not return what the term 'nll' is divided by"):
        feature.trainer(count_fn=lambda y: two_counts(y) | {"nll": len(y)}).run(feature.loader())


@on_ranks(MAIN + THREE_RANKS[:1] + MAIN_DEVICES, kind=[features.Terms, features.TermsWithATotal], samples=[51, 3])
def test_the_metric_weighs_each_term_over_all_the_data(ranks, kind, samples):
    feature, (x, y) = kind(), (part[-samples:] for part in ragged_data())
    model = feature.model(0)
    with torch.no_grad():
        terms = {
            name: t.item()
            for name, t in feature.plain_loss(feature.model(0).double(), two_terms, x.double(), y).items()
        }
    total = terms.pop("loss", sum(value for value in terms.values() if not math.isnan(value)))
    evaluator = create_supervised_evaluator(model, {"val": Loss(feature.loss(model), count_fn=two_counts)})
    with warns():
        metrics = evaluator.run(loader_of(x, y)).metrics
    assert metrics == pytest.approx({"val": total} | {f"val/{n}": v for n, v in terms.items()}, rel=1e-5, nan_ok=True)


@on_ranks([CPU, DDP])
def test_the_metric_of_a_trainer_resumes_within_an_epoch(ranks):
    def run(folder, max_iters=None):
        feature = features.Terms()
        trainer = feature.trainer()
        Loss(two_terms, count_fn=two_counts).attach(trainer, "mean")
        Checkpoint(ranks.tmp / folder).attach(trainer, Events.ITERATION_COMPLETED)
        return trainer.run(feature.loader(), max_epochs=1, max_iters=max_iters).metrics

    run("stopped", max_iters=1)
    assert run("stopped") == pytest.approx(unbroken := run("unbroken"), rel=1e-9)
    assert unbroken["mean"] == pytest.approx(unbroken["mean/nll"] + unbroken["mean/score"])
