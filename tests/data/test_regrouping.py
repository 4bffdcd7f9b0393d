"""The arithmetic of cutting a window by length, and of dealing its micro-batches."""

import itertools

from hypothesis import given
from hypothesis import strategies as st

from disttrain.data.balancing import cost_of, cut_by_budget, cut_by_size, cut_like_the_loader, deal

LENGTHS = st.lists(st.integers(0, 300), min_size=1, max_size=90).map(lambda found: sorted(found, reverse=True))


def rows_in(cut):
    assert all(cut)
    return list(itertools.chain(*cut))


@given(st.integers(1, 200), st.integers(1, 30))
def test_a_cut_by_size_has_the_loaders_sizes(samples, size):
    cut = cut_by_size(samples, size)
    assert rows_in(cut) == list(range(samples))
    assert len(cut) == -(-samples // size) and {len(rows) for rows in cut[1:]} <= {size}


@given(LENGTHS.flatmap(st.permutations), st.integers(1, 12), st.sampled_from([0, 0.3, 7, 1e4]))
def test_the_default_cut_has_the_loaders_count_and_no_larger_batch(lengths, size, row_cost):
    plain = [lengths[first : first + size] for first in range(0, len(lengths), size)]
    falling = sorted(lengths, reverse=True)
    cut = cut_like_the_loader(falling, size, row_cost)
    assert rows_in(cut) == list(range(len(lengths))) and len(cut) == len(plain)
    largest = max(len(batch) * (max(batch) + row_cost) for batch in plain)
    assert max(len(rows) * (falling[rows.start] + row_cost) for rows in cut) <= largest * (1 + 1e-9)


@given(LENGTHS, st.integers(0, 3000), st.sampled_from([1, 2, 6, 8, 12]))
def test_a_cut_by_budget_keeps_to_it_and_divides_evenly(lengths, slack, batches):
    budget = max(lengths[0], 1) + slack
    cut = cut_by_budget(lengths, budget, batches)
    assert rows_in(cut) == list(range(len(lengths)))
    assert max(cost_of(rows, lengths) for rows in cut) <= budget
    assert len(cut) == len(lengths) or batches % len(cut) == 0 or len(cut) % batches == 0


@given(st.lists(st.integers(1, 50), min_size=2, max_size=9), st.integers(0, 200))
def test_no_other_cut_into_as_many_has_a_cheaper_costliest(lengths, slack):
    lengths = sorted(lengths, reverse=True)
    cut = cut_by_budget(lengths, lengths[0] + slack, 4)
    others = (
        [range(*edges) for edges in itertools.pairwise([0, *inner, len(lengths)])]
        for inner in itertools.combinations(range(1, len(lengths)), len(cut) - 1)
    )
    assert max(cost_of(r, lengths) for r in cut) == min(max(cost_of(r, lengths) for r in other) for other in others)


@given(st.lists(st.integers(0, 1000), max_size=40), st.integers(1, 9), st.booleans())
def test_each_batch_is_dealt_once_and_no_rank_gets_two_more_than_another(costs, ranks, in_step):
    shares = deal(costs, ranks, in_step)
    assert sorted(itertools.chain(*shares)) == list(range(len(costs)))
    assert max(map(len, shares)) - min(map(len, shares)) <= 1
    if in_step:
        turns = [[costs[n] for n in turn if n is not None] for turn in itertools.zip_longest(*shares)]
        assert all(min(earlier) >= max(later) for earlier, later in itertools.pairwise(turns))


def test_the_rank_with_the_longest_batch_gets_the_shortest_too():
    costs = [40, 16, 12, 10, 8, 6, 5, 3]
    assert [[costs[n] for n in share] for share in deal(costs, 2, False)] == [[40, 6, 5, 3], [16, 12, 10, 8]]
    assert [[costs[n] for n in share] for share in deal(costs, 2, True)] == [[40, 10, 6, 3], [16, 12, 8, 5]]
