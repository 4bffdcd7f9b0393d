"""`disttrain verify` builds the large batch, and counts its samples, whatever a batch is."""

import warnings

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from disttrain import DisttrainWarning
from disttrain.verify.batches import SampleFinder
from disttrain.verify.verdict import as_text
from tests.layouts import DDP, FSDP, ZERO2
from tests.support import Net, loader_of, ragged_data, windows_of
from tests.verify_batches import KINDS, SOURCES, Parts, row, script_of
from tests.verify_scripts import sequences, train
from tests.verifying import verified_on, verify_here


def cases(is_quick):
    """Every kind from every source. Each source is quick for one kind at least."""
    return [
        pytest.param(kind, source, marks=() if is_quick(kind, source) or kind == "time first" else pytest.mark.matrix)
        for kind in KINDS
        for source in SOURCES
    ]


def assert_proven(verdict):
    assert verdict.difference is None and verdict.independent, as_text(verdict)
    assert [row.added for row in verdict.plain_checks] == [None, "short", "uneven"], as_text(verdict)
    assert max(row.gradient_error for row in verdict.plain_checks) < 1e-5
    assert not verdict.warnings and len(verdict.not_covered) == 2, as_text(verdict)


@pytest.mark.parametrize(("kind", "source"), cases(lambda kind, source: source in ("loader", "collated")))
def test_a_right_script_matches_the_large_batch(kind, source):
    verdict = verify_here(script_of(kind, source), updates=1)
    assert_proven(verdict)
    assert verdict.updates[0].samples == KINDS[kind].true_samples


@pytest.mark.parametrize(("kind", "source"), cases(lambda kind, source: kind == "nested pairs" and source == "loader"))
def test_a_wrong_size_and_wrong_weights_are_caught(kind, source):
    """Every batch is taken for three samples, and weighs the same. In a full window, the update is right."""
    script = script_of(kind, source, size_fn=lambda batch: 3, count_fn=lambda y: 1, skip_checks="all")
    verdict = verify_here(script, updates=1)
    found = verdict.difference
    assert (found.update, found.quantity, found.cause) == (1, "sample count", "batch size"), as_text(verdict)
    if kind == "time first" and source in ("collated", "data set of batches"):
        # Two axes fit these shapes, and the trainer's number is neither. The batches are cut in time.
        assert "not made for the uneven window" in as_text(verdict)
    else:
        assert verdict.plain_checks[-1].added == "uneven" and verdict.plain_checks[-1].gradient_error > 1e-2


@pytest.mark.parametrize("source", ["collated", "list(loader)"])
def test_time_taken_for_the_samples_is_caught(source):
    script = script_of("time first", source, size_fn=lambda batch: len(batch[0]))
    assert verify_here(script, updates=1).difference.description == "state.samples is 28, but the update had 16 samples"


@verified_on([DDP, FSDP, ZERO2], [script_of("nested pairs", "stream"), script_of("time first", "collated")], updates=1)
def test_added_windows_are_shared_out_among_the_ranks(verdict, script, layout):
    assert_proven(verdict)
    assert [row.samples for row in verdict.updates + verdict.added_updates] == [16, 4, 8]


@verified_on([DDP], [script_of("returns None"), script_of("own class", "list(loader)")], updates=1)
def test_fillers_and_own_classes_on_ranks(verdict, script, layout):
    assert_proven(verdict)


def test_the_added_windows_bring_no_warning():
    with warnings.catch_warnings():
        warnings.simplefilter("error", DisttrainWarning)
        assert_proven(verify_here(script_of("own class", "collated", global_batch_size=16), updates=1))


def test_wrong_weights_show_only_in_the_window_that_verify_adds():
    verdict = verify_here(script_of("nested pairs", count_fn=lambda y: 2, skip_checks="all"), updates=1)
    assert verdict.plain_check.gradient_error < 1e-5
    assert (verdict.difference.update, verdict.difference.cause) == (3, "count_fn")
    assert "DIFFERENT at update 3, the uneven window that verify added" in as_text(verdict)


@pytest.mark.parametrize("claimed", [2, 8])
@pytest.mark.filterwarnings("ignore::disttrain.DisttrainWarning")
def test_a_list_whose_batches_are_mistaken_misses_the_global_batch_size(claimed):
    script = script_of("nested pairs", "list(loader)", global_batch_size=16, size_fn=lambda batch: claimed)
    found = verify_here(script, updates=2).difference
    assert found.description == f"state.samples is 16, but the update had {16 // claimed * 4} samples"


@pytest.mark.filterwarnings("ignore::disttrain.DisttrainWarning")
def test_batches_of_varying_size_miss_the_global_batch_size():
    def stream():
        for size in [2, 5, 3, 6] * 4:
            yield torch.randn(size, 5), torch.randn(size, 3)

    def script():
        train(Parts(Parts.rows), loss_fn=nn.MSELoss(), loader=stream(), global_batch_size=8, skip_checks="all")

    found = verify_here(script, updates=1).difference
    assert (found.cause, found.description) == ("global batch", "the update had 16 samples, but global_batch_size is 8")


def test_a_collate_function_with_a_budget_does_not_build_the_large_batch():
    def at_most_six(samples):
        return torch.utils.data.default_collate(samples[:6])

    verdict = verify_here(lambda: train(loader=loader_of(*ragged_data(), collate_fn=at_most_six)), updates=1)
    assert_proven(verdict)


def packed_into_rows(samples):
    x, y = (torch.cat(part) for part in zip(*samples, strict=True))
    missing = -len(y) % 9
    return nn.functional.pad(x, (0, 0, 0, missing)).view(-1, 9, 6), nn.functional.pad(y, (0, missing), value=-100).view(
        -1, 9
    )


def test_samples_that_share_rows_raise_no_alarm():
    verdict = verify_here(lambda: train(loader=DataLoader(sequences(), 6, collate_fn=packed_into_rows)), updates=1)
    assert_proven(verdict)


def test_one_sequence_per_batch_is_not_joined_in_time():
    def script():
        batches = [(torch.randn(6, 5), torch.randn(6, 3)) for _ in range(8)]
        model = Parts(lambda model, x: model.head(model.rnn(x)[0]))
        train(model, loss_fn=nn.MSELoss(), loader=batches, gradient_accumulation_steps=3)

    verdict = verify_here(script, updates=1)
    assert verdict.difference is None and not verdict.independent
    assert "leave the axis of their samples in doubt" in as_text(verdict) and "this is no proof" in as_text(verdict)
    assert any("true number of samples is not known" in sentence for sentence in verdict.not_covered)


def test_two_axes_that_give_two_losses_leave_the_join_in_doubt():
    def worst_token(y_pred, y):
        return nn.functional.cross_entropy(y_pred, y, reduction="none").amax(1).mean()

    def script():
        train(Net(), loss_fn=worst_token, loader=windows_of(*ragged_data(), 2), count_fn=len)

    verdict = verify_here(script, updates=1)
    assert verdict.difference is None and verdict.plain_check is None and "in doubt" in as_text(verdict)


def test_the_scripts_loaders_give_the_same_batches_while_they_are_watched():
    loader = DataLoader([row(i) for i in range(6)], 4)
    expected, collate = list(loader), loader.collate_fn
    with SampleFinder().watching():
        assert len(iter(loader)) == 2
        torch.testing.assert_close(list(loader), expected)
    assert loader.collate_fn is collate
