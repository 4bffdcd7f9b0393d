"""`disttrain verify` passes right scripts on every config, and names what is wrong with the others."""

import pytest

from disttrain.verify.verdict import as_text
from tests import verify_scripts as scripts
from tests.layouts import BF16, DDP, FP16, FSDP, MAIN_DEVICES, OFFLOAD3, SHIPPED, ZERO2, ZERO3, ZERO3_TIGHT
from tests.verifying import UPDATES, verified_on

pytestmark = pytest.mark.per_backend

RIGHT = [
    scripts.sgd_with_accumulation,
    scripts.unseeded_attention_with_adam,
    scripts.padded_with_a_batch_size_per_rank,
    scripts.own_shards_and_a_gradient_handler,
]
FIVE_PERCENT = [scripts.five_percent_more_loss_on_one_rank, scripts.five_percent_more_gradient_on_one_rank]
FAULTS = [
    scripts.seeded_by_chance,
    scripts.wider_with_more_ranks,
    scripts.shuffled_by_the_number_of_ranks,
    scripts.unseeded_split,
    scripts.one_gradient_negated_later,
    scripts.rate_scaled_by_the_ranks,
    scripts.limit_scaled_by_the_ranks,
    scripts.momentum_by_the_ranks,
    scripts.nan_on_one_rank,
    scripts.stops_early_on_several_ranks,
    scripts.counts_rows_for_a_mean_over_tokens,
    scripts.batch_norm_with_a_batch_size_per_rank,
]


def assert_agrees(verdict):
    print(as_text(verdict))
    assert verdict.difference is None
    assert [row.update for row in verdict.updates] == list(range(1, UPDATES + 1))
    assert all(row.same_samples and not row.skipped for row in verdict.updates)
    assert [row.added for row in verdict.added_updates if row.same_samples] == ["short", "uneven"]
    assert verdict.plain_check is not None and len(verdict.plain_checks) == UPDATES + 2


def assert_caught(verdict, script):
    print(as_text(verdict))
    found, (*expected, parameter) = verdict.difference, script.expected
    assert [found.update, found.quantity, found.cause] == expected
    assert parameter in (None, found.parameter)


@verified_on([*SHIPPED, ZERO3_TIGHT, OFFLOAD3], RIGHT)
def test_right_scripts_agree(verdict, script, layout):
    assert_agrees(verdict)


@verified_on(MAIN_DEVICES, RIGHT[:1])
def test_a_script_on_a_device_agrees(verdict, script, layout):
    assert_agrees(verdict)


@verified_on(BF16 + FP16, RIGHT[:2])
def test_right_scripts_agree_in_low_precision(verdict, script, layout):
    assert_agrees(verdict)
    assert layout.precision in verdict.config and layout.precision in verdict.reference


@verified_on(SHIPPED[1:], FIVE_PERCENT)
def test_five_percent_on_one_rank_is_caught(verdict, script, layout):
    assert_caught(verdict, script)
    assert verdict.difference.quantity != "loss" or f"on rank {layout.ranks - 1}." in verdict.difference.advice


@verified_on([DDP, FSDP, ZERO3], FAULTS)
def test_planted_faults_are_named(verdict, script, layout):
    assert_caught(verdict, script)


@verified_on([DDP], [scripts.weights_edited_on_one_rank])
def test_copies_that_drift_apart_are_caught(verdict, script, layout):
    assert_caught(verdict, script)


@verified_on([ZERO2], [scripts.step_hook_that_needs_whole_tensors])
def test_a_step_hook_that_needs_whole_tensors_is_caught(verdict, script, layout):
    assert_caught(verdict, script)


@verified_on([layout for layout in BF16 if layout.config == "fsdp"], [scripts.magnified_rounding])
def test_rounding_is_named(verdict, script, layout):
    assert (verdict.difference.update, verdict.difference.cause) == (1, "precision"), as_text(verdict)


@verified_on([layout for layout in BF16 if layout.config == "fsdp"], FIVE_PERCENT[:1])
def test_five_percent_more_loss_is_caught_in_bf16(verdict, script, layout):
    assert (verdict.difference.update, verdict.difference.cause) == (1, "rank-dependent loss"), as_text(verdict)
