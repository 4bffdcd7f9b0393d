"""Owners and buckets. tests/backends/test_optimizers.py sends tensors along them on real ranks."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from disttrain.shards.routes import choose_owners, fill_buckets


@given(st.lists(st.integers(0, 1000), max_size=30), st.integers(1, 6))
def test_no_owner_is_more_than_one_tensor_ahead(sizes, ranks):
    loads = [0] * ranks
    owners = choose_owners(dict(enumerate(sizes)), loads)
    assert loads == [sum(sizes[name] for name, owner in owners.items() if owner == rank) for rank in range(ranks)]
    assert sorted(owners) == list(range(len(sizes)))
    assert max(loads) - min(loads) <= max(sizes, default=0)


@given(st.lists(st.tuples(st.lists(st.integers(0, 60), min_size=3, max_size=3), st.booleans())), st.integers(1, 100))
def test_a_bucket_is_of_one_kind_and_within_its_limit_on_every_rank(tensors, limit):
    loads = {name: np.array(load) for name, (load, _) in enumerate(tensors)}
    buckets = fill_buckets(loads, {name: kind for name, (_, kind) in enumerate(tensors)}, limit)
    assert sorted(name for bucket in buckets for name in bucket) == list(loads)
    for bucket in buckets:
        assert len({tensors[name][1] for name in bucket}) == 1
        for column in zip(*(loads[name] for name in bucket), strict=True):
            assert sum(column) <= limit or np.count_nonzero(column) == 1
    if tensors and (sum(loads.values()) <= limit).all():
        assert len(buckets) == len({kind for _, kind in tensors})
